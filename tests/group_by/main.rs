//! The `group_by` example, from its command line to its output.

mod aggregates;
mod dialects;
mod numbers;
mod rows;
mod support;

#[allow(dead_code, reason = "the example's `main` is not called")]
#[path = "../../examples/group_by/main.rs"]
mod example;
