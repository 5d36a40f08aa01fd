//! The sizes that blocks come in.
//!
//! A request is rounded up to a *size class*, so that a freed block is likely to fit a later
//! request exactly. Thread caches and shelves keep one list of blocks for each class.
#![forbid(unsafe_code)]

use std::fmt;

/// The smallest page size of any supported system. Blocks of this size and more are multiples of
/// it, and are aligned to it unless they come from the global allocator.
pub(crate) const PAGE: usize = 4096;
/// The size and alignment of a huge page on x86-64, and on Arm with pages of 4 KiB.
pub(super) const UNIT: usize = 2 << 20;
/// The smallest block. A smaller one would waste less in a tiny context, but would need longer
/// bitmaps in each unit that is carved into such blocks.
pub(crate) const MIN_BLOCK: usize = 512;
/// Every block has at least this alignment, which is that of a typical cache line.
pub(crate) const BLOCK_ALIGN: usize = 64;
/// The smallest block that can be aligned to its size.
pub(crate) const MIN_ALIGNED: usize = 1 << 10;
/// The largest block that can be aligned to its size.
pub(crate) const MAX_ALIGNED: usize = 1 << 20;

/// The least distance from the end of any block to the top of the address space. It is larger than
/// any chunk that is cut from a block, so adding a chunk's size to an address cannot overflow.
const HEADROOM: usize = 2 * MAX_ALIGNED;

/// Whether memory that ends at `end` keeps invariant 2 of `pool`.
pub(super) fn has_headroom(end: usize) -> bool {
    end <= usize::MAX - HEADROOM
}

// The classes are numbered in this order:
//
// - 512, 1,024 and 2,048 bytes;
// - 1 to 16 pages;
// - the stepped classes, which go on to 128 MiB in eight equal steps for each doubling. Each
//   doubling also has a class of one page past its start, since the commonest request is a power of
//   two plus a few bytes;
// - the aligned sizes, which are powers of two. Such a block is aligned to its size, so that a
//   context can find the block from a chunk's address by masking.

/// How many classes are smaller than a page.
const SUB_PAGE: usize = 3;
/// Up to this many pages, every whole number of pages is a class.
const LINEAR_PAGES: usize = 16;
/// The base-2 logarithm of [`STEPS`].
const STEPS_LOG2: u32 = 3;
/// The steps in each doubling. Rounding up wastes at most one step. More steps would waste less,
/// but a freed block would fit fewer requests exactly.
const STEPS: usize = 1 << STEPS_LOG2;
/// The classes in each doubling: the steps, and the class of one page past its start.
const PER_DOUBLING: usize = STEPS + 1;
/// The pages in the largest class. A larger block is rounded only to whole pages. Each further
/// doubling would add [`PER_DOUBLING`] lists to every thread cache, shelf and stock.
const MAX_PAGES: usize = 1 << 15;
const FIRST_STEPPED: usize = SUB_PAGE + LINEAR_PAGES;
const FIRST_ALIGNED: usize =
    FIRST_STEPPED + PER_DOUBLING * (MAX_PAGES / LINEAR_PAGES).ilog2() as usize;
pub(super) const CLASSES: usize = FIRST_ALIGNED + (MAX_ALIGNED / MIN_ALIGNED).ilog2() as usize + 1;

/// One more than the highest [`rank`].
pub(super) const RANKS: usize = FIRST_ALIGNED + 1;

/// How many of the unaligned classes fit in `bytes`. A stock sorts its areas by this rank of their
/// free space.
#[inline]
pub(super) fn rank(bytes: usize) -> usize {
    BlockSize::at_least(bytes + 1).and_then(BlockSize::class).unwrap_or(FIRST_ALIGNED)
}

/// The size of a block. Sizes are multiples of [`MIN_BLOCK`], so the low byte is free to store the
/// number of the size class, or [`CLASSES`] for a size that has no class.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockSize(usize);

const CLASS_BITS: usize = 0xFF;
// A class must fit in the low byte, and a stock has one bit of a `u128` for each rank.
const _: () =
    assert!(CLASSES <= CLASS_BITS && CLASS_BITS < MIN_BLOCK && RANKS <= u128::BITS as usize);

impl fmt::Debug for BlockSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl BlockSize {
    pub(crate) const MIN: Self = Self::of_class(0);

    pub(super) const fn of_class(class: usize) -> Self {
        let bytes = if class < SUB_PAGE {
            MIN_BLOCK << class
        } else if class < FIRST_STEPPED {
            (class - SUB_PAGE + 1) * PAGE
        } else if class < FIRST_ALIGNED {
            let start = (LINEAR_PAGES * PAGE) << ((class - FIRST_STEPPED) / PER_DOUBLING);
            match (class - FIRST_STEPPED) % PER_DOUBLING {
                0 => start + PAGE,
                steps => start + start / STEPS * steps,
            }
        } else {
            MIN_ALIGNED << (class - FIRST_ALIGNED)
        };
        Self(bytes | class)
    }

    /// The smallest class with room for `bytes`, or whole pages if `bytes` is beyond the classes.
    /// `None` if that would pass `isize::MAX`.
    #[inline]
    pub(crate) fn at_least(bytes: usize) -> Option<Self> {
        let pages = bytes.div_ceil(PAGE);
        // This works out the size along with the class, which is quicker than `of_class`.
        let (size, class) = if bytes <= PAGE / 2 {
            let size = bytes.max(MIN_BLOCK).next_power_of_two();
            (size, (size / MIN_BLOCK).ilog2() as usize)
        } else if pages <= LINEAR_PAGES {
            (pages * PAGE, SUB_PAGE + pages - 1)
        } else if pages <= MAX_PAGES {
            let log = (pages - 1).ilog2();
            let past = pages - (1 << log);
            let step = if past == 1 { 0 } else { ((past - 1) >> (log - STEPS_LOG2)) + 1 };
            let doublings = (log - LINEAR_PAGES.ilog2()) as usize;
            let pages = (1 << log) + (step << (log - STEPS_LOG2)).max(1);
            (pages * PAGE, FIRST_STEPPED + doublings * PER_DOUBLING + step)
        } else {
            return Self::without_class(pages);
        };
        Some(Self(size | class))
    }

    /// A size that wastes less than a page on `bytes`, even if that size has no class. It is for
    /// requests that are close to a limit.
    pub(crate) fn tightest(bytes: usize) -> Option<Self> {
        let class = Self::at_least(bytes)?;
        if class.bytes() - bytes < PAGE {
            Some(class)
        } else {
            Self::without_class(bytes.div_ceil(PAGE))
        }
    }

    fn without_class(pages: usize) -> Option<Self> {
        let bytes = pages.checked_mul(PAGE).filter(|&bytes| bytes <= isize::MAX as usize - PAGE)?;
        Some(Self(bytes | CLASSES))
    }

    /// A block aligned to its size: `bytes` rounded up to a power of two in the supported range.
    pub(crate) const fn aligned(bytes: usize) -> Self {
        let bytes = if bytes > MAX_ALIGNED { MAX_ALIGNED } else { bytes };
        let multiple = bytes.div_ceil(MIN_ALIGNED).next_power_of_two();
        Self::of_class(FIRST_ALIGNED + multiple.ilog2() as usize)
    }

    #[inline]
    pub(crate) const fn bytes(self) -> usize {
        self.0 & !CLASS_BITS
    }

    #[inline]
    pub(super) fn class(self) -> Option<usize> {
        Some(self.0 & CLASS_BITS).filter(|&class| class < CLASSES)
    }

    #[inline]
    pub(crate) fn is_aligned(self) -> bool {
        (FIRST_ALIGNED..CLASSES).contains(&(self.0 & CLASS_BITS))
    }

    pub(super) fn align(self) -> usize {
        if self.is_aligned() { self.bytes() } else { BLOCK_ALIGN }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_gets_the_smallest_class_that_holds_it() {
        let mut below = 0;
        for class in (0..FIRST_ALIGNED).map(BlockSize::of_class) {
            assert!(class.bytes() > below);
            assert_eq!(BlockSize::at_least(below + 1), Some(class));
            assert_eq!(BlockSize::at_least(class.bytes()), Some(class));
            assert_eq!(rank(class.bytes()), rank(class.bytes() - 1) + 1);
            assert!(below < 32 << 10 || class.bytes() - below <= below / 8);
            below = class.bytes();
        }
        assert_eq!(below, 128 << 20);
        let beyond = BlockSize::at_least(below + 1).unwrap();
        assert_eq!((beyond.bytes(), beyond.class()), (below + PAGE, None));
    }

    #[test]
    fn sizes_past_isize_max_have_no_block() {
        assert_eq!(BlockSize::at_least(isize::MAX as usize), None);
        assert_eq!(BlockSize::tightest(usize::MAX), None);
    }

    #[test]
    fn aligned_sizes_are_rounded_into_range() {
        let sizes = [0, 1024, 1025, 32 << 10, usize::MAX].map(|n| BlockSize::aligned(n).align());
        assert_eq!(sizes, [1024, 1024, 2048, 32 << 10, 1 << 20]);
    }
}
