//! The trait of stores, which hold the built-in states that have no fixed size.

use std::ops::Range;

use crate::{
    OutOfMemory,
    aggregate::columns::{Array, Column},
};

/// The states of one aggregate for all the groups of a table.
///
/// A row is added in two steps, `reserve` and then `update`. Only the first can fail, so a row can
/// be added to all of a table's stores or to none.
pub(super) trait StateStore: Send {
    /// Makes room for the empty states of `capacity` groups in all.
    fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory>;

    /// Adds empty states, within the capacity, until there are `groups`.
    fn grow(&mut self, groups: usize);

    /// The bytes that are reserved for groups to come.
    fn overhead(&self) -> usize;

    /// Allocates all that [`update`](Self::update) needs for a row, and changes no state's meaning.
    fn reserve(&mut self, group: usize, column: &Column<'_>, row: usize)
    -> Result<(), OutOfMemory>;

    /// Adds the value in `row` to a group's state, after [`reserve`](Self::reserve) for the same
    /// row.
    fn update(&mut self, group: usize, column: &Column<'_>, row: usize);

    /// Calls `write` with each piece of a group's saved state. There may be any number of pieces.
    fn save(&self, group: usize, write: &mut dyn FnMut(&[u8]));

    /// Adds a piece that [`save`](Self::save) wrote. If memory is refused, the state is unchanged.
    fn merge(&mut self, group: usize, piece: &[u8]) -> Result<(), OutOfMemory>;

    /// Roughly how many bytes the group takes in the output.
    fn size(&self, group: usize) -> usize;

    fn output(&self, groups: Range<usize>) -> Array;

    fn clear(&mut self);
}
