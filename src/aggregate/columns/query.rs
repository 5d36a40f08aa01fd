//! The description of a query: its input types, its keys and its aggregate functions.

use std::{fmt, sync::Arc};

use super::{Custom, Type};
use crate::aggregate::Builder;

/// A query: the types of its input columns, which of them are keys, and the aggregates to compute.
///
/// Columns are named by their number in the input, from zero. With no key there is exactly one
/// group, even for no rows. NULL keys are equal to each other, and to no value. The query is
/// checked when an operator is built from it.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBy {
    pub(super) types: Vec<Type>,
    pub(super) keys: Vec<usize>,
    pub(super) functions: Vec<Function>,
    /// Whether the input is partial states, as set by `merge_states`. `types` and the column
    /// numbers still describe the input of the first stage.
    pub(super) takes_states: bool,
}

impl GroupBy {
    /// Starts a query over columns of these types.
    pub fn new(types: impl IntoIterator<Item = Type>) -> Self {
        let types = types.into_iter().collect();
        Self { types, keys: Vec::new(), functions: Vec::new(), takes_states: false }
    }

    /// Adds a key, which may be of any type but a list or an opaque one.
    pub fn key(mut self, column: usize) -> Self {
        self.keys.push(column);
        self
    }

    /// Adds an aggregate.
    pub fn aggregate(mut self, function: Function) -> Self {
        self.functions.push(function);
        self
    }

    /// Makes this the later stage of the query, whose input is what a
    /// [`PartialAggregator`](super::PartialAggregator) gives: the keys, and then each aggregate's
    /// states.
    ///
    /// The first stage has already applied the filters. If the order of rows matters to an
    /// aggregate, the states of each key must arrive in the order of the rows that they came from.
    pub fn merge_states(mut self) -> Self {
        self.takes_states = true;
        self
    }

    /// Returns a builder of operators for the query. Finish with [`build`](Builder#method.build-1)
    /// or [`build_partial`](Builder::build_partial).
    pub fn builder(&self) -> Builder<(), Self> {
        Builder::new(self.clone())
    }

    /// Whether the two queries save their groups in the same form, so that their operators can be
    /// combined.
    pub(super) fn equals(&self, other: &Self) -> bool {
        fn parts(function: &Function) -> (&FunctionKind, &[usize], Option<usize>) {
            (&function.kind, &function.inputs, function.filter)
        }
        (&self.types, &self.keys, self.takes_states)
            == (&other.types, &other.keys, other.takes_states)
            && self.functions.iter().map(parts).eq(other.functions.iter().map(parts))
    }
}

/// An aggregate function, with the column that it reads.
///
/// As in SQL, NULL inputs are skipped, except that a list keeps them. For a group with no input, a
/// count is 0 and all else is NULL. *Order* is the order in which rows were pushed.
///
/// | Function | Input | Result | Partial states |
/// |---|---|---|---|
/// | `count_rows`, `count` | any | `U64` | the result |
/// | `sum` | floats | `F64` | the result |
/// | | integers of up to 32 bits | `I64` or `U64` | the result |
/// | | integers of 64 bits | the same | `I128` or `U128` |
/// | | integers of 128 bits | the same | the low 128 bits as `U128`, and the rest as `I64` |
/// | `wrapping_sum` | numbers | as `sum` | the result |
/// | `compensated_sum` | numbers | `F64` | the sum and its correction, both `F64` |
/// | `mean` | numbers | `F64` | the count, and then the states of `sum` |
/// | `variance`, `population_variance` | numbers | `F64` | the count; the mean and the sum of squared deviations, both `F64` |
/// | `min`, `max`, `first`, `last` | numbers, `Bool`, `Bytes` | the same | the result |
/// | `list` | the same | a `List` of them | the result |
/// | `count_distinct` | the same | `U64` | a `List` of the values |
/// | `concat` | `Bytes` | `Bytes` | the result |
#[derive(Clone, Debug)]
#[must_use]
pub struct Function {
    pub(super) kind: FunctionKind,
    pub(super) inputs: Vec<usize>,
    pub(super) filter: Option<usize>,
}

/// What a [`Function`] computes, apart from which columns it reads.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum FunctionKind {
    Count,
    Sum {
        wraps: bool,
    },
    CompensatedSum,
    Mean,
    /// The divisor is the count minus `lost`, the degrees of freedom lost: 1 for a sample and 0 for
    /// a population.
    Variance {
        lost: u64,
    },
    Pick(Pick),
    List,
    Concat(Arc<[u8]>),
    CountDistinct,
    Custom(CustomFunction),
}

/// Which one of a group's values to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pick {
    Min,
    Max,
    First,
    Last,
}

#[derive(Clone)]
pub(super) struct CustomFunction(pub(super) Arc<dyn Custom>);

/// Trait objects cannot be compared, so two functions count as equal if they save the same types.
impl PartialEq for CustomFunction {
    fn eq(&self, other: &Self) -> bool {
        self.0.saved_types() == other.0.saved_types()
    }
}

impl fmt::Debug for CustomFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Function {
    fn of(kind: FunctionKind, inputs: impl IntoIterator<Item = usize>) -> Self {
        Self { kind, inputs: inputs.into_iter().collect(), filter: None }
    }

    /// The number of rows: SQL's `count(*)`.
    pub fn count_rows() -> Self {
        Self::of(FunctionKind::Count, [])
    }

    /// The number of values that are not NULL.
    pub fn count(column: usize) -> Self {
        Self::of(FunctionKind::Count, [column])
    }

    /// The exact number of different values.
    ///
    /// The values of a group need not fit in memory: the operator first groups by key and value
    /// together, for which it uses half of its limit.
    pub fn count_distinct(column: usize) -> Self {
        Self::of(FunctionKind::CountDistinct, [column])
    }

    /// The sum. A sum of integers is exact, and fails with
    /// [`Error::Overflow`](crate::aggregate::Error::Overflow) if it does not fit the type of the
    /// result.
    ///
    /// Floats are added in no fixed order, so the last digits of their sum can differ from one
    /// execution to the next.
    pub fn sum(column: usize) -> Self {
        Self::of(FunctionKind::Sum { wraps: false }, [column])
    }

    /// As [`sum`](Self::sum), but a sum of integers wraps around in the type of the result.
    pub fn wrapping_sum(column: usize) -> Self {
        Self::of(FunctionKind::Sum { wraps: true }, [column])
    }

    /// A sum of floats that also tracks its rounding errors, so that its error does not grow with
    /// the number of rows.
    pub fn compensated_sum(column: usize) -> Self {
        Self::of(FunctionKind::CompensatedSum, [column])
    }

    /// The arithmetic mean: SQL's `avg`.
    pub fn mean(column: usize) -> Self {
        Self::of(FunctionKind::Mean, [column])
    }

    /// The variance of a sample, which is NULL for a single value: SQL's `var_samp`.
    pub fn variance(column: usize) -> Self {
        Self::of(FunctionKind::Variance { lost: 1 }, [column])
    }

    /// The variance of a whole population: SQL's `var_pop`.
    pub fn population_variance(column: usize) -> Self {
        Self::of(FunctionKind::Variance { lost: 0 }, [column])
    }

    /// The least value.
    pub fn min(column: usize) -> Self {
        Self::of(FunctionKind::Pick(Pick::Min), [column])
    }

    /// The greatest value.
    pub fn max(column: usize) -> Self {
        Self::of(FunctionKind::Pick(Pick::Max), [column])
    }

    /// The first value, in order, that is not NULL.
    pub fn first(column: usize) -> Self {
        Self::of(FunctionKind::Pick(Pick::First), [column])
    }

    /// The last value, in order, that is not NULL.
    pub fn last(column: usize) -> Self {
        Self::of(FunctionKind::Pick(Pick::Last), [column])
    }

    /// All the values in order, NULLs too: SQL's `array_agg`. Each list must fit in memory.
    pub fn list(column: usize) -> Self {
        Self::of(FunctionKind::List, [column])
    }

    /// The strings in order, with `separator` between them: SQL's `string_agg`. Each result must
    /// fit in memory.
    pub fn concat(column: usize, separator: impl AsRef<[u8]>) -> Self {
        Self::of(FunctionKind::Concat(separator.as_ref().into()), [column])
    }

    /// A function of your own, which reads any number of columns.
    pub fn custom(function: impl Custom, columns: impl IntoIterator<Item = usize>) -> Self {
        Self::of(FunctionKind::Custom(CustomFunction(Arc::new(function))), columns)
    }

    /// Gives the function only the rows in which a column of booleans is true: SQL's `FILTER`.
    ///
    /// The other rows still make groups.
    pub fn filter(mut self, column: usize) -> Self {
        self.filter = Some(column);
        self
    }
}
