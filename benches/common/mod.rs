//! The contenders and workloads that the benchmarks share.

pub mod contenders;
pub mod workloads;
