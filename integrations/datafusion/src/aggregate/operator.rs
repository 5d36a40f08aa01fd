//! The engine of one partition, in any of its phases, and its share of the memory.

use std::sync::{Arc, Mutex, MutexGuard};

use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool};
use datafusion::execution::{DiskManager, TaskContext};
use futures::FutureExt;
use memctx::aggregate::columns::{Aggregator, Batch, Column, Groups, PartialAggregator};
use memctx::aggregate::{Error, MIN_LIMIT, Stats};
use memctx::{Account, Limit, Reservation, unmetered};

use super::disk::Disk;
use super::query::Query;
use crate::patience::Patience;
use crate::reclaim::{self, Reclaimable};
use crate::{DataFusionPool, account_drawing_on, limits, lock, refusal};

/// How many quarters of the pool's limit the partitions of a node may hold together. The rest is
/// for the plan's other operators, most of which fail when they are refused.
fn quarters(query: &Query, is_own_pool: bool) -> usize {
    match (query.gives_states, is_own_pool) {
        // This stage cannot be made to spill, and loses little by being small.
        (true, _) => 1,
        // Only in a `DataFusionPool` can another operator take the memory back.
        (false, true) => 3,
        (false, false) => 2,
    }
}

/// An operator's limit is raised to this many times its largest row, which it can then always
/// spill.
const ROWS_IN_A_SHARE: usize = 16;

/// What a call on the engine came to.
pub(super) enum Step<T> {
    Done(T),
    /// Others hold memory that the engine needs. The call is to be made again.
    Short,
}

enum Phase {
    /// There is no engine until a row comes, and so no memory is held.
    Idle,
    Partial(Box<PartialAggregator>),
    Taking(Aggregator),
    Giving(Groups),
    /// Spilling failed when it was done for a neighbour, who could not report the error.
    Failed(Error),
}

/// The lock is only contended while a neighbour spills the engine to make room for itself.
struct Engine {
    phase: Mutex<Phase>,
    /// The engine's account is the only child of this one, whose hard limit is the operator's
    /// share.
    share: Account,
    pool: Arc<dyn MemoryPool>,
}

impl Reclaimable for Engine {
    fn account(&self) -> &Account {
        &self.share
    }

    fn pool(&self) -> &Arc<dyn MemoryPool> {
        &self.pool
    }

    fn spill(&self, only_if_asked: bool) {
        let mut phase = lock(&self.phase);
        let outcome = match &mut *phase {
            Phase::Taking(it) if !only_if_asked || it.is_spill_requested() => it.spill(),
            Phase::Giving(it) if !only_if_asked || it.is_spill_requested() => it.spill(),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            *phase = Phase::Failed(error);
        }
    }
}

pub(super) struct Operator {
    engine: Arc<Engine>,
    query: Arc<Query>,
    disk: Arc<DiskManager>,
    pool_limit: usize,
    /// The engine takes a host's refusal as final if nothing else is charged to its parent. With
    /// this charge for the operator itself, it reports a shortage, which can be waited out.
    _own_size: Reservation,
}

impl Drop for Operator {
    /// A neighbour that is looking for memory may keep the `Engine` a moment longer, but not its
    /// memory.
    fn drop(&mut self) {
        self.close();
    }
}

impl Operator {
    pub(super) fn new(
        query: Arc<Query>,
        context: &TaskContext,
        partition: usize,
        partitions: usize,
    ) -> Self {
        let pool = context.memory_pool();
        let pool_limit = match pool.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes.max(MIN_LIMIT),
            _ => usize::MAX,
        };
        let limit = match pool_limit {
            usize::MAX => Limit::NONE,
            // A whole group must fit in the share, however large it gets.
            _ if !query.gives_states && query.has_growing_states() => Limit::hard(pool_limit),
            _ => {
                let quarters = quarters(&query, pool.is::<DataFusionPool>());
                Limit::hard((pool_limit / 4 * quarters / partitions.max(1)).max(MIN_LIMIT))
            }
        };

        let stage = if query.gives_states { "Partial" } else { "" };
        let name = format!("Memctx{stage}Aggregate[{partition}]");

        let share = match pool.downcast_ref::<DataFusionPool>() {
            Some(pool) => pool.account().child(name, limit),
            None => account_drawing_on(pool, MemoryConsumer::new(name).with_can_spill(true), limit),
        };
        let mut own_size = share.reservation();
        if !pool.is::<DataFusionPool>() {
            own_size.force_grow(size_of::<Engine>());
        }
        let (phase, pool) = (Mutex::new(Phase::Idle), Arc::clone(pool));
        // The list of operators keeps this allocation for a while after the query has ended.
        let engine = unmetered(|| Arc::new(Engine { phase, share, pool }));
        if !query.gives_states {
            reclaim::register(Arc::downgrade(&engine) as _);
        }
        let disk = Arc::clone(&context.runtime_env().disk_manager);
        Self { engine, query, disk, pool_limit, _own_size: own_size }
    }

    /// Raises the operator's share if it is too small for a row of `largest_row` bytes.
    pub(super) fn allow_for(&self, largest_row: impl FnOnce() -> usize) {
        let Some(share) = self.engine.share.limit().hard_bytes() else { return };
        let needed = largest_row().saturating_mul(ROWS_IN_A_SHARE).min(self.pool_limit);
        if needed > share {
            self.engine.share.set_limit(Limit::hard(needed));
        }
    }

    /// Takes some of the rows from `*from` on, and moves `from` past them.
    pub(super) fn push(&self, columns: &[Column<'_>], from: &mut usize) -> Result<Step<()>> {
        let mut phase = self.phase()?;
        if let Phase::Idle = *phase {
            match self.start() {
                Ok(started) => *phase = started,
                Err(Error::OutOfMemory(_)) => return Ok(Step::Short),
                Err(error) => return Err(self.convert(error)),
            }
        }
        let end = columns[0].len();
        // Polling `wait_for_memory` once takes what a shortage lacked, if that is free by now.
        let outcome = match &mut *phase {
            Phase::Partial(engine) => {
                engine.wait_for_memory().now_or_never();
                engine.push(columns, *from)
            }
            Phase::Taking(engine) => {
                engine.wait_for_memory().now_or_never();
                let rest = Vec::from_iter(columns.iter().map(|column| column.slice(*from..end)));
                engine.push(&rest).map(|()| end)
            }
            _ => return internal_err!("rows came after the end of the input"),
        };
        match outcome {
            Ok(next) => *from = next,
            Err(Error::Shortage(shortage)) => {
                *from += shortage.rows_taken();
                return Ok(Step::Short);
            }
            Err(error) => return Err(self.convert(error)),
        }
        Ok(Step::Done(()))
    }

    fn start(&self) -> Result<Phase, Error> {
        // Most of a plan's aggregations stay small, and their full floors would starve its joins.
        let builder = self.query.group_by.builder().parent(&self.engine.share).minimal_floor();
        match self.query.gives_states {
            true => builder.build_partial().map(Box::new).map(Phase::Partial),
            false => builder.storage(Disk(Arc::clone(&self.disk))).build().map(Phase::Taking),
        }
    }

    pub(super) fn end_input(&self) {
        let mut phase = lock(&self.engine.phase);
        *phase = match std::mem::replace(&mut *phase, Phase::Idle) {
            Phase::Taking(engine) => Phase::Giving(engine.finish()),
            Phase::Partial(mut engine) => {
                engine.flush();
                Phase::Partial(engine)
            }
            other => other,
        };
    }

    /// Drops the engine, with any groups that it has not given out. The next row starts a new one.
    pub(super) fn close(&self) {
        *lock(&self.engine.phase) = Phase::Idle;
    }

    /// Gives up to `most` groups, or `None` if there are none until more rows come. An empty batch
    /// means that the engine is still at work.
    pub(super) fn next_batch(&self, most: usize) -> Result<Step<Option<Batch>>> {
        let outcome = match &mut *self.phase()? {
            Phase::Partial(engine) => engine.next_batch(most),
            Phase::Giving(groups) => match groups.next_batch(most) {
                Ok(Some(batch))
                    if batch.is_empty() && groups.wait_for_memory().now_or_never().is_none() =>
                {
                    return Ok(Step::Short);
                }
                outcome => outcome,
            },
            _ => Ok(None),
        };
        match outcome {
            Err(Error::Shortage(_)) => Ok(Step::Short),
            outcome => outcome.map(Step::Done).map_err(|error| self.convert(error)),
        }
    }

    /// Has neighbours free memory after a shortage. False if it is no use to wait for more.
    pub(super) fn make_room(&self, patience: &mut Patience) -> bool {
        let Some(pool) = self.engine.pool.downcast_ref::<DataFusionPool>() else {
            reclaim::empty(&self.engine.pool);
            return true;
        };
        // The engine does not always say how much it lacks, so it is given room to double.
        let bytes = MIN_LIMIT.max(self.engine.share.peak());
        reclaim::make_room(pool.account(), bytes);
        pool.attempt().is_none_or(|attempt| attempt.make_room_for_aggregation(bytes, patience))
    }

    pub(super) fn stats(&self) -> Stats {
        match &*lock(&self.engine.phase) {
            Phase::Partial(engine) => engine.stats(),
            Phase::Taking(engine) => engine.stats(),
            Phase::Giving(groups) => groups.stats(),
            Phase::Idle | Phase::Failed(_) => Stats::default(),
        }
    }

    fn phase(&self) -> Result<MutexGuard<'_, Phase>> {
        let mut phase = lock(&self.engine.phase);
        match &mut *phase {
            Phase::Failed(error) => Err(self.convert(std::mem::replace(error, Error::Failed))),
            _ => Ok(phase),
        }
    }

    /// The error for a lack of memory, with who holds it.
    pub(super) fn exhausted(&self, why: &str) -> DataFusionError {
        let pool = &self.engine.pool;
        let holders = match pool.downcast_ref::<DataFusionPool>() {
            Some(pool) => {
                pool.attempt().inspect(|attempt| attempt.note_shortage());
                refusal::holders_under(limits::fullest(pool.account()))
            }
            None => format!("\nThe memory pool is {pool}"),
        };
        DataFusionError::ResourcesExhausted(format!("{}: {why}{holders}", self.engine.share.name()))
    }

    fn convert(&self, error: Error) -> DataFusionError {
        match error {
            Error::Custom(error) => match error.downcast() {
                Ok(own) => *own,
                Err(other) => DataFusionError::External(other),
            },
            Error::Io(error) => error.downcast().unwrap_or_else(DataFusionError::IoError),
            Error::RowTooLarge { .. } | Error::GroupTooLarge { .. } | Error::OutOfMemory(_) => {
                self.exhausted(&error.to_string())
            }
            other => DataFusionError::External(Box::new(other)),
        }
    }
}
