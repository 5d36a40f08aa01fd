//! Tests of `memctx::aggregate`.

mod accumulators;
mod batches;
mod bounded_work;
mod builtins;
mod closed_table;
mod column_limits;
mod column_model;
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
