//! A stack of free blocks, linked through their first words.
//!
//! # Invariants
//!
//! 1. The stack owns each block on it, and the block's first word is the address of the next, or 0.

use std::cell::Cell;

use crate::{raw, sanitizer};

pub(super) struct BlockStack {
    head: Cell<usize>,
}

impl BlockStack {
    pub(super) const fn new() -> Self {
        Self { head: Cell::new(0) }
    }

    /// Puts a block on top of the stack.
    ///
    /// # Safety
    ///
    /// The caller owns the block at `addr` and gives it up.
    #[inline]
    pub(super) unsafe fn push(&self, addr: usize) {
        // The leak checker does not follow poisoned links.
        sanitizer::unpoison(addr, size_of::<usize>());
        // SAFETY: the caller gives up the block, so its first word may be overwritten. Every block
        // is aligned for a word and longer than one.
        unsafe { raw::pointer(addr).write(self.head.replace(addr)) };
    }

    /// Removes the newest block, which the caller then owns.
    #[inline]
    pub(super) fn pop(&self) -> Option<usize> {
        let addr = Some(self.head.get()).filter(|&addr| addr != 0)?;
        // SAFETY: the block is on the stack, so its first word is a link (invariant 1).
        self.head.set(unsafe { raw::pointer(addr).read() });
        Some(addr)
    }
}
