//! Reading one partition back, a few pages at a time.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
};

use allocator_api2::vec::Vec;

use super::{Level, Records};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Error,
        memory::{Memory, filled},
        pages::HEADER,
        policy::STEPS_PER_CALL,
        spill::{READ_SIZE, RunCursor},
    },
};

/// A reader of one partition of a level, and so of all the records of some keys. It can be used on
/// any thread, while other threads read other partitions of the level.
pub struct Partition {
    level: Arc<Level>,
    number: usize,
    /// The index of the set that is being read.
    set: usize,
    /// How many partitions of that set have been read. A set with a larger fanout than the level
    /// has several to contribute.
    done: usize,
    cursor: RunCursor,
    /// Whether to free the space on disk of partitions that have been read.
    release: bool,
    /// The partitions of that set whose space the cursor is freeing, run by run.
    releasing: Range<usize>,
}

impl Level {
    /// Claims a partition that no other engine has. With `release`, the space of partitions on disk
    /// is freed as they are read. Otherwise it is left to be overwritten, which is quicker.
    pub fn claim_partition(self: &Arc<Self>, release: bool) -> Option<Partition> {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        (number < self.fanout).then(|| Partition::new(self.clone(), number, release))
    }
}

impl Partition {
    fn new(level: Arc<Level>, number: usize, release: bool) -> Self {
        let cursor = RunCursor::default();
        Self { level, number, set: 0, done: 0, cursor, release, releasing: 0..0 }
    }

    /// Does one short step, and adds what it read, perhaps nothing, to `buffer`. Returns false at
    /// the end of the partition.
    pub fn read(&mut self, buffer: &mut RecordBuffer) -> Result<bool, Error> {
        let Some(set) = self.level.sets.get(self.set) else {
            return if buffer.is_empty() { Ok(false) } else { Err(Error::Corrupt) };
        };
        let share = set.fanout / self.level.fanout;
        if !self.releasing.is_empty() {
            // Each run costs system calls, so one step frees space in only a limited number.
            for _ in 0..STEPS_PER_CALL {
                if !set.lock()?.runs.advance(&mut self.cursor) {
                    (self.releasing, self.cursor) = (0..0, RunCursor::default());
                    break;
                }
                self.cursor.release(self.releasing.clone())?;
            }
            return Ok(true);
        }
        if self.done == share {
            (self.set, self.done) = (self.set + 1, 0);
            return Ok(true);
        }

        let partition = self.number * share + self.done;
        if !self.cursor.has_frames() {
            // Look for a run and for a page under one lock. Otherwise another thread could spill
            // the pages in between, and their records would be missed.
            let mut partitions = set.lock()?;
            if !partitions.runs.advance(&mut self.cursor) {
                let page = partitions.pages.as_mut().and_then(|pages| pages.pop(partition));
                drop(partitions);
                if let Some(page) = page {
                    return buffer.push(&page[HEADER..]).map(|()| true);
                }
                (self.done, self.cursor) = (self.done + 1, RunCursor::default());
                if self.release {
                    self.releasing = set.finish(partition)?;
                }
                return Ok(true);
            }
            drop(partitions);
            self.cursor.enter(partition)?;
        }
        if self.cursor.has_frames() {
            buffer.end += self.cursor.read(buffer.room(READ_SIZE)?)?;
        }
        Ok(true)
    }
}

/// Records that were read and not yet merged. The last may be incomplete until the next read.
pub struct RecordBuffer {
    bytes: Vec<u8, Shared>,
    start: usize,
    end: usize,
    /// How many pieces of the first record have been merged.
    merged: usize,
    /// Whether the remaining bytes may hold a whole record.
    has_records: bool,
}

impl RecordBuffer {
    /// `size` must hold the longest record and the longest read.
    pub fn new(memory: &Memory, size: usize) -> Result<Self, OutOfMemory> {
        let bytes = filled(0, size, memory.root("buffer")?.into_shared())?;
        Ok(Self { bytes, start: 0, end: 0, merged: 0, has_records: false })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn len(&self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_records(&self) -> bool {
        self.has_records
    }

    /// Moves the remaining bytes to the front, and returns room for `size` more. That can fail only
    /// if the length of a record was damaged.
    fn room(&mut self, size: usize) -> Result<&mut [u8], Error> {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
        }
        self.has_records = true;
        self.bytes.get_mut(self.end..self.end + size).ok_or(Error::Corrupt)
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.room(bytes.len())?.copy_from_slice(bytes);
        self.end += bytes.len();
        Ok(())
    }

    /// Lends the records to `consume`, and keeps those that it leaves.
    #[inline]
    pub fn consume<R>(&mut self, consume: impl FnOnce(&mut Records<'_>) -> R) -> R {
        let mut records = Records::resume(&self.bytes[self.start..self.end], self.merged);
        let result = consume(&mut records);
        let (rest, merged) = records.rest();
        (self.start, self.merged) = (self.end - rest.len(), merged);
        self.has_records = !records.is_exhausted();
        result
    }
}
