//! Tests of the pool over a fake operating system, with a clock that the tests set.
//!
//! `fake` is the operating system, and `rig` puts a central cache over it and checks the contents
//! of blocks. The other files use those two: `model` for random operations, `retention` for what is
//! kept and returned, `costs` for the work that a miss does, and `races` for loom's models.
// The loom models and the fuzz target each use only part of the rig.
#![cfg_attr(any(memctx_loom, not(test)), allow(dead_code))]

#[cfg(all(test, not(memctx_loom)))]
mod costs;
mod fake;
#[cfg(not(memctx_loom))]
pub(crate) mod model;
#[cfg(all(test, memctx_loom))]
mod races;
#[cfg(all(test, not(memctx_loom)))]
mod retention;
mod rig;
