//! The central cache: what all the threads of one pool share, and the operations on its shards.
//!
//! This file defines [`CentralCache`]. Each of the others adds the methods for one job, and they
//! are listed in reading order.
//!
//! | File | Job |
//! |---|---|
//! | `take` | Serving a request, and retrying it when the limit or the system refuses |
//! | `carve` | Cutting blocks from fronts and areas |
//! | `units` | Moving units between shards and the depot, and mapping and unmapping regions |
//! | `give` | Taking blocks back |
//! | `retention` | Purging for the cap, the limit and age |
//! | `recall` | Opening the thread caches, and taking their blocks back |
//! | `resize` | Changing the size of a block of at least [`MIN_MAPPED_ALONE`] |
//!
//! # Invariants
//!
//! 1. Without a source, every block is loose. With one, a block is carved from an area if the table
//!    has an entry at its [`table_key`]. Otherwise it is mapped alone if it is at least
//!    [`MIN_MAPPED_ALONE`], and is loose if it is smaller.
//! 2. The ledger's total rises before memory is taken from the system or from clean granules, and
//!    falls as memory is chosen to go back.

mod carve;
mod give;
mod recall;
mod resize;
mod retention;
mod take;
mod units;

use super::{
    ledger::PoolLedger,
    open_caches::OpenCaches,
    policy::{MIN_MAPPED_ALONE, Millis},
    shard::{Shard, Shards},
    size::{BlockSize, UNIT},
    source::PageSource,
    stats::PoolStats,
    table::AreaTable,
};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// All of one pool's state, apart from the contents of its thread caches.
pub(super) struct CentralCache {
    pub(super) shards: Shards,
    pub(super) open_caches: OpenCaches,
    /// `None` if every block comes from the global allocator.
    source: Option<PageSource>,
    table: AreaTable,
    /// The tests replace this with a clock that they set.
    clock: fn() -> Millis,
    /// When the next sweep for idle memory is due.
    next_sweep: AtomicU64,
    /// How many shards the sweep that is under way has finished.
    swept: AtomicUsize,
    misses: AtomicU64,
    /// The highest count of hits reported so far. The hits of a thread's cache are briefly
    /// uncounted while it closes, and this keeps the figure from falling.
    reported_hits: AtomicU64,
    allows_huge_pages: AtomicBool,
    #[cfg(memctx_mmap)]
    pub(super) fork_links: ForkLinks,
}

/// A central cache's links on the ring of all pools, which `fork` keeps.
#[cfg(memctx_mmap)]
pub(super) struct ForkLinks(pub(super) super::ring::RingLinks<CentralCache>);

// SAFETY: by invariant 3 of `fork`, the links are touched only under the lock of `POOLS`.
#[cfg(memctx_mmap)]
unsafe impl Send for ForkLinks {}
// SAFETY: by invariant 3 of `fork`, no two threads touch the links at once.
#[cfg(memctx_mmap)]
unsafe impl Sync for ForkLinks {}
#[cfg(memctx_mmap)]
impl std::panic::UnwindSafe for ForkLinks {}
#[cfg(memctx_mmap)]
impl std::panic::RefUnwindSafe for ForkLinks {}

/// The parameters of one attempt to get a block.
#[derive(Clone, Copy)]
struct BlockRequest<'a> {
    /// The shard of the thread that asks.
    shard: &'a Shard,
    size: BlockSize,
    /// The most that the pool's total may become.
    limit: usize,
    now: Millis,
}

/// The address to look up in the area table to learn where a block came from. A block that may be
/// mapped alone is looked up by the first unit that it covers entirely. A remap can leave such a
/// block unaligned, and the unit that it starts in may then have the entry of an area that has
/// unmapped those addresses.
#[inline]
fn table_key(addr: usize, size: BlockSize) -> usize {
    if size.bytes() >= MIN_MAPPED_ALONE { addr.next_multiple_of(UNIT) } else { addr }
}

impl CentralCache {
    pub(super) fn new(source: Option<PageSource>, cap: usize, clock: fn() -> Millis) -> Self {
        Self {
            shards: Shards::new(cap),
            open_caches: OpenCaches::new(),
            source,
            table: AreaTable::new(),
            clock,
            next_sweep: AtomicU64::new(0),
            swept: AtomicUsize::new(0),
            misses: AtomicU64::new(0),
            reported_hits: AtomicU64::new(0),
            allows_huge_pages: AtomicBool::new(true),
            #[cfg(memctx_mmap)]
            fork_links: ForkLinks(super::ring::RingLinks::new()),
        }
    }

    #[inline]
    pub(super) fn ledger(&self) -> &PoolLedger {
        &self.shards.ledger
    }

    pub(super) fn set_huge_pages(&self, is_allowed: bool) {
        self.allows_huge_pages.store(is_allowed, Relaxed);
    }

    #[inline]
    fn uses_huge_pages(&self) -> bool {
        self.allows_huge_pages.load(Relaxed)
            && self.source.as_ref().is_some_and(PageSource::has_huge_pages)
    }

    pub(super) fn stats(&self) -> PoolStats {
        let (mut cached, mut hits) = self.open_caches.cached_and_hits();
        for shard in self.shards.all().map(|shard| shard.state.lock()) {
            cached += shard.cached();
            hits += shard.hits;
        }
        PoolStats {
            in_use: self.ledger().total().saturating_sub(cached),
            cached,
            hits: self.reported_hits.fetch_max(hits, Relaxed).max(hits),
            misses: self.misses.load(Relaxed),
            returned: self.ledger().returned(),
        }
    }
}
