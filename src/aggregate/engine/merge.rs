//! Merging the records in the pages, so that memory follows the groups and not the rows.
//!
//! A *round* feeds each partition in turn through a small table, and replaces its records with one
//! for each group. The first few partitions are a sample of the rest: if they do not shrink, the
//! round ends there. A round advances a little at a time, while rows keep arriving. Only the
//! partitions of the caller's input are merged, not those of deeper levels, and only until their
//! first spill.

use crate::aggregate::{
    Error,
    keys::KeyHasher,
    pages::PageCursor,
    partitions::{EngineStore, PartitionWriter, Partitions, RecordBuffer},
    policy::{self, Growth, Merged, Resident},
    table::{AnyTables, Full, Role::Merging},
};

/// A round is first judged once it has seen `1 / this` of the bytes. A smaller sample wastes less
/// on pages that do not shrink, but is less reliable.
const SAMPLE_DIVISOR: u64 = 128;

/// The part of the pages' limit that is counted on for records. The rest is a margin for partly
/// filled pages.
const USABLE_SIXTEENTHS: usize = 15;
/// A partition is rewritten only if its records outnumber its groups by more than `1 / this`. A
/// smaller gain is not worth the copy.
const LEAST_REPEATS_DIVISOR: usize = 32;

/// Schedules the rounds for one set of partitions.
pub(super) struct Merger {
    /// The size in bytes that the partitions must reach for the next round to start. It is 0 before
    /// the first is scheduled, and [`NEVER`] once merging has stopped.
    due: u64,
    /// The partition that is merged next.
    next: usize,
    round: Option<Box<Round>>,
}

/// The progress of one pass over the partitions.
struct Round {
    /// How many partitions are left.
    left: usize,
    /// The bytes that the finished partitions had before they were merged.
    before: usize,
    /// The bytes that they have now.
    after: usize,
    /// The groups that were found in them.
    groups: usize,
    buffer: Option<RecordBuffer>,
    cursor: PageCursor,
}

/// The outcome of one step on a partition.
enum MergeOutcome {
    /// This many records went into the table, and the partition has more pages.
    Read(usize),
    /// This many records went into the table, and they were the partition's last.
    Merged(usize),
    /// The partition does not fit in the memory for merging, and is left as it is.
    TooLarge,
}

const NEVER: u64 = u64::MAX;

impl Merger {
    pub(super) fn new() -> Self {
        Self { due: 0, next: 0, round: None }
    }

    pub(super) fn stop(&mut self, tables: &mut dyn AnyTables) {
        tables.discard(Merging);
        (self.due, self.round) = (NEVER, None);
    }

    pub(super) fn may_merge(&self, out: &Partitions) -> bool {
        self.due != NEVER && !out.has_spilled()
    }

    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.round.is_some()
    }

    #[inline]
    pub(super) fn is_due(&self, out: &Partitions) -> bool {
        self.is_active() || out.bytes >= self.due
    }

    /// How many more bytes may be written before [`advance`](Self::advance) should be called.
    pub(super) fn until_due(&self, out: &Partitions) -> u64 {
        if self.is_active() {
            policy::MERGED_AT_ONCE as u64
        } else {
            self.due.saturating_sub(out.bytes)
        }
    }

    /// Merges a number of records in proportion to `rows` of input. If that completes a round which
    /// paid off, returns how many groups the partitions have.
    pub(super) fn advance(
        &mut self,
        tables: &mut dyn AnyTables,
        store: &mut EngineStore,
        out: &mut Partitions,
        hasher: &KeyHasher,
        rows: usize,
    ) -> Result<Option<usize>, Error> {
        let total = store.budget.total();
        if self.due == 0 {
            // So far the pages hold the flush of one table, in which no key appears twice.
            self.schedule(store, out, true);
            return Ok(None);
        }
        let at_once = out.bytes <= policy::MERGED_AT_ONCE as u64;
        let mut credit = if at_once { usize::MAX } else { rows * policy::MERGES_PER_ROW };
        loop {
            if out.has_spilled() || policy::merge_reserve(total) == 0 {
                self.stop(tables);
                return Ok(None);
            }
            let round = self.round.get_or_insert_with(|| Round::new(out.fanout));
            if credit == 0 {
                return Ok(None);
            }
            let outcome = round.step(tables, store, out, hasher, self.next)?;
            if let MergeOutcome::Read(records) | MergeOutcome::Merged(records) = outcome {
                credit = credit.saturating_sub(records);
            }
            if let MergeOutcome::Read(_) = outcome {
                continue;
            }
            (self.next, round.left) = ((self.next + 1) % out.fanout, round.left - 1);
            let judged = round.left == 0 || round.before as u64 >= out.bytes / SAMPLE_DIVISOR;
            // Judge the round by the sizes before it began, so add back what it has gained.
            let gained = round.before.saturating_sub(round.after);
            let Resident { bytes, room } = resident(store, out);
            let began = Resident { bytes: bytes + gained, room: room.saturating_sub(gained) };
            let least = round.groups.saturating_mul(tables.capabilities().least_group_size);
            let sample = Merged { before: round.before, after: round.after, least };
            let pays = policy::merging_pays(sample, began, total);
            if judged && (!pays || round.left == 0) {
                let groups = round.groups;
                tables.discard(Merging);
                self.schedule(store, out, pays);
                return Ok(pays.then_some(groups));
            }
        }
    }

    /// Ends the round and sets when the next is due. `merged` says whether the pages are now free
    /// of repeats.
    fn schedule(&mut self, store: &EngineStore, out: &Partitions, merged: bool) {
        self.round = None;
        let interval = policy::merge_interval(resident(store, out), merged, store.budget.total());
        self.due = out.bytes.saturating_add(interval as u64).min(NEVER - 1);
    }
}

/// Measures the pages. Their free room leaves out a margin for partly filled pages, and half the
/// table's limit for its next flush.
fn resident(store: &EngineStore, out: &Partitions) -> Resident {
    let usable = store.budget.pages_limit() / 16 * USABLE_SIXTEENTHS;
    let kept = out.resident().saturating_add(store.budget.table_limit() / 2);
    Resident { bytes: out.bytes as usize, room: usable.saturating_sub(kept) }
}

impl Round {
    fn new(left: usize) -> Box<Self> {
        let cursor = PageCursor::default();
        Box::new(Self { left, before: 0, after: 0, groups: 0, buffer: None, cursor })
    }

    /// Merges the next page of a partition into the table. After the last page, replaces the
    /// partition's pages with the table's groups, if that saves enough.
    fn step(
        &mut self,
        tables: &mut dyn AnyTables,
        store: &mut EngineStore,
        out: &mut Partitions,
        hasher: &KeyHasher,
        partition: usize,
    ) -> Result<MergeOutcome, Error> {
        let data_in = |out: &Partitions| out.pages.as_ref().map_or(0, |all| all.data_in(partition));
        let before = data_in(out);
        if before == 0 {
            return Ok(MergeOutcome::Merged(0));
        }
        let outcome = match self.read(tables, store, out, hasher, partition) {
            Ok(MergeOutcome::Read(records)) => return Ok(MergeOutcome::Read(records)),
            Ok(outcome) => outcome,
            Err(Full::Failed(error)) => return Err(*error),
            Err(_) => MergeOutcome::TooLarge,
        };
        self.cursor = PageCursor::default();
        if let (MergeOutcome::Merged(_), Some(table)) = (&outcome, tables.get_mut(Merging)) {
            let groups = table.len();
            if table.tally().rows > (groups + groups / LEAST_REPEATS_DIVISOR) as u64 {
                out.pages.as_mut().expect("a page was read").clear(partition, None);
                out.bytes -= before as u64;
                let mut writer = PartitionWriter::new(out, store);
                tables.save(Merging, 0..groups, &mut writer)?;
                writer.finish()?;
            }
            self.groups += groups;
            tables.clear(Merging);
        } else {
            tables.discard(Merging);
            self.buffer = None;
        }
        self.before += before;
        self.after += data_in(out);
        Ok(outcome)
    }

    /// Merges the next page into the table. The page stays in its partition, so that the attempt
    /// can be abandoned.
    fn read(
        &mut self,
        tables: &mut dyn AnyTables,
        store: &EngineStore,
        out: &Partitions,
        hasher: &KeyHasher,
        partition: usize,
    ) -> Result<MergeOutcome, Full> {
        let (memory, pages) = (&store.budget.merging, out.pages.as_ref().expect("it has data"));
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            none => none.insert(RecordBuffer::new(memory, out.longest_record + pages.size())?),
        };
        if tables.get(Merging).is_none() {
            tables.open(Merging, memory, hasher)?;
        }
        let (data, is_last) = pages.peek(partition, &mut self.cursor);
        if buffer.len() + data.len() > buffer.size() {
            return Ok(MergeOutcome::TooLarge);
        }
        buffer.push(data)?;

        let before = tables.rows(Merging);
        while let Err(full) = buffer.consume(|records| tables.merge(Merging, records)) {
            let table = tables.get_mut(Merging).expect("it is open");
            let allowance = table.held().saturating_add(memory.account.available());
            let growth = Growth { allowance, expected: 0 };
            if !matches!(full, Full::Groups) || !table.enlarge(table.group_size(), growth, true)? {
                return Err(full);
            }
        }
        let records = (tables.rows(Merging) - before) as usize;
        Ok(if is_last { MergeOutcome::Merged(records) } else { MergeOutcome::Read(records) })
    }
}
