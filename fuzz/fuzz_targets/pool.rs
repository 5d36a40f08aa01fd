//! The pool over a fake operating system that can fail any call and have any page size.
//!
//! The library's public API cannot put a fake system under a pool, so this target compiles the
//! pool's source files itself, with the few modules that they import.
#![no_main]
#![allow(dead_code, unexpected_cfgs, unused_imports)]

#[path = "../../src/atomic.rs"]
mod atomic;
#[path = "../../src/clock.rs"]
mod clock;
#[path = "../../src/pool/mod.rs"]
mod pool;
#[path = "../../src/raw.rs"]
mod raw;
#[path = "../../src/safe_point.rs"]
mod safe_point;
#[path = "../../src/sanitizer.rs"]
mod sanitizer;
#[path = "../../src/spare.rs"]
mod spare;
#[path = "../../src/sync.rs"]
mod sync;

/// Nothing is metered here.
mod meter {
    pub fn pause<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pool::tests::model::run(bytes));
