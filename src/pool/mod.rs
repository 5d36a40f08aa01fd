//! The pool of blocks under every context.
//!
//! A request passes through up to three layers: the thread's own cache (`local`), the shared lists
//! (`cache`, in `shard`s), and the system (`source`).
//!
//! # Invariants
//!
//! 1. A block has one owner at a time: a context, one list, or the source. It goes back to the
//!    pool that it came from, with the size that it was taken with.
//! 2. No shard is locked while the source is called, since a system call can take long.

mod cache;
#[cfg(memctx_mmap)]
mod heap;
mod list;
mod local;
#[cfg(memctx_mmap)]
mod os;
#[cfg(memctx_mmap)]
mod region;
mod shard;
mod size;
mod source;
#[cfg(all(test, not(memctx_loom)))]
mod tests;

use std::{
    fmt, iter,
    sync::{Arc, LazyLock},
};

use crate::{meter, sanitizer};
use cache::Cache;
pub(crate) use size::{BLOCK_ALIGN, BlockSize, MIN_BLOCK, PAGE};
use source::Source;

const DEFAULT_CACHE_CAP: usize = 256 << 20;

static GLOBAL: LazyLock<Cache> = LazyLock::new(|| {
    // The sanitizer's quarantine catches a late use of a block that a cache would have reused.
    let cap = if sanitizer::ENABLED { 0 } else { DEFAULT_CACHE_CAP };
    Cache::new(Source::best(), cap)
});

/// Where contexts get their blocks: a cache in front of the system.
///
/// A freed block is kept for the next request of its size, so a repeated query faults in no
/// pages. A block that nobody has needed for about four seconds goes back to the system. No thread
/// runs in the background: that happens as the pool is used, or when the host calls
/// [`tick`](Self::tick).
///
/// Contexts use the [global](Self::global) pool unless their root is
/// [built](crate::RootBuilder::pool) with another. Clones refer to the same pool.
///
/// ```
/// use memctx::{Bump, Pool, Root};
///
/// let pool = Pool::new();
/// for _ in 0..3 {
///     let query = Root::builder("query", Bump::new()).pool(&pool).build()?;
///     query.alloc_slice_fill_with(100_000, |i| i);
/// }
/// assert_eq!((pool.stats().misses(), pool.stats().hits()), (2, 4));
///
/// pool.trim();
/// assert_eq!(pool.stats().cached(), 0);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[derive(Clone)]
pub struct Pool(
    /// `None` is the global pool, which needs no reference count.
    Option<Arc<Cache>>,
);

/// A block on its way to a context.
pub(crate) struct Taken {
    pub(crate) addr: usize,
    /// It holds only zeroes from this offset on.
    pub(crate) zero_from: usize,
}

/// Why a pool has no block to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    Limit,
    System,
}

impl Pool {
    /// The pool that contexts use by default. It alone has a cache in each thread.
    #[inline]
    pub fn global() -> &'static Self {
        &Self(None)
    }

    /// Creates a private pool, with its own cache, limit and statistics.
    ///
    /// Its cache is emptied when the last clone, and the last root that uses it, is dropped.
    #[allow(clippy::new_without_default)] // The default pool is the global one.
    pub fn new() -> Self {
        Self::over(Source::best())
    }

    /// Creates a private pool that takes its blocks from the global allocator, where a leak checker
    /// or heap profiler can see them.
    ///
    /// Every pool does so under a sanitizer, and anywhere but on Linux with 4 KiB pages.
    pub fn over_global_allocator() -> Self {
        Self::over(Source::GlobalAllocator)
    }

    fn over(source: Source) -> Self {
        Self(Some(meter::pause(|| Arc::new(Cache::new(source, DEFAULT_CACHE_CAP)))))
    }

    /// Sets the most that may be cached, returning any excess now. The default is 256 MiB, and 0
    /// turns caching off.
    pub fn set_cache_cap(&self, bytes: usize) {
        self.with_own_thread_flushed(|cache| cache.set_cap(bytes));
    }

    /// Sets a hard limit on bytes in use plus bytes cached. The default is none.
    ///
    /// At the limit the cache is evicted, and then the request is refused with
    /// [`Reason::PoolLimit`](crate::Reason::PoolLimit). An [`Overdraft`](crate::Overdraft) may
    /// pass it, which [`is_over_limit`](Self::is_over_limit) tells. Other threads' caches cannot be evicted
    /// at once; together they are kept to a sixteenth of the limit.
    pub fn set_limit(&self, bytes: Option<usize>) {
        self.with_own_thread_flushed(|cache| cache.set_limit(bytes.unwrap_or(usize::MAX)));
    }

    /// Whether an overdraft, or a lowered limit, has left the pool past its limit.
    pub fn is_over_limit(&self) -> bool {
        self.cache().excess(0) > 0
    }

    /// Returns every cached block to the system.
    ///
    /// Other threads' caches, of at most 256 KiB each, follow as those threads use the pool or end.
    pub fn trim(&self) {
        self.with_own_thread_flushed(Cache::trim);
    }

    /// Returns to the system what has been idle long enough.
    ///
    /// A host that may stop allocating altogether calls this from a timer, about once a second.
    pub fn tick(&self) {
        self.with_own_thread_flushed(Cache::tick);
    }

    /// The pool's figures now. Another thread's cache counts as in use, and its hits arrive about
    /// once a second.
    pub fn stats(&self) -> PoolStats {
        let mut stats = self.cache().stats();
        if self.0.is_none() {
            let (cached, hits) = local::stats();
            stats.in_use = stats.in_use.saturating_sub(cached);
            stats.cached += cached;
            stats.hits += hits;
        }
        stats
    }

    fn with_own_thread_flushed(&self, action: impl FnOnce(&Cache)) {
        if self.0.is_none() {
            local::flush();
        }
        action(self.cache());
    }

    #[inline]
    fn cache(&self) -> &Cache {
        self.0.as_deref().unwrap_or_else(|| &GLOBAL)
    }

    /// Takes a block, poisoned throughout. `overdraft` lets it pass the limit.
    #[inline]
    pub(crate) fn take(&self, size: BlockSize, overdraft: bool) -> Result<Taken, Shortage> {
        let taken = match self.take_at_hand(size) {
            Some(addr) => Taken { addr, zero_from: size.bytes() },
            None => self.take_shared(size, overdraft)?,
        };
        sanitizer::poison(taken.addr, size.bytes());
        Ok(taken)
    }

    /// Takes a block if this thread's cache has one. It is poisoned but for its first word.
    #[inline(always)]
    pub(crate) fn take_at_hand(&self, size: BlockSize) -> Option<usize> {
        self.0.is_none().then(|| local::take(size)).flatten()
    }

    #[inline(never)]
    fn take_shared(&self, size: BlockSize, overdraft: bool) -> Result<Taken, Shortage> {
        let cache = self.cache();
        let attempt = || cache.take(size, overdraft);
        attempt().or_else(|shortage| {
            if self.0.is_none() && local::flush() { attempt() } else { Err(shortage) }
        })
    }

    /// Gives a block back.
    ///
    /// # Safety
    ///
    /// The caller owns the block at `addr`, which this pool gave with this size, and is done with it.
    #[inline(always)]
    pub(crate) unsafe fn give(&self, addr: usize, size: BlockSize) {
        sanitizer::poison(addr, size.bytes());
        // SAFETY: the caller's promise. Thread caches get only the global pool's blocks.
        unsafe {
            if self.0.is_some() || !local::give(addr, size) {
                self.give_shared(addr, size);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::give`].
    #[inline(never)]
    unsafe fn give_shared(&self, addr: usize, size: BlockSize) {
        // SAFETY: the caller's promise.
        unsafe { self.cache().give(addr, size) }
    }

    /// Gives back many blocks. Each taking of a lock waits for the processor's pending stores, so
    /// those that the thread's cache has no room for go in runs.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], for each block. `blocks` does not use any pool.
    #[inline]
    pub(crate) unsafe fn give_all(&self, blocks: impl Iterator<Item = (usize, BlockSize)>) {
        let mut blocks = blocks.inspect(|&(addr, size)| sanitizer::poison(addr, size.bytes()));
        // SAFETY: the caller's promise. Thread caches get only the global pool's blocks.
        unsafe {
            if let Some(first) =
                blocks.find(|&(addr, size)| self.0.is_some() || !local::give(addr, size))
            {
                self.cache().give_all(iter::once(first).chain(blocks));
            }
        }
    }

    /// Takes up to `count` cached blocks at once. `keep` does not use any pool.
    pub(crate) fn take_run(&self, size: BlockSize, count: usize, mut keep: impl FnMut(usize)) {
        self.cache().take_run(size, count, |addr| {
            sanitizer::poison(addr, size.bytes());
            keep(addr);
        });
    }

    /// Sees whether the system would grant `bytes`, without touching or keeping them.
    #[cold]
    pub(crate) fn probe(&self, bytes: usize) -> Result<(), Shortage> {
        let (source, size) =
            (self.cache().source, BlockSize::tightest(bytes).ok_or(Shortage::System)?);
        let trim_and_take = || {
            self.trim();
            source.take(size)
        };
        let taken = source.take(size).or_else(trim_and_take).ok_or(Shortage::System)?;
        // SAFETY: the source has just given the block.
        unsafe { source.give(taken.addr, size) };
        Ok(())
    }

    /// Whether [`Self::resize`] applies, so that the old and the new block never coexist.
    pub(crate) fn can_resize(&self, old: BlockSize, new: BlockSize) -> bool {
        self.cache().source.can_remap(old, new)
    }

    /// Exchanges a block for one of another size with the same contents, as far as they fit. Its
    /// address stays the same modulo [`PAGE`]. On failure the old block is intact.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], and [`Self::can_resize`] holds.
    pub(crate) unsafe fn resize(
        &self,
        addr: usize,
        old: BlockSize,
        new: BlockSize,
        overdraft: bool,
    ) -> Result<Taken, Shortage> {
        // SAFETY: the caller's promise.
        unsafe { self.cache().resize(addr, old, new, overdraft) }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("global", &self.0.is_none())
            .field("stats", &self.stats())
            .finish()
    }
}

/// A pool's figures at one moment, from [`Pool::stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct PoolStats {
    in_use: usize,
    cached: usize,
    hits: u64,
    misses: u64,
    returned: u64,
}

impl PoolStats {
    /// Bytes in blocks that contexts hold.
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Bytes in blocks kept for reuse.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// Requests so far that the cache served.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// Requests so far that the system served.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// Bytes so far returned to the system.
    pub fn returned(&self) -> u64 {
        self.returned
    }
}
