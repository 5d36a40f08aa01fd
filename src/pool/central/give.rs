//! Taking freed blocks back into the shards.

use std::ops::Range;

use super::{CentralCache, table_key};
use crate::pool::{
    front::{Extent, SizeTier},
    loose,
    policy::{MIN_MAPPED_ALONE, Millis},
    shard::LockedShard,
    size::{BlockSize, UNIT},
    source::PageSource,
};

impl CentralCache {
    /// Takes back blocks from a thread that uses shard number `shard`.
    ///
    /// # Safety
    ///
    /// The caller owns each block, which came from this cache with this size, and gives it up.
    #[inline]
    pub(in crate::pool) unsafe fn give_blocks(
        &self,
        shard: usize,
        blocks: impl Iterator<Item = (usize, BlockSize)>,
    ) {
        let now = (self.clock)();
        // SAFETY: the caller gives up each block, which came from this cache with that size
        // (invariant 1 of `pool`).
        let bytes = unsafe { self.keep_all(shard, blocks, now) };
        self.enforce_bounds(bytes, now);
        self.sweep_if_due(now);
    }

    /// Caches the blocks with no regard to the cap, and returns their total size. A context's
    /// blocks are mostly neighbours, so they are joined into extents, and each extent is freed
    /// under one lock.
    ///
    /// # Safety
    ///
    /// As for [`Self::give_blocks`].
    #[inline]
    pub(super) unsafe fn keep_all(
        &self,
        shard: usize,
        blocks: impl Iterator<Item = (usize, BlockSize)>,
        now: Millis,
    ) -> usize {
        let (mut pending, mut bytes) = (None::<Extent>, 0);
        for (addr, size) in blocks {
            let (tier, range) = (SizeTier::of(size), addr..addr + size.bytes());
            bytes += size.bytes();
            // Small blocks in one unit belong to one area, so only the first is looked up.
            let in_same_unit = |extent: &&Extent| {
                tier != SizeTier::Large && extent.range.start / UNIT == addr / UNIT
            };
            let area = pending.as_ref().filter(in_same_unit).map(|extent| extent.area);
            let Some(area) = area.or_else(|| self.table.get(table_key(addr, size))) else {
                // SAFETY: the caller gives up the block, which came from this cache with this size,
                // and the table has just shown no entry for it.
                unsafe { self.keep_uncarved(shard, addr, size, now) };
                continue;
            };
            let extent = Extent { tier, area, range, freed_at: Some(now) };
            let extent =
                if let Some(pending) = &mut pending { pending.join(extent) } else { Some(extent) };
            if let Some(finished) = extent.and_then(|extent| pending.replace(extent)) {
                self.keep_in_front(shard, finished, now);
            }
        }
        if let Some(last) = pending {
            self.keep_in_front(shard, last, now);
        }
        bytes
    }

    /// Puts a freed extent in the front of shard number `shard`, and frees the extent that it
    /// displaces. The extent goes straight to its area if it is at least [`MIN_MAPPED_ALONE`] long,
    /// or if the shard cannot be created.
    #[inline(always)]
    fn keep_in_front(&self, shard: usize, extent: Extent, now: Millis) {
        let shard =
            self.shards.get_or_create(shard).filter(|_| extent.range.len() < MIN_MAPPED_ALONE);
        let Some(shard) = shard else { return self.keep_in_area(extent) };
        let mut locked = self.shards.lock(shard);
        locked.used_at = locked.used_at.max(now);
        if let Some(replaced) = locked.front.put(extent) {
            self.keep_in_area_locked(locked, replaced);
        }
    }

    /// Marks an extent as free in its area.
    pub(super) fn keep_in_area(&self, extent: Extent) {
        self.keep_in_area_locked(self.shards.lock_owner(extent.area), extent);
    }

    /// Like [`Self::keep_in_area`], for a caller that has locked some shard. Returns the lock,
    /// unless it had to unlock because another shard owns the area or because the area was retired.
    fn keep_in_area_locked<'a>(
        &'a self,
        mut locked: LockedShard<'a>,
        extent: Extent,
    ) -> Option<LockedShard<'a>> {
        let area = extent.area;
        if !locked.owns(area) {
            drop(locked);
            self.keep_in_area(extent);
            return None;
        }
        locked.free_extent(extent);
        self.retire_if_finished(locked, area)
    }

    /// Moves the extents of `tiers` from a shard's front to their areas. The shard may be unlocked
    /// and locked again meanwhile.
    #[inline]
    pub(super) fn empty_front<'a>(
        &'a self,
        mut locked: LockedShard<'a>,
        tiers: &[SizeTier],
    ) -> LockedShard<'a> {
        for &tier in tiers {
            if let Some(extent) = locked.front.remove(tier) {
                let shard = locked.shard;
                locked = self
                    .keep_in_area_locked(locked, extent)
                    .unwrap_or_else(|| self.shards.lock(shard));
            }
        }
        locked
    }

    /// Caches a block that is in no area, or returns it to the system.
    ///
    /// The block is returned if it has no size class or is larger than the cap. So is a loose block
    /// in a pool that has a source, since such a pool never looks on its shelves.
    ///
    /// # Safety
    ///
    /// As for [`Self::give_blocks`], and the table has no entry for the block.
    unsafe fn keep_uncarved(&self, shard: usize, addr: usize, size: BlockSize, now: Millis) {
        let class = size.class().filter(|_| size.bytes() <= self.ledger().cap());
        let range = addr..addr + size.bytes();
        // SAFETY: the caller gives up the block, which has no entry in the table. By invariant 1 of
        // `central` it is therefore a whole mapping in the first arm, and loose in the others.
        unsafe {
            match &self.source {
                Some(source) if size.bytes() >= MIN_MAPPED_ALONE => match class {
                    Some(_) => self.keep_mapping(source, range, now),
                    None => self.return_mapping(source, range),
                },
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

    /// Takes back a block that was mapped alone. Its mapping becomes a new, cached region, or is
    /// unmapped if it cannot become one.
    ///
    /// # Safety
    ///
    /// `range` is a whole mapping that the caller owns and does not use again.
    pub(super) unsafe fn keep_mapping(
        &self,
        source: &PageSource,
        range: Range<usize>,
        now: Millis,
    ) {
        // SAFETY: the caller gives up the whole mapping. It is unmapped only if no region took it.
        unsafe {
            if !self.keep_as_region(source, range.clone(), now) {
                self.return_mapping(source, range);
            }
        }
    }

    /// Unmaps `range`, and subtracts it from the pool's total.
    ///
    /// # Safety
    ///
    /// The caller owns `range` and does not use it again. It is a block that is mapped alone, or
    /// the end of one.
    pub(super) unsafe fn return_mapping(&self, source: &PageSource, range: Range<usize>) {
        self.ledger().count_returned(range.len());
        // SAFETY: the caller gives up the range. It reaches the end of its mapping, so no other
        // block shares a page that starts in it.
        unsafe { source.unmap(range) };
    }
}
