//! The platform's part, from the standard library alone.

use std::sync::LazyLock;

use crate::{
    clock::Instant,
    pool::{cache::Cache, local, policy::Millis, source::Source},
};

pub(in crate::pool) fn source() -> Option<Source> {
    None
}

/// A clock that never goes back. It stands still in a model, which must do the same on each run.
pub(in crate::pool) fn now() -> Millis {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    if cfg!(memctx_loom) { 0 } else { START.elapsed().as_millis() as Millis }
}

pub(in crate::pool) fn can_fence_other_threads() -> bool {
    false
}

pub(in crate::pool) fn fence_other_threads() -> bool {
    false
}

/// Has [`local::end_thread`] called as this thread ends. `false` if it is too late for that.
pub(in crate::pool) fn watch_for_thread_end() -> bool {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            local::end_thread();
        }
    }
    thread_local!(static WATCH: Watch = const { Watch });
    WATCH.try_with(|_| ()).is_ok()
}

pub(in crate::pool) struct Listing;

impl Listing {
    pub(in crate::pool) fn new() -> Self {
        Self
    }
}

/// # Safety
///
/// This version needs no promise.
pub(in crate::pool) unsafe fn protect_from_forks<'a>(
    place: impl FnOnce() -> &'a Cache,
) -> &'a Cache {
    place()
}

pub(in crate::pool) fn unprotect(_: &Cache) {}
