//! The growth policy of the kinds whose blocks vary in size, `AllocSet` and `Bump`.
//!
//! Blocks double from 1 KiB to 16 KiB. After that each new block is about a quarter of what the
//! context has taken, up to [`MAX_BLOCK`]. A block that is denied is retried at half the size.
//!
//! A reset normally returns every block. But if all those blocks would fit in one, the next block
//! is taken at that size. If that one block is enough until the following reset, it is kept across
//! resets from then on. So scratch space that is reset for each row touches neither the pool nor an
//! account.
//!
//! # Invariants
//!
//! 1. `span` is unused room in a block that the store holds.
//! 2. `newest` is held. `taken` is the total size of the blocks that the runway has taken since the
//!    last reset or kept across it, and saturates at `u32::MAX`.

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

/// The size of the first block after the home block. It is small so that small contexts hold
/// little, at the cost of a few more blocks for those that grow.
const FIRST_BLOCK: usize = 1 << 10;
/// Block sizes double up to this size. Doubling needs few blocks, but can leave half of a context's
/// memory unused, which matters more as the context grows.
const LAST_DOUBLING: usize = 16 << 10;
/// After the doubling, a block is at most the bytes taken so far divided by this. A higher value
/// leaves less memory unused, but takes more blocks.
const GROWTH_DIVISOR: usize = 4;
/// The largest block that growth asks for, and the largest that is kept across resets. Larger
/// blocks would mean fewer charges, but more unused memory in the newest block.
const MAX_BLOCK: usize = 256 << 10;
/// A block is kept across resets only if its account has room for this many more of that size, so
/// that an idle block does not crowd out other users near a limit. The exact value is arbitrary.
const ROOM_TO_KEEP: usize = 8;

/// A span, and the history that decides the size of its next block.
#[repr(C)]
pub(super) struct Runway {
    pub(super) span: Span,
    newest: Cell<Option<Block>>,
    taken: Cell<u32>,
    /// The size of one block that would have served between the last two resets, or 0.
    expected: Cell<u32>,
    /// What the store held after the last reset, if that reset kept a block and the runway has
    /// taken no other since. Otherwise 0. If the store still holds this much, a reset has nothing
    /// to return.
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

    /// Moves the span to a new block with at least `room` bytes, and returns what was left of the
    /// old span.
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

    /// Gives back the one block taken.
    ///
    /// # Safety
    ///
    /// [`Self::is_untouched`] is true, and nothing else refers to the block.
    pub(super) unsafe fn shed(&self, store: &BlockStore) {
        self.span.replace(0..0);
        self.forget_blocks(0);
        if let Some(block) = self.newest.take() {
            // SAFETY: the block is held (invariant 2). The caller guarantees that it is untouched
            // and that nothing else refers to it.
            unsafe { store.give(block) };
        }
    }

    fn forget_blocks(&self, expected: usize) {
        self.taken.set(0);
        self.expected.set(expected as u32);
        self.held_at_rest.set(0);
    }

    /// Frees every chunk. If there is nothing to give back or release, this only moves the span.
    ///
    /// # Safety
    ///
    /// As for [`KindState::reset`](super::KindState::reset).
    #[inline]
    pub(super) unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        let room = match self.newest.get() {
            Some(kept) if store.held() == self.held_at_rest.get() && owed == 0 => kept.room(),
            _ if store.held() == MIN_BLOCK && owed == 0 => store.home_room(),
            // SAFETY: the caller guarantees that no chunk is used again and that nothing else
            // allocates meanwhile.
            _ => return unsafe { self.give_blocks(store, owed) },
        };
        self.span.replace(room);
    }

    /// The slow path of a reset: gives back the blocks, and decides whether to keep one.
    ///
    /// # Safety
    ///
    /// As for [`Self::reset`].
    #[inline(never)]
    unsafe fn give_blocks(&self, store: &BlockStore, owed: usize) {
        let taken = self.taken();
        let may_keep = taken <= MAX_BLOCK
            && store.account().is_none_or(|account| account.has_room_for(ROOM_TO_KEEP * taken));
        let keep = self.only_block().filter(|_| may_keep && self.expected.get() > 0);
        // SAFETY: the caller guarantees that no chunk is used again, and `keep` is held (invariant
        // 2). The runway forgets the other blocks below, before the release can run user code.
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

/// Takes a block with at least `room` bytes for chunks. It asks for `wanted` bytes, halved once for
/// each reduction of `attempt`.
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
    // An overdraft may pass a limit, but should do so by as little as possible. So while a smaller
    // block would serve, the charge is one that a limit can refuse.
    let mode = match attempt.mode {
        Mode::Overdraft if could_be_smaller => Mode::Optional,
        mode => mode,
    };
    let size = BlockSize::at_least(bytes.max(least)).ok_or(Denial::new(Reason::Overflow))?;
    Ok(store.take_block(size, mode)?.0)
}

/// The size wanted for the next block, when `taken` bytes of blocks have been taken. The first
/// block has the `expected` size, if that is larger than usual.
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
