//! The algorithm, for any kind of table.
//!
//! [`ingest`] takes rows, and ends with a table or with partitions. [`finish`] then takes each
//! partition through an ingest of its own, which gives its groups or partitions it again.
//! `docs/architecture.md` follows a row all the way.

mod budget;
mod combine;
mod finish;
mod ingest;
mod merge;
mod store;

use std::ops::Range;

use self::{budget::Budget, finish::Phase, ingest::Ingest};
pub(super) use self::{budget::Share, finish::Progress, store::Store};
use super::{
    Error, Stats,
    partitions::RecordBuffer,
    spill::{Disk, Space},
    table::{Memory, Source, Table},
};
use crate::OutOfMemory;

/// What an engine is made from.
#[derive(Clone)]
pub(super) struct Setup {
    pub(super) memory: Memory,
    pub(super) share: Share,
    pub(super) space: Space,
    pub(super) seed: u64,
    /// The fraction of 2^32 of the way through a table at which its output starts.
    pub(super) turn: u32,
}

pub(super) struct Engine<T> {
    ingest: Ingest<T>,
    phase: Phase,
    buffer: Option<RecordBuffer>,
    /// How many of the latest partitions of the innermost level, in a row, had to be partitioned
    /// again, and how widely. The outer levels' are before it.
    overflows: Vec<(usize, usize)>,
    turn: u32,
    /// Set from a request to spill until it has been answered in full.
    giving_way: bool,
    store: Store,
}

impl<T: Table> Engine<T> {
    pub(super) fn new(setup: Setup) -> Result<Self, OutOfMemory> {
        let budget = Budget::new(&setup.memory, setup.share)?;
        let store = Store::new(budget, Disk::new(setup.space), setup.seed);
        Ok(Self {
            ingest: Ingest::new(&store),
            phase: Phase::Input,
            buffer: None,
            overflows: Vec::new(),
            turn: setup.turn,
            giving_way: false,
            store,
        })
    }

    /// Called once the operator has no other engine.
    pub(super) fn take_whole_limit(&mut self) {
        self.store.budget.share.limit = usize::MAX;
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        stats.spills += self.store.disk.runs_written;
        stats.spilled_bytes += self.store.disk.bytes_written;
        stats.depth = stats.depth.max(self.store.deepest);
    }

    /// A count that grows with the bytes flushed and written.
    pub(super) fn work(&self) -> u64 {
        self.store.work()
    }

    /// Takes all that `source` has, which should be at most a few thousand rows.
    #[inline]
    pub(super) fn feed(
        &mut self,
        spec: &T::Spec,
        source: &mut impl Source<T>,
    ) -> Result<(), Error> {
        if self.store.in_debt {
            self.store.settle(true)?;
        }
        self.ingest.feed(spec, &mut self.store, source)
    }

    /// Allocates a buffer to feed the engine from, and spills to make room for it if need be.
    pub(super) fn allocate<R>(
        &mut self,
        spec: &T::Spec,
        make: impl Fn(&Memory) -> Result<R, OutOfMemory>,
    ) -> Result<R, Error> {
        self.ingest.allocate(spec, &mut self.store, make)
    }

    /// Drops a buffer from [`allocate`](Self::allocate), and lets the pages have its memory again.
    pub(super) fn free<R>(&mut self, buffer: R) {
        drop(buffer);
        self.ingest.apply(&self.store);
    }

    /// Moves all that it can to disk, and releases the memory.
    pub(super) fn spill(&mut self, spec: &T::Spec) -> Result<(), Error> {
        while self.spill_step(spec)? {}
        self.giving_way = false;
        Ok(())
    }

    /// Does a step of [`spill`](Self::spill). False once that is done.
    fn spill_step(&mut self, spec: &T::Spec) -> Result<bool, Error> {
        self.give_up_output(spec)?;
        if self.ingest.is_flushing() {
            self.ingest.flush_step(spec, &mut self.store)?;
            return Ok(true);
        }
        // A table that holds a whole partition is about to be output and emptied anyway.
        let flushes = matches!(self.phase, Phase::Input) || self.ingest.has_partitions();
        if flushes {
            self.ingest.flush(spec, &mut self.store)?;
        }
        self.ingest.evict(&mut self.store)?;
        if flushes {
            self.ingest.plan_front(&mut self.store);
        }
        Ok(self.ingest.has_pages() || self.store.has_pages())
    }

    /// Does a step towards answering a request from the accounts. False once it is answered.
    pub(super) fn give_way(&mut self, spec: &T::Spec) -> Result<bool, Error> {
        let must = self.giving_way || self.store.budget.back_off();
        self.giving_way = must && self.spill_step(spec)?;
        Ok(self.giving_way)
    }
}

/// The groups of a table that are still to be taken: those from some group on, then those before it.
#[derive(Clone)]
struct Remaining(Range<usize>, Range<usize>);

impl Remaining {
    fn new(groups: usize, first: usize) -> Self {
        Self(first..groups, 0..first)
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    #[inline]
    fn take(&mut self, most: usize) -> Range<usize> {
        if self.0.is_empty() {
            std::mem::swap(&mut self.0, &mut self.1);
        }
        let taken = self.0.start..self.0.start + self.0.len().min(most);
        self.0.start = taken.end;
        taken
    }
}
