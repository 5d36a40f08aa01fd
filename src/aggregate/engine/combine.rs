//! Joining the input of several engines, and sharing the partitions of one among several.

use super::{Budget, Engine, Phase, Setup, Share};
use crate::aggregate::{
    Error, MIN_LIMIT,
    partitions::{Level, SharedPartitions},
    policy,
    spill::READ_SIZE,
    table::Table,
};

impl<T: Table> Engine<T> {
    /// Ends the stretch of input so far. Later rows go to partitions of their own.
    fn seal(&mut self, spec: &T::Spec) -> Result<(), Error> {
        self.ingest.flush(spec, &mut self.store)?;
        self.store.sealed.extend(self.ingest.take_partitions().map(SharedPartitions::new));
        Ok(())
    }

    /// Takes over all the input of `other`, as if it came after the input here.
    pub fn combine(&mut self, other: &mut Self, spec: &T::Spec) -> Result<(), Error> {
        let is_small = !other.ingest.has_partitions()
            && other.store.sealed.is_empty()
            && policy::pours(other.store.budget.charged() as u64, 0, 0);
        if is_small {
            other.ingest.start_partitions(&mut other.store, 1)?;
        }
        other.seal(spec)?;
        let (mut bytes, mut on_disk) = (0, 0);
        for set in &other.store.sealed {
            let partitions = set.lock()?;
            (bytes, on_disk) = (bytes + partitions.bytes, on_disk + partitions.runs.bytes);
        }
        if is_small || policy::pours(bytes, on_disk, self.store.sealed.len()) {
            return self.pour(other, spec);
        }

        self.seal(spec)?;
        for set in other.store.sealed.drain(..) {
            set.lock()?.runs.move_charge_to(&self.store.disk.space.quota)?;
            self.store.sealed.push(set);
        }
        self.store.deepest = self.store.deepest.max(1);
        self.ingest.plan_front(&mut self.store);
        self.store.settle(false)
    }

    /// Feeds all the records of `other` to this engine.
    fn pour(&mut self, other: &mut Self, spec: &T::Spec) -> Result<(), Error> {
        let level = Level::new(std::mem::take(&mut other.store.sealed))?;
        other.store.levels.push(level.clone());
        other.prepare_buffer(spec, level.longest_record + READ_SIZE)?;
        let buffer = other.buffer.as_mut().expect("it was just prepared");
        while let Some(mut partition) = level.take(false) {
            while partition.read(buffer)? {
                if buffer.has_records() {
                    buffer.consume(|records| self.feed(spec, records))?;
                }
            }
        }
        Ok(())
    }

    /// Ends the input, and makes up to `more` engines that take the same partitions as this one.
    /// Each of them, and this one, then has an equal share of the memory.
    pub fn fork(&mut self, spec: &T::Spec, more: usize) -> Result<Vec<Self>, Error> {
        while matches!(self.phase, Phase::Input | Phase::Ended) || self.store.in_debt {
            self.step(spec)?;
        }
        let Some(level) = self.store.levels.first().cloned() else { return Ok(Vec::new()) };
        let Budget { operator, share, .. } = &self.store.budget;
        let limit = self.store.budget.limit();
        let smallest = MIN_LIMIT.max(4 * level.longest_record);
        let parts = more.saturating_add(1).min(limit / smallest).min(level.fanout);
        if parts < 2 {
            return Ok(Vec::new());
        }
        let setup = Setup {
            memory: operator.clone(),
            share: Share { floor: MIN_LIMIT, limit: limit / parts, threads: share.threads * parts },
            space: self.store.disk.space.clone(),
            seed: self.store.seed,
            turn: self.turn,
        };
        let needed = parts * MIN_LIMIT;
        while setup.memory.account.available() < needed && self.store.evict()? {}

        // The pages that the engines share stay charged to the old budget's account.
        let Ok(budget) = Budget::new(&setup.memory, setup.share) else { return Ok(Vec::new()) };
        let mut forks: Vec<_> = (1..parts).map_while(|_| Self::new(setup.clone()).ok()).collect();
        for fork in &mut forks {
            fork.store.deepest = 1;
            fork.enter(level.clone());
        }
        self.store.budget = budget;
        self.ingest.apply(&self.store);
        Ok(forks)
    }
}
