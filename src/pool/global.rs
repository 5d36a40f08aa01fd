//! The global pool.

use std::{
    ffi::c_void,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    central::CentralCache,
    fork,
    local::{LOCAL, ThreadState, own_cache},
    platform,
    policy::DEFAULT_CAP,
    shard::THREAD_SHARDS,
    size::BlockSize,
    thread_cache::ThreadCache,
};
use crate::sanitizer;

/// After its cache could not be opened, a thread frees this many blocks before it tries again.
const FREES_BETWEEN_TRIES: u32 = 64;

/// How many live threads use each shard.
static SHARD_USERS: [AtomicUsize; THREAD_SHARDS] = [const { AtomicUsize::new(0) }; _];

#[inline]
pub(super) fn central() -> &'static CentralCache {
    static GLOBAL: OnceLock<CentralCache> = OnceLock::new();
    #[cold]
    fn create() -> &'static CentralCache {
        // The sanitizer's quarantine catches a late use of a block that a cache would have reused.
        let cap = if sanitizer::ENABLED { 0 } else { DEFAULT_CAP };
        let source = platform::source();
        // SAFETY: a static is live, and where it is, for good.
        unsafe {
            fork::protect_from_forks(|| {
                GLOBAL.get_or_init(|| CentralCache::new(source, cap, platform::now))
            })
        }
    }
    GLOBAL.get().unwrap_or_else(create)
}

impl ThreadState {
    #[inline]
    fn shard(&self) -> usize {
        self.shard.get().unwrap_or_else(|| self.join_shard())
    }

    #[cold]
    fn join_shard(&self) -> usize {
        let quietest =
            (0..THREAD_SHARDS).min_by_key(|&i| SHARD_USERS[i].load(Relaxed)).unwrap_or(0);
        self.shard.set(Some(quietest));
        self.is_watched.set(platform::watch_for_thread_end(end_thread));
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
        if self.cache.get().is_none() && self.is_watched.get() && central().allows_thread_caches() {
            self.cache.set(ThreadCache::create(shard));
        }
        // SAFETY: invariant 1, and the caller has found the cache closed.
        let is_open =
            self.cache.get().is_some_and(|cache| unsafe { central().open_thread_cache(cache) });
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
    LOCAL.try_with(ThreadState::shard).unwrap_or(0)
}

#[inline(always)]
pub(super) fn take_block(size: BlockSize) -> Option<usize> {
    let (addr, should_check_clock) =
        LOCAL.try_with(|local| local.cache()?.take_block(size)).ok()??;
    if should_check_clock {
        check_clock();
    }
    Some(addr)
}

#[cold]
fn check_clock() {
    if let Some(cache) = own_cache() {
        // SAFETY: invariant 1.
        unsafe { central().sweep_for_thread(cache) };
    }
}

/// Keeps a block if the thread's cache is open and has room.
///
/// # Safety
///
/// The caller owns the block, which the global pool gave with this size, and gives it up if this
/// returns `true`.
#[inline(always)]
pub(super) unsafe fn keep_block(addr: usize, size: BlockSize) -> bool {
    // SAFETY: the caller's promise.
    let keep = |local: &ThreadState| {
        local.cache().is_some_and(|cache| unsafe { cache.keep_block(addr, size) })
    };
    LOCAL.try_with(keep).unwrap_or(false)
}

/// Opens the thread's cache if it is closed and the pool allows that. `true` if it did.
#[inline]
pub(super) fn open_cache() -> bool {
    let open = |local: &ThreadState| {
        local.cache().is_none_or(ThreadCache::is_closed) && local.open_cache()
    };
    LOCAL.try_with(open).unwrap_or(false)
}

/// Moves the blocks in this thread's cache to the shards, and lets the next free open it again.
pub(super) fn close_cache() {
    if let Some(cache) = own_cache() {
        // SAFETY: invariant 1.
        unsafe { central().close_own_cache(cache) };
    }
    _ = LOCAL.try_with(|local| local.frees_until_try.set(0));
}

/// Gives up the thread's cache and its place in a shard. Later frees go straight to the shards.
extern "C" fn end_thread(_: *mut c_void) {
    close_cache();
    _ = LOCAL.try_with(|local| {
        SHARD_USERS[local.shard()].fetch_sub(usize::from(local.is_watched.take()), Relaxed);
        if let Some(cache) = local.cache.take() {
            // SAFETY: invariant 1, and the thread has just forgotten the cache.
            unsafe { ThreadCache::drop_reference(cache) };
        }
    });
}
