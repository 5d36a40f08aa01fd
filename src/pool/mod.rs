//! The pool: where every context gets its blocks, and where freed blocks wait to be reused.
//!
//! The pool is a cache in front of the operating system. It maps memory in large regions, carves
//! blocks from them, and keeps freed memory for later requests of any size. It returns memory to
//! the system when that has been idle for a few seconds, or when the pool is over its cap or its
//! limit. It knows nothing of contexts or accounts, and handles blocks as plain addresses.
//!
//! # Terms
//!
//! | Term | Means |
//! |---|---|
//! | Block | What a context takes from the pool, and cuts into *chunks* for its users |
//! | Small, large | Said of a block of up to 256 KiB, and of a larger one |
//! | Cap | The most bytes that the pool keeps cached |
//! | Limit | The most bytes in use plus bytes cached. Only an *overdraft* may pass it |
//! | Overdraft | A request whose caller cannot handle a refusal, as in `Vec::push` |
//! | Page | A page of the operating system. The pool counts in the smallest, [`PAGE`] |
//! | Unit | 2 MiB at a multiple of that size, which the kernel can back with one huge page |
//! | Advice | Telling the kernel whether to back a range with huge pages |
//! | Region | One mapping of one or more units |
//! | Area | A unit or a region, with bitmaps of its free and cached memory |
//! | Granule | What one bit of an area's bitmaps stands for: a page, or a *piece* of 512 bytes |
//! | Extent | A range of neighbouring granules in one area |
//! | Cached | Free, and used since it was last purged, so probably still resident |
//! | Clean | Free and not cached. It reads as zeroes |
//! | Hit, miss | A request that cached memory serves entirely, and one that it does not |
//! | Spare unit | A unit that is wholly free and has cached memory |
//! | Spare memory | All that is kept only for speed, and is given up when a request is refused |
//! | Hole | A free extent between blocks in use, or the gap that unmapping one leaves |
//! | Purge | To return cached memory to the system and keep its addresses, which makes it clean |
//! | Retire | To dispose of an area in which nothing is taken or cached |
//! | Sweep | The periodic pass over the shards that purges idle memory |
//! | Thread cache | A few freed blocks that one thread reuses with no lock. Global pool only |
//! | Recall | To take the blocks back from a thread cache |
//! | Central cache | All that the threads of a pool share: its shards, ledger and area table |
//! | Shard | A lock, and the units that the threads assigned to it carve small blocks from |
//! | Depot | The shard that owns the regions. It lends units to the rest, and carves large blocks |
//! | Stock | A shard's areas for one size of granule, indexed by their free space |
//! | Front | The free extents that a shard serves first, one for each *tier* of block sizes |
//! | Allowance | The part of the cap that a shard or a thread cache has reserved |
//! | Ledger | The pool's totals. An allowance is *drawn* from the ledger, and returned to it |
//! | Mapped alone | Said of a block of 4 MiB or more that has a mapping of its own |
//! | Loose block | A block from the global allocator. A shard's *shelf* caches such blocks |
//! | Source | The system's calls for mappings. A pool without a source has only loose blocks |
//!
//! # Files
//!
//! Each file imports only from the files listed before it. For a first reading, take `size`,
//! `area`, `front`, `shard` and `central` in that order, and look up the others as they come.
//!
//! | File | Job |
//! |---|---|
//! | `size` | Size classes, and the constants of the memory layout |
//! | `policy` | Thresholds, and the decisions that follow from them |
//! | `outcome`, `stats` | What a request returns, and the public statistics |
//! | `ring`, `stack`, `lock` | Two intrusive lists, and a mutex that stays locked across `fork` |
//! | `ledger` | The totals that are checked against the cap and the limit |
//! | `area` | The bitmaps of one unit or region |
//! | `source`, `platform` | Mapping and purging memory, the clock, and other system calls |
//! | `stock`, `table` | Finding an area by its free space, and by an address |
//! | `front`, `loose` | A shard's front, and its shelf of loose blocks |
//! | `shard` | The shards and their locking rules |
//! | `thread_cache` | One thread's cache, and how another thread can safely empty it |
//! | `open_caches`, `local` | The list of open thread caches, and the thread-local state |
//! | `central` | Every operation on the shards: taking, giving back, resizing and purging |
//! | `fork`, `no_fork` | Keeps pools usable in the child of a `fork` |
//! | `global` | The global pool, and each thread's way into it |
//! | This file | [`Pool`], the handle that contexts and users call |
//!
//! # The path of a block
//!
//! [`Pool::take_block`] for a block of 28 KiB stops at the first of these places that has room:
//!
//! 1. The thread cache (`global::take_block`).
//! 2. The front of the thread's shard (`central/take`). From here on a lock is needed.
//! 3. The shard's units, in cached pages first and then in clean ones (`central/carve`).
//! 4. A unit from the depot or from another shard, or else from a new region (`central/units`).
//!
//! A large block skips the thread cache. Unless the front has a block of exactly its size, it is
//! carved from the depot's regions or is mapped alone (`central/carve`).
//!
//! If the limit or the system refuses, the pool gives up spare memory in the order that
//! [`crate::spare`] sets, and tries again.
//!
//! [`Pool::give`] puts the block in the thread cache if that has room, and otherwise in the shard's
//! front (`central/give`). When a later extent displaces it from the front, its area marks it as
//! cached. It stays cached until it is reused or purged (`central/retention`).
//!
//! # Names from outside this folder
//!
//! - `meter::pause` surrounds the pool's calls to the global allocator, so that the account of the
//!   code that happens to be running is not charged for them.
//! - `sanitizer::poison` makes AddressSanitizer report any access to a freed block. It does nothing
//!   in other builds.
//! - `cfg(memctx_mmap)` is set by `build.rs` on Linux, except under a sanitizer, Miri or loom.
//!   `cfg(memctx_pool_model)` is set by the fuzz package, which runs the model in `tests`.
//!
//! # Invariants
//!
//! 1. A block has one owner at a time: a context, a thread cache, or a shard. It goes back to the
//!    pool that it came from, with the size that it was taken with.
//! 2. Every block ends at least `size::HEADROOM` below the top of the address space.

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
pub(crate) use outcome::{PoolShortage, TakenBlock};
use policy::DEFAULT_CAP;
pub(crate) use size::{BLOCK_ALIGN, BlockSize, MIN_BLOCK, PAGE};
use source::PageSource;
pub use stats::PoolStats;

/// Owns a private pool's central cache, and unregisters it from the `fork` handlers when dropped.
///
/// The handlers may use the cache until then, even while `drop` has `&mut self`. The inner `Arc`
/// puts the cache in an allocation of its own, which that exclusive reference does not cover.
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
/// the background: the pool returns idle memory a little at a time as it is used, or when the host
/// calls [`tick`](Self::tick). `wasm32-unknown-unknown` has no clock, so there memory stays cached
/// until the cap, the limit or [`trim`](Self::trim) returns it.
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
    /// The pool that contexts use by default. It is the only pool that has a cache in each thread.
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
    /// Under a sanitizer, and on every system but Linux, all pools work this way.
    pub fn over_global_allocator() -> Self {
        Self::over(None)
    }

    fn over(source: Option<PageSource>) -> Self {
        let cache = CentralCache::new(source, DEFAULT_CAP, platform::now);
        let private = meter::pause(|| Arc::new(PrivatePool(Arc::new(cache))));
        // SAFETY: the `Arc` keeps the cache in place, and `PrivatePool::drop` calls `unprotect`
        // before the cache is freed.
        unsafe { fork::protect_from_forks(|| &private.0) };
        Self(Some(private))
    }

    /// The most bytes of freed memory that the pool keeps for reuse, as
    /// [`set_cache_cap`](Self::set_cache_cap) has set it.
    pub fn cache_cap(&self) -> usize {
        self.central().ledger().cap()
    }

    /// Sets the most bytes that the pool keeps cached, and returns any excess to the system now.
    /// The default is 256 MiB, or 4 MiB on `wasm32-unknown-unknown`. 0 turns caching off.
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
    /// When a request would pass the limit, the pool first returns cached memory to the system,
    /// including what idle threads have cached. If the request still does not fit, it is refused
    /// with [`Reason::PoolLimit`](crate::Reason::PoolLimit). An [`Overdraft`](crate::Overdraft) may
    /// pass the limit, and [`is_over_limit`](Self::is_over_limit) tells when one has.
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

    /// Returns to the system the cached memory that has been idle for about five seconds.
    ///
    /// A host that may stop allocating altogether calls this from a timer, about once a second.
    pub fn tick(&self) {
        self.with_own_cache_closed().tick();
    }

    /// The pool's figures now. They are exact unless other threads are using the pool meanwhile.
    pub fn stats(&self) -> PoolStats {
        self.central().stats()
    }

    /// Returns the central cache. For the global pool, first moves the blocks in this thread's
    /// cache to the shards, so that the caller's operation covers them. The next free reopens the
    /// cache.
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

    /// Takes a block of `size`, which the caller then owns. With `overdraft`, the pool may pass its
    /// limit.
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

    /// Takes up to `most` neighbouring blocks from the cached memory in the front of this thread's
    /// shard, and returns their addresses. It looks nowhere else, so it may return none.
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
    /// The caller owns the block at `addr`, which this pool gave with this size, and does not use
    /// it again.
    #[inline(always)]
    pub(crate) unsafe fn give(&self, addr: usize, size: BlockSize) {
        sanitizer::poison(addr, size.bytes());
        // SAFETY: the caller gives up a block of this pool, with its size (invariant 1). Only the
        // global pool's blocks reach `keep_block`, and `give_slow` gets only a block that was not
        // kept.
        unsafe {
            if self.0.is_some() || !global::keep_block(addr, size) {
                self.give_slow(addr, size);
            }
        }
    }

    /// The out-of-line part of [`Self::give`], for a block that no open thread cache has kept.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`].
    #[inline(never)]
    unsafe fn give_slow(&self, addr: usize, size: BlockSize) {
        // SAFETY: the caller gives up a block of this pool, with its size (invariant 1). The
        // central cache gets the block only if the thread cache did not keep it.
        unsafe {
            if !self.open_cache_and_keep(addr, size) {
                self.central().give_blocks(global::shard(), iter::once((addr, size)));
            }
        }
    }

    /// Opens the thread's cache if it is closed, and puts the block in it. Returns `false` if the
    /// cache was not opened or did not keep the block.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], if this returns `true`.
    #[inline]
    unsafe fn open_cache_and_keep(&self, addr: usize, size: BlockSize) -> bool {
        self.0.is_none()
            && size.bytes() <= policy::MAX_IN_THREAD_CACHE
            && global::open_cache()
            // SAFETY: the caller owns the block, which this pool gave with this size, and the first
            // condition shows that this is the global pool.
            && unsafe { global::keep_block(addr, size) }
    }

    /// Gives back a context's blocks, which add up to about `bytes`. They go to the thread's cache
    /// until it refuses one. That block and the rest then go to the shards in one call.
    ///
    /// A large context bypasses the thread's cache. Its units then become wholly free, so a
    /// repeated query gets the same addresses, which are still in the processor's caches.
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
        // SAFETY: the caller gives up each block, which this pool gave with that size (invariant
        // 1). Each is handed over once, and `is_for_thread` is true only for the global pool.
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

    /// The out-of-line part of [`Self::give_all`]. Unlike [`Self::give_slow`], it does not try to
    /// open the thread's cache.
    ///
    /// # Safety
    ///
    /// As for [`Self::give_all`].
    #[inline(never)]
    unsafe fn give_to_central(&self, blocks: impl Iterator<Item = (usize, BlockSize)>) {
        // SAFETY: the caller gives up each block, which this pool gave with that size (invariant
        // 1).
        unsafe { self.central().give_blocks(global::shard(), blocks) }
    }

    /// Sees whether the system would grant `bytes`, without touching or keeping them.
    #[cold]
    pub(crate) fn probe(&self, bytes: usize) -> Result<(), PoolShortage> {
        self.central().probe(BlockSize::tightest(bytes).ok_or(PoolShortage::System)?)
    }

    /// Whether [`Self::resize`] can be used for these sizes. A resize grows the block in place,
    /// copies it into cached memory, or moves it, so it never needs new memory for both sizes at
    /// once.
    pub(crate) fn can_resize(&self, old: BlockSize, new: BlockSize) -> bool {
        self.central().can_resize(old, new)
    }

    /// Exchanges a block for one of another size with the same contents, as far as they fit. The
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
        // SAFETY: the caller owns the block, which this pool gave with the size `old` (invariant
        // 1), and has checked `can_resize`.
        unsafe { self.central().resize(global::shard(), addr, old, new, overdraft) }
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
