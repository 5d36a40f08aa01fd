//! States of a fixed size. Those of one group lie side by side in a row of words, which start as zeroes.

mod kernels;
mod packing;
pub(super) mod readers;

pub(super) use self::{
    kernels::{Op, Targets},
    packing::{pack, packed_size, unpack},
    readers::{Counter, Integer, Reader},
};

use self::kernels::{Fold, Merge, Overflow};
use super::{Column, Type, data::Mask};
use crate::aggregate::policy::BATCH;

/// The rows that an aggregate takes: those in which `column` is not NULL and `filter` is true.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Selection {
    pub(super) column: Option<usize>,
    pub(super) filter: Option<usize>,
}

impl Selection {
    #[inline]
    pub(super) fn mask(self, batch: &Slice<'_, '_>) -> Mask {
        let mut mask = Mask::NONE;
        if let Some(column) = self.column {
            batch.column(column).mask_nulls(&mut mask);
        }
        if let Some(filter) = self.filter {
            batch.column(filter).mask_untrue(&mut mask);
        }
        mask
    }
}

/// Up to a [`BATCH`] of the rows of some columns.
#[derive(Clone)]
pub(super) struct Slice<'c, 'a> {
    pub(super) columns: &'c [Column<'a>],
    pub(super) rows: std::ops::Range<usize>,
}

impl<'a> Slice<'_, 'a> {
    #[inline]
    pub(super) fn column(&self, column: usize) -> Column<'a> {
        self.columns[column].slice(self.rows.clone())
    }

    #[inline]
    pub(super) fn select(&self, columns: &[usize]) -> smallvec::SmallVec<[Column<'a>; 4]> {
        columns.iter().map(|&column| self.column(column)).collect()
    }
}

/// All that is done with one selection of rows.
struct Pass {
    selection: Selection,
    /// The word that counts the rows which it leaves out. With the count of all rows, which every
    /// pass shares, that gives its own count at no cost while there are no NULLs.
    left_out: Option<usize>,
    folds: Vec<(Op, usize, Fold)>,
}

/// What the words of a row are, and how rows of input change them.
#[derive(Default)]
pub(super) struct Layout {
    width: usize,
    /// The word that counts a group's rows.
    rows: Option<usize>,
    passes: Vec<Pass>,
    /// Where each state starts, and how two of its kind are merged.
    states: Vec<(usize, Merge)>,
}

impl Layout {
    pub(super) fn width(&self) -> usize {
        self.width
    }

    fn add(&mut self, op: Op, data_type: &Type) -> usize {
        let (words, merge) = op.state(data_type);
        self.states.push((self.width, merge));
        self.width += words;
        self.width - words
    }

    /// Adds a word that merges as a count does.
    pub(super) fn add_count(&mut self) -> usize {
        self.add(Op::Add(1), &Type::U64)
    }

    fn pass(&mut self, selection: Selection) -> &mut Pass {
        let known = self.passes.iter().position(|pass| pass.selection == selection);
        let at = known.unwrap_or_else(|| {
            self.passes.push(Pass { selection, left_out: None, folds: Vec::new() });
            self.passes.len() - 1
        });
        &mut self.passes[at]
    }

    /// How many rows `selection` has in a group.
    pub(super) fn counter(&mut self, selection: Selection) -> Counter {
        let rows = self.rows.unwrap_or_else(|| self.add_count());
        self.rows = Some(rows);
        if selection.column.is_none() && selection.filter.is_none() {
            return Counter { count: rows, less: None };
        }
        let left_out = self.pass(selection).left_out.unwrap_or_else(|| self.add_count());
        self.pass(selection).left_out = Some(left_out);
        Counter { count: rows, less: Some(left_out) }
    }

    /// Where the state of `op` over `selection` starts. Aggregates that need the same one share it.
    pub(super) fn state(&mut self, selection: Selection, op: Op, data_type: &Type) -> usize {
        let known = self.pass(selection).folds.iter().find(|fold| fold.0 == op).map(|fold| fold.1);
        known.unwrap_or_else(|| {
            let at = self.add(op, data_type);
            self.fold_into(at, selection, op, data_type);
            at
        })
    }

    /// Has `selection` change words that another state started.
    pub(super) fn fold_into(&mut self, at: usize, selection: Selection, op: Op, data_type: &Type) {
        self.pass(selection).folds.push((op, at, op.fold(data_type)));
    }

    /// Adds each row of `batch` to the row of `words` that `targets` gives it.
    ///
    /// The last row of `words` belongs to no group. Rows that a pass leaves out are sent there, so
    /// that its loops need no branch.
    pub(super) fn update(
        &self,
        words: &mut [u64],
        batch: &Slice<'_, '_>,
        targets: Targets<'_>,
    ) -> Result<(), Overflow> {
        let width = self.width;
        if let Some(at) = self.rows {
            kernels::count(&mut words[at..], width, targets);
        }
        for pass in &self.passes {
            let mask = pass.selection.mask(batch);
            let fold_all = |words: &mut [u64], targets| {
                let Some(column) = pass.selection.column else { return Ok(()) };
                (pass.folds.iter()).try_for_each(|(_, at, fold)| {
                    fold(&mut words[*at..], width, targets, batch, column)
                })
            };
            if !mask.any() {
                fold_all(words, targets)?;
                continue;
            }
            let (spare, mut groups) = (words.len() - width, [0; BATCH]);
            let groups = &mut groups[..targets.groups.len()];
            groups.copy_from_slice(targets.groups);
            let nobody = (spare / width) as u32;
            mask.for_each_left_out(|row| {
                if let Some(at) = pass.left_out {
                    words[groups[row] as usize * width + at] += 1;
                }
                groups[row] = nobody;
            });
            let folded = fold_all(words, Targets { groups, run_ends: &[] });
            words[spare..].fill(0);
            folded?;
        }
        Ok(())
    }

    /// Merges each row of `saved` into the row of its group.
    pub(super) fn merge(
        &self,
        words: &mut [u64],
        groups: &[u32],
        saved: &[u64],
    ) -> Result<(), Overflow> {
        if groups.is_empty() {
            return Ok(());
        }
        (self.states.iter())
            .try_for_each(|&(at, merge)| merge(&mut words[at..], self.width, groups, &saved[at..]))
    }
}
