//! Feeding one input, the caller's rows or one partition's records, to a table. The input ends up
//! either as a table that has every group, or as partitions.
//!
//! The table grows up to its *allowance*, the bytes that it may hold. When it is full, there are
//! four choices:
//!
//! - Raise the allowance, if all the keys would then fit.
//! - *Flush* the table: write its groups to partitions, and empty it. A small *front table* then
//!   merges repeated keys on their way to the partitions.
//! - Flush, and then *bypass* the table: if it saved few bytes, the following rows go straight to
//!   the partitions for a while.
//! - *Close* the table: if it has a good share of the keys, it keeps taking their rows, and only
//!   the other keys bypass it.
//!
//! This file has the state and the flush, [`feed`] sends the input to the table or past it, and
//! [`sizing`] makes the choice above.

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

/// The tables, and what has been measured and decided about the current input.
pub struct Ingest<T: ?Sized> {
    /// How many times the input has been partitioned already.
    depth: usize,
    hasher: KeyHasher,
    /// The table's allowance, and how many groups to make room for.
    growth: Growth,
    /// The bytes that a group took, without slots, when a table was last full.
    group_size: usize,
    /// Whether a table has filled the largest allowance that it could be given.
    overflowed: bool,
    /// How many times the largest table was tried without any sign that the keys would fit.
    tries: u32,
    attempt: LastResort,
    /// How many tables the input would fill, if that is known.
    pub tables_needed: Option<u64>,

    /// The partitions, from the first time that a group or a row goes to them.
    out: Option<Partitions>,
    flush: Option<Flush>,
    bypass: Bypass,
    merger: Merger,
    pub tables: T,
}

/// What has been tried for a row that even an empty table refuses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastResort {
    Nothing,
    /// A new table, with all the memory that there is.
    NewTable,
    /// Sending it straight to the partitions, since neighbours hold the memory that it needs.
    Bypass,
}

/// A flush in progress.
struct Flush {
    left: RemainingGroups,
    /// The rows that the table had taken, and the bytes written for them so far.
    written: Yield,
}

/// A stretch of rows that go straight to the partitions. Meanwhile the table is empty, or else
/// *closed*: it is full, and still takes the rows of the keys that it has.
#[derive(Default)]
struct Bypass {
    /// How many more rows bypass the table. With 0, there is no bypass.
    left: usize,
    /// The rows and bytes of the last flush. Set during the sample of bypassing rows that they are
    /// compared with.
    merged: Option<Yield>,
    /// The rows of this bypass so far, and the bytes that they took in partitions.
    passed: Yield,
    /// If the table is closed, how many rows it had taken when this bypass began.
    closed_at: Option<u64>,
}

impl<T> Ingest<T> {
    /// The ingest must be [restarted](Ingest::restart) before it is fed.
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
    /// Prepares for input at the depth of the innermost level in `store`. Each depth has its own
    /// hash, so the table is discarded.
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

    /// Whether the table has a partition as its input, and has flushed none of it.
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

    /// Empties the table and makes every record bypass it, for input that is known not to fit. If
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

    /// Starts `fanout` partitions, or only the fewest if the pages cannot have their full floor.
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
        // Only a table that can be closed is known to have states of a fixed size. Other states may
        // grow without bound, so the number of keys does not predict their bytes.
        let can_close = self.tables.capabilities().can_close;
        let keys = self.tables.get_mut(Main).filter(|_| can_close).and_then(|table| table.keys());
        policy::first_fanout(total, keys.map(|keys| keys.saturating_mul(self.group_size)))
    }

    /// Closes the table for the next [`policy::CLOSED_ROWS`] rows.
    fn close_table(&mut self) {
        let (left, closed_at) = (policy::CLOSED_ROWS, Some(self.tables.rows(Main)));
        self.bypass = Bypass { left, closed_at, ..Bypass::default() };
    }

    /// Starts to move `groups` of the table to the partitions. Any other groups are dropped when
    /// the flush ends.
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
        // The table will not grow during the flush, so the pages get all that it does not hold.
        store.budget.divide(store.budget.table.account.used(), 0);
        let rows = self.tables.rows(Main);
        self.flush = Some(Flush { left: groups, written: Yield { rows, bytes: 0 } });
        Ok(())
    }

    fn start_whole_flush(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        self.start_flush(store, RemainingGroups::new(self.groups(), 0))
    }

    /// Does a step of the flush. The last step empties the table, and starts a short bypass that
    /// measures what rows take in partitions without it.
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
        // The table refused its very first row. It is dropped, so that the retry gets a new table
        // and all the memory that this one held.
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
            // A batch of columns is staged in the empty table even when it bypasses it, so the
            // table needs room for a batch.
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

    /// Starts the last flush of an input. Merging stops, since the pages are about to be read or
    /// spilled.
    pub fn start_last_flush(
        &mut self,
        store: &mut EngineStore,
        groups: RemainingGroups,
    ) -> Result<(), Error> {
        self.merger.stop(&mut self.tables);
        self.start_flush(store, groups)
    }

    /// Empties the table, and expects as many groups in the next one.
    pub fn clear_table(&mut self) {
        self.measure_group_size();
        self.growth.expected = self.groups();
        self.tables.clear(Main);
        self.attempt = LastResort::Nothing;
    }

    /// Moves up to a step's worth of pages to disk, the oldest first. Returns false if there are no
    /// pages.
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
