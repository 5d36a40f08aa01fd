//! What a thread keeps for itself: the number of its shard, and its cache of the global pool's
//! blocks.
//!
//! # Invariants
//!
//! 1. `cache`, if set, is this thread's own, and the thread has a reference to it.
//! 2. `cache` is set only while [`end_thread`] is still to be called. The thread-local itself needs
//!    no destructor, so it works in any other one.

use std::{
    cell::Cell,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{BlockSize, global, platform, shard::THREAD_SHARDS, thread_cache::ThreadCache};

/// After its cache could not be opened, a thread frees this many blocks before it tries again.
const FREES_BETWEEN_TRIES: u32 = 64;

/// How many live threads use each shard.
static SHARD_USERS: [AtomicUsize; THREAD_SHARDS] = [const { AtomicUsize::new(0) }; _];

struct Local {
    cache: Cell<Option<NonNull<ThreadCache>>>,
    shard: Cell<Option<usize>>,
    /// Whether [`end_thread`] is still to be called.
    is_watched: Cell<bool>,
    frees_until_try: Cell<u32>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            cache: Cell::new(None),
            shard: Cell::new(None),
            is_watched: Cell::new(false),
            frees_until_try: Cell::new(0),
        }
    };
}

impl Local {
    #[inline(always)]
    fn cache(&self) -> Option<&ThreadCache> {
        // SAFETY: invariant 1.
        self.cache.get().map(|cache| unsafe { cache.as_ref() })
    }

    #[inline]
    fn shard(&self) -> usize {
        self.shard.get().unwrap_or_else(|| self.join_shard())
    }

    #[cold]
    fn join_shard(&self) -> usize {
        let quietest =
            (0..THREAD_SHARDS).min_by_key(|&i| SHARD_USERS[i].load(Relaxed)).unwrap_or(0);
        self.shard.set(Some(quietest));
        self.is_watched.set(platform::watch_for_thread_end());
        SHARD_USERS[quietest].fetch_add(usize::from(self.is_watched.get()), Relaxed);
        quietest
    }

    /// The thread's cache, if it has one, is closed.
    #[cold]
    fn open_cache(&self) -> bool {
        if let Some(left) = self.frees_until_try.get().checked_sub(1) {
            self.frees_until_try.set(left);
            return false;
        }
        let shard = self.shard();
        if self.cache.get().is_none() && self.is_watched.get() && global().allows_thread_caches() {
            self.cache.set(ThreadCache::create(shard));
        }
        // SAFETY: invariant 1, and the caller has found the cache closed.
        let is_open = self.cache.get().is_some_and(|cache| unsafe { global().open(cache) });
        self.frees_until_try.set(if is_open { 0 } else { FREES_BETWEEN_TRIES });
        is_open
    }
}

/// The number of the shard that this thread uses, in every pool.
#[inline]
pub(super) fn shard() -> usize {
    if cfg!(memctx_loom) {
        return crate::sync::model_thread() % THREAD_SHARDS;
    }
    LOCAL.try_with(Local::shard).unwrap_or(0)
}

#[inline(always)]
pub(super) fn take(size: BlockSize) -> Option<usize> {
    let (addr, should_look) = LOCAL.try_with(|local| local.cache()?.take(size)).ok()??;
    if should_look {
        look_at_clock();
    }
    Some(addr)
}

#[cold]
fn look_at_clock() {
    if let Some(cache) = cache() {
        // SAFETY: invariant 1.
        unsafe { global().age_for(cache) };
    }
}

/// Keeps a block if the thread's cache is open and has room.
///
/// # Safety
///
/// The caller owns the block, which the global pool gave with this size, and gives it up if this
/// returns `true`.
#[inline(always)]
pub(super) unsafe fn give(addr: usize, size: BlockSize) -> bool {
    // SAFETY: the caller's promise.
    let give = |local: &Local| local.cache().is_some_and(|cache| unsafe { cache.give(addr, size) });
    LOCAL.try_with(give).unwrap_or(false)
}

/// Opens the thread's cache if it is closed and the pool allows that. `true` if it did.
#[inline]
pub(super) fn open_cache() -> bool {
    let open =
        |local: &Local| local.cache().is_none_or(ThreadCache::is_closed) && local.open_cache();
    LOCAL.try_with(open).unwrap_or(false)
}

/// Moves the blocks in this thread's cache to the shards, and lets the next free open it again.
pub(super) fn close_cache() {
    if let Some(cache) = cache() {
        // SAFETY: invariant 1.
        unsafe { global().close_own(cache) };
    }
    _ = LOCAL.try_with(|local| local.frees_until_try.set(0));
}

/// This thread's cache, if it has one.
pub(super) fn cache() -> Option<NonNull<ThreadCache>> {
    LOCAL.try_with(|local| local.cache.get()).ok()?
}

/// Gives up the thread's cache and its place in a shard. Later frees go straight to the shards.
pub(super) fn end_thread() {
    close_cache();
    _ = LOCAL.try_with(|local| {
        SHARD_USERS[local.shard()].fetch_sub(usize::from(local.is_watched.take()), Relaxed);
        if let Some(cache) = local.cache.take() {
            // SAFETY: invariant 1, and the thread has just forgotten the cache.
            unsafe { ThreadCache::release(cache) };
        }
    });
}
