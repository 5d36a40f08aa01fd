//! Models that loom runs over the interleavings of their threads: `.ci/run loom`.
//!
//! They drive the real code through the public API, with `src/sync.rs` putting loom's types in
//! place of the standard ones. Each makes its own pool, since the global one would outlive a run.
#![cfg(memctx_loom)]

mod charges;
mod explore;
mod floors;
mod leases;
mod metering;
mod pool;
mod reports;
mod shared;
mod spill;
#[path = "../memctx/task.rs"]
mod task;
mod waiting;

use explore::{explore, outcomes, race};
