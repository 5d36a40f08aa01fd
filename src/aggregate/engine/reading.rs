//! The memory for reading partitions back, when neighbours may hold it.
//!
//! If several operators each held a part of what they need and waited for the rest, they would
//! deadlock. So an engine normally waits only between partitions, where it can release all but its
//! floors. It then obtains all that it knows it will need at once, as a floor.

use super::{DeferredNeed, Engine};
use crate::aggregate::{
    Error, Shortage,
    partitions::{RecordBuffer, SHORT_RECORD},
    policy,
    spill::READ_SIZE,
    table::{AnyTables, Role::Main},
};

impl Engine<dyn AnyTables + '_> {
    /// Gets a buffer for records of up to `longest` bytes, and a floor for it and for the table.
    pub(super) fn prepare_to_read(&mut self, longest: usize) -> Result<(), Error> {
        let size = longest + READ_SIZE;
        if self.buffer.take_if(|buffer| buffer.size() < size).is_some() {
            self.ingest.tables.discard(Main);
        }
        // The usual floor has room for a buffer of short records.
        let longest = self.buffer.as_ref().map_or(size, RecordBuffer::size) - READ_SIZE;
        let for_buffer = if longest > SHORT_RECORD { policy::in_blocks(longest) } else { 0 };
        self.raise_floors(self.need.map_or(0, |need| need.bytes).max(for_buffer))?;
        if self.buffer.is_none() {
            self.ingest.tables.discard(Main);
            self.buffer = Some(self.allocate(|memory| RecordBuffer::new(memory, size))?);
        }
        Ok(())
    }

    /// Raises the table's floor to its full size plus `more`. If neighbours hold that memory,
    /// releases all that it can and returns the shortage.
    fn raise_floors(&mut self, more: usize) -> Result<(), Error> {
        let operator = self.store.budget.operator.account.clone();
        while operator.available() < self.store.budget.cost_of_raising_floors(more)
            && self.store.evict()?
        {}
        let Some(shortage) = self.store.budget.raise_floors_unless_short(more)? else {
            return Ok(());
        };
        self.buffer = None;
        self.ingest.tables.discard(Main);
        self.store.budget.return_to_first_floors();
        Err(Error::Shortage(shortage))
    }

    /// Handles a shortage in the middle of a partition, by deferring the partition. Its groups so
    /// far and the rest of its records go to a new level, which is read only once the memory that
    /// it needs is there.
    ///
    /// A large table is not flushed, and the engine waits while holding it. A group of that size
    /// might be saved as a record too long to be read back.
    pub(super) fn defer_partition(&mut self, shortage: Shortage) -> Result<(), Error> {
        let (depth, budget) = (self.store.levels.len(), &self.store.budget);
        let held = self.ingest.tables.get(Main).map(|table| table.held());
        if depth >= policy::MAX_DEFERRAL_DEPTH
            || held.is_none_or(|held| held > budget.longest_record())
        {
            return Err(Error::Shortage(shortage));
        }
        let bytes = budget.table.account.used().saturating_add(shortage.bytes);
        self.need = Some(DeferredNeed { bytes, depth: depth + 1 });
        self.ingest.partition_all(&mut self.store, policy::MIN_FANOUT)
    }
}
