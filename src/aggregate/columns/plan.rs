//! Planning: checks a query, and decides where each aggregate keeps its state and how each array of
//! output is made.

use std::sync::{Arc, atomic::AtomicBool};

use super::{
    Batch, Custom, Function, GroupBy, Invalid, Type,
    data::{RowSelection, encoding},
    query::{FunctionKind, Pick},
    words::{Counter, IntegerSum, Reader, StateOp, WordLayout, readers},
};
use crate::aggregate::Error;

/// All that a table needs to know of a query. An operator's tables share one plan.
pub(super) struct Plan {
    pub(super) query: GroupBy,
    /// The types of the columns in a batch. If the input is partial states, these are the types of
    /// the keys and then of the states, and so differ from the query's.
    pub(super) types: Vec<Type>,
    /// The numbers of the key columns in a batch.
    pub(super) keys: Vec<usize>,
    pub(super) key_types: Vec<Type>,
    /// Whether the input is partial states rather than rows.
    pub(super) takes_states: bool,
    /// Whether the output is partial states rather than results.
    pub(super) gives_states: bool,
    /// The bytes of a group's keys and results, counting only those of a fixed size.
    pub(super) least_group_size: usize,
    pub(super) layout: WordLayout,
    /// Set once any table has needed rows of words at their full width. Later tables then start at
    /// that width, and need not be widened.
    pub(super) was_widened: AtomicBool,
    pub(super) stores: Vec<StorePlan>,
    pub(super) customs: Vec<CustomPlan>,
    pub(super) distincts: Vec<DistinctPlan>,
    /// The source of each array that follows the keys in a batch of output.
    pub(super) outputs: Vec<Output>,
}

/// A built-in aggregate whose states have no fixed size.
pub(super) struct StorePlan {
    pub(super) kind: StoreKind,
    pub(super) column: usize,
    pub(super) selection: RowSelection,
}

/// What a store keeps of each group's values.
#[derive(Clone)]
pub(super) enum StoreKind {
    /// One string: the least, greatest, first or last.
    One(Pick),
    /// All the strings, each preceded by this separator. The first separator is dropped on output.
    Joined(Arc<[u8]>),
    /// All the values, which have this type.
    All(Type),
    /// All the non-NULL values of this type, with repeats left out as far as memory allows.
    Different(Type),
}

impl StoreKind {
    /// The type of what a store gives out.
    pub(super) fn data_type(&self) -> Type {
        match self {
            Self::One(_) | Self::Joined(_) => Type::Bytes,
            Self::All(item) | Self::Different(item) => Type::List(Box::new(item.clone())),
        }
    }
}

/// A custom function, with the columns that it reads and the types that it has declared.
pub(super) struct CustomPlan {
    pub(super) function: Arc<dyn Custom>,
    pub(super) columns: Vec<usize>,
    pub(super) selection: RowSelection,
    pub(super) state_types: Vec<Type>,
    pub(super) saved_types: Vec<Type>,
}

/// A distinct count. Its values go to the second engine, which removes repeats. Each value that
/// remains comes back as a piece of a record, and adds one to a count in its group's row of words.
pub(super) struct DistinctPlan {
    pub(super) column: usize,
    pub(super) selection: RowSelection,
    pub(super) value_type: Type,
    /// The index of the count in a row of words.
    pub(super) at: usize,
}

/// Where an array of output comes from. The numbers are indices in [`Plan::stores`] and
/// [`Plan::customs`]. A custom function that gives partial states may give several arrays.
pub(super) enum Output {
    Words(Reader),
    Store(usize),
    Custom(usize),
}

/// The type of the result of a sum over `number`s.
fn sum_type(number: &Type) -> Type {
    match number {
        Type::F32 | Type::F64 => Type::F64,
        Type::I128 | Type::U128 => number.clone(),
        _ if number.is_signed() => Type::I64,
        _ => Type::U64,
    }
}

/// The types of the columns in which a partial sum of `number`s is given. A partial sum may be
/// outside the range of the result even though the final sum is within it.
fn exact_sum_types(number: &Type) -> Vec<Type> {
    match number {
        Type::I64 => vec![Type::I128],
        Type::U64 => vec![Type::U128],
        Type::I128 | Type::U128 => vec![Type::U128, Type::I64],
        _ => vec![sum_type(number)],
    }
}

/// The types of the partial states of a function whose first input has the type `input`.
fn state_types(kind: &FunctionKind, input: &Type) -> Vec<Type> {
    match kind {
        FunctionKind::Count => vec![Type::U64],
        FunctionKind::Sum { wraps: true } => vec![sum_type(input)],
        FunctionKind::Sum { wraps: false } => exact_sum_types(input),
        FunctionKind::CompensatedSum => vec![Type::F64, Type::F64],
        FunctionKind::Mean => [vec![Type::U64], exact_sum_types(input)].concat(),
        FunctionKind::Variance { .. } => vec![Type::U64, Type::F64, Type::F64],
        FunctionKind::Pick(_) | FunctionKind::Concat(_) => vec![input.clone()],
        FunctionKind::List | FunctionKind::CountDistinct => {
            vec![Type::List(Box::new(input.clone()))]
        }
        FunctionKind::Custom(function) => function.0.state_types(),
    }
}

/// Checks that every column that the query names exists, and has a type that suits its use.
fn check(query: &GroupBy) -> Result<(), Invalid> {
    let require = |column: usize, purpose, fits: fn(&Type) -> bool| match query.types.get(column) {
        Some(found) if fits(found) => Ok(()),
        Some(found) => Err(Invalid::Unsupported { column, found: found.clone(), purpose }),
        None => Err(Invalid::NoSuchColumn { column }),
    };
    let is_number: fn(&Type) -> bool = |found| found.width().is_some() && *found != Type::Bool;
    query.keys.iter().try_for_each(|&key| require(key, "a key", Type::is_flat))?;
    for Function { kind, inputs, filter } in &query.functions {
        let (purpose, fits): (_, fn(&Type) -> bool) = match kind {
            FunctionKind::Count | FunctionKind::Custom(_) => ("", |_| true),
            FunctionKind::Sum { .. } | FunctionKind::CompensatedSum => ("a sum", is_number),
            FunctionKind::Mean => ("a mean", is_number),
            FunctionKind::Variance { .. } => ("a variance", is_number),
            FunctionKind::Pick(_) => ("a min, max, first or last", Type::is_flat),
            FunctionKind::List => ("a list", Type::is_flat),
            FunctionKind::CountDistinct => ("a distinct count", Type::is_flat),
            FunctionKind::Concat(_) => ("a concatenation", |found| *found == Type::Bytes),
        };
        inputs.iter().try_for_each(|&input| require(input, purpose, fits))?;
        filter
            .map_or(Ok(()), |filter| require(filter, "a filter", |found| *found == Type::Bool))?;
    }
    Ok(())
}

/// Whether values of the type can be encoded as bytes, which is so unless some part is opaque.
fn can_be_spilled(data_type: &Type) -> bool {
    match data_type {
        Type::List(item_type) => can_be_spilled(item_type),
        _ => data_type.is_flat(),
    }
}

impl Plan {
    pub(super) fn new(query: &GroupBy, gives_states: bool) -> Result<Self, Invalid> {
        check(query)?;
        let key_types: Vec<_> = query.keys.iter().map(|&key| query.types[key].clone()).collect();
        let (types, keys) = match query.takes_states {
            true => (key_types.clone(), (0..key_types.len()).collect()),
            false => (query.types.clone(), query.keys.clone()),
        };
        let mut plan = Self {
            query: query.clone(),
            least_group_size: key_types.iter().filter_map(Type::width).sum(),
            types,
            keys,
            key_types,
            takes_states: query.takes_states,
            gives_states,
            layout: WordLayout::default(),
            was_widened: AtomicBool::new(false),
            stores: Vec::new(),
            customs: Vec::new(),
            distincts: Vec::new(),
            outputs: Vec::new(),
        };
        for Function { kind, inputs, filter } in &query.functions {
            let input = inputs.first().map_or(&Type::Opaque, |&input| &query.types[input]);
            plan.least_group_size += match kind {
                FunctionKind::Pick(_) => input.width().unwrap_or(0),
                FunctionKind::List | FunctionKind::Concat(_) | FunctionKind::Custom(_) => 0,
                _ => size_of::<u64>(),
            };
            if query.takes_states {
                let first = plan.types.len();
                plan.types.extend(state_types(kind, input));
                plan.add(kind, input, &Vec::from_iter(first..plan.types.len()), None)?;
            } else {
                plan.add(kind, input, inputs, *filter)?;
            }
        }
        Ok(plan)
    }

    /// Plans one function, whose values have the type `input`. `columns` are the columns of a batch
    /// that hold those values or, in a later stage, the function's partial states.
    fn add(
        &mut self,
        kind: &FunctionKind,
        input: &Type,
        columns: &[usize],
        filter: Option<usize>,
    ) -> Result<(), Invalid> {
        let rows_of = |at: usize| RowSelection { column: columns.get(at).copied(), filter };
        let (selection, all_rows) = (rows_of(0), RowSelection { column: None, filter });
        match kind {
            FunctionKind::Count => {
                let count = self.counter(selection);
                self.output(readers::count(count));
            }
            FunctionKind::Sum { wraps } => self.add_sum(input, selection, *wraps, None),
            FunctionKind::Mean => {
                let count = self.counter(selection);
                // In a partial state, the sum is in the column after the count.
                self.add_sum(input, rows_of(usize::from(self.takes_states)), false, Some(count));
            }
            FunctionKind::CompensatedSum => {
                let at = self.state(selection, StateOp::CompensatedAdd);
                let rows = self.layout.counter(selection);
                if self.takes_states {
                    self.layout.fold_into(at, rows_of(1), StateOp::CompensatedAdd, &Type::F64);
                }
                if self.gives_states {
                    self.output(readers::float(at, Some(rows)));
                }
                self.output(readers::compensated(at, rows, !self.gives_states));
            }
            FunctionKind::Variance { lost } => {
                let op = if self.takes_states { StateOp::MergeMoments } else { StateOp::Moments };
                let at = self.state(selection, op);
                if self.gives_states {
                    self.output(readers::count(Counter::at(at)));
                    self.output(readers::float(at + 1, None));
                    self.output(readers::float(at + 2, None));
                } else {
                    self.output(readers::variance(at, *lost));
                }
            }
            FunctionKind::Pick(pick) if *input != Type::Bytes => {
                let at = self.state(selection, StateOp::Pick(*pick));
                let rows =
                    readers::needs_counter(*pick, input).then(|| self.layout.counter(selection));
                self.output(readers::picked(at, *pick, input, rows));
            }
            FunctionKind::Pick(pick) => {
                self.add_store(StoreKind::One(*pick), columns[0], selection)
            }
            FunctionKind::Concat(separator) => {
                self.add_store(StoreKind::Joined(separator.clone()), columns[0], selection);
            }
            FunctionKind::List => {
                // A list keeps NULL values. But a NULL partial state means that there were no rows,
                // and is skipped.
                let selection = if self.takes_states { selection } else { all_rows };
                self.add_store(StoreKind::All(input.clone()), columns[0], selection);
            }
            FunctionKind::CountDistinct if self.gives_states => {
                self.add_store(StoreKind::Different(input.clone()), columns[0], selection);
            }
            FunctionKind::CountDistinct => {
                let (at, value_type) = (self.layout.add_count(), input.clone());
                self.distincts.push(DistinctPlan { column: columns[0], selection, value_type, at });
                self.output(readers::count(Counter::at(at)));
            }
            FunctionKind::Custom(function) => {
                let (state_types, saved_types) =
                    (function.0.state_types(), function.0.saved_types());
                let unfit = saved_types.iter().position(|found| !can_be_spilled(found));
                if let Some(column) = unfit.filter(|_| !self.gives_states) {
                    let found = saved_types[column].clone();
                    return Err(Invalid::Unsupported { column, found, purpose: "a saved state" });
                }
                self.outputs.push(Output::Custom(self.customs.len()));
                self.customs.push(CustomPlan {
                    function: function.0.clone(),
                    columns: columns.to_vec(),
                    selection: all_rows,
                    state_types,
                    saved_types,
                });
            }
        }
        Ok(())
    }

    /// A batch with no rows, which still has an array of the right type for each result.
    pub(super) fn empty_batch(&self) -> Result<Batch, Error> {
        let empty = |data_type: &Type| encoding::decode_all(data_type, 0, &[]);
        let mut columns: Vec<_> = self.key_types.iter().map(empty).collect();
        for output in &self.outputs {
            columns.push(match *output {
                Output::Words(ref read) => read(&[], self.layout.full_width())?,
                Output::Store(at) => empty(&self.stores[at].kind.data_type()),
                Output::Custom(at) => self.customs[at].function.start()?.output(0..0)?,
            });
        }
        Ok(Batch { columns, len: 0 })
    }

    /// The size of an encoded key in bytes, if every key column has a fixed width.
    pub(super) fn key_size(&self) -> Option<usize> {
        self.key_types.iter().map(|key| Some(1 + key.width()?)).sum()
    }

    /// Whether a group has no state but its row of words.
    pub(super) fn has_only_words(&self) -> bool {
        self.stores.is_empty() && self.customs.is_empty()
    }

    fn output(&mut self, reader: Reader) {
        self.outputs.push(Output::Words(reader));
    }

    fn add_store(&mut self, kind: StoreKind, column: usize, selection: RowSelection) {
        self.outputs.push(Output::Store(self.stores.len()));
        self.stores.push(StorePlan { kind, column, selection });
    }

    /// Finds or adds the state that applies `op` to `selection`, and returns its first word's
    /// index.
    fn state(&mut self, selection: RowSelection, op: StateOp) -> usize {
        let column = selection.column.expect("a state reads a column");
        self.layout.state(selection, op, &self.types[column])
    }

    /// A counter of a group's values. It counts the rows of `selection` or, if the input is partial
    /// states, sums the partial counts in that column.
    fn counter(&mut self, selection: RowSelection) -> Counter {
        match self.takes_states {
            true => Counter::at(self.state(selection, StateOp::CheckedAdd)),
            false => self.layout.counter(selection),
        }
    }

    /// Plans a sum of values of the type `input` or, if `count` is given, their mean.
    fn add_sum(
        &mut self,
        input: &Type,
        selection: RowSelection,
        wraps: bool,
        count: Option<Counter>,
    ) {
        let rows = count.unwrap_or_else(|| self.layout.counter(selection));
        if let (Some(count), true) = (count, self.gives_states) {
            self.output(readers::count(count));
        }
        let divisor = count.filter(|_| !self.gives_states);
        if input.is_float() {
            let at = self.state(selection, StateOp::FloatAdd);
            let mean = divisor.map(|count| readers::float_mean(at, count));
            return self.output(mean.unwrap_or_else(|| readers::float(at, Some(rows))));
        }

        // A state that is one word wider than the values cannot overflow, so only a final result
        // that does not fit is an error. Values narrower than a word get no extra word, because it
        // takes billions of them to overflow one.
        let column = selection.column.expect("a sum reads a column");
        let (op, words) = match self.types[column].width().expect("it has integers") {
            width if wraps => (StateOp::Add(width.div_ceil(8)), width.div_ceil(8)),
            ..8 => (StateOp::CheckedAdd, 1),
            width => (StateOp::Add(width / 8 + 1), width / 8 + 1),
        };
        let at = self.state(selection, op);
        let sum = IntegerSum { at, words, is_signed: input.is_signed(), rows };
        let exact = if wraps { vec![sum_type(input)] } else { exact_sum_types(input) };
        if self.takes_states && exact.len() == 2 {
            // A partial sum of 128-bit integers has a second column, with the bits above 128.
            let high = RowSelection { column: Some(column + 1), filter: None };
            self.layout.fold_into(at + 2, high, StateOp::Add(1), &Type::I64);
        }
        match (divisor, &exact[..]) {
            (Some(count), _) => self.output(sum.mean(count)),
            _ if !self.gives_states => self.output(sum.reader(&sum_type(input), wraps)),
            (_, [only]) => self.output(sum.reader(only, wraps)),
            _ => {
                self.output(sum.reader(&Type::U128, true));
                self.output(sum.high());
            }
        }
    }
}
