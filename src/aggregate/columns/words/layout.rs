//! Where each state lies in a row of words, and the loops that update and merge whole rows.

use super::{
    kernels::{Fold, Merge, Overflow, StateOp},
    lanes::{Lane, LaneInputs, Lanes},
    lookahead::Lookahead,
    readers::Counter,
    streaks,
    tile::{LONG_STREAK, TILE_ROWS, Targets},
};
use crate::aggregate::{
    columns::{
        Type,
        data::{BatchSlice, RowSelection},
    },
    policy::UNCACHED_GROUPS,
};

/// The states in a group's row of words, and the loops by which input changes them.
///
/// Most aggregates need to know how many values a group has had. Instead of a count for each
/// aggregate, a row has one count of all the group's input rows, and ends with a count of the rows
/// that each selection left out. The difference is the selection's count.
///
/// The left-out counts are all zero until a NULL or a filter leaves a row out. Until then a table
/// has *narrow* rows, which omit those counts. Rows that include them have the *full* width.
#[derive(Default)]
pub struct WordLayout {
    narrow_width: usize,
    /// The selections whose left-out rows are counted, from the last word of a row backwards.
    counted: Vec<RowSelection>,
    lanes: Lanes,
    /// The states that are not lanes: the rows that each reads, its index in a row, and its loop.
    folds: Vec<(RowSelection, usize, Fold)>,
    /// The index of each state that aggregates can share, as a sum and a mean of one column do.
    shared: Vec<(RowSelection, StateOp, usize)>,
    /// The index of each state of a narrow row, and the loop that merges saved copies of it.
    states: Vec<(usize, Merge)>,
}

impl WordLayout {
    pub fn narrow_width(&self) -> usize {
        self.narrow_width
    }

    pub fn full_width(&self) -> usize {
        self.narrow_width + self.counted.len()
    }

    /// Appends a state to the narrow row, and returns the index of its first word.
    fn add(&mut self, op: StateOp, data_type: &Type) -> usize {
        let (words, merge) = op.state(data_type);
        self.states.push((self.narrow_width, merge));
        self.narrow_width += words;
        self.narrow_width - words
    }

    /// Adds a word that is merged by addition, and returns its index. No loop updates it yet.
    pub fn add_count(&mut self) -> usize {
        self.add(StateOp::Add(1), &Type::U64)
    }

    /// Returns the counter of a group's rows in `selection`, and adds any words that it needs.
    pub fn counter(&mut self, selection: RowSelection) -> Counter {
        let all_rows = RowSelection { column: None, filter: None };
        let count = self.lanes.count.unwrap_or_else(|| self.add_count());
        self.lanes.count = Some(count);
        if selection != all_rows && !self.counted.contains(&selection) {
            self.counted.push(selection);
        }
        Counter { count, left_out: self.counted.iter().position(|&counted| counted == selection) }
    }

    /// Returns the index of the state that applies `op` to `selection`. The state is added unless
    /// another aggregate already has the same one.
    pub fn state(&mut self, selection: RowSelection, op: StateOp, data_type: &Type) -> usize {
        let known = self.shared.iter().find(|state| (state.0, state.1) == (selection, op));
        known.map(|state| state.2).unwrap_or_else(|| {
            let at = self.add(op, data_type);
            self.fold_into(at, selection, op, data_type);
            self.shared.push((selection, op, at));
            at
        })
    }

    /// Adds a loop that applies `op` to the rows of `selection`, and updates the existing words at
    /// `at`. A partial state that comes in two columns has two such loops.
    pub fn fold_into(&mut self, at: usize, selection: RowSelection, op: StateOp, data_type: &Type) {
        match op.lane(data_type) {
            Some(kind) => self.lanes.add(Lane { kind, selection, at }),
            None => self.folds.push((selection, at, op.fold(data_type))),
        }
    }

    /// Whether a counted selection leaves out a row of `slice`, which narrow rows cannot record.
    pub fn needs_full_width(&self, slice: &BatchSlice<'_, '_>) -> bool {
        self.counted.iter().any(|selection| selection.mask(slice).any())
    }

    /// Adds each input row of `slice` to the states of its group in `groups`. With `has_streaks`,
    /// looks in each tile for streaks that are long enough to add as a whole.
    ///
    /// The last row of `words` is a scratch row, which belongs to no group. Input rows that a fold
    /// leaves out are sent there, so that the fold's loop needs no branch.
    pub fn update(
        &self,
        words: &mut [u64],
        width: usize,
        slice: &BatchSlice<'_, '_>,
        groups: &[u32],
        has_streaks: bool,
    ) -> Result<(), Overflow> {
        for (from_end, selection) in self.counted[..width - self.narrow_width].iter().enumerate() {
            let last = width - 1 - from_end;
            (selection.mask(slice))
                .for_each_left_out(|row| words[groups[row] as usize * width + last] += 1);
        }
        let (mut inputs, mut streak_ends) = (LaneInputs::new(), [0; TILE_ROWS / LONG_STREAK]);
        let (mut lookahead, all_groups) = (Lookahead::new(slice), groups);
        for (groups, first) in groups.chunks(TILE_ROWS).zip(slice.rows.clone().step_by(TILE_ROWS)) {
            let tile = BatchSlice { columns: slice.columns, rows: first..first + groups.len() };
            let streak_ends =
                if has_streaks { streaks::find(groups, &mut streak_ends) } else { &[] };
            let targets = Targets { groups, streak_ends };
            // States are worth prefetching only if they miss the cache, and change with most rows.
            let to_prefetch = match words.len() / width.max(1) >= UNCACHED_GROUPS && !has_streaks {
                true => lookahead.states(words, width, &all_groups[first - slice.rows.start..]),
                false => lookahead.input(),
            };
            self.lanes.update(words, width, &tile, targets, &mut inputs, to_prefetch)?;
            for &(selection, at, fold) in &self.folds {
                let (column, mask) = (selection.column.expect("it reads"), selection.mask(&tile));
                if !mask.any() {
                    fold(&mut words[at..], width, targets, &tile, column)?;
                    continue;
                }
                let (scratch, kept) = (words.len() - width, &mut [0; TILE_ROWS][..groups.len()]);
                kept.copy_from_slice(groups);
                let scratch_group = (scratch / width) as u32;
                mask.for_each_left_out(|row| kept[row] = scratch_group);
                let targets = Targets { groups: kept, streak_ends: &[] };
                let folded = fold(&mut words[at..], width, targets, &tile, column);
                words[scratch..].fill(0);
                folded?;
            }
        }
        Ok(())
    }

    /// Merges each row of `saved` into the row of its group. All the rows have `width` words.
    pub fn merge(
        &self,
        words: &mut [u64],
        width: usize,
        groups: &[u32],
        saved: &[u64],
    ) -> Result<(), Overflow> {
        if groups.is_empty() {
            return Ok(());
        }
        let counts = (self.narrow_width..width).map(|at| (at, StateOp::Add(1).state(&Type::U64).1));
        (self.states.iter().copied().chain(counts))
            .try_for_each(|(at, merge)| merge(&mut words[at..], width, groups, &saved[at..]))
    }
}
