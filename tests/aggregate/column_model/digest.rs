//! A custom function whose result depends on every row of a group, and on their order. It also
//! checks that the operator calls it as the documentation promises.

use std::{
    hash::{Hash, Hasher},
    ops::Range,
};

use memctx::aggregate::{
    Error,
    columns::{Accumulator, Array, Custom, Rows, Type, Values},
};

use super::{hasher::CheapHasher, value::Value};

/// A polynomial hash of some rows, and the power of the base that moves another hash past them.
#[derive(Clone, Copy)]
pub struct State {
    pub hash: u64,
    power: u64,
}

impl State {
    pub const EMPTY: Self = Self { hash: 0, power: 1 };

    pub fn of_row(first: &Value, second: &Value) -> Self {
        let mut hasher = CheapHasher::default();
        (first.with_one_nan(), second.with_one_nan()).hash(&mut hasher);
        Self { hash: hasher.finish(), power: 0x100_0000_01b3 }
    }

    pub fn then(self, later: Self) -> Self {
        Self {
            hash: self.hash.wrapping_mul(later.power).wrapping_add(later.hash),
            power: self.power.wrapping_mul(later.power),
        }
    }

    fn of_values(values: &[Value]) -> Self {
        Self { hash: values[0].as_bits() as u64, power: values[1].as_bits() as u64 }
    }
}

/// Its partial states are two columns, but it saves one list, so the two forms cannot be confused.
pub struct Digest;

impl Custom for Digest {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::U64, Type::U64]
    }

    fn saved_types(&self) -> Vec<Type> {
        vec![Type::List(Box::new(Type::U64))]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        Ok(Box::new(Digests { states: Vec::new(), taken: 0 }))
    }
}

struct Digests {
    states: Vec<State>,
    /// How many groups have been taken out.
    taken: usize,
}

impl Digests {
    fn add(&mut self, rows: &Rows<'_>, state: fn(&[Value]) -> State) -> Result<(), Error> {
        assert_eq!(self.taken, 0, "rows came after groups were taken out");
        assert!(rows.columns().iter().all(|column| column.len() == rows.groups().len()));
        assert!(rows.is_filtered() || rows.iter().count() == rows.groups().len());
        for (row, group) in rows.iter() {
            let values: Vec<_> = rows.columns().iter().map(|all| Value::read(all, row)).collect();
            self.states[group] = self.states[group].then(state(&values));
        }
        Ok(())
    }

    fn take(&mut self, groups: Range<usize>) -> &[State] {
        assert_eq!(groups.start, self.taken, "the ranges of groups do not follow each other");
        self.taken = groups.end;
        &self.states[groups]
    }
}

impl Accumulator for Digests {
    fn grow(&mut self, groups: usize) -> Result<(), Error> {
        assert!(groups >= self.states.len());
        self.states.resize(groups, State::EMPTY);
        Ok(())
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error> {
        self.add(rows, |values| State::of_row(&values[0], &values[1]))
    }

    fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error> {
        self.add(states, State::of_values)
    }

    fn restore(&mut self, saved: &Rows<'_>) -> Result<(), Error> {
        self.add(saved, |values| match values {
            [Value::List(items)] => State::of_values(items),
            _ => panic!("{values:?} was not saved"),
        })
    }

    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        let (hashes, powers): (Vec<_>, Vec<_>) =
            self.take(groups).iter().map(|state| (state.hash, state.power)).unzip();
        Ok(vec![hashes.into(), powers.into()])
    }

    fn save(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        let offsets = (0..=groups.len() as i64).map(|row| 2 * row).collect();
        let items = self.take(groups).iter().flat_map(|state| [state.hash, state.power]);
        let items = Box::new(Vec::from_iter(items).into());
        Ok(vec![Array::new(Values::List { offsets, items }, None)])
    }

    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
        Ok(Vec::from_iter(self.take(groups).iter().map(|state| state.hash)).into())
    }

    fn size(&self) -> usize {
        self.states.capacity() * size_of::<State>()
    }
}
