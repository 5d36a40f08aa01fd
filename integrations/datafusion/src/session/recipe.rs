//! Plans a query as the session would without this crate, for its first run or for a repeat.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};

tokio::task_local! {
    static IS_PLANNING: ();
}

/// Whether this task is already planning a query. A view plans itself through the session, and is
/// not a query of its own.
pub(super) fn is_planning() -> bool {
    IS_PLANNING.try_with(|()| ()).is_ok()
}

/// The user's own planner if there is one, and otherwise DataFusion's.
#[derive(Clone, Debug)]
pub(super) struct BasePlanner(pub(super) Option<Arc<dyn QueryPlanner + Send + Sync>>);

impl BasePlanner {
    pub(super) async fn plan(
        &self,
        query: &LogicalPlan,
        state: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planning = async {
            match &self.0 {
                Some(inner) => inner.create_physical_plan(query, state).await,
                None => DefaultPhysicalPlanner::default().create_physical_plan(query, state).await,
            }
        };
        IS_PLANNING.scope((), planning).await
    }
}

/// A query is admitted and repeated as a whole, so it has one stream of output.
pub(super) fn with_one_partition(plan: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
    match plan.output_partitioning().partition_count() {
        0 | 1 => plan,
        _ => Arc::new(CoalescePartitionsExec::new(plan)),
    }
}

/// What it takes to plan a query again. A plan that has run keeps state, such as the filters that
/// its joins have given to its scans, and DataFusion cannot reset all of that.
#[derive(Debug)]
pub(super) struct Recipe {
    pub(super) planner: BasePlanner,
    pub(super) query: LogicalPlan,
    pub(super) state: SessionState,
}

impl Recipe {
    pub(super) async fn plan(&self) -> Result<Arc<dyn ExecutionPlan>> {
        self.planner.plan(&self.query, &self.state).await.map(with_one_partition)
    }
}
