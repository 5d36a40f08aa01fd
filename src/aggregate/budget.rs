//! How an engine's memory is divided between its table and its pages.
//!
//! The table and the pages each have an account with a guaranteed floor, so a full table can always
//! be written out, whatever the other account or a neighbour holds. The full floors are also enough
//! to read short records back. An engine that starts with lower floors raises them before it reads.
//! A third account, with no floor, is for merging pages.
//!
//! The three limits add up to no more than the engine can have, so it is these accounts that refuse
//! and not their ancestors. That lets the engine alone decide when its neighbours are asked to
//! spill.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{
    Account, Limit, OutOfMemory, Reason,
    aggregate::{Error, MIN_LIMIT, Shortage, memory::Memory, neighbours, policy::LIMIT_PER_RECORD},
};

/// The full floor of the table's account. Both floors of two engines must fit in [`MIN_LIMIT`].
const TABLE_FLOOR: usize = MIN_LIMIT / 4;
/// The full floor of the pages' account, which is enough for any number of partitions.
const PAGES_FLOOR: usize = MIN_LIMIT / 8;
/// The table's first floor in an operator with a minimal floor. It holds an empty table for rows.
const LEAST_TABLE_FLOOR: usize = 1 << 10;
/// The pages' first floor in such an operator. It holds one small page for each of the fewest
/// partitions.
const LEAST_PAGES_FLOOR: usize = 7 << 10;

/// The pages' limit is raised only by more than `1 / this` of itself. Less would hardly delay a
/// write.
const LEAST_GAIN_DIVISOR: usize = 4;
/// Each recovery raises the ceiling by `1 / this`. A faster one would soon draw another request to
/// spill.
const RECOVERY_DIVISOR: usize = 32;

/// What one engine may have of its operator's memory.
#[derive(Clone, Copy)]
pub struct EngineShare {
    /// The engine's part of the operator's floor. If this is 0, the engine starts with
    /// [`LEAST_TABLE_FLOOR`] and [`LEAST_PAGES_FLOOR`], and otherwise with the full floors.
    pub floor: usize,
    pub limit: usize,
    /// How many engines share the operator's free memory at the same time, after a split.
    pub threads: usize,
}

impl EngineShare {
    /// The floors that the table and the pages start with.
    fn first_floors(self) -> (usize, usize) {
        match self.floor {
            0 => (LEAST_TABLE_FLOOR, LEAST_PAGES_FLOOR),
            _ => (TABLE_FLOOR, PAGES_FLOOR),
        }
    }
}

/// One engine's three accounts, and the rules for their floors and limits.
pub struct EngineBudget {
    /// The parent of the three accounts.
    pub operator: Memory,
    /// For the table, and the buffers that it is fed from.
    pub table: Memory,
    /// For the pages of partitions.
    pub pages: Memory,
    /// For the table and the buffer with which pages are merged.
    pub merging: Memory,
    pub share: EngineShare,
    /// A cap that the engine sets itself. Each request to spill lowers it to half of what is
    /// charged, and it rises slowly in between. Without it, the engine would at once use again what
    /// it had released, and be asked again.
    ceiling: usize,
    /// What [`limit`](Self::limit) was when the memory was last divided.
    divided: AtomicUsize,
}

fn hard_limit(account: &Account) -> usize {
    account.limit().hard_bytes().unwrap_or(usize::MAX)
}

/// What the parent is charged for this account, which is never less than its floor.
fn charge_for(memory: &Memory) -> usize {
    memory.account.used().max(memory.account.floor())
}

impl EngineBudget {
    pub fn new(operator: &Memory, share: EngineShare) -> Result<Self, OutOfMemory> {
        let child = |name, floor| {
            let account = operator.account.guaranteed_child(name, Limit::NONE, floor)?;
            Ok::<_, OutOfMemory>(operator.with_account(account))
        };
        let (table, pages) = share.first_floors();
        Ok(Self {
            operator: operator.clone(),
            table: child("table", table)?,
            pages: child("partitions", pages)?,
            merging: operator.with_account(operator.account.child("merging", Limit::hard(0))),
            share,
            ceiling: usize::MAX,
            divided: AtomicUsize::new(usize::MAX),
        })
    }

    /// Raises the pages' floor to [`PAGES_FLOOR`] if there is room, and returns whether they have
    /// that floor. Spilling never releases a floor, so this leaves enough for a neighbour to raise
    /// its own floors and read its partitions back.
    pub fn raise_pages_floor(&self) -> bool {
        let pages = &self.pages.account;
        // The room is for these pages' floor, and for both floors of one neighbour.
        let has_room = || self.operator.account.available() >= TABLE_FLOOR + 2 * PAGES_FLOOR;
        pages.floor() == PAGES_FLOOR || (has_room() && pages.set_floor(PAGES_FLOOR).is_ok())
    }

    /// Gives both accounts their full floors, which are enough to merge short records. The table's
    /// floor gets up to `more` bytes on top, as [`table_floor`](Self::table_floor) allows.
    pub fn raise_floors(&self, more: usize) -> Result<(), OutOfMemory> {
        self.pages.account.set_floor(PAGES_FLOOR)?;
        self.table.account.set_floor(self.table_floor(more))
    }

    /// As [`raise_floors`](Self::raise_floors), but returns the shortage if neighbours hold that
    /// memory.
    pub fn raise_floors_unless_short(&self, more: usize) -> Result<Option<Shortage>, OutOfMemory> {
        // Checking first avoids a refusal by the ancestors, which would make them ask a second
        // neighbour to spill.
        let foreseen =
            neighbours::shortage_of(&self.operator.account, self.cost_of_raising_floors(more));
        if foreseen.is_some() {
            return Ok(foreseen);
        }
        let Err(refusal) = self.raise_floors(more) else { return Ok(None) };
        match self.shortage(&refusal) {
            Some(shortage) => {
                Ok(Some(Shortage { bytes: self.cost_of_raising_floors(more), ..shortage }))
            }
            // Waiting would not help, so the engine goes as far as it can without the extra floor.
            None => self.raise_floors(0).map(|()| None),
        }
    }

    /// How much [`raise_floors`](Self::raise_floors) would add to what the engine is charged.
    pub fn cost_of_raising_floors(&self, more: usize) -> usize {
        self.table_floor(more).saturating_sub(charge_for(&self.table))
            + PAGES_FLOOR.saturating_sub(charge_for(&self.pages))
    }

    /// The table's full floor plus `more`. The addition is capped, so that the two floors stay at
    /// least a [`TABLE_FLOOR`] below what the engine could hold without neighbours.
    fn table_floor(&self, more: usize) -> usize {
        let most = self.limit_if_alone() - PAGES_FLOOR;
        TABLE_FLOOR + more.min(most.saturating_sub(2 * TABLE_FLOOR))
    }

    /// Lowers both floors to what the engine started with. No partitions may be open for writing.
    pub fn return_to_first_floors(&self) {
        let (table, pages) = self.share.first_floors();
        // Lowering a floor cannot fail.
        let _ = (self.table.account.set_floor(table), self.pages.account.set_floor(pages));
    }

    /// What the operator's account is charged for this engine.
    pub fn charged(&self) -> usize {
        charge_for(&self.table) + self.beside_table()
    }

    /// What stays charged when all but the table's account has been spilled.
    pub fn charged_without_pages(&self) -> usize {
        charge_for(&self.table) + self.pages.account.floor()
    }

    fn beside_table(&self) -> usize {
        charge_for(&self.pages) + self.merging.account.used()
    }

    /// The operator's own hard limit.
    pub fn own_limit(&self) -> usize {
        hard_limit(&self.operator.account)
    }

    /// What the engine could hold now, ignoring the ceiling.
    pub fn limit(&self) -> usize {
        self.limit_with(self.operator.account.available())
    }

    fn limit_if_alone(&self) -> usize {
        self.limit_with(neighbours::room_if_alone(&self.operator.account))
    }

    /// What the engine could hold if its operator had `room` for more.
    fn limit_with(&self, room: usize) -> usize {
        let free = room / self.share.threads;
        self.charged().saturating_add(free).min(self.share.limit).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// The memory that the engine plans with: its limit, capped by the ceiling.
    pub fn total(&self) -> usize {
        self.limit().min(self.ceiling).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// Sets the limits of the three accounts. The table gets `table` bytes, even past the ceiling,
    /// merging gets up to `merging` bytes, and the pages get the rest.
    ///
    /// Memory that the pages still hold is withheld from the table, so call this again after
    /// evicting them.
    pub fn divide(&self, table: usize, merging: usize) {
        let limit = self.limit();
        self.divided.store(limit, Relaxed);
        let table = table.clamp(TABLE_FLOOR, limit - PAGES_FLOOR);
        let total = limit.min(self.ceiling).max(table + PAGES_FLOOR);
        let merging = merging.min(total - table - PAGES_FLOOR);
        let free = total.saturating_sub(self.beside_table()).max(TABLE_FLOOR);
        self.table.account.set_limit(Limit::hard(table.min(free)));
        self.merging.account.set_limit(Limit::hard(merging));
        self.pages.account.set_limit(Limit::hard(total - table - merging));
    }

    /// Raises the pages' limit by what neighbours have released since the memory was divided.
    /// Returns false, and changes nothing, if that is too little to delay a write to disk.
    pub fn widen_pages(&self) -> bool {
        let (divided, limit) = (self.divided.load(Relaxed), self.limit());
        let allotted = [&self.table, &self.merging, &self.pages].map(|of| hard_limit(&of.account));
        let gain = self.total().saturating_sub(allotted.into_iter().fold(0, usize::saturating_add));
        let is_worth_it = limit > divided && gain > self.pages_limit() / LEAST_GAIN_DIVISOR;
        if is_worth_it {
            self.pages.account.set_limit(Limit::hard(self.pages_limit() + gain));
        }
        is_worth_it
    }

    pub fn table_limit(&self) -> usize {
        hard_limit(&self.table.account)
    }

    pub fn pages_limit(&self) -> usize {
        hard_limit(&self.pages.account)
    }

    /// Whether it was the limit of the table's own account that refused.
    ///
    /// The sizes alone do not always show that, because a block is larger than the chunk that needs
    /// it. So the refusing account is checked too.
    pub fn table_refused(&self, refusal: &OutOfMemory) -> bool {
        self.table.account.used().saturating_add(refusal.requested()) > self.table_limit()
            || refusal.account().is_some_and(|account| account == self.table.account)
    }

    /// The error for a refusal that the engine cannot cure by spilling. It is a shortage if
    /// neighbours could cure it, and else `error(size, limit)` if a limit refused.
    pub fn too_large(&self, refusal: OutOfMemory, error: fn(usize, usize) -> Error) -> Error {
        let size = self.charged().saturating_add(refusal.requested());
        match self.shortage(&refusal).filter(|_| size <= self.share.limit) {
            Some(shortage) => Error::Shortage(shortage),
            None if refusal.reason() == Reason::Limit => error(size, self.limit()),
            None => refusal.into(),
        }
    }

    /// The shortage behind `refusal`, if the operator's neighbours could cure it.
    pub fn shortage(&self, refusal: &OutOfMemory) -> Option<Shortage> {
        let was_cramped = self.divided.load(Relaxed) < self.limit_if_alone();
        neighbours::shortage(&self.operator.account, refusal, was_cramped)
    }

    /// The longest record that the engine is sure to be able to read back and merge, once its
    /// neighbours hold nothing.
    pub fn longest_record(&self) -> usize {
        neighbours::lowest_limit(&self.operator.account).min(self.share.limit) / LIMIT_PER_RECORD
    }

    /// Asks larger neighbours to make room, when the engine is about to write to disk for lack of
    /// it.
    pub fn ask_neighbours(&self) {
        // While the ceiling is below the limit, the engine has itself been asked to spill, and
        // would not use the room.
        if self.limit() <= self.ceiling {
            let most = self.share.limit.saturating_sub(self.charged());
            neighbours::ask_the_larger(&self.operator.account, most);
        }
    }

    /// Lowers the ceiling for a request to spill. Returns false, and changes nothing, if the engine
    /// holds only its floor, which spilling would not release.
    pub fn back_off(&mut self) -> bool {
        let floor = self.share.floor.max(TABLE_FLOOR + PAGES_FLOOR);
        let above_floor = self.charged() > floor;
        if above_floor {
            self.ceiling = floor.max(self.charged() / 2);
        }
        above_floor
    }

    /// Raises the ceiling a little.
    pub fn recover(&mut self) {
        self.ceiling = self.ceiling.saturating_add(self.ceiling / RECOVERY_DIVISOR);
    }
}
