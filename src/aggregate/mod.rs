//! Hash aggregation within a memory limit.
