//! `Generation`: bump allocation, with a count in each block of the bytes still in use.
//!
//! Blocks are aligned to their size, so a free finds its block by masking the chunk's address. A
//! block whose count reaches 0 is *retired*: it goes to the reserve, or back to the pool.
//!
//! # Invariants
//!
//! 1. Every size-aligned block of the store has an [`InUse`] in its header, or is in the reserve.
//! 2. `span` is the unused end of the block `current`, or empty if there is none.
//! 3. A block's count is the rounded size of its live chunks. The current block's count also
//!    includes the span, so that allocating need not update the count, and [`PIN`], so that freeing
//!    never retires the block.

use std::{alloc::Layout, cell::Cell};

use super::{
    BlockAttempt, BlockStore, DEFAULT_BLOCK, GRAIN, Kind, KindState, Sealed, Visit, block::Block,
    is_within, reserve::Reserve, round_to_grain, span::Span,
};
use crate::{account::Denial, pool::BlockSize};

/// The largest alignment that is served from the span. A chunk of the largest size and its padding
/// must fit in the smallest block, which is 1 KiB.
const MAX_ALIGN: usize = 256;
/// A chunk larger than a block divided by this has a block of its own. That bounds the room that is
/// abandoned at the end of a block. A higher value abandons less, but makes more chunks large.
const CHUNKS_PER_BLOCK: usize = 4;
/// Added to the current block's count to keep it above 0. Sizes are multiples of [`GRAIN`], so this
/// bit is otherwise clear.
const PIN: usize = 1;

/// The kind for chunks of mixed sizes that are freed in roughly the order they came: a queue, a
/// window, a log of changes.
///
/// Chunks are packed end to end, in multiples of 8 bytes, and a block is reused or returned once
/// its last chunk is freed. So one survivor pins its whole block. A chunk larger than a quarter of
/// a block has a block of its own.
///
/// ```
/// use std::collections::VecDeque;
/// use memctx::{Generation, Root, allocator_api2::boxed::Box};
///
/// let changes = Root::new("changes", Generation::new());
/// let mut window = VecDeque::new();
/// for i in 0..100_000u64 {
///     window.push_back(Box::new_in([i; 10], &changes));
///     if window.len() > 100 {
///         window.pop_front();
///     }
/// }
/// assert!(changes.held() < 100_000);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Generation {
    block: BlockSize,
}

impl Generation {
    /// The settings of a `Generation` context with blocks of 32 KiB.
    pub const fn new() -> Self {
        Self { block: BlockSize::aligned(DEFAULT_BLOCK) }
    }

    /// Sets the size of its blocks, rounded up to a power of two from 1 KiB to 1 MiB.
    ///
    /// With smaller blocks a survivor pins less.
    #[must_use]
    pub const fn block_size(self, bytes: usize) -> Self {
        Self { block: BlockSize::aligned(bytes) }
    }
}

impl Default for Generation {
    fn default() -> Self {
        Self::new()
    }
}

impl Kind for Generation {}

impl Sealed for Generation {
    type __State = GenerationState;
}

/// A block's count (invariant 3).
type InUse = Cell<usize>;

#[inline(always)]
fn in_use(block: &Block) -> &InUse {
    // SAFETY: this module passes only size-aligned blocks that are not in the reserve, and those
    // have a count (invariant 1).
    unsafe { block.extra() }
}

/// Lowers a block's count, and returns what is left.
#[inline(always)]
fn deduct(block: Block, bytes: usize) -> usize {
    let left = in_use(&block).get() - bytes;
    in_use(&block).set(left);
    left
}

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct GenerationState {
    span: Span,
    max_chunk: usize,
    block_mask: usize,

    current: Cell<Option<Block>>,
    block_size: BlockSize,
    reserve: Reserve,
}

impl GenerationState {
    /// # Safety
    ///
    /// `chunk` is live, and was cut from this state's span.
    #[inline(always)]
    unsafe fn block_of(&self, chunk: usize) -> Block {
        // SAFETY: the caller guarantees that `chunk` is live, so its block is held. The block is
        // aligned to its size, so the mask gives its start.
        unsafe { Block::at(chunk & self.block_mask) }
    }

    /// # Safety
    ///
    /// `block` is one of this state's blocks, and its count is 0.
    #[inline(never)]
    unsafe fn retire(&self, store: &BlockStore, block: Block) {
        debug_assert!(self.current.get() != Some(block), "invariant 3");
        // SAFETY: the caller guarantees a count of 0, so by invariant 3 the block has no live chunk
        // and is not current.
        unsafe { self.reserve.put(store, block) }
    }

    /// Makes `next` the current block, and retires the last one if nothing in it is live.
    ///
    /// # Safety
    ///
    /// `next` is `None`, or has just left the reserve.
    unsafe fn switch_block(&self, store: &BlockStore, next: Option<Block>) {
        let room = next.map_or(0..0, Block::room);
        if let Some(next) = next {
            // SAFETY: the caller guarantees that `next` has just left the reserve, so nothing
            // refers to its extra.
            unsafe { next.set_extra(InUse::new(room.len() + PIN)) };
        }
        let unused = self.span.replace(room).len();
        if let Some(last) = self.current.replace(next)
            && deduct(last, unused + PIN) == 0
        {
            // SAFETY: `last` was the current block, and its count has just reached 0.
            unsafe { self.retire(store, last) };
        }
    }

    fn current_is_empty(&self) -> bool {
        self.current.get().is_some_and(|block| in_use(&block).get() == self.span.room().len() + PIN)
    }
}

// SAFETY: chunks are cut from the span, and a block is reused only when its count shows none live.
unsafe impl KindState for GenerationState {
    type Settings = Generation;
    const NAME: &'static str = "Generation";
    const PUT_RELEASES: bool = true;

    fn new(Generation { block }: Generation, _: &BlockStore) -> Self {
        Self {
            span: Span::default(),
            max_chunk: block.bytes() / CHUNKS_PER_BLOCK,
            block_mask: !(block.bytes() - 1),
            current: Cell::new(None),
            block_size: block,
            reserve: Reserve::default(),
        }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, self.max_chunk, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn try_allocate(&self, layout: Layout) -> Option<usize> {
        let start = self.span.room().start;
        let chunk = self.span.cut(round_to_grain(layout.size()), layout.align())?;
        // No free will ever deduct the padding before the chunk, so it is deducted now.
        if layout.align() > GRAIN {
            // SAFETY: the chunk has just been cut from the span.
            deduct(unsafe { self.block_of(chunk) }, chunk - start);
        }
        Some(chunk)
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s BlockStore,
        layout: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>> {
        // SAFETY: the caller guarantees that `layout` suits. `switch_block` gets `None` or a block
        // that has just left the reserve.
        unsafe {
            loop {
                if self.current_is_empty() {
                    self.switch_block(store, None);
                }
                match self.reserve.pop() {
                    Some(block) => self.switch_block(store, Some(block)),
                    None => self.reserve.stock(store, self.block_size, attempt.mode)?,
                }
                if let Some(chunk) = self.try_allocate(layout) {
                    return Ok(chunk);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn put(&self, store: &BlockStore, chunk: usize, layout: Layout) {
        // SAFETY: the caller guarantees that `chunk` is live and suits, so by invariant 1 of `kind`
        // it was cut from the span. The block is retired only at a count of 0.
        unsafe {
            let block = self.block_of(chunk);
            if deduct(block, round_to_grain(layout.size())) == 0 {
                self.retire(store, block);
            }
        }
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let (old, new) = (round_to_grain(old.size()), round_to_grain(new.size()));
        if self.span.resize_last(chunk, old, new) {
            return true;
        }
        if new <= old {
            // SAFETY: the caller guarantees that `chunk` is live and suits, so it was cut from the
            // span. It is still not empty, so the count stays above 0.
            deduct(unsafe { self.block_of(chunk) }, old - new);
        }
        new <= old
    }

    fn shed(&self, store: &BlockStore) {
        if self.current_is_empty() {
            // SAFETY: `None` is always allowed.
            unsafe { self.switch_block(store, None) };
        }
        self.reserve.shed(store);
    }

    unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        self.span.replace(0..0);
        self.current.set(None);
        self.reserve.forget();
        // SAFETY: the caller guarantees that no chunk is used again, and the state has just
        // forgotten every block.
        store.release(unsafe { store.give_all(None) } + owed);
    }

    fn visit_free(&self, store: &BlockStore, visit: Visit<'_>) -> usize {
        visit(self.span.room().start, self.span.room().len());
        self.reserve.iter().for_each(|block| visit(block.room().start, block.room().len()));
        let is_reserve = |block| self.reserve.iter().any(|reserve| reserve == block);
        let counted =
            store.blocks().filter(|&block| block.size().is_aligned() && !is_reserve(block));
        counted.map(|block| block.room().len() - (in_use(&block).get() & !PIN)).sum()
    }
}
