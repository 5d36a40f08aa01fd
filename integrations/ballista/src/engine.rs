//! Turns the plan that the scheduler has sent into a task.

use std::sync::Arc;

use ballista_core::JobId;
use ballista_executor::execution_engine::{ExecutionEngine, QueryStageExecutor};
use datafusion::common::{Result, internal_err};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};
use datafusion::prelude::SessionConfig;
use memctx_datafusion::AggregateRule;

use crate::connections::Connections;
use crate::jobs::Jobs;
use crate::output::Output;
use crate::task::Task;
use crate::tether::{Tether, TetheredExec};
use crate::{large_blocks, settings};

/// The plan is rewritten here, and not on the scheduler, so that stock executors can serve the same
/// job.
pub(crate) struct Engine {
    /// Ballista's own engine, or the user's.
    pub(crate) inner: Arc<dyn ExecutionEngine>,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) connections: Arc<Connections>,
    pub(crate) vcores: usize,
}

impl ExecutionEngine for Engine {
    fn create_query_stage_exec(
        &self,
        job_id: JobId,
        stage_id: usize,
        task_id: usize,
        output_partitions: Vec<usize>,
        writer: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let [input] = writer.children()[..] else {
            return internal_err!("a stage starts with a shuffle writer, not {}", writer.name());
        };
        let plan = AggregateRule::new().optimize(Arc::clone(input), config.options())?;
        let read_ahead = settings::read_ahead(&plan, self.jobs.limit(), self.vcores);
        let plan = large_blocks::stream_in(plan, read_ahead, work_dir, &self.connections)?;
        let stage = (job_id.clone(), stage_id);
        let tether = Arc::new(Tether::new(Output::new(work_dir, stage.clone(), task_id)));
        let tethered = Arc::new(TetheredExec::new(Arc::clone(&plan), Arc::clone(&tether)));
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        let writer = writer.replace_children(vec![tethered], options)?;

        let inner = self.inner.create_query_stage_exec(
            job_id,
            stage_id,
            task_id,
            output_partitions,
            writer,
            work_dir,
            config,
        )?;
        let jobs = Arc::clone(&self.jobs);
        Ok(Arc::new(Task { inner, plan, stage, jobs, read_ahead, tether }))
    }
}
