//! The pool's thresholds, and the decisions that follow from them alone.
//!
//! Each comment says what its value trades off. Unless the comment derives the value, it is a round
//! number from a range that would serve about as well.
#![forbid(unsafe_code)]

use super::size::{PAGE, UNIT};
use crate::clock;

/// A time on the pool's clock, or a length of time.
pub(super) type Millis = u64;

/// Later than any time.
pub(super) const NEVER: Millis = Millis::MAX;

/// The cap of a new pool. A higher cap lets larger queries repeat without page faults, and keeps
/// more memory from the rest of the program.
///
/// The cap is low where the clock stands still, as in WebAssembly. Cached blocks never age there,
/// so the pool would keep them for good. A miss is also cheap there, since the global allocator
/// keeps what it is handed and no page is faulted in again. 4 MiB still fits the blocks of a small
/// query, and leaves room for the thread's cache.
pub(super) const DEFAULT_CAP: usize = if clock::STANDS_STILL { 4 << 20 } else { 256 << 20 };

/// Cached memory goes back to the system once nobody has needed it for this long. A longer time
/// saves page faults between infrequent queries, and keeps the memory of a spike for longer. With
/// the wait for the next sweep, this makes the five seconds that `Pool` documents.
pub(super) const MAX_IDLE: Millis = 4500;
/// The pause between sweeps for idle memory. A shorter one returns memory more promptly, but locks
/// every shard and empties its front more often.
pub(super) const SWEEP_PERIOD: Millis = 500;
/// A thread that has not used its shard for this long counts as asleep, so other shards may take
/// its partly used units. A much shorter time would also catch threads that are only waiting for a
/// core.
pub(super) const ASLEEP_AFTER: Millis = 200;

/// The largest block that a shard carves from a unit. Eight fit, so the unusable end of a unit is
/// less than an eighth of it. Larger blocks come from the depot, where they can span units.
pub(super) const MAX_IN_UNIT: usize = UNIT / 8;
/// A new block of this size gets a mapping of its own, so that it can grow without being copied.
/// Wherever such a block lies, it covers one unit entirely.
pub(super) const MIN_MAPPED_ALONE: usize = 2 * UNIT;
/// The shortest free extent that is worth unmapping, or worth moving its unit to another shard. A
/// shorter one would recover more memory, at the cost of more mappings and more moves.
pub(super) const LONG_HOLE: usize = UNIT / 8;
/// The most clean memory that a shard moves to its front at a time. More would save searches of the
/// bitmaps, but memory in the front keeps its unit from being wholly free.
pub(super) const MAX_CLEAN_IN_FRONT: usize = 64 << 10;
/// A thread that enforces the cap may purge this much more than it freed, which makes its free
/// slower. The margin is needed because memory is briefly uncounted while it moves from a front to
/// an area, so another thread may have purged too little.
pub(super) const PURGE_FOR_OTHERS: usize = 2 * UNIT;
/// The most spare units that one request moves from the shards to the depot. Moving more makes a
/// long cached extent likelier, and makes the request take longer.
pub(super) const MAX_COLLECTED_UNITS: usize = 1024;

/// The most bytes in one thread's cache. A larger cache avoids more locking, but each open cache
/// reserves this much of the cap.
pub(super) const THREAD_CACHE_BYTES: usize = 256 << 10;
/// The largest block in a thread's cache: the class for 64 KiB and a few bytes more. Larger blocks
/// would crowd out the small ones, for which a lock costs relatively more.
pub(super) const MAX_IN_THREAD_CACHE: usize = (64 << 10) + PAGE;
/// A context that holds more than this gives none of its blocks to the thread's cache when it ends.
/// The cache could keep only a small part of them, and those would keep their units from becoming
/// wholly free.
pub(super) const MAX_CONTEXT_FOR_THREAD_CACHE: usize = 2 * THREAD_CACHE_BYTES;
/// A thread's cache is emptied this often, so that blocks that the thread no longer asks for can
/// age in the shards. Each time, the thread has to refill its cache under a lock.
pub(super) const THREAD_CACHE_PERIOD: Millis = 1000;
/// A thread's cache is not recalled for the sake of the cap until it has been open this long. A
/// busy thread opens its cache again at once, so this bounds how often it is disturbed.
pub(super) const THREAD_CACHE_GRACE: Millis = 20;

/// The thread caches together reserve at most the cap divided by this. A larger share would let
/// more threads have a cache, and leave less for memory that serves any size on any thread.
const THREAD_CACHES_CAP_DIVISOR: usize = 4;
/// The thread caches together reserve at most the limit divided by this. The share is small because
/// a request at the limit may have to recall every cache.
const THREAD_CACHES_LIMIT_DIVISOR: usize = 16;

/// How many thread caches may be open at once.
pub(super) fn max_thread_caches(cap: usize, limit: usize) -> usize {
    (cap / THREAD_CACHES_CAP_DIVISOR).min(limit / THREAD_CACHES_LIMIT_DIVISOR) / THREAD_CACHE_BYTES
}

/// The longest region that the pool maps ahead of need. Longer regions mean fewer mappings and more
/// unused address space.
const MAX_REGION_GROWTH: usize = 16 * UNIT;

/// The length of the next region, which is at least `least`. Each region doubles the `mapped`
/// bytes, up to [`MAX_REGION_GROWTH`] at a time, so a small pool takes little address space and a
/// large one few mappings.
pub(super) fn region_len(mapped: usize, least: usize) -> usize {
    mapped.next_multiple_of(UNIT).min(MAX_REGION_GROWTH).max(least)
}

/// Once a pool has mapped this much, most of its further units end up as huge pages. A smaller pool
/// keeps most units in small pages to save resident memory, so advising a whole region for huge
/// pages would often have to be undone.
const MIN_MAPPED_FOR_HUGE_REGIONS: usize = 2 * UNIT;

/// Whether a new region is advised for huge pages throughout, which saves a system call for each
/// unit that becomes one.
pub(super) fn region_starts_huge(mapped: usize) -> bool {
    mapped >= MIN_MAPPED_FOR_HUGE_REGIONS
}

/// Holes are unmapped only if the free bytes are at least the request divided by this. Each hole
/// costs the process a mapping, which is not worth it for a request that would probably still fail.
const HOLES_DIVISOR: usize = 2;
/// The address space that a request may need beyond its size. A new mapping needs up to a unit more
/// while it is being aligned, and a region is rounded up by as much.
const MAPPING_OVERHEAD: usize = 2 * UNIT;

/// How many bytes of holes to try to unmap after the system has refused `requested` bytes. `free`
/// is the free bytes in all areas, and the result may be more than that.
pub(super) fn holes_to_unmap(free: usize, requested: usize) -> usize {
    if free >= requested / HOLES_DIVISOR { requested + MAPPING_OVERHEAD } else { 0 }
}

/// A shard moves at most its taken bytes divided by this to its front. A longer front saves
/// searches of the bitmaps, but memory there counts as recently used and so does not age.
const FRONT_DIVISOR: usize = 2;

/// How much memory a shard moves to its front at a time. `taken_bytes` is the part of the shard's
/// stock that is not free, so a shard with little in use moves little.
pub(super) fn front_len(taken_bytes: usize) -> usize {
    (taken_bytes / FRONT_DIVISOR).min(UNIT)
}

/// A shard draws ahead at most the undrawn part of the cap divided by this. Drawing more touches
/// the shared counter less often, but lets unused allowances fill the cap sooner.
const ALLOWANCE_DIVISOR: usize = 16;
/// The most that a shard draws ahead however large the cap is, for the same reason.
const MAX_ALLOWANCE_AHEAD: usize = 2 * UNIT;

/// How much allowance a shard draws beyond its need, so that it seldom touches the shared counter.
pub(super) fn allowance_ahead(cap: usize, drawn: usize) -> usize {
    (cap.saturating_sub(drawn) / ALLOWANCE_DIVISOR).min(MAX_ALLOWANCE_AHEAD)
}

/// A small purge is enlarged to at most the cap or limit divided by this. Larger purges mean fewer
/// system calls, but would empty most of a small cache.
const PURGE_DIVISOR: usize = 4;

/// How much to purge when the pool is `excess` bytes over a cap or limit of `bound`. The amount is
/// at least a unit, unless a unit is a large part of the bound.
pub(super) fn purge_len(excess: usize, bound: usize) -> usize {
    excess.max(UNIT.min(bound / PURGE_DIVISOR))
}

/// The sort key for purging cached memory, which goes earliest first. A wholly free unit goes back
/// as one huge page, so it goes before a partly used unit unless that has been idle for
/// [`ASLEEP_AFTER`] longer.
pub(super) fn purge_time(freed_at: Millis, is_whole_unit: bool) -> Millis {
    if is_whole_unit { freed_at } else { freed_at.saturating_add(ASLEEP_AFTER) }
}

/// A huge page with no more free bytes than this is not split, so those bytes stay resident. Nearly
/// every unit has a short unusable end, and splitting for those would leave no huge pages.
const MAX_FREE_UNSPLIT: usize = UNIT / 8;

/// Whether returning `free_bytes` of a huge page is worth splitting the page, which slows access to
/// the blocks that stay in it.
pub(super) fn is_worth_splitting(free_bytes: usize) -> bool {
    free_bytes > MAX_FREE_UNSPLIT
}

/// A block of this size fills enough of a huge page to get one. A lower threshold would save page
/// faults, and make more unused memory resident.
const MOST_OF_UNIT: usize = UNIT / 4 * 3;
/// Once the depot has given out this much, all its new blocks get huge pages. One partly used huge
/// page is then at most a tenth of that memory.
const LARGE_DEPOT: usize = 10 * UNIT;

/// Whether a block that is carved from clean memory should start at a unit boundary, so that it
/// lies wholly in huge pages. This skips the end of the unit before the block, and would waste that
/// memory if the unit were a huge page. So it is done only while the depot's `taken_bytes` are few,
/// when the unit probably has small pages.
pub(super) fn starts_a_unit(taken_bytes: usize, block_bytes: usize) -> bool {
    block_bytes >= MOST_OF_UNIT && taken_bytes < LARGE_DEPOT
}

/// Which of the wholly free units that a new block touches should be huge pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HugePages {
    Never,
    /// Those that are huge pages already and have been used, which cost nothing more.
    WhereResident,
    Always,
}

impl HugePages {
    /// The choice for a shard that owns `owned_bytes` of units. A shard that has filled one unit
    /// will probably fill the next, so its units after the first are huge pages.
    pub(super) fn in_shard(owned_bytes: usize) -> Self {
        if owned_bytes > UNIT { Self::Always } else { Self::WhereResident }
    }

    /// The choice for a block that the depot carves: huge pages if the block or the depot is so
    /// large that one partly used huge page wastes little.
    pub(super) fn in_depot(taken_bytes: usize, block_bytes: usize) -> Self {
        let is_worth_it = block_bytes >= MOST_OF_UNIT || taken_bytes >= LARGE_DEPOT;
        if is_worth_it { Self::Always } else { Self::WhereResident }
    }
}
