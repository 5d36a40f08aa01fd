//! Loose blocks, each of which is one allocation of the global allocator, and the shelf that caches
//! them. They cannot be split or joined, so a cached one serves only its own size.
//!
//! # Invariants
//!
//! 1. A shelf owns each block on it. The block starts with a [`ShelfHeader`], which is on `by_age`
//!    and on the ring of the block's class.

use std::{
    alloc::{self, Layout},
    ptr::NonNull,
};

use super::{
    policy::Millis,
    ring::{Ring, RingLinks, RingMember},
    size::{BlockSize, CLASSES, has_headroom},
};
use crate::{meter, raw, sanitizer};

fn layout(size: BlockSize) -> Layout {
    // SAFETY: the alignment is a power of two that divides the size, and `BlockSize` keeps the size
    // below `isize::MAX`.
    unsafe { Layout::from_size_align_unchecked(size.bytes(), size.align()) }
}

/// Allocates a block from the global allocator, and exposes its provenance.
pub(super) fn allocate(size: BlockSize) -> Option<usize> {
    // Metering is paused because the context that asks is charged for the block already.
    //
    // SAFETY: no `BlockSize` is 0, so the layout is not empty.
    let addr = meter::pause(|| unsafe { alloc::alloc(layout(size)) }).expose_provenance();
    if addr != 0 && !has_headroom(addr + size.bytes()) {
        // SAFETY: the block was just allocated with this size, and nothing else knows of it.
        unsafe { free(addr, size) };
        return None;
    }
    (addr != 0).then_some(addr)
}

/// Returns a block to the global allocator.
///
/// # Safety
///
/// The caller owns the block, which [`allocate`] gave with this size, and gives it up.
pub(super) unsafe fn free(addr: usize, size: BlockSize) {
    sanitizer::unpoison(addr, size.bytes());
    // SAFETY: the caller gives up a block that `allocate` gave with this size, so with this layout.
    unsafe { alloc::dealloc(raw::pointer(addr).as_ptr(), layout(size)) }
}

/// What a shelf writes at the start of each block that it keeps.
struct ShelfHeader {
    links: [RingLinks<ShelfHeader>; 2],
    class: usize,
    freed_at: Millis,
}

impl RingMember for ShelfHeader {
    fn links(&self, number: usize) -> &RingLinks<Self> {
        &self.links[number]
    }
}

/// A shard's cache of loose blocks. In each ring, the block that was freed last is at the front.
pub(super) struct Shelf {
    by_class: [Ring<ShelfHeader, 0>; CLASSES],
    by_age: Ring<ShelfHeader, 1>,
    pub(super) cached: usize,
}

impl Shelf {
    pub(super) fn new() -> Self {
        Self { by_class: [const { Ring::new() }; _], by_age: Ring::new(), cached: 0 }
    }

    /// Puts a freed block on the shelf.
    ///
    /// # Safety
    ///
    /// As for [`free`], and `class` is the size's class.
    pub(super) unsafe fn keep(&mut self, addr: usize, class: usize, freed_at: Millis) {
        // The leak checker does not follow poisoned links.
        sanitizer::unpoison(addr, size_of::<ShelfHeader>());
        // SAFETY: the caller gives up the block, so the header may overwrite it and stays live
        // while it is on the rings. Every block is aligned for a header and longer than one.
        unsafe {
            let header = raw::pointer(addr);
            header.write(ShelfHeader { links: [const { RingLinks::new() }; _], class, freed_at });
            self.by_class[class].push_front(header);
            self.by_age.push_front(header);
        }
        self.cached += BlockSize::of_class(class).bytes();
    }

    /// Removes the newest block of `size`, which the caller then owns.
    pub(super) fn take_newest(&mut self, size: BlockSize) -> Option<usize> {
        let header = self.by_class[size.class()?].front()?;
        // SAFETY: the header is on one of this shelf's rings, so it is on the shelf (invariant 1).
        Some(unsafe { self.remove(header) }.0)
    }

    /// When the oldest block was freed.
    #[inline]
    pub(super) fn oldest(&self) -> Option<Millis> {
        // SAFETY: the shelf owns the block, which starts with its header (invariant 1).
        self.by_age.back().map(|header| unsafe { header.as_ref() }.freed_at)
    }

    /// Removes the oldest block, which the caller then owns.
    pub(super) fn take_oldest(&mut self) -> Option<(usize, BlockSize)> {
        // SAFETY: the header is on `by_age`, so it is on the shelf (invariant 1).
        self.by_age.back().map(|header| unsafe { self.remove(header) })
    }

    /// # Safety
    ///
    /// `header` is on this shelf.
    unsafe fn remove(&mut self, header: NonNull<ShelfHeader>) -> (usize, BlockSize) {
        // SAFETY: the caller guarantees that the header is on this shelf, so it is live and on both
        // of these rings (invariant 1).
        unsafe {
            let class = header.as_ref().class;
            let size = BlockSize::of_class(class);
            self.by_class[class].remove(header);
            self.by_age.remove(header);
            self.cached -= size.bytes();
            (header.addr().get(), size)
        }
    }
}
