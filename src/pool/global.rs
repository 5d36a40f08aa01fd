//! The global pool's central cache, and each thread's way into it.
//!
//! This file assigns each thread a shard, whose number it uses in every pool. It also creates the
//! thread's cache, opens and closes it, and frees it when the thread ends. The thread's shard
//! number and its pointer to the cache are stored in `local`.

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

/// After failing to open its cache, a thread frees this many blocks before it tries again. A try
/// may lock and recall other caches, so frequent tries would slow every free. Rare ones would leave
/// the thread without a cache for longer. The exact value is arbitrary.
const FREES_BETWEEN_TRIES: u32 = 64;

/// How many live threads use each shard.
static SHARD_USERS: [AtomicUsize; THREAD_SHARDS] = [const { AtomicUsize::new(0) }; _];

/// The global pool's central cache, which is created on first use.
#[inline]
pub(super) fn central() -> &'static CentralCache {
    static GLOBAL: OnceLock<CentralCache> = OnceLock::new();
    #[cold]
    fn create() -> &'static CentralCache {
        // Under a sanitizer nothing is cached, so that freed blocks reach the sanitizer's
        // quarantine, which catches a use after free.
        let cap = if sanitizer::ENABLED { 0 } else { DEFAULT_CAP };
        let source = platform::source();
        // SAFETY: the cache is in a static, so it is never dropped or moved.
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

    /// Assigns this thread to the shard with the fewest threads. The thread counts as a user only
    /// if its end will be noticed, since otherwise the count would never come down.
    #[cold]
    fn join_shard(&self) -> usize {
        let quietest =
            (0..THREAD_SHARDS).min_by_key(|&i| SHARD_USERS[i].load(Relaxed)).unwrap_or(0);
        self.shard.set(Some(quietest));
        self.is_watched.set(platform::watch_for_thread_end(end_thread));
        SHARD_USERS[quietest].fetch_add(usize::from(self.is_watched.get()), Relaxed);
        quietest
    }

    /// Tries to open the thread's cache, and creates it first if need be. The caller has checked
    /// that the cache is closed or does not exist.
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
        // SAFETY: the cache is this thread's own (invariant 1 of `local`) and serves only the
        // global pool. The caller found it closed, and only this thread can open it.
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

/// Takes a block from the thread's cache, if that is open and has one of this size.
#[inline(always)]
pub(super) fn take_block(size: BlockSize) -> Option<usize> {
    let (addr, should_check_clock) =
        LOCAL.try_with(|local| local.cache()?.take_block(size)).ok()??;
    if should_check_clock {
        check_clock();
    }
    Some(addr)
}

/// Does the periodic work that a thread would otherwise skip while its cache serves every request.
#[cold]
fn check_clock() {
    if let Some(cache) = own_cache() {
        // SAFETY: the cache is this thread's own (invariant 1 of `local`), and serves only the
        // global pool.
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
    let keep = |local: &ThreadState| {
        // SAFETY: the caller owns the block, which has this size, and gives it up if it is kept.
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
        // SAFETY: the cache is this thread's own (invariant 1 of `local`), and serves only the
        // global pool.
        unsafe { central().close_own_cache(cache) };
    }
    _ = LOCAL.try_with(|local| local.frees_until_try.set(0));
}

/// Called as a thread ends. Gives up the thread's cache and its place in a shard, so that later
/// frees go straight to the shards. The signature is that of a pthread key's destructor.
extern "C" fn end_thread(_: *mut c_void) {
    close_cache();
    _ = LOCAL.try_with(|local| {
        SHARD_USERS[local.shard()].fetch_sub(usize::from(local.is_watched.take()), Relaxed);
        if let Some(cache) = local.cache.take() {
            // SAFETY: the thread has a reference (invariant 1 of `local`), and has just cleared its
            // only pointer to the cache.
            unsafe { ThreadCache::drop_reference(cache) };
        }
    });
}
