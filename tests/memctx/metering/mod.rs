//! Charging accounts for std's own types. This test program's global allocator is a `Metered`.

mod allocator;
mod bookkeeping;
mod declarations;
mod limits;
mod safe_points;
mod scopes;
mod threads;

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use memctx::{Account, Limit};

/// The stated lag of a total, for each thread that is in a scope.
const LAG: usize = 32 << 10;

/// One allocation of `len` bytes, which the optimiser cannot leave out.
fn bytes(len: usize) -> Vec<u8> {
    black_box(vec![1; len])
}

fn unlimited(name: &'static str) -> Account {
    Account::new(name, Limit::NONE)
}

/// Waits for what the helper thread is to do. This calls nothing that could do it instead.
#[track_caller]
fn eventually(mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}
