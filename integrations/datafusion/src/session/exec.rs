//! The node at the root of each of a session's plans.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, Distribution, ExecutionPlan,
    InputDistributionRequirements, PhysicalExpr, PlanProperties, StatisticsArgs,
};
use memctx::Account;

use super::recipe::Recipe;
use super::run::{Metrics, Run};
use crate::{DataFusionPool, lock};

/// Runs its input, which has one partition, as a query under the server's account.
#[derive(Debug)]
pub(super) struct MemctxQueryExec {
    /// The plan of the latest attempt. A plan keeps the tables of its joins, so an earlier one is
    /// dropped.
    input: Arc<Mutex<Arc<dyn ExecutionPlan>>>,
    /// The input as it was when `children` was first called, which has to lend it for good.
    shown: OnceLock<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    server: Account,
    /// `None` if the query must not be repeated.
    recipe: Option<Arc<Recipe>>,
    metrics: ExecutionPlanMetricsSet,
}

impl MemctxQueryExec {
    pub(super) fn new(
        input: Arc<dyn ExecutionPlan>,
        server: Account,
        recipe: Option<Recipe>,
    ) -> Self {
        Self {
            properties: Arc::clone(input.properties()),
            input: Arc::new(Mutex::new(input)),
            shown: OnceLock::new(),
            server,
            recipe: recipe.map(Arc::new),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }
}

impl DisplayAs for MemctxQueryExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "server={}", self.server.name())
    }
}

impl ExecutionPlan for MemctxQueryExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // A plan that has been made part of another query must not wait for that query to end.
        let pool = context.memory_pool().downcast_ref::<DataFusionPool>();
        if partition > 0 || pool.is_some_and(|pool| pool.attempt().is_some()) {
            return lock(&self.input).clone().execute(partition, context);
        }
        // The query runs in a task of its own, so that it can be stopped while its caller is busy.
        let mut output = RecordBatchReceiverStreamBuilder::new(self.schema(), 1);
        let run = Run {
            server: self.server.clone(),
            plan: Arc::clone(&self.input),
            recipe: self.recipe.clone(),
            context,
            output: output.tx(),
            metrics: Metrics::new(&self.metrics),
        };
        output.spawn(run.until_done());
        Ok(output.build())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    /// The recipe would not give the new input, so the query is no longer repeated.
    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = &children[..] else { return internal_err!("{} has one child", self.name()) };
        Ok(Arc::new(Self::new(Arc::clone(input), self.server.clone(), None)))
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![self.shown.get_or_init(|| lock(&self.input).clone())]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![Distribution::SinglePartition])
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::clone(&inputs[0]))
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }
}
