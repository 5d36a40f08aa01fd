//! Writing the runs of one set of partitions, and reading one partition out of them.
//!
//! Each directory entry also says where its run ends. A reader finds the next run from that, so the
//! memory used does not grow with the number of adjacent runs.

use std::{
    io::IoSlice,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use smallvec::SmallVec;

use super::{
    file::{Disk, SharedFile},
    frame,
};
use crate::aggregate::{
    DiskQuota, Error, Fixed,
    codec::{Encode, Inline},
    pages::{CHECKSUM, Pages},
    policy::{MAX_FANOUT, MAX_PAGE},
};

/// The most bytes in one read, both before and after decompression. It must hold the largest frame.
/// More would save system calls, but enlarge every read buffer.
pub const READ_SIZE: usize = 32 << 10;
const _: () = assert!(MAX_PAGE <= READ_SIZE);
/// The most pages in one vectored write. More would save system calls, but their slices are on the
/// stack.
const WRITE_BATCH: usize = 256;

/// Where a partition's frames start, where they end, and where the run ends.
type DirectoryEntry = (u64, u64, u64);
const ENTRY_SIZE: usize = CHECKSUM + DirectoryEntry::SIZE;

/// Runs that are adjacent in one file.
struct FileStretch {
    file: SharedFile,
    range: Range<u64>,
}

/// All the runs of a set of partitions, oldest first.
pub struct Runs {
    fanout: usize,
    /// A number unique to this set, which its checksums cover. Stale runs at the same offset then
    /// fail verification.
    salt: u64,
    stretches: SmallVec<[FileStretch; 1]>,
    pub count: u64,
    pub bytes: u64,
}

impl Runs {
    pub fn new(fanout: usize) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let salt = MADE.fetch_add(1, Ordering::Relaxed);
        Self { fanout, salt, stretches: SmallVec::new(), count: 0, bytes: 0 }
    }

    /// Writes the pages of `partitions` as a run. The pages are turned into frames in place, so the
    /// caller must free them afterwards.
    pub fn write(
        &mut self,
        pages: &mut Pages,
        partitions: Range<usize>,
        disk: &mut Disk,
    ) -> Result<(), Error> {
        let shared = disk.file()?;
        let mut file = shared.lock()?;
        let start = file.top();
        let mut directory = [0; MAX_FANOUT * ENTRY_SIZE];
        let directory = &mut directory[..self.fanout * ENTRY_SIZE];

        let mut bounds = [start + directory.len() as u64; MAX_FANOUT + 1];
        for partition in 0..self.fanout {
            let mut end = bounds[partition];
            if partitions.contains(&partition) {
                pages.for_each_mut(partition, |page| {
                    frame::seal((self.salt, end), page, disk.space.compress);
                    end += page.len() as u64;
                });
            }
            bounds[partition + 1] = end;
        }
        let end = bounds[self.fanout];
        for (partition, entry) in directory.chunks_exact_mut(ENTRY_SIZE).enumerate() {
            Inline::<DirectoryEntry>((bounds[partition], bounds[partition + 1], end))
                .copy_to(&mut entry[..DirectoryEntry::SIZE]);
            frame::sign((self.salt, start + (partition * ENTRY_SIZE) as u64), entry);
        }

        let mut batch = SmallVec::<[IoSlice<'_>; WRITE_BATCH]>::new();
        batch.push(IoSlice::new(directory));
        for page in partitions.flat_map(|partition| pages.iter(partition)) {
            if batch.len() == WRITE_BATCH {
                file.append(&mut batch)?;
                batch.clear();
            }
            batch.push(IoSlice::new(page));
        }
        file.append(&mut batch)?;
        drop(file);

        match self.stretches.last_mut() {
            Some(last) if last.file.is(&shared) && last.range.end == start => last.range.end = end,
            _ => self.stretches.push(FileStretch { file: shared, range: start..end }),
        }
        self.count += 1;
        self.bytes += end - start;
        disk.runs_written += 1;
        disk.bytes_written += end - start;
        Ok(())
    }

    pub fn move_charge_to(&self, quota: &DiskQuota) -> Result<(), Error> {
        self.stretches.iter().try_for_each(|stretch| stretch.file.lock()?.move_charge_to(quota))
    }

    /// Puts `cursor` on the next run that it has not visited. Returns false if there is none.
    pub fn advance(&self, cursor: &mut RunCursor) -> bool {
        for (number, stretch) in self.stretches.iter().enumerate().skip(cursor.stretch) {
            if number != cursor.stretch || cursor.file.is_none() {
                let (file, run) = (Some(stretch.file.clone()), stretch.range.start);
                *cursor = RunCursor { file, salt: self.salt, stretch: number, run, frames: 0..0 };
            }
            if cursor.run < stretch.range.end {
                return true;
            }
        }
        false
    }
}

impl Drop for Runs {
    fn drop(&mut self) {
        while let Some(FileStretch { file, range }) = self.stretches.pop() {
            if let Ok(mut file) = file.lock() {
                file.discard(range);
            }
        }
    }
}

/// A position among runs. It does not borrow them, so a thread can read without holding the lock on
/// their set.
#[derive(Default)]
pub struct RunCursor {
    file: Option<SharedFile>,
    salt: u64,
    stretch: usize,
    /// The offset of the first run that has not been entered.
    run: u64,
    /// The offsets of the frames that are left to read in the run that was entered last.
    frames: Range<u64>,
}

impl RunCursor {
    fn file(&self) -> &SharedFile {
        self.file.as_ref().expect("the cursor was put on a run")
    }

    /// Reads and verifies the directory entry of `partition` in the next run.
    fn entry(&self, partition: usize) -> Result<DirectoryEntry, Error> {
        let (offset, mut entry) = (self.run + (partition * ENTRY_SIZE) as u64, [0; ENTRY_SIZE]);
        self.file().lock()?.read(offset, &mut entry)?;
        frame::verify((self.salt, offset), &entry).map(DirectoryEntry::decode)
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    /// Enters the next run, at the frames that it has for `partition`.
    pub fn enter(&mut self, partition: usize) -> Result<(), Error> {
        let (start, end, next_run) = self.entry(partition)?;
        (self.frames, self.run) = (start..end, next_run);
        Ok(())
    }

    /// Puts the data of the next frames in `target`, of [`READ_SIZE`] bytes, and returns its
    /// length.
    #[inline(never)]
    pub fn read(&mut self, target: &mut [u8]) -> Result<usize, Error> {
        let len = (self.frames.end - self.frames.start).min(READ_SIZE as u64) as usize;
        // The buffer stays on the stack, and only the bytes that are needed are zeroed.
        let mut stored = SmallVec::<[u8; READ_SIZE]>::new();
        stored.insert_from_slice(0, &[0; READ_SIZE][..len]);
        self.file().lock()?.read(self.frames.start, &mut stored)?;

        let (mut stored, mut filled) = (&*stored, 0);
        while let Some((frame, len)) = frame::first(stored)
            && let Some(target) = target.get_mut(filled..filled + len)
        {
            frame::open((self.salt, self.frames.start), frame, target)?;
            self.frames.start += frame.len() as u64;
            stored = &stored[frame.len()..];
            filled += len;
        }
        // Any one frame fits in `target`, so if none was read its lengths were damaged.
        if filled == 0 { Err(Error::Corrupt) } else { Ok(filled) }
    }

    /// Frees the space that `partitions` take in the next run, and moves past that run.
    pub fn release(&mut self, partitions: Range<usize>) -> Result<(), Error> {
        let (start, ..) = self.entry(partitions.start)?;
        let (_, end, next_run) = self.entry(partitions.end - 1)?;
        self.run = next_run;
        if start < end { self.file().lock()?.release(start..end) } else { Ok(()) }
    }
}
