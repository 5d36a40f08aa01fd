//! A set with O(1) insertion, and O(1) removal by the index that insertion returned.

use std::ops::{Index, IndexMut};

use crate::meter;

pub(super) struct SlotMap<T> {
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for SlotMap<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> SlotMap<T> {
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub(super) fn insert(&mut self, value: T) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            meter::pause(|| self.slots.push(None));
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        index
    }

    pub(super) fn remove(&mut self, index: usize) -> T {
        let value = self.slots[index].take().expect("the slot is in use");
        meter::pause(|| self.vacant.push(index));
        if self.len() == 0 {
            *self = Self::default();
        }
        value
    }

    /// The first occupied index that is at least `start`.
    pub(super) fn first_in_use(&self, start: usize) -> Option<usize> {
        (start..self.slots.len()).find(|&index| self.slots[index].is_some())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten()
    }
}

impl<T> Index<usize> for SlotMap<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.slots[index].as_ref().expect("the slot is in use")
    }
}

impl<T> IndexMut<usize> for SlotMap<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.slots[index].as_mut().expect("the slot is in use")
    }
}
