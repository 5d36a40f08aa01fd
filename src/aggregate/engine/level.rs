//! A set of partitions, and how it is laid out in the spill file.
//!
//! Each spill writes a *run*: a directory with an entry for each partition, and then each
//! partition's bytes in *frames*. A frame is a few pages and a checksum, and is verified before any
//! of it is used. The runs of a level are adjacent, and an entry tells where the next run starts, so
//! reading a partition in order takes no memory for each run.

use std::{io::IoSlice, ops::Range};

use smallvec::SmallVec;

use super::{
    disk::{Checksum, Disk},
    pages::Pages,
};
use crate::aggregate::{
    Error, Fixed,
    codec::{Encode, Inline},
};

pub(super) const MAX_FANOUT: usize = 256;
/// The most bytes in a frame, with its checksum.
pub(super) const FRAME: usize = 32 << 10;
/// The most pages in one call to write.
const WRITE_BATCH: usize = 256;

/// Where a partition's frames start, its bytes of data, the bytes of data in a page, and where the
/// run ends.
type Entry = (u64, u64, u32, u64);
const ENTRY: usize = Entry::SIZE + Checksum::SIZE;

/// The frames of one partition in one run that are still to be read.
#[derive(Default)]
struct Segment {
    offset: u64,
    len: u64,
    page: usize,
}

#[derive(Default)]
pub(super) struct Level {
    pub(super) fanout: usize,
    /// The bytes of all its records.
    pub(super) bytes: u64,
    /// No record is longer.
    pub(super) longest_record: usize,
    /// An estimate of how many different keys it has.
    pub(super) groups: usize,
    /// How many of the latest partitions, in a row, had to be partitioned again, and how widely.
    pub(super) overflows: (usize, usize),
    salt: u64,
    runs: Range<u64>,
    /// How many partitions have been started. The last of them is being read.
    started: usize,
    next_run: u64,
    segment: Segment,
}

/// The bytes of data in a full frame.
fn frame_capacity(page: usize) -> usize {
    (FRAME - Checksum::SIZE) / page * page
}

impl Level {
    pub(super) fn new(fanout: usize, salt: u64) -> Self {
        Self { fanout, salt, ..Self::default() }
    }

    pub(super) fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Moves all that is in `pages` to the file. Allocates nothing.
    pub(super) fn write_run(&mut self, pages: &mut Pages, disk: &mut Disk) -> Result<(), Error> {
        if pages.is_empty() {
            return Ok(());
        }
        if !self.has_runs() {
            self.runs = disk.top..disk.top;
            self.next_run = disk.top;
        }
        debug_assert_eq!(self.runs.end, disk.top, "the runs of a level are adjacent");
        let mut directory = [0; MAX_FANOUT * ENTRY];
        let directory = &mut directory[..self.fanout * ENTRY];
        self.seal_frames(pages, directory);

        let (page, frame) = (pages.capacity(), frame_capacity(pages.capacity()) as u64);
        let mut batch = SmallVec::<[IoSlice<'_>; WRITE_BATCH]>::new();
        batch.push(IoSlice::new(directory));
        for partition in 0..self.fanout {
            let (len, mut done) = (pages.len(partition), 0);
            for bytes in pages.iter(partition) {
                let size = (len - done).min(page as u64);
                done += size;
                let checksum = if done == len || done % frame == 0 { Checksum::SIZE } else { 0 };
                if batch.len() == WRITE_BATCH {
                    disk.append(&mut batch)?;
                    batch.clear();
                }
                batch.push(IoSlice::new(&bytes[..size as usize + checksum]));
            }
        }
        disk.append(&mut batch)?;
        drop(batch);
        disk.runs_written += 1;
        self.runs.end = disk.top;
        pages.clear();
        Ok(())
    }

    /// Fills in the directory, and puts each frame's checksum after the data of its last page.
    fn seal_frames(&self, pages: &mut Pages, directory: &mut [u8]) {
        let (page, frame) = (pages.capacity(), frame_capacity(pages.capacity()) as u64);
        let on_disk = |len: u64| len + len.div_ceil(frame) * Checksum::SIZE as u64;
        let mut offset = self.runs.end + directory.len() as u64;
        let end = offset + (0..self.fanout).map(|p| on_disk(pages.len(p))).sum::<u64>();
        for (partition, slot) in directory.chunks_exact_mut(ENTRY).enumerate() {
            let len = pages.len(partition);
            let (entry, sum) = slot.split_at_mut(Entry::SIZE);
            Inline::<Entry>((offset, len, page as u32, end)).copy_to(entry);
            let position = self.runs.end + (partition * ENTRY) as u64;
            sum.copy_from_slice(&self.checksum(position, entry, Entry::SIZE));

            let (mut checksum, mut done) = (Checksum::new(self.salt, offset), 0);
            pages.for_each_mut(partition, |bytes, size| {
                checksum.add(&bytes[..size]);
                done += size as u64;
                if done == len || done % frame == 0 {
                    bytes[size..][..Checksum::SIZE].copy_from_slice(&checksum.bytes());
                    checksum = Checksum::new(self.salt, offset + on_disk(done));
                }
            });
            offset += on_disk(len);
        }
    }

    fn checksum(&self, offset: u64, data: &[u8], page: usize) -> [u8; Checksum::SIZE] {
        let mut checksum = Checksum::new(self.salt, offset);
        data.chunks(page).for_each(|bytes| checksum.add(bytes));
        checksum.bytes()
    }

    /// Goes on to the next partition, if there is one.
    pub(super) fn start_partition(&mut self) -> bool {
        self.started += 1;
        self.next_run = self.runs.start;
        self.started <= self.fanout
    }

    /// Copies the next bytes of the current partition, perhaps none, to `target`, which has room for
    /// a frame. Returns how many, or `None` at the end of the partition.
    pub(super) fn read(
        &mut self,
        resident: Option<&mut Pages>,
        disk: &mut Disk,
        target: &mut [u8],
    ) -> Result<Option<usize>, Error> {
        let partition = self.started - 1;
        if let Some(pages) = resident {
            return Ok(pages.pop(partition, target));
        }
        if self.segment.len == 0 {
            if self.next_run == self.runs.end {
                return Ok(None);
            }
            let mut entry = [0; ENTRY];
            self.read_checked(disk, self.next_run + (partition * ENTRY) as u64, &mut entry, ENTRY)?;
            let (offset, len, page, end) = Entry::decode(&entry[..Entry::SIZE]);
            self.segment = Segment { offset, len, page: page as usize };
            self.next_run = end;
        }
        let Segment { offset, len, page } = self.segment;
        let size = len.min(frame_capacity(page) as u64) as usize;
        if size > 0 {
            self.read_checked(disk, offset, &mut target[..size + Checksum::SIZE], page)?;
            self.segment.offset += (size + Checksum::SIZE) as u64;
            self.segment.len -= size as u64;
        }
        Ok(Some(size))
    }

    /// Fills `target` with data and the checksum that follows it, and verifies them.
    fn read_checked(
        &self,
        disk: &mut Disk,
        offset: u64,
        target: &mut [u8],
        page: usize,
    ) -> Result<(), Error> {
        disk.read(offset, target)?;
        let (data, sum) = target.split_at(target.len() - Checksum::SIZE);
        if sum == self.checksum(offset, data, page) { Ok(()) } else { Err(Error::Corrupt) }
    }

    /// Lets later levels overwrite this one's runs, which are the last in the file.
    pub(super) fn discard(self, disk: &mut Disk) {
        if self.has_runs() {
            disk.top = self.runs.start;
        }
    }
}
