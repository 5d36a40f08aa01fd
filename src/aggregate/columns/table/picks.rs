//! The least, greatest, first or last string of each group.

use std::ops::Range;

use allocator_api2::vec::Vec;

use super::store::Store;
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        columns::{Array, Column, Values, data::Bits, query::Pick},
        table::{Heap, Place},
    },
};

/// Room in the heap, which a string that fits takes over from the one before.
#[derive(Clone, Copy, Default)]
struct Cell {
    place: Place,
    capacity: usize,
    /// The string's length plus one, or zero if there is none.
    length: usize,
}

pub(super) struct Picks {
    pick: Pick,
    cells: Vec<Cell, Shared>,
    heap: Heap<Shared>,
}

impl Picks {
    pub(super) fn new(pick: Pick, context: &Shared) -> Self {
        Self { pick, cells: Vec::new_in(context.clone()), heap: Heap::new(context.clone()) }
    }

    #[inline]
    fn get(&self, group: usize) -> Option<&[u8]> {
        let Cell { place, length, .. } = self.cells[group];
        length.checked_sub(1).map(|len| &self.heap.at(place)[..len])
    }

    #[inline]
    fn prefers(&self, group: usize, string: &[u8]) -> bool {
        self.get(group).is_none_or(|kept| match self.pick {
            Pick::Min => string < kept,
            Pick::Max => string > kept,
            Pick::First => false,
            Pick::Last => true,
        })
    }

    #[inline]
    fn reserve_for(&mut self, group: usize, string: &[u8]) -> Result<(), OutOfMemory> {
        let old = self.cells[group];
        if (old.place != 0 && string.len() <= old.capacity) || !self.prefers(group, string) {
            return Ok(());
        }
        // The old room is not used again. Growing by half keeps all such room within twice the new.
        let capacity = string.len().max(old.capacity + old.capacity / 2);
        let place = self.heap.allocate(capacity)?;
        if let Some(len) = old.length.checked_sub(1) {
            self.heap.copy(old.place, place, len);
        }
        self.cells[group] = Cell { place, capacity, ..old };
        Ok(())
    }

    #[inline]
    fn offer(&mut self, group: usize, string: &[u8]) {
        if self.prefers(group, string) {
            let cell = &mut self.cells[group];
            self.heap.at_mut(cell.place)[..string.len()].copy_from_slice(string);
            cell.length = string.len() + 1;
        }
    }
}

impl Store for Picks {
    fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory> {
        Ok(self.cells.try_reserve_exact(capacity - self.cells.len())?)
    }

    fn grow(&mut self, groups: usize) {
        self.cells.resize(groups, Cell::default());
    }

    fn overhead(&self) -> usize {
        (self.cells.capacity() - self.cells.len()) * size_of::<Cell>()
    }

    fn reserve(
        &mut self,
        group: usize,
        column: &Column<'_>,
        row: usize,
    ) -> Result<(), OutOfMemory> {
        self.reserve_for(group, column.string(row))
    }

    fn update(&mut self, group: usize, column: &Column<'_>, row: usize) {
        self.offer(group, column.string(row));
    }

    fn save(&self, group: usize, write: &mut dyn FnMut(&[u8])) {
        self.get(group).into_iter().for_each(write);
    }

    fn merge(&mut self, group: usize, piece: &[u8]) -> Result<(), OutOfMemory> {
        self.reserve_for(group, piece).map(|()| self.offer(group, piece))
    }

    fn size(&self, group: usize) -> usize {
        self.cells[group].length
    }

    fn output(&self, groups: Range<usize>) -> Array {
        let mut data = std::vec::Vec::with_capacity(groups.clone().map(|at| self.size(at)).sum());
        let (mut offsets, mut validity) = (vec![0], Bits::all_set(groups.len()));
        for (row, group) in groups.enumerate() {
            match self.get(group) {
                Some(string) => data.extend_from_slice(string),
                None => validity.clear(row),
            }
            offsets.push(data.len() as i64);
        }
        Array::new(Values::Bytes { offsets, data }, validity.into_validity())
    }

    fn clear(&mut self) {
        self.cells.clear();
        self.heap.clear();
    }
}
