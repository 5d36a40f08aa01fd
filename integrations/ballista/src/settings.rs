//! Fits a job's settings to one task and to this executor's budget.

use std::sync::Arc;

use ballista_core::config::{
    BALLISTA_CLIENT_INITIAL_STREAM_WINDOW_SIZE, BALLISTA_SHUFFLE_READER_MAX_BYTES_IN_FLIGHT,
};
use ballista_core::extension::SessionConfigExt;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

/// The readers of shuffles together fetch ahead about the jobs' limit divided by this. Ballista's
/// default is 48 MiB for each partition of each reader, whatever memory there is.
const READ_AHEAD_SHARE: usize = 16;

/// Batches are shortened until one fits in the read-ahead with rows of this size, because a merge
/// holds one or two from each of its inputs and cannot spill them.
const WIDE_ROW: usize = 1 << 10;
/// Shorter batches would cost more time than their memory is worth.
const FEWEST_ROWS: usize = 1024;

/// HTTP/2's own default. With a smaller window a transfer would crawl.
const SMALLEST_WINDOW: usize = 64 << 10;

/// The bytes that one partition of a reader in `plan` may fetch ahead, where jobs have `limit`
/// bytes and up to `vcores` tasks run at once.
pub(crate) fn read_ahead(plan: &Arc<dyn ExecutionPlan>, limit: usize, vcores: usize) -> usize {
    fn sources(node: &Arc<dyn ExecutionPlan>) -> usize {
        match node.children()[..] {
            [] => node.output_partitioning().partition_count(),
            ref children => children.iter().copied().map(sources).sum(),
        }
    }
    limit / READ_AHEAD_SHARE / sources(plan).max(vcores)
}

/// The same context, with settings for running `plan`.
pub(crate) fn fitted(
    context: &TaskContext,
    plan: &Arc<dyn ExecutionPlan>,
    read_ahead: usize,
) -> TaskContext {
    let asked_for = context.session_config().ballista_config();
    let in_flight = asked_for.shuffle_reader_max_bytes_in_flight().min(read_ahead as u64);
    // The window is what a connection buffers for a reader that is busy. A power of two lets more
    // tasks share a connection, which is kept under its settings.
    let window = (asked_for.grpc_client_initial_stream_window_size() as usize)
        .min(1 << read_ahead.max(SMALLEST_WINDOW).ilog2());
    let rows = context.session_config().batch_size().min(FEWEST_ROWS.max(read_ahead / WIDE_ROW));
    let config = (context.session_config().clone())
        // The user's own config producer may have left Ballista's settings out.
        .with_option_extension(asked_for)
        // A sort divides its memory by this number, and a task has only some of the job's
        // partitions.
        .with_target_partitions(widest(plan).max(1))
        .with_batch_size(rows)
        .set_u64(BALLISTA_SHUFFLE_READER_MAX_BYTES_IN_FLIGHT, in_flight)
        .set_usize(BALLISTA_CLIENT_INITIAL_STREAM_WINDOW_SIZE, window);

    TaskContext::new(
        context.task_id(),
        context.session_id(),
        config,
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    )
}

/// The most partitions that any node has.
fn widest(node: &Arc<dyn ExecutionPlan>) -> usize {
    let own = node.output_partitioning().partition_count();
    node.children().into_iter().map(widest).fold(own, usize::max)
}
