//! The algorithm, for one type of key and one aggregate.
//!
//! Rows go to a table that fits the cache. When it is full, its groups are written to partitions,
//! and if it had merged few rows, the following rows skip it for a while. If the same keys keep
//! coming and all of them would fit, the table is allowed to grow instead. After the last row, each
//! partition is aggregated in turn in the same way, and one that does not fit is partitioned again.
//!
//! This file takes items in; `drain` gives groups out.

mod budget;
mod disk;
mod drain;
mod index;
mod level;
mod pages;
mod partitioner;
mod record;
mod sketch;
mod table;

use std::sync::Arc;

use smallvec::SmallVec;

use self::{
    budget::Budget,
    disk::Disk,
    drain::{Phase, ReadBuffer},
    index::{Full, KeyHasher, MAX_GROUPS, PRELOAD, Sizing},
    level::{Level, MAX_FANOUT},
    pages::Pages,
    partitioner::Partitioner,
    record::Item,
    table::{Rejected, Table},
};
pub(super) use self::{
    disk::Space,
    drain::Progress,
    record::{Record, Row},
};
use super::{Aggregate, Error, Stats, codec::KeyCodec};
use crate::{Account, OutOfMemory, Reason};

/// The most groups in the table in front of partitions, which should stay in the level 2 cache.
const FRONT_GROUPS: usize = 16 << 10;
/// The most bytes in a table whose states grow, until they prove smaller than their rows. Many lists
/// that grow side by side miss the cache and hold three times their size; pages do neither.
const HOARDING_BYTES: usize = 4 << 20;
/// From this many groups, lookups mostly miss the cache.
const UNCACHED_GROUPS: usize = 40 << 10;
/// How many items skip the table, for each that it took, after it did not pay.
const BYPASS_FACTOR: usize = 32;
/// Each level divides the keys by at least 8, so only equal hashes go deeper than this.
const MAX_DEPTH: usize = 16;
const MIN_FANOUT: usize = 8;
/// The memory for pages that makes another partition worth its small writes and reads.
const BYTES_PER_PARTITION: usize = 8 << 10;

pub(super) struct Engine<C: KeyCodec, G: Aggregate> {
    table: Option<Table<C, G>>,
    sizing: Sizing,
    /// The hash function for depth `levels.len()`.
    hasher: KeyHasher,
    /// Where groups go that leave the table, once any have.
    out: Option<Partitioner>,
    /// How many more items go straight to `out`. The table is empty until then.
    bypass: usize,
    /// The bytes that the table last held for each group.
    group_size: usize,
    /// Whether the last full table had many states that were no smaller than their rows.
    hoarding: bool,

    phase: Phase,
    /// The levels that are complete and not yet all read, outermost first.
    levels: SmallVec<[Level; MAX_DEPTH]>,
    /// The contents of the innermost of them, if it is not in the file. The others always are.
    resident: Option<Pages>,
    buffer: Option<ReadBuffer>,
    /// The bytes read of the current partition.
    bytes_read: u64,

    budget: Budget,
    disk: Disk,
    seed: u64,
    levels_made: u64,
    deepest: usize,
}

impl<C: KeyCodec, G: Aggregate> Engine<C, G> {
    pub(super) fn new(
        operator: &Account,
        (floor, share): (usize, usize),
        space: Arc<Space>,
        seed: u64,
    ) -> Result<Self, OutOfMemory> {
        let budget = Budget::new(operator, floor, share)?;
        let most = if Table::<C, G>::STATES_GROW { HOARDING_BYTES } else { usize::MAX };
        budget.split(most.min(budget.total() / 2));
        Ok(Self {
            table: None,
            sizing: Sizing {
                expected: 0,
                most: FRONT_GROUPS,
                sparse_bytes: budget.table_limit() / 4,
            },
            hasher: KeyHasher::new(seed, 0),
            out: None,
            bypass: 0,
            group_size: 0,
            hoarding: false,
            phase: Phase::Input,
            levels: SmallVec::new(),
            resident: None,
            buffer: None,
            bytes_read: 0,
            budget,
            disk: Disk::new(space),
            seed,
            levels_made: 0,
            deepest: 0,
        })
    }

    /// Called once the operator has no other engine.
    pub(super) fn take_whole_limit(&mut self) {
        self.budget.share = usize::MAX;
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        stats.spills += self.disk.runs_written;
        stats.spilled_bytes += self.disk.bytes_written;
        stats.depth = stats.depth.max(self.deepest);
    }

    /// Adds every item. There should be at most a few thousand, as plans change between calls.
    #[inline]
    pub(super) fn feed_batch<'a, I: Item<'a, C, G>>(
        &mut self,
        aggregate: &G,
        items: &mut impl Iterator<Item = I>,
    ) -> Result<(), Error> {
        while let Some(table) = self.table.as_ref().filter(|table| table.len() >= UNCACHED_GROUPS) {
            let few: SmallVec<[I; PRELOAD]> = items.take(PRELOAD).collect();
            if few.is_empty() {
                return Ok(());
            }
            table.preload(&self.hasher, &few);
            self.feed(aggregate, &mut few.into_iter())?;
        }
        self.feed(aggregate, items)
    }

    /// As [`feed_batch`](Self::feed_batch), without looking ahead.
    #[inline]
    pub(super) fn feed<'a, I: Item<'a, C, G>>(
        &mut self,
        aggregate: &G,
        items: &mut impl Iterator<Item = I>,
    ) -> Result<(), Error> {
        let Some(mut item) = items.next() else { return Ok(()) };
        let mut stuck = false;
        loop {
            if self.bypass > 0 && I::can_save(aggregate) {
                return self.pass(aggregate, item, items);
            }
            self.bypass = 0;
            let table = match &mut self.table {
                Some(table) => table,
                none => none.insert(Table::new(&self.budget.table).or_else(|_| {
                    // A large read buffer may have left nothing under the ceiling.
                    self.budget.favour_table(true);
                    Table::new(&self.budget.table)
                })?),
            };
            let Some(rejected) = table.fill(aggregate, (&self.hasher, &self.sizing), item, items)
            else {
                return Ok(());
            };
            item = self.make_room(aggregate, rejected, &mut stuck)?;
        }
    }

    /// Writes items straight to the partitions.
    #[inline(never)]
    fn pass<'a, I: Item<'a, C, G>>(
        &mut self,
        aggregate: &G,
        mut item: I,
        rest: &mut impl Iterator<Item = I>,
    ) -> Result<(), Error> {
        let out = self.out.as_mut().expect("items skip the table only for partitions");
        let before = out.items;
        loop {
            let key = item.key();
            let hash = self.hasher.hash::<C>(key);
            out.write(&mut self.disk, C::framed(key), hash, |out| item.save(aggregate, out));
            let Some(next) = rest.next() else { break };
            item = next;
        }
        out.check()?;
        self.bypass = self.bypass.saturating_sub((out.items - before) as usize);
        if self.bypass == 0 { self.plan(false) } else { Ok(()) }
    }

    /// Does what it takes for a rejected item to be accepted, or to be refused for good.
    ///
    /// `stuck` is set while the table has all the memory there is for this one item.
    #[cold]
    fn make_room<'a, I: Item<'a, C, G>>(
        &mut self,
        aggregate: &G,
        Rejected { item, why, alone }: Rejected<I>,
        stuck: &mut bool,
    ) -> Result<I, Error> {
        let table = self.table.as_ref().expect("a table rejected the item");
        let (groups, merged) = (table.len(), table.items);
        let refused = matches!(why, Full::Refused(_));
        if let Full::Refused(refusal) = why {
            let whole_partition = self.out.is_none() && !self.levels.is_empty();
            let (can_resume, minimal) = (table.can_resume(), table.is_minimal());
            let limit = self.budget.table_limit();
            if whole_partition && can_resume {
                self.evict()?;
                self.budget.favour_table(alone);
                if self.budget.table_limit() > limit {
                    return Ok(item);
                }
            }
            if whole_partition && alone && minimal {
                return Err(
                    self.too_large(refusal, |size, limit| Error::GroupTooLarge { size, limit })
                );
            }
            if merged == 0 && *stuck {
                return Err(
                    self.too_large(refusal, |size, limit| Error::RowTooLarge { size, limit })
                );
            }
        }

        let written = |engine: &Self| engine.out.as_ref().map_or(0, Partitioner::bytes);
        let before = written(self);
        self.flush(aggregate)?;
        *stuck = merged == 0;
        if *stuck {
            self.table = None;
            self.spill(aggregate)?;
            self.budget.favour_table(true);
            self.sizing.expected = 0;
            return Ok(item);
        }
        self.sizing.expected = groups;
        self.hoarding = Table::<C, G>::STATES_GROW
            && refused
            && I::can_save(aggregate)
            && groups >= 1024
            && written(self) - before >= 24 * merged as u64;
        if self.hoarding || merged < 2 * groups {
            self.bypass = BYPASS_FACTOR.saturating_mul(merged);
        }
        self.plan(refused)?;
        Ok(item)
    }

    /// The error for a refusal that no spilling can answer.
    fn too_large(&self, refusal: OutOfMemory, error: fn(usize, usize) -> Error) -> Error {
        if !matches!(refusal.reason(), Reason::Limit) {
            return refusal.into();
        }
        error(self.budget.charged().saturating_add(refusal.requested()), self.budget.limit())
    }

    /// Moves the table's groups to the partitions.
    fn flush(&mut self, aggregate: &G) -> Result<(), Error> {
        if self.table.as_ref().is_none_or(|table| table.len() == 0) {
            return Ok(());
        }
        if self.out.is_none() {
            self.start_level(self.fanout())?;
        }
        let (Some(table), Some(out)) = (&self.table, &mut self.out) else { unreachable!() };
        table.save(aggregate, &self.hasher, out, &mut self.disk)?;
        self.group_size = table.held() / table.len();
        self.clear_table();
        Ok(())
    }

    fn clear_table(&mut self) {
        // The chunks that states freed would stay held, in sizes that the next ones may not want.
        self.table.take_if(|_| Table::<C, G>::STATES_GROW);
        if let Some(table) = &mut self.table {
            table.clear();
        }
    }

    /// How many partitions a new level should have.
    fn fanout(&self) -> usize {
        let affordable = 1 << (self.budget.total() / 4 * 3 / BYTES_PER_PARTITION).max(1).ilog2();
        let needed = match self.levels.last() {
            // The table filled after this fraction of a typical partition; leave it a wide margin.
            Some(level) => 4 * level.bytes / level.fanout as u64 / self.bytes_read.max(1),
            None => u64::MAX,
        };
        (needed.min(MAX_FANOUT as u64) as usize).next_power_of_two().min(affordable).max(MIN_FANOUT)
    }

    fn start_level(&mut self, fanout: usize) -> Result<(), Error> {
        if self.levels.len() == MAX_DEPTH {
            return Err(Error::Collisions);
        }
        self.evict()?;
        self.levels_made += 1;
        self.deepest = self.deepest.max(self.levels.len() + 1);
        let level = Level::new(fanout, self.seed.wrapping_add(self.levels_made));
        self.out =
            Some(Partitioner::new(level, self.budget.pages.clone(), self.budget.own_limit()));
        Ok(())
    }

    /// Decides the size of the table, which is empty, and leaves the other memory to the pages.
    fn plan(&mut self, refused: bool) -> Result<(), Error> {
        self.budget.recover();
        let total = self.budget.total();
        let mut bytes = if self.hoarding { HOARDING_BYTES.min(total / 4) } else { total / 4 };
        let (mut expected, mut most) = (self.sizing.expected, FRONT_GROUPS);
        if let Some(out) = &self.out {
            let groups = out.groups();
            let needed = (groups + groups / 4).saturating_mul(self.group_size);
            // Partitioning is faster than a table that misses the cache, so such a table is worth
            // having only to keep the partitions from growing with the input.
            let repeats = if needed <= 8 << 20 { 2 } else { 32 };
            let unbounded = self.hoarding || (refused && Table::<C, G>::STATES_GROW);
            let may_fit = needed <= total / 4 * 3 && !unbounded;
            if may_fit && out.items >= repeats * groups as u64 && self.group_size > 0 {
                bytes = bytes.max(needed.saturating_mul(2).min(total / 4 * 3));
                (expected, most) =
                    (groups + groups / 4, (2 * groups).clamp(FRONT_GROUPS, MAX_GROUPS));
                self.bypass = 0;
            }
        }
        self.budget.split(bytes.saturating_add(self.buffer_held()));
        if self.budget.table_is_over() || expected > most {
            self.table = None;
        }
        self.set_sizing(expected, most);
        match &mut self.out {
            Some(out) if self.budget.pages_are_over() => out.release(&mut self.disk),
            _ => Ok(()),
        }
    }

    /// What the table's account holds beside the table.
    fn buffer_held(&self) -> usize {
        self.budget.table.used() - self.table.as_ref().map_or(0, Table::held)
    }

    /// Sizes the table for its account's limit, leaving room for keys and states.
    fn set_sizing(&mut self, expected: usize, most: usize) {
        let bytes = self.budget.table_limit().saturating_sub(self.buffer_held());
        let eighths = if C::USES_HEAP || Table::<C, G>::STATES_GROW { 4 } else { 7 };
        let affordable = bytes / 8 * eighths / Table::<C, G>::GROUP_SIZE;
        self.sizing = Sizing { expected: expected.min(affordable), most, sparse_bytes: bytes / 4 };
    }

    /// Moves the innermost complete level to the file, if it is in memory.
    fn evict(&mut self) -> Result<(), Error> {
        match (self.resident.take(), self.levels.last_mut()) {
            (Some(mut pages), Some(level)) => level.write_run(&mut pages, &mut self.disk),
            _ => Ok(()),
        }
    }

    /// Moves all that it can to the file, and releases the memory.
    pub(super) fn spill(&mut self, aggregate: &G) -> Result<(), Error> {
        self.evict()?;
        // A table that holds a whole partition is about to be output and emptied anyway.
        if !matches!(self.phase, Phase::Input) && self.out.is_none() {
            return Ok(());
        }
        self.flush(aggregate)?;
        self.table = None;
        match &mut self.out {
            Some(out) => out.release(&mut self.disk)?,
            None => return Ok(()),
        }
        self.plan(true)
    }

    /// Answers a request from the accounts to spill.
    pub(super) fn give_way(&mut self, aggregate: &G) -> Result<(), Error> {
        if self.budget.back_off() { self.spill(aggregate) } else { Ok(()) }
    }
}
