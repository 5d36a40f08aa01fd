//! Aggregation of columns and of rows, each against its model.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/aggregate/column_model/mod.rs"]
mod column_model;
#[path = "aggregate/rows.rs"]
mod rows;

use std::hash::{DefaultHasher, Hash, Hasher};

use column_model::{Choices, Scale};
use memctx::aggregate::MIN_LIMIT;

/// The size of the case for an input with this hash.
///
/// Small cases are quick, and spill when they are told to. Only a large case fills the memory. The
/// size goes by the hash because the fuzzer would keep mutating any byte that chose large cases,
/// which reach the most code, and would soon run little else.
fn scale(hash: u64) -> Scale {
    let (most_rows, most_bytes, has_many_groups) = match hash % 256 {
        0 => (5000, 1 << 20, true),
        1..8 => (300, 32 << 10, false),
        _ => (16, 4 << 10, false),
    };
    Scale { most_rows, most_bytes, has_many_groups, least_limit: MIN_LIMIT }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let scale = scale(hasher.finish());
    match bytes {
        [first, rest @ ..] if first % 4 == 3 => rows::check(rest, scale.most_bytes),
        [_, rest @ ..] => {
            column_model::check(&mut Choices::new(rest, 0), scale);
        }
        [] => {}
    }
});
