//! The empty blocks that a `Slab` or `Generation` keeps, so that use which hovers at a block's edge
//! does not go to the pool each time.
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

const MAX_KEPT: usize = 2;

#[derive(Default)]
pub(super) struct Reserve {
    blocks: BlockList,
    len: Cell<usize>,
}

fn links(block: &Block) -> &BlockLinks {
    // SAFETY: invariant 1.
    unsafe { block.extra() }
}

impl Reserve {
    /// Adds a new block.
    pub(super) fn stock<'s>(
        &self,
        store: &'s BlockStore,
        size: BlockSize,
        mode: Mode,
    ) -> Result<(), Denial<'s>> {
        let (block, _) = store.take_block(size, mode)?;
        // SAFETY: the block is new.
        unsafe { self.push(block) };
        Ok(())
    }

    /// Keeps an emptied block, or returns it if enough are kept or a limit is passed.
    ///
    /// # Safety
    ///
    /// `block` is held by `store`, has no live chunk, and the caller forgets it.
    pub(super) unsafe fn put(&self, store: &BlockStore, block: Block) {
        let is_under_limit = || store.account().is_none_or(|account| account.has_room_for(1));
        // SAFETY: the caller's promise.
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
        // SAFETY: the caller has forgotten the block, and so its header.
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

    pub(super) fn shed(&self, store: &BlockStore) {
        while let Some(block) = self.pop() {
            // SAFETY: invariant 1.
            unsafe { store.give(block) };
        }
    }

    /// Lets go of the blocks, which the store is about to return.
    pub(super) fn forget(&self) {
        self.blocks.clear();
        self.len.set(0);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter(links)
    }
}
