//! An area: which parts of a unit, or of a region of several units, are free and which are cached.
//!
//! This is arithmetic only. It touches no block and makes no system call. This file has the
//! searches and the changes of state, `bits` the bitmap operations under them, `lend` the lending
//! of units to shards, and `purge` the choice of memory to purge.
//!
//! An area is divided into granules, each of which is in one of four states.
//!
//! | State | Means |
//! |---|---|
//! | Taken | It is in a block or a front, or lent to a shard, or being purged |
//! | Cached | It is free, and has been used since it was last purged |
//! | Clean | It is free, and reads as zeroes |
//! | Unmapped | Its addresses have gone back to the system. The bitmaps show it as taken |
//!
//! # Invariants
//!
//! 1. `base` is aligned to a unit. Only a region's last unit can be shorter than a whole one, and
//!    no block starts in such a unit, since the area table has entries only for whole units.
//! 2. Every cached granule is free, and the counts in the area and its units agree with the
//!    bitmaps.
//! 3. No granule below `first_free` is free, and no cached one was freed before `oldest`.
#![forbid(unsafe_code)]

mod bits;
mod lend;
mod purge;

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    policy::{HugePages, Millis, NEVER},
    size::{MIN_BLOCK, PAGE, UNIT},
};
use crate::meter;
use bits::{BitmapWord, WORD_BITS};
pub(super) use purge::{Purge, PurgeMethod, PurgeSelection};

/// What an area is divided into. Blocks smaller than a page tend to outlive the others, so they
/// have units of their own, where a long-lived one cannot split a large free extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Granule {
    /// [`MIN_BLOCK`] bytes.
    Piece,
    /// [`PAGE`] bytes.
    Page,
}

impl Granule {
    pub(super) fn for_block(bytes: usize) -> Self {
        if bytes < PAGE { Self::Piece } else { Self::Page }
    }

    fn shift(self) -> u32 {
        match self {
            Self::Piece => MIN_BLOCK.ilog2(),
            Self::Page => PAGE.ilog2(),
        }
    }
}

/// Which free memory a search accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Search {
    /// An extent that is cached throughout.
    Cached,
    /// An extent that starts with cached memory, and may go on into clean memory. For large blocks,
    /// insisting on cached memory throughout would let each stray clean page cut a long extent in
    /// two.
    FromCached,
    /// Any free extent.
    Any,
}

/// What the kernel may have put behind a unit's clean granules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backing {
    /// The clean granules are not resident.
    Nothing,
    /// The clean granules may be resident, as all of a new mapping is under `mlockall`.
    Unknown,
    /// The unit is advised to be a huge page, so all of it is resident as soon as any of it is.
    Huge,
}

/// One unit's counts of free and cached granules, and what backs it.
#[derive(Clone, Copy)]
struct UnitState {
    free: u16,
    cached: u16,
    backing: Backing,
}

/// Units to be advised for huge pages, or against them.
pub(super) struct HugePageAdvice {
    pub(super) range: Range<usize>,
    pub(super) is_huge: bool,
}

/// The state of every granule in one unit or region.
pub(super) struct Area {
    base: usize,
    granule: Granule,
    /// The base-2 logarithm of a granule's size.
    shift: u32,
    words: Vec<BitmapWord>,
    units: SmallVec<[UnitState; 1]>,
    /// The length in granules. `free`, `cached` and `unmapped` count granules too.
    len: usize,
    free: usize,
    cached: usize,
    unmapped: usize,
    /// How many units are wholly free and have cached memory.
    spare_units: usize,
    /// The granule where searches start (invariant 3).
    first_free: usize,
    /// A lower bound on when the cached granules were freed (invariant 3).
    oldest: Millis,
    /// When memory was last freed here.
    newest: Millis,
}

impl Area {
    /// An area whose granules are all taken. `None` if there is no memory for its bitmaps.
    pub(super) fn new(range: Range<usize>, granule: Granule, is_huge: bool) -> Option<Self> {
        debug_assert!(range.start.is_multiple_of(UNIT), "invariant 1");
        let (len, unit_count) = (range.len() >> granule.shift(), range.len().div_ceil(UNIT));
        let (mut words, mut units) = (Vec::new(), SmallVec::new());
        meter::pause(|| {
            words.try_reserve_exact(len.div_ceil(WORD_BITS)).ok()?;
            units.try_reserve_exact(unit_count).ok()
        })?;
        let backing = if is_huge { Backing::Huge } else { Backing::Unknown };
        words.resize(len.div_ceil(WORD_BITS), BitmapWord::default());
        units.resize(unit_count, UnitState { free: 0, cached: 0, backing });
        Some(Self {
            base: range.start,
            granule,
            shift: granule.shift(),
            words,
            units,
            len,
            free: 0,
            cached: 0,
            unmapped: 0,
            spare_units: 0,
            first_free: len,
            oldest: NEVER,
            newest: 0,
        })
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.addresses(0..self.len)
    }

    pub(super) fn granule(&self) -> Granule {
        self.granule
    }

    pub(super) fn mapped_bytes(&self) -> usize {
        (self.len - self.unmapped) << self.shift
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.free << self.shift
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.cached << self.shift
    }

    pub(super) fn has_spare_unit(&self) -> bool {
        self.spare_units > 0
    }

    /// When memory was last freed here.
    pub(super) fn freed_at(&self) -> Millis {
        self.newest
    }

    pub(super) fn is_wholly_free(&self) -> bool {
        self.free == self.len
    }

    /// Whether nothing in the area is taken or cached, so that the area can be retired.
    pub(super) fn is_finished(&self) -> bool {
        self.free + self.unmapped == self.len && self.cached == 0
    }

    pub(super) fn free_extents(&self) -> impl Iterator<Item = Range<usize>> {
        bits::extents(&self.words, 0..self.len, |word| word.free)
            .map(|extent| self.addresses(extent))
    }

    fn addresses(&self, granules: Range<usize>) -> Range<usize> {
        self.base + (granules.start << self.shift)..self.base + (granules.end << self.shift)
    }

    fn granules(&self, addresses: Range<usize>) -> Range<usize> {
        (addresses.start - self.base) >> self.shift..(addresses.end - self.base) >> self.shift
    }

    fn granules_per_unit(&self) -> usize {
        UNIT >> self.shift
    }

    fn granules_of_unit(&self, unit: usize) -> Range<usize> {
        unit * self.granules_per_unit()..self.len.min((unit + 1) * self.granules_per_unit())
    }

    /// The numbers of the units that a range of addresses touches.
    fn units_of(&self, range: &Range<usize>) -> Range<usize> {
        (range.start - self.base) / UNIT..(range.end - self.base).div_ceil(UNIT)
    }

    /// The granules of `unit` that a range of addresses covers.
    fn part_in_unit(&self, range: &Range<usize>, unit: usize) -> Range<usize> {
        let start = self.base + unit * UNIT;
        self.granules(range.start.max(start)..range.end.min(start + UNIT))
    }

    /// Finds the lowest address at which `bytes` are free at a multiple of `align` (first fit).
    ///
    /// On failure, returns an upper bound on the length that this kind of search could find here.
    /// The stock lowers the area's rank to match, so that it does not repeat the search.
    ///
    /// If `align` is more than a granule, the result is just under `bytes`, and bounds only
    /// searches with that alignment. A longer extent that is not aligned then stays hidden until
    /// the area's rank is recomputed, as it is on the next free.
    #[inline]
    pub(super) fn find(
        &mut self,
        search: Search,
        bytes: usize,
        align: usize,
    ) -> Result<usize, usize> {
        let (count, step) = (bytes >> self.shift, (align >> self.shift).max(1));
        // No block starts in a short last unit (invariant 1).
        let starts_end = self.len & !(self.granules_per_unit() - 1);
        let can_start =
            |word: &BitmapWord| if search == Search::Any { word.free } else { word.cached };
        let ends_extent =
            |word: &BitmapWord| if search == Search::Cached { !word.cached } else { !word.free };
        self.first_free = bits::next_set(&self.words, self.first_free..self.len, |word| word.free);
        let (mut from, mut longest) = (self.first_free, 0);
        loop {
            let start = bits::next_set(&self.words, from..starts_end, can_start);
            if start == starts_end {
                // An aligned search skips some extents unmeasured, so `longest` is no bound then.
                return Err(if step > 1 { count - 1 } else { longest } << self.shift);
            }
            from = (start + step - 1) & !(step - 1);
            if from == start {
                from = bits::next_set(&self.words, start..self.len.min(start + count), ends_extent);
                if from == start + count {
                    return Ok(self.base + (start << self.shift));
                }
                longest = longest.max(from - start);
            }
        }
    }

    /// How many bytes from `addr` on, up to `most`, are free.
    pub(super) fn free_from(&self, addr: usize, most: usize) -> usize {
        self.extent_len_from(addr, most, |word| word.free)
    }

    /// How many bytes from `addr` on, up to `most`, are cached.
    #[inline]
    pub(super) fn cached_from(&self, addr: usize, most: usize) -> usize {
        self.extent_len_from(addr, most, |word| word.cached)
    }

    /// How many bytes from `addr` on, up to `most`, are clean.
    pub(super) fn clean_from(&self, addr: usize, most: usize) -> usize {
        self.extent_len_from(addr, most, |word| word.free & !word.cached)
    }

    #[inline]
    fn extent_len_from(
        &self,
        addr: usize,
        most: usize,
        bits: impl Fn(&BitmapWord) -> u64,
    ) -> usize {
        let start = (addr - self.base) >> self.shift;
        let end = self.len.min(start + (most >> self.shift));
        (bits::next_set(&self.words, start..end, |word| !bits(word)) - start) << self.shift
    }

    /// How many bytes of `range` are cached, and the address after the last of them.
    pub(super) fn cached_within(&self, range: Range<usize>) -> (usize, usize) {
        bits::extents(&self.words, self.granules(range.clone()), |word| word.cached)
            .map(|extent| self.addresses(extent))
            .fold((0, range.start), |(bytes, _), extent| (bytes + extent.len(), extent.end))
    }

    /// Decides which of the wholly free units that `range` touches are to be huge pages, and
    /// returns the advice to give the system if any unit changes. Call this before marking the
    /// range as taken.
    #[inline]
    pub(super) fn advise(
        &mut self,
        range: &Range<usize>,
        huge_pages: HugePages,
    ) -> Option<HugePageAdvice> {
        let (mut advice, is_huge) = (None::<HugePageAdvice>, huge_pages == HugePages::Always);
        for number in self.units_of(range) {
            let unit = self.units[number];
            let stays = (unit.backing == Backing::Huge) == is_huge
                || (huge_pages == HugePages::WhereResident && unit.cached > 0)
                || usize::from(unit.free) < self.granules_of_unit(number).len();
            if !stays {
                self.units[number].backing = if is_huge { Backing::Huge } else { Backing::Unknown };
                let whole = self.addresses(self.granules_of_unit(number));
                let start = advice.map_or(whole.start, |advice| advice.range.start);
                advice = Some(HugePageAdvice { range: start..whole.end, is_huge });
            }
        }
        advice
    }

    /// Marks a free range as taken.
    #[inline]
    pub(super) fn mark_taken(&mut self, range: Range<usize>) {
        for unit in self.units_of(&range) {
            let part = self.part_in_unit(&range, unit);
            let mut clean = 0;
            bits::for_each_mask(&mut self.words, part.clone(), |word, mask| {
                debug_assert!(word.free & mask == mask, "a granule is taken twice");
                if mask & !word.cached != 0 {
                    clean += (mask & !word.cached).count_ones() as isize;
                }
                word.free &= !mask;
                word.cached &= !mask;
            });
            self.update_counts(unit, -(part.len() as isize), clean - part.len() as isize);
        }
    }

    /// Marks a taken range as free: cached since `freed_at`, or clean if that is `None`.
    #[inline]
    pub(super) fn mark_free(&mut self, range: Range<usize>, freed_at: Option<Millis>) {
        if let Some(freed_at) = freed_at {
            self.note_free(freed_at);
        }
        for unit in self.units_of(&range) {
            let part = self.part_in_unit(&range, unit);
            bits::for_each_mask(&mut self.words, part.clone(), |word, mask| {
                debug_assert!(word.free & mask == 0, "a granule is freed twice");
                word.free |= mask;
                if let Some(freed_at) = freed_at {
                    word.cached |= mask;
                    word.freed_at = word.freed_at.max(freed_at);
                }
            });
            self.first_free = self.first_free.min(part.start);
            self.update_counts(
                unit,
                part.len() as isize,
                freed_at.map_or(0, |_| part.len() as isize),
            );
        }
    }

    /// Records that a taken range has been unmapped. The units that it touches can no longer be
    /// huge pages. They must get no more advice, which would reach whatever is later mapped in the
    /// hole. A purge gives no advice for a unit with [`Backing::Nothing`], and [`Self::advise`]
    /// skips these units because they are never wholly free again.
    pub(super) fn mark_unmapped(&mut self, range: Range<usize>) {
        self.unmapped += range.len() >> self.shift;
        self.units_of(&range).for_each(|unit| self.units[unit].backing = Backing::Nothing);
    }

    #[inline]
    fn note_free(&mut self, freed_at: Millis) {
        self.oldest = if self.cached == 0 { freed_at } else { self.oldest.min(freed_at) };
        self.newest = self.newest.max(freed_at);
    }

    fn is_spare(&self, unit: usize) -> bool {
        usize::from(self.units[unit].free) == self.granules_per_unit()
            && self.units[unit].cached > 0
    }

    /// Adds `free` and `cached` to the counts of granules, after the bitmaps of `unit` have
    /// changed.
    #[inline]
    fn update_counts(&mut self, unit: usize, free: isize, cached: isize) {
        self.spare_units -= usize::from(self.is_spare(unit));
        let counts = &mut self.units[unit];
        counts.free = counts.free.wrapping_add_signed(free as i16);
        counts.cached = counts.cached.wrapping_add_signed(cached as i16);
        self.spare_units += usize::from(self.is_spare(unit));
        self.free = self.free.wrapping_add_signed(free);
        self.cached = self.cached.wrapping_add_signed(cached);
        if cfg!(debug_assertions) {
            self.assert_invariants(unit);
        }
    }

    fn words_of_unit(&self, unit: usize) -> Range<usize> {
        let granules = self.granules_of_unit(unit);
        granules.start / WORD_BITS..granules.end.div_ceil(WORD_BITS)
    }

    fn assert_invariants(&self, unit: usize) {
        let (mut free, mut cached) = (0, 0);
        for word in &self.words[self.words_of_unit(unit)] {
            assert!(word.cached & !word.free == 0, "invariant 2");
            assert!(word.cached == 0 || word.freed_at >= self.oldest, "invariant 3");
            free += word.free.count_ones() as u16;
            cached += word.cached.count_ones() as u16;
        }
        assert_eq!((free, cached), (self.units[unit].free, self.units[unit].cached), "invariant 2");
        assert!(self.cached <= self.free && self.free + self.unmapped <= self.len, "invariant 2");
        let below = self.granules_of_unit(unit).start.min(self.first_free)..self.first_free;
        assert!(
            bits::next_set(&self.words, below, |word| word.free) == self.first_free,
            "invariant 3"
        );
    }
}
