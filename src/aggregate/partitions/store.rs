//! What all of an engine's work draws on: its memory, its file, and its complete partitions.

use std::sync::Arc;

use super::{Level, SharedPartitions};
use crate::aggregate::{Error, budget::EngineBudget, spill::Disk};

/// The part of an engine that is lent to all code that writes records, which may have to evict any
/// of the engine's pages to make room.
pub struct EngineStore {
    pub budget: EngineBudget,
    pub disk: Disk,
    /// The seed of the engine's hashes.
    pub seed: u64,
    /// The sets of partitions that hold the input up to the latest `combine`. They become part of
    /// the first level when the input ends.
    pub sealed: Vec<SharedPartitions>,
    /// The levels that are complete and not yet all read, outermost first.
    pub levels: Vec<Arc<Level>>,
    /// Whether some pages may still be charged to an operator that was combined into this one.
    pub has_foreign_pages: bool,
    /// The most times that any row was partitioned.
    pub deepest: usize,
    /// The bytes that were flushed from tables.
    pub flushed: u64,
    /// How many groups were in the last table whose flush started a set of partitions.
    pub overflowed_groups: usize,
    /// The bytes that each of those groups took.
    pub overflowed_group_size: usize,
}

impl EngineStore {
    pub fn new(budget: EngineBudget, disk: Disk, seed: u64) -> Self {
        let (sealed, levels) = (Vec::new(), Vec::new());
        Self {
            budget,
            disk,
            seed,
            sealed,
            levels,
            has_foreign_pages: false,
            deepest: 0,
            flushed: 0,
            overflowed_groups: 0,
            overflowed_group_size: 0,
        }
    }

    fn sets(&self) -> impl Iterator<Item = &SharedPartitions> {
        self.sealed.iter().chain(self.levels.iter().flat_map(|level| &level.sets))
    }

    /// Moves up to a step's worth of the oldest pages to disk. Returns false if there are no pages.
    pub fn evict(&mut self) -> Result<bool, Error> {
        for set in self.sealed.iter().chain(self.levels.iter().flat_map(|level| &level.sets)) {
            if set.lock()?.evict(&mut self.disk)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn has_pages(&self) -> bool {
        self.sets().any(|set| set.lock().is_ok_and(|partitions| partitions.pages.is_some()))
    }

    /// Moves the charge for other operators' pages to this engine. If a set does not fit, this
    /// stops there, and first moves a step's worth of that set to disk if it `may_write`.
    #[cold]
    pub fn adopt_pages(&mut self, may_write: bool) -> Result<(), Error> {
        let outermost = self.levels.first().map_or(&self.sealed, |level| &level.sets);
        for set in outermost {
            let mut partitions = set.lock()?;
            let account = &self.budget.pages.account;
            if partitions.pages.as_ref().is_some_and(|pages| !pages.move_charge_to(account)) {
                self.has_foreign_pages = true;
                if may_write {
                    partitions.evict(&mut self.disk)?;
                }
                return Ok(());
            }
        }
        self.has_foreign_pages = false;
        Ok(())
    }

    /// A count that grows with the bytes flushed and written. The operator compares two readings to
    /// notice a long step.
    pub fn work(&self) -> u64 {
        self.flushed + self.disk.bytes_written
    }
}
