//! The first stage of a two-stage aggregation. It has one table and never spills: when the table is
//! full, its groups are given to the caller as partial states.

use std::{fmt, ops::Range, sync::Arc};

use super::{
    Batch, Column, GroupBy,
    data::{BatchSlice, check_rows, check_shape},
    plan::Plan,
    table::{ColumnInput, ColumnTable},
};
use crate::{
    Account, Limit, OutOfMemory, Reason,
    aggregate::{
        Builder, Error, Stats,
        keys::KeyHasher,
        memory::Memory,
        neighbours::{self, OperatorAccount},
        policy::{self, BATCH, FullTable, Growth},
        table::{Full, GroupTable, TableSizing},
    },
};

/// The most rows that one call to `push` takes. Each call first checks this many rows, so a larger
/// number wastes more checks when the table fills early, and a smaller one takes more calls.
const ROWS_PER_CALL: usize = 16 * BATCH;

impl Builder<(), GroupBy> {
    /// Makes an operator for columns that gives partial states, and never uses the disk. So the
    /// settings for spilling do not apply.
    ///
    /// # Errors
    ///
    /// As for [`build`](#method.build-1).
    pub fn build_partial(self) -> Result<PartialAggregator, Error> {
        let (query, setup) = self.open()?;
        let (plan, account) = (Arc::new(Plan::new(&query, true)?), setup.memory.account.clone());
        let stage = FirstStage {
            table: None,
            memory: setup.memory.with_account(account.child("table", Limit::NONE)),
            hasher: KeyHasher::new(setup.seed, 0),
            growth: Growth { allowance: 0, expected: 0 },
            rows_to_pass: 0,
            was_full: false,
            ready: 0..0,
        };
        let (holder, stats) = (OperatorAccount::new(account), Stats::default());
        Ok(PartialAggregator { stage: Some(stage), plan, holder, batches: 0, stats })
    }
}

/// The first stage of a [`GroupBy`]: it merges the rows that it can within its memory, and gives
/// keys and partial states for a [later stage](GroupBy::merge_states) to merge.
///
/// The operator gives its groups out whenever it is full or is asked to spill, so a key may be
/// given many times. While grouping does not reduce the number of rows, it passes each row straight
/// on as a state. The states are ordinary columns, whose types [`Function`](super::Function) lists,
/// and can be sent or stored like any others.
///
/// ```
/// use memctx::aggregate::columns::{Array, Column, Function, GroupBy, Scalar, Type};
///
/// let query = GroupBy::new([Type::U8, Type::F64]).key(0).aggregate(Function::mean(1));
/// let mut partial = query.builder().limit(1 << 20).build_partial()?;
/// let mut last = query.merge_states().builder().limit(1 << 20).build()?;
///
/// let (columns, mut row) = ([Column::new(&[7u8, 7]), Column::new(&[1.0, 2.0])], 0);
/// while row < 2 {
///     row = partial.push(&columns, row)?;
///     if row == 2 {
///         partial.flush();
///     }
///     while let Some(states) = partial.next_batch(8192)? {
///         last.push(&Vec::from_iter(states.columns().iter().map(Array::as_column)))?;
///     }
/// }
/// let means = last.finish().next_batch(1)?.expect("there is a group");
/// assert_eq!(means.columns()[1].get(0), Scalar::Float(1.5));
/// # Ok::<(), memctx::aggregate::Error>(())
/// ```
pub struct PartialAggregator {
    /// `None` after an error or a panic.
    stage: Option<FirstStage>,
    plan: Arc<Plan>,
    holder: OperatorAccount,
    /// How many calls to `push` there have been. The table uses this number to notice a new batch,
    /// whose dictionaries may differ.
    batches: u64,
    stats: Stats,
}

impl PartialAggregator {
    /// Takes rows of a batch, starting at the row `from`, and returns the number of the first row
    /// that it did not take.
    ///
    /// The call stops when there are states to give out, or after some thousands of rows. So pull
    /// [`next_batch`](Self::next_batch) until it gives `None`, and then push the rest of the batch.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the batch is not well formed, and [`Error::Shortage`] if the next row
    /// needs memory that neighbours hold. This call has then taken nothing, and the operator can go
    /// on. Any other error ends the aggregation.
    ///
    /// # Panics
    ///
    /// If `from` is past the end of the batch.
    pub fn push(&mut self, columns: &[Column<'_>], from: usize) -> Result<usize, Error> {
        let end = check_shape(columns, &self.plan.types)?;
        assert!(from <= end, "the batch has no such row");
        let rows = from..end.min(from + ROWS_PER_CALL);
        (columns.iter().enumerate())
            .try_for_each(|(at, all)| check_rows(&all.slice(rows.clone()), at))?;

        let mut stage = self.stage.take().ok_or(Error::Failed)?;
        let mut next = from;
        self.batches += 1;
        while next < rows.end && stage.ready.is_empty() {
            let slice = BatchSlice { columns, rows: next..rows.end.min(next + BATCH) };
            let mut input = ColumnInput::new(slice, self.batches);
            let outcome = stage.add(&self.plan, &mut input);
            next = input.left.rows.start;
            if let Err(Error::Shortage(shortage)) = outcome {
                // Only a table with no rows reports a shortage, so this call has taken no rows and
                // the table can be dropped.
                self.stage = Some(FirstStage { table: None, ..stage });
                self.holder.ask(shortage, self.holder.account.used());
                return Err(self.holder.report(shortage));
            }
            outcome?;
            if self.holder.flag.is_requested() {
                break;
            }
        }
        self.holder.end_wait_for_rows();
        if stage.rows_to_pass > 0 {
            stage.make_ready();
        }
        self.stats.rows += (next - from) as u64;
        self.stage = Some(stage);
        Ok(next)
    }

    /// Makes all the groups that the operator holds ready to be pulled. Call this after the last
    /// row.
    pub fn flush(&mut self) {
        if let Some(stage) = &mut self.stage {
            stage.make_ready();
        }
    }

    /// Gives up to `most` of the groups that are ready, or `None` if there are none for now.
    ///
    /// If an account above has asked the operator to spill, all its groups are ready, and their
    /// memory is released once the last has been pulled.
    ///
    /// # Errors
    ///
    /// If a state overflows, or a custom function fails. Any error ends the aggregation.
    ///
    /// # Panics
    ///
    /// If `most` is zero.
    pub fn next_batch(&mut self, most: usize) -> Result<Option<Batch>, Error> {
        assert!(most > 0, "a batch needs room for a group");
        let mut stage = self.stage.take().ok_or(Error::Failed)?;
        let asked = self.holder.flag.is_requested();
        if asked {
            stage.make_ready();
        }
        let limit = self.holder.account.limit().hard_bytes().unwrap_or(usize::MAX);
        let batch = stage.output(&self.plan, most, policy::output_bytes(limit))?;
        if asked && stage.ready.is_empty() {
            stage.table = None;
            self.holder.flag.clear();
        }
        self.stats.groups += batch.as_ref().map_or(0, Batch::len) as u64;
        self.stage = Some(stage);
        Ok(batch)
    }

    /// Whether an account above has asked for memory, which pulling the batches will release.
    #[must_use]
    pub fn is_spill_requested(&self) -> bool {
        self.holder.flag.is_requested()
    }

    /// Waits until an account above asks for memory. An idle task awaits this alongside its other
    /// work, and then pulls the batches.
    pub fn spill_requested(&self) -> impl Future<Output = ()> + Send + Unpin + '_ {
        self.holder.flag.requested()
    }

    /// As [`Aggregator::wait_for_memory`](super::Aggregator::wait_for_memory).
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if a host's [`Budget`](crate::Budget) refuses, which cannot be waited
    /// for.
    pub async fn wait_for_memory(&mut self) -> Result<(), Error> {
        self.holder.wait().await
    }

    /// What the operator has done so far. The count of groups is the number of rows that it has
    /// given out.
    #[must_use]
    pub fn stats(&self) -> Stats {
        Stats { peak: self.holder.account.peak(), ..self.stats }
    }

    /// The account to which all the operator's memory is charged.
    #[must_use]
    pub fn account(&self) -> &Account {
        &self.holder.account
    }
}

impl fmt::Debug for PartialAggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PartialAggregator")
            .field("account", &self.holder.account.name())
            .field("stats", &self.stats())
            .field("failed", &self.stage.is_none())
            .finish_non_exhaustive()
    }
}

/// The table, and where it is in its cycle of filling up and being given out.
struct FirstStage {
    /// `None` until a row needs a table, and again after the table's memory has been released.
    table: Option<ColumnTable>,
    /// The table's own account, a child of the operator's. Its limit is the allowance, so it
    /// refuses before any account above does, and only the operator decides when to ask neighbours
    /// to spill.
    memory: Memory,
    hasher: KeyHasher,
    /// Includes the allowance: the bytes that the table may hold before its growth is reconsidered.
    growth: Growth,
    /// How many more rows are passed on without a lookup, each as a group of its own.
    rows_to_pass: usize,
    /// Whether the ready groups come from a table that was full. Only then does their number show
    /// whether grouping reduces the rows enough to be worthwhile.
    was_full: bool,
    /// The groups that are still to be given out. The table takes no rows until they have been.
    ready: Range<usize>,
}

impl FirstStage {
    fn operator_account(&self) -> &Account {
        self.memory.account.parent().expect("the table's account has a parent")
    }

    /// The most bytes that the table could hold now: what it has, plus what is available.
    fn total_room(&self) -> usize {
        self.memory.account.used().saturating_add(self.operator_account().available())
    }

    fn first_allowance(&self) -> usize {
        policy::first_allowance(self.total_room()).max(policy::MIN_ALLOWANCE)
    }

    fn allow(&mut self, growth: Growth) {
        self.growth = growth;
        self.memory.account.set_limit(Limit::hard(growth.allowance));
    }

    /// Marks every group that has rows as ready, unless groups are already being given out.
    fn make_ready(&mut self) {
        if self.ready.is_empty() {
            let with_rows = |table: &mut ColumnTable| table.len() - table.tally().empty_groups;
            self.ready = 0..self.table.as_mut().map_or(0, with_rows);
        }
    }

    /// Adds rows until none is left, or until the table is full and its groups have been made
    /// ready.
    fn add(&mut self, plan: &Arc<Plan>, input: &mut ColumnInput<'_, '_>) -> Result<(), Error> {
        // Set once an empty table has refused a row. The row is then tried once more, in a new
        // table that may use all the available memory.
        let mut stuck = false;
        while !input.left.rows.is_empty() && self.ready.is_empty() {
            let Some(table) = &mut self.table else {
                let allowance = if stuck { self.total_room() } else { self.first_allowance() };
                self.allow(Growth { allowance, expected: 0 });
                let table = ColumnTable::new(plan, &self.memory, self.hasher.clone());
                match table {
                    Ok(table) => self.table = Some(table),
                    Err(refusal) if !stuck && refusal.reason() == Reason::Limit => stuck = true,
                    Err(refusal) => return Err(self.row_too_large(Some(refusal))),
                }
                continue;
            };
            let (refusal, state_grew) =
                match input.add_some(plan, table, BATCH, self.rows_to_pass > 0) {
                    Ok(()) => continue,
                    Err(Full::Failed(error)) => return Err(*error),
                    Err(Full::Groups) => {
                        let room: &mut dyn TableSizing = table;
                        match room.enlarge(room.group_size(), self.growth, true) {
                            Ok(true) => continue,
                            refused => (refused.err(), false),
                        }
                    }
                    Err(Full::Crowded) => (None, false),
                    Err(Full::Refused(refusal)) => (Some(refusal), false),
                    Err(Full::Outgrown(refusal)) => (Some(refusal), true),
                };
            if table.tally().rows > 0 {
                self.grow_or_make_ready(state_grew);
            } else if !stuck {
                (self.table, stuck) = (None, true);
            } else {
                return Err(self.row_too_large(refusal));
            }
        }
        Ok(())
    }

    /// The error for a row that even an empty table refused. It is a shortage if the row could fit
    /// once neighbours have freed memory.
    fn row_too_large(&self, refusal: Option<OutOfMemory>) -> Error {
        let was_cramped = self.growth.allowance < neighbours::lowest_limit(self.operator_account());
        let shortage =
            |refusal| neighbours::shortage(self.operator_account(), refusal, was_cramped);
        if let Some(shortage) = refusal.as_ref().and_then(shortage) {
            return Error::Shortage(shortage);
        }
        match refusal {
            Some(refusal) if !matches!(refusal.reason(), Reason::Limit) => refusal.into(),
            _ => {
                let more = refusal.map_or(0, |refusal| refusal.requested());
                let size = self.memory.account.used().saturating_add(more);
                Error::RowTooLarge { size, limit: self.total_room() }
            }
        }
    }

    /// Raises the allowance of a full table if the policy finds that worthwhile, and otherwise
    /// makes its groups ready. `state_grew` says that memory was refused to a group that already
    /// had rows.
    fn grow_or_make_ready(&mut self, state_grew: bool) {
        let (total_room, allowance) = (self.total_room(), self.growth.allowance);
        let table: &mut dyn TableSizing = self.table.as_mut().expect("a table is full");
        let (groups, group_size) = (table.len(), table.group_size());
        let full = FullTable {
            groups,
            group_size,
            allowance,
            keys: table.keys(),
            state_grew,
            can_pass: false,
        };
        match policy::grow(full, total_room).filter(|_| self.rows_to_pass == 0) {
            Some(growth) => self.allow(growth),
            None => {
                neighbours::ask_the_larger(self.operator_account(), allowance);
                self.make_ready();
            }
        }
        self.was_full = !self.ready.is_empty();
    }

    /// Gives up to `most` ready groups, in about `bytes` at most. After the last of them, decides
    /// how many rows to pass on, and clears the table, or drops it if it has outgrown its first
    /// allowance.
    fn output(&mut self, plan: &Plan, most: usize, bytes: usize) -> Result<Option<Batch>, Error> {
        let Some(table) = self.table.as_mut().filter(|_| !self.ready.is_empty()) else {
            return Ok(None);
        };
        let end = self.ready.start + self.ready.len().min(most);
        let batch = table.output(plan, self.ready.start..end, bytes)?;
        self.ready.start += batch.len();
        if self.ready.is_empty() {
            self.rows_to_pass = match std::mem::take(&mut self.was_full) && self.rows_to_pass == 0 {
                true => policy::pass_on(table.tally().rows, self.ready.end),
                false => self.rows_to_pass.saturating_sub(self.ready.end),
            };
            table.clear();
            if table.held() > self.first_allowance() {
                self.table = None;
            }
        }
        Ok(Some(batch))
    }
}
