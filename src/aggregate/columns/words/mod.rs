//! States of a fixed size. Those of one group lie side by side in a row of words, which start as zeroes.

mod kernels;
mod lanes;
mod lookahead;
mod packing;
pub(super) mod readers;
mod runs;

pub(super) use self::{
    kernels::Op,
    packing::{pack, packed_size, unpack},
    readers::{Counter, Integer, Reader},
    runs::run_len,
};

use self::{
    kernels::{Fold, Merge, Overflow, Targets},
    lanes::{Inputs, Lane, Lanes},
    lookahead::Lookahead,
};
use super::{Column, Type, data::Mask};
use crate::aggregate::policy::UNCACHED_GROUPS;

/// How many rows change their states together. Their inputs then stay in the level 1 cache.
const CHUNK: usize = 256;
/// Runs of a group are taken one at a time if they have this many rows on average.
pub(super) const LONG_RUN: usize = 8;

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
            batch.columns[column].mask_nulls_of(batch.rows.clone(), &mut mask);
        }
        if let Some(filter) = self.filter {
            batch.column(filter).mask_untrue(&mut mask);
        }
        mask
    }
}

/// Up to a [`BATCH`](crate::aggregate::policy::BATCH) of the rows of some columns.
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

/// What the words of a row are, and how rows of input change them.
///
/// A row ends with counts of the rows that each selection left out. Less those, the one count of all
/// rows serves every aggregate. They are all zero until a NULL or a filter leaves a row out, so until
/// then a table has *narrow* rows, which lack them.
#[derive(Default)]
pub(super) struct Layout {
    narrow_width: usize,
    /// The selections whose left-out rows are counted, from the last word of a row backwards.
    counted: Vec<Selection>,
    lanes: Lanes,
    /// The states that are not lanes.
    folds: Vec<(Selection, usize, Fold)>,
    /// Where each state starts that aggregates may share.
    shared: Vec<(Selection, Op, usize)>,
    /// Where each state of a narrow row starts, and how two of its kind are merged.
    states: Vec<(usize, Merge)>,
}

impl Layout {
    pub(super) fn narrow_width(&self) -> usize {
        self.narrow_width
    }

    pub(super) fn full_width(&self) -> usize {
        self.narrow_width + self.counted.len()
    }

    fn add(&mut self, op: Op, data_type: &Type) -> usize {
        let (words, merge) = op.state(data_type);
        self.states.push((self.narrow_width, merge));
        self.narrow_width += words;
        self.narrow_width - words
    }

    /// Adds a word that merges as a count does.
    pub(super) fn add_count(&mut self) -> usize {
        self.add(Op::Add(1), &Type::U64)
    }

    /// How many rows `selection` has in a group.
    pub(super) fn counter(&mut self, selection: Selection) -> Counter {
        let all_rows = Selection { column: None, filter: None };
        let count = self.lanes.count.unwrap_or_else(|| self.add_count());
        self.lanes.count = Some(count);
        if selection != all_rows && !self.counted.contains(&selection) {
            self.counted.push(selection);
        }
        Counter { count, less: self.counted.iter().position(|&counted| counted == selection) }
    }

    /// Where the state of `op` over `selection` starts. Aggregates that need the same one share it.
    pub(super) fn state(&mut self, selection: Selection, op: Op, data_type: &Type) -> usize {
        let known = self.shared.iter().find(|state| (state.0, state.1) == (selection, op));
        known.map(|state| state.2).unwrap_or_else(|| {
            let at = self.add(op, data_type);
            self.fold_into(at, selection, op, data_type);
            self.shared.push((selection, op, at));
            at
        })
    }

    /// Has `selection` change words that another state started.
    pub(super) fn fold_into(&mut self, at: usize, selection: Selection, op: Op, data_type: &Type) {
        match op.lane(data_type) {
            Some(kind) => self.lanes.add(Lane { kind, selection, at }),
            None => self.folds.push((selection, at, op.fold(data_type))),
        }
    }

    /// Whether narrow rows cannot take `batch`.
    pub(super) fn needs_full_width(&self, batch: &Slice<'_, '_>) -> bool {
        self.counted.iter().any(|selection| selection.mask(batch).any())
    }

    /// Adds each row of `batch` to the row of `words` that `groups` gives it. With `has_runs`, it
    /// looks for neighbours that share a group.
    ///
    /// The last row of `words` belongs to no group. Rows that a fold leaves out are sent there, so
    /// that its loop needs no branch.
    pub(super) fn update(
        &self,
        words: &mut [u64],
        width: usize,
        batch: &Slice<'_, '_>,
        groups: &[u32],
        has_runs: bool,
    ) -> Result<(), Overflow> {
        for (from_end, selection) in self.counted[..width - self.narrow_width].iter().enumerate() {
            let last = width - 1 - from_end;
            (selection.mask(batch))
                .for_each_left_out(|row| words[groups[row] as usize * width + last] += 1);
        }
        let (mut inputs, mut run_ends) = (Inputs::new(), [0; CHUNK / LONG_RUN]);
        let (mut lookahead, all) = (Lookahead::new(batch), groups);
        for (groups, first) in groups.chunks(CHUNK).zip(batch.rows.clone().step_by(CHUNK)) {
            let chunk = Slice { columns: batch.columns, rows: first..first + groups.len() };
            let run_ends = if has_runs { runs::find(groups, &mut run_ends) } else { &[] };
            let targets = Targets { groups, run_ends };
            let soon = match words.len() / width.max(1) >= UNCACHED_GROUPS && !has_runs {
                true => lookahead.states(words, width, &all[first - batch.rows.start..]),
                false => lookahead.input(),
            };
            self.lanes.update(words, width, &chunk, targets, &mut inputs, soon)?;
            for &(selection, at, fold) in &self.folds {
                let (column, mask) = (selection.column.expect("it reads"), selection.mask(&chunk));
                if !mask.any() {
                    fold(&mut words[at..], width, targets, &chunk, column)?;
                    continue;
                }
                let (spare, kept) = (words.len() - width, &mut [0; CHUNK][..groups.len()]);
                kept.copy_from_slice(groups);
                let nobody = (spare / width) as u32;
                mask.for_each_left_out(|row| kept[row] = nobody);
                let targets = Targets { groups: kept, run_ends: &[] };
                let folded = fold(&mut words[at..], width, targets, &chunk, column);
                words[spare..].fill(0);
                folded?;
            }
        }
        Ok(())
    }

    /// Merges each row of `saved` into the row of its group. All the rows have `width` words.
    pub(super) fn merge(
        &self,
        words: &mut [u64],
        width: usize,
        groups: &[u32],
        saved: &[u64],
    ) -> Result<(), Overflow> {
        if groups.is_empty() {
            return Ok(());
        }
        let counts = (self.narrow_width..width).map(|at| (at, Op::Add(1).state(&Type::U64).1));
        (self.states.iter().copied().chain(counts))
            .try_for_each(|(at, merge)| merge(&mut words[at..], width, groups, &saved[at..]))
    }
}
