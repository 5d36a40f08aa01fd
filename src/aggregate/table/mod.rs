//! What the engine needs of a table of groups, and the hash index that tables are built on.
//!
//! There are two kinds of table: `rows::RowTable`, whose types are fixed at compile time, and the
//! one in `columns`. A table's *spec* says what it computes: an aggregate, or a plan for columns.
//!
//! | File, in reading order | Job |
//! |---|---|
//! | `interface.rs` | The traits of a table and its input, and why a table is full |
//! | `any.rs` | An engine's two tables, behind a trait object |
//! | `index.rs` | The hash index from keys to group numbers |
//!
//! The engine has a [`TableSource`] add its rows to a [`GroupTable`] until that returns [`Full`].
//! It then either enlarges the table through [`TableSizing`], or saves its groups as records and
//! clears it.

mod any;
mod index;
mod interface;

pub(super) use self::{
    any::{AnyTables, Role, Tables},
    index::{Index, PREFETCH},
    interface::{Capabilities, Full, GroupTable, TableSizing, TableSource, Tally, count_changes},
};
