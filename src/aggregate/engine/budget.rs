//! How an engine's memory is divided between its table and its pages.
//!
//! Each has an account with a guaranteed floor, so a full table can always be written out and
//! pages can always be read back, whatever the other or a sibling holds. The limits add up to no
//! more than the engine can have, so it is these accounts that refuse, and the ancestors ask nobody
//! to spill on our behalf.

use crate::{
    Account, Limit, OutOfMemory, Reason,
    aggregate::{Error, MIN_LIMIT, table::Memory},
};

/// The floors of the two accounts. Those of two engines must fit the smallest limit.
const TABLE_FLOOR: usize = MIN_LIMIT / 4;
const PAGES_FLOOR: usize = MIN_LIMIT / 8;

/// What one engine may have of its operator's memory.
#[derive(Clone, Copy)]
pub struct Share {
    pub floor: usize,
    pub limit: usize,
    /// How many engines draw on what is free at the same time.
    pub threads: usize,
}

pub struct Budget {
    pub operator: Memory,
    /// Holds the table, and the buffers that it is fed from.
    pub table: Memory,
    pub pages: Memory,
    /// Holds what it takes to merge the records in the pages.
    pub merging: Memory,
    pub share: Share,
    /// Halved at each request to spill, and raised slowly in between. Without it, the engine would
    /// take back at once what it had released, and be asked again.
    ceiling: usize,
}

fn hard_limit(account: &Account) -> usize {
    account.limit().hard_bytes().unwrap_or(usize::MAX)
}

impl Budget {
    pub fn new(operator: &Memory, share: Share) -> Result<Self, OutOfMemory> {
        let child = |name, floor| {
            let account = operator.account.guaranteed_child(name, Limit::NONE, floor)?;
            Ok::<_, OutOfMemory>(operator.with_account(account))
        };
        Ok(Self {
            operator: operator.clone(),
            table: child("table", TABLE_FLOOR)?,
            pages: child("partitions", PAGES_FLOOR)?,
            merging: operator.with_account(operator.account.child("merging", Limit::hard(0))),
            share,
            ceiling: usize::MAX,
        })
    }

    pub fn charged(&self) -> usize {
        self.table.account.used().max(TABLE_FLOOR) + self.beside_table()
    }

    fn beside_table(&self) -> usize {
        self.pages.account.used().max(PAGES_FLOOR) + self.merging.account.used()
    }

    /// The operator's own hard limit.
    pub fn own_limit(&self) -> usize {
        hard_limit(&self.operator.account)
    }

    /// What the engine could hold now, were it not for the ceiling.
    pub fn limit(&self) -> usize {
        let free = self.operator.account.available() / self.share.threads;
        self.charged().saturating_add(free).min(self.share.limit).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// What the engine means to hold at most.
    pub fn total(&self) -> usize {
        self.limit().min(self.ceiling).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// Allots `table` bytes, even past the ceiling, and `merging` bytes, and the pages the rest.
    ///
    /// The table does not get what the pages still hold, until this is called again.
    pub fn divide(&self, table: usize, merging: usize) {
        let table = table.clamp(TABLE_FLOOR, self.limit() - PAGES_FLOOR);
        let total = self.total().max(table + PAGES_FLOOR);
        let merging = merging.min(total - table - PAGES_FLOOR);
        let free = total.saturating_sub(self.beside_table()).max(TABLE_FLOOR);
        self.table.account.set_limit(Limit::hard(table.min(free)));
        self.merging.account.set_limit(Limit::hard(merging));
        self.pages.account.set_limit(Limit::hard(total - table - merging));
    }

    pub fn table_limit(&self) -> usize {
        hard_limit(&self.table.account)
    }

    pub fn pages_limit(&self) -> usize {
        hard_limit(&self.pages.account)
    }

    /// Whether it was the limit of the table's own account that refused.
    ///
    /// The sizes alone do not always show that, as a block is larger than the chunk that needs it.
    pub fn table_refused(&self, refusal: &OutOfMemory) -> bool {
        self.table.account.used().saturating_add(refusal.requested()) > self.table_limit()
            || refusal.account().is_some_and(|account| account == self.table.account)
    }

    /// The error for a refusal that no spilling can answer.
    pub fn too_large(&self, refusal: OutOfMemory, error: fn(usize, usize) -> Error) -> Error {
        if !matches!(refusal.reason(), Reason::Limit) {
            return refusal.into();
        }
        error(self.charged().saturating_add(refusal.requested()), self.limit())
    }

    /// Lowers the ceiling, unless the engine holds only its floor, which spilling would not release.
    pub fn back_off(&mut self) -> bool {
        let above_floor = self.charged() > self.share.floor;
        if above_floor {
            self.ceiling = self.share.floor.max(self.charged() / 2);
        }
        above_floor
    }

    pub fn recover(&mut self) {
        self.ceiling = self.ceiling.saturating_add(self.ceiling / 32);
    }
}
