//! What the engine needs of a table of groups, and the parts that tables are made of.
//!
//! There are two tables: one for rows, whose types are fixed at compile time, and one for columns.

mod any;
mod index;
mod interface;

pub(super) use self::{
    any::{AnyTables, Role, Tables},
    index::{Index, PREFETCH},
    interface::{Capabilities, Full, GroupTable, TableSizing, TableSource, Tally, count_changes},
};

// Old names, for `columns`.
pub(super) use {
    self::{
        Capabilities as Traits, GroupTable as Table, TableSizing as Room, TableSource as Source,
    },
    super::{
        keys::{KeyHasher, Packed, StringPlace as Place, StringStore as Heap},
        memory::{Memory, filled},
    },
};
