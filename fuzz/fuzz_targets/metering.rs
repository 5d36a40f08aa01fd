//! Metered allocations of any size and alignment, in nested scopes on several threads, against a
//! model.
#![no_main]

use std::alloc::System;

use memctx::Metered;

#[allow(dead_code)]
#[path = "../../tests/memctx/model/mod.rs"]
mod model;

#[global_allocator]
static HEAP: Metered<System> = Metered::new(System);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::metering::run(bytes));
