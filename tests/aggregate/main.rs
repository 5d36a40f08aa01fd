//! Tests of `memctx::aggregate` and of the `group_by` example.

mod accumulators;
mod batches;
mod bounded_work;
mod builtins;
mod closed_table;
mod column_limits;
mod column_model;
mod example;
mod faults;
mod heap;
mod invalid;
mod large_rows;
mod limits;
mod median;
mod memory;
mod model;
mod neighbours;
mod partial;
mod sharing;
mod shortages;
mod spill_files;
mod sql;
mod support;
mod tasks;
mod threads;

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../examples/group_by/main.rs"]
mod group_by;
