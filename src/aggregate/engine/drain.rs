//! Giving groups out, one short step at a time.

use std::ops::Range;

use allocator_api2::vec::Vec;

use super::{
    Engine, Table,
    index::{KeyHasher, MAX_GROUPS},
    level::FRAME,
    pages::filled,
    record::Records,
};
use crate::{
    Account, AllocSet, Root, Shared,
    aggregate::{Aggregate, Error, codec::KeyCodec},
};

/// Once this many partitions in a row did not fit, the rest are partitioned without a try.
const OVERFLOWS_TO_GIVE_UP: usize = 2;

pub(super) enum Phase {
    /// Taking the caller's rows.
    Input,
    /// Between partitions.
    Next,
    /// Aggregating a partition of the innermost level.
    Read,
    /// Giving out the table's groups, of which these are left.
    Output { left: Range<usize> },
}

pub(in crate::aggregate) enum Progress {
    /// There are groups to [`take`](Engine::take).
    Ready,
    Working,
    Done,
}

/// Room for a frame, after the start of a record that the previous frame cut short.
pub(super) struct ReadBuffer {
    bytes: Vec<u8, Shared>,
    carried: usize,
}

impl<C: KeyCodec, G: Aggregate> Engine<C, G> {
    /// Ends the input if it is still open, and does one step of work: at most a frame of records,
    /// with any flush or spill that they cause.
    #[inline]
    pub(in crate::aggregate) fn advance(&mut self, aggregate: &G) -> Result<Progress, Error> {
        match &self.phase {
            Phase::Output { left } if !left.is_empty() => Ok(Progress::Ready),
            _ => self.step(aggregate),
        }
    }

    fn step(&mut self, aggregate: &G) -> Result<Progress, Error> {
        match self.phase {
            Phase::Input => self.end_input(aggregate)?,
            Phase::Output { .. } => {
                self.clear_table();
                self.phase = Phase::Next;
            }
            Phase::Next if self.levels.is_empty() => return Ok(Progress::Done),
            Phase::Next => self.next_partition(aggregate)?,
            Phase::Read => {
                if !self.read(|engine, records| engine.feed_batch(aggregate, records))? {
                    self.end_input(aggregate)?;
                }
            }
        }
        Ok(Progress::Working)
    }

    /// Takes the positions of at most `most` finished groups, for [`group`](Self::group).
    #[inline]
    pub(in crate::aggregate) fn take(&mut self, most: usize) -> Range<usize> {
        let Phase::Output { left } = &mut self.phase else { return 0..0 };
        let taken = left.start..left.start + left.len().min(most);
        left.start = taken.end;
        taken
    }

    #[inline(always)]
    pub(in crate::aggregate) fn group<'s>(
        &'s self,
        aggregate: &'s G,
        at: usize,
    ) -> Result<(C::Raw<'s>, G::Output<'s>), Error> {
        self.table.as_ref().expect("the position came from a table").group(aggregate, at)
    }

    /// After the last row, or the last record of a partition.
    fn end_input(&mut self, aggregate: &G) -> Result<(), Error> {
        if self.out.is_some() {
            return self.finish_level(aggregate);
        }
        if let Some(level) = self.levels.last_mut() {
            level.overflows = (0, 0);
        }
        self.phase = Phase::Output { left: 0..self.table.as_ref().map_or(0, Table::len) };
        Ok(())
    }

    fn finish_level(&mut self, aggregate: &G) -> Result<(), Error> {
        self.flush(aggregate)?;
        (self.table, self.bypass, self.phase) = (None, 0, Phase::Next);
        let Some(out) = self.out.take() else { return Ok(()) };
        let (level, resident) = out.finish(&mut self.disk)?;
        if let Some(parent) = self.levels.last_mut() {
            parent.overflows = (parent.overflows.0 + 1, level.fanout);
        }
        self.levels.push(level);
        self.resident = resident;
        self.hasher = KeyHasher::new(self.seed, self.levels.len());
        Ok(())
    }

    /// Starts on the next partition of the innermost level, or drops that level.
    fn next_partition(&mut self, aggregate: &G) -> Result<(), Error> {
        let Some(level) = self.levels.last_mut() else { return Ok(()) };
        if !level.start_partition() {
            self.levels.pop().expect("there is a level").discard(&mut self.disk);
            (self.table, self.resident) = (None, None);
            self.hasher = KeyHasher::new(self.seed, self.levels.len());
            return Ok(());
        }
        let (typical, overflows) = (level.groups / level.fanout, level.overflows);
        let longest_record = level.longest_record;
        self.budget.recover();
        self.prepare_buffer(aggregate, longest_record)?;
        (self.phase, self.bytes_read) = (Phase::Read, 0);
        if let (OVERFLOWS_TO_GIVE_UP.., fanout) = overflows
            && typical >= fanout
        {
            self.start_level(fanout)?;
            self.budget.split(self.budget.table.used());
            self.bypass = usize::MAX;
            return Ok(());
        }
        self.budget.favour_table(false);
        self.table.take_if(|_| self.budget.table_is_over());
        self.set_sizing(typical + typical / 4, MAX_GROUPS);
        Ok(())
    }

    fn prepare_buffer(&mut self, aggregate: &G, longest_record: usize) -> Result<(), Error> {
        let size = longest_record + FRAME;
        if self.buffer.as_ref().is_some_and(|buffer| buffer.bytes.len() >= size) {
            return Ok(());
        }
        (self.buffer, self.table) = (None, None);
        self.budget.favour_table(true);
        self.buffer = Some(ReadBuffer { bytes: self.new_buffer(aggregate, size)?, carried: 0 });
        Ok(())
    }

    /// Allocates a buffer to feed items from, and spills to make room for it if need be.
    #[cold]
    pub(in crate::aggregate) fn new_buffer(
        &mut self,
        aggregate: &G,
        size: usize,
    ) -> Result<Vec<u8, Shared>, Error> {
        let allocate = |account: &Account| {
            let root = Root::builder("buffer", AllocSet::new()).account(account).build()?;
            filled(0, size, root.into_shared())
        };
        allocate(&self.budget.table).or_else(|_| {
            self.spill(aggregate)?;
            self.budget.favour_table(true);
            allocate(&self.budget.table).map_err(|refusal| {
                self.too_large(refusal, |size, limit| Error::RowTooLarge { size, limit })
            })
        })
    }

    /// Gives `consume` the records of the current partition's next frame. False at its end.
    #[inline]
    fn read(
        &mut self,
        consume: impl FnOnce(&mut Self, &mut Records<'_, C>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let (Some(level), Some(mut buffer)) = (self.levels.last_mut(), self.buffer.take()) else {
            unreachable!("a partition was started");
        };
        let target =
            buffer.bytes.get_mut(buffer.carried..buffer.carried + FRAME).ok_or(Error::Corrupt)?;
        let read = level.read(self.resident.as_mut(), &mut self.disk, target)?;
        if let Some(size) = read {
            self.bytes_read += size as u64;
            let end = buffer.carried + size;
            let mut records = Records::new(&buffer.bytes[..end]);
            consume(self, &mut records)?;
            buffer.carried = records.bytes.len();
            if buffer.carried < end {
                buffer.bytes.copy_within(end - buffer.carried..end, 0);
            }
        } else if buffer.carried > 0 {
            return Err(Error::Corrupt);
        }
        self.buffer = Some(buffer);
        Ok(read.is_some())
    }

    /// Ends the input, and feeds all that it came to into `target`.
    pub(in crate::aggregate) fn pour_into(
        &mut self,
        target: &mut Self,
        aggregate: &G,
    ) -> Result<(), Error> {
        self.finish_level(aggregate)?;
        while let Some(level) = self.levels.last_mut()
            && level.start_partition()
        {
            let longest_record = level.longest_record;
            self.prepare_buffer(aggregate, longest_record)?;
            while self.read(|_, records| target.feed_batch(aggregate, records))? {}
        }
        Ok(())
    }
}
