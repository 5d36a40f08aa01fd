//! The contexts, accounts and pool, through the public API.
#![cfg_attr(memctx_allocator_gate, feature(allocator_api))]

mod accounts;
mod allocators;
mod asking;
mod asynchronous;
mod chunks;
mod cleanups;
mod cooperation;
mod crowd;
mod floors;
mod kinds;
mod leases;
mod limits;
mod metering;
mod misuse;
mod model;
mod pool;
mod properties;
mod reports;
mod support;
mod task;
mod threads;
mod tree;
mod types;
mod waiting;
mod wakers;
