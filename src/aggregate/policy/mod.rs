//! The engine's thresholds, and the decisions that use them.
//!
//! Each decision is a pure function from measurements to a plan, so `tests.rs` checks it without an
//! engine. The terms (allowance, flush, bypass, front table, closed table) are defined in
//! `engine::ingest`. `total` is always the most memory that one engine plans to hold.
//!
//! The file roughly follows the life of an input: sizing a table, estimating the number of keys,
//! growing, bypassing or closing the table, choosing partitions and pages, merging pages, and
//! dealing with other operators.
//!
//! Unless its comment derives it, a value is a judgement between the costs that the comment names,
//! and values near it would also work.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// How many rows go through the engine between checks of the spill flag and of the pages. A larger
/// batch has less overhead for each row, but answers a request to spill later.
pub const BATCH: usize = 1024;
/// The most bytes that one step flushes or writes to disk, which takes a few milliseconds. Larger
/// steps make fewer runs but longer pauses.
pub const STEP_BYTES: usize = 4 * MIB;
/// The most steps in one call for a batch of groups. A step reads up to 32 KiB, so this bounds a
/// call to 1 MiB.
pub const STEPS_PER_CALL: usize = 32;
/// A step that flushes or writes this much is the last of its call, so that slow steps do not add
/// up.
pub const LONG_STEP: u64 = 256 << 10;

/// The limit must be this many times the longest record. Reading a record back takes a buffer for
/// it, the state that it is merged into, and room for that state to grow.
pub const LIMIT_PER_RECORD: usize = 4;

/// The capacity at which a table starts, unless more groups are expected. It is small so that an
/// operator with few groups holds little.
pub const MIN_GROUPS: usize = 16;
/// The most groups in one table, so that rebuilding its slots is a short step.
pub const MAX_GROUPS: usize = 2 << 20;
/// From this many groups, lookups mostly miss the level 2 cache, and prefetching pays.
pub const UNCACHED_GROUPS: usize = 24 << 10;
/// In a table with fewer groups, consecutive rows often share a key by chance, so statistics about
/// repeated keys say little about the input.
pub const MANY_GROUPS: usize = 64;

/// A result of up to this many groups that never left its table is given out in the table's order,
/// and is not worth spilling.
pub const SMALL_RESULT: usize = 16 << 10;

/// The most levels. Each divides the keys by at least [`MIN_FANOUT`], so only keys with equal
/// hashes go deeper.
pub const MAX_DEPTH: usize = 16;
/// From this depth on, a partition is no longer deferred to a deeper level when neighbours hold its
/// memory. That leaves the other levels for dividing keys.
pub const MAX_DEFERRAL_DEPTH: usize = MAX_DEPTH - 6;
/// The fewest partitions in a set that is meant to divide keys. Fewer would need less memory for
/// pages, but more levels.
pub const MIN_FANOUT: usize = 8;
/// The most partitions in a set, since the top byte of a hash chooses one.
pub const MAX_FANOUT: usize = 256;
/// Once this many consecutive partitions have not fitted in a table, the rest are partitioned again
/// without trying. A higher count would waste more tries, and a lower one would give up on one
/// unlucky partition.
pub const OVERFLOWS_TO_GIVE_UP: usize = 2;

/// The smallest page. Smaller ones would fit in less memory, but be mostly overhead.
pub const MIN_PAGE: usize = 128;
/// The largest page. With its block's header it is 32 KiB, and it is released as soon as it is
/// dropped.
pub const MAX_PAGE: usize = 32 * KIB - 64;

/// How many rows bypass the table after each flush, to measure what a row takes in partitions. A
/// larger sample is more accurate, but its rows are not merged.
pub const SAMPLE_ROWS: usize = 256;
/// How many rows bypass a table that did not pay, for each row that it took. A higher factor wastes
/// less on trying the table again, but notices a change in the input later.
const BYPASS_FACTOR: usize = 32;
/// How many records are merged in the pages for each row that arrives. A round must outpace the
/// input, but a higher rate makes each push slower.
pub const MERGES_PER_ROW: usize = 16;
/// Pages of up to this many bytes in all are merged in one call, which is still short.
pub const MERGED_AT_ONCE: usize = 2 * MIB;

/// A sparse table has this many times the slots of a dense one, trading memory for fewer
/// collisions.
const SPARSE_FACTOR: usize = 16;

/// How many slots a table of `capacity` groups gets, if `spare` bytes may go to slots.
///
/// A load factor of 1/2 is enough, but in a small table each collision costs a mispredicted branch.
/// So where memory allows, the load factor is 1/32, as long as the slots still fit in the cache.
pub fn slots(capacity: usize, spare: usize) -> usize {
    /// The most slots of a sparse table: 256 KiB, which a level 2 cache holds.
    const CACHED_SLOTS: usize = 64 << 10;
    let dense = (2 * capacity).next_power_of_two();
    let sparse = (SPARSE_FACTOR * dense).min(CACHED_SLOTS);
    let affordable = 1 << (spare / size_of::<u32>()).max(1).ilog2();
    sparse.min(affordable).max(dense)
}

/// The smallest allowance. The floor of the table's account guarantees about this much anyway.
pub const MIN_ALLOWANCE: usize = 56 * KIB;

/// The first table gets `1 / this` of the memory. A larger one finishes more inputs without
/// partitions, but is wasted on keys that never repeat.
const FIRST_TABLE_DIVISOR: usize = 4;
/// Caps that waste, and the time of the first table's flush, under a large limit.
const MAX_FIRST_TABLE: usize = 4 * MIB;
/// A front table gets `1 / this` of the memory. A larger one merges more rows but leaves fewer
/// pages.
const FRONT_TABLE_DIVISOR: usize = 8;
/// About the size of a level 2 cache, beyond which lookups in a front table become slow.
const MAX_FRONT_TABLE: usize = MIB;

/// The bytes that the first table may hold before it must show that growing pays.
pub fn first_allowance(total: usize) -> usize {
    (total / FIRST_TABLE_DIVISOR).min(MAX_FIRST_TABLE)
}

/// The allowance of a table in front of partitions, which should stay in the level 2 cache.
pub fn front_allowance(total: usize) -> usize {
    (total / FRONT_TABLE_DIVISOR).min(MAX_FRONT_TABLE)
}

/// How often lookups found a group from the older half of a table, from which the number of keys is
/// estimated.
///
/// Streaks and clusters of a key find young groups, and a small table serves them as well as a
/// large one. Only keys that come back later find old groups. If rows are drawn evenly from `n`
/// keys, a lookup finds one of `old` groups with probability `old / n`, so `n` is about `chances /
/// hits`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Revisits {
    hits: u64,
    /// The sum, over the lookups, of how many groups counted as old.
    chances: u64,
}

impl Revisits {
    /// Counts `lookups`, of which `hits` found one of the first `old` groups.
    #[inline]
    pub fn add(&mut self, lookups: usize, old: usize, hits: usize) {
        self.hits += hits as u64;
        self.chances = self.chances.saturating_add(lookups as u64 * old as u64);
    }

    /// Estimates how many equally likely keys the rows were drawn from. Returns `None` if there
    /// were too few hits.
    fn keys(self) -> Option<usize> {
        /// With this many hits the standard error is a quarter. More would delay the estimate.
        const TRUSTED_HITS: u64 = 16;
        (self.hits >= TRUSTED_HITS).then(|| (self.chances / self.hits).try_into().ok())?
    }
}

/// An estimate counts as rising only beyond this ratio, so that a slight drift is ignored.
const LEAST_RISE: f64 = 1.05;
/// The standard errors by which a rise must also exceed sampling noise. Fewer would reject good
/// estimates.
const NOISE_DEVIATIONS: f64 = 3.0;
/// A rising estimate is still used up to this many times the groups seen, which bounds the memory
/// bet on it.
const MAX_EXTRAPOLATION: usize = 4;

/// Estimates how many keys the input has, from the lookups since the table last grew (`latest`) and
/// those in the stretch before (`earlier`).
///
/// Where a few common keys lie among endless rare ones, the estimate rises as the table grows. It
/// is then trusted only if the table's `groups` are already a good part of it.
pub fn keys(earlier: Revisits, latest: Revisits, groups: usize) -> Option<usize> {
    let chances = earlier.chances.saturating_add(latest.chances);
    let keys = Revisits { hits: earlier.hits + latest.hits, chances }.keys()?;
    let Some((before, now)) = earlier.keys().zip(latest.keys()) else { return Some(keys) };
    let noise = (1.0 / earlier.hits as f64 + 1.0 / latest.hits as f64).sqrt();
    let rises = now as f64 > before as f64 * (LEAST_RISE + NOISE_DEVIATIONS * noise);
    (!rises || keys / MAX_EXTRAPOLATION <= groups).then_some(keys)
}

/// Where flushed groups have gone so far.
#[derive(Clone, Copy, Debug)]
pub enum Outflow {
    Nowhere,
    /// To pages, which hold this many bytes.
    Pages(usize),
    Disk,
}

/// The table's part of the memory before there are partitions. The rest is for the pages of its
/// flush.
const TABLE_EIGHTHS_IN_MEMORY: usize = 5;
/// The table's part once the disk is in use. The rest keeps writes from becoming tiny.
const TABLE_QUARTERS_WITH_DISK: usize = 3;
/// A larger table holds more keys, but its flush is a longer pause within one push.
const MAX_TABLE: usize = 48 * MIB;
/// The lower cap once a largest table has filled up, since another is likely to be flushed too.
const MAX_TABLE_AFTER_OVERFLOW: usize = 16 * MIB;

/// The most bytes that a table may grow to while rows arrive.
///
/// Until something is on disk, the table leaves room to flush itself into pages. A flush is done
/// within one call, so the table's size is capped to keep it short, and capped lower once a large
/// table has `overflowed`. There is no cap if rows cannot bypass the table, since each row could
/// then cost a whole saved state.
pub fn largest_table(total: usize, outflow: Outflow, overflowed: bool, can_pass: bool) -> usize {
    let room = match outflow {
        Outflow::Nowhere => total / 8 * TABLE_EIGHTHS_IN_MEMORY,
        // The free memory is split evenly between the table and the pages of its flush.
        Outflow::Pages(held) => (total - merge_reserve(total)).saturating_sub(held) / 2,
        Outflow::Disk => total / 4 * TABLE_QUARTERS_WITH_DISK,
    };
    match (can_pass, overflowed) {
        (false, _) => room,
        (true, false) => room.min(MAX_TABLE),
        (true, true) => room.min(MAX_TABLE_AFTER_OVERFLOW),
    }
}

/// A table that has used up its allowance.
#[derive(Clone, Copy, Debug)]
pub struct FullTable {
    pub groups: usize,
    /// The bytes that each group takes, without slots.
    pub group_size: usize,
    pub allowance: usize,
    /// How many keys the input seems to have.
    pub keys: Option<usize>,
    /// Whether the memory was wanted by a group that already had rows.
    pub state_grew: bool,
    /// Whether rows can go to partitions without becoming states.
    pub can_pass: bool,
}

/// The bytes that a table may hold, and the groups to make room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    pub allowance: usize,
    pub expected: usize,
}

/// A full table with fewer groups may grow without an estimate of the keys, at the risk of growing
/// in vain.
const GROUPS_FOR_ESTIMATE: usize = 16 * MANY_GROUPS;
/// A table is sized for `1 / this` more keys than estimated, so that a small error does not fill
/// it.
const KEY_MARGIN_DIVISOR: usize = 8;

/// Lets a full table grow, up to `largest` bytes, if all the keys would then fit.
///
/// States that grow with their rows, such as lists, would fill any table, and are cheaper in pages.
pub fn grow(table: FullTable, largest: usize) -> Option<Growth> {
    if table.allowance >= largest || (table.state_grew && table.can_pass) {
        return None;
    }
    // A table that is full with few groups has had too few lookups for an estimate, so it is sized
    // for the groups that it has. With many groups, the lack of an estimate means that keys seldom
    // come back, and the table does not grow.
    let keys = table.keys.or((table.groups < GROUPS_FOR_ESTIMATE).then_some(0))?.max(table.groups);
    let growth = room_for(keys, table.group_size, largest)?;
    let doubled = table.allowance.saturating_mul(2).min(largest);
    Some(Growth { allowance: growth.allowance.max(doubled), ..growth })
}

/// Plans a table for `keys` groups and a margin. Returns `None` if they do not fit in `largest`
/// bytes.
pub fn room_for(keys: usize, group_size: usize, largest: usize) -> Option<Growth> {
    let needed = (keys <= MAX_GROUPS).then(|| table_bytes(keys, group_size))?;
    let allowance = needed.saturating_mul(2).min(largest);
    (needed <= largest).then_some(Growth { allowance, expected: keys + keys / KEY_MARGIN_DIVISOR })
}

/// The fewest bytes that a table with room for `capacity` groups holds.
fn table_bytes(capacity: usize, group_size: usize) -> usize {
    capacity.saturating_mul(group_size).saturating_add(slots(capacity, 0) * size_of::<u32>())
}

/// The last growth overshoots by this factor, and is then shrunk until it fits the allowance.
const LAST_GROWTH_FACTOR: usize = 4;
/// Each try removes `1 / this` of the capacity. Finer tries waste less memory but are more
/// numerous.
const SHRINK_DIVISOR: usize = 32;
/// Growth by no more than `1 / this` of the groups is not worth copying the table.
const LEAST_GROWTH_DIVISOR: usize = 8;
/// Sparse slots may use `1 / this` of the allowance, which is then not available to groups.
const SLOTS_DIVISOR: usize = 4;

/// Returns the next capacity for a table that has `groups`, and the bytes to spare for its slots.
/// Returns `None` if the table cannot grow by a useful amount.
///
/// The capacity doubles, or goes straight to the expected number of groups. But growing needs room
/// for a copy, so when no later step could be afforded, this one uses all of the allowance.
pub fn capacity(groups: usize, group_size: usize, growth: Growth) -> Option<(usize, usize)> {
    /// Entries of fewer bytes are copied when they grow. A larger block is remapped, with no copy.
    const COPIED_BYTES: usize = 4 * MIB;
    let needed = |from: usize, to: usize| {
        let copy = Some(from.saturating_mul(group_size)).filter(|&bytes| bytes < COPIED_BYTES);
        table_bytes(to, group_size).saturating_add(copy.unwrap_or(0))
    };
    let mut capacity = (2 * groups).max(growth.expected).max(MIN_GROUPS);
    if groups >= growth.expected.max(1) && needed(capacity, 2 * capacity) > growth.allowance {
        capacity *= LAST_GROWTH_FACTOR;
    }
    capacity = capacity.min(MAX_GROUPS);
    while capacity > groups && needed(groups, capacity) > growth.allowance {
        capacity -= capacity.div_ceil(SHRINK_DIVISOR);
    }
    let spare = growth.allowance.saturating_sub(capacity.saturating_mul(group_size));
    (capacity > groups + groups / LEAST_GROWTH_DIVISOR)
        .then_some((capacity, spare.min(growth.allowance / SLOTS_DIVISOR)))
}

/// A partition's table leaves `1 / this` of the memory to pages. Leaving more would make fewer
/// partitions fit.
const FLUSH_RESERVE_DIVISOR: usize = 8;

/// The allowance of a table that aggregates a whole partition. The rest of the memory is for pages,
/// so that a table which overflows is flushed in writes of a fair size.
pub fn partition_allowance(total: usize) -> usize {
    total - total / FLUSH_RESERVE_DIVISOR
}

/// A number of rows, and the bytes that they took in partitions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Yield {
    pub rows: u64,
    pub bytes: u64,
}

/// A table must save `1 / this` of the bytes to pay for its lookups.
const SAVING_DIVISOR: u128 = 3;

/// How many rows should bypass the table. `merged` is what its last flush wrote, and `passed` is
/// what a sample of rows wrote without it. None should if the table saved a third of the bytes for
/// each row.
pub fn bypass(merged: Yield, passed: Yield) -> usize {
    let cost = |a: Yield, b: Yield| u128::from(a.bytes) * u128::from(b.rows);
    if SAVING_DIVISOR * cost(merged, passed) <= (SAVING_DIVISOR - 1) * cost(passed, merged) {
        return 0;
    }
    usize::try_from(merged.rows).unwrap_or(usize::MAX).saturating_mul(BYPASS_FACTOR)
}

/// For how many rows a table stays closed before its hit rate is checked again. More rows give a
/// better sample, but react later to a change in the input.
pub const CLOSED_ROWS: usize = 32 << 10;

/// About how many lookups cost as much as writing a row to disk and reading it back.
const LOOKUPS_PER_DISK_TRIP: u64 = 3;
/// The table size used to work out the bytes per group with slots. It is an arbitrary power of two.
const NOMINAL_GROUPS: usize = 1024;

/// Whether a full table should be closed, if `hits` out of `rows` would find their key in it.
///
/// A closed table takes the rows of the keys that it has, and the others bypass it. Every row then
/// pays for a lookup, and only the hits save a trip through the disk.
pub fn closes(hits: u64, rows: u64) -> bool {
    hits >= rows.div_ceil(LOOKUPS_PER_DISK_TRIP)
}

/// Lets a table grow to `largest` bytes, if it would then hold enough of the keys to be closed.
pub fn grow_to_close(table: FullTable, largest: usize) -> Option<Growth> {
    let keys = table.keys.filter(|_| table.allowance < largest)?;
    let fitting = largest / (table_bytes(NOMINAL_GROUPS, table.group_size) / NOMINAL_GROUPS);
    closes(fitting as u64, keys as u64).then_some(Growth { allowance: largest, expected: keys })
}

/// A partial operator's table must remove `1 / this` of the rows to pay for its lookups.
const REDUCTION_DIVISOR: u64 = 5;

/// How many rows a partial operator (`columns::PartialAggregator`) passes on without grouping them,
/// after its table turned `rows` into `groups`.
pub fn pass_on(rows: u64, groups: usize) -> usize {
    let reduced = groups as u64 <= rows / REDUCTION_DIVISOR * (REDUCTION_DIVISOR - 1);
    if reduced { 0 } else { groups.saturating_mul(BYPASS_FACTOR) }
}

/// Each try waits for `2^this` times the bytes of the last. Longer waits waste less but find a
/// cycle later.
const RETRY_BACKOFF_BITS: u32 = 2;

/// Whether an operator that has spilled `bytes` should try its largest table, after `tries` earlier
/// attempts.
///
/// Keys that repeat in a long cycle all look new to a small table, so only a large one can discover
/// them. The attempts back off exponentially.
pub fn tries_large_table(bytes: u64, total: usize, tries: u32) -> bool {
    bytes >> (RETRY_BACKOFF_BITS * (tries + 1)).min(63) >= total as u64
}

/// The part of the memory that the choice of a fanout assumes pages will have.
const PAGES_QUARTERS: usize = 3;
/// Partitions for each tableful of input. The margin costs smaller pages, but makes a further level
/// unlikely.
const PARTITIONS_PER_TABLE: u64 = 4;

/// How many partitions a level gets, if its input would fill the table `tables` times. If that is
/// unknown, it gets as many as the memory affords.
pub fn fanout(total: usize, tables: Option<u64>) -> usize {
    /// The memory for pages that makes another partition worth its small writes and reads.
    const BYTES_PER_PARTITION: usize = 8 * KIB;
    let affordable = 1 << (total / 4 * PAGES_QUARTERS / BYTES_PER_PARTITION).max(1).ilog2();
    let needed = tables.unwrap_or(u64::MAX).saturating_mul(PARTITIONS_PER_TABLE);
    (needed.min(MAX_FANOUT as u64) as usize).next_power_of_two().min(affordable).max(MIN_FANOUT)
}

/// How many partitions the first level gets, if all the groups are estimated to take `bytes`.
///
/// Fewer partitions have larger pages, which are quicker. But the estimate is from the start of the
/// input, so there are always enough for many times as much.
pub fn first_fanout(total: usize, bytes: Option<usize>) -> usize {
    /// The input is assumed to fill at least this many front tables, in case the estimate is far
    /// too low.
    const FEWEST_TABLES: usize = 16;
    let tables = bytes.map(|bytes| (bytes / front_allowance(total).max(1)).max(FEWEST_TABLES));
    fanout(total, tables.map(|tables| tables as u64))
}

/// The fewest pages that each partition should be able to have. See [`page_size`].
const PAGES_PER_PARTITION: usize = 4;

/// The page size at which `budget` bytes give each partition four to eight pages.
///
/// Larger pages would be spilled half empty, and smaller ones cost more to switch between and to
/// write.
pub fn page_size(budget: usize, fanout: usize) -> usize {
    (1 << (budget / (PAGES_PER_PARTITION * fanout)).max(MIN_PAGE).ilog2()).min(MAX_PAGE)
}

/// With less memory, the reserve would be too small for a useful table and its buffer.
const LEAST_TOTAL_FOR_MERGING: usize = 384 * KIB;
/// Merging gets `1 / this` of the memory. More could merge larger partitions, but leaves fewer
/// pages.
const MERGE_RESERVE_DIVISOR: usize = 8;
/// Caps the reserve under a large limit, since only one partition is merged at a time.
const MAX_MERGE_RESERVE: usize = 64 * MIB;

/// The memory that is set aside for merging pages, or zero if `total` is too small for merging.
pub fn merge_reserve(total: usize) -> usize {
    if total < LEAST_TOTAL_FOR_MERGING {
        0
    } else {
        (total / MERGE_RESERVE_DIVISOR).min(MAX_MERGE_RESERVE)
    }
}

/// The pages of an operator that has written nothing to disk.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    pub bytes: usize,
    /// How many more bytes fit before the first write.
    pub room: usize,
}

/// The result of merging some pages.
#[derive(Clone, Copy, Debug)]
pub struct Merged {
    /// The bytes that the pages had before they were merged.
    pub before: usize,
    /// The bytes that they have now.
    pub after: usize,
    /// The fewest bytes that any hash map would need for their groups.
    pub least: usize,
}

/// Merging is worth its time if it shrinks pages to this fraction of their size.
const WORTHWHILE_RATIO: f64 = 0.5;
/// The much weaker result that is accepted when the alternative is the first write to disk.
const RATIO_TO_AVOID_SPILL: f64 = 0.9375;
/// The next round starts once this part of the free room is used. The rest takes the rows that
/// arrive during the round.
const ROOM_QUARTERS_BEFORE_MERGE: usize = 3;
/// Rounds are at least `1 / this` of the memory apart, so that nearly full pages are not merged
/// constantly.
const MERGE_INTERVAL_DIVISOR: usize = 64;

/// Whether to continue merging `pages`, given the result for a `sample` of them.
///
/// Merging must about halve the pages to be worth its time. But a far smaller gain is accepted to
/// put off the first write to disk, as long as the groups take at most half the memory.
pub fn merging_pays(sample: Merged, pages: Resident, total: usize) -> bool {
    let [ratio, least] =
        [sample.after, sample.least].map(|bytes| bytes as f64 / sample.before.max(1) as f64);
    let groups_fit = ratio.max(least) * pages.bytes as f64 <= (total / 2) as f64;
    let about_to_spill = pages.room < pages.bytes / 2;
    ratio <= WORTHWHILE_RATIO || (about_to_spill && ratio <= RATIO_TO_AVOID_SPILL && groups_fit)
}

/// How many more bytes may go to the pages before the next round of merging. `merged` says whether
/// the last round paid off.
pub fn merge_interval(pages: Resident, merged: bool, total: usize) -> usize {
    // Pages that have just been merged may triple before the next round, which keeps the total work
    // linear. A round that did not pay was usually only a cheap sample, so it is tried again once
    // the pages have grown by half.
    let wanted = if merged { pages.bytes.saturating_mul(2) } else { pages.bytes / 2 };
    wanted
        .max(front_allowance(total))
        .min((pages.room / 4 * ROOM_QUARTERS_BEFORE_MERGE).max(total / MERGE_INTERVAL_DIVISOR))
}

/// The most that `combine` reads from disk by choice. More would close more files but lengthen the
/// call.
const MAX_ABSORBED_FROM_DISK: u64 = 1 << 20;

/// Whether `combine` reads the other operator's records at once, instead of keeping its partitions.
///
/// Reading is quick if there are few bytes. It also limits the number of open files, once many sets
/// are `kept`.
pub fn absorbs_at_once(bytes: u64, on_disk: u64, kept: usize) -> bool {
    /// Each kept set may hold a file open, so this stays well below the usual limit on open files.
    const MOST_KEPT: usize = 64;
    (bytes <= STEP_BYTES as u64 && on_disk <= MAX_ABSORBED_FROM_DISK) || kept >= MOST_KEPT
}

/// The part of a run that is worth a system call to free.
const BYTES_PER_RELEASE: u64 = 128 << 10;
/// Even a small run is freed in this many parts, so that disk use falls while it is read.
const FEWEST_RELEASES: u64 = 4;
/// Even a large run is freed in only this many parts, to bound the system calls.
const MOST_RELEASES: u64 = 8;

/// How many partitions are read between calls that free their space, in runs of `run_bytes` each.
///
/// Freeing costs a system call for every run, so each call should free a good part of its run.
pub fn release_interval(fanout: usize, run_bytes: u64) -> usize {
    let times =
        (run_bytes / BYTES_PER_RELEASE).clamp(FEWEST_RELEASES, MOST_RELEASES).next_power_of_two();
    (fanout / times as usize).max(1)
}

/// The most entries for each group in a direct map, the array through which `columns` finds the
/// groups of small integer keys. More would spare more inputs from hashing, but cost more memory
/// and cache.
const DIRECT_ENTRIES_PER_GROUP: usize = 8;
/// An array of this many entries is small enough to allow however few the groups are.
const LEAST_DIRECT_RANGE: usize = 2048;

/// The largest range of integer keys that is worth an array with an entry for each.
pub fn direct_range(groups: usize) -> usize {
    groups.saturating_mul(DIRECT_ENTRIES_PER_GROUP).max(LEAST_DIRECT_RANGE)
}

/// For an operator that holds `used` bytes and must write to disk, returns how many more bytes to
/// ask its neighbours for, and the size up to which a neighbour is not asked.
///
/// The operator asks to double, or for a step's worth if that is more. Only a neighbour over twice
/// its size is asked, which then backs off to half. So two busy operators do not keep taking memory
/// from each other.
pub fn request_to_neighbours(used: usize) -> (usize, usize) {
    (used.max(STEP_BYTES), used.saturating_mul(2))
}

/// How many bytes to wait for, if `requested` bytes were refused while `available` bytes were free.
///
/// The result exceeds `available`, because a wait for less would end at once, and the retry would
/// be refused again.
pub fn shortage(requested: usize, available: usize) -> usize {
    in_blocks(requested.max(available))
}

/// The most that a chunk of `bytes` is charged: its block is up to a quarter and an OS page larger.
pub fn in_blocks(bytes: usize) -> usize {
    bytes.saturating_add(bytes / 4 + 4 * KIB)
}

/// A batch of output ends at `1 / this` of the limit. Larger batches mean fewer calls but more
/// memory.
const OUTPUT_DIVISOR: usize = 8;
/// Caps a batch of output under a large limit, which keeps each call short.
const MAX_OUTPUT_BYTES: usize = MIB;

/// The bytes of text and lists after which a batch of output is ended.
pub fn output_bytes(limit: usize) -> usize {
    (limit / OUTPUT_DIVISOR).min(MAX_OUTPUT_BYTES)
}

#[cfg(test)]
mod tests;
