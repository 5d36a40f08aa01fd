//! How runs and single calls are timed.

use std::time::{Duration, Instant};

use memctx::Pool;

/// Times `run` and returns its result. Lowers `best`, in seconds, if this run was faster.
pub fn keep_best<T>(best: &mut f64, run: impl FnOnce() -> T) -> T {
    // No run starts with memory that an earlier one left in the pool.
    Pool::global().trim();
    let start = Instant::now();
    let result = run();
    *best = best.min(start.elapsed().as_secs_f64());
    result
}

/// Times `call` and returns its result. Raises `longest` if this call took longer.
pub fn keep_longest<T>(longest: &mut Duration, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    *longest = start.elapsed().max(*longest);
    result
}
