//! The pool of blocks under every context.
//!
//! | Term | Means | File |
//! |---|---|---|
//! | Unit | 2 MiB at a multiple of that size, which the kernel can back with one huge page | `size` |
//! | Region | One mapping of one or more units | `cache/units` |
//! | Area | A unit or a region, with bitmaps of its free and cached memory | `area` |
//! | Granule | What one bit of those stands for: a page, or a *piece* of 512 bytes | `area` |
//! | Cached | Free, and used since it was last purged. Other free memory is *clean* | `area` |
//! | Spare unit | One that is wholly free and has cached memory | `area` |
//! | Purge | To give cached memory back to the system, and keep its addresses | `cache/retention` |
//! | Shard | A lock, and the units that its threads carve small blocks from | `shard` |
//! | Stock | A shard's areas for one size of granule | `stock` |
//! | Front | The runs of free memory that a shard serves first, one for each *tier* of sizes | `front` |
//! | Depot | The shard that owns the regions. It lends units, and carves large blocks | `shard` |
//! | Allowance | The part of the cap that a shard or a thread's cache has reserved | `ledger` |
//! | Recall | To take the blocks back from a thread's cache | `thread_cache` |
//! | Source | The system's mappings. A pool without one has only loose blocks | `source` |
//! | Loose block | One that is an allocation of the global allocator. A shard's *shelf* caches them | `loose` |
//!
//! A request goes to the thread's cache (`local`, `thread_cache`), then to the shards (`cache`), and
//! then to the system (`source`, `platform`). `policy` has the thresholds.
//!
//! # Invariants
//!
//! 1. A block has one owner at a time: a context, a thread's cache, or a shard. It goes back to the
//!    pool that it came from, with the size that it was taken with.
//! 2. Every block ends at least [`HEADROOM`] below the top of the address space.

mod area;
mod central;
#[cfg_attr(not(memctx_mmap), path = "no_fork.rs")]
mod fork;
mod front;
mod global;
mod ledger;
mod local;
mod lock;
mod loose;
mod open_caches;
mod outcome;
mod platform;
mod policy;
mod ring;
mod shard;
mod size;
mod source;
mod stack;
mod stats;
mod stock;
mod table;
#[cfg(any(test, memctx_pool_model))]
pub(crate) mod tests;
mod thread_cache;

use std::{fmt, iter, sync::Arc};

use crate::{meter, sanitizer};
use central::CentralCache;
use outcome::{PoolShortage, TakenBlock};
pub(crate) use outcome::{PoolShortage as Shortage, TakenBlock as Taken};
use policy::DEFAULT_CAP;
pub(crate) use size::{BLOCK_ALIGN, BlockSize, MIN_BLOCK, PAGE};
use source::PageSource;
pub use stats::PoolStats;

/// Owns a private pool's cache. The handlers for `fork` refer to the cache too, so it has an
/// allocation of its own, which nobody has exclusive access to until they have forgotten it.
struct PrivatePool(Arc<CentralCache>);

impl Drop for PrivatePool {
    fn drop(&mut self) {
        fork::unprotect(&self.0);
    }
}

/// Where contexts get their blocks: a cache in front of the system.
///
/// Freed memory is kept for later requests of any size, so a repeated query faults in no pages.
/// Memory that nobody has needed for about five seconds goes back to the system. No thread runs in
/// the background: that happens a little at a time as the pool is used, or when the host calls
/// [`tick`](Self::tick). `wasm32-unknown-unknown` has no clock, so there memory stays cached until
/// the cap, the limit or [`trim`](Self::trim) returns it.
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
    Option<Arc<PrivatePool>>,
);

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
        Self::over(platform::source())
    }

    /// Creates a private pool that takes its blocks from the global allocator, where a leak checker
    /// or heap profiler can see them. A block that it caches serves only requests of the same size.
    ///
    /// Every pool does so under a sanitizer, and anywhere but on Linux.
    pub fn over_global_allocator() -> Self {
        Self::over(None)
    }

    fn over(source: Option<PageSource>) -> Self {
        let cache = CentralCache::new(source, DEFAULT_CAP, platform::now);
        let private = meter::pause(|| Arc::new(PrivatePool(Arc::new(cache))));
        // SAFETY: the cache is in an allocation that `PrivatePool` unprotects before it frees.
        unsafe { fork::protect_from_forks(|| &private.0) };
        Self(Some(private))
    }

    /// The most bytes of freed memory that the pool keeps for reuse, as
    /// [`set_cache_cap`](Self::set_cache_cap) has set it.
    pub fn cache_cap(&self) -> usize {
        self.central().ledger().cap()
    }

    /// Sets the most that may be cached, returning any excess now. The default is 256 MiB, or
    /// 4 MiB on `wasm32-unknown-unknown`. 0 turns caching off.
    pub fn set_cache_cap(&self, bytes: usize) {
        self.with_own_cache_closed().set_cap(bytes);
    }

    /// The limit on bytes in use plus bytes cached, as [`set_limit`](Self::set_limit) has set it. A
    /// limit of `usize::MAX` is no limit, and reads as `None`.
    pub fn limit(&self) -> Option<usize> {
        Some(self.central().ledger().limit()).filter(|&limit| limit < usize::MAX)
    }

    /// Sets a hard limit on bytes in use plus bytes cached. The default is none.
    ///
    /// At the limit cached memory is returned to the system, with what idle threads have cached,
    /// and then the request is refused with [`Reason::PoolLimit`](crate::Reason::PoolLimit). An
    /// [`Overdraft`](crate::Overdraft) may pass it, which [`is_over_limit`](Self::is_over_limit)
    /// tells.
    pub fn set_limit(&self, bytes: Option<usize>) {
        self.with_own_cache_closed().set_limit(bytes.unwrap_or(usize::MAX));
    }

    /// Whether an overdraft, or a lowered limit, has left the pool past its limit.
    pub fn is_over_limit(&self) -> bool {
        self.central().ledger().excess(0) > 0
    }

    /// Sets whether the pool asks Linux for transparent huge pages, as it does by default.
    ///
    /// Huge pages make new memory much quicker to get and to use. Without them the resident size
    /// follows what is touched more closely, and a write after `fork` copies less. `false` advises
    /// against them, even where the system's setting is `always`.
    ///
    /// Memory that is in use or cached stays as it is, so call this before the pool is used. It has
    /// no effect on a pool over the global allocator, or where pages are not 4 KiB.
    ///
    /// ```
    /// let pool = memctx::Pool::new();
    /// pool.set_huge_pages(false);
    /// ```
    pub fn set_huge_pages(&self, enabled: bool) {
        self.central().set_huge_pages(enabled);
    }

    /// Returns all cached memory to the system. That includes what other threads have cached,
    /// unless they are using their caches at that moment.
    ///
    /// The free part of a huge page that is at least seven eighths in use stays resident.
    pub fn trim(&self) {
        self.with_own_cache_closed().trim();
    }

    /// Returns to the system what has been idle long enough.
    ///
    /// A host that may stop allocating altogether calls this from a timer, about once a second.
    pub fn tick(&self) {
        self.with_own_cache_closed().tick();
    }

    /// The pool's figures now. They are exact unless other threads are using the pool meanwhile.
    pub fn stats(&self) -> PoolStats {
        self.central().stats()
    }

    /// Empties this thread's cache into the shards, lets the next free open it again, and returns
    /// what the pool's threads share.
    fn with_own_cache_closed(&self) -> &CentralCache {
        if self.0.is_none() {
            global::close_cache();
        }
        self.central()
    }

    #[inline]
    fn central(&self) -> &CentralCache {
        self.0.as_deref().map_or_else(|| global::central(), |private| &*private.0)
    }

    /// Takes a block. `overdraft` lets it pass the limit.
    #[inline(always)]
    pub(crate) fn take_block(
        &self,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        match self.take_from_thread_cache(size) {
            Some(addr) => Ok(TakenBlock { addr, zero_from: size.bytes() }),
            None => self.take_from_central(size, overdraft),
        }
    }

    /// Takes a block if this thread's cache has one.
    #[inline(always)]
    pub(crate) fn take_from_thread_cache(&self, size: BlockSize) -> Option<usize> {
        let addr = self.0.is_none().then(|| global::take_block(size)).flatten()?;
        sanitizer::unpoison(addr, size.bytes());
        Some(addr)
    }

    #[inline(never)]
    fn take_from_central(
        &self,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        let taken = self.central().take_block(global::shard(), size, overdraft)?;
        sanitizer::unpoison(taken.addr, size.bytes());
        Ok(taken)
    }

    /// Takes up to `most` blocks, if they can be had at once, and returns their addresses.
    #[inline]
    pub(crate) fn take_batch(&self, size: BlockSize, most: usize) -> impl Iterator<Item = usize> {
        let batch = self.central().take_batch(global::shard(), size, most).unwrap_or_default();
        sanitizer::unpoison(batch.start, batch.len());
        batch.step_by(size.bytes())
    }

    /// Gives a block back.
    ///
    /// # Safety
    ///
    /// The caller owns the block at `addr`, which this pool gave with this size, and is done with
    /// it.
    #[inline(always)]
    pub(crate) unsafe fn give(&self, addr: usize, size: BlockSize) {
        sanitizer::poison(addr, size.bytes());
        // SAFETY: the caller's promise. Thread caches get only the global pool's blocks.
        unsafe {
            if self.0.is_some() || !global::keep_block(addr, size) {
                self.give_slow(addr, size);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::give`].
    #[inline(never)]
    unsafe fn give_slow(&self, addr: usize, size: BlockSize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.open_cache_and_keep(addr, size) {
                self.central().give_blocks(global::shard(), iter::once((addr, size)));
            }
        }
    }

    /// Keeps a block in the thread's cache, if that was closed and can be opened.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], if this returns `true`.
    #[inline]
    unsafe fn open_cache_and_keep(&self, addr: usize, size: BlockSize) -> bool {
        self.0.is_none()
            && size.bytes() <= policy::MAX_IN_THREAD_CACHE
            && global::open_cache()
            // SAFETY: the caller's promise.
            && unsafe { global::keep_block(addr, size) }
    }

    /// Gives back many blocks, of about `bytes` in all. From the first that the thread's cache
    /// refuses, they go to the shards together.
    ///
    /// A large context's blocks all go there. Its units are then wholly free, so a query that is run
    /// again gets the same addresses, which are still in the processor's caches.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], for each block.
    #[inline]
    pub(crate) unsafe fn give_all(
        &self,
        blocks: impl Iterator<Item = (usize, BlockSize)>,
        bytes: usize,
    ) {
        let mut blocks = blocks.inspect(|&(addr, size)| sanitizer::poison(addr, size.bytes()));
        let is_for_thread = self.0.is_none() && bytes <= policy::MAX_CONTEXT_FOR_THREAD_CACHE;
        // SAFETY: the caller's promise. Thread caches get only the global pool's blocks.
        unsafe {
            while let Some((addr, size)) = blocks.next() {
                if !(is_for_thread
                    && (global::keep_block(addr, size) || self.open_cache_and_keep(addr, size)))
                {
                    return self.give_to_central(iter::once((addr, size)).chain(blocks));
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::give_all`].
    #[inline(never)]
    unsafe fn give_to_central(&self, blocks: impl Iterator<Item = (usize, BlockSize)>) {
        // SAFETY: the caller's promise.
        unsafe { self.central().give_blocks(global::shard(), blocks) }
    }

    /// Sees whether the system would grant `bytes`, without touching or keeping them.
    #[cold]
    pub(crate) fn probe(&self, bytes: usize) -> Result<(), PoolShortage> {
        self.central().probe(BlockSize::tightest(bytes).ok_or(PoolShortage::System)?)
    }

    /// Whether [`Self::resize`] applies. It grows a block in place, copies it into cached memory,
    /// or moves it, and never needs new memory for both blocks.
    pub(crate) fn can_resize(&self, old: BlockSize, new: BlockSize) -> bool {
        self.central().can_resize(old, new)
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
    ) -> Result<TakenBlock, PoolShortage> {
        // SAFETY: the caller's promise.
        unsafe { self.central().resize(global::shard(), addr, old, new, overdraft) }
    }
}

impl Pool {
    #[inline(always)]
    pub(crate) fn take(
        &self,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        self.take_block(size, overdraft)
    }

    #[inline(always)]
    pub(crate) fn take_at_hand(&self, size: BlockSize) -> Option<usize> {
        self.take_from_thread_cache(size)
    }

    #[inline(always)]
    pub(crate) fn take_run(&self, size: BlockSize, most: usize) -> impl Iterator<Item = usize> {
        self.take_batch(size, most)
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
