//! Tests of `memctx::aggregate` and of the `group_by` example.

mod accumulators;
mod builtins;
mod column_model;
mod example;
mod faults;
mod heap;
mod limits;
mod model;
mod sharing;
mod support;
mod tasks;

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../examples/group_by/main.rs"]
mod group_by;
