//! The node that takes the place of an `AggregateExec`.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    InputDistributionRequirements, PhysicalExpr, PlanProperties, ReplaceChildrenOptions,
    StatisticsArgs,
};

use super::query::Query;
use super::stream;

/// The node keeps the one that it replaces, which answers all of the planner's questions.
#[derive(Debug)]
pub(super) struct MemctxAggregateExec {
    stock: Arc<AggregateExec>,
    query: Arc<Query>,
    metrics: ExecutionPlanMetricsSet,
}

impl MemctxAggregateExec {
    /// The replacement for `node`, if that is a hash aggregation which the engine can better.
    pub(super) fn replacing(
        node: &Arc<dyn ExecutionPlan>,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let Some(stock) = node.downcast_ref::<AggregateExec>() else { return Ok(None) };
        let has_sorted_keys = stock.maintains_input_order()[0];
        let has_limit = stock.limit_options().is_some();
        if has_sorted_keys || has_limit || stock.group_expr().is_true_no_grouping() {
            return Ok(None);
        }
        Ok(Query::new(stock)?.map(|query| {
            let (stock, query) = (Arc::new(stock.clone()), Arc::new(query));
            Arc::new(Self { stock, query, metrics: ExecutionPlanMetricsSet::new() }) as _
        }))
    }
}

impl DisplayAs for MemctxAggregateExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // In every form but the tree, the stock node starts with its own name.
        if format != DisplayFormatType::TreeRender {
            f.write_str("Memctx")?;
        }
        self.stock.fmt_as(format, f)
    }
}

impl ExecutionPlan for MemctxAggregateExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // The engine relies on spilling to stay within a limit, and starts before that is full.
        let is_limited = matches!(context.memory_pool().memory_limit(), MemoryLimit::Finite(_));
        if is_limited && !context.runtime_env().disk_manager.tmp_files_enabled() {
            return self.stock.execute(partition, context);
        }
        stream::execute(&self.stock, &self.query, partition, context, &self.metrics)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let own = self.metrics.clone_inner();
        if own.iter().next().is_some() { Some(own) } else { self.stock.metrics() }
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
        options: ReplaceChildrenOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let stock = Arc::clone(&self.stock).replace_children(children, options)?;
        Ok(Self::replacing(&stock)?.unwrap_or(stock))
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        self.replace_children(children, options)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.stock.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.stock.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.stock.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.stock.required_input_ordering()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.stock.apply_expressions(f)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.stock.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.stock.statistics_from_inputs(inputs, args)
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        self.stock.cardinality_effect()
    }
}
