//! Edits to a string and writes to a writer under a limit, against the types of std.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/memctx/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::strings::run(bytes));
