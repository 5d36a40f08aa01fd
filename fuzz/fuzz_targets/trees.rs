//! Trees of contexts, and trees of accounts with limits and floors, against their models.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/memctx/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [first, rest @ ..] if first % 2 == 0 => model::trees::run(rest),
    [_, rest @ ..] => model::accounts::run(rest),
    [] => {}
});
