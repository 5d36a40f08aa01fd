//! The pool's thresholds, and the decisions that follow from them alone.
#![forbid(unsafe_code)]

use super::size::{PAGE, UNIT};
use crate::clock;

/// A time on the pool's clock, or a length of time.
pub(super) type Millis = u64;

/// Later than any time.
pub(super) const NEVER: Millis = Millis::MAX;

/// The most freed memory that a new pool caches. Where the clock stands still, as in WebAssembly,
/// cached blocks never age, so they would be kept from the rest of the program for good. A miss is
/// also cheap there, since the global allocator keeps what it is handed and no page is faulted in
/// again. 4 MiB still holds the blocks of a small query, and leaves room for the thread's cache.
pub(super) const DEFAULT_CAP: usize = if clock::STANDS_STILL { 4 << 20 } else { 256 << 20 };

/// Free memory goes back to the system once nobody has needed it for this long.
pub(super) const MAX_IDLE: Millis = 4500;
/// The pool looks for such memory this often.
pub(super) const SWEEP_PERIOD: Millis = 500;
/// A thread that has not used its shard for this long is asleep, and not just waiting for a core.
pub(super) const ASLEEP_AFTER: Millis = 200;

/// The largest block that a shard carves from a unit. Eight fit, so the unusable end of a unit is
/// less than an eighth of it. Larger blocks come from the depot, where they can span units.
pub(super) const MAX_IN_UNIT: usize = UNIT / 8;
/// A new block of this size gets a mapping of its own, so that it can grow without being copied.
/// Wherever such a block lies, it covers one unit entirely.
pub(super) const MIN_MAPPED_ALONE: usize = 2 * UNIT;
/// The shortest free run that is worth unmapping, or worth moving its unit to another shard.
pub(super) const LONG_HOLE: usize = UNIT / 8;
/// The most clean memory that a shard moves to its front, where it can keep a unit from being whole.
pub(super) const MAX_CLEAN_IN_FRONT: usize = 64 << 10;
/// A thread that enforces the cap may purge this much more than it freed. Memory that is moving
/// from a front to an area is briefly uncounted, so another thread may have purged too little.
pub(super) const PURGE_FOR_OTHERS: usize = 2 * UNIT;
/// The most units that one request moves from shards to the depot, which bounds its time.
pub(super) const MAX_COLLECTED_UNITS: usize = 1024;

/// The most that one thread's cache holds.
pub(super) const THREAD_CACHE_BYTES: usize = 256 << 10;
/// The largest block in a thread's cache.
pub(super) const MAX_IN_THREAD_CACHE: usize = (64 << 10) + PAGE;
/// A context that holds more than this gives none of its blocks to the thread's cache when it ends.
pub(super) const MAX_CONTEXT_FOR_THREAD_CACHE: usize = 2 * THREAD_CACHE_BYTES;
/// A thread's cache is emptied this often, so that what the thread no longer asks for can age.
pub(super) const THREAD_CACHE_PERIOD: Millis = 1000;
/// A thread's cache is not recalled for the sake of the cap until it has been open this long. A busy
/// thread opens its cache again at once, so this bounds how often it is disturbed.
pub(super) const THREAD_CACHE_GRACE: Millis = 20;

const THREAD_CACHES_CAP_DIVISOR: usize = 4;
const THREAD_CACHES_LIMIT_DIVISOR: usize = 16;

/// How many thread caches may be open: a quarter of the cap, and a sixteenth of the limit.
pub(super) fn max_thread_caches(cap: usize, limit: usize) -> usize {
    (cap / THREAD_CACHES_CAP_DIVISOR).min(limit / THREAD_CACHES_LIMIT_DIVISOR) / THREAD_CACHE_BYTES
}

const MAX_REGION_GROWTH: usize = 16 * UNIT;

/// The length of the next region. Regions double the mapped bytes, up to 32 MiB at a time, so a
/// small pool takes little address space and a large one few mappings.
pub(super) fn region_len(mapped: usize, least: usize) -> usize {
    mapped.next_multiple_of(UNIT).min(MAX_REGION_GROWTH).max(least)
}

const MIN_MAPPED_FOR_HUGE_REGIONS: usize = 2 * UNIT;

/// Whether a new region is advised for huge pages throughout. Most units of a pool that has
/// outgrown its first two end up as huge pages, and this saves a system call for each.
pub(super) fn region_starts_huge(mapped: usize) -> bool {
    mapped >= MIN_MAPPED_FOR_HUGE_REGIONS
}

const HOLES_DIVISOR: usize = 2;
const MAPPING_OVERHEAD: usize = 2 * UNIT;

/// How many of the `free` bytes to unmap for a request that the system has refused. Each hole costs
/// the process a mapping, so none goes for a request that they could do little for. A new mapping
/// needs up to a unit more while it is aligned, and a region is rounded up by as much.
pub(super) fn holes_to_unmap(free: usize, requested: usize) -> usize {
    if free >= requested / HOLES_DIVISOR { requested + MAPPING_OVERHEAD } else { 0 }
}

const FRONT_DIVISOR: usize = 2;

/// How much memory a shard moves to its front at a time. Memory there counts as recently used, so
/// a shard that has little in use takes little.
pub(super) fn front_len(taken_bytes: usize) -> usize {
    (taken_bytes / FRONT_DIVISOR).min(UNIT)
}

const ALLOWANCE_DIVISOR: usize = 16;
const MAX_ALLOWANCE_AHEAD: usize = 2 * UNIT;

/// How much allowance a shard draws beyond its need, so that it seldom touches the shared counter.
pub(super) fn allowance_ahead(cap: usize, drawn: usize) -> usize {
    (cap.saturating_sub(drawn) / ALLOWANCE_DIVISOR).min(MAX_ALLOWANCE_AHEAD)
}

const PURGE_DIVISOR: usize = 4;

/// How much to purge for an `excess` over a cap or limit of `bound`. It is a whole unit, unless that
/// is a large part of the bound.
pub(super) fn purge_len(excess: usize, bound: usize) -> usize {
    excess.max(UNIT.min(bound / PURGE_DIVISOR))
}

/// The time by which cached memory is ordered for purging, earliest first. A wholly free unit goes
/// back as one huge page, so it goes before a partly used one unless that one's thread is asleep.
pub(super) fn purge_time(freed_at: Millis, is_whole_unit: bool) -> Millis {
    if is_whole_unit { freed_at } else { freed_at.saturating_add(ASLEEP_AFTER) }
}

const MAX_FREE_UNSPLIT: usize = UNIT / 8;

/// Whether freeing so much of a huge page is worth splitting it, which slows all that stays in it.
/// Nearly every unit has a short unusable end, and splitting for those would leave no huge pages.
pub(super) fn is_worth_splitting(free_bytes: usize) -> bool {
    free_bytes > MAX_FREE_UNSPLIT
}

const MOST_OF_UNIT: usize = UNIT / 4 * 3;
const LARGE_DEPOT: usize = 10 * UNIT;

/// Whether a block of new memory starts a unit. In a small depot the units before it have small
/// pages, so skipping their ends costs nothing, and the block then lies wholly in huge pages.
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
    /// A shard that has filled one unit will probably fill the next.
    pub(super) fn in_shard(owned_bytes: usize) -> Self {
        if owned_bytes > UNIT { Self::Always } else { Self::WhereResident }
    }

    /// The depot asks for huge pages for a block of at least 1.5 MiB, or once it has given out ten
    /// units. One partly used huge page then wastes little.
    pub(super) fn in_depot(taken_bytes: usize, block_bytes: usize) -> Self {
        let is_worth_it = block_bytes >= MOST_OF_UNIT || taken_bytes >= LARGE_DEPOT;
        if is_worth_it { Self::Always } else { Self::WhereResident }
    }
}
