//! DataFusion's hash aggregation, on memctx's engine.
//!
//! | File | Job |
//! |---|---|
//! | `exec` | The node in the plan |
//! | `query` | Translates the node to a `GroupBy`, and the engine's output back |
//! | `native`, `wrapped` | An aggregate as one of the engine's functions, or as DataFusion's accumulator |
//! | `input`, `keys`, `layout` | Evaluate a batch, and lend its arrays to the engine |
//! | `stream` | Drives one partition |
//! | `bypass` | Turns rows into states without the engine, while grouping does not reduce them |
//! | `operator` | The engine of one partition, and its share of the memory |
//! | `disk` | The engine's spill files in the `DiskManager` |

mod bypass;
mod disk;
mod exec;
mod input;
mod keys;
mod layout;
mod native;
mod operator;
mod query;
mod stream;
mod wrapped;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use exec::MemctxAggregateExec;

/// A physical optimizer rule that runs `GROUP BY` on memctx's engine, under any memory pool.
///
/// Add it after DataFusion's own rules, as `with_physical_optimizer_rule` does. It replaces each
/// `AggregateExec` with a `MemctxAggregateExec` that has the same schema, partitioning and partial
/// states. The [crate's manual](crate#group-by) lists the nodes that it leaves alone.
///
/// ```
/// use std::sync::Arc;
///
/// use datafusion::execution::SessionStateBuilder;
/// use datafusion::prelude::SessionContext;
/// use memctx_datafusion::AggregateRule;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> datafusion::error::Result<()> {
/// let state = SessionStateBuilder::new_with_default_features()
///     .with_physical_optimizer_rule(Arc::new(AggregateRule::new()))
///     .build();
/// let session = SessionContext::new_with_state(state);
///
/// let sql = "EXPLAIN SELECT value % 7, count(*) FROM range(1000) GROUP BY 1";
/// assert!(session.sql(sql).await?.to_string().await?.contains("MemctxAggregateExec"));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AggregateRule;

impl AggregateRule {
    /// Makes the rule. It has no settings, and takes its limits from each query's memory pool.
    pub fn new() -> Self {
        Self
    }
}

impl PhysicalOptimizerRule for AggregateRule {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|node| {
            Ok(MemctxAggregateExec::replacing(&node)?
                .map_or(Transformed::no(node), Transformed::yes))
        })
        .data()
    }

    fn name(&self) -> &str {
        "memctx_aggregate"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
