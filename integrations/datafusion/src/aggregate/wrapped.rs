//! Any of DataFusion's accumulators as a custom function of the engine.
//!
//! Its arguments, states and results pass through the engine unseen, as a `Vec<ArrayRef>` in one
//! opaque column. In a spill file, the states of a group are one byte string.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, UInt32Array, new_empty_array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use memctx::aggregate::Error;
use memctx::aggregate::columns::{Accumulator, Array, Custom, Rows, Scalar, Type, Values};

use super::keys::Encoding;
use crate::copy::without_unused_text;

#[derive(Clone)]
pub(super) struct Wrapped {
    expr: Arc<AggregateFunctionExpr>,
    encoding: Arc<Encoding>,
}

impl Wrapped {
    /// `None` if states of these types cannot be spilled.
    pub(super) fn new(expr: &Arc<AggregateFunctionExpr>, states: &[DataType]) -> Option<Self> {
        let encoding = Encoding::new(states.to_vec()).filter(|_| !states.is_empty())?;
        Some(Self { expr: Arc::clone(expr), encoding: Arc::new(encoding) })
    }
}

impl Custom for Wrapped {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::Opaque]
    }

    fn saved_types(&self) -> Vec<Type> {
        vec![Type::Bytes]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        Ok(Box::new(Table {
            function: self.clone(),
            accumulator: None,
            slots: Vec::new(),
            slots_used: 0,
            emitted: Vec::new(),
        }))
    }
}

/// The arrays in the opaque output of a wrapped accumulator.
pub(super) fn unpack(array: Array) -> Result<Vec<ArrayRef>> {
    let Values::Opaque { value, .. } = array.into_parts().0 else {
        return internal_err!("the output of a wrapped accumulator is not opaque");
    };
    let arrays = value.downcast().map(|arrays| *arrays);
    arrays.map_err(|_| internal_datafusion_err!("an opaque column holds no Arrow arrays"))
}

fn pack(arrays: Vec<ArrayRef>, len: usize) -> Array {
    Array::new(Values::Opaque { value: Box::new(arrays), len }, None)
}

/// The states for the groups of one of the engine's tables.
struct Table {
    function: Wrapped,
    /// Made when the first rows come, and dropped once it has emitted.
    accumulator: Option<Box<dyn GroupsAccumulator>>,
    /// The accumulator's own number for each group that has had a row. DataFusion's accumulators
    /// assume that each new group has a row in the call that adds it, but the engine's need not.
    slots: Vec<Option<u32>>,
    slots_used: u32,
    /// The states or results of all slots. They are emitted at once, since an accumulator moves all
    /// its remaining groups each time that it emits some.
    emitted: Vec<ArrayRef>,
}

impl Table {
    /// The accumulator, the slot for each of `groups`, and how many slots there then are.
    fn prepare(
        &mut self,
        groups: impl Iterator<Item = u32>,
    ) -> Result<(&mut dyn GroupsAccumulator, Vec<usize>, usize)> {
        let slots = groups.map(|group| {
            *self.slots[group as usize].get_or_insert_with(|| {
                self.slots_used += 1;
                self.slots_used - 1
            }) as usize
        });
        let (slots, expr) = (slots.collect(), Arc::clone(&self.function.expr));
        let accumulator = match self.accumulator.take() {
            Some(accumulator) => accumulator,
            None if expr.groups_accumulator_supported() => expr.create_groups_accumulator()?,
            None => Box::new(GroupsAccumulatorAdapter::new(move || expr.create_accumulator())),
        };
        Ok((self.accumulator.insert(accumulator).as_mut(), slots, self.slots_used as usize))
    }

    fn add_rows(&mut self, rows: &Rows<'_>) -> Result<()> {
        let filter = rows.is_filtered().then(|| {
            let mut kept = vec![false; rows.groups().len()];
            rows.iter().for_each(|(row, _)| kept[row] = true);
            BooleanArray::from(kept)
        });
        let (accumulator, slots, total) = self.prepare(rows.groups().iter().copied())?;
        accumulator.update_batch(&arrays(rows), &slots, filter.as_ref(), total)
    }

    fn add_states(&mut self, states: &[ArrayRef], groups: impl Iterator<Item = u32>) -> Result<()> {
        let (accumulator, slots, total) = self.prepare(groups)?;
        accumulator.merge_batch(states, &slots, total)
    }

    /// The part of what `emit` gives that belongs to `groups`, without those that have had no row.
    fn take(
        &mut self,
        groups: Range<usize>,
        emit: fn(&mut dyn GroupsAccumulator) -> Result<Vec<ArrayRef>>,
    ) -> Result<Vec<ArrayRef>> {
        if let Some(mut accumulator) = self.accumulator.take() {
            self.emitted = emit(accumulator.as_mut())?;
        }
        let slots = UInt32Array::from_iter_values(self.slots[groups].iter().flatten().copied());
        self.emitted.iter().map(|all| Ok(without_unused_text(take(all, &slots, None)?))).collect()
    }

    fn take_states(&mut self, groups: Range<usize>) -> Result<Vec<ArrayRef>> {
        self.take(groups, |accumulator| accumulator.state(EmitTo::All))
    }

    /// A group that has had no row is saved as NULL.
    fn encode(&mut self, groups: Range<usize>) -> Result<Array> {
        let states = self.take_states(groups.clone())?;
        let rows =
            (!states.is_empty()).then(|| self.function.encoding.encode(&states)).transpose()?;
        let mut rows = rows.iter().flatten().map(|row| row.data());
        Ok(self.slots[groups].iter().map(|slot| slot.and_then(|_| rows.next())).collect())
    }

    fn decode(&mut self, saved: &Rows<'_>) -> Result<()> {
        let present = saved.iter().filter_map(|(row, group)| match saved.columns()[0].get(row) {
            Scalar::Bytes(bytes) => Some((bytes, group as u32)),
            _ => None,
        });
        let (rows, groups): (Vec<_>, Vec<_>) = present.unzip();
        if rows.is_empty() {
            return Ok(());
        }
        let states = self.function.encoding.decode(rows.into_iter())?;
        self.add_states(&states, groups.into_iter())
    }
}

/// The Arrow arrays behind some rows of the opaque column.
fn arrays(rows: &Rows<'_>) -> Vec<ArrayRef> {
    let (all, range) =
        rows.columns()[0].as_opaque::<Vec<ArrayRef>>().expect("the column holds Arrow arrays");
    all.iter().map(|array| array.slice(range.start, range.len())).collect()
}

/// The operator takes DataFusion's error out of the engine's again.
fn carried<T>(result: Result<T>) -> Result<T, Error> {
    result.map_err(|error| Error::Custom(Box::new(error)))
}

impl Accumulator for Table {
    fn grow(&mut self, groups: usize) -> Result<(), Error> {
        self.slots.resize(groups, None);
        Ok(())
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error> {
        carried(self.add_rows(rows))
    }

    fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error> {
        carried(self.add_states(&arrays(states), states.groups().iter().copied()))
    }

    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(vec![pack(carried(self.take_states(groups.clone()))?, groups.len())])
    }

    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
        if groups.is_empty() {
            return Ok(pack(vec![new_empty_array(self.function.expr.field().data_type())], 0));
        }
        let results = self.take(groups.clone(), |it| Ok(vec![it.evaluate(EmitTo::All)?]));
        Ok(pack(carried(results)?, groups.len()))
    }

    fn size(&self) -> usize {
        let slots = self.slots.capacity() * size_of::<Option<u32>>();
        slots + self.accumulator.as_ref().map_or(0, |accumulator| accumulator.size())
    }

    fn save(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(vec![carried(self.encode(groups))?])
    }

    fn restore(&mut self, saved: &Rows<'_>) -> Result<(), Error> {
        carried(self.decode(saved))
    }
}
