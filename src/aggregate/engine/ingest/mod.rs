//! Rows or records in. It ends as a table that has every group, or as partitions.
//!
//! They go to a table, which grows as far as [`sizing`] lets it. When it is full, its groups are
//! flushed to partitions, and if that saved little, the following rows skip it for a while. A full
//! table that has a good share of the keys is kept instead, and only the other keys skip it.

mod feed;
mod sizing;

use super::{merge::Merger, remaining::RemainingGroups};
use crate::aggregate::{
    Error,
    keys::KeyHasher,
    partitions::{EngineStore, PartitionWriter, Partitions},
    policy::{self, Growth, Yield},
    table::{AnyTables, Role::Main, TableSizing},
};

pub struct Ingest<T: ?Sized> {
    /// How many times the input has been partitioned already.
    depth: usize,
    hasher: KeyHasher,
    growth: Growth,
    /// The bytes that a group took, without slots, when a table was last full.
    group_size: usize,
    /// Whether a table has filled the most that one may hold.
    overflowed: bool,
    /// How often the largest table was tried with no sign that the keys would fit.
    tries: u32,
    attempt: LastResort,
    /// How many tables the input would fill, if that is known.
    pub tables_needed: Option<u64>,

    /// Where groups go that leave the table, once any have.
    out: Option<Partitions>,
    flush: Option<Flush>,
    bypass: Bypass,
    merger: Merger,
    pub tables: T,
}

/// What has been tried for a row that an empty table does not take.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastResort {
    Nothing,
    /// A new table, with all the memory that there is.
    NewTable,
    /// Sending it straight to the partitions, since neighbours hold the memory that it needs.
    Bypass,
}

/// A table on its way to the partitions.
struct Flush {
    left: RemainingGroups,
    written: Yield,
}

/// Rows that go straight to the partitions. The table is empty meanwhile, or else *closed*: it is
/// full, and still takes the rows of the keys that it has.
#[derive(Default)]
struct Bypass {
    left: usize,
    /// What the last table made of its rows, until a sample of rows has been compared with it.
    merged: Option<Yield>,
    passed: Yield,
    /// How many rows the table had taken at the start, if it is closed.
    closed_at: Option<u64>,
}

impl<T> Ingest<T> {
    /// It cannot be fed until it has been [restarted](Ingest::restart).
    pub fn new(tables: T, seed: u64) -> Self {
        Self {
            depth: 0,
            hasher: KeyHasher::new(seed, 0),
            growth: Growth { allowance: 0, expected: 0 },
            group_size: 0,
            overflowed: false,
            tries: 0,
            attempt: LastResort::Nothing,
            tables_needed: None,
            out: None,
            flush: None,
            bypass: Bypass::default(),
            merger: Merger::new(),
            tables,
        }
    }
}

impl Ingest<dyn AnyTables + '_> {
    /// Starts on the input of the level after those in `store`. Each depth has its own hash, and so
    /// its own table.
    pub fn restart(&mut self, store: &EngineStore) {
        debug_assert!(self.out.is_none() && self.flush.is_none());
        self.tables.discard(Main);
        self.depth = store.levels.len();
        self.hasher = KeyHasher::new(store.seed, self.depth);
        let allowance = policy::first_allowance(store.budget.total());
        self.growth = Growth { allowance, expected: 0 };
        (self.group_size, self.tries, self.tables_needed) = (0, 0, None);
        (self.overflowed, self.attempt, self.bypass) =
            (false, LastResort::Nothing, Bypass::default());
        self.apply_allowance(store);
    }

    pub fn groups(&self) -> usize {
        self.tables.get(Main).map_or(0, TableSizing::len)
    }

    pub fn has_partitions(&self) -> bool {
        self.out.is_some()
    }

    pub fn is_flushing(&self) -> bool {
        self.flush.is_some()
    }

    /// Whether the table is meant to take a whole partition.
    fn is_whole_partition(&self) -> bool {
        self.depth > 0 && self.out.is_none()
    }

    /// Merges the records in the pages, if that is due, in proportion to `rows` of input.
    fn merge_pages(&mut self, store: &mut EngineStore, rows: usize) -> Result<(), Error> {
        let Some(out) = self.out.as_mut().filter(|out| self.merger.is_due(out)) else {
            return Ok(());
        };
        if let Some(keys) = self.merger.advance(&mut self.tables, store, out, &self.hasher, rows)? {
            self.grow_for_keys(keys, store);
        }
        Ok(())
    }

    /// Empties the table and makes every record skip it, for input that is known not to fit it. If
    /// there are no partitions yet, it starts `fanout` of them.
    pub fn partition_all(&mut self, store: &mut EngineStore, fanout: usize) -> Result<(), Error> {
        if self.out.is_none() {
            self.start_partitions(store, fanout)?;
        }
        if self.groups() > 0 {
            self.flush(store)?;
        }
        self.bypass = Bypass { left: usize::MAX, ..Bypass::default() };
        self.plan_front_table(store);
        Ok(())
    }

    pub fn start_partitions(
        &mut self,
        store: &mut EngineStore,
        fanout: usize,
    ) -> Result<(), Error> {
        if self.depth == policy::MAX_DEPTH {
            return Err(Error::Collisions);
        }
        if self.depth > 0 {
            self.merger.stop(&mut self.tables);
        }
        store.deepest = store.deepest.max(self.depth + 1);
        let most = if store.budget.raise_pages_floor() { fanout } else { policy::MIN_FANOUT };
        self.out = Some(Partitions::new(fanout.min(most), store.seed));
        Ok(())
    }

    /// How many partitions the groups of the full table, and the input after them, are divided
    /// into.
    fn fanout(&mut self, total: usize) -> usize {
        if self.depth > 0 {
            return policy::fanout(total, self.tables_needed);
        }
        // States that could be in a closed table have a fixed size. Others may grow to any.
        let can_close = self.tables.traits().can_close;
        let keys = self.tables.get_mut(Main).filter(|_| can_close).and_then(|table| table.keys());
        policy::first_fanout(total, keys.map(|keys| keys.saturating_mul(self.group_size)))
    }

    /// Closes the table for a while.
    fn close_table(&mut self) {
        let (left, closed_at) = (policy::CLOSED_ROWS, Some(self.tables.rows(Main)));
        self.bypass = Bypass { left, closed_at, ..Bypass::default() };
    }

    /// Starts to move `groups` of the table to the partitions, and to forget the others.
    pub fn start_flush(
        &mut self,
        store: &mut EngineStore,
        groups: RemainingGroups,
    ) -> Result<(), Error> {
        self.measure_group_size();
        self.bypass.closed_at = None;
        if self.out.is_none() && !groups.is_empty() {
            let fanout = self.fanout(store.budget.total());
            self.start_partitions(store, fanout)?;
            (store.overflowed_groups, store.overflowed_group_size) =
                (self.groups(), self.group_size);
        }
        store.budget.divide(store.budget.table.account.used(), 0);
        let rows = self.tables.rows(Main);
        self.flush = Some(Flush { left: groups, written: Yield { rows, bytes: 0 } });
        Ok(())
    }

    fn start_whole_flush(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        self.start_flush(store, RemainingGroups::new(self.groups(), 0))
    }

    /// Does a step of the flush. The last one empties the table.
    pub fn flush_step(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        let Some(flush) = &mut self.flush else { return Ok(()) };
        if let (Some(_), Some(out)) = (self.tables.get(Main), &mut self.out) {
            let most = policy::STEP_BYTES / self.group_size.max(1);
            let mut writer = PartitionWriter::new(out, store);
            self.tables.save(Main, flush.left.next_range(most.max(1)), &mut writer)?;
            let bytes = writer.finish()?;
            flush.written.bytes += bytes;
            store.flushed += bytes;
        }
        if !flush.left.is_empty() {
            return Ok(());
        }
        let merged = flush.written;
        self.flush = None;
        if merged.rows == 0 {
            self.tables.discard(Main);
            self.growth.expected = 0;
            self.apply_allowance(store);
            return Ok(());
        }
        self.clear_table();
        self.plan_front_table(store);
        if self.out.is_some() {
            let (left, merged) = (policy::SAMPLE_ROWS, Some(merged));
            self.bypass = Bypass { left, merged, ..Bypass::default() };
            // Columns go through the empty table on their way, a batch at a time.
            self.growth.expected = self.growth.expected.max(policy::BATCH);
        }
        self.merge_pages(store, 0)
    }

    pub fn complete_flush(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        while self.is_flushing() {
            self.flush_step(store)?;
        }
        Ok(())
    }

    /// Moves all of the table to the partitions, and releases it.
    pub fn flush(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        if !self.is_flushing() && self.groups() > 0 {
            self.start_whole_flush(store)?;
        }
        self.complete_flush(store)?;
        self.tables.discard(Main);
        Ok(())
    }

    /// Starts on the last flush, after which the pages are not worth merging.
    pub fn start_last_flush(
        &mut self,
        store: &mut EngineStore,
        groups: RemainingGroups,
    ) -> Result<(), Error> {
        self.merger.stop(&mut self.tables);
        self.start_flush(store, groups)
    }

    pub fn clear_table(&mut self) {
        self.measure_group_size();
        self.growth.expected = self.groups();
        self.tables.clear(Main);
        self.attempt = LastResort::Nothing;
    }

    /// Moves a step's worth of pages to disk, the oldest first. False if there are none.
    pub fn evict(&mut self, store: &mut EngineStore) -> Result<bool, Error> {
        if store.evict()? {
            return Ok(true);
        }
        let Some(out) = &mut self.out else { return Ok(false) };
        self.merger.stop(&mut self.tables);
        out.evict(&mut store.disk)
    }

    pub fn has_pages(&self) -> bool {
        self.out.as_ref().is_some_and(|out| out.pages.is_some())
    }

    /// Ends the input, which has all been flushed, and returns its partitions.
    pub fn take_partitions(&mut self) -> Option<Partitions> {
        debug_assert_eq!(self.groups(), 0);
        self.tables.discard(Main);
        self.merger.stop(&mut self.tables);
        (self.bypass, self.merger) = (Bypass::default(), Merger::new());
        self.out.take()
    }
}
