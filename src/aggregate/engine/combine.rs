//! Combining the input of several engines into one, and splitting one engine's partitions among
//! several.

use std::sync::Arc;

use super::{Engine, Phase, Setup};
use crate::aggregate::{
    Error, MIN_LIMIT,
    budget::{EngineBudget, EngineShare},
    partitions::{Level, SharedPartitions},
    policy,
    table::{AnyTables, GroupTable, Tables},
};

impl Engine<dyn AnyTables + '_> {
    /// Flushes the table and *seals* the partitions: they are written no more. Later rows go to a
    /// new set of partitions, which keeps the records in the order of their rows.
    fn seal(&mut self) -> Result<(), Error> {
        self.ingest.flush(&mut self.store)?;
        self.store.sealed.extend(self.ingest.take_partitions().map(SharedPartitions::new));
        Ok(())
    }

    /// Takes over all the input of `other`, as if it came after the input here.
    pub fn combine(&mut self, other: &mut Engine<dyn AnyTables + '_>) -> Result<(), Error> {
        let is_small = !other.ingest.has_partitions()
            && other.store.sealed.is_empty()
            && policy::absorbs_at_once(other.store.budget.charged() as u64, 0, 0);
        // A small table is about to be absorbed. Its groups still travel as records, but they are
        // read back at once, so one partition is enough.
        if is_small {
            other.ingest.start_partitions(&mut other.store, 1)?;
        }
        other.seal()?;
        let (mut bytes, mut on_disk, mut longest) = (0, 0, 0);
        for set in &other.store.sealed {
            let partitions = set.lock()?;
            (bytes, on_disk) = (bytes + partitions.bytes, on_disk + partitions.runs.bytes);
            longest = partitions.longest_record.max(longest);
        }
        if is_small || policy::absorbs_at_once(bytes, on_disk, self.store.sealed.len()) {
            // Keeping the partitions needs no memory, so it is the fallback when memory is short.
            match other.prepare_to_read(longest) {
                Ok(()) if self.store.budget.raise_floors(0).is_ok() => return self.absorb(other),
                Ok(()) | Err(Error::Shortage(_)) => {}
                Err(error) => return Err(error),
            }
        }

        self.seal()?;
        for set in other.store.sealed.drain(..) {
            set.lock()?.runs.move_charge_to(&self.store.disk.space.quota)?;
            self.store.sealed.push(set);
        }
        self.store.deepest = self.store.deepest.max(1);
        self.ingest.plan_front_table(&mut self.store);
        self.store.adopt_pages(false)
    }

    /// Feeds all the records of `other` to this engine. `other` must have been prepared to read.
    fn absorb(&mut self, other: &mut Engine<dyn AnyTables + '_>) -> Result<(), Error> {
        let level = Level::new(std::mem::take(&mut other.store.sealed))?;
        other.store.levels.push(level.clone());
        let buffer = other.buffer.as_mut().expect("it was prepared");
        while let Some(mut partition) = level.claim_partition(false) {
            while partition.read(buffer)? {
                if buffer.has_records() {
                    buffer.consume(|records| self.feed_records(records))?;
                }
            }
        }
        Ok(())
    }

    /// Ends the input, and divides the memory equally between this engine and up to `more` new
    /// ones. Returns the setup of each new engine, with the level whose partitions they all share.
    fn share_out(&mut self, more: usize) -> Result<Vec<(Setup, Arc<Level>)>, Error> {
        while matches!(self.phase, Phase::Input | Phase::Ended) || self.store.has_foreign_pages {
            self.step()?;
        }
        let Some(level) = self.store.levels.first().cloned() else { return Ok(Vec::new()) };
        let EngineBudget { operator, share, .. } = &self.store.budget;
        let limit = self.store.budget.limit();
        let smallest = MIN_LIMIT.max(policy::LIMIT_PER_RECORD * level.longest_record);
        let parts = more.saturating_add(1).min(limit / smallest).min(level.fanout);
        if parts < 2 {
            return Ok(Vec::new());
        }
        let setup = Setup {
            memory: operator.clone(),
            share: EngineShare {
                floor: MIN_LIMIT,
                limit: limit / parts,
                threads: share.threads * parts,
            },
            space: self.store.disk.space.clone(),
            seed: self.store.seed,
            output_rotation: self.output_rotation,
        };
        let needed = parts * MIN_LIMIT;
        while setup.memory.account.available() < needed && self.store.evict()? {}

        // The pages that the engines share stay charged to the old budget's account.
        let Ok(budget) = EngineBudget::new(&setup.memory, setup.share) else {
            return Ok(Vec::new());
        };
        self.store.budget = budget;
        self.ingest.apply_allowance(&self.store);
        Ok(vec![(setup, level); parts - 1])
    }
}

impl<T: GroupTable<Spec: Clone>> Engine<Tables<T>> {
    /// Ends the input, and makes up to `more` engines that take the same partitions as this one.
    pub fn fork(&mut self, more: usize) -> Result<Vec<Self>, Error> {
        let forks = self.erased().share_out(more)?.into_iter().map_while(|(setup, level)| {
            let mut fork = Self::new(self.spec().clone(), setup).ok()?;
            fork.store.deepest = 1;
            fork.erased().enter(level);
            Some(fork)
        });
        Ok(forks.collect())
    }
}
