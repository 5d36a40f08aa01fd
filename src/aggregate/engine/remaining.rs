//! A cursor over the groups of a table, used for both flushing and output.

use std::ops::Range;

/// The groups of a table that are still to be flushed or given out: the first range, and then the
/// second. There are two because output starts in the middle of a table and wraps round.
#[derive(Clone)]
pub(super) struct RemainingGroups(Range<usize>, Range<usize>);

impl RemainingGroups {
    pub(super) fn new(groups: usize, first: usize) -> Self {
        Self(first..groups, 0..first)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    /// Removes and returns up to `most` consecutive groups.
    #[inline]
    pub(super) fn next_range(&mut self, most: usize) -> Range<usize> {
        if self.0.is_empty() {
            std::mem::swap(&mut self.0, &mut self.1);
        }
        let taken = self.0.start..self.0.start + self.0.len().min(most);
        self.0.start = taken.end;
        taken
    }

    /// Undoes the last `groups` of the range that [`Self::next_range`] has just returned.
    #[inline]
    pub(super) fn put_back(&mut self, groups: usize) {
        self.0.start -= groups;
    }
}
