//! Sending rows and records into the table, or past it.
//!
//! Only the calls that touch the rows are compiled for each type of table. The decisions before and
//! after those calls are compiled once.

use super::{Bypass, Ingest, LastResort};
use crate::aggregate::{
    Error,
    partitions::{EngineStore, PartitionWriter, Records},
    policy,
    table::{AnyTables, Full, GroupTable, Role::Main, TableSource, Tables},
};

/// Where the next rows go.
enum Destination {
    /// To the table. The number is how many rows the table has taken so far.
    ToTable(u64),
    /// Past the table. The number is the most rows that may go this way before the next decision.
    ToPartitions(usize),
}

impl<T: GroupTable> Ingest<Tables<T>> {
    /// Adds all the rows of `source`.
    #[inline]
    pub fn feed(
        &mut self,
        store: &mut EngineStore,
        source: &mut impl TableSource<T>,
    ) -> Result<(), Error> {
        // The fast path, which matters when rows are pushed singly: only the table is involved.
        let is_plain = self.tables.is_open(Main) && self.bypass.left == 0;
        if is_plain && !self.merger.is_active() && self.flush.is_none() {
            let (spec, table) = self.tables.typed(Main);
            match source.add(spec, table) {
                Ok(()) => return Ok(()),
                Err(full) => self.erased().make_room(store, full, false)?,
            }
        }
        self.feed_slowly(store, source)
    }

    /// The general path, which opens the table, completes flushes and bypasses the table as
    /// necessary.
    #[inline(never)]
    fn feed_slowly(
        &mut self,
        store: &mut EngineStore,
        source: &mut dyn TableSource<T>,
    ) -> Result<(), Error> {
        loop {
            self.erased().complete_flush(store)?;
            if source.is_empty() {
                return Ok(());
            }
            let destination = self.erased().destination(store, false)?;
            let (spec, table) = self.tables.typed(Main);
            match destination {
                Destination::ToTable(before) => {
                    let result = source.add(spec, table);
                    self.erased().after_adding(store, before, result, false)?;
                }
                Destination::ToPartitions(most) => {
                    let mut writer =
                        PartitionWriter::new(self.out.as_mut().expect("there are some"), store);
                    let result = source.pass(spec, table, &mut writer, most);
                    let bytes = writer.finish()?;
                    self.erased().after_passing(store, bytes, result)?;
                }
            }
        }
    }

    fn erased(&mut self) -> &mut Ingest<dyn AnyTables + '_> {
        self
    }
}

impl Ingest<dyn AnyTables + '_> {
    /// Feeds `records` until none is left, the table is full, or a bypass ends. This may start a
    /// flush, which must be completed before the next call.
    pub fn feed_records(
        &mut self,
        store: &mut EngineStore,
        records: &mut Records<'_>,
    ) -> Result<(), Error> {
        match self.destination(store, true)? {
            Destination::ToTable(before) => {
                let result = self.tables.merge(Main, records);
                self.after_adding(store, before, result, true)
            }
            Destination::ToPartitions(most) => {
                let mut writer =
                    PartitionWriter::new(self.out.as_mut().expect("there are some"), store);
                let routed = self.tables.route(records, &mut writer, most);
                let bytes = writer.finish()?;
                self.after_passing(store, bytes, Ok(routed))
            }
        }
    }

    /// Opens the table if necessary, and chooses where the next input goes. Records can bypass any
    /// kind of table, but a closed table is flushed first.
    fn destination(
        &mut self,
        store: &mut EngineStore,
        for_records: bool,
    ) -> Result<Destination, Error> {
        debug_assert!(!self.is_flushing());
        if for_records && self.bypass.closed_at.is_some() {
            // A record that bypasses the table is not looked up in it. It would reach its partition
            // before the table's older group for the same key, and so break the order of the rows.
            self.flush(store)?;
        }
        if self.tables.get(Main).is_none() {
            self.open_table(store)?;
        }
        if self.bypass.left == 0 || !(for_records || self.tables.capabilities().can_pass) {
            self.bypass = Bypass::default();
            return Ok(Destination::ToTable(self.tables.rows(Main)));
        }
        // Stop about where the pages are due to be merged.
        let out = self.out.as_ref().expect("rows skip a table only for partitions");
        let passed = self.bypass.passed;
        let row_size = passed.bytes.checked_div(passed.rows).unwrap_or(self.group_size as u64);
        let until_due = (self.merger.until_due(out) / row_size.max(1)).saturating_add(1);
        Ok(Destination::ToPartitions(until_due.min(self.bypass.left as u64) as usize))
    }

    /// Follows up on input that went to the table: makes room if the table is full, and else
    /// advances any round of merging.
    fn after_adding(
        &mut self,
        store: &mut EngineStore,
        rows_before: u64,
        result: Result<(), Full>,
        for_records: bool,
    ) -> Result<(), Error> {
        match result {
            Ok(()) if self.merger.is_active() => {
                let rows = self.tables.rows(Main) - rows_before;
                self.merge_pages(store, rows as usize)
            }
            Ok(()) => Ok(()),
            Err(full) => self.make_room(store, full, for_records),
        }
    }

    /// Follows up on input that bypassed the table, and decides what comes next if the bypass has
    /// ended. `result` is how many rows went to the partitions or to a closed table, and `bytes` is
    /// how much the partitions grew.
    fn after_passing(
        &mut self,
        store: &mut EngineStore,
        bytes: u64,
        result: Result<usize, Full>,
    ) -> Result<(), Error> {
        let rows = match result {
            Ok(rows) => rows,
            Err(Full::Failed(error)) => return Err(*error),
            Err(_) if self.bypass.closed_at.is_some() => return self.start_whole_flush(store),
            Err(full) => {
                if !matches!(full, Full::Groups) || !matches!(self.enlarge(store), Ok(true)) {
                    self.bypass = Bypass::default();
                }
                return Ok(());
            }
        };
        self.attempt = LastResort::Nothing;
        self.bypass.passed.rows += rows as u64;
        self.bypass.passed.bytes += bytes;
        self.bypass.left -= rows;
        if let (0, Some(closed_at)) = (self.bypass.left, self.bypass.closed_at) {
            if !policy::closes(self.tables.rows(Main) - closed_at, self.bypass.passed.rows) {
                return self.start_whole_flush(store);
            }
            self.close_table();
        } else if self.bypass.left == 0 {
            match self.bypass.merged.take() {
                Some(merged) => self.bypass.left = policy::bypass(merged, self.bypass.passed),
                None => self.plan_front_table(store),
            }
        }
        self.merge_pages(store, rows)
    }
}
