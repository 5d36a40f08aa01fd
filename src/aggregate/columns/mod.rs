//! Aggregation over columns, with keys and aggregates that are chosen at run time.
//!
//! A [`GroupBy`] says what to compute. Its [`Aggregator`] takes batches of [`Column`]s, which are
//! borrowed slices in Arrow's layouts, and gives [`Batch`]es of [`Array`]s, whose vectors Arrow can
//! take over without a copy. Any value may be NULL.
//!
//! ```
//! use memctx::aggregate::columns::{Bitmap, Column, Function, GroupBy, Scalar, Type};
//!
//! // SELECT city, count(*), max(degrees) GROUP BY city
//! let query = GroupBy::new([Type::Bytes, Type::F64])
//!     .key(0)
//!     .aggregate(Function::count_rows())
//!     .aggregate(Function::max(1));
//! let mut aggregator = query.builder().limit(4 << 20).build()?;
//!
//! let second_is_null = Bitmap::new(&[0b101], 0);
//! aggregator.push(&[
//!     Column::strs(&["Oslo", "Oslo", "Oslo"]),
//!     Column::new(&[3.5, 99.0, 7.0]).with_validity(second_is_null),
//! ])?;
//!
//! let (mut groups, mut rows) = (aggregator.finish(), 0);
//! while let Some(batch) = groups.next_batch(8192)? {
//!     for row in 0..batch.len() {
//!         let values: Vec<_> = batch.columns().iter().map(|array| array.get(row)).collect();
//!         assert_eq!(values, [Scalar::Bytes(b"Oslo"), Scalar::UInt(3), Scalar::Float(7.0)]);
//!         rows += 1;
//!     }
//! }
//! assert_eq!(rows, 1);
//! # Ok::<(), memctx::aggregate::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose what to compute | [`Function`], or a [`Custom`] one |
//! | Set a limit, a parent account, a pool or where to spill | [`GroupBy::builder`] |
//! | Use several threads | [`Aggregator::combine`] and [`Groups::split`] |
//! | Aggregate in two stages, as across a shuffle | [`PartialAggregator`] and [`GroupBy::merge_states`] |

// # Implementation
//
// This folder supplies a table of groups that is filled a column at a time. The engine, in the
// folder above, decides when that table grows, when its groups move to partitions, and when those
// spill. The engine sees the table only through the traits of `aggregate::table`.
//
// ## Terms
//
// - A *batch* is the columns of one call to `push`, or one `Batch` of output.
// - A *slice* is up to `policy::BATCH` (1024) consecutive rows of a batch, whose keys are looked up
//   together.
// - A *tile* is up to 256 rows of a slice, whose states are updated together.
// - A *streak* is a sequence of consecutive rows with the same key, as in sorted input.
// - A *state* is what one aggregate keeps for one group. It lives in one of three places: the
//   group's *row of words* if its size is fixed, a *store* if it is built in and can grow, or a
//   user's *accumulator* if the function is custom.
// - A *record* is a group as it is saved in a partition: its key, then tagged *pieces* of state.
//
// ## Files
//
// Each imports only those listed before it, so this is also the order in which to read them.
//
// | File         | Holds                                                                    |
// |--------------|--------------------------------------------------------------------------|
// | `data_type`  | `Type`, the type of a column                                             |
// | `invalid`    | `Invalid`, the error for a bad query or batch                            |
// | `data`       | Borrowed columns, owned arrays, their checks, and values as bytes        |
// | `custom`     | The traits of a user's own functions                                     |
// | `query`      | `GroupBy` and `Function`, which say what to compute                      |
// | `words`      | States of a fixed size, and the loops that update, merge and read them   |
// | `plan`       | A checked query, with a place for each state and a source for each array |
// | `table`      | The table: from keys to groups, and from groups to records and back      |
// | `aggregator` | The operator that gives results, and spills through the engine           |
// | `partial`    | The operator that gives partial states, and needs no engine              |
//
// ## The path of a batch
//
// 1. `Aggregator::push` checks the columns (`data::check`) and cuts them into slices.
// 2. The engine has `ColumnInput::add_some` add each slice to the table. That finds or adds the
//    group of every row (`table::keys`), and then updates the stores, the rows of words
//    (`WordLayout::update`) and the accumulators.
// 3. When the table is full, the engine enlarges it, or has it save its groups as records
//    (`table::records`). After `finish`, the engine merges each partition's records into a table
//    again.
// 4. `Groups::next_batch` calls `ColumnTable::output`, which decodes the keys into arrays and makes
//    an array from the states of each aggregate.

mod aggregator;
mod custom;
mod data;
mod data_type;
mod invalid;
mod partial;
mod plan;
mod query;
mod table;
mod words;

pub use aggregator::{Aggregator, Groups};
pub use custom::{Accumulator, Custom, Rows};
pub use data::{Array, Batch, Bitmap, Column, Native, Scalar, Values};
pub use data_type::Type;
pub use invalid::Invalid;
pub use partial::PartialAggregator;
pub use query::{Function, GroupBy};
