#![doc = include_str!("../README.md")]
#![cfg_attr(memctx_allocator_gate, feature(allocator_api))]

// Each module imports only from those declared before it.
mod atomic;
mod clock;
#[cfg(feature = "aggregate")]
mod hint;
mod raw;
mod safe_point;
mod sanitizer;
mod spare;

mod meter;

mod sync;

mod name;
mod wake;

mod report;

mod account;
mod pool;

mod kind;

mod context;

#[cfg(feature = "aggregate")]
pub mod aggregate;
pub mod collections;

/// allocator-api2 0.2, whose `Allocator` trait hashbrown uses, with its `Vec` and `Box`.
pub use allocator_api2;

pub use account::{
    Account, Budget, CheckedReader, Fault, Limit, OutOfMemory, Reason, Reservation, SpillFlag,
};
pub use context::{
    Arena, Branch, Child, Context, Family, Overdraft, Owned, Root, RootBuilder, Shared, VecExt,
};
pub use kind::{AllocSet, Bump, Generation, Kind, Slab};
pub use meter::{Metered, unmetered};
pub use pool::{Pool, PoolStats};
pub use report::{Holder, Report, ReportEntry, Usage, Waiter};
