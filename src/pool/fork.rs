//! Keeps every pool usable in the child of a `fork`.
//!
//! Only the forking thread lives on in the child, so a lock that another thread held would stay
//! locked for ever. To prevent that, the forking thread takes every pool's locks before the fork,
//! and both processes unlock them after it. This cannot deadlock, since no other thread waits while
//! it holds one of those locks (invariant 1 of `shard`).
//!
//! # Invariants
//!
//! 1. Every central cache on `POOLS` is live and does not move. It is put there before any of its
//!    locks is taken.
//! 2. The handlers may be registered more than once, since threads can race to register them.
//!    `DEPTH` makes only the outermost pair act.
//! 3. A central cache's `fork_links` are touched only under the lock of `POOLS`.

use std::{
    cell::Cell,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use super::{
    central::CentralCache,
    lock::ForkLock,
    ring::{Ring, RingLinks, RingMember},
};

static POOLS: ForkLock<Ring<CentralCache>> = ForkLock::new(Ring::new());
/// Whether the handlers are registered. This is not a `Once`, because a fork during its
/// initialisation would leave the child waiting for ever.
static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);

// How many calls of `before_fork` on this thread still await their `after_fork` (invariant 2).
thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

impl RingMember for CentralCache {
    fn links(&self, _: usize) -> &RingLinks<Self> {
        &self.fork_links.0
    }
}

/// Registers the cache that `place` returns, so that every later fork takes its locks. No fork
/// happens during the call to `place`.
///
/// # Safety
///
/// The cache is not dropped or moved until it is passed to [`unprotect`].
pub(super) unsafe fn protect_from_forks<'a>(
    place: impl FnOnce() -> &'a CentralCache,
) -> &'a CentralCache {
    if !HAS_HANDLERS.load(Acquire) {
        // Registering fails only for lack of memory, and then the next pool tries again.
        //
        // SAFETY: the handlers are functions that any thread may call.
        let error =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
        HAS_HANDLERS.fetch_or(error == 0, Release);
    }
    let mut pools = POOLS.lock();
    let cache = place();
    // SAFETY: the caller keeps the cache in place until `unprotect` removes it (invariant 1), and
    // `POOLS` is the only ring of central caches.
    unsafe { pools.push_front(cache.into()) };
    cache
}

/// Undoes [`protect_from_forks`].
pub(super) fn unprotect(cache: &CentralCache) {
    // SAFETY: the cache is live, and `POOLS` is the only ring of caches.
    unsafe { POOLS.lock().remove(cache.into()) };
}

extern "C" fn before_fork() {
    if DEPTH.replace(DEPTH.get() + 1) > 0 {
        return;
    }
    let pools = POOLS.lock();
    // SAFETY: by invariant 1 the caches and their locks stay in place while `POOLS` is locked, and
    // `after_fork` unlocks `POOLS` last. `pools` is the guard of `POOLS`.
    unsafe {
        for cache in pools.iter_from_back().map(|cache| cache.as_ref()) {
            cache.open_caches.open.lock_for_fork();
            // With the depot locked, no shard is created.
            cache.shards.depot.state.lock_for_fork();
            cache
                .shards
                .all()
                .filter(|s| !s.is_depot())
                .for_each(|shard| shard.state.lock_for_fork());
        }
        POOLS.store_guard(pools);
    }
}

extern "C" fn after_fork() {
    if DEPTH.replace(DEPTH.get() - 1) > 1 {
        return;
    }
    // SAFETY: `before_fork` took these same locks on this thread, and the caches are live
    // (invariant 1). `all` yields the depot last, so no new shard can appear during the loop.
    unsafe {
        let Some(pools) = POOLS.take_guard() else { return };
        for cache in pools.iter_from_back().map(|cache| cache.as_ref()) {
            cache.open_caches.open.take_guard();
            cache.shards.all().for_each(|shard| drop(shard.state.take_guard()));
        }
    }
}
