//! The life of a unit: mapped in a region, lent to a shard, moved between shards, and unmapped.

use std::ops::Range;

use super::{BlockRequest, CentralCache};
use crate::pool::{
    area::{Area, Granule, HugePageAdvice, Search},
    front::SizeTier,
    outcome::PoolShortage,
    policy::{self, ASLEEP_AFTER, LONG_HOLE, Millis},
    shard::{LockedShard, Shard},
    size::UNIT,
    source::PageSource,
    stock::{AreaRef, NewAreaEntry, Stock},
};

impl CentralCache {
    /// Gives a shard a unit with room for the request, or else maps a region for the caller's next
    /// try.
    ///
    /// Cached memory is preferred: a spare unit of the depot, then one of any shard, then a partly
    /// used unit of a sleeping shard. Failing those, the shard gets any wholly free unit of the
    /// depot.
    #[cold]
    pub(super) fn add_unit(
        &self,
        source: &PageSource,
        request: BlockRequest<'_>,
    ) -> Result<(), PoolShortage> {
        let (shard, granule) = (request.shard, Granule::for_block(request.size.bytes()));
        // The unit's entry is allocated now, since `lend` runs under locks (invariant 1 of
        // `shard`). Its addresses are a placeholder until `Area::lend` sets them.
        let new = Area::new(0..UNIT, granule, false).and_then(NewAreaEntry::new);
        let new = &mut Some(new.ok_or(PoolShortage::System)?);
        // A large block in the front may be all that keeps a unit from being spare.
        let mut locked = self.empty_front(self.shards.lock(shard), &[SizeTier::Large]);
        // Most threads need only a few pieces, so a shard's first unit of pieces is not worth
        // taking a cached unit for.
        let wants_cached = granule == Granule::Page || locked.stock(granule).mapped > 0;
        drop(locked);
        let spare = |regions: &mut Stock| regions.newest_spare();
        let any = |regions: &mut Stock| Some(regions.find(Search::Any, UNIT, UNIT)?.0);
        let has_cached_unit = wants_cached
            && (self.lend(shard, new, spare)
                || (self.collect_spare_units(1) && self.lend(shard, new, spare))
                || self.adopt_from_sleeper(request));
        if has_cached_unit || self.lend(shard, new, any) {
            return Ok(());
        }
        self.add_region(source, UNIT)
    }

    /// Lends `shard` a wholly free unit from the region that `choose` picks, with `new` as the
    /// unit's entry. Returns `false`, and leaves `new` for another try, if there is no such unit.
    fn lend(
        &self,
        shard: &Shard,
        new: &mut Option<NewAreaEntry>,
        choose: impl Fn(&mut Stock) -> Option<AreaRef>,
    ) -> bool {
        let (mut depot, mut shard) = self.shards.lock_both(&self.shards.depot, shard);
        let regions = depot.stock(Granule::Page);
        let Some((region, addr)) =
            choose(regions).and_then(|r| Some((r, r.area().unit_to_lend()?)))
        else {
            return false;
        };
        let Some(mut new) = new.take() else { return false };
        regions.change(region, |region| region.lend(addr, new.area()));
        let unit = new.into_ref(Some(region));
        self.table.set(addr..addr + UNIT, Some(unit));
        shard.stock_of(unit).insert(unit);
        true
    }

    /// Moves up to `most` spare units from shards to the depot. Those that have been spare for
    /// longest go first, so a thread that is running keeps its own. `false` if there were none.
    pub(super) fn collect_spare_units(&self, most: usize) -> bool {
        let collect = |shard: &Shard| {
            let mut depot = self.shards.lock(&self.shards.depot);
            let mut shard = self.shards.try_lock(shard)?;
            let unit = shard.oldest_spare()?;
            // The depot tracks whole pages, so a partly cached page becomes wholly cached.
            let rounding = unit.area().cached_bytes_as_pages() - unit.area().cached_bytes();
            self.ledger().add_to_total(rounding, self.ledger().limit()).ok()?;
            shard.stock_of(unit).remove(unit);
            // The shard gives up the allowance for this unit. Otherwise many threads would soon
            // have drawn the whole cap for memory that they no longer have.
            shard.shed_allowance();
            self.take_back(&mut depot, unit);
            Some((unit, rounding))
        };
        let shards =
            self.shards.earliest(|shard| shard.summary.spare_since().filter(|_| !shard.is_depot()));
        let (mut count, mut gained) = (0, 0);
        for (unit, rounding) in
            shards.flat_map(|s| std::iter::from_fn(move || collect(s))).take(most)
        {
            // SAFETY: `collect` removed the entry from its stock, and `take_back` replaced it in
            // the table with its region.
            unsafe { unit.free() };
            (count, gained) = (count + 1, gained + rounding);
        }
        if gained > 0 {
            self.enforce_bounds(gained, (self.clock)());
        }
        count > 0
    }

    /// Returns a wholly free unit, which is in no stock, to its region.
    fn take_back(&self, depot: &mut LockedShard<'_>, unit: AreaRef) {
        let region =
            unit.region().expect("every area of a thread's shard is a unit of some region");
        depot.stock(Granule::Page).change(region, |region| region.take_back(&unit.area()));
        self.table.set(unit.area().range(), Some(region));
    }

    /// Takes over a partly used unit with a long cached hole, from a shard whose threads are
    /// asleep. Threads that are awake keep theirs, since two that share a unit slow each other.
    fn adopt_from_sleeper(&self, request: BlockRequest<'_>) -> bool {
        let (shard, bytes, align) = (request.shard, request.size.bytes(), request.size.align());
        let adopt = |sleeper: &Shard| {
            let mut shard = self.shards.lock(shard);
            let mut sleeper = self.shards.try_lock(sleeper)?;
            let stock = sleeper.stock(Granule::for_block(bytes));
            let (unit, _) = stock.find(Search::Cached, LONG_HOLE, align)?;
            stock.remove(unit);
            shard.stock_of(unit).insert(unit);
            Some(())
        };
        let is_worth_asking = |other: &&Shard| {
            !other.is_depot()
                && !std::ptr::eq(*other, shard)
                && other.summary.used_at() + ASLEEP_AFTER <= request.now
                && other.summary.cached() >= LONG_HOLE
        };
        self.shards.with_allowance().filter(is_worth_asking).find_map(adopt).is_some()
    }

    /// Maps a region with room for `bytes`. If the system refuses the usual length, tries the
    /// shortest length that has room.
    #[cold]
    pub(super) fn add_region(&self, source: &PageSource, bytes: usize) -> Result<(), PoolShortage> {
        let mapped = self.shards.lock(&self.shards.depot).stock(Granule::Page).mapped;
        let least = bytes.next_multiple_of(UNIT);
        let is_huge = self.uses_huge_pages() && policy::region_starts_huge(mapped);
        let map = |len| source.map(len, is_huge).map(|addr| addr..addr + len);
        let usual = policy::region_len(mapped, least);
        let range = map(usual)
            .or_else(|| (least < usual).then(|| map(least))?)
            .ok_or(PoolShortage::System)?;
        // SAFETY: `range` is the whole mapping just made, which nothing else knows of. It is
        // unmapped only if the depot did not take it.
        unsafe {
            if !self.insert_region(range.clone(), is_huge, None) {
                source.unmap(range);
                return Err(PoolShortage::System);
            }
        }
        Ok(())
    }

    /// Turns a freed block that was mapped alone into a cached region. Returns `false` if a remap
    /// has left the block unaligned, or if there is no memory to track the region.
    ///
    /// # Safety
    ///
    /// As for [`Self::insert_region`].
    pub(super) unsafe fn keep_as_region(
        &self,
        source: &PageSource,
        range: Range<usize>,
        now: Millis,
    ) -> bool {
        if !range.start.is_multiple_of(UNIT) {
            return false;
        }
        // The pool's setting may have changed since the block was mapped.
        let is_huge = self.uses_huge_pages();
        source.advise(HugePageAdvice { range: range.clone(), is_huge });
        // SAFETY: the caller owns the whole mapping, and gives it up if this returns `true`.
        unsafe { self.insert_region(range, is_huge, Some(now)) }
    }

    /// Gives the depot a mapping as a new region, which is cached since `freed_at`, or clean if
    /// that is `None`. Returns `false` if there is no memory to track the region.
    ///
    /// # Safety
    ///
    /// The range is a whole mapping that the caller owns, and gives up if this returns `true`.
    unsafe fn insert_region(
        &self,
        range: Range<usize>,
        is_huge: bool,
        freed_at: Option<Millis>,
    ) -> bool {
        let new = Area::new(range.clone(), Granule::Page, is_huge).and_then(NewAreaEntry::new);
        let Some(mut new) = new.filter(|_| self.table.reserve(range.clone())) else { return false };
        new.area().mark_free(range.clone(), freed_at);
        let region = new.into_ref(None);
        self.table.set(range, Some(region));
        self.shards.lock(&self.shards.depot).stock(Granule::Page).insert(region);
        true
    }

    /// Retires an area if nothing in it is taken or cached. `locked` is the area's owner, and is
    /// returned if the area stays.
    #[inline]
    pub(super) fn retire_if_finished<'a>(
        &self,
        locked: LockedShard<'a>,
        entry: AreaRef,
    ) -> Option<LockedShard<'a>> {
        let is_finished = entry.area().is_finished();
        match &self.source {
            Some(source) if is_finished => self.retire(source, locked, entry),
            _ => return Some(locked),
        }
        None
    }

    /// Frees a finished area's entry. An intact unit goes back to its region, which may then be
    /// finished too. A region, or a unit with unmapped holes, has its remaining memory unmapped.
    #[cold]
    fn retire(&self, source: &PageSource, mut locked: LockedShard<'_>, entry: AreaRef) {
        locked.stock_of(entry).remove(entry);
        drop(locked);
        let is_intact_unit = entry.region().is_some() && entry.area().mapped_bytes() == UNIT;
        if !is_intact_unit {
            self.table.clear(entry.area().range(), entry);
            // SAFETY: the area has left its stock, so it belongs to this thread (invariant 2 of
            // `stock`), and nobody can take its free extents again.
            entry.area().free_extents().for_each(|extent| unsafe { source.unmap(extent) });
        }
        if let Some(region) = entry.region() {
            let mut depot = self.shards.lock(&self.shards.depot);
            if is_intact_unit {
                self.take_back(&mut depot, entry);
            } else {
                depot
                    .stock(Granule::Page)
                    .change(region, |region| region.mark_unmapped(entry.area().range()));
            }
            self.retire_if_finished(depot, region);
        }
        // SAFETY: the entry was removed from its stock above, and was cleared from the table or
        // replaced there by its region.
        unsafe { entry.free() };
    }

    /// Unmaps every wholly free unit. `false` if there were none.
    pub(super) fn unmap_free_units(&self) -> bool {
        self.source
            .as_ref()
            .is_some_and(|source| self.unmap_extents(source, UNIT, UNIT, usize::MAX) > 0)
    }

    /// Unmaps long holes between blocks, so that the system may grant `bytes` elsewhere.
    pub(super) fn unmap_holes(&self, bytes: usize) -> bool {
        let Some(source) = &self.source else { return false };
        let free_in =
            |shard: &Shard| shard.state.lock().stocks().iter().map(|s| s.free).sum::<usize>();
        let wanted = policy::holes_to_unmap(self.shards.all().map(free_in).sum(), bytes);
        self.unmap_extents(source, LONG_HOLE, source.page_size(), wanted) > 0
    }

    /// Unmaps free extents that start at a multiple of `align`, each cut down to a multiple of
    /// `len`, until `enough` bytes have gone. Returns the bytes unmapped.
    fn unmap_extents(&self, source: &PageSource, len: usize, align: usize, enough: usize) -> usize {
        let unmap_one = |shard: &Shard| {
            let mut locked = self.shards.lock(shard);
            let (entry, addr) =
                locked.stocks().iter_mut().find_map(|s| s.find(Search::Any, len, align))?;
            let extent = addr..addr + entry.area().free_from(addr, usize::MAX) / len * len;
            self.ledger().count_returned(entry.area().cached_within(extent.clone()).0);
            locked.stock_of(entry).change(entry, |area| area.mark_taken(extent.clone()));
            drop(locked);
            self.table.clear(extent.clone(), entry);
            // SAFETY: this thread marked the extent as taken under the lock, so it owns the pages,
            // and they are never marked as free again.
            unsafe { source.unmap(extent.clone()) };
            let mut locked = self.shards.lock_owner(entry);
            locked.stock_of(entry).change(entry, |area| area.mark_unmapped(extent.clone()));
            self.retire_if_finished(locked, entry);
            Some(extent.len())
        };
        let mut unmapped = 0;
        for shard in self.shards.all() {
            while unmapped < enough
                && let Some(bytes) = unmap_one(shard)
            {
                unmapped += bytes;
            }
        }
        unmapped
    }
}
