//! The pool's side of the threads' caches: which are open, and taking their blocks back.

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::CentralCache;
use crate::{
    pool::{
        local,
        policy::{
            self, Millis, NEVER, THREAD_CACHE_BYTES, THREAD_CACHE_GRACE, THREAD_CACHE_PERIOD,
        },
        ring::RingMember,
        thread_cache::ThreadCache,
    },
    sync::Ordering::Relaxed,
};

/// The most caches that are recalled with one barrier. This bounds what one free may have to do.
const RECALL_BATCH: usize = 16;

impl CentralCache {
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
    pub(in crate::pool) unsafe fn open_thread_cache(
        &self,
        thread_cache: NonNull<ThreadCache>,
    ) -> bool {
        let now = (self.clock)();
        let try_open = || {
            // A new cap or limit is stored before this lock is taken to recall every cache.
            let mut open = self.open_caches.open.lock();
            let has_room = self.open_caches.count.load(Relaxed) < self.max_thread_caches();
            if has_room {
                self.open_caches.count.fetch_add(1, Relaxed);
                self.ledger().draw_allowance(THREAD_CACHE_BYTES);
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
            self.enforce_bounds(THREAD_CACHE_BYTES, now);
        }
        is_open
    }

    /// Ages the pool for a thread that is served by its cache alone, and empties that when it is
    /// due.
    ///
    /// # Safety
    ///
    /// The cache is this thread's own, and is used with no other pool.
    pub(in crate::pool) unsafe fn sweep_for_thread(&self, thread_cache: NonNull<ThreadCache>) {
        let now = (self.clock)();
        // SAFETY: the caller's promise.
        unsafe {
            thread_cache.as_ref().check_clock_on_every_hit(self.sweep_if_due(now));
            if thread_cache.as_ref().opened_at() + THREAD_CACHE_PERIOD <= now {
                self.close_own_cache(thread_cache);
            }
        }
    }

    /// Empties a cache, unless it is closed or another thread is recalling it. This needs no
    /// barrier.
    ///
    /// # Safety
    ///
    /// As for [`Self::sweep_for_thread`].
    pub(in crate::pool) unsafe fn close_own_cache(&self, thread_cache: NonNull<ThreadCache>) {
        let mut open = self.open_caches.open.lock();
        // SAFETY: the caller's promise, and invariant 1.
        unsafe {
            if thread_cache.as_ref().links(0).is_linked() {
                open.remove(thread_cache);
                thread_cache.as_ref().recall();
                drop(open);
                self.close_recalled(thread_cache, (self.clock)());
            }
        }
    }

    /// Empties every cache whose thread is not in the middle of using it. `false` if there was none.
    pub(super) fn recall_all(&self) -> bool {
        let batches = self.open_caches.count.load(Relaxed).div_ceil(RECALL_BATCH);
        // The lock is taken even if no cache seems open, to wait for one that is being opened.
        (0..batches.max(1)).fold(false, |any, _| self.recall_some(NEVER) | any)
    }

    /// Empties up to a batch of the caches that were opened before `time`. `false` if it emptied
    /// none.
    pub(super) fn recall_some(&self, time: Millis) -> bool {
        let mut recalled = SmallVec::<[NonNull<ThreadCache>; RECALL_BATCH]>::new();
        let mut open = self.open_caches.open.lock();
        // SAFETY: the pool's reference keeps each cache live. By invariant 1 this thread has
        // recalled each, and it closes one only after the barrier has shown that the owner is not
        // busy.
        unsafe {
            while recalled.len() < RECALL_BATCH
                && let Some(thread_cache) =
                    open.back().filter(|thread_cache| thread_cache.as_ref().opened_at() < time)
            {
                open.remove(thread_cache);
                thread_cache.as_ref().recall();
                recalled.push(thread_cache);
            }
            drop(open);
            let others =
                recalled.iter().filter(|&&thread_cache| Some(thread_cache) != local::own_cache());
            let is_fenced = ThreadCache::barrier(others.map(|thread_cache| thread_cache.as_ref()));
            let mut closed_any = false;
            for thread_cache in recalled {
                if is_fenced && !thread_cache.as_ref().is_busy() {
                    // The owner may have been idle since it opened the cache.
                    self.close_recalled(thread_cache, thread_cache.as_ref().opened_at());
                    closed_any = true;
                } else {
                    let (now, mut open) = ((self.clock)(), self.open_caches.open.lock());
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
    unsafe fn close_recalled(&self, thread_cache: NonNull<ThreadCache>, freed_at: Millis) {
        // SAFETY: the caller's promise, and invariant 1. The cache's allowance covers its blocks
        // until the shards' allowances do, so the pool stays within its cap.
        unsafe {
            let hits = thread_cache.as_ref().close(|blocks| {
                self.keep_all(thread_cache.as_ref().shard, blocks, freed_at);
            });
            self.open_caches.past_hits.fetch_add(hits, Relaxed);
            self.open_caches.count.fetch_sub(1, Relaxed);
            self.ledger().return_allowance(THREAD_CACHE_BYTES);
            ThreadCache::drop_reference(thread_cache);
        }
    }
}
