//! One engine's spill file, and its charge to the disk quota.
//!
//! The file is used as a stack. A deeper level is written above the level that it came from, and
//! the next deeper level overwrites it.

use std::{
    io::{self, IoSlice},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use crate::aggregate::{DiskQuota, Error, SpillFile, Storage};

/// Where and how an operator spills.
#[derive(Clone)]
pub struct SpillSettings {
    pub storage: Arc<dyn Storage>,
    pub quota: DiskQuota,
    pub compress: bool,
}

/// An engine's spill file, if it has one yet, and its counts of what was written.
pub struct Disk {
    pub space: SpillSettings,
    file: Option<SharedFile>,
    pub runs_written: u64,
    pub bytes_written: u64,
}

impl Disk {
    pub fn new(space: SpillSettings) -> Self {
        Self { space, file: None, runs_written: 0, bytes_written: 0 }
    }

    /// The engine's file, which is made when it is first needed.
    pub(super) fn file(&mut self) -> Result<SharedFile, Error> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let (file, quota) = (retry(|| self.space.storage.create())?, self.space.quota.clone());
        let file = OpenFile { file, quota, top: 0, len: 0, charged: 0 };
        Ok(self.file.insert(SharedFile(Arc::new(Mutex::new(file)))).clone())
    }
}

/// A handle to a spill file. One engine writes the file, but any engine that reads its partitions
/// may use it.
#[derive(Clone)]
pub(super) struct SharedFile(Arc<Mutex<OpenFile>>);

impl SharedFile {
    /// Fails if the storage panicked on another thread.
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, OpenFile>, Error> {
        self.0.lock().map_err(|_| Error::Failed)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A spill file and the accounting of its space.
pub(super) struct OpenFile {
    file: Box<dyn SpillFile>,
    quota: DiskQuota,
    /// Where the next write goes. Anything past it is no longer needed.
    top: u64,
    len: u64,
    /// The bytes charged to the quota: the length, less the space that was freed.
    charged: u64,
}

impl OpenFile {
    pub(super) fn top(&self) -> u64 {
        self.top
    }

    /// Writes all of `buffers` at the top. The quota is charged first, and only for growth of the
    /// file.
    pub(super) fn append(&mut self, mut buffers: &mut [IoSlice<'_>]) -> Result<(), Error> {
        let end = self.top + buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        let growth = end.saturating_sub(self.len);
        self.quota.charge(growth)?;
        self.len += growth;
        self.charged += growth;
        while self.top < end {
            match retry(|| self.file.write_at(self.top, buffers))? {
                0 => return Err(Error::Io(io::ErrorKind::WriteZero.into())),
                written => {
                    IoSlice::advance_slices(&mut buffers, written);
                    self.top += written as u64;
                }
            }
        }
        Ok(())
    }

    /// Fills `buffer` from `offset`. A file that ends too soon is corrupt.
    pub(super) fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let mut done = 0;
        while done < buffer.len() {
            match retry(|| self.file.read_at(offset + done as u64, &mut buffer[done..]))? {
                0 => return Err(Error::Corrupt),
                read => done += read,
            }
        }
        Ok(())
    }

    /// Frees the space of bytes that will never be read or written again.
    pub(super) fn release(&mut self, range: Range<u64>) -> Result<(), Error> {
        let freed = retry(|| self.file.release(range.clone()))?;
        let freed = freed.min(range.end - range.start).min(self.charged);
        self.charged -= freed;
        self.quota.release(freed);
        Ok(())
    }

    /// Lets `range` be overwritten, if it is at the top of the stack.
    pub(super) fn discard(&mut self, range: Range<u64>) {
        if self.top == range.end {
            self.top = range.start;
        }
    }

    pub(super) fn move_charge_to(&mut self, quota: &DiskQuota) -> Result<(), Error> {
        if !self.quota.is(quota) {
            quota.charge(self.charged)?;
            std::mem::replace(&mut self.quota, quota.clone()).release(self.charged);
        }
        Ok(())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.quota.release(self.charged);
    }
}

/// Repeats `call` for as long as it is interrupted.
fn retry<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
