//! The table for columns. A batch first gets all its group numbers, and then the aggregates take
//! their columns in tight loops.

mod accumulators;
mod column_table;
mod direct;
mod encoder;
mod input;
mod keys;
mod lists;
mod picks;
mod piece_tag;
mod records;
mod resolve;
mod ropes;
mod short_keys;
mod states;
mod store;
mod word_records;

pub(super) use self::{column_table::ColumnTable, input::ColumnInput, piece_tag::PieceTag};
