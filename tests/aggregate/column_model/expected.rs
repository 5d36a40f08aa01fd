//! The right answers: a map from each key to its rows, and each function computed the plain way.

use std::cmp::Ordering;

use memctx::aggregate::columns::{Array, Batch, Type};

use super::{
    digest::State,
    hasher::Map,
    query::{Aggregate, Kind, Query},
    table::Table,
    value::{Value, integer_kind},
};

pub struct Expected<'a> {
    query: &'a Query,
    table: &'a Table,
    /// The rows of each group that has not come out yet.
    groups: Map<Vec<Value>, Vec<usize>>,
}

#[derive(Debug)]
enum Answer {
    Exactly(Value),
    /// A value that is equal to this one as a key, so that either zero will do.
    EqualTo(Value),
    /// A float, and how far rounding may take it.
    Near(f64, f64),
    Overflow,
}

impl<'a> Expected<'a> {
    pub fn new(query: &'a Query, table: &'a Table) -> Self {
        let mut groups = Map::<_, Vec<_>>::default();
        if query.keys.is_empty() {
            groups.insert(Vec::new(), Vec::new());
        }
        for row in 0..table.rows {
            let key = query.keys.iter().map(|&key| table.columns[key][row].as_key()).collect();
            groups.entry(key).or_default().push(row);
        }
        Self { query, table, groups }
    }

    /// How many groups have not come out yet.
    pub fn remaining(&self) -> usize {
        self.groups.len()
    }

    /// Whether some sum does not fit its type.
    pub fn overflows(&self) -> bool {
        self.query.aggregates.iter().filter(|sum| sum.kind == Kind::Sum).any(|sum| {
            self.groups.values().any(|rows| matches!(self.answer(sum, rows), Answer::Overflow))
        })
    }

    /// About the most bytes that one group's key and states take.
    pub fn largest_group(&self) -> usize {
        let size = |(key, rows): (&Vec<Value>, &Vec<usize>)| {
            let states = self.query.aggregates.iter().map(|aggregate| {
                let sizes =
                    rows.iter().map(|&row| self.table.columns[aggregate.column][row].size());
                match aggregate.kind {
                    Kind::List | Kind::Concat(_) => sizes.sum(),
                    _ => sizes.max().unwrap_or(0),
                }
            });
            states.chain(key.iter().map(Value::size)).sum()
        };
        self.groups.iter().map(size).max().unwrap_or(0)
    }

    /// Asserts that each group of a batch is right and has not come before.
    pub fn check(&mut self, batch: &Batch) {
        let Query { types, keys, aggregates } = self.query;
        let columns: Vec<_> = batch.columns().iter().map(Array::as_column).collect();
        let result_types = aggregates.iter().map(|one| result_type(one.kind, &types[one.column]));
        assert_eq!(
            Vec::from_iter(columns.iter().map(|column| column.data_type())),
            Vec::from_iter(keys.iter().map(|&key| types[key].clone()).chain(result_types))
        );
        for (array, column) in batch.columns().iter().zip(&columns) {
            assert_eq!(column.len(), batch.len());
            assert_eq!(array.validity().is_some(), (0..batch.len()).any(|row| column.is_null(row)));
        }

        let (key_columns, results) = columns.split_at(keys.len());
        for row in 0..batch.len() {
            let key: Vec<_> =
                key_columns.iter().map(|all| Value::read(all, row).as_key()).collect();
            let Some(rows) = self.groups.remove(&key) else {
                panic!("the key {key:?} is not in the input, or came twice")
            };
            for (aggregate, column) in aggregates.iter().zip(results) {
                let (answer, found) = (self.answer(aggregate, &rows), Value::read(column, row));
                assert!(
                    answer.allows(&found),
                    "{aggregate:?} of {key:?} is {found:?}, not {answer:?}"
                );
            }
        }
    }

    fn answer(&self, aggregate: &Aggregate, rows: &[usize]) -> Answer {
        use Answer::{EqualTo, Exactly, Near};
        let (&Aggregate { kind, column, filter }, columns) = (aggregate, &self.table.columns);
        let is_kept = |&row: &usize| filter.is_none_or(|at| columns[at][row] == Value::Bool(true));
        let rows = rows.iter().copied().filter(is_kept);
        let with_nulls = rows.clone().map(|row| &columns[column][row]);
        let values: Vec<_> = with_nulls.clone().filter(|value| !value.is_null()).collect();
        let (input, len) = (&self.query.types[column], values.len() as f64);
        let count = |count: usize| Exactly(Value::UInt(count as u128));
        let floats = || Vec::from_iter(values.iter().map(|value| value.as_f64()));
        // No order of plain additions has a greater error than this.
        let rounding = || len * f64::EPSILON * floats().iter().map(|x| x.abs()).sum::<f64>();
        match kind {
            Kind::CountRows => count(rows.count()),
            Kind::Count => count(values.len()),
            Kind::CountDistinct => {
                count(values.iter().map(|value| (value.as_key(), ())).collect::<Map<_, _>>().len())
            }
            Kind::Digest { second } => {
                let states =
                    rows.map(|row| State::of_row(&columns[column][row], &columns[second][row]));
                Exactly(Value::UInt(states.fold(State::EMPTY, State::then).hash.into()))
            }
            Kind::List if rows.count() > 0 => Exactly(Value::List(with_nulls.cloned().collect())),
            _ if values.is_empty() => Exactly(Value::Null),
            Kind::List => unreachable!("a list with values has rows"),
            Kind::Sum | Kind::WrappingSum if integer_kind(input).is_some() => {
                integer_sum(&values, &result_type(kind, input), kind == Kind::WrappingSum)
            }
            Kind::Sum | Kind::WrappingSum => Near(accurate_sum(&floats()), rounding()),
            Kind::CompensatedSum => {
                let sum = accurate_sum(&floats());
                Near(sum, 4.0 * f64::EPSILON * (sum.abs() + len * rounding()))
            }
            Kind::Mean => Near(accurate_sum(&floats()) / len, 4.0 * rounding() / len),
            Kind::Variance if values.len() == 1 => Exactly(Value::Null),
            Kind::Variance => variance(&floats(), len - 1.0),
            Kind::PopulationVariance => variance(&floats(), len),
            Kind::Min => EqualTo(values.into_iter().min_by(order).expect("there are some").clone()),
            Kind::Max => EqualTo(values.into_iter().max_by(order).expect("there are some").clone()),
            Kind::First => Exactly(values[0].clone()),
            Kind::Last => Exactly(values[values.len() - 1].clone()),
            Kind::Concat(separator) => {
                let strings: Vec<_> = values.iter().map(|value| value.as_bytes()).collect();
                Exactly(Value::Bytes(strings.join(separator.as_bytes()).into()))
            }
        }
    }
}

impl Answer {
    fn allows(&self, found: &Value) -> bool {
        match (self, found) {
            (Self::Exactly(value), _) => value.with_one_nan() == found.with_one_nan(),
            (Self::EqualTo(value), _) => value.as_key() == found.as_key(),
            (&Self::Near(number, error), Value::Float(_)) => match number.is_finite() {
                true => (found.as_f64() - number).abs() <= error,
                false => Value::float(number).as_key() == found.as_key(),
            },
            _ => false,
        }
    }
}

fn result_type(kind: Kind, input: &Type) -> Type {
    match kind {
        Kind::CountRows | Kind::Count | Kind::CountDistinct | Kind::Digest { .. } => Type::U64,
        Kind::Sum | Kind::WrappingSum => match integer_kind(input) {
            Some((128, _)) => input.clone(),
            Some((_, true)) => Type::I64,
            Some((_, false)) => Type::U64,
            None => Type::F64,
        },
        Kind::CompensatedSum | Kind::Mean | Kind::Variance | Kind::PopulationVariance => Type::F64,
        Kind::Min | Kind::Max | Kind::First | Kind::Last | Kind::Concat(_) => input.clone(),
        Kind::List => Type::List(Box::new(input.clone())),
    }
}

/// SQL's order, in which NaN is the greatest float.
fn order(a: &&Value, b: &&Value) -> Ordering {
    let Value::Float(_) = a else { return a.cmp(b) };
    let (a, b) = (a.as_f64(), b.as_f64());
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

fn integer_sum(values: &[&Value], result: &Type, wraps: bool) -> Answer {
    // The sum is `high * 2^128 + low`, which no input of a test can overflow.
    let sign = |value: &Value| -i64::from(matches!(value, Value::Int(..0)));
    let (low, high) = values.iter().fold((0u128, 0), |(low, high), value| {
        let (low, carry) = low.overflowing_add(value.as_bits());
        (low, high + i64::from(carry) + sign(value))
    });
    let sum = Value::integer(result, low);
    let fits = (sum.as_bits(), sign(&sum)) == (low, high);
    if fits || wraps { Answer::Exactly(sum) } else { Answer::Overflow }
}

/// Neumaier's summation.
fn accurate_sum(numbers: &[f64]) -> f64 {
    let (sum, lost) = numbers.iter().fold((0.0f64, 0.0), |(sum, lost), &number| {
        let (large, small) = if sum.abs() > number.abs() { (sum, number) } else { (number, sum) };
        (large + small, lost + (large - (large + small) + small))
    });
    if sum.is_finite() { sum + lost } else { sum }
}

/// The error that is allowed is far less than that of subtracting the square of the mean.
fn variance(numbers: &[f64], divisor: f64) -> Answer {
    let mean = accurate_sum(numbers) / numbers.len() as f64;
    let variance = numbers.iter().map(|number| (number - mean).powi(2)).sum::<f64>() / divisor;
    let drift = 4.0 * numbers.len() as f64 * f64::EPSILON * (mean.abs() + variance.sqrt());
    Answer::Near(variance, drift * (drift + 2.0 * variance.sqrt()))
}
