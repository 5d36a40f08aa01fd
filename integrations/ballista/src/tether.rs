//! Ties the partitions of a plan to their task.
//!
//! Ballista's shuffle writers drive each partition in a tokio task that nothing else can reach. No
//! metering scope covers it, and it runs to its end even if the task is cancelled. So a node under
//! the writer opens the scope for each poll, and fails once the task has ended.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, exec_datafusion_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr,
    PlanProperties, ReplaceChildrenOptions,
};
use futures::{TryStreamExt, stream};
use memctx::Account;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::output::Output;

/// What a task shares with its plan and the plan's streams.
#[derive(Debug)]
pub(crate) struct Tether {
    /// It is set when the task is admitted.
    account: OnceLock<Account>,
    ended: CancellationToken,
    /// It is kept here so that it is dropped after the writer has stopped.
    pub(crate) output: Output,
}

impl Tether {
    pub(crate) fn new(output: Output) -> Self {
        Self { account: OnceLock::new(), ended: CancellationToken::new(), output }
    }

    /// Has the plan charged to `account`. Its streams fail when the guard is dropped.
    pub(crate) fn tie_to(&self, account: &Account) -> DropGuard {
        self.account.get_or_init(|| account.clone());
        self.ended.clone().drop_guard()
    }
}

impl Drop for Tether {
    /// The plan and its streams are gone. What is still allocated was made for the process, as
    /// Parquet footers in a session's cache are, and must not be held against later jobs.
    fn drop(&mut self) {
        if let Some(account) = self.account.get() {
            log::debug!("{} leaves {} bytes behind", account.name(), account.used());
            account.stop_metering();
        }
    }
}

/// Runs `inner` on a tether.
///
/// Ballista finds a stage's statistics and the numbers of its partitions by downcasting the nodes
/// under the writer, and matches metrics to nodes by position. So this node passes for `inner`, and
/// shows the children and metrics of `inner` as its own.
#[derive(Debug)]
pub(crate) struct TetheredExec {
    inner: Arc<dyn ExecutionPlan>,
    tether: Arc<Tether>,
}

impl TetheredExec {
    pub(crate) fn new(inner: Arc<dyn ExecutionPlan>, tether: Arc<Tether>) -> Self {
        Self { inner, tether }
    }

    /// The node that this one passes for. It does not pass for a leaf, because Ballista's engine
    /// replaces whatever looks like a shuffle reader. It is then the leaf's parent, and has no
    /// metrics.
    fn disguise(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.inner).filter(|inner| !inner.children().is_empty())
    }
}

impl DisplayAs for TetheredExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.disguise() {
            Some(inner) => inner.fmt_as(format, f),
            None => f.write_str(self.name()),
        }
    }
}

impl ExecutionPlan for TetheredExec {
    fn name(&self) -> &str {
        self.disguise().map_or(Self::static_name(), |inner| inner.name())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(account) = self.tether.account.get().cloned() else {
            return internal_err!("a task's plan was executed before the task was admitted");
        };
        let batches = account.metering(|| self.inner.execute(partition, context))?;
        let state = (batches, Arc::clone(&self.tether));
        let batches = stream::try_unfold(state, move |(mut batches, tether)| {
            account.metered(async move {
                let next = tether.ended.run_until_cancelled(batches.try_next()).await;
                let batch = next.ok_or_else(|| exec_datafusion_err!("the task has ended"))??;
                Ok(batch.map(|batch| (batch, (batches, tether))))
            })
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        self.disguise()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.disguise().map_or_else(|| vec![&self.inner], |inner| inner.children())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.disguise()?.metrics()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        let inner = match (self.disguise(), &children[..]) {
            (Some(_), _) => Arc::clone(&self.inner).replace_children(children, options)?,
            (None, [leaf]) => Arc::clone(leaf),
            (None, _) => return internal_err!("{} has one child", self.name()),
        };
        Ok(Arc::new(Self::new(inner, Arc::clone(&self.tether))))
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.disguise().map_or(Ok(TreeNodeRecursion::Continue), |inner| inner.apply_expressions(f))
    }
}
