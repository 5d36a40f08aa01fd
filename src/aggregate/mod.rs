//! Hash aggregation, SQL's `GROUP BY`, that never passes its memory limit.
//!
//! An [`Aggregator`] takes rows and gives [`Groups`]. Its table, keys, states and buffers all come
//! from contexts under one account, and what does not fit goes to a temporary file. Its types are
//! fixed at compile time; [`columns`] has the same engine for queries that are known at run time.
//!
//! ```
//! use memctx::aggregate::{Aggregator, Sum};
//!
//! // Half a million groups in 1 MiB.
//! let mut sums = Aggregator::<u64, _>::new(Sum::<i64>::new(), 1 << 20)?;
//! sums.push_batch((0..1_000_000).map(|row| (row % 500_000, 21)))?;
//!
//! let mut groups = sums.finish();
//! while let Some((_key, sum)) = groups.next_group()? {
//!     assert_eq!(sum, 42);
//! }
//! assert_eq!(groups.stats().groups(), 500_000);
//! assert!(groups.stats().peak() <= 1 << 20);
//! # Ok::<(), memctx::aggregate::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Group by | a [`Key`]: an integer, a tuple, any other [`Fixed`] type, `[u8]` or `str` |
//! | Compute | [`Count`], [`Sum`], [`Average`], [`Min`], [`Max`], [`First`], [`Last`], [`List`], [`Concat`], [`CountDistinct`], or an [`Aggregate`] of your own |
//! | Compute several | a tuple of them, or a `Vec` |
//! | Skip missing inputs | [`Optional`] |
//! | Share a budget, or choose where to spill | [`Builder`] |
//! | Bound the disk space of several operators | [`DiskQuota`] |
//! | Use several threads | [`Aggregator::combine`] and [`Groups::split`] |
//!
//! The `State` types of the built-in aggregates, and the pieces that they save, may change in any
//! release. To build on one, name its state as `<G as Aggregate>::State<A>` and call its methods.

#![forbid(unsafe_code)]

mod aggregator;
mod budget;
mod builder;
mod builtin;
mod codec;
pub mod columns;
mod distinct;
mod engine;
mod error;
mod fixed;
mod function;
mod groups;
mod keys;
mod memory;
mod neighbours;
mod old_names;
mod operator;
mod pages;
mod partitions;
mod policy;
mod quota;
mod rows;
mod spill;
mod stats;
mod storage;
mod table;
mod value;

pub use aggregator::Aggregator;
pub use builder::Builder;
pub use builtin::{
    Average, Concat, Count, CountDistinct, First, Items, Last, List, Max, Min, Number, Optional,
    Outputs, Sum,
};
pub use error::{Error, Shortage};
pub use fixed::Fixed;
pub use function::{Aggregate, Sink};
pub use groups::Groups;
pub use quota::DiskQuota;
pub use stats::Stats;
pub use storage::{SpillFile, Storage};
pub use value::{Key, Ordered, Value};

/// The smallest limit that an operator accepts, and its default floor: 256 KiB.
pub const MIN_LIMIT: usize = 256 << 10;
