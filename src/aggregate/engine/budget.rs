//! How an engine's memory is divided between its table and its pages.
//!
//! Each has an account with a guaranteed floor, so a full table can always be written out and
//! pages can always be read back, whatever the other or a sibling holds. The two limits add up to
//! no more than the engine can have, so it is these accounts that refuse, and the ancestors ask
//! nobody to spill on our behalf.

use crate::{Account, Limit, OutOfMemory, aggregate::MIN_LIMIT};

/// The floors of the two accounts. Those of two engines must fit the smallest limit.
const TABLE_FLOOR: usize = MIN_LIMIT / 4;
const PAGES_FLOOR: usize = MIN_LIMIT / 8;

pub(super) struct Budget {
    operator: Account,
    /// Holds the table, and the buffers that items are fed from.
    pub(super) table: Account,
    pub(super) pages: Account,
    /// The part of the operator's floor that is this engine's.
    floor: usize,
    /// The part of the operator's limit that is this engine's.
    pub(super) share: usize,
    /// Halved at each request to spill, and raised slowly in between. Without it, the engine would
    /// take back at once what it had released, and be asked again.
    ceiling: usize,
}

impl Budget {
    pub(super) fn new(operator: &Account, floor: usize, share: usize) -> Result<Self, OutOfMemory> {
        Ok(Self {
            operator: operator.clone(),
            table: operator.guaranteed_child("table", Limit::NONE, TABLE_FLOOR)?,
            pages: operator.guaranteed_child("partitions", Limit::NONE, PAGES_FLOOR)?,
            floor,
            share,
            ceiling: usize::MAX,
        })
    }

    pub(super) fn charged(&self) -> usize {
        self.table.used().max(TABLE_FLOOR) + self.pages.used().max(PAGES_FLOOR)
    }

    /// The operator's own hard limit.
    pub(super) fn own_limit(&self) -> usize {
        self.operator.limit().hard_bytes().unwrap_or(usize::MAX)
    }

    /// What the engine could hold now, were it not for the ceiling.
    pub(super) fn limit(&self) -> usize {
        self.charged().saturating_add(self.operator.available()).min(self.share)
    }

    /// What the engine means to hold at most.
    pub(super) fn total(&self) -> usize {
        self.limit().min(self.ceiling).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// Gives the table about `table` bytes, and the pages the rest.
    pub(super) fn split(&self, table: usize) {
        self.divide(self.total(), table);
    }

    /// Gives the table all that the pages do not hold. With `desperate`, even past the ceiling.
    pub(super) fn favour_table(&self, desperate: bool) {
        let total = if desperate { self.limit().max(self.total()) } else { self.total() };
        self.divide(total, total.saturating_sub(self.pages.used()));
    }

    fn divide(&self, total: usize, table: usize) {
        let table = table.clamp(TABLE_FLOOR, total - PAGES_FLOOR);
        self.table.set_limit(Limit::hard(table));
        self.pages.set_limit(Limit::hard(total - table));
    }

    /// The most bytes that the table's account may hold.
    pub(super) fn table_limit(&self) -> usize {
        self.table.limit().hard_bytes().unwrap_or(usize::MAX)
    }

    pub(super) fn table_is_over(&self) -> bool {
        self.table.used() > self.table_limit()
    }

    pub(super) fn pages_are_over(&self) -> bool {
        self.pages.limit().hard_bytes().is_some_and(|limit| self.pages.used() > limit)
    }

    /// Lowers the ceiling, unless the engine holds only its floor, which spilling would not release.
    pub(super) fn back_off(&mut self) -> bool {
        let above_floor = self.charged() > self.floor;
        if above_floor {
            self.ceiling = self.floor.max(self.charged() / 2);
        }
        above_floor
    }

    pub(super) fn recover(&mut self) {
        self.ceiling = self.ceiling.saturating_add(self.ceiling / 32);
    }
}
