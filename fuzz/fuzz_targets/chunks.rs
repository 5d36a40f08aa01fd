//! Allocator calls on every kind, and the `alloc` methods and branches, against their models.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/memctx/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [first, rest @ ..] if first % 2 == 0 => model::chunks::run(rest),
    [_, rest @ ..] => model::placing::run(rest),
    [] => {}
});
