//! Keeps every pool usable in the child of a `fork`.
//!
//! Only the forking thread lives on in the child, so a lock that another thread held would stay
//! locked for ever. So the forking thread takes every pool's locks first, and both processes
//! release them. No other thread waits while it holds one of those locks, so this cannot deadlock.
//!
//! # Invariants
//!
//! 1. Every cache on `POOLS` is live and does not move. It is there before any of its locks is
//!    taken.
//! 2. The handlers may be registered more than once. `DEPTH` makes only the outermost pair act.

use std::{
    cell::Cell,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

use crate::pool::{
    cache::Cache,
    lock::Lock,
    ring::{Links, Member, Ring},
};

static POOLS: Lock<Ring<Cache>> = Lock::new(Ring::new());
/// This is no `Once`, which a fork could leave running for ever.
static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

/// A cache's place on `POOLS`.
pub(in crate::pool) struct Listing(Links<Cache>);

// SAFETY: the links are touched only under the lock of `POOLS`.
unsafe impl Send for Listing {}
// SAFETY: as above.
unsafe impl Sync for Listing {}
impl std::panic::UnwindSafe for Listing {}
impl std::panic::RefUnwindSafe for Listing {}

impl Listing {
    pub(in crate::pool) fn new() -> Self {
        Self(Links::new())
    }
}

impl Member for Cache {
    fn links(&self, _: usize) -> &Links<Self> {
        &self.listing.0
    }
}

/// Has every later fork lock the cache that `place` returns. No fork happens while `place` runs.
///
/// # Safety
///
/// The cache stays live, and where it is, until it is passed to [`unprotect`].
pub(in crate::pool) unsafe fn protect_from_forks<'a>(
    place: impl FnOnce() -> &'a Cache,
) -> &'a Cache {
    if !HAS_HANDLERS.load(Acquire) {
        // SAFETY: the handlers are functions that any thread may call. This fails only for lack of
        // memory, and then the next pool tries again.
        let error = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
        HAS_HANDLERS.fetch_or(error == 0, Release);
    }
    let mut pools = POOLS.lock();
    let cache = place();
    // SAFETY: the caller's promise.
    unsafe { pools.push_front(cache.into()) };
    cache
}

pub(in crate::pool) fn unprotect(cache: &Cache) {
    // SAFETY: the cache is live, and `POOLS` is the only ring of caches.
    unsafe { POOLS.lock().remove(cache.into()) };
}

extern "C" fn before() {
    if DEPTH.replace(DEPTH.get() + 1) > 0 {
        return;
    }
    let pools = POOLS.lock();
    // SAFETY: by invariant 1 the caches last while `POOLS` is held, and `after` releases that last.
    unsafe {
        for cache in pools.iter_from_back().map(|cache| cache.as_ref()) {
            cache.threads.open.hold();
            // With the depot locked, no shard is created.
            cache.shards.depot.holdings.hold();
            cache.shards.all().filter(|s| !s.is_depot()).for_each(|shard| shard.holdings.hold());
        }
        POOLS.keep(pools);
    }
}

extern "C" fn after() {
    if DEPTH.replace(DEPTH.get() - 1) > 1 {
        return;
    }
    // SAFETY: `before` took these same locks on this thread. The depot comes last in `all`.
    unsafe {
        let Some(pools) = POOLS.release() else { return };
        for cache in pools.iter_from_back().map(|cache| cache.as_ref()) {
            cache.threads.open.release();
            cache.shards.all().for_each(|shard| drop(shard.holdings.release()));
        }
    }
}
