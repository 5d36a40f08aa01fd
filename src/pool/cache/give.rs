//! Taking blocks back.

use std::ops::Range;

use super::{Cache, key};
use crate::pool::{
    BlockSize,
    front::{Run, Tier},
    loose,
    policy::{MIN_MAPPED_ALONE, Millis},
    shard::Locked,
    size::UNIT,
    source::Source,
};

impl Cache {
    /// Takes back blocks from a thread that uses shard number `shard`.
    ///
    /// # Safety
    ///
    /// The caller owns each block, which came from this cache with this size, and gives it up.
    #[inline]
    pub(in crate::pool) unsafe fn give(
        &self,
        shard: usize,
        blocks: impl Iterator<Item = (usize, BlockSize)>,
    ) {
        let now = (self.clock)();
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.keep_all(shard, blocks, now) };
        self.enforce_bounds(bytes, now);
        self.age(now);
    }

    /// Caches the blocks with no regard to the cap, and returns their bytes. A context's blocks are
    /// mostly neighbours, so each run of them is freed as one.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`].
    #[inline]
    pub(super) unsafe fn keep_all(
        &self,
        shard: usize,
        blocks: impl Iterator<Item = (usize, BlockSize)>,
        now: Millis,
    ) -> usize {
        let (mut pending, mut bytes) = (None::<Run>, 0);
        for (addr, size) in blocks {
            let (tier, range) = (Tier::of(size), addr..addr + size.bytes());
            bytes += size.bytes();
            // Small blocks in one unit are of one area, so only the first is looked up.
            let in_same_unit =
                |run: &&Run| tier != Tier::Large && run.range.start / UNIT == addr / UNIT;
            let area = pending.as_ref().filter(in_same_unit).map(|run| run.area);
            let Some(area) = area.or_else(|| self.table.get(key(addr, size))) else {
                // SAFETY: the caller's promise.
                unsafe { self.keep_uncarved(shard, addr, size, now) };
                continue;
            };
            let run = Run { tier, area, range, freed_at: Some(now) };
            let run = if let Some(pending) = &mut pending { pending.join(run) } else { Some(run) };
            if let Some(finished) = run.and_then(|run| pending.replace(run)) {
                self.keep_in_front(shard, finished, now);
            }
        }
        if let Some(last) = pending {
            self.keep_in_front(shard, last, now);
        }
        bytes
    }

    #[inline(always)]
    fn keep_in_front(&self, shard: usize, run: Run, now: Millis) {
        let shard = self.shards.get_or_create(shard).filter(|_| run.range.len() < MIN_MAPPED_ALONE);
        let Some(shard) = shard else { return self.keep_in_area(run) };
        let mut locked = self.shards.lock(shard);
        locked.used_at = locked.used_at.max(now);
        if let Some(replaced) = locked.front.put(run) {
            self.keep_in_area_from(locked, replaced);
        }
    }

    /// Marks a run as free in its area.
    pub(super) fn keep_in_area(&self, run: Run) {
        self.keep_in_area_from(self.shards.lock_owner(run.area), run);
    }

    /// The same, for a caller that has locked some shard. It returns the lock if it did not have to
    /// give that up.
    fn keep_in_area_from<'a>(&'a self, mut locked: Locked<'a>, run: Run) -> Option<Locked<'a>> {
        let area = run.area;
        if !locked.owns(area) {
            drop(locked);
            self.keep_in_area(run);
            return None;
        }
        locked.give(run);
        self.retire_if_finished(locked, area)
    }

    /// Moves these tiers' runs from a shard's front to their areas. It may unlock the shard
    /// meanwhile.
    #[inline]
    pub(super) fn empty_front<'a>(&'a self, mut locked: Locked<'a>, tiers: &[Tier]) -> Locked<'a> {
        for &tier in tiers {
            if let Some(run) = locked.front.remove(tier) {
                let shard = locked.shard;
                locked =
                    self.keep_in_area_from(locked, run).unwrap_or_else(|| self.shards.lock(shard));
            }
        }
        locked
    }

    /// Caches a block that is in no area, or returns it to the system.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], and the table has no entry for the block.
    unsafe fn keep_uncarved(&self, shard: usize, addr: usize, size: BlockSize, now: Millis) {
        let class = size.class().filter(|_| size.bytes() <= self.ledger().cap());
        let range = addr..addr + size.bytes();
        // SAFETY: the caller's promise, and invariant 1 of `cache` tells where the block came from.
        unsafe {
            match &self.source {
                Some(source) if size.bytes() >= MIN_MAPPED_ALONE => {
                    if class.is_none() || !self.keep_as_region(source, range.clone(), now) {
                        self.return_mapping(source, range);
                    }
                }
                None if let Some((class, shard)) = class.zip(self.shards.get_or_create(shard)) => {
                    self.shards.lock(shard).shelf().keep(addr, class, now);
                }
                _ => {
                    self.ledger().count_returned(size.bytes());
                    loose::free(addr, size);
                }
            }
        }
    }

    /// # Safety
    ///
    /// The range is the caller's, is a mapping of its own or the end of one, and is not used again.
    pub(super) unsafe fn return_mapping(&self, source: &Source, range: Range<usize>) {
        self.ledger().count_returned(range.len());
        // SAFETY: the caller's promise.
        unsafe { source.unmap(range) };
    }
}
