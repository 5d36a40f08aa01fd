//! One engine's spill file, used as a stack.

use std::{
    hash::Hasher,
    io::{self, IoSlice},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use foldhash::{SharedSeed, quality::FoldHasher};

use crate::aggregate::{Error, SpillFile, Storage};

/// The storage and quota that an operator's engines share.
pub(in crate::aggregate) struct Space {
    storage: Arc<dyn Storage>,
    quota: u64,
    used: AtomicU64,
}

impl Space {
    pub(in crate::aggregate) fn new(storage: Arc<dyn Storage>, quota: u64) -> Arc<Self> {
        Arc::new(Self { storage, quota, used: AtomicU64::new(0) })
    }
}

pub(super) struct Disk {
    space: Arc<Space>,
    file: Option<Box<dyn SpillFile>>,
    /// Where the next write goes. What lies past it has been read, and is overwritten.
    pub(super) top: u64,
    /// The length of the file, which is what counts towards the quota.
    len: u64,
    pub(super) runs_written: u64,
    pub(super) bytes_written: u64,
}

impl Disk {
    pub(super) fn new(space: Arc<Space>) -> Self {
        Self { space, file: None, top: 0, len: 0, runs_written: 0, bytes_written: 0 }
    }

    pub(super) fn append(&mut self, mut buffers: &mut [IoSlice<'_>]) -> Result<(), Error> {
        let size: u64 = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        let end = self.top + size;
        let growth = end.saturating_sub(self.len);
        self.len += growth;
        if self.space.used.fetch_add(growth, Ordering::Relaxed) + growth > self.space.quota {
            return Err(Error::DiskQuota { quota: self.space.quota });
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(self.space.storage.create()?),
        };
        while self.top < end {
            match retry(|| file.write_at(self.top, buffers))? {
                0 => return Err(Error::Io(io::ErrorKind::WriteZero.into())),
                written => {
                    IoSlice::advance_slices(&mut buffers, written);
                    self.top += written as u64;
                }
            }
        }
        self.bytes_written += size;
        Ok(())
    }

    pub(super) fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let file = self.file.as_mut().expect("only what was written is read");
        let mut done = 0;
        while done < buffer.len() {
            match retry(|| file.read_at(offset + done as u64, &mut buffer[done..]))? {
                0 => return Err(Error::Corrupt),
                read => done += read,
            }
        }
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.space.used.fetch_sub(self.len, Ordering::Relaxed);
    }
}

fn retry(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// A checksum that also covers where and when its bytes were written, so that misplaced or stale
/// data fails it too. It guards against faults, not against forgery.
pub(super) struct Checksum(u64);

impl Checksum {
    pub(super) const SIZE: usize = 8;

    pub(super) fn new(salt: u64, offset: u64) -> Self {
        let mut checksum = Self(salt);
        checksum.add(&offset.to_le_bytes());
        checksum
    }

    /// The result depends on how the bytes are divided between calls.
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let mut hasher = FoldHasher::with_seed(self.0, SharedSeed::global_fixed());
        hasher.write(bytes);
        self.0 = hasher.finish();
    }

    pub(super) fn bytes(&self) -> [u8; Self::SIZE] {
        self.0.to_le_bytes()
    }
}
