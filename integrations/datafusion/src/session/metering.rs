//! Charges a query for what its tasks allocate, when `Metered` is the global allocator.

use std::any::Any;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::Result;
use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::FutureExt;
use futures::future::BoxFuture;
use memctx::{Account, Metered, unmetered};

use super::local_files;
use crate::copy;

pub(super) static IS_ON: LazyLock<bool> = LazyLock::new(Metered::is_installed);

/// Prepares `runtime` for the plans of a [`Ticket`](crate::Ticket), if [`Metered`] is the global
/// allocator.
///
/// A plan is then also charged for the tasks that DataFusion spawns for it, and for what it reads
/// from local Parquet files. A scan finds its files' store when it is planned, so call this first.
/// A second call would have reads charged twice, and [`session_from`](crate::session_from) makes
/// one by itself.
pub fn metered_runtime(runtime: Arc<RuntimeEnv>) -> Arc<RuntimeEnv> {
    if !*IS_ON {
        return runtime;
    }
    // A process has one tracer. It is either this one already, or the host's, which is left in
    // place.
    let _ = set_join_set_tracer(&InheritAccount);
    Arc::new(local_files::charging_reads(&runtime))
}

/// Has each task that DataFusion spawns metered to the account of the task that spawned it.
struct InheritAccount;

type Output = Box<dyn Any + Send>;

impl JoinSetTracer for InheritAccount {
    fn trace_future(&self, task: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        match Account::current() {
            Some(account) => account.metered(task).boxed(),
            None => task,
        }
    }

    fn trace_block(
        &self,
        task: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        match Account::current() {
            Some(account) => Box::new(move || account.metering(task)),
            None => task,
        }
    }
}

/// Makes a batch of the result the caller's own. Metered memory stays charged until it is freed, so
/// a result that is collected, or kept as a table, would otherwise use up the server's limit.
pub(super) fn hand_over(batch: RecordBatch) -> Result<RecordBatch> {
    if !*IS_ON {
        return Ok(batch);
    }
    unmetered(|| {
        let columns = batch.columns().iter().map(copy::deep).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)
    })
}
