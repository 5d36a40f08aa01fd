//! A table whose scan takes memory, gives rows and pauses just when a test wants it to.

use std::fmt;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, stream};
use memctx::Account;
use memctx_datafusion::DataFusionPool;
use tokio::sync::Semaphore;

use crate::MIB;
use crate::support::state;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Takes so many MiB, and fails the query if that is refused.
    Grow(usize),
    /// Waits until the script has been resumed.
    Pause,
    Row,
}

#[derive(Clone, Debug)]
pub struct Script {
    steps: Vec<Step>,
    /// It has no permits, and is closed to let every scan go on.
    gate: Arc<Semaphore>,
    /// The query's floor at the start of each scan.
    floors: Arc<Mutex<Vec<usize>>>,
    pauses: Arc<Mutex<usize>>,
    /// Each scan that is running holds a clone.
    running: Arc<Mutex<Arc<()>>>,
    properties: Arc<PlanProperties>,
    /// If this is set, the scan has the node that it replaces as a child, and so is not an unknown
    /// source.
    pub is_repeatable: bool,
    source: Option<Arc<dyn ExecutionPlan>>,
    /// The node keeps a scan's memory until the plan is dropped, as a hash join does.
    kept: Arc<Mutex<Vec<Arc<MemoryReservation>>>>,
}

fn row() -> RecordBatch {
    RecordBatch::try_from_iter([("value", Arc::new(Int64Array::from(vec![1])) as ArrayRef)])
        .unwrap()
}

impl Script {
    pub fn new(steps: impl Into<Vec<Step>>) -> Self {
        Self {
            steps: steps.into(),
            gate: Arc::new(Semaphore::new(0)),
            floors: Arc::default(),
            pauses: Arc::default(),
            running: Arc::default(),
            is_repeatable: true,
            source: None,
            kept: Arc::default(),
            properties: Arc::clone(EmptyExec::new(row().schema()).properties()),
        }
    }

    /// A session in which the table function `range` follows this script.
    pub fn session(&self, server: &Account) -> SessionContext {
        memctx_datafusion::session_from(
            server,
            state(1).with_physical_optimizer_rule(Arc::new(self.clone())),
        )
    }

    pub fn resume(&self) {
        self.gate.close();
    }

    pub fn floors(&self) -> Vec<usize> {
        self.floors.lock().unwrap().clone()
    }

    pub fn pauses(&self) -> usize {
        *self.pauses.lock().unwrap()
    }

    pub fn running(&self) -> usize {
        Arc::strong_count(&self.running.lock().unwrap()) - 1
    }
}

impl PhysicalOptimizerRule for Script {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_up(|node| match node.name() {
            "LazyMemoryExec" => Ok(Transformed::yes(Arc::new(Self {
                kept: Arc::default(),
                source: Some(node).filter(|_| self.is_repeatable),
                ..self.clone()
            }) as _)),
            _ => Ok(Transformed::no(node)),
        })
        .data()
    }

    fn name(&self) -> &str {
        "script"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

impl DisplayAs for Script {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Script")
    }
}

impl ExecutionPlan for Script {
    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let pool = context.memory_pool();
        let floor = pool.downcast_ref::<DataFusionPool>().unwrap().account().floor();
        self.floors.lock().unwrap().push(floor);
        let running = Arc::clone(&self.running.lock().unwrap());
        let held = Arc::new(MemoryConsumer::new("script").register(pool));
        self.kept.lock().unwrap().push(Arc::clone(&held));
        let scan = Arc::new((self.clone(), held, running));
        let rows = stream::iter(self.steps.clone()).filter_map(move |step| {
            let scan = Arc::clone(&scan);
            async move {
                let (script, held, _running) = &*scan;
                match step {
                    Step::Grow(mib) => held.try_grow(mib * MIB).err().map(Err),
                    Step::Row => Some(Ok(row())),
                    Step::Pause => {
                        *script.pauses.lock().unwrap() += 1;
                        let _closed = script.gate.acquire().await;
                        None
                    }
                }
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(row().schema(), rows)))
    }

    fn name(&self) -> &str {
        "Script"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.source.iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
