//! A shard's front: the free extents that it serves before it searches any bitmaps.
//!
//! A block is usually taken or freed right next to the previous one. So a shard keeps one extent
//! for each tier of sizes, and cuts a block from it or joins a block to it by moving one end. The
//! bitmaps change only when an extent is replaced.
//!
//! # Invariants
//!
//! 1. An extent is not empty. Its area, which any shard may own, shows it as taken.
//! 2. An extent of small blocks lies in one unit. In a front, an extent of the large tier is
//!    exactly one block.
//! 3. Whoever has an extent owns its memory, which keeps its area live (invariant 1 of `stock`).

use std::ops::Range;

use super::{
    policy::{MAX_IN_UNIT, Millis},
    size::{BlockSize, PAGE, UNIT},
    stock::AreaRef,
};

/// A range of block sizes that are all carved from one kind of area.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SizeTier {
    /// Smaller than a page, from a shard's units of pieces.
    Pieces,
    /// From a page to [`MAX_IN_UNIT`], from a shard's units of pages.
    Pages,
    /// Larger still, from the depot's regions.
    Large,
}

impl SizeTier {
    pub(super) const ALL: [Self; 3] = [Self::Pieces, Self::Pages, Self::Large];

    #[inline]
    pub(super) fn of(size: BlockSize) -> Self {
        match size.bytes() {
            ..PAGE => Self::Pieces,
            PAGE..=MAX_IN_UNIT => Self::Pages,
            _ => Self::Large,
        }
    }
}

/// Neighbouring granules of one area that no block uses.
pub(super) struct Extent {
    pub(super) tier: SizeTier,
    pub(super) area: AreaRef,
    pub(super) range: Range<usize>,
    /// When the memory was freed, or `None` if it is clean.
    pub(super) freed_at: Option<Millis>,
}

impl Extent {
    #[inline]
    fn cached(&self) -> usize {
        self.freed_at.map_or(0, |_| self.range.len())
    }

    /// Joins `other` to this extent, or returns it if the two cannot be joined. They must be
    /// neighbours in one area, both cached or both clean, and not of the large tier.
    #[inline]
    pub(super) fn join(&mut self, other: Extent) -> Option<Extent> {
        let (ours, theirs) = (&self.range, &other.range);
        let is_next = ours.start == theirs.end || ours.end == theirs.start;
        let is_alike =
            self.area == other.area && self.freed_at.is_some() == other.freed_at.is_some();
        if !is_next || !is_alike || self.tier == SizeTier::Large {
            return Some(other);
        }
        self.range = ours.start.min(theirs.start)..ours.end.max(theirs.end);
        self.freed_at = self.freed_at.max(other.freed_at);
        None
    }
}

/// At most one extent for each [`SizeTier`].
#[derive(Default)]
pub(super) struct Front {
    extents: [Option<Extent>; SizeTier::ALL.len()],
    /// The bytes in the extents that are cached.
    pub(super) cached: usize,
}

impl Front {
    /// The extent of the tier of `size`, if a block of that size can be cut from its start.
    #[inline]
    pub(super) fn extent_for(&self, size: BlockSize) -> Option<&Extent> {
        self.extents[SizeTier::of(size) as usize].as_ref().filter(|extent| match extent.tier {
            _ if extent.range.start & (size.align() - 1) != 0 => false,
            SizeTier::Large => extent.range.len() == size.bytes(),
            SizeTier::Pieces | SizeTier::Pages => extent.range.len() >= size.bytes(),
        })
    }

    /// Cuts `bytes` from the start of a tier's extent, which is at least that long.
    #[inline]
    pub(super) fn cut(&mut self, tier: SizeTier, bytes: usize) {
        let slot = &mut self.extents[tier as usize];
        if let Some(extent) = slot {
            debug_assert!(bytes <= extent.range.len());
            self.cached -= extent.freed_at.map_or(0, |_| bytes);
            extent.range.start += bytes;
        }
        slot.take_if(|extent| extent.range.is_empty());
    }

    /// Joins `extent` to the extent of its tier. If they cannot be joined, `extent` replaces the
    /// old one, which is returned for the caller to free in its area.
    #[inline]
    pub(super) fn put(&mut self, extent: Extent) -> Option<Extent> {
        debug_assert!(!extent.range.is_empty(), "invariant 1");
        debug_assert!(
            extent.tier == SizeTier::Large
                || extent.range.start / UNIT == (extent.range.end - 1) / UNIT,
            "invariant 2"
        );
        self.cached += extent.cached();
        let slot = &mut self.extents[extent.tier as usize];
        let extent = if let Some(old) = slot { old.join(extent)? } else { extent };
        slot.replace(extent).inspect(|old| self.cached -= old.cached())
    }

    #[inline]
    pub(super) fn remove(&mut self, tier: SizeTier) -> Option<Extent> {
        self.extents[tier as usize].take().inspect(|extent| self.cached -= extent.cached())
    }

    pub(super) fn has(&self, tier: SizeTier) -> bool {
        self.extents[tier as usize].is_some()
    }
}
