//! The rows whose states are updated together, and the groups that they go to.

use std::ops::Range;

/// How many input rows have their states updated together. A larger tile spreads the setup of each
/// loop over more rows, but its widened inputs must stay in the level 1 cache.
pub const TILE_ROWS: usize = 256;
/// Streaks are added one at a time if they average at least about this many rows. For shorter
/// streaks, starting a loop for each costs more than updating the state for each row.
pub const LONG_STREAK: usize = 8;

/// The groups that the rows of a tile go to.
#[derive(Clone, Copy)]
pub struct Targets<'a> {
    /// The group of each row.
    pub groups: &'a [u32],
    /// The row after the end of each streak. This is empty unless the streaks are long.
    pub streak_ends: &'a [u16],
}

impl Targets<'_> {
    /// The group and the rows of each streak.
    #[inline(always)]
    pub(super) fn streaks(self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let mut start = 0;
        self.streak_ends.iter().map(move |&end| {
            let rows = std::mem::replace(&mut start, end.into())..end.into();
            (self.groups[rows.start], rows)
        })
    }
}
