//! Adding a slice of input to a table, or passing it on to partitions.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    column_table::ColumnTable,
    keys::{AnyKeys, with_keys},
    resolve::{LookupHints, LookupResult},
    states::GroupStates,
};
use crate::aggregate::{
    columns::{
        data::{BatchSlice, INLINE_COLUMNS},
        plan::Plan,
        words::LONG_STREAK,
    },
    partitions::PartitionWriter,
    policy::{BATCH, MANY_GROUPS},
    table::{Full, GroupTable, TableSource, count_changes},
};

/// If streaks average more than this many rows, the next lookup hashes only the first key of each
/// streak. For shorter streaks, finding their ends and giving up prefetching costs more than it
/// saves.
const LOOKUP_STREAK: usize = 4;

/// A slice of checked input, and how much of it the table has taken.
pub struct ColumnInput<'c, 'a> {
    /// The rows that are still to be taken.
    pub left: BatchSlice<'c, 'a>,
    /// The number of the caller's batch, by which the table notices that a dictionary may have
    /// changed.
    batch_number: u64,
    /// Set while memory is refused even for the first row. Rows are then tried singly, so that the
    /// keys of later rows do not use up the memory that the first row's state needs.
    one_at_a_time: bool,
}

impl<'c, 'a> ColumnInput<'c, 'a> {
    pub fn new(left: BatchSlice<'c, 'a>, batch_number: u64) -> Self {
        debug_assert!(left.rows.len() <= BATCH);
        Self { left, batch_number, one_at_a_time: false }
    }

    /// Adds up to `most` rows to `table`, and removes them from `self.left`. With `append`, each
    /// row becomes a new group without a lookup. An error says why the next row was not taken; the
    /// rows before it have been added.
    pub fn add_some(
        &mut self,
        plan: &Plan,
        table: &mut ColumnTable,
        most: usize,
        append: bool,
    ) -> Result<(), Full> {
        let ColumnTable { keys, states, tally } = table;
        let mut rows = self.left.rows.len().min(if self.one_at_a_time { 1 } else { most });
        let mut slice = self.left.clone();
        let before = with_keys!(&*keys, keys => keys.index.len());
        if append {
            rows = rows.min(states.capacity.saturating_sub(before).max(1));
        }
        states.widen_for(plan, &slice)?;
        if !plan.customs.is_empty() {
            rows = rows.min(states.accumulators.max_rows());
            slice.rows.end = slice.rows.start + rows;
            let columns = plan.customs.iter().flat_map(|custom| &custom.columns);
            let bytes = columns.map(|&column| slice.column(column).string_bytes()).sum();
            let refused = if before > 0 { Full::Outgrown } else { Full::Refused };
            // This stays set only if the reservation is refused. Otherwise it is recomputed below.
            self.one_at_a_time = true;
            states.accumulators.reserve(rows, bytes).map_err(refused)?;
        }
        slice.rows.end = slice.rows.start + rows;

        let mut groups = [0; BATCH];
        let all_rows = slice.columns.first().map_or(0, |column| column.len());
        let hints = LookupHints {
            append,
            has_streaks: tally.has_streaks,
            batch: (self.batch_number, all_rows),
        };
        let (columns, types) = (slice.select(&plan.keys), &plan.key_types);
        let mut result =
            with_keys!(keys, keys => keys.look_up(&columns, types, hints, &mut groups[..rows]));
        let after = with_keys!(&*keys, keys => keys.index.len());
        if after > before {
            states.grow(after);
        }
        let taken = |result: &LookupResult| result.as_ref().err().map_or(rows, |full| full.0);
        slice.rows.end = slice.rows.start + taken(&result);
        // Stores are updated first, because they can be refused memory part of the way through. The
        // other states then take only the rows that the stores took.
        if !plan.stores.is_empty() {
            result =
                states.update_stores(plan, &slice, &groups[..slice.rows.len()], before).and(result);
            slice.rows.end = slice.rows.start + taken(&result);
            // The lookup may have added groups for rows that a store then refused.
            let reached = groups[..slice.rows.len()].iter().max().map_or(0, |&last| last + 1);
            tally.empty_groups = after - (before - tally.empty_groups).max(reached as usize);
        }

        let groups = &groups[..slice.rows.len()];
        self.one_at_a_time = groups.is_empty() && !matches!(result, Err((_, Full::Groups)));
        if !groups.is_empty() {
            let changes = count_changes(groups, |_| true);
            let has_streaks = changes < groups.len() / LONG_STREAK;
            plan.layout.update(&mut states.words, states.width, &slice, groups, has_streaks)?;
            if !plan.customs.is_empty() {
                states.accumulators.grow(plan, after)?;
                states.accumulators.update(plan, &slice, groups)?;
            }
            tally.rows += groups.len() as u64;
            tally.has_streaks = changes < groups.len() / LOOKUP_STREAK;
            // Count how often rows return to the older half of the groups. The policy estimates the
            // number of distinct keys from that.
            if after > before && before >= MANY_GROUPS {
                let old = before as u32 / 2;
                tally.returns.add(
                    changes,
                    old as usize,
                    count_changes(groups, |group| group < old),
                );
            }
        }
        self.left.rows.start = slice.rows.end;
        result.map_err(|(_, full)| full)
    }
}

impl GroupStates {
    /// Adds each row to all the stores or, if one of them is refused memory, stops and adds that
    /// row to none. Groups numbered below `old` existed before this slice.
    fn update_stores(
        &mut self,
        plan: &Plan,
        slice: &BatchSlice<'_, '_>,
        groups: &[u32],
        old: usize,
    ) -> LookupResult {
        let inputs: SmallVec<[_; INLINE_COLUMNS]> = (plan.stores.iter())
            .map(|store| (slice.column(store.column), store.selection.mask(slice)))
            .collect();
        for (row, group) in groups.iter().map(|&group| group as usize).enumerate() {
            for (store, (column, mask)) in self.stores.iter_mut().zip(&inputs) {
                if mask.keeps(row) {
                    let refused = if group < old { Full::Outgrown } else { Full::Refused };
                    store.reserve(group, column, row).map_err(|refusal| (row, refused(refusal)))?;
                }
            }
            for (store, (column, mask)) in self.stores.iter_mut().zip(&inputs) {
                if mask.keeps(row) {
                    store.update(group, column, row);
                }
            }
        }
        Ok(())
    }
}

impl TableSource<ColumnTable> for ColumnInput<'_, '_> {
    fn is_empty(&self) -> bool {
        self.left.rows.is_empty()
    }

    fn add(&mut self, plan: &Arc<Plan>, table: &mut ColumnTable) -> Result<(), Full> {
        while !self.left.rows.is_empty() {
            self.add_some(plan, table, BATCH, false)?;
        }
        Ok(())
    }

    fn pass(
        &mut self,
        plan: &Arc<Plan>,
        table: &mut ColumnTable,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> Result<usize, Full> {
        let start = self.left.rows.start;
        if plan.has_only_words() {
            let ColumnTable { keys, states, tally } = table;
            let mut slice = self.left.clone();
            slice.rows.end = start + slice.rows.len().min(most);
            let passed =
                with_keys!(keys, keys => states.pass_words(plan, keys, slice, tally, out))?;
            self.left.rows.start += passed;
            return Ok(passed);
        }
        // Each row becomes a group, which is then saved as any other.
        let result = self.add_some(plan, table, most, true);
        let passed = self.left.rows.start - start;
        table.save(plan, 0..passed, out)?;
        table.clear();
        match result {
            Err(full) if passed == 0 || matches!(full, Full::Failed(_)) => Err(full),
            _ => Ok(passed),
        }
    }
}
