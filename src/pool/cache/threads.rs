//! The pool's side of the threads' caches: which are open, and taking their blocks back.
//!
//! # Invariants
//!
//! 1. A cache is on the ring `open` exactly while it is open. Whoever takes it off has recalled it,
//!    and has the pool's reference to it until closing or reopening it.
//! 2. `count` is the number of caches that are open or recalled. Each has drawn [`THREAD_CACHE`] of
//!    allowance.

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::Cache;
use crate::{
    pool::{
        local,
        lock::Lock,
        policy::{self, Millis, NEVER, THREAD_CACHE, THREAD_CACHE_GRACE, THREAD_CACHE_PERIOD},
        ring::{Member, Ring},
        thread_cache::ThreadCache,
    },
    sync::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

/// The most caches that are recalled with one barrier. This bounds what one free may have to do.
const BATCH: usize = 16;

pub(in crate::pool) struct Threads {
    /// The cache that was opened last is at the front.
    pub(in crate::pool) open: Lock<Ring<ThreadCache>>,
    count: AtomicUsize,
    /// The hits of caches that have since been closed.
    past_hits: AtomicU64,
}

impl Threads {
    pub(super) fn new() -> Self {
        Self {
            open: Lock::new(Ring::new()),
            count: AtomicUsize::new(0),
            past_hits: AtomicU64::new(0),
        }
    }

    pub(in crate::pool) fn allowance(&self) -> usize {
        self.count.load(Relaxed) * THREAD_CACHE
    }

    pub(super) fn cached_and_hits(&self) -> (usize, u64) {
        let open = self.open.lock();
        // SAFETY: the pool has a reference to each open cache, by invariant 4 of `thread_cache`.
        let caches = open.iter_from_back().map(|cache| unsafe { cache.as_ref() });
        caches.fold((0, self.past_hits.load(Relaxed)), |(cached, hits), cache| {
            (cached + cache.cached(), hits + cache.hits())
        })
    }
}

impl Cache {
    fn max_thread_caches(&self) -> usize {
        policy::max_thread_caches(self.ledger().cap(), self.ledger().limit())
    }

    pub(in crate::pool) fn allows_thread_caches(&self) -> bool {
        self.max_thread_caches() > 0 && self.ledger().excess(0) == 0
    }

    /// Opens a thread's cache. If too many are open, it takes the place of those opened longest ago.
    ///
    /// # Safety
    ///
    /// The cache is this thread's own, is closed, and is used with no other pool.
    pub(in crate::pool) unsafe fn open(&self, thread_cache: NonNull<ThreadCache>) -> bool {
        let now = (self.clock)();
        let try_open = || {
            // A new cap or limit is stored before this lock is taken to recall every cache.
            let mut open = self.threads.open.lock();
            let has_room = self.threads.count.load(Relaxed) < self.max_thread_caches();
            if has_room {
                self.threads.count.fetch_add(1, Relaxed);
                self.ledger().draw(THREAD_CACHE);
                // SAFETY: the caller's promise. The pool's reference keeps the cache live on the
                // ring.
                unsafe {
                    thread_cache.as_ref().open(now);
                    open.push_front(thread_cache);
                }
            }
            has_room
        };
        let is_open = self.allows_thread_caches()
            && (try_open()
                || (self.recall_some(now.saturating_sub(THREAD_CACHE_GRACE)) && try_open()));
        if is_open {
            self.enforce_bounds(THREAD_CACHE, now);
        }
        is_open
    }

    /// Ages the pool for a thread that is served by its cache alone, and empties that when it is
    /// due.
    ///
    /// # Safety
    ///
    /// The cache is this thread's own, and is used with no other pool.
    pub(in crate::pool) unsafe fn age_for(&self, thread_cache: NonNull<ThreadCache>) {
        let now = (self.clock)();
        // SAFETY: the caller's promise.
        unsafe {
            thread_cache.as_ref().look_often(self.age(now));
            if thread_cache.as_ref().opened_at() + THREAD_CACHE_PERIOD <= now {
                self.close_own(thread_cache);
            }
        }
    }

    /// Empties a cache, unless it is closed or another thread is recalling it. This needs no
    /// barrier.
    ///
    /// # Safety
    ///
    /// As for [`Self::age_for`].
    pub(in crate::pool) unsafe fn close_own(&self, thread_cache: NonNull<ThreadCache>) {
        let mut open = self.threads.open.lock();
        // SAFETY: the caller's promise, and invariant 1.
        unsafe {
            if thread_cache.as_ref().links(0).is_linked() {
                open.remove(thread_cache);
                thread_cache.as_ref().recall();
                drop(open);
                self.close(thread_cache, (self.clock)());
            }
        }
    }

    /// Empties every cache whose thread is not in the middle of using it. `false` if there was none.
    pub(super) fn recall_all(&self) -> bool {
        let batches = self.threads.count.load(Relaxed).div_ceil(BATCH);
        // The lock is taken even if no cache seems open, to wait for one that is being opened.
        (0..batches.max(1)).fold(false, |any, _| self.recall_some(NEVER) | any)
    }

    /// Empties up to a batch of the caches that were opened before `time`. `false` if it emptied
    /// none.
    pub(super) fn recall_some(&self, time: Millis) -> bool {
        let mut recalled = SmallVec::<[NonNull<ThreadCache>; BATCH]>::new();
        let mut open = self.threads.open.lock();
        // SAFETY: the pool's reference keeps each cache live. By invariant 1 this thread has
        // recalled each, and it closes one only after the barrier has shown that the owner is not
        // busy.
        unsafe {
            while recalled.len() < BATCH
                && let Some(thread_cache) =
                    open.back().filter(|thread_cache| thread_cache.as_ref().opened_at() < time)
            {
                open.remove(thread_cache);
                thread_cache.as_ref().recall();
                recalled.push(thread_cache);
            }
            drop(open);
            let others =
                recalled.iter().filter(|&&thread_cache| Some(thread_cache) != local::cache());
            let is_fenced = ThreadCache::barrier(others.map(|thread_cache| thread_cache.as_ref()));
            let mut closed_any = false;
            for thread_cache in recalled {
                if is_fenced && !thread_cache.as_ref().is_busy() {
                    // The owner may have been idle since it opened the cache.
                    self.close(thread_cache, thread_cache.as_ref().opened_at());
                    closed_any = true;
                } else {
                    let (now, mut open) = ((self.clock)(), self.threads.open.lock());
                    thread_cache.as_ref().reopen(now);
                    open.push_front(thread_cache);
                }
            }
            closed_any
        }
    }

    /// Moves a cache's blocks to the shards, and gives up its allowance and the pool's reference.
    ///
    /// # Safety
    ///
    /// As for [`ThreadCache::close`].
    unsafe fn close(&self, thread_cache: NonNull<ThreadCache>, freed_at: Millis) {
        // SAFETY: the caller's promise, and invariant 1. The cache's allowance covers its blocks
        // until the shards' allowances do, so the pool stays within its cap.
        unsafe {
            let hits = thread_cache.as_ref().close(|blocks| {
                self.keep_all(thread_cache.as_ref().shard, blocks, freed_at);
            });
            self.threads.past_hits.fetch_add(hits, Relaxed);
            self.threads.count.fetch_sub(1, Relaxed);
            self.ledger().undraw(THREAD_CACHE);
            ThreadCache::release(thread_cache);
        }
    }
}
