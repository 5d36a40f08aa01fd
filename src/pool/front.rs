//! The runs of free memory in front of a shard's bitmaps.
//!
//! Blocks are mostly taken and freed next to the last one. So a shard keeps one run for each tier
//! of sizes, which a block is cut from or joined to by moving one end. The bitmaps change only when
//! a run is replaced.
//!
//! # Invariants
//!
//! 1. A run is not empty. Its area, which any shard may own, shows it as taken.
//! 2. A run of small blocks lies in one unit. A run of the large tier is exactly one block.
//! 3. Whoever has a run owns its memory, and keeps its area live by that.

use std::ops::Range;

use super::{
    policy::{MAX_IN_UNIT, Millis},
    size::{BlockSize, PAGE},
    stock::AreaRef,
};

/// The blocks that come from one kind of area.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SizeTier {
    Pieces,
    Pages,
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
    /// `None` if the run is clean.
    pub(super) freed_at: Option<Millis>,
}

impl Extent {
    #[inline]
    fn cached(&self) -> usize {
        self.freed_at.map_or(0, |_| self.range.len())
    }

    /// Joins `other` to this run if they are neighbours, and otherwise returns it.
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

#[derive(Default)]
pub(super) struct Front {
    extents: [Option<Extent>; SizeTier::ALL.len()],
    pub(super) cached: usize,
}

impl Front {
    /// The run that a block of `size` can be cut from the start of, if there is one.
    #[inline]
    pub(super) fn extent_for(&self, size: BlockSize) -> Option<&Extent> {
        self.extents[SizeTier::of(size) as usize].as_ref().filter(|extent| match extent.tier {
            _ if extent.range.start & (size.align() - 1) != 0 => false,
            SizeTier::Large => extent.range.len() == size.bytes(),
            SizeTier::Pieces | SizeTier::Pages => extent.range.len() >= size.bytes(),
        })
    }

    /// Cuts `bytes` from the start of a tier's run, which is at least that long.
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

    /// Joins `extent` to its tier's, or else puts it in that one's place and returns the old one.
    #[inline]
    pub(super) fn put(&mut self, extent: Extent) -> Option<Extent> {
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
