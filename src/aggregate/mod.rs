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

// # How the folder works
//
// An *operator* is one aggregation as its user sees it. It drives an *engine*, which puts rows in a
// hash *table* that has one *group*, a key and a *state*, for each key. When the table is full it
// is *flushed*: each state is saved as byte strings, its *pieces*, and the key and the pieces make
// a *record*. The hash of the key sends the record to one of several *partitions*. A partition's
// bytes are in *pages* in memory until those run out, and are then *spilled* to a file as a *run*.
// Operators under the same parent account are *neighbours*.
//
// These terms are also used throughout:
//
// - A *refusal* is the `OutOfMemory` from an allocation that was denied. Refusals are routine here:
//   they are how the engine learns that a table is full or that the pages have run out.
// - An account's *floor* is memory that its parent is charged for in advance, so that no neighbour
//   can take it.
// - A *shortage* is a refusal that the operator cannot cure by spilling, but its neighbours could.
// - A *host's budget* is a `Budget` of the program around the crate, on which the top account
//   draws.
// - To *evict* pages is to spill them and free their memory.
// - A *step* is a piece of work that reads or writes a bounded number of bytes.
// - To *merge* a record is to add its pieces to the state of its key. To *merge pages* is to do so
//   for the records in them, and to write back one state for each key.
//
// The code relies on these rules:
//
// - The records of a key stay in the order of their rows, which `First`, `Last` and `List` need. So
//   a row may go straight to a partition only while the table holds no earlier rows of its key.
// - A row is applied whole or not at all, so after a refusal the engine can make room and retry it.
// - The pages have a floor of their own, so a full table can always be flushed (see `budget`).
// - Once an error may have lost rows, every later call fails too (see `operator`).
//
// The modules form layers, each of which imports only from those listed before it:
//
// | Layer | Modules |
// |---|---|
// | Basics | `policy` (thresholds and decisions), `error`, `stats`, `memory`, `quota`, `storage` |
// | Values | `fixed`, `codec`, `keys`, `value`, `function` (the `Aggregate` trait), `builtin` |
// | Memory limits | `neighbours` (asking others to spill), `budget` (one engine's accounts) |
// | Records | `pages`, `spill` (the file), `partitions` |
// | Algorithm | `table`, `engine`, `rows` (the row API's table), `distinct`, `operator` |
// | Public API | `builder`, `groups`, `aggregator`, `columns` |
//
// The one exception is that `error` wraps `columns::Invalid`, which imports nothing from here.
//
// For a first reading, follow one row:
//
// 1. `aggregator`: `push` calls `Operator::take_rows`, which makes any failure final, and
//    `Engine::feed`.
// 2. `engine::ingest` adds the row to the table, through `rows`. If the table is full, `policy`
//    decides whether it grows or is flushed.
// 3. `partitions` writes the flushed records to pages, and spills when a page is refused.
// 4. After the last row, `engine::finish` reads each partition into an empty table. All the records
//    of a key are in one partition, so that table's groups are complete. A partition that does not
//    fit goes through steps 2 to 4 again with another hash, one *level* deeper.
// 5. `groups` gives out the groups of each such table.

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
