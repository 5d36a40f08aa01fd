//! Complete partitions, which any number of engines take in turn.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, atomic::AtomicUsize},
};

use super::Partitions;
use crate::aggregate::{
    Error,
    policy::{self, MAX_FANOUT},
};

/// Partitions that are no longer written to.
pub struct SharedPartitions {
    pub(super) fanout: usize,
    partitions: Mutex<Partitions>,
    progress: Mutex<ReadProgress>,
}

struct ReadProgress {
    finished: [bool; MAX_FANOUT],
    /// The partitions before this one have had their space on disk given back.
    released: usize,
}

impl SharedPartitions {
    pub fn new(partitions: Partitions) -> Self {
        let progress = Mutex::new(ReadProgress { finished: [false; MAX_FANOUT], released: 0 });
        Self { fanout: partitions.fanout, partitions: Mutex::new(partitions), progress }
    }

    /// Fails if another thread failed or panicked while it wrote them to disk.
    pub fn lock(&self) -> Result<MutexGuard<'_, Partitions>, Error> {
        self.partitions.lock().ok().filter(|partitions| !partitions.broken).ok_or(Error::Failed)
    }

    /// Notes that a partition has been read. Returns those whose space should now be given back.
    pub(super) fn finish(&self, partition: usize) -> Result<Range<usize>, Error> {
        let run_bytes = self.lock().map(|all| all.runs.bytes / all.runs.count.max(1))?;
        let mut progress = self.progress.lock().map_err(|_| Error::Failed)?;
        progress.finished[partition] = true;
        let start = progress.released;
        let end = (start..self.fanout).find(|&at| !progress.finished[at]).unwrap_or(self.fanout);
        if end - start >= policy::release_interval(self.fanout, run_bytes) {
            progress.released = end;
        }
        Ok(start..progress.released)
    }
}

/// The partitions of all the input at one depth. Operators that were combined each bring theirs.
pub struct Level {
    /// In the order of their rows.
    pub sets: Vec<SharedPartitions>,
    /// The least that any set has, so that each partition here is a range of each set's. Sets with
    /// different hashes have nothing in common, and make one partition.
    pub fanout: usize,
    pub bytes: u64,
    pub longest_record: usize,
    pub(super) next: AtomicUsize,
}

impl Level {
    pub fn new(sets: Vec<SharedPartitions>) -> Result<Arc<Self>, Error> {
        let (mut fanout, mut bytes, mut longest_record, mut seed) = (MAX_FANOUT, 0, 0, None);
        for set in &sets {
            let set = set.lock()?;
            let same_hash = *seed.get_or_insert(set.seed) == set.seed;
            fanout = fanout.min(if same_hash { set.fanout } else { 1 });
            bytes += set.bytes;
            longest_record = longest_record.max(set.longest_record);
        }
        Ok(Arc::new(Self { sets, fanout, bytes, longest_record, next: AtomicUsize::new(0) }))
    }
}

impl Drop for Level {
    /// The later sets are higher in the file, so they must let go first for it to be reused.
    fn drop(&mut self) {
        while self.sets.pop().is_some() {}
    }
}
