//! Tests of the library on `wasm32-unknown-unknown`. `.ci/run wasm` builds and runs them.
//!
//! Every exported function is a test, and `run.mjs` calls each in a fresh instance, so the global
//! pool starts empty. To add one, write this in any module:
//!
//! ```ignore
//! #[unsafe(no_mangle)]
//! extern "C" fn a_sum_is_right() { assert_eq!(1 + 1, 2) }
//! ```

mod accounts;
mod aggregation;
mod contexts;
mod harness;
mod pools;

use std::alloc::System;

use memctx::Metered;

#[global_allocator]
static HEAP: Metered<System> = Metered::new(System);
