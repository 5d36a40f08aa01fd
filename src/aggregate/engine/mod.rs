//! The algorithm, for any kind of table.
//!
//! [`ingest`] takes rows, and ends with a table or with partitions. [`finish`] then takes each
//! partition through an ingest of its own, which gives its groups or partitions it again.
//! `docs/architecture.md` follows a row all the way.

mod combine;
mod finish;
mod ingest;
mod merge;
mod reading;
mod remaining;

pub(super) use self::finish::Progress;
use self::{ingest::Ingest, remaining::RemainingGroups};
use super::{
    Error, Stats,
    budget::{EngineBudget, EngineShare},
    memory::Memory,
    partitions::{EngineStore, Partition, RecordBuffer, Records},
    spill::{Disk, SpillSettings},
    table::{AnyTables, GroupTable, TableSource, Tables},
};
use crate::OutOfMemory;

/// What an engine is made from.
#[derive(Clone)]
pub(super) struct Setup {
    pub(super) memory: Memory,
    pub(super) share: EngineShare,
    pub(super) space: SpillSettings,
    pub(super) seed: u64,
    /// The fraction of 2^32 of the way through a table at which its output starts.
    pub(super) turn: u32,
}

enum Phase {
    /// Taking the caller's rows.
    Input,
    /// Those rows, or a partition, have all been taken.
    Ended,
    /// Between partitions.
    Next,
    /// Aggregating a partition of the innermost level, of which so many bytes were read.
    Read(Partition, u64),
    /// Giving out the table's groups.
    Output(RemainingGroups),
}

/// What the table needs for a partition that had to be put off.
#[derive(Clone, Copy)]
struct DeferredNeed {
    bytes: usize,
    /// The depth of the level that its records went to.
    depth: usize,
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
    need: Option<DeferredNeed>,
    /// Set from a request to spill until it has been answered in full.
    answering_request: bool,
    store: EngineStore,
    ingest: Ingest<T>,
}

impl<T: GroupTable> Engine<Tables<T>> {
    pub(super) fn new(spec: T::Spec, setup: Setup) -> Result<Self, OutOfMemory> {
        let mut engine = Self {
            phase: Phase::Input,
            buffer: None,
            overflows: Vec::new(),
            turn: setup.turn,
            need: None,
            answering_request: false,
            ingest: Ingest::new(Tables::new(spec), setup.seed),
            store: EngineStore::new(
                EngineBudget::new(&setup.memory, setup.share)?,
                Disk::new(setup.space),
                setup.seed,
            ),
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
    pub(super) fn feed(&mut self, source: &mut impl TableSource<T>) -> Result<(), Error> {
        if self.store.has_foreign_pages {
            self.store.adopt_pages(true)?;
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
    pub(super) fn use_whole_limit(&mut self) {
        self.store.budget.share.limit = usize::MAX;
    }

    /// Takes all of `records`, which should be at most a few thousand.
    pub(super) fn feed_records(&mut self, records: &mut Records<'_>) -> Result<(), Error> {
        if self.store.has_foreign_pages {
            self.store.adopt_pages(true)?;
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
        self.ingest.apply_allowance(&self.store);
    }

    /// Moves all that it can to disk, and releases the memory.
    pub(super) fn spill(&mut self) -> Result<(), Error> {
        while self.spill_step()? {}
        self.answering_request = false;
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
            self.ingest.plan_front_table(&mut self.store);
        }
        Ok(self.ingest.has_pages() || self.store.has_pages())
    }

    /// Does a step towards answering a request from the accounts. False once it is answered.
    pub(super) fn spill_on_request(&mut self) -> Result<bool, Error> {
        let must = self.answering_request || self.store.budget.back_off();
        self.answering_request = must && self.spill_step()?;
        Ok(self.answering_request)
    }
}
