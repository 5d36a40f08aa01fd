//! Rows of columns on their way into a table.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{AnyKeys, ColumnTable, States, keys::Hints, with_keys};
use crate::aggregate::{
    columns::{
        plan::Plan,
        words::{LONG_RUN, Slice},
    },
    partitions::Writer,
    policy::{BATCH, MANY_GROUPS},
    table::{Full, Source, Table, count_changes},
};

/// Up to a [`BATCH`] of rows that have been checked.
pub struct Input<'c, 'a> {
    /// Those that are still to be taken.
    pub left: Slice<'c, 'a>,
    /// Names the caller's batch.
    batch: u64,
    /// Set while no row could be taken. The keys of later rows must not use up the memory then.
    one_at_a_time: bool,
}

impl<'c, 'a> Input<'c, 'a> {
    pub fn new(left: Slice<'c, 'a>, batch: u64) -> Self {
        debug_assert!(left.rows.len() <= BATCH);
        Self { left, batch, one_at_a_time: false }
    }

    /// Adds up to `most` rows to `table`, each as a group of its own if it should `append` them.
    pub fn add_some(
        &mut self,
        plan: &Plan,
        table: &mut ColumnTable,
        most: usize,
        append: bool,
    ) -> Result<(), Full> {
        let ColumnTable { keys, states, tally } = table;
        let mut rows = self.left.rows.len().min(if self.one_at_a_time { 1 } else { most });
        let mut batch = self.left.clone();
        let before = with_keys!(&*keys, keys => keys.index.len());
        if append {
            rows = rows.min(states.capacity.saturating_sub(before).max(1));
        }
        states.widen_for(plan, &batch)?;
        if !plan.customs.is_empty() {
            rows = rows.min(states.accumulators.most_rows());
            batch.rows.end = batch.rows.start + rows;
            let columns = plan.customs.iter().flat_map(|custom| &custom.columns);
            let bytes = columns.map(|&column| batch.column(column).string_bytes()).sum();
            let refused = if before > 0 { Full::Outgrown } else { Full::Refused };
            self.one_at_a_time = true;
            states.accumulators.reserve(rows, bytes).map_err(refused)?;
        }
        batch.rows.end = batch.rows.start + rows;

        let mut groups = [0; BATCH];
        let all_rows = batch.columns.first().map_or(0, |column| column.len());
        let hints = Hints { append, has_runs: tally.has_runs, batch: (self.batch, all_rows) };
        let (columns, types) = (batch.select(&plan.keys), &plan.key_types);
        let mut result =
            with_keys!(keys, keys => keys.look_up(&columns, types, hints, &mut groups[..rows]));
        let after = with_keys!(&*keys, keys => keys.index.len());
        if after > before {
            states.grow(after);
        }
        let taken =
            |result: &Result<(), (usize, Full)>| result.as_ref().err().map_or(rows, |full| full.0);
        batch.rows.end = batch.rows.start + taken(&result);
        if !plan.stores.is_empty() {
            result =
                states.update_stores(plan, &batch, &groups[..batch.rows.len()], before).and(result);
            batch.rows.end = batch.rows.start + taken(&result);
            let reached = groups[..batch.rows.len()].iter().max().map_or(0, |&last| last + 1);
            tally.empty_groups = after - (before - tally.empty_groups).max(reached as usize);
        }

        let groups = &groups[..batch.rows.len()];
        self.one_at_a_time = groups.is_empty() && !matches!(result, Err((_, Full::Groups)));
        if !groups.is_empty() {
            let changes = count_changes(groups, |_| true);
            let has_runs = changes < groups.len() / LONG_RUN;
            plan.layout.update(&mut states.words, states.width, &batch, groups, has_runs)?;
            if !plan.customs.is_empty() {
                states.accumulators.grow(plan, after)?;
                states.accumulators.update(plan, &batch, groups)?;
            }
            tally.rows += groups.len() as u64;
            tally.has_runs = changes < groups.len() / 4;
            if after > before && before >= MANY_GROUPS {
                let old = before as u32 / 2;
                tally.returns.add(
                    changes,
                    old as usize,
                    count_changes(groups, |group| group < old),
                );
            }
        }
        self.left.rows.start = batch.rows.end;
        result.map_err(|(_, full)| full)
    }
}

impl States {
    /// Adds each row to all the stores or, if one is refused memory, to none. The groups before
    /// `old` had rows already.
    fn update_stores(
        &mut self,
        plan: &Plan,
        batch: &Slice<'_, '_>,
        groups: &[u32],
        old: usize,
    ) -> Result<(), (usize, Full)> {
        let inputs: SmallVec<[_; 4]> = (plan.stores.iter())
            .map(|store| (batch.column(store.column), store.selection.mask(batch)))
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

impl Source<ColumnTable> for Input<'_, '_> {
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
        out: &mut Writer<'_>,
        most: usize,
    ) -> Result<usize, Full> {
        let start = self.left.rows.start;
        if plan.has_only_words() {
            let ColumnTable { keys, states, tally } = table;
            let mut batch = self.left.clone();
            batch.rows.end = start + batch.rows.len().min(most);
            let passed =
                with_keys!(keys, keys => states.pass_words(plan, keys, batch, tally, out))?;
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
