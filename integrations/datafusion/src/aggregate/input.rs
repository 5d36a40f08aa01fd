//! The columns that the aggregates read, and their values for one batch.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, BooleanArray, RecordBatch};
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::expressions::Column as ColumnExpr;
use memctx::aggregate::columns::{Column, Type};
use memctx::{Bump, Context};

use super::layout;

pub(super) type Expr = Arc<dyn PhysicalExpr>;

/// A column of the engine's input, other than a key.
#[derive(Debug, PartialEq)]
pub(super) struct Input {
    /// One expression, or for an opaque column all that a wrapped accumulator reads.
    pub(super) exprs: Vec<Expr>,
    pub(super) engine_type: Type,
    /// The earlier input that is the aggregate's `FILTER`.
    pub(super) filter: Option<usize>,
}

/// Evaluates each of `inputs`.
pub(super) fn evaluate(inputs: &[Input], batch: &RecordBatch) -> Result<Vec<Evaluated>> {
    let mut all: Vec<Vec<ArrayRef>> = Vec::with_capacity(inputs.len());
    for input in inputs {
        let filter = input.filter.map(|at| as_boolean_array(&all[at][0])).transpose()?;
        let arrays = input.exprs.iter().map(|expr| evaluate_where(expr, filter, batch));
        all.push(arrays.collect::<Result<_>>()?);
    }
    let evaluated = inputs.iter().zip(all).map(|(input, arrays)| match &input.engine_type {
        Type::Opaque => Evaluated::Opaque(arrays),
        // Floats that are read as integers are those of a minimum or a maximum.
        of @ (Type::I32 | Type::I64) => {
            Evaluated::Array(layout::flip_negative_floats(&arrays[0]).to_data(), of.clone())
        }
        of => Evaluated::Array(arrays[0].to_data(), of.clone()),
    });
    Ok(evaluated.collect())
}

/// An expression is not computed for the rows that a filter leaves out, since it may fail for them.
pub(super) fn evaluate_where(
    expr: &Expr,
    filter: Option<&BooleanArray>,
    batch: &RecordBatch,
) -> Result<ArrayRef> {
    let values = match filter {
        Some(filter) if !expr.is::<ColumnExpr>() => expr.evaluate_selection(batch, filter)?,
        _ => expr.evaluate(batch)?,
    };
    values.into_array(batch.num_rows())
}

/// The values of a key or an input for one batch.
pub(super) enum Evaluated {
    Array(ArrayData, Type),
    Opaque(Vec<ArrayRef>),
}

impl Evaluated {
    pub(super) fn column<'a>(&'a self, rows: usize, arena: &'a Context<Bump>) -> Column<'a> {
        match self {
            Self::Array(data, of) => layout::column(data, of, arena),
            Self::Opaque(arrays) => Column::opaque(arrays, rows),
        }
    }

    /// At least the bytes of the largest row, apart from values of a fixed size.
    pub(super) fn largest_row(&self) -> usize {
        match self {
            Self::Array(data, _) => layout::largest_value(data),
            Self::Opaque(arrays) => {
                arrays.iter().map(|array| layout::largest_value(&array.to_data())).sum()
            }
        }
    }
}
