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
