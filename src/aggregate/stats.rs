//! What an operator has done.

/// What an operator has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The rows pushed.
    pub rows: u64,
    /// The groups given out.
    pub groups: u64,
    /// How many times memory was written to a spill file.
    pub spills: u64,
    /// The bytes written to spill files. Their space is reused, so they may never be this large.
    pub spilled_bytes: u64,
    /// The most times that any row was partitioned: 0 if one table held every group.
    pub depth: usize,
    /// The most bytes that the operator's account was charged at once. Some of its floor always is.
    pub peak: usize,
}
