//! Skips a partial aggregation while it does not reduce the rows.
//!
//! The engine can pass rows on by itself, but it copies them twice. Here the keys, and most states,
//! are the very arrays that came in.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::logical_expr::GroupsAccumulator;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, evaluate_group_by};
use memctx::aggregate::Stats;

use super::input::evaluate_where;
use super::native::Native;

/// When the engine has failed to reduce some rows, this many times as many skip it before its next
/// try.
const ROWS_SKIPPED_PER_ROW: u64 = 32;

pub(super) struct Bypass {
    node: Arc<AggregateExec>,
    /// These only convert rows to states, and hold no groups.
    converters: Vec<Box<dyn GroupsAccumulator>>,
    rows_left: u64,
}

impl Bypass {
    /// `None` unless each row of the node's input can cheaply become one row of its output.
    pub(super) fn new(node: &Arc<AggregateExec>) -> Result<Option<Self>> {
        let all = node.aggr_expr();
        let converts =
            all.iter().all(|it| Native::of(it).is_some() && it.groups_accumulator_supported());
        if *node.mode() != AggregateMode::Partial
            || node.group_expr().has_grouping_set()
            || !converts
        {
            return Ok(None);
        }
        let converters =
            all.iter().map(|it| it.create_groups_accumulator()).collect::<Result<_>>()?;
        Ok(Some(Self { node: Arc::clone(node), converters, rows_left: 0 }))
    }

    pub(super) fn is_open(&self) -> bool {
        self.rows_left > 0
    }

    /// Opens the bypass if the engine has given out over four groups for every five rows.
    pub(super) fn open_if_unreduced(&mut self, engine: Stats) {
        if engine.groups() > engine.rows() / 5 * 4 {
            self.rows_left = engine.rows().saturating_mul(ROWS_SKIPPED_PER_ROW);
        }
    }

    /// The rows of `batch` as partial states.
    pub(super) fn convert(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        self.rows_left = self.rows_left.saturating_sub(batch.num_rows() as u64);
        let mut columns = evaluate_group_by(self.node.group_expr(), batch)?.concat();
        let aggregates = self.node.aggr_expr().iter().zip(self.node.filter_expr());
        for ((aggregate, filter), converter) in aggregates.zip(&self.converters) {
            let filter = filter.as_ref().map(|it| evaluate_where(it, None, batch)).transpose()?;
            let filter = filter.as_deref().map(as_boolean_array).transpose()?;
            let arguments = aggregate.expressions();
            let arguments = arguments.iter().map(|it| evaluate_where(it, filter, batch));
            columns.extend(
                converter.convert_to_state(&arguments.collect::<Result<Vec<_>>>()?, filter)?,
            );
        }
        Ok(RecordBatch::try_new(self.node.schema(), columns)?)
    }
}
