//! What all the threads of one pool share, and the work that goes between its shards.
//!
//! | File | Job |
//! |---|---|
//! | `take`, `give` | Serving a request, and taking a block back |
//! | `carve` | Cutting blocks from fronts and areas |
//! | `units` | Moving units between shards and the depot, and mapping and unmapping regions |
//! | `resize` | Changing the size of a very large block |
//! | `retention` | Purging for the cap, the limit and age |
//! | `threads` | Opening and recalling the threads' caches |
//!
//! # Invariants
//!
//! 1. Without a source, every block is loose. With one, a block is carved from an area if the table
//!    has an entry at its [`key`]. Otherwise it has a mapping of its own if it is at least
//!    [`MIN_MAPPED_ALONE`], and is loose if it is smaller.
//! 2. The ledger's total rises before memory is taken from the system or from clean granules, and
//!    falls as memory is chosen to go back.

mod carve;
mod give;
mod resize;
mod retention;
mod take;
mod threads;
mod units;

use super::{
    BlockSize, PoolStats,
    ledger::Ledger,
    platform,
    policy::{MIN_MAPPED_ALONE, Millis},
    shard::Shards,
    size::UNIT,
    source::Source,
    table::Table,
};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use threads::Threads;

pub(super) struct Cache {
    pub(super) shards: Shards,
    pub(super) threads: Threads,
    source: Option<Source>,
    table: Table,
    clock: fn() -> Millis,
    /// When it is next time to look for memory that has been idle too long.
    next_sweep: AtomicU64,
    /// How many shards the sweep that is under way has finished.
    swept: AtomicUsize,
    misses: AtomicU64,
    /// The highest count of hits reported so far. The hits of a thread's cache are briefly
    /// uncounted while it closes, and this keeps the figure from falling.
    reported_hits: AtomicU64,
    allows_huge_pages: AtomicBool,
    #[cfg_attr(not(memctx_mmap), allow(dead_code))]
    pub(super) listing: platform::Listing,
}

/// An address in the unit whose entry in the table says where a block came from. A very large block
/// uses a unit that it covers, since the one that it starts in may be shared with an area.
#[inline]
fn key(addr: usize, size: BlockSize) -> usize {
    if size.bytes() >= MIN_MAPPED_ALONE { addr.next_multiple_of(UNIT) } else { addr }
}

impl Cache {
    pub(super) fn new(source: Option<Source>, cap: usize, clock: fn() -> Millis) -> Self {
        Self {
            shards: Shards::new(cap),
            threads: Threads::new(),
            source,
            table: Table::new(),
            clock,
            next_sweep: AtomicU64::new(0),
            swept: AtomicUsize::new(0),
            misses: AtomicU64::new(0),
            reported_hits: AtomicU64::new(0),
            allows_huge_pages: AtomicBool::new(true),
            listing: platform::Listing::new(),
        }
    }

    #[inline]
    pub(super) fn ledger(&self) -> &Ledger {
        &self.shards.ledger
    }

    pub(super) fn set_huge_pages(&self, is_allowed: bool) {
        self.allows_huge_pages.store(is_allowed, Relaxed);
    }

    #[inline]
    fn uses_huge_pages(&self) -> bool {
        self.allows_huge_pages.load(Relaxed)
            && self.source.as_ref().is_some_and(Source::has_huge_pages)
    }

    pub(super) fn stats(&self) -> PoolStats {
        let (mut cached, mut hits) = self.threads.cached_and_hits();
        for shard in self.shards.all().map(|shard| shard.holdings.lock()) {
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

impl Drop for Cache {
    fn drop(&mut self) {
        self.trim();
    }
}
