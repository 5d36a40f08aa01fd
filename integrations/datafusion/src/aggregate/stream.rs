//! Drives one partition: pulls its input, pushes that to the engine, and gives out the engine's
//! batches.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, Gauge, MetricBuilder, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ExecutionPlanProperties, ReplaceChildrenOptions,
};
use futures::{TryStreamExt, stream};
use futures_timer::Delay;
use memctx::{Bump, Root};
use tokio::task;

use super::bypass::Bypass;
use super::input::Evaluated;
use super::operator::{Operator, Step};
use super::query::{Query, Rows};
use crate::patience::Patience;

/// The engine's batches are joined until they have this many bytes, or half the rows of a full
/// batch. So a small result comes as one batch, after the engine has freed its memory for the next
/// operator.
const GATHERED_BYTES: usize = 512 << 10;

pub(super) fn execute(
    node: &Arc<AggregateExec>,
    query: &Arc<Query>,
    partition: usize,
    context: Arc<TaskContext>,
    metrics: &ExecutionPlanMetricsSet,
) -> Result<SendableRecordBatchStream> {
    let partitions = node.input().output_partitioning().partition_count();
    let driver = Driver {
        input: Some(node.input().execute(partition, Arc::clone(&context))?),
        operator: Operator::new(Arc::clone(query), &context, partition, partitions),
        batch_size: context.session_config().batch_size().clamp(1, query.most_rows()),
        bypass: Bypass::new(node)?,
        pending: None,
        from: 0,
        gathered: Vec::new(),
        lacks_totals: node.group_expr().has_grouping_set(),
        patience: Patience::default(),
        metrics: Metrics::new(metrics, partition),
        node: Arc::clone(node),
        query: Arc::clone(query),
        context,
    };
    // The driver, and with it all its memory, is dropped at the end of the stream or at an error.
    let batches = stream::try_unfold(driver, |mut driver| async move {
        let batch = driver.next_batch().await;
        driver.metrics.update(&driver.operator);
        Ok(batch?.map(|batch| (batch.record_output(&driver.metrics.baseline), driver)))
    });
    Ok(Box::pin(RecordBatchStreamAdapter::new(node.schema(), futures::StreamExt::fuse(batches))))
}

struct Driver {
    node: Arc<AggregateExec>,
    query: Arc<Query>,
    context: Arc<TaskContext>,
    operator: Operator,
    bypass: Option<Bypass>,
    /// `None` once it has ended.
    input: Option<SendableRecordBatchStream>,
    /// The batch that is being pushed, and the next row of it for the last of its grouping sets.
    pending: Option<Rows>,
    from: usize,
    batch_size: usize,
    /// Output that is too little for a batch so far.
    gathered: Vec<RecordBatch>,
    /// Whether the node has grouping sets and has had no row. A grand total has a row even then.
    lacks_totals: bool,
    patience: Patience,
    metrics: Metrics,
}

impl Driver {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            task::coop::consume_budget().await;
            let timer = self.metrics.baseline.elapsed_compute().clone();
            let timer = timer.timer();
            match self.operator.next_batch(self.batch_size - self.gathered_rows())? {
                Step::Done(Some(batch)) if batch.is_empty() => {
                    timer.done();
                    task::yield_now().await;
                }
                Step::Done(Some(batch)) => {
                    self.patience = Patience::default();
                    self.gathered.push(self.query.output(batch)?);
                    let bytes = self.gathered.iter().map(RecordBatch::get_array_memory_size);
                    if self.gathered_rows() >= self.batch_size / 2
                        || bytes.sum::<usize>() >= GATHERED_BYTES
                    {
                        return self.take_gathered().map(Some);
                    }
                }
                Step::Done(None) if !self.gathered.is_empty() => {
                    return self.take_gathered().map(Some);
                }
                Step::Done(None) if self.pending.is_some() => {
                    let step = self.push()?;
                    timer.done();
                    if let Step::Short = step {
                        self.wait_for_memory().await?;
                    }
                }
                Step::Done(None) if self.input.is_some() => {
                    timer.done();
                    if let Some(states) = self.pull().await? {
                        return Ok(Some(states));
                    }
                }
                Step::Done(None) => return self.totals_of_no_rows().await,
                Step::Short => {
                    timer.done();
                    self.wait_for_memory().await?;
                }
            }
        }
    }

    fn gathered_rows(&self) -> usize {
        self.gathered.iter().map(RecordBatch::num_rows).sum()
    }

    fn take_gathered(&mut self) -> Result<RecordBatch> {
        Ok(concat_batches(&self.node.schema(), &std::mem::take(&mut self.gathered))?)
    }

    /// Takes the next batch of input, and returns it as states if it bypasses the engine.
    async fn pull(&mut self) -> Result<Option<RecordBatch>> {
        let Some(input) = &mut self.input else { return Ok(None) };
        if let Some(bypass) = &mut self.bypass {
            if bypass.is_open() {
                self.operator.close();
            } else {
                bypass.open_if_unreduced(self.operator.stats());
                if bypass.is_open() {
                    // The groups that the engine still holds are given out before it is closed.
                    self.operator.end_input();
                    return Ok(None);
                }
            }
        }
        match input.try_next().await? {
            Some(batch) if batch.num_rows() == 0 => {}
            Some(batch) => {
                let _timer = self.metrics.baseline.elapsed_compute().timer();
                if let Some(bypass) = self.bypass.as_mut().filter(|bypass| bypass.is_open()) {
                    return bypass.convert(&batch).map(Some);
                }
                let rows = self.pending.insert(self.query.evaluate(&batch)?);
                let size = |columns: &Vec<_>| columns.iter().map(Evaluated::largest_row).sum();
                self.operator.allow_for(|| {
                    rows.keys.iter().map(size).max().unwrap_or(0_usize) + size(&rows.inputs)
                });
                self.lacks_totals = false;
            }
            None => {
                self.input = None;
                self.operator.end_input();
            }
        }
        Ok(None)
    }

    /// Pushes some of the pending rows.
    fn push(&mut self) -> Result<Step<()>> {
        let Some(rows) = &mut self.pending else { return Ok(Step::Done(())) };
        let (keys, before) = (rows.keys.last().into_iter().flatten(), self.from);
        let arena = Root::new("columns", Bump::new());
        let columns =
            Vec::from_iter(keys.chain(&rows.inputs).map(|it| it.column(rows.len, &arena)));
        let step = self.operator.push(&columns, &mut self.from)?;
        if self.from > before {
            self.patience = Patience::default();
        }
        if self.from == rows.len {
            rows.keys.pop();
            self.from = 0;
            self.pending.take_if(|rows| rows.keys.is_empty());
        }
        Ok(step)
    }

    async fn wait_for_memory(&mut self) -> Result<()> {
        match self.patience.next_pause() {
            Some(pause) if self.operator.make_room(&mut self.patience) => {
                Delay::new(pause).await;
                Ok(())
            }
            _ => Err(self.operator.exhausted("others hold the memory that it needs to go on")),
        }
    }

    /// The rows that grouping sets have for an empty input, which DataFusion's own node provides.
    async fn totals_of_no_rows(&mut self) -> Result<Option<RecordBatch>> {
        if !std::mem::take(&mut self.lacks_totals) {
            return Ok(None);
        }
        let nothing = Arc::new(EmptyExec::new(self.node.input().schema()));
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
        let node = Arc::clone(&self.node).replace_children(vec![nothing], options)?;
        let batches: Vec<_> = node.execute(0, Arc::clone(&self.context))?.try_collect().await?;
        let totals = concat_batches(&node.schema(), &batches)?;
        Ok(Some(totals).filter(|totals| totals.num_rows() > 0))
    }
}

struct Metrics {
    baseline: BaselineMetrics,
    spill_count: Count,
    spilled_bytes: Count,
    peak: Gauge,
}

impl Metrics {
    fn new(set: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        Self {
            baseline: BaselineMetrics::new(set, partition),
            spill_count: MetricBuilder::new(set).spill_count(partition),
            spilled_bytes: MetricBuilder::new(set).spilled_bytes(partition),
            peak: MetricBuilder::new(set).peak_memory_usage("peak_mem_used", partition),
        }
    }

    fn update(&self, operator: &Operator) {
        let stats = operator.stats();
        let raise = |count: &Count, to: u64| count.add((to as usize).saturating_sub(count.value()));
        raise(&self.spill_count, stats.spills());
        raise(&self.spilled_bytes, stats.spilled_bytes());
        self.peak.set_max(stats.peak());
    }
}
