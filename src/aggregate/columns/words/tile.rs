//! The rows whose states are updated together, and the groups that they go to.

use std::ops::Range;

/// How many rows change their states together. Their inputs then stay in the level 1 cache.
pub const TILE_ROWS: usize = 256;
/// Runs of a group are taken one at a time if they have this many rows on average.
pub const LONG_STREAK: usize = 8;

/// The group of each row.
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    pub groups: &'a [u32],
    /// Where each run of one group ends, if the runs are long; otherwise empty.
    pub streak_ends: &'a [u16],
}

impl Targets<'_> {
    /// The group and the rows of each run.
    #[inline(always)]
    pub(super) fn streaks(self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let mut start = 0;
        self.streak_ends.iter().map(move |&end| {
            let rows = std::mem::replace(&mut start, end.into())..end.into();
            (self.groups[rows.start], rows)
        })
    }
}
