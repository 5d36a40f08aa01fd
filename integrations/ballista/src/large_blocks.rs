//! Reads the large blocks of a shuffle a batch at a time.
//!
//! A block is what one task wrote for one partition of the next stage. Ballista's reader loads each
//! block that is on another executor whole, however large it is. So such blocks are taken off its
//! list, and are streamed through Ballista's client instead, as its reader of sorted shuffles does.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ballista_core::client_pool::BallistaClientPool;
use ballista_core::error::BallistaError;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::extension::{BallistaConfigGrpcEndpoint, SessionConfigExt};
use ballista_core::serde::scheduler::PartitionLocation;
use ballista_core::utils::GrpcClientConfig;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};

use crate::connections::Connections;
use crate::resume::resuming;

/// Ballista's faster transport sends a file in pieces of 8 MiB, and the receiver can hold two. With
/// less room than that, a block comes as Arrow Flight's batches.
const ROOM_FOR_RAW_PIECES: usize = 16 << 20;

/// Has each reader of `plan` stream the blocks that are over `room` bytes and are not in
/// `work_dir`.
pub(crate) fn stream_in(
    plan: Arc<dyn ExecutionPlan>,
    room: usize,
    work_dir: &str,
    connections: &Arc<Connections>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let is_large = |block: &mut PartitionLocation| {
        block.partition_stats.num_bytes().is_some_and(|bytes| bytes > room as u64)
            && !block.path(work_dir).is_ok_and(|path| path.exists())
    };
    plan.transform_up(|node| {
        let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() else {
            return Ok(Transformed::no(node));
        };
        let mut reader = reader.with_work_dir(work_dir.to_owned());
        let take_large = |blocks: &mut Vec<_>| Vec::from_iter(blocks.extract_if(.., is_large));
        let blocks = Vec::from_iter(reader.partition.iter_mut().map(take_large));
        if blocks.iter().all(Vec::is_empty) {
            return Ok(Transformed::no(node));
        }
        Ok(Transformed::yes(Arc::new(LargeBlocksExec {
            blocks,
            is_broadcast: reader.broadcast,
            reader: Arc::new(reader),
            as_batches: room < ROOM_FOR_RAW_PIECES,
            connections: Arc::clone(connections),
        })))
    })
    .data()
}

/// Gives the rows of `reader`, and then those of `blocks`. It has no metrics, because the scheduler
/// matches those to the nodes of its own plan by position.
#[derive(Clone, Debug)]
struct LargeBlocksExec {
    reader: Arc<dyn ExecutionPlan>,
    /// One list for each partition, or a single one for all of them if `is_broadcast`.
    blocks: Vec<Vec<PartitionLocation>>,
    is_broadcast: bool,
    as_batches: bool,
    connections: Arc<Connections>,
}

impl DisplayAs for LargeBlocksExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (blocks, transport) =
            (self.blocks.iter().flatten().count(), if self.as_batches { "batches" } else { "raw" });
        write!(f, "{}: blocks={blocks}, transport={transport}", self.name())
    }
}

impl ExecutionPlan for LargeBlocksExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let small = self.reader.execute(partition, Arc::clone(&context))?;
        let blocks = self.blocks[if self.is_broadcast { 0 } else { partition }].clone();
        let config = GrpcClientConfig::from(&context.session_config().ballista_config());
        let (retries, pause) =
            (config.io_retries_times, Duration::from_millis(config.io_retry_wait_time_ms));
        let source = Arc::new(Source {
            // The whole fetch is repeated, so the client need not repeat its request as well.
            config: GrpcClientConfig { io_retries_times: 1, ..config },
            endpoint: context.session_config().ballista_override_create_grpc_client_endpoint(),
            as_batches: self.as_batches
                || context.session_config().ballista_shuffle_reader_remote_prefer_flight(),
            connections: Arc::clone(&self.connections),
        });
        let large = stream::iter(blocks).flat_map(move |block| {
            let (source, wanted) = (Arc::clone(&source), block.clone());
            let open =
                move || Arc::clone(&source).fetch(wanted.clone()).try_flatten_stream().boxed();
            resuming(open, retries, pause).map_err(move |error| fetch_failed(&block, &error))
        });
        let schema = self.schema();
        let large = large.map(move |batch| with_types_of(&schema, &batch?));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), small.chain(large))))
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.reader]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [reader] = &children[..] else { return internal_err!("{} has one child", self.name()) };
        Ok(Arc::new(Self { reader: Arc::clone(reader), ..Arc::unwrap_or_clone(self) }))
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.reader.properties()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}

/// How blocks are fetched for one job.
struct Source {
    config: GrpcClientConfig,
    endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    as_batches: bool,
    connections: Arc<Connections>,
}

impl Source {
    async fn fetch(
        self: Arc<Self>,
        block: PartitionLocation,
    ) -> Result<impl Stream<Item = Result<RecordBatch>>> {
        let (holder, endpoint) = (&block.executor_meta, self.endpoint.clone());
        let connection =
            self.connections.acquire(&holder.host, holder.port, &self.config, endpoint);
        let mut client = connection.await.map_err(BallistaError::into_datafusion)?;
        let (id, file, layout) = (&block.partition_id, block.file_id, block.layout());
        match client.fetch_partition(&holder.id, id, file, layout, self.as_batches).await {
            // The stream keeps the connection to itself. Streams that are not being read could
            // otherwise fill a shared connection's window, and stall the one that is.
            Ok(batches) => Ok(batches.inspect(move |_| {
                let _held = &client;
            })),
            Err(error) => {
                client.discard();
                Err(error.into_datafusion())
            }
        }
    }
}

/// Ballista's Flight server expands dictionaries, so they are encoded again. Other columns are not
/// copied.
fn with_types_of(schema: &SchemaRef, batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = (batch.columns().iter().zip(schema.fields()))
        .map(|(column, field)| cast(column, field.data_type()));
    let columns = columns.collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

/// The error that tells the scheduler which block is lost, so that it can have it written again.
fn fetch_failed(block: &PartitionLocation, error: &DataFusionError) -> DataFusionError {
    let (holder, id) = (block.executor_meta.id.clone(), &block.partition_id);
    BallistaError::FetchFailed(holder, id.stage_id, id.partition_id, error.to_string())
        .into_datafusion()
}
