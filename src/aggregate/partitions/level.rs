//! Complete partitions, which any number of engines can read, each claiming one at a time.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, atomic::AtomicUsize},
};

use super::Partitions;
use crate::aggregate::{
    Error,
    policy::{self, MAX_FANOUT},
};

/// A set of partitions that takes no more records, and that threads can share.
pub struct SharedPartitions {
    pub(super) fanout: usize,
    partitions: Mutex<Partitions>,
    progress: Mutex<ReadProgress>,
}

/// Which partitions of a set have been read, so that their space on disk can be freed in batches.
struct ReadProgress {
    finished: [bool; MAX_FANOUT],
    /// The space on disk of the partitions before this one has been freed.
    released: usize,
}

impl SharedPartitions {
    pub fn new(partitions: Partitions) -> Self {
        let progress = Mutex::new(ReadProgress { finished: [false; MAX_FANOUT], released: 0 });
        Self { fanout: partitions.fanout, partitions: Mutex::new(partitions), progress }
    }

    /// Fails if another thread failed or panicked while it was writing a run of this set.
    pub fn lock(&self) -> Result<MutexGuard<'_, Partitions>, Error> {
        self.partitions.lock().ok().filter(|partitions| !partitions.broken).ok_or(Error::Failed)
    }

    /// Notes that a partition has been read. Returns the partitions whose space on disk the caller
    /// should now free, which is usually an empty range.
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

/// All the partitions that one input was divided into. There are several sets if operators were
/// combined.
pub struct Level {
    /// The sets, in the order of their rows.
    pub sets: Vec<SharedPartitions>,
    /// The smallest fanout of any set, so that each partition of the level is a range of partitions
    /// in each set. If the sets have different seeds, their partitions do not correspond, and this
    /// is 1.
    pub fanout: usize,
    pub bytes: u64,
    pub longest_record: usize,
    /// The number of the next partition to be claimed.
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
    /// Drops the last set first. The file is a stack, so space is reused only if it is discarded
    /// from the top.
    fn drop(&mut self) {
        while self.sets.pop().is_some() {}
    }
}
