//! Running a model of two threads. The pool's own models use this too.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fmt::Debug,
    sync::{Arc, Mutex},
};

/// Enough to interrupt both a charge and its undoing. `LOOM_MAX_PREEMPTIONS` overrides it.
const PREEMPTIONS: usize = 3;

thread_local! {
    static NEW_THREAD_STARTS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `model` on the schedules within the bound, with each of its two threads starting in turn.
///
/// Loom remembers only the last access to an atomic. So it misses the race between a load and
/// another thread's later store if that thread loads first, and finds it in the opposite order.
pub fn explore(model: impl Fn() + Send + Sync + 'static) {
    explore_within(PREEMPTIONS, model);
}

/// The same with another bound, for a model that has too many steps for the usual one.
pub fn explore_within(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    let model = Arc::new(model);
    for new_thread_starts in [false, true] {
        NEW_THREAD_STARTS.set(new_thread_starts);
        let model = model.clone();
        builder.check(move || {
            let model = model.clone();
            // The first thread's stack, of 32 KiB, is too small to build a pool on without
            // optimisation.
            let roomy = loom::thread::Builder::new().stack_size(1 << 14);
            roomy.spawn(move || model()).unwrap().join().unwrap();
        });
    }
}

/// Explores `model`, and checks that each of `expected`, and nothing else, comes of some schedule.
/// So a model fails if its threads no longer race.
pub fn outcomes<T: Ord + Debug + Send + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let record = seen.clone();
    explore(move || {
        let outcome = model();
        record.lock().unwrap().insert(outcome);
    });
    assert_eq!(*seen.lock().unwrap(), expected.into_iter().collect());
}

/// Runs `there` on a new thread and `here` on this one, each with its own clone of `state`.
pub fn race<S: Clone + 'static, A: 'static, B>(
    state: &S,
    there: impl FnOnce(S) -> A + 'static,
    here: impl FnOnce(S) -> B,
) -> (A, B) {
    let (theirs, ours) = (state.clone(), state.clone());
    let thread = loom::thread::spawn(move || there(theirs));
    if NEW_THREAD_STARTS.get() {
        loom::thread::yield_now();
    }
    let here = here(ours);
    (thread.join().unwrap(), here)
}
