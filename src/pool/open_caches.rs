//! The list of a pool's open thread caches. `central/recall` adds and removes them.
//!
//! # Invariants
//!
//! 1. A cache is on the ring `open` exactly while it is open. The thread that takes a cache off the
//!    ring has recalled it, and has the pool's reference to it until it closes or reopens the
//!    cache.
//! 2. `count` is the number of caches that are open or recalled. Each has drawn
//!    [`THREAD_CACHE_BYTES`] of allowance.

use super::{lock::ForkLock, policy::THREAD_CACHE_BYTES, ring::Ring, thread_cache::ThreadCache};
use crate::sync::{AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(super) struct OpenCaches {
    /// The cache that was opened last is at the front.
    pub(super) open: ForkLock<Ring<ThreadCache>>,
    pub(super) count: AtomicUsize,
    /// The hits of caches that have since been closed.
    pub(super) past_hits: AtomicU64,
}

impl OpenCaches {
    pub(super) fn new() -> Self {
        Self {
            open: ForkLock::new(Ring::new()),
            count: AtomicUsize::new(0),
            past_hits: AtomicU64::new(0),
        }
    }

    /// The part of the cap that the thread caches have drawn.
    pub(super) fn allowance(&self) -> usize {
        self.count.load(Relaxed) * THREAD_CACHE_BYTES
    }

    /// The bytes in the open caches, and the hits of all caches so far.
    pub(super) fn cached_and_hits(&self) -> (usize, u64) {
        let open = self.open.lock();
        // SAFETY: the pool has a reference to each open cache, by invariant 4 of `thread_cache`.
        let caches = open.iter_from_back().map(|cache| unsafe { cache.as_ref() });
        caches.fold((0, self.past_hits.load(Relaxed)), |(cached, hits), cache| {
            (cached + cache.cached(), hits + cache.hits())
        })
    }
}
