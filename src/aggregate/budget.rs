//! How an engine's memory is divided between its table and its pages.
//!
//! Each has an account with a guaranteed floor, so a full table can always be written out, whatever
//! the other or a sibling holds. The full floors are also enough to read short records back; an
//! engine that starts with less gets them first. The limits add up to no more than the engine can
//! have, so it is these accounts that refuse. Only the engine decides when its neighbours are asked
//! to spill for it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{
    Account, Limit, OutOfMemory, Reason,
    aggregate::{Error, MIN_LIMIT, Shortage, memory::Memory, neighbours, policy::LIMIT_PER_RECORD},
};

/// The floors of the two accounts. Those of two engines must fit the smallest limit.
const TABLE_FLOOR: usize = MIN_LIMIT / 4;
const PAGES_FLOOR: usize = MIN_LIMIT / 8;
/// Their floors in an operator that has none, until it needs more. These hold an empty table for
/// rows, and a small page for each of the fewest partitions.
const LEAST_TABLE_FLOOR: usize = 1 << 10;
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
    /// With 0, the engine starts with the least floors.
    pub floor: usize,
    pub limit: usize,
    /// How many engines draw on what is free at the same time.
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

pub struct EngineBudget {
    pub operator: Memory,
    /// Holds the table, and the buffers that it is fed from.
    pub table: Memory,
    pub pages: Memory,
    /// Holds what it takes to merge the records in the pages.
    pub merging: Memory,
    pub share: EngineShare,
    /// Halved at each request to spill, and raised slowly in between. Without it, the engine would
    /// take back at once what it had released, and be asked again.
    ceiling: usize,
    /// What [`limit`](Self::limit) was when the memory was last divided.
    divided: AtomicUsize,
}

fn hard_limit(account: &Account) -> usize {
    account.limit().hard_bytes().unwrap_or(usize::MAX)
}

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

    /// Gives the pages their full floor, which any number of partitions can do with, and tells
    /// whether they have it. No spill releases a floor, so this leaves room for a neighbour to read
    /// its own back.
    pub fn raise_pages_floor(&self) -> bool {
        let pages = &self.pages.account;
        let has_room = || self.operator.account.available() >= TABLE_FLOOR + 2 * PAGES_FLOOR;
        pages.floor() == PAGES_FLOOR || (has_room() && pages.set_floor(PAGES_FLOOR).is_ok())
    }

    /// Gives both accounts their full floors, which are enough to merge short records, and the
    /// table `more` bytes on top as far as the engine could ever have those.
    pub fn raise_floors(&self, more: usize) -> Result<(), OutOfMemory> {
        self.pages.account.set_floor(PAGES_FLOOR)?;
        self.table.account.set_floor(self.table_floor(more))
    }

    /// As [`raise_floors`](Self::raise_floors), but returns the shortage if neighbours hold that
    /// memory.
    pub fn raise_floors_unless_short(&self, more: usize) -> Result<Option<Shortage>, OutOfMemory> {
        // Looking first spares the ancestors a refusal, for which they would ask a second
        // neighbour.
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

    fn table_floor(&self, more: usize) -> usize {
        let most = self.limit_if_alone() - PAGES_FLOOR;
        TABLE_FLOOR + more.min(most.saturating_sub(2 * TABLE_FLOOR))
    }

    /// Gives up all that has been secured. No partitions may be open.
    pub fn return_to_first_floors(&self) {
        let (table, pages) = self.share.first_floors();
        // Lowering a floor cannot fail.
        let _ = (self.table.account.set_floor(table), self.pages.account.set_floor(pages));
    }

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

    /// What the engine could hold now, were it not for the ceiling.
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

    /// What the engine means to hold at most.
    pub fn total(&self) -> usize {
        self.limit().min(self.ceiling).max(TABLE_FLOOR + PAGES_FLOOR)
    }

    /// Allots `table` bytes, even past the ceiling, and `merging` bytes, and the pages the rest.
    ///
    /// The table does not get what the pages still hold, until this is called again.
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

    /// Lets the pages have what neighbours have released since the memory was divided. False if
    /// that is too little to put off a write.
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
    /// The sizes alone do not always show that, as a block is larger than the chunk that needs it.
    pub fn table_refused(&self, refusal: &OutOfMemory) -> bool {
        self.table.account.used().saturating_add(refusal.requested()) > self.table_limit()
            || refusal.account().is_some_and(|account| account == self.table.account)
    }

    /// The error for a refusal that no spilling of the engine's own can answer.
    pub fn too_large(&self, refusal: OutOfMemory, error: fn(usize, usize) -> Error) -> Error {
        let size = self.charged().saturating_add(refusal.requested());
        match self.shortage(&refusal).filter(|_| size <= self.share.limit) {
            Some(shortage) => Error::Shortage(shortage),
            None if refusal.reason() == Reason::Limit => error(size, self.limit()),
            None => refusal.into(),
        }
    }

    /// What such a refusal lacks, if the operator's neighbours could cure it.
    pub fn shortage(&self, refusal: &OutOfMemory) -> Option<Shortage> {
        let was_cramped = self.divided.load(Relaxed) < self.limit_if_alone();
        neighbours::shortage(&self.operator.account, refusal, was_cramped)
    }

    /// The longest record that the engine is sure to be able to read back and merge, once it is
    /// alone.
    pub fn longest_record(&self) -> usize {
        neighbours::lowest_limit(&self.operator.account).min(self.share.limit) / LIMIT_PER_RECORD
    }

    /// Asks larger neighbours to make room, when the engine is about to write to disk for lack of
    /// it.
    pub fn ask_neighbours(&self) {
        // An engine that is backing off has been asked itself, and would not use the room.
        if self.limit() <= self.ceiling {
            let most = self.share.limit.saturating_sub(self.charged());
            neighbours::ask_the_larger(&self.operator.account, most);
        }
    }

    /// Lowers the ceiling, unless the engine holds only its floor, which spilling would not
    /// release.
    pub fn back_off(&mut self) -> bool {
        let floor = self.share.floor.max(TABLE_FLOOR + PAGES_FLOOR);
        let above_floor = self.charged() > floor;
        if above_floor {
            self.ceiling = floor.max(self.charged() / 2);
        }
        above_floor
    }

    pub fn recover(&mut self) {
        self.ceiling = self.ceiling.saturating_add(self.ceiling / RECOVERY_DIVISOR);
    }
}
