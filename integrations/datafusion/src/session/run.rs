//! Runs one query to its end: admits it, drives an attempt, and repeats that if the query was starved.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, Time,
};
use futures::TryStreamExt;
use futures::future::{AbortHandle, Abortable, Aborted, Either, select};
use futures_timer::Delay;
use memctx::{Account, Limit};
use tokio::sync::mpsc::Sender;

use super::attempt::{Attempt, Running};
use super::planner::Recipe;
use super::{admission, metering};
use crate::patience::{LONGEST_WAIT, TICK};
use crate::{DataFusionPool, limits, lock, refusal};

/// The partitions of a sort together set aside at most the limit divided by this, to spill with.
/// DataFusion's default is 10 MiB each, with which no sort starts under a small limit.
const SORT_WORKSPACE_SHARE: usize = 8;

/// For how many ticks in a row a metered query may be past the limit, which gives its operators time to spill.
const TICKS_OF_GRACE: usize = 10;

/// How often a query may ask for the whole limit. It is granted less if other queries are paused, or if
/// memory is held outside any query.
const TRIES_AT_THE_WHOLE_LIMIT: usize = 2;

static QUERIES: AtomicU64 = AtomicU64::new(0);

pub(super) struct Run {
    pub(super) server: Account,
    pub(super) plan: Arc<Mutex<Arc<dyn ExecutionPlan>>>,
    pub(super) recipe: Option<Arc<Recipe>>,
    pub(super) context: Arc<TaskContext>,
    pub(super) output: Sender<Result<RecordBatch>>,
    pub(super) metrics: Metrics,
}

pub(super) struct Metrics {
    attempts: Count,
    admission_time: Time,
    peak: Gauge,
}

impl Metrics {
    pub(super) fn new(set: &ExecutionPlanMetricsSet) -> Self {
        Self {
            attempts: MetricBuilder::new(set).counter("attempts", 0),
            admission_time: MetricBuilder::new(set).subset_time("admission_time", 0),
            peak: MetricBuilder::new(set).peak_memory_usage("peak_mem_used", 0),
        }
    }
}

impl Run {
    pub(super) async fn until_done(self) -> Result<()> {
        let number = QUERIES.fetch_add(1, Relaxed) + 1;
        let name = format!("query {number}");
        let limit = match self.context.memory_pool().memory_limit() {
            MemoryLimit::Finite(bytes) => Limit::hard(bytes),
            _ => Limit::NONE,
        };
        let most = limits::tightest(&self.server).into_iter().chain(limit.hard_bytes()).min();
        let mut floor = most.map_or(0, |most| admission::first_floor(&lock(&self.plan), most));
        let mut tries_at_the_whole = 0;

        loop {
            let timer = self.metrics.admission_time.timer();
            let account = admission::admit(&self.server, &name, limit, floor).await?;
            timer.done();
            self.metrics.attempts.add(1);
            tries_at_the_whole += usize::from(Some(floor) == most);
            let could_have_more = most.is_some_and(|most| account.floor() < most)
                && tries_at_the_whole < TRIES_AT_THE_WHOLE_LIMIT;

            let (abort, aborted) = AbortHandle::new_pair();
            let running =
                Running::start(number, account, self.recipe.is_some(), &self.context, abort);
            let (attempt, account) = (&running.0, running.0.account());
            let outcome = Abortable::new(self.drive(attempt), aborted).await;
            self.metrics.peak.set_max(account.peak());

            let can_do_better = could_have_more && attempt.was_crowded() && attempt.can_repeat();
            match outcome {
                Ok(Err(error)) if can_do_better && is_for_memory(&error) => {}
                Ok(Ok(Outcome::Stopped)) | Err(Aborted) => {}
                Ok(outcome) => return outcome.map(drop),
            }
            floor = admission::next_floor(floor, account, most.unwrap_or(0));
            drop(running);
            let plan = self.recipe.as_ref().expect("the query can be repeated").plan().await?;
            *lock(&self.plan) = plan;
        }
    }

    async fn drive(&self, attempt: &Arc<Attempt>) -> Result<Outcome> {
        let (plan, context) = (lock(&self.plan).clone(), Arc::new(self.context_for(attempt)));
        let work = async move {
            let mut batches = plan.execute(0, context)?;
            while let Some(batch) = batches.try_next().await? {
                if batch.num_rows() == 0 {
                    continue;
                }
                let batch = metering::hand_over(batch)?;
                if !attempt.commit() {
                    return Ok(Outcome::Stopped);
                }
                if !self.send(batch, attempt).await {
                    break;
                }
            }
            Ok(Outcome::Ended)
        };
        if !*metering::IS_ON {
            return work.await;
        }
        let (work, watch) = (pin!(attempt.account().metered(work)), pin!(watch_limit(attempt)));
        select(work, watch).await.factor_first().0
    }

    /// False if the reader has gone.
    async fn send(&self, batch: RecordBatch, attempt: &Attempt) -> bool {
        let mut sent = pin!(self.output.send(Ok(batch)));
        // The timer is made only if the batch cannot be sent at once.
        let too_long = pin!(async { Delay::new(LONGEST_WAIT / 2).await });
        match select(&mut sent, too_long).await {
            Either::Left((outcome, _)) => outcome.is_ok(),
            Either::Right(_) => attempt.pause_until(sent).await.is_ok(),
        }
    }

    /// The caller's context, with a pool over the attempt's account.
    fn context_for(&self, attempt: &Arc<Attempt>) -> TaskContext {
        let base = &self.context;
        let mut config = base.session_config().clone();
        if let Some(most) = limits::tightest(attempt.account()) {
            let share = most / (SORT_WORKSPACE_SHARE * config.target_partitions().max(1));
            let workspace = &mut config.options_mut().execution.sort_spill_reservation_bytes;
            *workspace = share.min(*workspace);
        }
        let memory_pool = Arc::new(DataFusionPool::for_attempt(attempt));
        TaskContext::new(
            base.task_id(),
            base.session_id(),
            config,
            base.scalar_functions().clone(),
            base.higher_order_functions().clone(),
            base.aggregate_functions().clone(),
            base.window_functions().clone(),
            Arc::new(RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&base.runtime_env()) }),
        )
    }
}

enum Outcome {
    /// The result is whole, or its reader has gone.
    Ended,
    /// Another query stopped this one just before its first batch.
    Stopped,
}

fn is_for_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

/// Fails once the query has stayed past a limit. Metered memory is never refused, and an operator that
/// declares none of it, such as a window over a whole partition, would meet no other check.
async fn watch_limit(attempt: &Attempt) -> Result<Outcome> {
    let (account, mut ticks) = (attempt.account(), 0);
    loop {
        Delay::new(TICK).await;
        let Err(error) = attempt.check_metered() else {
            ticks = 0;
            continue;
        };
        ticks += 1;
        let is_far_past = limits::tightest(account).is_some_and(|most| account.used() / 2 > most);
        if ticks > TICKS_OF_GRACE || is_far_past {
            attempt.note_refusal(&error);
            return Err(refusal::exhausted(&error));
        }
    }
}
