//! The pool's side of the thread caches: opening them, and taking their blocks back.
//!
//! `thread_cache` explains how a recall excludes the cache's owner, and `open_caches` has the
//! invariants of the list of open caches.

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

/// The most caches that are recalled with one barrier. A larger batch needs fewer barriers, each of
/// which may be a system call, but adds to what one free may have to do. The exact value is
/// arbitrary.
const RECALL_BATCH: usize = 16;

impl CentralCache {
    fn max_thread_caches(&self) -> usize {
        policy::max_thread_caches(self.ledger().cap(), self.ledger().limit())
    }

    pub(in crate::pool) fn allows_thread_caches(&self) -> bool {
        self.max_thread_caches() > 0 && self.ledger().excess(0) == 0
    }

    /// Opens a thread's cache, and returns whether it did. If too many caches are open, first
    /// recalls those that were opened longest ago.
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
            // `set_cap` and `set_limit` store the new value, and then take this lock to recall
            // every cache. So either the new value is seen here, or this cache is recalled.
            let mut open = self.open_caches.open.lock();
            let has_room = self.open_caches.count.load(Relaxed) < self.max_thread_caches();
            if has_room {
                self.open_caches.count.fetch_add(1, Relaxed);
                self.ledger().draw_allowance(THREAD_CACHE_BYTES);
                // SAFETY: the caller guarantees that the cache is its own and closed, so it is live
                // and on no ring. `open` adds the pool's reference, which keeps the cache live on
                // the ring (invariant 4 of `thread_cache`).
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

    /// Does the periodic work for a thread that its cache alone has been serving. Takes a step of
    /// the sweep if one is due, and empties the cache once it has been open for
    /// [`THREAD_CACHE_PERIOD`].
    ///
    /// # Safety
    ///
    /// The cache is this thread's own, and is used with no other pool.
    pub(in crate::pool) unsafe fn sweep_for_thread(&self, thread_cache: NonNull<ThreadCache>) {
        let now = (self.clock)();
        // SAFETY: the caller guarantees that the cache is this thread's own, so it is live
        // (invariant 4 of `thread_cache`), and that it is used with no other pool.
        unsafe {
            thread_cache.as_ref().check_clock_on_every_hit(self.sweep_if_due(now));
            if thread_cache.as_ref().opened_at() + THREAD_CACHE_PERIOD <= now {
                self.close_own_cache(thread_cache);
            }
        }
    }

    /// Empties and closes this thread's cache, unless it is closed already or another thread is
    /// recalling it. No barrier is needed, since the owner itself is the caller.
    ///
    /// # Safety
    ///
    /// As for [`Self::sweep_for_thread`].
    pub(in crate::pool) unsafe fn close_own_cache(&self, thread_cache: NonNull<ThreadCache>) {
        let mut open = self.open_caches.open.lock();
        // SAFETY: the caller guarantees that the cache is this thread's own and is on no other
        // pool's ring. Taking it off this ring recalls it (invariant 1 of `open_caches`), so the
        // owner may close it.
        unsafe {
            if thread_cache.as_ref().links(0).is_linked() {
                open.remove(thread_cache);
                thread_cache.as_ref().recall();
                drop(open);
                self.close_recalled(thread_cache, (self.clock)());
            }
        }
    }

    /// Empties every cache whose thread is not in the middle of using it. Returns `false` if it
    /// emptied none.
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
        // SAFETY: the pool's reference keeps each cache live (invariant 4 of `thread_cache`). This
        // thread recalls each cache by taking it off the ring (invariant 1 of `open_caches`), and
        // closes one only after the barrier has shown that the owner is not busy.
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
                    // The blocks count as freed when the cache was opened, since the owner may have
                    // been idle ever since.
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
        // The cache's allowance is returned only after the shards' allowances cover its blocks, so
        // the pool stays within its cap.
        //
        // SAFETY: the caller has recalled the cache and excluded its owner, and so has the pool's
        // reference (invariant 1 of `open_caches`). `keep_all` takes every block.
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
