//! What an operator has done.

/// What an operator has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub(super) rows: u64,
    pub(super) groups: u64,
    pub(super) spills: u64,
    pub(super) spilled_bytes: u64,
    pub(super) depth: usize,
    pub(super) peak: usize,
}

impl Stats {
    /// The rows pushed.
    #[must_use]
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// The groups given out.
    #[must_use]
    pub fn groups(&self) -> u64 {
        self.groups
    }

    /// How many times memory was written to a spill file.
    #[must_use]
    pub fn spills(&self) -> u64 {
        self.spills
    }

    /// The bytes written to spill files. Space in the files is reused, so the files may never have
    /// been this large.
    #[must_use]
    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    /// The most times that any row was partitioned: 0 if one table held every group.
    #[must_use]
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The most bytes that the operator's account was charged at once. Part of the floor is charged
    /// from the start, so this is never 0, except for a partial operator that has had no rows.
    #[must_use]
    pub fn peak(&self) -> usize {
        self.peak
    }
}
