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
    BlockSize,
    policy::{MAX_IN_UNIT, Millis},
    size::PAGE,
    stock::AreaRef,
};

/// The blocks that come from one kind of area.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Pieces,
    Pages,
    Large,
}

impl Tier {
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
pub(super) struct Run {
    pub(super) tier: Tier,
    pub(super) area: AreaRef,
    pub(super) range: Range<usize>,
    /// `None` if the run is clean.
    pub(super) freed_at: Option<Millis>,
}

impl Run {
    #[inline]
    fn cached(&self) -> usize {
        self.freed_at.map_or(0, |_| self.range.len())
    }

    /// Joins `other` to this run if they are neighbours, and otherwise returns it.
    #[inline]
    pub(super) fn join(&mut self, other: Run) -> Option<Run> {
        let (ours, theirs) = (&self.range, &other.range);
        let is_next = ours.start == theirs.end || ours.end == theirs.start;
        let is_alike =
            self.area == other.area && self.freed_at.is_some() == other.freed_at.is_some();
        if !is_next || !is_alike || self.tier == Tier::Large {
            return Some(other);
        }
        self.range = ours.start.min(theirs.start)..ours.end.max(theirs.end);
        self.freed_at = self.freed_at.max(other.freed_at);
        None
    }
}

#[derive(Default)]
pub(super) struct Front {
    runs: [Option<Run>; 3],
    pub(super) cached: usize,
}

impl Front {
    /// The run that a block of `size` can be cut from the start of, if there is one.
    #[inline]
    pub(super) fn run_for(&self, size: BlockSize) -> Option<&Run> {
        self.runs[Tier::of(size) as usize].as_ref().filter(|run| match run.tier {
            _ if run.range.start & (size.align() - 1) != 0 => false,
            Tier::Large => run.range.len() == size.bytes(),
            Tier::Pieces | Tier::Pages => run.range.len() >= size.bytes(),
        })
    }

    /// Cuts `bytes` from the start of a tier's run, which is at least that long.
    #[inline]
    pub(super) fn cut(&mut self, tier: Tier, bytes: usize) {
        let slot = &mut self.runs[tier as usize];
        if let Some(run) = slot {
            debug_assert!(bytes <= run.range.len());
            self.cached -= run.freed_at.map_or(0, |_| bytes);
            run.range.start += bytes;
        }
        slot.take_if(|run| run.range.is_empty());
    }

    /// Joins `run` to its tier's, or else puts it in that one's place and returns the old one.
    #[inline]
    pub(super) fn put(&mut self, run: Run) -> Option<Run> {
        self.cached += run.cached();
        let slot = &mut self.runs[run.tier as usize];
        let run = if let Some(old) = slot { old.join(run)? } else { run };
        slot.replace(run).inspect(|old| self.cached -= old.cached())
    }

    #[inline]
    pub(super) fn remove(&mut self, tier: Tier) -> Option<Run> {
        self.runs[tier as usize].take().inspect(|run| self.cached -= run.cached())
    }

    pub(super) fn has(&self, tier: Tier) -> bool {
        self.runs[tier as usize].is_some()
    }
}
