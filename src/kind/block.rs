//! A block's header, and the lists that blocks are kept on.
//!
//! # Invariants
//!
//! 1. A [`Block`] is used only while its context holds the block. Every copy of it is forgotten
//!    before the block is given back, which is why the methods here can be safe.
//! 2. The first [`BLOCK_HEADER`] bytes of a block are its header. The header is a [`Prefix`],
//!    followed by the *extra*: a value of whatever type the block's current user needs.

use std::{cell::Cell, iter, num::NonZeroUsize, ops::Range};

use crate::{
    pool::{BLOCK_ALIGN, BlockSize},
    raw,
};

/// Bytes at the start of a block that hold no chunk.
pub(super) const BLOCK_HEADER: usize = BLOCK_ALIGN;

/// A block's neighbours in one [`BlockList`].
#[derive(Default)]
pub(super) struct BlockLinks {
    prev: Cell<Option<Block>>,
    next: Cell<Option<Block>>,
}

/// The part of the header that every block has.
struct Prefix {
    /// The links in the store's list of all the context's blocks.
    links: BlockLinks,
    size: BlockSize,
}

/// The offset of the extra in a block. It leaves room for the prefix on a 64-bit target.
const EXTRA_OFFSET: usize = 24;
const _: () = assert!(size_of::<Prefix>() <= EXTRA_OFFSET);

/// The address of a block that a context holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Block(NonZeroUsize);

impl Block {
    /// Writes the prefix of a block.
    ///
    /// # Safety
    ///
    /// The caller owns a block of `size` at `addr`, and keeps invariant 1.
    #[inline]
    pub(super) unsafe fn init(addr: usize, size: BlockSize) -> Self {
        // SAFETY: the caller guarantees that it owns the block, and every block is aligned for the
        // prefix and longer than it.
        unsafe {
            raw::pointer(addr).write(Prefix { links: BlockLinks::default(), size });
            Self::at(addr)
        }
    }

    /// # Safety
    ///
    /// `addr` is the start of a block that a context holds, and the caller keeps invariant 1.
    #[inline(always)]
    pub(super) unsafe fn at(addr: usize) -> Self {
        // SAFETY: the caller guarantees that `addr` is the start of a block, and no block is at 0.
        Self(unsafe { NonZeroUsize::new_unchecked(addr) })
    }

    #[inline(always)]
    pub(crate) fn addr(self) -> usize {
        self.0.get()
    }

    #[inline(always)]
    fn prefix(&self) -> &Prefix {
        // SAFETY: the block is still held (invariant 1), and starts with a prefix (invariant 2).
        unsafe { raw::pointer(self.addr()).as_ref() }
    }

    #[inline(always)]
    pub(super) fn size(self) -> BlockSize {
        self.prefix().size
    }

    /// The addresses that chunks may have.
    #[inline]
    pub(crate) fn room(self) -> Range<usize> {
        self.addr() + BLOCK_HEADER..self.addr() + self.size().bytes()
    }

    pub(super) fn links(&self) -> &BlockLinks {
        &self.prefix().links
    }

    /// Writes the header's extra.
    ///
    /// # Safety
    ///
    /// No reference from [`Self::extra`] is in use.
    #[inline]
    pub(super) unsafe fn set_extra<T>(self, extra: T) {
        // SAFETY: the caller guarantees that no reference to the extra is in use. A shift of 0
        // stays within the header, where no chunk starts.
        unsafe { self.set_extra_at(0, extra) }
    }

    /// Like [`Self::set_extra`], but `shift` bytes further on.
    ///
    /// # Safety
    ///
    /// `shift` is a multiple of [`BLOCK_HEADER`], and no chunk starts in the block's first `shift +
    /// BLOCK_HEADER` bytes. No reference from [`Self::extra_at`] is in use.
    #[inline]
    pub(super) unsafe fn set_extra_at<T>(self, shift: usize, extra: T) {
        const {
            assert!(
                size_of::<T>() <= BLOCK_HEADER - EXTRA_OFFSET
                    && EXTRA_OFFSET.is_multiple_of(align_of::<T>())
            )
        };
        // SAFETY: the block is held (invariant 1), and `T` fits after the prefix (invariant 2). The
        // caller guarantees that no chunk or reference covers these bytes.
        unsafe { raw::pointer(self.addr() + shift + EXTRA_OFFSET).write(extra) };
    }

    /// # Safety
    ///
    /// [`Self::set_extra`] was called with this `T`.
    #[inline(always)]
    pub(super) unsafe fn extra<T>(&self) -> &T {
        // SAFETY: the caller guarantees that `set_extra` wrote a `T`, which it does at a shift of
        // 0.
        unsafe { self.extra_at(0) }
    }

    /// # Safety
    ///
    /// [`Self::set_extra_at`] was called with this `shift` and `T`.
    #[inline(always)]
    pub(super) unsafe fn extra_at<T>(&self, shift: usize) -> &T {
        // SAFETY: the block is held (invariant 1), and the caller guarantees that a `T` was written
        // at this shift.
        unsafe { raw::pointer(self.addr() + shift + EXTRA_OFFSET).as_ref() }
    }
}

/// An intrusive, doubly linked list of blocks.
///
/// A block can be on two lists at once, so each method takes a function that finds this list's
/// links in a block. Every call on one list must pass the same function.
#[derive(Default)]
pub(super) struct BlockList {
    first: Cell<Option<Block>>,
}

/// A function that finds a block's links for one list.
pub(super) trait LinksOf: Fn(&Block) -> &BlockLinks + Copy {}
impl<F: Fn(&Block) -> &BlockLinks + Copy> LinksOf for F {}

impl BlockList {
    #[inline]
    pub(super) fn first(&self) -> Option<Block> {
        self.first.get()
    }

    #[inline]
    pub(super) fn push(&self, block: Block, links: impl LinksOf) {
        let next = self.first.replace(Some(block));
        links(&block).prev.set(None);
        links(&block).next.set(next);
        if let Some(next) = next {
            links(&next).prev.set(Some(block));
        }
    }

    /// Unlinks `block`, which must be on this list.
    #[inline]
    pub(super) fn remove(&self, block: Block, links: impl LinksOf) {
        let (prev, next) = (links(&block).prev.get(), links(&block).next.get());
        match prev {
            Some(prev) => links(&prev).next.set(next),
            None => self.first.set(next),
        }
        if let Some(next) = next {
            links(&next).prev.set(prev);
        }
    }

    /// Empties the list. Each block's link is read before the block is yielded, so the caller may
    /// give the block back at once.
    #[inline]
    pub(super) fn drain(&self, links: impl LinksOf) -> impl Iterator<Item = Block> {
        iter::successors(self.first.take(), move |block| links(block).next.get())
    }

    pub(super) fn iter(&self, links: impl LinksOf) -> impl Iterator<Item = Block> {
        iter::successors(self.first(), move |block| links(block).next.get())
    }

    pub(super) fn clear(&self) {
        self.first.set(None);
    }
}
