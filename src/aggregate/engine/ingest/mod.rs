//! Rows or records in. It ends as a table that has every group, or as partitions.
//!
//! They go to a table, which grows as far as [`sizing`] lets it. When it is full, its groups are
//! flushed to partitions, and if that saved little, the following rows skip it for a while.

mod sizing;

use super::{Remaining, Store, merge::Merger};
use crate::aggregate::{
    Error,
    partitions::{Partitions, Writer},
    policy::{self, Growth, Yield},
    table::{Full, KeyHasher, Source, Table},
};

pub struct Ingest<T> {
    pub table: Option<T>,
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
    /// Set while a new table has all the memory there is, for one row that no table has taken.
    stuck: bool,
    /// How many tables the input would fill, if that is known.
    pub tables_needed: Option<u64>,

    /// Where groups go that leave the table, once any have.
    out: Option<Partitions>,
    flush: Option<Flush>,
    bypass: Bypass,
    merger: Merger<T>,
}

/// A table on its way to the partitions.
struct Flush {
    left: Remaining,
    written: Yield,
}

/// Rows that go straight to the partitions. The table is empty meanwhile.
#[derive(Default)]
struct Bypass {
    left: usize,
    /// What the last table made of its rows, until a sample of rows has been compared with it.
    merged: Option<Yield>,
    passed: Yield,
}

impl<T: Table> Ingest<T> {
    /// Starts on the input of the level after those in `store`.
    pub fn new(store: &Store) -> Self {
        let depth = store.levels.len();
        let allowance = policy::first_allowance(store.budget.total());
        let ingest = Self {
            table: None,
            depth,
            hasher: KeyHasher::new(store.seed, depth),
            growth: Growth { allowance, expected: 0 },
            group_size: 0,
            overflowed: false,
            tries: 0,
            stuck: false,
            tables_needed: None,
            out: None,
            flush: None,
            bypass: Bypass::default(),
            merger: Merger::new(),
        };
        ingest.apply(store);
        ingest
    }

    pub fn groups(&self) -> usize {
        self.table.as_ref().map_or(0, T::len)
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

    /// Takes all that `source` has.
    #[inline]
    pub fn feed(
        &mut self,
        spec: &T::Spec,
        store: &mut Store,
        source: &mut impl Source<T>,
    ) -> Result<(), Error> {
        loop {
            self.feed_some(spec, store, source)?;
            while self.is_flushing() {
                self.flush_step(spec, store)?;
            }
            if source.is_empty() {
                return Ok(());
            }
        }
    }

    /// Takes from `source` until it is empty or something else has had to be done. A flush may have
    /// been started, which must be completed before the next call.
    #[inline]
    pub fn feed_some(
        &mut self,
        spec: &T::Spec,
        store: &mut Store,
        source: &mut impl Source<T>,
    ) -> Result<(), Error> {
        debug_assert!(!self.is_flushing());
        let Some(table) = &mut self.table else { return self.open_table(spec, store) };
        if self.bypass.left > 0 {
            if source.can_pass(spec) {
                return self.pass(spec, store, source);
            }
            self.bypass = Bypass::default();
        }
        let before = table.tally().rows;
        match source.add(spec, table) {
            Ok(()) if self.merger.is_active() => {
                let rows = table.tally().rows - before;
                self.merge_pages(spec, store, rows as usize)
            }
            Ok(()) => Ok(()),
            Err(full) => self.make_room(spec, store, full),
        }
    }

    /// Writes some rows straight to the partitions.
    #[inline(never)]
    fn pass(
        &mut self,
        spec: &T::Spec,
        store: &mut Store,
        source: &mut impl Source<T>,
    ) -> Result<(), Error> {
        let (Some(table), Some(out)) = (&mut self.table, &mut self.out) else {
            unreachable!("rows skip a table only for partitions");
        };
        // Stop about where the pages are due to be merged.
        let Yield { rows, bytes } = self.bypass.passed;
        let row_size = bytes.checked_div(rows).unwrap_or(self.group_size as u64).max(1);
        let until_due = (self.merger.until_due(out) / row_size).saturating_add(1);
        let most = until_due.min(self.bypass.left as u64) as usize;

        let before = out.bytes;
        let mut writer = Writer::new(out, store);
        let passed = source.pass(spec, table, &mut writer, most);
        writer.finish()?;
        let rows = match passed {
            Ok(rows) => rows,
            Err(Full::Failed(error)) => return Err(*error),
            Err(full) => {
                if !matches!(full, Full::Groups) || !matches!(self.enlarge(), Ok(true)) {
                    self.bypass = Bypass::default();
                }
                return Ok(());
            }
        };
        self.bypass.passed.rows += rows as u64;
        self.bypass.passed.bytes += out.bytes - before;
        self.bypass.left -= rows;
        if self.bypass.left == 0 {
            match self.bypass.merged.take() {
                Some(merged) => self.bypass.left = policy::bypass(merged, self.bypass.passed),
                None => self.plan_front(store),
            }
        }
        self.merge_pages(spec, store, rows)
    }

    /// Merges the records in the pages, if that is due, in proportion to `rows` of input.
    #[inline]
    fn merge_pages(&mut self, spec: &T::Spec, store: &mut Store, rows: usize) -> Result<(), Error> {
        let Some(out) = self.out.as_mut().filter(|out| self.merger.is_due(out)) else {
            return Ok(());
        };
        if let Some(keys) = self.merger.run(spec, store, out, &self.hasher, rows)? {
            self.make_room_for(keys, spec, store);
        }
        Ok(())
    }

    /// Makes every record skip the table, for input that is known not to fit it.
    pub fn partition_all(&mut self, store: &mut Store, fanout: usize) -> Result<(), Error> {
        self.start_partitions(store, fanout)?;
        self.bypass.left = usize::MAX;
        self.plan_front(store);
        Ok(())
    }

    pub fn start_partitions(&mut self, store: &mut Store, fanout: usize) -> Result<(), Error> {
        if self.depth == policy::MAX_DEPTH {
            return Err(Error::Collisions);
        }
        if self.depth > 0 {
            self.merger.stop();
        }
        store.deepest = store.deepest.max(self.depth + 1);
        self.out = Some(Partitions::new(fanout, store.seed));
        Ok(())
    }

    /// Starts to move `groups` of the table to the partitions, and to forget the others.
    pub fn start_flush(&mut self, store: &mut Store, groups: Remaining) -> Result<(), Error> {
        self.measure();
        if self.out.is_none() && !groups.is_empty() {
            let fanout = policy::fanout(store.budget.total(), self.tables_needed);
            self.start_partitions(store, fanout)?;
            store.overflowed_groups = self.groups();
        }
        store.budget.divide(store.budget.table.account.used(), 0);
        let rows = self.table.as_mut().map_or(0, |table| table.tally().rows);
        self.flush = Some(Flush { left: groups, written: Yield { rows, bytes: 0 } });
        Ok(())
    }

    /// Does a step of the flush. The last one empties the table.
    pub fn flush_step(&mut self, spec: &T::Spec, store: &mut Store) -> Result<(), Error> {
        let Some(flush) = &mut self.flush else { return Ok(()) };
        if let (Some(table), Some(out)) = (&mut self.table, &mut self.out) {
            let (before, most) = (out.bytes, policy::STEP_BYTES / self.group_size.max(1));
            let mut writer = Writer::new(out, store);
            table.save(spec, flush.left.take(most.max(1)), &mut writer)?;
            writer.finish()?;
            flush.written.bytes += out.bytes - before;
            store.flushed += out.bytes - before;
        }
        if !flush.left.is_empty() {
            return Ok(());
        }
        let merged = flush.written;
        self.flush = None;
        if merged.rows == 0 {
            (self.table, self.growth.expected) = (None, 0);
            self.apply(store);
            return Ok(());
        }
        self.clear_table(spec);
        self.plan_front(store);
        if self.out.is_some() {
            let (left, merged) = (policy::SAMPLE_ROWS, Some(merged));
            self.bypass = Bypass { left, merged, passed: Yield::default() };
            // Columns go through the empty table on their way, a batch at a time.
            self.growth.expected = self.growth.expected.max(policy::BATCH);
        }
        self.merge_pages(spec, store, 0)
    }

    /// Moves all of the table to the partitions, and releases it.
    pub fn flush(&mut self, spec: &T::Spec, store: &mut Store) -> Result<(), Error> {
        if !self.is_flushing() && self.groups() > 0 {
            self.start_flush(store, Remaining::new(self.groups(), 0))?;
        }
        while self.is_flushing() {
            self.flush_step(spec, store)?;
        }
        self.table = None;
        Ok(())
    }

    /// Starts on the last flush, after which the pages are not worth merging.
    pub fn start_last_flush(&mut self, store: &mut Store, groups: Remaining) -> Result<(), Error> {
        self.merger.stop();
        self.start_flush(store, groups)
    }

    pub fn clear_table(&mut self, spec: &T::Spec) {
        self.measure();
        self.growth.expected = self.groups();
        self.table = self.table.take().and_then(|table| table.cleared(spec));
        self.stuck = false;
    }

    /// Moves a step's worth of pages to disk, the oldest first. False if there are none.
    pub fn evict(&mut self, store: &mut Store) -> Result<bool, Error> {
        if store.evict()? {
            return Ok(true);
        }
        let Some(out) = &mut self.out else { return Ok(false) };
        self.merger.stop();
        out.evict(&mut store.disk)
    }

    pub fn has_pages(&self) -> bool {
        self.out.as_ref().is_some_and(|out| out.pages.is_some())
    }

    /// Ends the input, which has all been flushed, and returns its partitions.
    pub fn take_partitions(&mut self) -> Option<Partitions> {
        debug_assert_eq!(self.groups(), 0);
        (self.table, self.bypass, self.merger) = (None, Bypass::default(), Merger::new());
        self.out.take()
    }
}
