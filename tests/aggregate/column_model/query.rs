//! The query of a case, in a form that the model can read.

use memctx::aggregate::columns::{Function, GroupBy, Type};

use super::{
    Choices, Scale,
    digest::Digest,
    table::Table,
    value::{INTEGERS, Value, integer_kind},
};

#[derive(Debug)]
pub struct Schema {
    pub types: Vec<Type>,
    pub keys: Vec<usize>,
}

impl Schema {
    pub fn draw(choices: &mut Choices<'_>, scale: Scale) -> Self {
        let key_count =
            choices.pick(&[1, 1, 1, 1, 2, 2, 3, 0, 5]).max(scale.has_many_groups.into());
        let mut types: Vec<_> = (0..key_count).map(|_| flat_type(choices)).collect();
        if scale.has_many_groups {
            use Type::*;
            types[0] = choices.pick(&[I32, U32, I64, U64, I128, F64, Bytes, Bytes, Bytes, Bytes]);
        }
        for _ in 0..choices.below(4).max(usize::from(key_count == 0)) {
            types.push(match choices.below(16) {
                0..3 => Type::Bool,
                3 => Type::List(Box::new(flat_type(choices))),
                4 => Type::Opaque,
                _ => flat_type(choices),
            });
        }
        let shift = choices.below(types.len());
        types.rotate_right(shift);
        Self { keys: (0..key_count).map(|key| (key + shift) % types.len()).collect(), types }
    }
}

fn flat_type(choices: &mut Choices<'_>) -> Type {
    match choices.below(8) {
        0..4 => choices.pick(INTEGERS),
        4 | 5 => Type::Bytes,
        _ => choices.pick(&[Type::F32, Type::F64, Type::Bool, Type::I64]),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    CountRows,
    Count,
    CountDistinct,
    Sum,
    WrappingSum,
    CompensatedSum,
    Mean,
    Variance,
    PopulationVariance,
    Min,
    Max,
    First,
    Last,
    List,
    /// With this separator.
    Concat(&'static str),
    /// The custom function, which reads a second column too.
    Digest {
        second: usize,
    },
}

#[derive(Debug)]
pub struct Aggregate {
    pub kind: Kind,
    pub column: usize,
    pub filter: Option<usize>,
}

impl Aggregate {
    fn draw(choices: &mut Choices<'_>, types: &[Type], table: &Table) -> Self {
        use Kind::*;
        let column = choices.below(types.len());
        let mut kinds = vec![CountRows, Count, Digest { second: choices.below(types.len()) }];
        if !matches!(types[column], Type::List(_) | Type::Opaque) {
            kinds.extend([CountDistinct, Min, Max, First, Last, List]);
        }
        match types[column] {
            Type::Bytes => kinds.extend([Concat(""), Concat(", ")]),
            Type::Bool | Type::List(_) | Type::Opaque => {}
            _ => kinds.extend([
                Sum,
                Sum,
                WrappingSum,
                CompensatedSum,
                Mean,
                Variance,
                PopulationVariance,
            ]),
        }
        let mut kind = choices.pick(&kinds);

        // An overflow ends a case before much is compared, so most sums of huge integers wrap.
        let is_huge = |value: &Value| !value.is_null() && value.as_f64().abs() > 1e15;
        if kind == Sum
            && integer_kind(&types[column]).is_some()
            && table.columns[column].iter().any(is_huge)
            && !choices.one_in(3)
        {
            kind = WrappingSum;
        }
        let bools: Vec<_> = (0..types.len()).filter(|&at| types[at] == Type::Bool).collect();
        let filter = (!bools.is_empty() && choices.one_in(2)).then(|| choices.pick(&bools));
        Self { kind, column, filter }
    }

    fn function(&self) -> Function {
        let column = self.column;
        let function = match self.kind {
            Kind::CountRows => Function::count_rows(),
            Kind::Count => Function::count(column),
            Kind::CountDistinct => Function::count_distinct(column),
            Kind::Sum => Function::sum(column),
            Kind::WrappingSum => Function::wrapping_sum(column),
            Kind::CompensatedSum => Function::compensated_sum(column),
            Kind::Mean => Function::mean(column),
            Kind::Variance => Function::variance(column),
            Kind::PopulationVariance => Function::population_variance(column),
            Kind::Min => Function::min(column),
            Kind::Max => Function::max(column),
            Kind::First => Function::first(column),
            Kind::Last => Function::last(column),
            Kind::List => Function::list(column),
            Kind::Concat(separator) => Function::concat(column, separator),
            Kind::Digest { second } => Function::custom(Digest, [column, second]),
        };
        self.filter.into_iter().fold(function, Function::filter)
    }
}

#[derive(Debug)]
pub struct Query {
    pub types: Vec<Type>,
    pub keys: Vec<usize>,
    pub aggregates: Vec<Aggregate>,
}

impl Query {
    pub fn draw(choices: &mut Choices<'_>, Schema { types, keys }: Schema, table: &Table) -> Self {
        let count = choices.pick(&[1, 1, 2, 2, 3, 4, 8, 0]).max(usize::from(keys.is_empty()));
        let aggregates = (0..count).map(|_| Aggregate::draw(choices, &types, table)).collect();
        Self { types, keys, aggregates }
    }

    pub fn group_by(&self) -> GroupBy {
        let keyed = self.keys.iter().copied().fold(GroupBy::new(self.types.clone()), GroupBy::key);
        self.aggregates.iter().map(Aggregate::function).fold(keyed, GroupBy::aggregate)
    }
}
