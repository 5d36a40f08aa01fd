//! Built-in states that have no fixed size.

use std::ops::Range;

use crate::{
    OutOfMemory,
    aggregate::columns::{Array, Column},
};

/// The states of one aggregate for the groups of a table.
pub(super) trait StateStore: Send {
    fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory>;

    /// Adds empty states, within the capacity, until there are `groups`.
    fn grow(&mut self, groups: usize);

    /// The bytes that are reserved for groups to come.
    fn overhead(&self) -> usize;

    /// Allocates all that [`update`](Self::update) needs for a row, and changes no state's meaning.
    fn reserve(&mut self, group: usize, column: &Column<'_>, row: usize)
    -> Result<(), OutOfMemory>;

    fn update(&mut self, group: usize, column: &Column<'_>, row: usize);

    /// Writes a state as any number of pieces.
    fn save(&self, group: usize, write: &mut dyn FnMut(&[u8]));

    /// Adds a piece, or changes nothing.
    fn merge(&mut self, group: usize, piece: &[u8]) -> Result<(), OutOfMemory>;

    /// About the bytes that a group takes in the output.
    fn size(&self, group: usize) -> usize;

    fn output(&self, groups: Range<usize>) -> Array;

    fn clear(&mut self);
}
