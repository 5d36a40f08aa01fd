//! An `AggregateExec` as a query for the engine, and the engine's output as that node's.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Float64Type, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateInputMode, AggregateOutputMode, PhysicalGroupBy, aggregate_expressions,
    evaluate_group_by,
};
use datafusion::physical_plan::expressions::Literal;
use memctx::aggregate::columns::{Array, Batch, Function, GroupBy, Type};

use super::input::{self, Evaluated, Expr, Input};
use super::keys::Key;
use super::layout;
use super::native::Native;
use super::wrapped::{self, Wrapped};

/// What all the partitions of a node share.
#[derive(Debug)]
pub(super) struct Query {
    pub(super) group_by: GroupBy,
    pub(super) gives_states: bool,
    grouping: PhysicalGroupBy,
    keys: Vec<Key>,
    inputs: Vec<Input>,
    aggregates: Vec<Aggregate>,
    schema: SchemaRef,
}

#[derive(Debug)]
struct Aggregate {
    expr: Arc<AggregateFunctionExpr>,
    states: Vec<DataType>,
    /// `None` if DataFusion's accumulator is wrapped.
    native: Option<Native>,
}

/// A batch of input, as the engine takes it.
pub(super) struct Rows {
    pub(super) len: usize,
    /// The keys for each grouping set that is still to be pushed.
    pub(super) keys: Vec<Vec<Evaluated>>,
    pub(super) inputs: Vec<Evaluated>,
}

impl Query {
    /// `None` if a key or a state has a type that cannot be written to a spill file.
    pub(super) fn new(node: &AggregateExec) -> Result<Option<Self>> {
        let (grouping, schema) = (node.group_expr().clone(), node.schema());
        let key_fields = &schema.fields()[..grouping.num_group_exprs()];
        let keys: Option<Vec<_>> = key_fields.iter().map(|key| Key::new(key.data_type())).collect();
        let Some(keys) = keys else { return Ok(None) };

        let mut plan = Translation {
            takes_states: node.mode().input_mode() == AggregateInputMode::Partial,
            schema: &node.input().schema(),
            keys: keys.len(),
            types: keys.iter().map(Key::engine_type).collect(),
            inputs: Vec::new(),
            functions: Vec::new(),
        };
        let arguments = aggregate_expressions(node.aggr_expr(), node.mode(), keys.len())?;
        let mut aggregates = Vec::new();
        for (at, (expr, arguments)) in node.aggr_expr().iter().zip(arguments).enumerate() {
            let states =
                Vec::from_iter(expr.state_fields()?.iter().map(|it| it.data_type().clone()));
            let filter = plan.add_filter(node.filter_expr()[at].as_ref());
            let native = Native::of(expr)
                .filter(|native| plan.add_native(native, &states, &arguments, filter).is_some());
            if native.is_none() {
                let Some(wrapped) = Wrapped::new(expr, &states) else { return Ok(None) };
                plan.add_wrapped(wrapped, arguments, filter);
            }
            aggregates.push(Aggregate { expr: Arc::clone(expr), states, native });
        }

        let Translation { takes_states, types, inputs, functions, .. } = plan;
        let group_by = (0..keys.len()).fold(GroupBy::new(types), GroupBy::key);
        let group_by = functions.into_iter().fold(group_by, GroupBy::aggregate);
        Ok(Some(Self {
            group_by: if takes_states { group_by.merge_states() } else { group_by },
            gives_states: node.mode().output_mode() == AggregateOutputMode::Partial,
            grouping,
            keys,
            inputs,
            aggregates,
            schema,
        }))
    }

    /// Whether the state of one group may grow with its rows.
    pub(super) fn has_growing_states(&self) -> bool {
        let grows =
            |it: &Aggregate| matches!(it.native, None | Some(Native::List | Native::Concat(_)));
        self.aggregates.iter().any(grows)
    }

    /// The most rows that a batch of output can have.
    pub(super) fn most_rows(&self) -> usize {
        let fields = self.schema.fields().iter();
        fields.map(|field| layout::most_rows(field.data_type())).min().unwrap_or(usize::MAX)
    }

    pub(super) fn evaluate(&self, batch: &RecordBatch) -> Result<Rows> {
        let encode = |(key, values): (&Key, &ArrayRef)| {
            Ok(Evaluated::Array(key.encode(values)?, key.engine_type()))
        };
        let sets = evaluate_group_by(&self.grouping, batch)?;
        let keys = sets.iter().map(|set| self.keys.iter().zip(set).map(encode).collect());
        Ok(Rows {
            len: batch.num_rows(),
            keys: keys.collect::<Result<_>>()?,
            inputs: input::evaluate(&self.inputs, batch)?,
        })
    }

    pub(super) fn output(&self, batch: Batch) -> Result<RecordBatch> {
        let mut arrays = batch.into_columns().into_iter();
        let mut next = || arrays.next().expect("the engine gives an array for each output");
        let mut columns =
            self.keys.iter().map(|key| key.decode(next())).collect::<Result<Vec<_>>>()?;
        for aggregate in &self.aggregates {
            match self.gives_states {
                true => columns.extend(aggregate.states(&mut next)?),
                false => columns.extend(aggregate.result(&mut next)?),
            }
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
    }
}

impl Aggregate {
    fn states(&self, mut next: impl FnMut() -> Array) -> Result<Vec<ArrayRef>> {
        let Some(native) = &self.native else { return wrapped::unpack(next()) };
        let states = self.states.iter().map(|state| layout::to_arrow(next(), state));
        let mut states = states.collect::<Result<Vec<_>>>()?;
        // For a group with no values, DataFusion has a NULL count in a mean, and an empty list in a
        // distinct count.
        match native {
            Native::Mean => states[0] = layout::with_nulls(&states[0], states[1].nulls().cloned())?,
            Native::CountDistinct => states[0] = layout::with_nulls(&states[0], None)?,
            Native::Min | Native::Max => states[0] = layout::flip_negative_floats(&states[0]),
            _ => {}
        }
        Ok(states)
    }

    /// Gives one array.
    fn result(&self, mut next: impl FnMut() -> Array) -> Result<Vec<ArrayRef>> {
        let result = match &self.native {
            None => return wrapped::unpack(next()),
            Some(Native::Min | Native::Max) => return self.states(next),
            Some(Native::Mean) => {
                let states = self.states(next)?;
                let groups = Vec::from_iter(0..states[0].len());
                let mut accumulator = self.expr.create_groups_accumulator()?;
                accumulator.merge_batch(&states, &groups, groups.len())?;
                accumulator.evaluate(EmitTo::All)?
            }
            Some(Native::Variance { takes_root: true, .. }) => {
                let variances = layout::to_arrow(next(), &DataType::Float64)?;
                Arc::new(variances.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::sqrt))
            }
            Some(_) => layout::to_arrow(next(), self.expr.field().data_type())?,
        };
        Ok(vec![result])
    }
}

/// The parts of a `GroupBy`, while aggregates are added to it.
///
/// A `GroupBy` always names the columns of the raw rows. Where the node takes rows, `types` are
/// therefore those of the keys and the `inputs`. Where it takes states, they are those of the
/// values that the states were made from.
struct Translation<'a> {
    takes_states: bool,
    schema: &'a Schema,
    keys: usize,
    types: Vec<Type>,
    inputs: Vec<Input>,
    functions: Vec<Function>,
}

impl Translation<'_> {
    /// Returns the number of the input. The filters were applied before any states were made.
    fn add_filter(&mut self, filter: Option<&Expr>) -> Option<usize> {
        let exprs = vec![Expr::clone(filter.filter(|_| !self.takes_states)?)];
        Some(self.add_rows(Input { exprs, engine_type: Type::Bool, filter: None }) - self.keys)
    }

    /// Adds nothing and returns `None` if the engine lacks a type for the aggregate.
    fn add_native(
        &mut self,
        native: &Native,
        states: &[DataType],
        arguments: &[Expr],
        filter: Option<usize>,
    ) -> Option<()> {
        let values = native.value_type(states)?;
        let is_constant =
            |expr: &Expr| expr.downcast_ref().is_some_and(|it: &Literal| !it.value().is_null());
        let functions = if self.takes_states {
            let inputs = arguments.iter().zip(states).map(|(expr, state)| {
                let (exprs, engine_type) = (vec![Expr::clone(expr)], native.state_type(state)?);
                Some(Input { exprs, engine_type, filter: None })
            });
            let inputs = inputs.collect::<Option<_>>()?;
            native.functions(self.add_states(values, inputs))
        } else if *native == Native::Count && is_constant(&arguments[0]) {
            vec![Function::count_rows()]
        } else {
            let (expr, engine_type) = native.input(&arguments[0], &values, self.schema)?;
            native.functions(self.add_rows(Input { exprs: vec![expr], engine_type, filter }))
        };
        functions.into_iter().for_each(|function| self.add_function(function, filter));
        Some(())
    }

    fn add_wrapped(&mut self, wrapped: Wrapped, exprs: Vec<Expr>, filter: Option<usize>) {
        let input = Input { exprs, engine_type: Type::Opaque, filter };
        let column = match self.takes_states {
            true => self.add_states(Type::Opaque, vec![input]),
            false => self.add_rows(input),
        };
        self.add_function(Function::custom(wrapped, [column]), filter);
    }

    fn add_function(&mut self, function: Function, filter: Option<usize>) {
        self.functions.push(match filter {
            Some(input) => function.filter(self.keys + input),
            None => function,
        });
    }

    /// Returns the column of `input`. Aggregates that read the same one also share their counts.
    fn add_rows(&mut self, input: Input) -> usize {
        let is_volatile =
            input.exprs.iter().any(datafusion::physical_expr_common::physical_expr::is_volatile);
        let known = self.inputs.iter().position(|known| !is_volatile && *known == input);
        known.map(|at| self.keys + at).unwrap_or_else(|| {
            self.types.push(input.engine_type.clone());
            self.inputs.push(input);
            self.types.len() - 1
        })
    }

    /// Returns the column of the `values` from which the `states` were made.
    fn add_states(&mut self, values: Type, states: Vec<Input>) -> usize {
        self.inputs.extend(states);
        self.types.push(values);
        self.types.len() - 1
    }
}
