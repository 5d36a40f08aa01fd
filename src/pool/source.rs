//! Where a pool gets memory that it does not have.

use std::{
    alloc::{self, Layout},
    time::Duration,
};

use super::{BlockSize, Taken, size::MAX_ALIGNED};
#[cfg(memctx_mmap)]
use super::{heap, os};
use crate::{meter, raw, sanitizer};

/// More than any chunk that is cut from a block, so that the fast paths can add before they compare.
const HEADROOM: usize = 2 * MAX_ALIGNED;

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    /// Small blocks carved from shared regions, and a mapping each for large ones.
    #[cfg(memctx_mmap)]
    Mappings,
    GlobalAllocator,
}

/// A clock that never goes back, good to a few milliseconds.
pub(super) fn time() -> Duration {
    #[cfg(memctx_mmap)]
    return os::coarse_time();
    #[cfg(all(not(memctx_mmap), not(memctx_loom)))]
    {
        use std::{sync::LazyLock, time::Instant};
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }
    // A model must do the same thing each time that it runs.
    #[cfg(memctx_loom)]
    Duration::ZERO
}

fn layout(size: BlockSize) -> Layout {
    // SAFETY: the alignment is a power of two that divides the size, which is below `isize::MAX`.
    unsafe { Layout::from_size_align_unchecked(size.bytes(), size.align()) }
}

impl Source {
    pub(super) fn best() -> Self {
        #[cfg(memctx_mmap)]
        if os::page_size() == super::PAGE {
            return Self::Mappings;
        }
        Self::GlobalAllocator
    }

    /// A new block, with its provenance exposed, that ends at least [`HEADROOM`] below the top of
    /// the address space.
    pub(super) fn take(self, size: BlockSize) -> Option<Taken> {
        // The context that asks is charged for the block, and the pool may cache it afterwards.
        let taken = meter::pause(|| self.take_anywhere(size))?;
        if taken.addr > usize::MAX - HEADROOM - size.bytes() {
            // SAFETY: the block was just taken.
            unsafe { self.give(taken.addr, size) };
            return None;
        }
        Some(taken)
    }

    fn take_anywhere(self, size: BlockSize) -> Option<Taken> {
        match self {
            #[cfg(memctx_mmap)]
            Self::Mappings if size.bytes() >= os::HUGE_PAGE => {
                let addr = os::map(size.bytes())?;
                os::use_huge_pages(addr, size.bytes(), true);
                Some(Taken { addr, zero_from: 0 })
            }
            #[cfg(memctx_mmap)]
            Self::Mappings => heap::take(size),
            Self::GlobalAllocator => {
                // SAFETY: no block is empty.
                let addr = unsafe { alloc::alloc(layout(size)) }.expose_provenance();
                (addr != 0).then_some(Taken { addr, zero_from: size.bytes() })
            }
        }
    }

    /// # Safety
    ///
    /// The caller owns the block, which this source gave with this size, and gives it up.
    pub(super) unsafe fn give(self, addr: usize, size: BlockSize) {
        sanitizer::unpoison(addr, size.bytes());
        // SAFETY: the caller's promise, and the arms match those of `take`.
        unsafe {
            match self {
                #[cfg(memctx_mmap)]
                Self::Mappings if size.bytes() >= os::HUGE_PAGE => os::unmap(addr, size.bytes()),
                #[cfg(memctx_mmap)]
                Self::Mappings => heap::give(addr, size),
                Self::GlobalAllocator => alloc::dealloc(raw::pointer(addr).as_ptr(), layout(size)),
            }
        }
    }

    #[cfg_attr(not(memctx_mmap), allow(unused_variables))]
    pub(super) fn can_remap(self, old: BlockSize, new: BlockSize) -> bool {
        match self {
            // Below this a copy is cheap, and leaves the old block for the next query to reuse.
            #[cfg(memctx_mmap)]
            Self::Mappings => old.bytes().min(new.bytes()) >= 2 * os::HUGE_PAGE,
            Self::GlobalAllocator => false,
        }
    }

    /// Resizes a block without copying it. On failure it is intact.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], and [`Self::can_remap`] holds.
    #[cfg_attr(not(memctx_mmap), allow(unused_variables))]
    pub(super) unsafe fn remap(self, addr: usize, old: BlockSize, new: BlockSize) -> Option<Taken> {
        match self {
            #[cfg(memctx_mmap)]
            Self::Mappings => {
                // SAFETY: the caller's promise; a block this large is a mapping of its own.
                let addr = unsafe { os::remap(addr, old.bytes(), new.bytes()) }?;
                Some(Taken { addr, zero_from: old.bytes() })
            }
            Self::GlobalAllocator => None,
        }
    }
}
