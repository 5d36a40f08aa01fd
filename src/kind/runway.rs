//! The growth policy of the kinds whose blocks vary in size, `AllocSet` and `Bump`.
//!
//! Blocks double from 1 KiB to 16 KiB, and then grow with the context, a quarter of it at a time,
//! to [`MAX_BLOCK`]. Near a limit they get smaller again.
//!
//! A reset returns every block. But a context whose whole use would fit one block takes that block
//! in one go after the reset, and from then on keeps it across resets, so that per-row scratch
//! space touches neither the pool nor an account.
//!
//! # Invariants
//!
//! 1. `span` is unused room in a block that the store holds.
//! 2. `newest` is held, and `taken` is the size, saturating, of the blocks that it grew by or kept.

use std::{cell::Cell, ops::Range};

use super::{
    BlockAttempt, BlockStore,
    block::{BLOCK_HEADER, Block},
    span::Span,
};
use crate::{
    account::{Denial, Mode, Reason},
    pool::{BlockSize, MIN_BLOCK},
};

const FIRST_BLOCK: usize = 1 << 10;
const LAST_DOUBLING: usize = 16 << 10;
const GROWTH_DIVISOR: usize = 4;
const MAX_BLOCK: usize = 256 << 10;
/// A block is kept across resets only if its account has room for this many more like it.
const ROOM_TO_KEEP: usize = 8;

#[repr(C)]
pub(super) struct Runway {
    pub(super) span: Span,
    newest: Cell<Option<Block>>,
    taken: Cell<u32>,
    /// The size of one block that would have served between the last two resets, or 0.
    expected: Cell<u32>,
    /// `held` after the last reset, if that kept a block which is still the only one taken, or 0.
    held_at_rest: Cell<usize>,
}

impl Runway {
    #[inline]
    pub(super) fn new(store: &BlockStore) -> Self {
        Self {
            span: Span::new(store.home_room()),
            newest: Cell::new(None),
            taken: Cell::new(0),
            expected: Cell::new(0),
            held_at_rest: Cell::new(0),
        }
    }

    pub(super) fn taken(&self) -> usize {
        self.taken.get() as usize
    }

    /// Moves the span to a new block with at least `room` bytes, and returns the old span's rest.
    pub(super) fn extend<'s>(
        &self,
        store: &'s BlockStore,
        room: usize,
        attempt: &BlockAttempt,
    ) -> Result<Range<usize>, Denial<'s>> {
        let wanted = next_block(self.taken(), self.expected.get() as usize);
        let block = take_block_with_room(store, room, wanted, attempt)?;
        let bytes = u32::try_from(block.size().bytes()).unwrap_or(u32::MAX);
        self.newest.set(Some(block));
        self.taken.set(self.taken.get().saturating_add(bytes));
        self.held_at_rest.set(0);
        Ok(self.span.replace(block.room()))
    }

    /// Whether the span is the whole of the one block taken.
    pub(super) fn is_untouched(&self) -> bool {
        self.only_block().is_some_and(|block| block.room() == self.span.room())
    }

    fn only_block(&self) -> Option<Block> {
        self.newest.get().filter(|block| block.size().bytes() == self.taken())
    }

    /// Returns the one block taken.
    ///
    /// # Safety
    ///
    /// [`Self::is_untouched`], and nothing else refers to the block.
    pub(super) unsafe fn shed(&self, store: &BlockStore) {
        self.span.replace(0..0);
        self.forget_blocks(0);
        if let Some(block) = self.newest.take() {
            // SAFETY: the caller's promise.
            unsafe { store.give(block) };
        }
    }

    fn forget_blocks(&self, expected: usize) {
        self.taken.set(0);
        self.expected.set(expected as u32);
        self.held_at_rest.set(0);
    }

    /// # Safety
    ///
    /// As for [`KindState::reset`](super::KindState::reset).
    #[inline]
    pub(super) unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        let room = match self.newest.get() {
            Some(kept) if store.held() == self.held_at_rest.get() && owed == 0 => kept.room(),
            _ if store.held() == MIN_BLOCK && owed == 0 => store.home_room(),
            // SAFETY: the caller's promise.
            _ => return unsafe { self.give_blocks(store, owed) },
        };
        self.span.replace(room);
    }

    /// # Safety
    ///
    /// As for [`Self::reset`].
    #[inline(never)]
    unsafe fn give_blocks(&self, store: &BlockStore, owed: usize) {
        let taken = self.taken();
        let may_keep = taken <= MAX_BLOCK
            && store.account().is_none_or(|account| account.has_room_for(ROOM_TO_KEEP * taken));
        let keep = self.only_block().filter(|_| may_keep && self.expected.get() > 0);
        // SAFETY: the caller's promise, and invariant 2.
        let given = unsafe { store.give_all(keep) };
        self.newest.set(keep);
        if keep.is_some() {
            self.held_at_rest.set(store.held());
        } else {
            self.forget_blocks(if may_keep && taken > 0 { taken.next_power_of_two() } else { 0 });
        }
        self.span.replace(keep.map_or(store.home_room(), Block::room));
        store.release(given + owed);
    }
}

/// Takes a block with at least `room` bytes: one of `wanted` bytes, unless that has been denied.
#[inline]
pub(super) fn take_block_with_room<'s>(
    store: &'s BlockStore,
    room: usize,
    wanted: usize,
    attempt: &BlockAttempt,
) -> Result<Block, Denial<'s>> {
    let (least, bytes) = (room.saturating_add(BLOCK_HEADER), wanted >> attempt.reductions());
    let could_be_smaller = bytes > least.max(MIN_BLOCK);
    attempt.set_could_be_smaller(could_be_smaller);
    // An overdraft too takes a block that fits the limits, for as long as one does.
    let mode = match attempt.mode {
        Mode::Overdraft if could_be_smaller => Mode::Optional,
        mode => mode,
    };
    let size = BlockSize::at_least(bytes.max(least)).ok_or(Denial::new(Reason::Overflow))?;
    Ok(store.take_block(size, mode)?.0)
}

/// The size wanted for the next block of a context that has `taken` bytes of them.
pub(super) fn next_block(taken: usize, expected: usize) -> usize {
    match taken.checked_ilog2() {
        None => expected.max(FIRST_BLOCK),
        Some(log) => {
            let rounded = 1usize << log;
            (rounded.min(LAST_DOUBLING / 2) * 2)
                .max(rounded / GROWTH_DIVISOR)
                .clamp(FIRST_BLOCK, MAX_BLOCK)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_double_and_then_grow_by_quarters() {
        let mut taken = 0;
        let sizes: Vec<usize> = (0..40)
            .map(|_| {
                let size = next_block(taken, 0);
                assert!(size <= LAST_DOUBLING || size <= taken / 4);
                taken += size;
                size >> 10
            })
            .collect();
        assert_eq!(sizes[..6], [1, 2, 4, 8, 16, 16]);
        assert_eq!(sizes[39], 256);
    }
}
