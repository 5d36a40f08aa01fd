//! Which of DataFusion's aggregates the engine computes with its own functions.

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::functions_aggregate::array_agg::ArrayAgg;
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::bool_and_or::{BoolAnd, BoolOr};
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::stddev::{Stddev, StddevPop};
use datafusion::functions_aggregate::string_agg::StringAgg;
use datafusion::functions_aggregate::sum::Sum;
use datafusion::functions_aggregate::variance::{VariancePopulation, VarianceSample};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::expressions::{CastExpr, Literal};
use memctx::aggregate::columns::{Function, Type};

use super::input::Expr;
use super::layout::{bitwise_type, engine_type, flat_type};

/// An aggregate whose partial states in the engine are laid out as DataFusion's are.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Native {
    Count,
    CountDistinct,
    Sum,
    /// A count and a sum. DataFusion divides them, by its own rules for each type.
    Mean,
    Min,
    Max,
    Variance {
        of_sample: bool,
        takes_root: bool,
    },
    List,
    Concat(String),
}

impl Native {
    /// Recognises an aggregate by its Rust type, since a user's may have the name of a built-in
    /// one.
    pub(super) fn of(aggregate: &AggregateFunctionExpr) -> Option<Self> {
        let (function, arguments) = (aggregate.fun().inner(), aggregate.expressions());
        let variance = |of_sample, takes_root| Self::Variance { of_sample, takes_root };
        Some(match &arguments[..] {
            _ if !aggregate.order_bys().is_empty() => return None,
            [_] if function.is::<Min>() || function.is::<BoolAnd>() => Self::Min,
            [_] if function.is::<Max>() || function.is::<BoolOr>() => Self::Max,
            [_] if function.is::<Count>() && aggregate.is_distinct() => Self::CountDistinct,
            _ if aggregate.is_distinct() => return None,
            [_] if function.is::<Count>() => Self::Count,
            [_] if function.is::<Sum>() => Self::Sum,
            [_] if function.is::<Avg>() && aggregate.groups_accumulator_supported() => Self::Mean,
            [_] if function.is::<VarianceSample>() => variance(true, false),
            [_] if function.is::<VariancePopulation>() => variance(false, false),
            [_] if function.is::<Stddev>() => variance(true, true),
            [_] if function.is::<StddevPop>() => variance(false, true),
            [_] if function.is::<ArrayAgg>() && !aggregate.ignore_nulls() => Self::List,
            [_, separator] if function.is::<StringAgg>() => {
                let separator = separator.downcast_ref::<Literal>()?.value().try_as_str()?;
                Self::Concat(separator.unwrap_or_default().to_owned())
            }
            _ => return None,
        })
    }

    /// The type of the values that the engine takes, if it can give these `states` from them.
    pub(super) fn value_type(&self, states: &[DataType]) -> Option<Type> {
        let last = states.last()?;
        let is_dictionary = |of: &DataType| matches!(of, DataType::Dictionary(..));
        match (self, last) {
            (Self::Count, _) => Some(Type::U64),
            (Self::Min | Self::Max, _) => bitwise_type(last).filter(|_| !is_dictionary(last)),
            (Self::Sum | Self::Mean, _) => flat_type(last)
                .filter(|sum| matches!(sum, Type::I64 | Type::U64 | Type::I128 | Type::F64)),
            (Self::List | Self::CountDistinct, DataType::List(item)) => {
                // DataFusion tells apart floats that the engine takes as equal, such as NaNs.
                let is_unsure = *self == Self::CountDistinct && item.data_type().is_floating();
                flat_type(item.data_type())
                    .filter(|_| !is_unsure && !is_dictionary(item.data_type()))
            }
            (Self::List | Self::CountDistinct, _) => None,
            _ => flat_type(last),
        }
    }

    /// The type in which the engine reads one of the states. Its counts are unsigned.
    pub(super) fn state_type(&self, state: &DataType) -> Option<Type> {
        match self {
            Self::Count => Some(Type::U64),
            Self::Min | Self::Max => bitwise_type(state),
            _ => engine_type(state),
        }
    }

    /// The expression that the engine should read in place of `argument`, and its type, unless the
    /// engine cannot read it as `values`.
    pub(super) fn input(
        &self,
        argument: &Expr,
        values: &Type,
        schema: &Schema,
    ) -> Option<(Expr, Type)> {
        let data_type = argument.data_type(schema).ok()?;
        if let (Self::Sum, Some(cast)) = (self, argument.downcast_ref::<CastExpr>()) {
            // DataFusion widens integers before it sums them, which the engine does as it goes.
            let narrow = cast.expr().data_type(schema).ok()?;
            let is_widened = (narrow.is_signed_integer() && data_type == DataType::Int64)
                || (narrow.is_unsigned_integer() && data_type == DataType::UInt64);
            if is_widened {
                return Some((Expr::clone(cast.expr()), flat_type(&narrow)?));
            }
        }
        let found = match self {
            Self::Count => flat_type(&data_type),
            Self::Min | Self::Max if data_type.is_floating() => bitwise_type(&data_type),
            _ => flat_type(&data_type).filter(|found| found == values),
        }?;
        Some((Expr::clone(argument), found))
    }

    /// The engine's functions over `column`, whose outputs are in the order of DataFusion's states.
    pub(super) fn functions(&self, column: usize) -> Vec<Function> {
        vec![match self {
            Self::Mean => return vec![Function::count(column), Function::wrapping_sum(column)],
            Self::Count => Function::count(column),
            Self::CountDistinct => Function::count_distinct(column),
            Self::Sum => Function::wrapping_sum(column),
            Self::Min => Function::min(column),
            Self::Max => Function::max(column),
            Self::Variance { of_sample: true, .. } => Function::variance(column),
            Self::Variance { of_sample: false, .. } => Function::population_variance(column),
            Self::List => Function::list(column),
            Self::Concat(separator) => Function::concat(column, separator),
        }]
    }
}
