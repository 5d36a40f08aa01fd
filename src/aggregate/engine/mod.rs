//! The algorithm of hash aggregation with spilling, for any kind of table.
//!
//! An [`Engine`] feeds its input to a table. If all the groups fit, it gives them out. Otherwise
//! the groups and the rest of the input go to partitions, which make a *level*. Each partition is
//! then fed to the table in the same way, and either gives its groups or makes a deeper level. Work
//! is done in *steps*, each of which reads or writes a bounded number of bytes.
//!
//! Read this file first, and then:
//!
//! | File | Job |
//! |---|---|
//! | `ingest/` | Feeds rows or records to the table, and grows, flushes or bypasses it |
//! | `finish.rs` | The steps after the last row: reads partitions and gives out groups |
//! | `merge.rs` | Merges repeated keys in pages, to put off the first spill |
//! | `reading.rs` | Gets the memory for reading a partition, when neighbours may hold it |
//! | `combine.rs` | Joins the input of several engines, and splits the output among several |
//! | `remaining.rs` | A cursor over the groups of a table |
//!
//! An operator calls [`Engine::feed`] for each batch of rows. It then calls [`Engine::advance`]
//! until groups are ready, takes them with [`Engine::take_groups`], and repeats that until the
//! engine is done.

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
    /// Where in a table the output starts, as a fraction of 2^32. It wraps round to the groups
    /// before that.
    pub(super) output_rotation: u32,
}

/// What an engine does in its next step.
enum Phase {
    /// Accepting the caller's rows.
    Input,
    /// The caller's rows, or the records of a partition, have all been fed.
    Ended,
    /// Between partitions.
    Next,
    /// Aggregating a partition of the innermost level. The number is the bytes read so far.
    Read(Partition, u64),
    /// Giving out the table's groups.
    Output(RemainingGroups),
}

/// The memory that the table needs for a partition that was deferred.
#[derive(Clone, Copy)]
struct DeferredNeed {
    bytes: usize,
    /// The depth of the level that the partition's records went to.
    depth: usize,
}

/// One aggregation within one share of the memory.
///
/// `T` is [`Tables`] in the methods that touch rows and groups. It is `dyn AnyTables` in all the
/// others, so that they are compiled only once.
pub(super) struct Engine<T: ?Sized> {
    phase: Phase,
    /// The buffer that partitions are read into, once there is one.
    buffer: Option<RecordBuffer>,
    /// For each level, outermost first: how many consecutive partitions, up to the latest, had to
    /// be partitioned again, and the fanout that the latest got.
    overflows: Vec<(usize, usize)>,
    /// See [`Setup::output_rotation`].
    output_rotation: u32,
    /// Set while the engine works on a level that [`Engine::defer_partition`] made.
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
            output_rotation: setup.output_rotation,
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

    /// Hides the type of the tables, for the methods that are compiled only once.
    #[inline]
    pub(super) fn erased(&mut self) -> &mut Engine<dyn AnyTables + '_> {
        self
    }

    #[inline]
    pub(super) fn spec(&self) -> &T::Spec {
        &self.ingest.tables.spec
    }

    /// Adds all the rows of `source`, which should be at most a few thousand.
    #[inline]
    pub(super) fn feed(&mut self, source: &mut impl TableSource<T>) -> Result<(), Error> {
        if self.store.has_foreign_pages {
            self.store.adopt_pages(true)?;
        }
        self.ingest.feed(&mut self.store, source)
    }
}

impl<T: ?Sized> Engine<T> {
    /// Adds the counts that the engine keeps to `stats`.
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
    /// Lifts the cap on this engine's share, once the operator has no other engine.
    pub(super) fn use_whole_limit(&mut self) {
        self.store.budget.share.limit = usize::MAX;
    }

    /// Adds all of `records`, which should be at most a few thousand.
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

    /// Does a step of [`spill`](Self::spill). Returns whether more steps are needed.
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

    /// Does a step of answering the accounts' request to spill. Returns whether more steps are
    /// needed.
    pub(super) fn spill_on_request(&mut self) -> Result<bool, Error> {
        let must = self.answering_request || self.store.budget.back_off();
        self.answering_request = must && self.spill_step()?;
        Ok(self.answering_request)
    }
}
