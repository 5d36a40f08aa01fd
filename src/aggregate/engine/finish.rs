//! The work after the last row: reading partitions back and giving out groups.
//!
//! The work is a state machine over [`Phase`]. Each step is short, so that a caller can yield or
//! answer a request to spill between any two.

use std::ops::Range;

use super::{Engine, Phase, remaining::RemainingGroups};
use crate::aggregate::{
    Error,
    partitions::{Level, SharedPartitions},
    policy::{self, OVERFLOWS_TO_GIVE_UP},
    table::{AnyTables, GroupTable, Role::Main, Tables},
};

/// The outcome of one step.
pub enum Progress {
    /// There are groups for [`Engine::take_groups`].
    Ready,
    Working,
    Done,
}

impl<T: GroupTable> Engine<Tables<T>> {
    /// Returns the spec, the table, and the numbers of up to `most` finished groups. The groups
    /// stay in the table until the next step.
    #[inline]
    pub fn take_groups(&mut self, most: usize) -> Option<(&T::Spec, &mut T, Range<usize>)> {
        let Phase::Output(left) = &mut self.phase else { return None };
        let (spec, table) =
            self.ingest.tables.is_open(Main).then(|| self.ingest.tables.typed(Main))?;
        Some((spec, table, left.next_range(most)))
    }

    /// Puts back the last `groups` of those just taken, so that they are given out again.
    pub fn put_back(&mut self, groups: usize) {
        if let Phase::Output(left) = &mut self.phase {
            left.put_back(groups);
        }
    }
}

impl Engine<dyn AnyTables + '_> {
    /// Ends the input if it is still open, and does one step of work.
    #[inline]
    pub fn advance(&mut self) -> Result<Progress, Error> {
        match &self.phase {
            Phase::Output(left) if !left.is_empty() => Ok(Progress::Ready),
            _ => self.step(),
        }
    }

    pub(super) fn step(&mut self) -> Result<Progress, Error> {
        if self.store.has_foreign_pages {
            self.store.adopt_pages(true)?;
            return Ok(Progress::Working);
        }
        match self.phase {
            _ if self.ingest.is_flushing() => self.ingest.flush_step(&mut self.store)?,
            Phase::Input | Phase::Ended => self.end_input()?,
            Phase::Output(_) => {
                self.ingest.clear_table();
                self.phase = Phase::Next;
            }
            Phase::Next if self.store.levels.is_empty() => return Ok(Progress::Done),
            Phase::Next => self.next_partition()?,
            Phase::Read(..) => self.read()?,
        }
        Ok(Progress::Working)
    }

    /// Does a step after the last row, or the last record of a partition. If the table has every
    /// group, output starts. Otherwise the table is flushed, and its partitions become a new level.
    fn end_input(&mut self) -> Result<(), Error> {
        let (groups, depth) = (self.ingest.groups(), self.store.levels.len());
        self.phase = Phase::Ended;
        if !self.ingest.has_partitions() && self.store.sealed.is_empty() {
            if let Some(overflows) = self.overflows.last_mut() {
                *overflows = (0, 0);
            }
            let rotation =
                if depth == 0 && groups <= policy::SMALL_RESULT { 0 } else { self.output_rotation };
            let first = (groups as u64 * u64::from(rotation)) >> 32;
            self.phase = Phase::Output(RemainingGroups::new(groups, first as usize));
            return Ok(());
        }
        if groups > 0 {
            return self.ingest.start_last_flush(&mut self.store, RemainingGroups::new(groups, 0));
        }
        let mut sets = std::mem::take(&mut self.store.sealed);
        sets.reserve_exact(1);
        sets.extend(self.ingest.take_partitions().map(SharedPartitions::new));
        let level = Level::new(sets)?;
        if let Some(overflows) = self.overflows.last_mut() {
            *overflows = (overflows.0 + 1, level.fanout);
        }
        self.enter(level);
        Ok(())
    }

    /// Makes `level` the innermost level, whose partitions are read next.
    pub(super) fn enter(&mut self, level: std::sync::Arc<Level>) {
        self.store.levels.push(level);
        self.overflows.push((0, 0));
        self.change_depth();
    }

    fn change_depth(&mut self) {
        self.ingest.restart(&self.store);
        self.phase = Phase::Next;
    }

    /// Starts on the next partition of the innermost level, or drops that level if it has no more.
    fn next_partition(&mut self) -> Result<(), Error> {
        // Get the memory before claiming a partition, so that a shortage does not lose one.
        let level = self.store.levels.last().expect("there is a level").clone();
        self.prepare_to_read(level.longest_record)?;
        // Only the outermost level has its disk space freed as it is read. The space of a deeper
        // level is left for the next one to overwrite.
        let Some(partition) = level.claim_partition(self.store.levels.len() == 1) else {
            self.store.levels.pop();
            self.overflows.pop();
            self.need.take_if(|need| need.depth > self.store.levels.len());
            self.change_depth();
            return Ok(());
        };
        self.phase = Phase::Read(partition, 0);
        // If the last partitions did not fit in a table, this one probably will not either.
        match self.overflows.last() {
            Some(&(OVERFLOWS_TO_GIVE_UP.., fanout)) if !self.has_few_groups() => {
                self.ingest.partition_all(&mut self.store, fanout)
            }
            overflows => {
                if matches!(overflows, Some((1, _))) && !self.has_few_groups() {
                    self.ingest.expect_overflow(&self.store);
                }
                self.ingest.plan_partition(&mut self.store);
                Ok(())
            }
        }
    }

    /// Whether the last table to overflow had few groups. Such partitions vary too much in size for
    /// one to predict whether the next will fit.
    fn has_few_groups(&self) -> bool {
        self.store.overflowed_groups < policy::MANY_GROUPS
    }

    /// Feeds the table from the buffer, after reading a little more of the partition if the buffer
    /// has no whole record.
    fn read(&mut self) -> Result<(), Error> {
        let (Phase::Read(partition, read), Some(buffer)) = (&mut self.phase, &mut self.buffer)
        else {
            unreachable!("a partition was started");
        };
        if !buffer.has_records() {
            let before = buffer.len();
            if !partition.read(buffer)? {
                self.phase = Phase::Ended;
                return Ok(());
            }
            *read += (buffer.len() - before) as u64;
            let level = self.store.levels.last().expect("the partition has a level");
            // If the table fills now, the bytes read so far are one tableful. So a partition of
            // average size needs this many tables, which decides the next level's fanout.
            let typical = level.bytes / level.fanout as u64;
            self.ingest.tables_needed = Some(typical.div_ceil((*read).max(1)));
        }
        if !buffer.has_records() {
            return Ok(());
        }
        match buffer.consume(|records| self.ingest.feed_records(&mut self.store, records)) {
            Err(Error::Shortage(shortage)) => self.defer_partition(shortage),
            outcome => outcome,
        }
    }

    /// What stays charged if the engine spills now, or 0 if that is only its floors.
    pub(in crate::aggregate) fn unspillable(&self) -> usize {
        if !self.flushes_on_request() && !self.can_give_up_output() {
            self.store.budget.charged_without_pages()
        } else {
            0
        }
    }

    /// Whether a request to spill flushes the table. A table that holds a whole partition is not
    /// flushed, because it is about to be given out and emptied anyway.
    pub(super) fn flushes_on_request(&self) -> bool {
        matches!(self.phase, Phase::Input) || self.ingest.has_partitions()
    }

    /// Whether the table holds a large result that was never partitioned, and that can be flushed
    /// instead of given out. Requiring `can_pass` rules out a custom function's accumulator, which
    /// must not be asked to save groups once it has given results.
    fn can_give_up_output(&self) -> bool {
        matches!(self.phase, Phase::Output(_))
            && self.store.levels.is_empty()
            && self.ingest.groups() > policy::SMALL_RESULT
            && self.ingest.tables.capabilities().can_pass
    }

    /// Turns a large result that never left its table into partitions, so that it can be spilled.
    pub(super) fn give_up_output(&mut self) -> Result<(), Error> {
        if self.can_give_up_output()
            && let Phase::Output(left) = std::mem::replace(&mut self.phase, Phase::Ended)
        {
            self.ingest.start_last_flush(&mut self.store, left)?;
        }
        Ok(())
    }
}
