//! Sessions and tables that several of the tests use.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::datasource::MemTable;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{SessionConfig, SessionContext};
use memctx_datafusion::AggregateRule;

use crate::tpch;

pub const BATCH_ROWS: usize = 1024;

/// A hash join cannot spill, and this one builds on the whole table.
pub const JOIN: &str = "SELECT max(a.l_comment), max(b.l_comment) FROM lineitem a JOIN lineitem b \
    ON a.l_orderkey = b.l_orderkey";

/// Six columns of TPC-H's `lineitem` at scale factor 0.03: about 180,000 rows.
pub fn lineitem() -> Arc<MemTable> {
    static BATCHES: LazyLock<Vec<RecordBatch>> = LazyLock::new(|| {
        let batches = tpch::batches("lineitem", 0.03, BATCH_ROWS);
        batches.iter().map(|batch| batch.project(&[0, 1, 3, 4, 5, 15]).unwrap()).collect()
    });
    tpch::table(&BATCHES, 1)
}

pub fn state(partitions: usize) -> SessionStateBuilder {
    let config =
        SessionConfig::new().with_target_partitions(partitions).with_batch_size(BATCH_ROWS);
    SessionStateBuilder::new_with_default_features().with_config(config)
}

/// DataFusion as it comes, with no limit.
pub fn stock(partitions: usize) -> SessionContext {
    SessionContext::new_with_state(state(partitions).build())
}

pub fn with_rule(runtime: RuntimeEnvBuilder, partitions: usize) -> SessionContext {
    let state = state(partitions)
        .with_runtime_env(runtime.build_arc().unwrap())
        .with_physical_optimizer_rule(Arc::new(AggregateRule::new()));
    SessionContext::new_with_state(state.build())
}

/// A plan that has been run, and its result.
#[derive(Debug)]
pub struct Ran {
    pub plan: Arc<dyn ExecutionPlan>,
    pub batches: Vec<RecordBatch>,
}

impl Ran {
    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// The sum of a metric over the nodes with the name `node`.
    pub fn metric(&self, node: &str, metric: &str) -> usize {
        let metrics = nodes(&self.plan, node).into_iter().filter_map(|node| node.metrics());
        let sums = metrics.filter_map(|set| set.sum(|it| it.value().name() == metric));
        sums.map(|sum| sum.as_usize()).sum()
    }
}

pub async fn plan(session: &SessionContext, sql: &str) -> Result<Arc<dyn ExecutionPlan>> {
    session.sql(sql).await?.create_physical_plan().await
}

pub async fn run(session: &SessionContext, sql: &str) -> Result<Ran> {
    run_plan(session, plan(session, sql).await?).await
}

pub async fn run_plan(session: &SessionContext, plan: Arc<dyn ExecutionPlan>) -> Result<Ran> {
    Ok(Ran { batches: collect(Arc::clone(&plan), session.task_ctx()).await?, plan })
}

pub fn nodes(plan: &Arc<dyn ExecutionPlan>, name: &str) -> Vec<Arc<dyn ExecutionPlan>> {
    let below = plan.children().into_iter().flat_map(|child| nodes(child, name));
    (plan.name() == name).then(|| Arc::clone(plan)).into_iter().chain(below).collect()
}

/// The message of an error that must be for lack of memory.
pub fn exhausted(error: &DataFusionError) -> &str {
    let DataFusionError::ResourcesExhausted(message) = error.find_root() else { panic!("{error}") };
    message
}

/// Waits for what another task is about to do. A query's tasks end a moment after it is dropped.
pub async fn eventually(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..60_000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    panic!("it never happened that {what}");
}
