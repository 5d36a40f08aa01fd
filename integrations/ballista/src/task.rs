//! Runs one task: admits it, executes it in its account, and reports how it ended to the scheduler.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::{
    RuntimeStatsReport, ShuffleWritePartition, TaskColumnStats, WindowStateReport,
};
use ballista_executor::execution_engine::QueryStageExecutor;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use futures::TryFutureExt;
use memctx_datafusion::Ticket;

use crate::jobs::{Jobs, Stage};
use crate::settings;
use crate::tether::Tether;

#[derive(Debug)]
pub(crate) struct Task {
    pub(crate) inner: Arc<dyn QueryStageExecutor>,
    /// The input of the task's shuffle writer.
    pub(crate) plan: Arc<dyn ExecutionPlan>,
    pub(crate) stage: Stage,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) read_ahead: usize,
    /// This is the last field, so that it is dropped after the plan.
    pub(crate) tether: Arc<Tether>,
}

impl Task {
    async fn run(&self, id: usize, context: &TaskContext) -> Result<Vec<ShuffleWritePartition>> {
        let (job, stage) = (self.jobs.account_of(&self.stage.0), self.stage.1);
        let name = format!("stage {stage} task {id}");
        let mut ticket = match self.plan.exists(|node| Ok(node.is::<DataSinkExec>()))? {
            true => Ticket::unrepeatable(),
            false => self.jobs.ticket_for(&self.stage),
        };
        let context = settings::fitted(context, &self.plan, self.read_ahead);
        let admitted = ticket.admit(&job, &name, &self.plan, &context).await?;

        let _running = self.tether.tie_to(admitted.account());
        let work = |context| self.inner.execute_query_stage(id, context).map_err(unwrap_exhausted);
        let Some(written) = admitted.run(work).await? else {
            log::info!("{}, {name} gives way, and will be run again with more memory", job.name());
            self.jobs.keep_ticket(&self.stage, ticket);
            // After this error the scheduler runs the task again, however often it has done so
            // before.
            return Err(DataFusionError::External(Box::new(BallistaError::Cancelled)));
        };
        self.tether.output.keep();
        Ok(written)
    }

    /// Ballista sends the client an error's `Debug` form, in which quotes and line breaks are
    /// escaped. So a lack of memory is put on one line.
    fn for_the_client(&self, error: DataFusionError) -> DataFusionError {
        let DataFusionError::ResourcesExhausted(why) = &error else { return error };
        let why = why.replace('"', "'").replace(":\n  ", ": ").replace("\n  ", "; ");
        let (executor, job) = (&self.jobs.executor_id, &self.stage.0);
        DataFusionError::ResourcesExhausted(format!(
            "job {job} does not fit on executor {executor}: {}",
            why.replace('\n', ". ")
        ))
    }
}

/// If `error` comes from a lack of memory, gives that alone. A shuffle writer wraps it in a
/// `BallistaError`, which DataFusion cannot see through, so the ticket would not know to try again.
fn unwrap_exhausted(error: DataFusionError) -> DataFusionError {
    fn why(error: &DataFusionError) -> Option<&String> {
        match error.find_root() {
            DataFusionError::ResourcesExhausted(why) => Some(why),
            DataFusionError::External(inner) => match inner.downcast_ref()? {
                BallistaError::DataFusionError(inner) => why(inner),
                _ => None,
            },
            _ => None,
        }
    }
    why(&error).cloned().map_or(error, DataFusionError::ResourcesExhausted)
}

#[async_trait]
impl QueryStageExecutor for Task {
    async fn execute_query_stage(
        &self,
        task_id: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        self.run(task_id, &context).await.map_err(|error| self.for_the_client(error))
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.inner.collect_plan_metrics()
    }

    fn collect_runtime_stats_reports(&self) -> Vec<RuntimeStatsReport> {
        self.inner.collect_runtime_stats_reports()
    }

    fn collect_window_state_reports(&self) -> Result<Vec<WindowStateReport>> {
        self.inner.collect_window_state_reports()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        self.inner.collect_column_stats()
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}
