//! Built-in states that have no fixed size.

use std::{ops::Range, sync::Arc};

use super::{lists::Lists, picks::Picks};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        columns::{Array, Column, Type, query::Pick},
        table::KeyHasher,
    },
};

/// What a store keeps of each group's values.
#[derive(Clone)]
pub enum Keeps {
    /// One string.
    One(Pick),
    /// All the strings, each after this separator.
    Joined(Arc<[u8]>),
    /// All the values, which have this type.
    All(Type),
    /// The same, with repeats left out as far as memory allows.
    Different(Type),
}

/// The states of one aggregate for the groups of a table.
pub(super) trait Store: Send {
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

impl Keeps {
    /// The type of what a store gives out.
    pub fn data_type(&self) -> Type {
        match self {
            Self::One(_) | Self::Joined(_) => Type::Bytes,
            Self::All(item) | Self::Different(item) => Type::List(Box::new(item.clone())),
        }
    }

    pub(super) fn store(&self, context: &Shared, hasher: &KeyHasher) -> Box<dyn Store> {
        match self {
            Self::One(pick) => Box::new(Picks::new(*pick, context)),
            _ => Box::new(Lists::new(self.clone(), context, hasher)),
        }
    }
}
