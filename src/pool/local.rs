//! What a thread keeps for itself: the number of its shard, and its cache of the global pool's
//! blocks. `global` sets this state up and tears it down.
//!
//! # Invariants
//!
//! 1. `cache`, if set, is this thread's own, and the thread has a reference to it.
//! 2. `cache` is set only while `global::end_thread` is still to be called. The thread-local itself
//!    has no destructor, so it stays usable while other thread-locals are being destroyed.

use std::{cell::Cell, ptr::NonNull};

use super::thread_cache::ThreadCache;

pub(super) struct ThreadState {
    pub(super) cache: Cell<Option<NonNull<ThreadCache>>>,
    pub(super) shard: Cell<Option<usize>>,
    /// Whether `global::end_thread` is still to be called.
    pub(super) is_watched: Cell<bool>,
    /// How many frees remain before the thread tries again to open its cache.
    pub(super) frees_until_try: Cell<u32>,
}

thread_local! {
    pub(super) static LOCAL: ThreadState = const {
        ThreadState {
            cache: Cell::new(None),
            shard: Cell::new(None),
            is_watched: Cell::new(false),
            frees_until_try: Cell::new(0),
        }
    };
}

impl ThreadState {
    #[inline(always)]
    pub(super) fn cache(&self) -> Option<&ThreadCache> {
        // SAFETY: the thread's reference keeps the cache live while `cache` is set (invariant 1).
        self.cache.get().map(|cache| unsafe { cache.as_ref() })
    }
}

/// This thread's cache, if it has one.
pub(super) fn own_cache() -> Option<NonNull<ThreadCache>> {
    LOCAL.try_with(|local| local.cache.get()).ok()?
}
