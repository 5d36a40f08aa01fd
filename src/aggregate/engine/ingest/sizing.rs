//! How much memory the table gets, and what happens when it is full.

use super::{Bypass, Ingest, LastResort};
use crate::{
    OutOfMemory,
    aggregate::{
        Error,
        memory::Memory,
        partitions::{EngineStore, Partitions},
        policy::{self, FullTable, Growth, Outflow},
        table::{AnyTables, Full, Role::Main, TableSizing},
    },
};

fn row_too_large(size: usize, limit: usize) -> Error {
    Error::RowTooLarge { size, limit }
}

fn group_too_large(size: usize, limit: usize) -> Error {
    Error::GroupTooLarge { size, limit }
}

impl Ingest<dyn AnyTables + '_> {
    /// The bytes that the table's account is charged for buffers, as opposed to the table itself.
    fn buffers(&self, store: &EngineStore) -> usize {
        store
            .budget
            .table
            .account
            .used()
            .saturating_sub(self.tables.get(Main).map_or(0, TableSizing::held))
    }

    /// Sets the limits of the engine's accounts from the table's allowance.
    pub fn apply_allowance(&self, store: &EngineStore) {
        let merges = self.out.as_ref().is_some_and(|out| self.merger.may_merge(out));
        let merging = if merges { policy::merge_reserve(store.budget.total()) } else { 0 };
        store.budget.divide(self.growth.allowance.saturating_add(self.buffers(store)), merging);
    }

    /// Gives the table, which must be empty, a new allowance. The table is discarded if it holds
    /// more than that.
    fn set_allowance(&mut self, store: &EngineStore, allowance: usize) {
        self.growth.allowance = allowance.max(policy::MIN_ALLOWANCE);
        if self.tables.get(Main).is_some_and(|table| table.held() > self.growth.allowance) {
            self.tables.discard(Main);
        }
        self.apply_allowance(store);
    }

    /// Sets a small allowance, which leaves the rest of the memory to pages: that of a front table
    /// if there are partitions, and else that of a first table.
    pub fn plan_front_table(&mut self, store: &mut EngineStore) {
        store.budget.recover();
        let total = store.budget.total();
        match self.out {
            Some(_) => self.set_allowance(store, policy::front_allowance(total)),
            None => self.set_allowance(store, policy::first_allowance(total)),
        }
    }

    /// Sets the allowance for a table that is to hold a whole partition.
    pub fn plan_partition(&mut self, store: &mut EngineStore) {
        store.budget.recover();
        self.set_allowance(store, self.partition_allowance(store));
    }

    /// Makes the next table start at its full size, after a partition did not fit. A table that
    /// grows in steps needs room for a copy of itself, so one that starts large may fit a similar
    /// partition.
    pub fn expect_overflow(&mut self, store: &EngineStore) {
        self.group_size = store.overflowed_group_size;
        self.growth.expected = 2 * store.overflowed_groups;
    }

    fn partition_allowance(&self, store: &EngineStore) -> usize {
        policy::partition_allowance(store.budget.total().saturating_sub(self.buffers(store)))
    }

    fn outflow(&self, store: &EngineStore) -> Outflow {
        match &self.out {
            _ if store.disk.bytes_written > 0 => Outflow::Disk,
            None if store.sealed.is_empty() => Outflow::Nowhere,
            _ => Outflow::Pages(store.budget.pages.account.used()),
        }
    }

    fn largest_table(&self, store: &EngineStore) -> usize {
        let (total, outflow) = (store.budget.total(), self.outflow(store));
        policy::largest_table(total, outflow, self.overflowed, self.tables.capabilities().can_pass)
    }

    /// Raises the allowance and ends any bypass, if a table could hold all the `keys` that merging
    /// found in the pages.
    pub(super) fn grow_for_keys(&mut self, keys: usize, store: &EngineStore) {
        let growth = policy::room_for(keys, self.group_size, self.largest_table(store));
        if let Some(growth) = growth.filter(|growth| growth.allowance > self.growth.allowance) {
            (self.growth, self.bypass) = (growth, Bypass::default());
            self.apply_allowance(store);
        }
    }

    /// Updates `group_size` from the table, unless the table is empty.
    pub(super) fn measure_group_size(&mut self) {
        if let Some(table) = self.tables.get(Main).filter(|table| table.len() > 0) {
            self.group_size = table.group_size();
        }
    }

    #[cold]
    pub(super) fn open_table(&mut self, store: &mut EngineStore) -> Result<(), Error> {
        let hasher = self.hasher.clone();
        self.allocate(store, |tables, memory| tables.open(Main, memory, &hasher))
    }

    /// Allocates from the table's account, and flushes or spills to make room if need be.
    #[cold]
    pub fn allocate<R>(
        &mut self,
        store: &mut EngineStore,
        make: impl Fn(&mut dyn AnyTables, &Memory) -> Result<R, OutOfMemory>,
    ) -> Result<R, Error> {
        let allowance = self.growth.allowance;
        loop {
            let refusal = match make(&mut self.tables, &store.budget.table) {
                Ok(made) => {
                    // What was just allocated counts as a buffer on top of the allowance, so any
                    // rise in the allowance is undone.
                    self.growth.allowance = self.growth.allowance.min(allowance);
                    self.apply_allowance(store);
                    return Ok(made);
                }
                Err(refusal) => refusal,
            };
            if self.find_memory(store, self.widened_allowance(store, &refusal), true)? {
                continue;
            }
            if self.tables.get(Main).is_none() {
                return Err(store.budget.too_large(refusal, row_too_large));
            }
            self.flush(store)?;
        }
    }

    /// Gives the table room for more groups. Returns false if its allowance does not permit that.
    pub(super) fn enlarge(&mut self, store: &EngineStore) -> Result<bool, OutOfMemory> {
        self.measure_group_size();
        // Accepting a smaller step could leave no room for the copy that the next step needs. So
        // once the disk is in use, a table for a whole partition has pages evicted instead.
        let evicts = self.is_whole_partition() && store.disk.bytes_written > 0 && store.has_pages();
        let table = self.tables.get_mut(Main).expect("a table is full");
        table.enlarge(self.group_size, self.growth, !evicts)
    }

    /// Responds to a full table, after which the caller retries the row or record.
    ///
    /// In order, it tries to enlarge the table within its allowance, to raise the allowance or
    /// evict pages, and to close or flush the table. It fails if one row or one group is too large
    /// even for a table of its own.
    #[cold]
    pub(super) fn make_room(
        &mut self,
        store: &mut EngineStore,
        full: Full,
        is_record: bool,
    ) -> Result<(), Error> {
        let (refusal, state_grew) = match full {
            Full::Failed(error) => return Err(*error),
            Full::Crowded => return self.start_whole_flush(store),
            Full::Groups if self.groups() >= policy::MAX_GROUPS => {
                return self.start_whole_flush(store);
            }
            Full::Groups => match self.enlarge(store) {
                Ok(true) => return Ok(()),
                refused => (refused.err(), false),
            },
            Full::Refused(refusal) => (Some(refusal), false),
            Full::Outgrown(refusal) => (Some(refusal), true),
        };
        self.measure_group_size();
        let table = self.tables.get_mut(Main).expect("a table is full");
        let (tally, keys) = (*table.tally(), table.keys());
        // A group is declared too large only in a table of the smallest capacity. In a larger one,
        // the room for other groups may be what took its memory.
        let minimal = table.capacity() <= policy::MIN_GROUPS;
        // A refusal may have left the table without slots. Such a table must not be closed: it
        // finds no key, so rows would reach the partitions before the older groups of their keys.
        let finds_keys = table.capacity() > 0;
        // Flushing cannot help a partition's only group, which would just come back at the next
        // level.
        let last_group = self.is_whole_partition() && self.groups() == 1 && state_grew;

        let growth = match &refusal {
            // Flushing would not help, so only more memory can.
            Some(refusal) if tally.rows == 0 || last_group => {
                self.widened_allowance(store, refusal)
            }
            // A partition that fits needs no further level, so it gets nearly all the memory.
            _ if self.is_whole_partition() => {
                let allowance = self.partition_allowance(store).max(self.growth.allowance);
                Some(Growth { allowance, ..self.growth })
            }
            // The table's own limit did not refuse, so raising it would change nothing.
            Some(refusal) if !store.budget.table_refused(refusal) => None,
            // The partition has overflowed already, and its front table stays small.
            _ if self.depth > 0 => None,
            _ => self.grown_allowance(store, keys, state_grew),
        };
        if self.find_memory(store, growth, tally.rows == 0 || self.is_whole_partition())? {
            return Ok(());
        }

        match refusal {
            Some(refusal) if last_group && minimal => {
                return Err(store.budget.too_large(refusal, group_too_large));
            }
            Some(refusal) if tally.rows == 0 && self.attempt != LastResort::Nothing => {
                return self.bypass_or_refuse(store, refusal, is_record);
            }
            _ if tally.rows == 0 => self.attempt = LastResort::NewTable,
            _ => self.attempt = LastResort::Nothing,
        }
        let has_many = keys.is_some_and(|keys| policy::closes(self.groups() as u64, keys as u64));
        if self.may_close() && finds_keys && has_many {
            self.close_table();
            return Ok(());
        }
        self.start_whole_flush(store)
    }

    /// Handles a row that even a new table has refused. If neighbours hold the memory that it
    /// needs, they are asked for it, and the row goes straight to the partitions, which can spill
    /// it a page at a time.
    fn bypass_or_refuse(
        &mut self,
        store: &mut EngineStore,
        refusal: OutOfMemory,
        is_record: bool,
    ) -> Result<(), Error> {
        // A row that seems too large to be read back must wait for the table.
        let can_skip = is_record
            || (self.tables.capabilities().can_pass
                && refusal.requested() <= store.budget.longest_record());
        let error = store.budget.too_large(refusal, row_too_large);
        let is_curable = matches!(error, Error::Shortage(_));
        if !is_curable || !can_skip || self.depth > 0 || self.attempt == LastResort::Bypass {
            self.attempt = LastResort::NewTable;
            return Err(error);
        }
        // Flush first, because the table may have the row's key, or the first pieces of the record.
        self.flush(store)?;
        store.budget.ask_neighbours();
        if self.out.is_none() {
            self.start_partitions(store, policy::fanout(store.budget.total(), None))?;
        }
        self.plan_front_table(store);
        self.attempt = LastResort::Bypass;
        self.bypass = Bypass { left: 1, ..Bypass::default() };
        Ok(())
    }

    /// Whether the table may be closed. Until the first spill, a table must leave room for its own
    /// flush, and so is not worth keeping.
    fn may_close(&self) -> bool {
        let has_spilled = self.out.as_ref().is_some_and(Partitions::has_spilled);
        self.depth == 0 && has_spilled && self.tables.capabilities().can_close
    }

    /// A larger allowance for a full table that takes the caller's rows, if the policy grants one.
    fn grown_allowance(
        &mut self,
        store: &EngineStore,
        keys: Option<usize>,
        state_grew: bool,
    ) -> Option<Growth> {
        let (largest, total) = (self.largest_table(store), store.budget.total());
        let (groups, group_size, allowance) =
            (self.groups(), self.group_size, self.growth.allowance);
        let can_pass = self.tables.capabilities().can_pass;
        let table = FullTable { groups, group_size, allowance, keys, state_grew, can_pass };
        self.overflowed |= allowance >= largest;
        let to_close = policy::grow_to_close(table, largest).filter(|_| self.may_close());
        policy::grow(table, largest).or(to_close).or_else(|| {
            let tries = policy::tries_large_table(store.disk.bytes_written, total, self.tries);
            self.tries += u32::from(tries);
            (tries && allowance < largest).then_some(Growth { allowance: largest, expected: 0 })
        })
    }

    /// An allowance with room for the refused allocation, for when flushing the table cannot help.
    ///
    /// Returns `None` while pages hold part of the present allowance. They must be evicted first,
    /// or the allowance would rise until it left them nothing, and every spill would be tiny.
    fn widened_allowance(&self, store: &EngineStore, refusal: &OutOfMemory) -> Option<Growth> {
        let allotted = self.growth.allowance.saturating_add(self.buffers(store));
        if store.budget.table_limit() < allotted && (self.has_pages() || store.has_pages()) {
            return None;
        }
        let more = refusal.requested().max(self.growth.allowance / 2);
        let allowance = self.growth.allowance.saturating_add(more).min(store.budget.limit());
        store.budget.table_refused(refusal).then_some(Growth { allowance, ..self.growth })
    }

    /// Adopts `growth`. If that gains nothing, moves a step's worth of pages to disk, provided that
    /// they hold part of the table's allowance or the need is `urgent`. Returns whether a retry may
    /// succeed.
    fn find_memory(
        &mut self,
        store: &mut EngineStore,
        growth: Option<Growth>,
        urgent: bool,
    ) -> Result<bool, Error> {
        let limit = store.budget.table_limit();
        let raised = growth.is_some_and(|growth| growth.allowance > self.growth.allowance);
        self.growth = growth.unwrap_or(self.growth);
        self.apply_allowance(store);
        if raised || store.budget.table_limit() > limit {
            return Ok(true);
        }
        let evicted = (urgent || limit < self.growth.allowance) && self.evict(store)?;
        if evicted {
            store.budget.ask_neighbours();
        }
        self.apply_allowance(store);
        Ok(evicted)
    }
}
