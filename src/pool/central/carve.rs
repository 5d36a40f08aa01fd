//! Cutting blocks from the shards' fronts and areas.

use std::ops::Range;

use super::{BlockRequest, CentralCache};
use crate::pool::{
    area::{Granule, Search},
    front::{Extent, SizeTier},
    outcome::{PoolShortage, TakenBlock},
    policy::{self, HugePages, MAX_CLEAN_IN_FRONT, MAX_COLLECTED_UNITS, MIN_MAPPED_ALONE},
    shard::LockedShard,
    size::{BlockSize, UNIT},
    source::PageSource,
    stock::AreaRef,
};

impl CentralCache {
    /// Cuts a block from the front of a locked shard. `None` if the front has no room, or if its
    /// memory is clean and the block would pass the limit.
    #[inline]
    pub(super) fn take_from_front(
        &self,
        locked: &mut LockedShard<'_>,
        size: BlockSize,
    ) -> Option<TakenBlock> {
        let extent = locked.front.extent_for(size)?;
        let (addr, tier, is_cached) = (extent.range.start, extent.tier, extent.freed_at.is_some());
        if is_cached {
            locked.hits += 1;
        } else {
            self.count_miss(size.bytes(), self.ledger().limit()).ok()?;
        }
        locked.front.cut(tier, size.bytes());
        Some(TakenBlock { addr, zero_from: if is_cached { size.bytes() } else { 0 } })
    }

    /// Cuts up to `most` neighbouring blocks from the cached memory in the front of shard number
    /// `shard`, and returns the range that they cover.
    #[inline]
    pub(in crate::pool) fn take_batch(
        &self,
        shard: usize,
        size: BlockSize,
        most: usize,
    ) -> Option<Range<usize>> {
        let mut locked = self.shards.lock(self.shards.get_or_create(shard)?);
        let extent = locked.front.extent_for(size).filter(|extent| extent.freed_at.is_some())?;
        let (addr, tier, count) =
            (extent.range.start, extent.tier, most.min(extent.range.len() / size.bytes()));
        locked.front.cut(tier, count * size.bytes());
        locked.hits += count as u64;
        Some(addr..addr + count * size.bytes())
    }

    /// Carves a block from one of the shard's units, and adds a unit to the shard if none has room.
    pub(super) fn carve_small(
        &self,
        source: &PageSource,
        request: BlockRequest<'_>,
    ) -> Result<TakenBlock, PoolShortage> {
        // The front's extent could not serve the request. Back in its area it joins its free
        // neighbours, and leaves the front free for a new extent.
        let mut locked =
            self.empty_front(self.shards.lock(request.shard), &[SizeTier::of(request.size)]);
        locked.used_at = request.now;
        loop {
            if let Some(taken) = self.carve(locked, &[Search::Cached, Search::Any], request) {
                return taken;
            }
            self.add_unit(source, request)?;
            locked = self.shards.lock(request.shard);
        }
    }

    /// Carves a block from the depot's regions. If none has room, maps a new region, or maps the
    /// block alone if it is large enough.
    pub(super) fn carve_large(
        &self,
        source: &PageSource,
        request: BlockRequest<'_>,
    ) -> Result<TakenBlock, PoolShortage> {
        let bytes = request.size.bytes();
        loop {
            let carved = self.carve_cached_large(request).or_else(|| {
                self.carve(self.shards.lock(&self.shards.depot), &[Search::Any], request)
            });
            match carved {
                Some(taken) => return taken,
                None if bytes < MIN_MAPPED_ALONE => self.add_region(source, bytes)?,
                None => {
                    let addr = self
                        .count_miss_with(bytes, request.limit, || self.map_alone(source, bytes))?;
                    return Ok(TakenBlock { addr, zero_from: 0 });
                }
            }
        }
    }

    /// Carves a block that starts in the depot's cached memory. If there is no room, moves the
    /// shards' spare units to the depot and tries again. Up to [`MAX_COLLECTED_UNITS`] move at
    /// once, so that neighbouring units join into long extents. `None` if there is still no room.
    pub(super) fn carve_cached_large(
        &self,
        request: BlockRequest<'_>,
    ) -> Option<Result<TakenBlock, PoolShortage>> {
        let empty_front = |tiers| drop(self.empty_front(self.shards.lock(request.shard), tiers));
        let carve =
            || self.carve(self.shards.lock(&self.shards.depot), &[Search::FromCached], request);
        empty_front(&[SizeTier::Large]);
        carve().or_else(|| {
            empty_front(&SizeTier::ALL);
            self.collect_spare_units(MAX_COLLECTED_UNITS).then(carve)?
        })
    }

    /// Tries each of `searches` in the locked shard's stock, and takes the first range found.
    /// `None` if the shard has no room for the block.
    #[inline]
    fn carve(
        &self,
        mut locked: LockedShard<'_>,
        searches: &[Search],
        request: BlockRequest<'_>,
    ) -> Option<Result<TakenBlock, PoolShortage>> {
        let (bytes, align) = (request.size.bytes(), request.size.align());
        let stock = locked.stock(Granule::for_block(bytes));
        let find = |&search: &Search| {
            let is_on_unit =
                search == Search::Any && policy::starts_a_unit(stock.mapped - stock.free, bytes);
            stock.find(search, bytes, if is_on_unit { UNIT } else { align })
        };
        let (entry, addr) = searches.iter().find_map(find)?;
        Some(self.take_range(locked, entry, addr..addr + bytes, request))
    }

    /// Takes a free range of an area that `locked` owns. This is a miss if any of the range is
    /// clean.
    ///
    /// In a thread's shard, some of the memory after the range moves to the front, to serve the
    /// next requests. That memory is cached after a hit, and clean after a miss.
    pub(super) fn take_range(
        &self,
        mut locked: LockedShard<'_>,
        entry: AreaRef,
        range: Range<usize>,
        request: BlockRequest<'_>,
    ) -> Result<TakenBlock, PoolShortage> {
        let (tier, is_depot) = (SizeTier::of(request.size), locked.is_depot());
        let has_room_in_front = !is_depot && !locked.front.has(tier);
        let stock = locked.stock_of(entry);
        let (mapped, taken) = (stock.mapped, stock.mapped - stock.free);
        let ahead = if has_room_in_front { policy::front_len(taken) } else { 0 };
        let area = entry.area();
        let cached_len = area.cached_from(range.start, range.len() + ahead);
        let (zero_from, ahead, freed_at) = if cached_len >= range.len() {
            locked.hits += 1;
            (range.end, cached_len - range.len(), Some(request.now))
        } else {
            let (cached, zero_from) = area.cached_within(range.clone());
            self.count_miss(range.len() - cached, request.limit)?;
            (zero_from, area.clean_from(range.end, ahead.min(MAX_CLEAN_IN_FRONT)), None)
        };
        drop(area);

        let huge_pages = match (self.uses_huge_pages(), is_depot) {
            (false, _) => HugePages::Never,
            (true, true) => HugePages::in_depot(taken, request.size.bytes()),
            (true, false) => HugePages::in_shard(mapped),
        };
        let for_front = range.end..range.end + ahead;
        let advice = locked.stock_of(entry).change(entry, |area| {
            let advice = area.advise(&range, huge_pages);
            area.mark_taken(range.start..for_front.end);
            advice
        });
        if !for_front.is_empty() {
            locked.front.put(Extent { tier, area: entry, range: for_front, freed_at });
        }
        drop(locked);
        if let (Some(advice), Some(source)) = (advice, &self.source) {
            source.advise(advice);
        }
        Ok(TakenBlock { addr: range.start, zero_from: zero_from - range.start })
    }
}
