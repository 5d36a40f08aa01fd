//! The hash table of groups for columns.
//!
//! A slice of input is added in two passes. The first finds or adds the group of every row, which
//! gives an array of group numbers. In the second, each aggregate reads its column in a tight loop
//! and updates those groups. [`ColumnInput::add_some`] does both, and is the place to start
//! reading.
//!
//! Keys are kept as encoded bytes in an index, which numbers the groups from zero. A *short* key
//! has at most 15 bytes, so that it fits in two words with its length. A *padded* key has any
//! length, and is read from a buffer that may go on past its end. A row *passes* the table if it is
//! written straight to a partition as a record, which the engine asks for when grouping does not
//! pay.
//!
//! Each file imports only those listed before it.
//!
//! | Part | File | Holds |
//! |---|---|---|
//! | Keys | [`short_keys`] | Packing key columns into short keys |
//! | | [`encoder`] | The choice of short or padded keys, and the buffer for padded ones |
//! | | [`resolve`] | The loops that look encoded keys up in the index |
//! | | [`direct`] | An array from small integers to groups, which avoids hashing |
//! | | [`keys`] | The choice among those ways for each slice |
//! | States | [`store`] | The trait of built-in states that can grow |
//! | | [`picks`] | The store for a minimum, maximum, first or last string |
//! | | [`ropes`], [`lists`] | The store for lists and concatenations |
//! | | [`accumulators`] | Calling custom functions, and charging for their memory |
//! | | [`piece_tag`] | The tag that says which state a piece of a record holds |
//! | | [`states`] | All the states of a table |
//! | Records | [`word_records`] | Quick paths for groups that have only a row of words |
//! | | [`records`] | Saving and merging any group |
//! | Table | [`column_table`] | [`ColumnTable`], and its output |
//! | | [`input`] | Adding a slice of input |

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
