//! Allocator operations on every kind, against a model.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/memctx/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::chunks::run(bytes));
