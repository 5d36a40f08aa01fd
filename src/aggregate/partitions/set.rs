//! One set of partitions: its pages, its runs, and how pages are moved to disk.

use crate::aggregate::{
    Error,
    pages::Pages,
    policy::STEP_BYTES,
    spill::{Disk, Runs},
};

/// The longest record that is written in one step, and that more pieces are added to.
pub const SHORT_RECORD: usize = 1024;

/// The partitions that one stretch of input was divided into.
pub struct Partitions {
    /// A power of two. The top bits of a hash are the number of its partition.
    pub fanout: usize,
    /// The seed of that hash.
    pub(super) seed: u64,
    /// The bytes of all the records that were written.
    pub bytes: u64,
    /// No record is longer.
    pub longest_record: usize,
    pub pages: Option<Pages>,
    pub runs: Runs,
    /// Where the next run starts, if it cannot take every partition.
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

    /// The bytes of the pages that have records.
    pub fn resident(&self) -> usize {
        self.pages.as_ref().map_or(0, Pages::bytes)
    }

    /// Moves a step's worth of pages to disk, and frees them for others. False if there are none.
    pub(super) fn write_run(&mut self, disk: &mut Disk) -> Result<bool, Error> {
        let Some(pages) = self.pages.as_mut().filter(|pages| pages.bytes() > 0) else {
            return Ok(false);
        };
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
        // A partition that is more than a step by itself is written a part at a time.
        let mut rest = pages.split_off(chosen.start, STEP_BYTES);
        debug_assert!(rest.is_none() || chosen.len() == 1);
        self.next_evicted = chosen.end;
        self.broken = true;
        self.runs.write(pages, chosen.clone(), disk)?;
        self.broken = false;
        chosen.for_each(|partition| pages.clear(partition, rest.take()));
        Ok(true)
    }

    /// Does a step towards releasing all the memory of the pages. False if they have none.
    pub fn evict(&mut self, disk: &mut Disk) -> Result<bool, Error> {
        let had_pages = self.pages.is_some();
        self.write_run(disk)?;
        self.pages.take_if(|pages| pages.bytes() == 0);
        Ok(had_pages)
    }
}
