//! The store for the least, greatest, first or last string of each group.

use std::ops::Range;

use allocator_api2::vec::Vec;

use super::store::StateStore;
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        columns::{Array, Column, Values, data::BitmapBuilder, query::Pick},
        keys::{StringPlace, StringStore},
    },
};

/// A group's room grows by at least its size divided by this. A smaller divisor abandons old room
/// less often, and leaves more of the new room unused.
const GROWTH_DIVISOR: usize = 2;

/// A group's room in the arena, and the string in it. A new string that fits overwrites the old
/// one.
#[derive(Clone, Copy, Default)]
struct KeptString {
    place: StringPlace,
    capacity: usize,
    /// The string's length plus one, or zero if there is none.
    length: usize,
}

pub(super) struct Picks {
    pick: Pick,
    kept_strings: Vec<KeptString, Shared>,
    arena: StringStore<Shared>,
}

impl Picks {
    pub(super) fn new(pick: Pick, context: &Shared) -> Self {
        Self {
            pick,
            kept_strings: Vec::new_in(context.clone()),
            arena: StringStore::new(context.clone()),
        }
    }

    #[inline]
    fn get(&self, group: usize) -> Option<&[u8]> {
        let KeptString { place, length, .. } = self.kept_strings[group];
        length.checked_sub(1).map(|len| &self.arena.at(place)[..len])
    }

    /// Whether `string` should replace what the group has.
    #[inline]
    fn prefers(&self, group: usize, string: &[u8]) -> bool {
        self.get(group).is_none_or(|kept| match self.pick {
            Pick::Min => string < kept,
            Pick::Max => string > kept,
            Pick::First => false,
            Pick::Last => true,
        })
    }

    /// Makes sure that the group has room for `string`, if it would be kept.
    #[inline]
    fn reserve_for(&mut self, group: usize, string: &[u8]) -> Result<(), OutOfMemory> {
        let old = self.kept_strings[group];
        if (old.place != 0 && string.len() <= old.capacity) || !self.prefers(group, string) {
            return Ok(());
        }
        // The arena never reuses the old room. Growing by half each time keeps the total of a
        // group's abandoned room within twice its new room.
        let capacity = string.len().max(old.capacity + old.capacity / GROWTH_DIVISOR);
        let place = self.arena.allocate(capacity)?;
        if let Some(len) = old.length.checked_sub(1) {
            self.arena.copy(old.place, place, len);
        }
        self.kept_strings[group] = KeptString { place, capacity, ..old };
        Ok(())
    }

    /// Keeps `string` if it is preferred. Room for it must have been reserved.
    #[inline]
    fn offer(&mut self, group: usize, string: &[u8]) {
        if self.prefers(group, string) {
            let cell = &mut self.kept_strings[group];
            self.arena.at_mut(cell.place)[..string.len()].copy_from_slice(string);
            cell.length = string.len() + 1;
        }
    }
}

impl StateStore for Picks {
    fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory> {
        Ok(self.kept_strings.try_reserve_exact(capacity - self.kept_strings.len())?)
    }

    fn grow(&mut self, groups: usize) {
        self.kept_strings.resize(groups, KeptString::default());
    }

    fn overhead(&self) -> usize {
        (self.kept_strings.capacity() - self.kept_strings.len()) * size_of::<KeptString>()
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
        self.kept_strings[group].length
    }

    fn output(&self, groups: Range<usize>) -> Array {
        let mut data = std::vec::Vec::with_capacity(groups.clone().map(|at| self.size(at)).sum());
        let (mut offsets, mut validity) = (vec![0], BitmapBuilder::all_set(groups.len()));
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
        self.kept_strings.clear();
        self.arena.clear();
    }
}
