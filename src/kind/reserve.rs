//! The empty blocks that a `Slab` or `Generation` keeps. Without them, a context whose use hovers
//! around a block boundary would take and return a block again and again.
//!
//! # Invariants
//!
//! 1. A block here is held by the store, has no live chunk, and is known to nothing else. Its
//!    header holds its links in this list.

use std::cell::Cell;

use super::{
    BlockStore,
    block::{Block, BlockLinks, BlockList},
};
use crate::{
    account::{Denial, Mode},
    pool::BlockSize,
};

/// The most emptied blocks that are kept. More would absorb larger swings in use, but each stays
/// charged to the account.
const MAX_KEPT: usize = 2;

#[derive(Default)]
pub(super) struct Reserve {
    blocks: BlockList,
    len: Cell<usize>,
}

fn links(block: &Block) -> &BlockLinks {
    // SAFETY: this module passes only blocks of the reserve, whose extra is their links (invariant
    // 1).
    unsafe { block.extra() }
}

impl Reserve {
    /// Takes a new block from the pool, and adds it to the reserve.
    pub(super) fn stock<'s>(
        &self,
        store: &'s BlockStore,
        size: BlockSize,
        mode: Mode,
    ) -> Result<(), Denial<'s>> {
        let (block, _) = store.take_block(size, mode)?;
        // SAFETY: the store has just taken the block, so it has no chunk and no other user.
        unsafe { self.push(block) };
        Ok(())
    }

    /// Keeps an emptied block. Gives it back instead if the reserve is full, or if the account has
    /// no room left under its limits.
    ///
    /// # Safety
    ///
    /// `block` is held by `store`, has no live chunk, and the caller forgets it.
    pub(super) unsafe fn put(&self, store: &BlockStore, block: Block) {
        let is_under_limit = || store.account().is_none_or(|account| account.has_room_for(1));
        // SAFETY: the caller guarantees that `block` is held by `store`, is empty, and is
        // forgotten.
        unsafe {
            if self.len.get() < MAX_KEPT && is_under_limit() {
                self.push(block)
            } else {
                store.give(block)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::put`].
    unsafe fn push(&self, block: Block) {
        // SAFETY: the caller guarantees that it has forgotten the block, so nothing refers to the
        // old extra.
        unsafe { block.set_extra(BlockLinks::default()) };
        self.blocks.push(block, links);
        self.len.set(self.len.get() + 1);
    }

    pub(super) fn pop(&self) -> Option<Block> {
        let block = self.blocks.first()?;
        self.blocks.remove(block, links);
        self.len.set(self.len.get() - 1);
        Some(block)
    }

    /// Gives back every block of the reserve.
    pub(super) fn shed(&self, store: &BlockStore) {
        while let Some(block) = self.pop() {
            // SAFETY: by invariant 1 the block is held, is empty, and is known to nothing else.
            unsafe { store.give(block) };
        }
    }

    /// Forgets the blocks, which the store is about to give back.
    pub(super) fn forget(&self) {
        self.blocks.clear();
        self.len.set(0);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter(links)
    }
}
