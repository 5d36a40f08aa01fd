//! A stock: the areas that a shard owns for one size of granule.
//!
//! Each area lies in a heap-allocated [`AreaEntry`], which links it into the stock's indexes. Two
//! indexes sort the areas into buckets by the [`rank`] of their free space, so finding room for a
//! block does not scan them all. Two more order the areas by age, for purging and for moving spare
//! units.
//!
//! # Invariants
//!
//! 1. An [`AreaRef`] is used only while its entry is live. The user knows that the entry is live in
//!    three cases: the entry is in a stock whose shard the user has locked, the user has some of
//!    its granules taken, or the entry is in no stock and belongs to the user.
//! 2. An entry that is in no stock belongs to the thread that made or removed it. Otherwise, every
//!    field but `owner` and `region` is touched only under the lock of the shard that `owner`
//!    names. While any of its granules is taken, `owner` changes only with the old and the new
//!    shard both locked.
//! 3. The totals are the sums over the stock's areas. An entry is only on the rings of its own
//!    stock: on `by_age` while it has cached memory, on `spare` while it has a spare unit, and in
//!    the bucket of its rank unless that is 0.

use std::{
    cell::{Cell, Ref, RefCell},
    ops::Deref,
    ptr::NonNull,
};

use allocator_api2::boxed::Box;

use super::{
    area::{Area, Search},
    policy::{self, Millis, NEVER},
    ring::{Ring, RingLinks, RingMember},
    size::{RANKS, rank},
};
use crate::{
    meter,
    sync::{AtomicUsize, Ordering::Relaxed},
};

// The index into `AreaEntry::links` for each of a stock's indexes. The first two are the kinds of
// search, and index `AreaEntry::ranks` too. `Search::Cached` and `Search::FromCached` share
// `CACHED`, since a thread's shard uses only the first and the depot only the second.
const CACHED: usize = 0;
const ANY: usize = 1;
const BY_AGE: usize = 2;
const SPARE: usize = 3;

/// An area, with its place in a stock.
pub(super) struct AreaEntry {
    /// The number of the shard that owns the area.
    owner: AtomicUsize,
    /// The region that lent the area, if the area is a unit.
    region: Cell<Option<AreaRef>>,
    area: RefCell<Area>,
    links: [RingLinks<AreaEntry>; 4],
    /// For each kind of search, an upper bound on the [`rank`] of the longest block that it can
    /// find here. A free raises the bound to a cheap estimate, and a failed search lowers it again.
    /// A failed aligned search may lower it too far (see [`Area::find`]).
    ranks: [Cell<usize>; 2],
}

impl RingMember for AreaEntry {
    fn links(&self, number: usize) -> &RingLinks<Self> {
        &self.links[number]
    }
}

/// An entry that is in no stock yet. It is allocated before any lock is taken.
pub(super) struct NewAreaEntry(Box<AreaEntry>);

impl NewAreaEntry {
    pub(super) fn new(area: Area) -> Option<Self> {
        let entry = AreaEntry {
            owner: AtomicUsize::new(0),
            region: Cell::new(None),
            area: RefCell::new(area),
            links: [const { RingLinks::new() }; _],
            ranks: Default::default(),
        };
        meter::pause(|| Box::try_new(entry)).ok().map(Self)
    }

    pub(super) fn area(&mut self) -> &mut Area {
        self.0.area.get_mut()
    }

    /// Leaks the entry, which [`AreaRef::free`] later frees. The caller puts the entry in a stock.
    pub(super) fn into_ref(self, region: Option<AreaRef>) -> AreaRef {
        self.0.region.set(region);
        AreaRef(NonNull::from(Box::leak(self.0)))
    }
}

/// An unchecked pointer to an entry. Using it against invariant 1 or 2 is undefined behaviour, even
/// in a file that has no `unsafe`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct AreaRef(pub(super) NonNull<AreaEntry>);

// SAFETY: by invariant 2, a lock orders every access to the parts of an entry that change.
unsafe impl Send for AreaRef {}

impl Deref for AreaRef {
    type Target = AreaEntry;

    #[inline]
    fn deref(&self) -> &AreaEntry {
        // SAFETY: an `AreaRef` is used only while its entry is live (invariant 1).
        unsafe { self.0.as_ref() }
    }
}

impl AreaRef {
    /// Frees the entry.
    ///
    /// # Safety
    ///
    /// The entry is in no stock and no table, and is not used again.
    pub(super) unsafe fn free(self) {
        debug_assert!(!self.links.iter().any(RingLinks::is_linked), "the entry is in a stock");
        // SAFETY: the entry is the box that `NewAreaEntry::into_ref` leaked, and the caller
        // guarantees that nothing refers to it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl AreaEntry {
    #[inline]
    pub(super) fn owner(&self) -> usize {
        self.owner.load(Relaxed)
    }

    pub(super) fn region(&self) -> Option<AreaRef> {
        self.region.get()
    }

    /// Borrows the area. The caller has locked the owning shard, or has removed the entry from its
    /// stock (invariant 2).
    #[inline]
    pub(super) fn area(&self) -> Ref<'_, Area> {
        self.area.borrow()
    }
}

/// A stock's areas, in one ring for each rank, for one kind of search.
struct Buckets<const SEARCH: usize> {
    rings: [Ring<AreaEntry, SEARCH>; RANKS],
    /// A bit for each ring that has a member.
    occupied: u128,
}

impl<const SEARCH: usize> Buckets<SEARCH> {
    fn new() -> Self {
        Self { rings: [const { Ring::new() }; _], occupied: 0 }
    }

    /// Moves `entry` to the bucket of `rank`, or out of the buckets if that is 0.
    #[inline]
    fn set_rank(&mut self, entry: AreaRef, rank: usize) {
        let old = entry.ranks[SEARCH].replace(rank);
        if old == rank {
            return;
        }
        // SAFETY: by invariant 3 the entry is on ring `old` or on none, and `Stock::remove` takes
        // it off before it is freed.
        unsafe {
            self.rings[old].remove(entry.0);
            if self.rings[old].front().is_none() {
                self.occupied &= !(1 << old);
            }
            if rank > 0 {
                self.rings[rank].push_front(entry.0);
                self.occupied |= 1 << rank;
            }
        }
    }

    /// Searches `first`, and then the fullest areas that may have room, so that the emptier ones
    /// drain. Each failed search lowers that area's rank, so the loop ends.
    #[inline]
    fn find(
        &mut self,
        mut first: Option<AreaRef>,
        search: Search,
        bytes: usize,
        align: usize,
    ) -> Option<(AreaRef, usize)> {
        let too_low = rank(bytes - 1);
        first.take_if(|entry| entry.ranks[SEARCH].get() <= too_low);
        loop {
            let fullest = || {
                // Find the lowest occupied ring above `too_low`. If there is none, the count of
                // zeros is 128, which puts the index past the last ring.
                let above = self.occupied >> too_low >> 1;
                self.rings.get(too_low + 1 + above.trailing_zeros() as usize)?.front().map(AreaRef)
            };
            let entry = first.take().or_else(fullest)?;
            let found = entry.area.borrow_mut().find(search, bytes, align);
            match found {
                Ok(addr) => return Some((entry, addr)),
                Err(longest) => self.set_rank(entry, rank(longest)),
            }
        }
    }
}

/// One shard's areas of one granule size, with their indexes and their totals in bytes.
pub(super) struct Stock {
    shard: usize,
    /// The area that served the last search, which is searched first unless it is wholly free. This
    /// makes a block's address independent of how much memory went to the front, so a repeated
    /// query gets the same addresses.
    current: Option<AreaRef>,
    cached_extents: Buckets<CACHED>,
    free_extents: Buckets<ANY>,
    /// The areas that have cached memory. The one that was freed into last is at the front.
    by_age: Ring<AreaEntry, BY_AGE>,
    /// The areas that have a spare unit, in the same order.
    spare: Ring<AreaEntry, SPARE>,
    /// When the area at the back of `by_age` was last freed into, or [`NEVER`] if there is none.
    cached_since: Millis,
    /// When the area at the back of `spare` was last freed into, or [`NEVER`] if there is none.
    pub(super) spare_since: Millis,
    pub(super) mapped: usize,
    pub(super) free: usize,
    pub(super) cached: usize,
}

/// What one area adds to its stock's totals.
#[derive(Default)]
struct AreaTotals {
    mapped: usize,
    free: usize,
    cached: usize,
    has_spare_unit: bool,
}

impl AreaTotals {
    #[inline]
    fn of(area: &Area) -> Self {
        Self {
            mapped: area.mapped_bytes(),
            free: area.free_bytes(),
            cached: area.cached_bytes(),
            has_spare_unit: area.has_spare_unit(),
        }
    }
}

impl Stock {
    pub(super) fn new(shard: usize) -> Self {
        Self {
            shard,
            current: None,
            cached_extents: Buckets::new(),
            free_extents: Buckets::new(),
            by_age: Ring::new(),
            spare: Ring::new(),
            cached_since: NEVER,
            spare_since: NEVER,
            mapped: 0,
            free: 0,
            cached: 0,
        }
    }

    /// Adds an entry that is in no stock.
    pub(super) fn insert(&mut self, entry: AreaRef) {
        debug_assert!(!entry.links.iter().any(RingLinks::is_linked));
        entry.owner.store(self.shard, Relaxed);
        self.reindex(entry, &AreaTotals::default(), &AreaTotals::of(&entry.area()));
    }

    /// Removes an entry that is in this stock.
    pub(super) fn remove(&mut self, entry: AreaRef) {
        self.current.take_if(|current| *current == entry);
        self.reindex(entry, &AreaTotals::of(&entry.area()), &AreaTotals::default());
    }

    /// Applies `change` to the area of an entry in this stock, and updates the totals and indexes.
    #[inline]
    pub(super) fn change<R>(&mut self, entry: AreaRef, change: impl FnOnce(&mut Area) -> R) -> R {
        let mut area = entry.area.borrow_mut();
        let before = AreaTotals::of(&area);
        let result = change(&mut area);
        let after = AreaTotals::of(&area);
        drop(area);
        self.reindex(entry, &before, &after);
        result
    }

    /// Restores invariant 3 after the totals of an entry's area went from `before` to `after`.
    #[inline]
    fn reindex(&mut self, entry: AreaRef, before: &AreaTotals, after: &AreaTotals) {
        debug_assert_eq!(entry.owner(), self.shard, "invariant 2");
        self.mapped = self.mapped + after.mapped - before.mapped;
        self.free = self.free + after.free - before.free;
        self.cached = self.cached + after.cached - before.cached;
        // A rank is only an upper bound, so taking memory need not lower it. It is still recomputed
        // when an area fills, or stops being wholly free, so that partly used areas are searched
        // first.
        if after.free > before.free || after.free == 0 || before.free == before.mapped {
            let rank = rank(after.free);
            self.cached_extents.set_rank(entry, if after.cached > 0 { rank } else { 0 });
            self.free_extents.set_rank(entry, rank);
        }
        let is_freed_into = after.cached > before.cached;
        let has_run_out = after.cached == 0 && before.cached > 0;
        if is_freed_into || has_run_out || after.has_spare_unit != before.has_spare_unit {
            self.reorder(entry, after, is_freed_into);
        }
    }

    /// Updates an entry's places on `by_age` and `spare`, and the two times that follow from them.
    fn reorder(&mut self, entry: AreaRef, after: &AreaTotals, is_freed_into: bool) {
        // SAFETY: by invariant 3 the entry is on no other stock's rings, and `remove` takes it off
        // these before it is freed.
        unsafe {
            if after.cached == 0 {
                self.by_age.remove(entry.0);
            } else if is_freed_into {
                self.by_age.push_front(entry.0);
            }
            if !after.has_spare_unit {
                self.spare.remove(entry.0);
            } else {
                self.spare.push_front(entry.0);
            }
        }
        let freed_at =
            |oldest: Option<_>| oldest.map_or(NEVER, |entry| AreaRef(entry).area().freed_at());
        self.cached_since = freed_at(self.by_age.back());
        self.spare_since = freed_at(self.spare.back());
        debug_assert_eq!(self.cached > 0, self.by_age.front().is_some(), "invariant 3");
    }

    /// An area that has `bytes` free at a multiple of `align`, and the address of those bytes.
    #[inline]
    pub(super) fn find(
        &mut self,
        search: Search,
        bytes: usize,
        align: usize,
    ) -> Option<(AreaRef, usize)> {
        let current = self.current.filter(|entry| !entry.area().is_wholly_free());
        let found = match search {
            Search::Cached | Search::FromCached => {
                self.cached_extents.find(current, search, bytes, align)
            }
            Search::Any => self.free_extents.find(current, search, bytes, align),
        }?;
        self.current = Some(found.0);
        Some(found)
    }

    pub(super) fn newest_spare(&self) -> Option<AreaRef> {
        self.spare.front().map(AreaRef)
    }

    pub(super) fn oldest_spare(&self) -> Option<AreaRef> {
        self.spare.back().map(AreaRef)
    }

    /// The purge time of [`Self::next_to_purge`], or else [`NEVER`].
    #[inline]
    pub(super) fn purge_time(&self) -> Millis {
        policy::purge_time(self.spare_since, true).min(policy::purge_time(self.cached_since, false))
    }

    /// The area whose cached memory is first in the order of purging.
    pub(super) fn next_to_purge(&self) -> Option<AreaRef> {
        let is_spare_first = self.purge_time() == policy::purge_time(self.spare_since, true);
        if is_spare_first { self.spare.back() } else { self.by_age.back() }.map(AreaRef)
    }

    /// An area that may have cached memory that was freed before `time`.
    pub(super) fn find_older(&self, time: Millis) -> Option<AreaRef> {
        self.by_age.iter_from_back().map(AreaRef).find(|entry| entry.area().may_have_older(time))
    }
}
