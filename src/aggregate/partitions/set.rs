//! One set of partitions: its pages, its runs, and how pages are moved to disk.

use crate::aggregate::{
    Error,
    pages::Pages,
    policy::STEP_BYTES,
    spill::{Disk, Runs},
};

/// The longest record that is written with one copy, and the length up to which pieces share a
/// record. A larger value would repeat fewer keys, but every read buffer must have room for it.
pub const SHORT_RECORD: usize = 1024;

/// A set of partitions: those that one stretch of input was divided into.
pub struct Partitions {
    /// The number of partitions, a power of two. The top bits of a key's hash choose its partition.
    pub fanout: usize,
    /// The seed of that hash.
    pub(super) seed: u64,
    /// The bytes of all the records that were written.
    pub bytes: u64,
    /// An upper bound on the length of a record.
    pub longest_record: usize,
    pub pages: Option<Pages>,
    pub runs: Runs,
    /// The partition at which the next run starts, if the pages are too many for one run.
    next_evicted: usize,
    /// Set while a run is being written, and so left set if that fails.
    pub(super) broken: bool,
}

impl Partitions {
    pub fn new(fanout: usize, seed: u64) -> Self {
        Self {
            fanout,
            seed,
            bytes: 0,
            longest_record: SHORT_RECORD,
            pages: None,
            runs: Runs::new(fanout),
            next_evicted: 0,
            broken: false,
        }
    }

    pub fn has_spilled(&self) -> bool {
        self.runs.count > 0
    }

    /// The bytes of the pages in memory.
    pub fn resident(&self) -> usize {
        self.pages.as_ref().map_or(0, Pages::bytes)
    }

    /// Writes up to a step's worth of pages to disk as a run, and frees them. Returns false if
    /// there are no pages.
    pub(super) fn write_run(&mut self, disk: &mut Disk) -> Result<bool, Error> {
        let Some(pages) = self.pages.as_mut().filter(|pages| pages.bytes() > 0) else {
            return Ok(false);
        };
        // If the pages exceed a step, choose consecutive partitions that fit in one, round robin.
        let mut chosen = 0..self.fanout;
        if pages.bytes() > STEP_BYTES {
            let mut order = (self.next_evicted..self.fanout).chain(0..self.next_evicted);
            let first = order.find(|&partition| pages.bytes_in(partition) > 0);
            chosen.start = first.expect("some partition has the pages");
            let mut bytes = 0;
            chosen.end = (chosen.start + 1..self.fanout)
                .find(|&end| {
                    bytes += pages.bytes_in(end - 1);
                    bytes + pages.bytes_in(end) > STEP_BYTES
                })
                .unwrap_or(self.fanout);
        }
        // A partition that exceeds a step by itself is written a part at a time.
        let mut rest = pages.split_off(chosen.start, STEP_BYTES);
        debug_assert!(rest.is_none() || chosen.len() == 1);
        self.next_evicted = chosen.end;
        self.broken = true;
        self.runs.write(pages, chosen.clone(), disk)?;
        self.broken = false;
        chosen.for_each(|partition| pages.clear(partition, rest.take()));
        Ok(true)
    }

    /// Writes a run, and drops the pages' context once no page is left. Returns false if there was
    /// no context to begin with.
    pub fn evict(&mut self, disk: &mut Disk) -> Result<bool, Error> {
        let had_pages = self.pages.is_some();
        self.write_run(disk)?;
        self.pages.take_if(|pages| pages.bytes() == 0);
        Ok(had_pages)
    }
}
