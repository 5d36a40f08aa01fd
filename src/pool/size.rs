//! The sizes that blocks come in.
#![forbid(unsafe_code)]

use std::fmt;

/// Blocks of this size and more are whole pages, and aligned to a page where they are mapped.
pub(crate) const PAGE: usize = 4096;
/// The size and alignment of a huge page on x86-64, and on Arm with pages of 4 KiB.
pub(super) const UNIT: usize = 2 << 20;
/// The smallest block.
pub(crate) const MIN_BLOCK: usize = 512;
/// Every block has at least this alignment.
pub(crate) const BLOCK_ALIGN: usize = 64;
/// The range of blocks that can be aligned to their size.
pub(crate) const MIN_ALIGNED: usize = 1 << 10;
pub(crate) const MAX_ALIGNED: usize = 1 << 20;

/// The gap above every block. It is larger than any chunk that is cut from one, so adding a chunk's
/// size to an address cannot overflow.
const HEADROOM: usize = 2 * MAX_ALIGNED;

/// Whether memory that ends at `end` keeps invariant 2.
pub(super) fn has_headroom(end: usize) -> bool {
    end <= usize::MAX - HEADROOM
}

// The classes, in order: 512, 1,024 and 2,048 bytes; 1 to 16 pages; then to 128 MiB in eighths of
// a doubling; and last the aligned sizes. Each doubling also has a class of one page past its
// start, since a power of two and a few bytes more is the commonest request.
const SUB_PAGE: usize = 3;
const LINEAR_PAGES: usize = 16;
const STEPS_LOG2: u32 = 3;
const STEPS: usize = 1 << STEPS_LOG2;
const PER_DOUBLING: usize = STEPS + 1;
const MAX_PAGES: usize = 1 << 15;
const FIRST_STEPPED: usize = SUB_PAGE + LINEAR_PAGES;
const FIRST_ALIGNED: usize =
    FIRST_STEPPED + PER_DOUBLING * (MAX_PAGES / LINEAR_PAGES).ilog2() as usize;
pub(super) const CLASSES: usize = FIRST_ALIGNED + (MAX_ALIGNED / MIN_ALIGNED).ilog2() as usize + 1;

/// One more than the highest [`rank`].
pub(super) const RANKS: usize = FIRST_ALIGNED + 1;

/// How many of the unaligned classes fit in `bytes`.
#[inline]
pub(super) fn rank(bytes: usize) -> usize {
    BlockSize::at_least(bytes + 1).and_then(BlockSize::class).unwrap_or(FIRST_ALIGNED)
}

/// The size of a block, with in its low byte its class, or [`CLASSES`] if none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BlockSize(usize);

const CLASS_BITS: usize = 0xFF;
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

    /// The smallest class that holds `bytes`, or whole pages beyond the classes. `None` if that
    /// would pass `isize::MAX`.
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

    /// Just enough pages for `bytes`, even if that is no class: for when a limit is near.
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
