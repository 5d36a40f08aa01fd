//! Changing the size of a very large block, with new memory only for what it gains.

use std::ops::Range;

use super::{BlockRequest, CentralCache, table_key};
use crate::{
    pool::{
        front::{Extent, SizeTier},
        outcome::{PoolShortage, TakenBlock},
        policy::MIN_MAPPED_ALONE,
        size::{BlockSize, UNIT},
        source::PageSource,
        stock::AreaRef,
    },
    raw,
};

impl CentralCache {
    /// Below [`MIN_MAPPED_ALONE`] a copy is cheap, and leaves the old block for the next query to
    /// reuse.
    pub(in crate::pool) fn can_resize(&self, old: BlockSize, new: BlockSize) -> bool {
        self.source.is_some() && old.bytes().min(new.bytes()) >= MIN_MAPPED_ALONE
    }

    /// # Safety
    ///
    /// The caller owns the block, which came from this cache with the size `old`, and gives it up on
    /// success. [`Self::can_resize`] holds.
    pub(in crate::pool) unsafe fn resize(
        &self,
        shard: usize,
        addr: usize,
        old: BlockSize,
        new: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        let source = self.source.as_ref().ok_or(PoolShortage::System)?;
        let (block, now) = (addr..addr + old.bytes(), (self.clock)());
        let carved_from = self.table.get(table_key(addr, old));
        let taken = if new.bytes() > old.bytes() {
            let shard = self.shards.get_or_create(shard).ok_or(PoolShortage::System)?;
            self.retry_without_spares(new.bytes() - old.bytes(), overdraft, |limit| {
                let request = BlockRequest { shard, size: new, limit, now };
                // SAFETY: the caller's promise. An attempt that fails leaves the block as it was.
                unsafe { self.enlarge(source, block.clone(), carved_from, request) }
            })?
        } else {
            // SAFETY: the caller's promise, and the block no longer includes its end.
            unsafe { self.give_part(source, addr + new.bytes()..block.end, carved_from) };
            TakenBlock { addr, zero_from: new.bytes() }
        };
        self.enforce_bounds(old.bytes(), now);
        Ok(taken)
    }

    /// # Safety
    ///
    /// `block` is the caller's, and is carved from that area or else mapped alone.
    unsafe fn enlarge(
        &self,
        source: &PageSource,
        block: Range<usize>,
        carved_from: Option<AreaRef>,
        request: BlockRequest<'_>,
    ) -> Result<TakenBlock, PoolShortage> {
        let (new_len, gain) = (request.size.bytes(), request.size.bytes() - block.len());
        if let Some(region) = carved_from {
            let depot = self.shards.lock_owner(region);
            if region.area().free_from(block.end, gain) == gain {
                let added = self.take_range(depot, region, block.end..block.end + gain, request)?;
                return Ok(TakenBlock {
                    addr: block.start,
                    zero_from: block.len() + added.zero_from,
                });
            }
        }
        // SAFETY: the caller's promise, and every new block is longer than `block`.
        unsafe {
            // Copying into resident pages costs less than faulting in the pages that a remap adds.
            if let Some(Ok(to)) = self.carve_cached_large(request) {
                copy(block.clone(), to.addr);
                match carved_from {
                    Some(_) => self.give_part(source, block.clone(), carved_from),
                    None => self.keep_mapping(source, block.clone(), request.now),
                }
                return Ok(TakenBlock { zero_from: to.zero_from.max(block.len()), ..to });
            }
            self.count_miss_with(gain, request.limit, || {
                if carved_from.is_none()
                    && let Some((addr, zero_from)) = source.remap(block.clone(), new_len)
                {
                    self.mark_mapped_alone(addr);
                    return Some(TakenBlock { addr, zero_from });
                }
                let addr = self.map_alone(source, new_len)?;
                self.move_by_copying(source, block.clone(), carved_from, addr);
                Some(TakenBlock { addr, zero_from: block.len() })
            })
        }
    }

    /// Moves a block a unit at a time, dropping its pages as it goes, so that the total is
    /// unchanged.
    ///
    /// # Safety
    ///
    /// As for [`Self::enlarge`], and the caller has at least as much at `to`.
    unsafe fn move_by_copying(
        &self,
        source: &PageSource,
        block: Range<usize>,
        carved_from: Option<AreaRef>,
        to: usize,
    ) {
        // SAFETY: the caller's promise. Each part is dropped only once it has been copied.
        unsafe {
            for unit in (block.start - block.start % UNIT..block.end).step_by(UNIT) {
                let part = unit.max(block.start)..block.end.min(unit + UNIT);
                copy(part.clone(), to + (part.start - block.start));
                source.clean(part);
            }
            let Some(area) = carved_from else { return source.unmap(block) };
            self.keep_in_area(Extent { tier: SizeTier::Large, area, range: block, freed_at: None });
        }
    }

    /// Gives back the end of a block, or all of it.
    ///
    /// # Safety
    ///
    /// As for [`Self::enlarge`], and the part is not used again.
    unsafe fn give_part(
        &self,
        source: &PageSource,
        part: Range<usize>,
        carved_from: Option<AreaRef>,
    ) {
        match carved_from {
            _ if part.is_empty() => {}
            Some(area) => self.keep_in_area(Extent {
                tier: SizeTier::Large,
                area,
                range: part,
                freed_at: Some((self.clock)()),
            }),
            // SAFETY: the caller's promise.
            None => unsafe { self.return_mapping(source, part) },
        }
    }
}

/// # Safety
///
/// Both ranges are the caller's, and they do not overlap.
unsafe fn copy(from: Range<usize>, to: usize) {
    // SAFETY: the caller's promise.
    unsafe { raw::pointer::<u8>(from.start).copy_to_nonoverlapping(raw::pointer(to), from.len()) };
}
