//! Plans a query as the session would otherwise, and puts the node that runs it at the root.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use memctx::Account;

use super::exec::MemctxQueryExec;
use super::recipe::{BasePlanner, Recipe, is_planning, with_one_partition};

/// The nodes that are known to give all their rows again. Any other might be draining a stream.
const REPEATABLE_SOURCES: [&str; 6] = [
    "DataSourceExec",
    "EmptyExec",
    "LazyMemoryExec",
    "MaterializedCteScanExec",
    "PlaceholderRowExec",
    "WorkTableExec",
];

#[derive(Debug)]
pub(super) struct Planner {
    server: Account,
    base: BasePlanner,
}

impl Planner {
    pub(super) fn new(server: Account, inner: Option<Arc<dyn QueryPlanner + Send + Sync>>) -> Self {
        Self { server, base: BasePlanner(inner) }
    }
}

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        query: &LogicalPlan,
        state: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = self.base.plan(query, state).await?;
        let runs_nothing = matches!(query, LogicalPlan::Explain(_))
            || plan.output_partitioning().partition_count() == 0;
        if runs_nothing || is_planning() {
            return Ok(plan);
        }
        let recipe = match state.as_any().downcast_ref::<SessionState>() {
            Some(state) if can_repeat(query, &plan)? => Some(Recipe {
                planner: self.base.clone(),
                query: query.clone(),
                state: state.clone(),
            }),
            _ => None,
        };
        Ok(Arc::new(MemctxQueryExec::new(with_one_partition(plan), self.server.clone(), recipe)))
    }
}

/// Whether running the query again would write nothing twice, and read the same input.
fn can_repeat(query: &LogicalPlan, plan: &Arc<dyn ExecutionPlan>) -> Result<bool> {
    use LogicalPlan::{Copy, Ddl, Dml, Extension};
    let search = query.apply_with_subqueries(|node| {
        Ok(match node {
            // Nothing is known of a user's own kind of node, so it is taken to write.
            Copy(_) | Ddl(_) | Dml(_) | Extension(_) => TreeNodeRecursion::Stop,
            _ => TreeNodeRecursion::Continue,
        })
    })?;
    let reads_once = |node: &Arc<dyn ExecutionPlan>| {
        let is_unknown = node.children().is_empty() && !REPEATABLE_SOURCES.contains(&node.name());
        Ok(is_unknown || node.boundedness().is_unbounded())
    };
    Ok(search != TreeNodeRecursion::Stop && !plan.exists(reads_once)?)
}
