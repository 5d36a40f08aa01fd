//! Changing the size of a block of at least [`MIN_MAPPED_ALONE`]. Growing such a block needs new
//! memory only for the bytes that it gains.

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
    /// Whether both sizes are large enough for [`Self::resize`]. Below [`MIN_MAPPED_ALONE`] a copy
    /// is cheap, and leaves the old block for the next query to reuse.
    pub(in crate::pool) fn can_resize(&self, old: BlockSize, new: BlockSize) -> bool {
        self.source.is_some() && old.bytes().min(new.bytes()) >= MIN_MAPPED_ALONE
    }

    /// Grows or shrinks a block, and keeps its contents as far as they fit.
    ///
    /// # Safety
    ///
    /// The caller owns the block, which came from this cache with the size `old`, and gives it up
    /// on success. [`Self::can_resize`] holds.
    pub(in crate::pool) unsafe fn resize(
        &self,
        shard: usize,
        addr: usize,
        old: BlockSize,
        new: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        debug_assert!(self.can_resize(old, new));
        let source = self.source.as_ref().ok_or(PoolShortage::System)?;
        let (block, now) = (addr..addr + old.bytes(), (self.clock)());
        let carved_from = self.table.get(table_key(addr, old));
        let taken = if new.bytes() > old.bytes() {
            let shard = self.shards.get_or_create(shard).ok_or(PoolShortage::System)?;
            self.retry_without_spares(new.bytes() - old.bytes(), overdraft, |limit| {
                let request = BlockRequest { shard, size: new, limit, now };
                // SAFETY: the caller owns the block. It is too large to be loose, so it is carved
                // from `carved_from` or mapped alone (invariant 1 of `central`). A failed attempt
                // leaves the block as it was.
                unsafe { self.enlarge(source, block.clone(), carved_from, request) }
            })?
        } else {
            // SAFETY: the caller owns the block and gives up its end. `carved_from` tells where the
            // block came from (invariant 1 of `central`).
            unsafe { self.give_part(source, addr + new.bytes()..block.end, carved_from) };
            TakenBlock { addr, zero_from: new.bytes() }
        };
        self.enforce_bounds(old.bytes(), now);
        Ok(taken)
    }

    /// Grows a block in the first of these ways that works: into the free memory right after it, by
    /// copying it into cached memory, by remapping it, or by copying it into a new mapping.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, and gives it up on success. The block is carved from the area
    /// `carved_from`, or is mapped alone if that is `None`.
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
        // SAFETY: the caller owns `block`, and `carved_from` tells whether it is a whole mapping.
        // Each new block is longer than `block` and does not overlap it, and `block` is given up
        // only once its contents have moved.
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

    /// Copies a block to `to` and gives up the old block. Each unit's pages are dropped as soon as
    /// they are copied, so the memory in use does not double.
    ///
    /// # Safety
    ///
    /// As for [`Self::enlarge`], and the caller owns another range at `to` that is at least as
    /// long.
    unsafe fn move_by_copying(
        &self,
        source: &PageSource,
        block: Range<usize>,
        carved_from: Option<AreaRef>,
        to: usize,
    ) {
        // SAFETY: the caller owns both ranges, which are separate, and gives up `block`. Each part
        // is dropped only once it has been copied, and only a block that was mapped alone is
        // unmapped.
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
            // SAFETY: the caller gives up `part`, and with no area it is the end or the whole of a
            // block that is mapped alone.
            None => unsafe { self.return_mapping(source, part) },
        }
    }
}

/// # Safety
///
/// Both ranges are the caller's, and they do not overlap.
unsafe fn copy(from: Range<usize>, to: usize) {
    // SAFETY: the caller owns both ranges, and guarantees that they do not overlap.
    unsafe { raw::pointer::<u8>(from.start).copy_to_nonoverlapping(raw::pointer(to), from.len()) };
}
