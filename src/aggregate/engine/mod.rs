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
mod reading;
mod store;

use std::ops::Range;

use self::{budget::Budget, finish::Phase, ingest::Ingest, reading::Need};
pub(super) use self::{budget::Share, finish::Progress, store::Store};
use super::{
    Error, Stats,
    partitions::{RecordBuffer, Records},
    spill::Space,
    table::{AnyTables, Memory, Source, Table, Tables},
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

/// `T` is [`Tables`] where rows and groups pass, and `dyn AnyTables` for all else.
pub(super) struct Engine<T: ?Sized> {
    phase: Phase,
    buffer: Option<RecordBuffer>,
    /// How many of the latest partitions of the innermost level, in a row, had to be partitioned
    /// again, and how widely. The outer levels' are before it.
    overflows: Vec<(usize, usize)>,
    turn: u32,
    /// Set while it works on a level that a retreat has made.
    need: Option<Need>,
    /// Set from a request to spill until it has been answered in full.
    giving_way: bool,
    store: Store,
    ingest: Ingest<T>,
}

impl<T: Table> Engine<Tables<T>> {
    pub(super) fn new(spec: T::Spec, setup: Setup) -> Result<Self, OutOfMemory> {
        let mut engine = Self {
            phase: Phase::Input,
            buffer: None,
            overflows: Vec::new(),
            turn: setup.turn,
            need: None,
            giving_way: false,
            ingest: Ingest::new(Tables::new(spec), setup.seed),
            store: Store::new(setup)?,
        };
        let erased = engine.erased();
        erased.ingest.restart(&erased.store);
        Ok(engine)
    }

    #[inline]
    pub(super) fn erased(&mut self) -> &mut Engine<dyn AnyTables + '_> {
        self
    }

    #[inline]
    pub(super) fn spec(&self) -> &T::Spec {
        &self.ingest.tables.spec
    }

    /// Takes all that `source` has, which should be at most a few thousand rows.
    #[inline]
    pub(super) fn feed(&mut self, source: &mut impl Source<T>) -> Result<(), Error> {
        if self.store.in_debt {
            self.store.settle(true)?;
        }
        self.ingest.feed(&mut self.store, source)
    }
}

impl<T: ?Sized> Engine<T> {
    pub(super) fn add_to(&self, stats: &mut Stats) {
        stats.spills += self.store.disk.runs_written;
        stats.spilled_bytes += self.store.disk.bytes_written;
        stats.depth = stats.depth.max(self.store.deepest);
    }

    pub(super) fn charged(&self) -> usize {
        self.store.budget.charged()
    }

    /// A count that grows with the bytes flushed and written.
    pub(super) fn work(&self) -> u64 {
        self.store.work()
    }
}

impl Engine<dyn AnyTables + '_> {
    /// Called once the operator has no other engine.
    pub(super) fn take_whole_limit(&mut self) {
        self.store.budget.share.limit = usize::MAX;
    }

    /// Takes all of `records`, which should be at most a few thousand.
    pub(super) fn feed_records(&mut self, records: &mut Records<'_>) -> Result<(), Error> {
        if self.store.in_debt {
            self.store.settle(true)?;
        }
        loop {
            self.ingest.complete_flush(&mut self.store)?;
            if records.is_exhausted() {
                return Ok(());
            }
            self.ingest.feed_records(&mut self.store, records)?;
        }
    }

    /// Allocates a buffer to feed the engine from, and spills to make room for it if need be.
    pub(super) fn allocate<R>(
        &mut self,
        make: impl Fn(&Memory) -> Result<R, OutOfMemory>,
    ) -> Result<R, Error> {
        self.ingest.allocate(&mut self.store, |_, memory| make(memory))
    }

    /// Drops a buffer from [`allocate`](Self::allocate), and lets the pages have its memory again.
    pub(super) fn free<R>(&mut self, buffer: R) {
        drop(buffer);
        self.ingest.apply(&self.store);
    }

    /// Moves all that it can to disk, and releases the memory.
    pub(super) fn spill(&mut self) -> Result<(), Error> {
        while self.spill_step()? {}
        self.giving_way = false;
        Ok(())
    }

    /// Does a step of [`spill`](Self::spill). False once that is done.
    fn spill_step(&mut self) -> Result<bool, Error> {
        self.give_up_output()?;
        if self.ingest.is_flushing() {
            self.ingest.flush_step(&mut self.store)?;
            return Ok(true);
        }
        let flushes = self.flushes_on_request();
        if flushes {
            self.ingest.flush(&mut self.store)?;
        }
        self.ingest.evict(&mut self.store)?;
        if flushes {
            self.ingest.plan_front(&mut self.store);
        }
        Ok(self.ingest.has_pages() || self.store.has_pages())
    }

    /// Does a step towards answering a request from the accounts. False once it is answered.
    pub(super) fn give_way(&mut self) -> Result<bool, Error> {
        let must = self.giving_way || self.store.budget.back_off();
        self.giving_way = must && self.spill_step()?;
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
