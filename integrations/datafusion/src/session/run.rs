//! Runs one query of a session to its end, and repeats it if it was starved.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, Time,
};
use futures::TryStreamExt;
use futures::future::{Either, select};
use futures_timer::Delay;
use memctx::Account;
use tokio::sync::mpsc::Sender;

use super::attempt::Attempt;
use super::recipe::Recipe;
use super::{Ticket, metering};
use crate::lock;
use crate::patience::LONGEST_WAIT;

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
        let mut ticket = if self.recipe.is_some() { Ticket::new() } else { Ticket::unrepeatable() };
        let name = format!("query {}", ticket.number);
        loop {
            let plan = lock(&self.plan).clone();
            let timer = self.metrics.admission_time.timer();
            let admitted = ticket.admit(&self.server, &name, &plan, &self.context).await?;
            timer.done();
            self.metrics.attempts.add(1);

            let attempt = Arc::clone(&admitted.running.0);
            let outcome = admitted.run(|context| self.drive(plan, context, &attempt)).await;
            self.metrics.peak.set_max(attempt.account().peak());
            if outcome?.is_some() {
                return Ok(());
            }
            drop(attempt);
            let plan = self.recipe.as_ref().expect("the query can be repeated").plan().await?;
            *lock(&self.plan) = plan;
        }
    }

    /// Ends when the result is whole, or its reader has gone.
    async fn drive(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
        attempt: &Attempt,
    ) -> Result<()> {
        let mut batches = plan.execute(0, context)?;
        while let Some(batch) = batches.try_next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            let batch = metering::hand_over(batch)?;
            if !attempt.commit() {
                // Another query has stopped this one just before its first batch, and so aborts
                // this future.
                return pending().await;
            }
            if !self.send(batch, attempt).await {
                break;
            }
        }
        Ok(())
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
}
