//! A block's header, and the lists that blocks are kept on.
//!
//! # Invariants
//!
//! 1. A [`Block`] is used only while its context holds the block. Every holder forgets its copy
//!    before the block is given back, and this is what lets the methods here be safe.
//! 2. A block starts with a [`Prefix`], followed by its kind's own `T`, in [`BLOCK_HEADER`] bytes.

use std::{cell::Cell, iter, num::NonZeroUsize, ops::Range};

use crate::{
    pool::{BLOCK_ALIGN, BlockSize},
    raw,
};

/// Bytes at the start of a block that hold no chunk.
pub(super) const BLOCK_HEADER: usize = BLOCK_ALIGN;

#[derive(Default)]
pub(super) struct BlockLinks {
    prev: Cell<Option<Block>>,
    next: Cell<Option<Block>>,
}

struct Prefix {
    /// In the list of all the context's blocks.
    links: BlockLinks,
    size: BlockSize,
}

/// Where the kind's own part of a header starts.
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
        // SAFETY: the caller's promise; blocks are aligned for the prefix and longer than it.
        unsafe {
            raw::pointer(addr).write(Prefix { links: BlockLinks::default(), size });
            Self::at(addr)
        }
    }

    /// # Safety
    ///
    /// `addr` is of a block that a context holds, and the caller keeps invariant 1.
    #[inline(always)]
    pub(super) unsafe fn at(addr: usize) -> Self {
        // SAFETY: no block is at 0.
        Self(unsafe { NonZeroUsize::new_unchecked(addr) })
    }

    #[inline(always)]
    pub(crate) fn addr(self) -> usize {
        self.0.get()
    }

    #[inline(always)]
    fn prefix(&self) -> &Prefix {
        // SAFETY: invariants 1 and 2.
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

    /// Sets the kind's own part of the header.
    ///
    /// # Safety
    ///
    /// No reference from [`Self::extra`] is in use.
    #[inline]
    pub(super) unsafe fn set_extra<T>(self, extra: T) {
        // SAFETY: the caller's promise.
        unsafe { self.set_extra_at(0, extra) }
    }

    /// Like [`Self::set_extra`], but `shift` bytes further on.
    ///
    /// # Safety
    ///
    /// `shift` is a multiple of the header's size, and no chunk starts before that plus one header.
    /// No reference from [`Self::extra_at`] is in use.
    #[inline]
    pub(super) unsafe fn set_extra_at<T>(self, shift: usize, extra: T) {
        const {
            assert!(
                size_of::<T>() <= BLOCK_HEADER - EXTRA_OFFSET
                    && EXTRA_OFFSET.is_multiple_of(align_of::<T>())
            )
        };
        // SAFETY: invariants 1 and 2, and the caller's promise.
        unsafe { raw::pointer(self.addr() + shift + EXTRA_OFFSET).write(extra) };
    }

    /// # Safety
    ///
    /// [`Self::set_extra`] was called with this `T`.
    #[inline(always)]
    pub(super) unsafe fn extra<T>(&self) -> &T {
        // SAFETY: the caller's promise.
        unsafe { self.extra_at(0) }
    }

    /// # Safety
    ///
    /// [`Self::set_extra_at`] was called with this `shift` and `T`.
    #[inline(always)]
    pub(super) unsafe fn extra_at<T>(&self, shift: usize) -> &T {
        // SAFETY: invariants 1 and 2, and the caller's promise.
        unsafe { raw::pointer(self.addr() + shift + EXTRA_OFFSET).as_ref() }
    }
}

/// A doubly linked list of blocks. Every call on one list names the same `links` of a block.
#[derive(Default)]
pub(super) struct BlockList {
    first: Cell<Option<Block>>,
}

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

    /// `block` is on this list.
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

    /// Empties the list. Each block's link is read before the block is yielded.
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
