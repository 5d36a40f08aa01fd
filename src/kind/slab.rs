//! `Slab`: slots of one size, in blocks that are found by masking.
//!
//! Allocation draws on a *hand* of slots: all the free slots of one block, taken at once. They count
//! as in use from then on, so the fast path touches no block header. A free goes to its block, which
//! moves between buckets as it empties, and the next hand comes from the fullest bucket.
//!
//! # Invariants
//!
//! 1. Every aligned block of the store has a [`SlabHeader`] before its first slot, or is a reserve.
//! 2. A free slot is in `hand`, in its block's `free`, or in `fresh`, which has never been used.
//! 3. A block in bucket `b` has `threshold(b) - countdown` slots on its `free` list, and its
//!    countdown is above 0. Bucket 0 has none and no list; the block is on `partial[b - 1]`
//!    otherwise.

use std::{alloc::Layout, cell::Cell};

use super::{
    BlockAttempt, BlockStore, DEFAULT_BLOCK, GRAIN, Kind, KindState, Sealed, Visit,
    block::{BLOCK_HEADER, Block, BlockLinks, BlockList},
    free_slots::FreeSlots,
    is_within,
    reserve::Reserve,
    span::Span,
};
use crate::{account::Denial, pool::BlockSize};

/// Buckets of partly used blocks, by the quarter of their slots that is free.
const BUCKETS: usize = 4;
/// By default a block is large enough for this many slots, if any block is.
const MIN_SLOTS: usize = 8;
const SMALL_SLOT: usize = 256;
const COLOUR_DIVISOR: usize = 32;
const MAX_COLOUR: usize = 1 << 10;

/// The kind for chunks of one size, freed in any order: the nodes of a tree, a list or a cache.
///
/// Allocating and freeing are O(1), and a chunk has no header. Fuller blocks are filled first, so
/// sparse ones drain, and all but two empty blocks go back. A chunk that does not fit the slot has
/// a block of its own, of at least 512 bytes.
///
/// ```
/// use std::alloc::Layout;
/// use memctx::{Root, Slab, allocator_api2::boxed::Box};
///
/// let nodes = Root::new("nodes", Slab::new(Layout::new::<[u64; 8]>()));
/// let boxes: Vec<_> = (0..100_000u64).map(|i| Box::new_in([i; 8], &nodes)).collect();
/// assert!(nodes.held() > 6_400_000);
///
/// drop(boxes);
/// assert!(nodes.held() < 100_000);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    slot: Layout,
    block: Option<BlockSize>,
}

impl Slab {
    /// The settings of a `Slab` context whose slots hold `slot`, or anything smaller.
    pub const fn new(slot: Layout) -> Self {
        Self { slot, block: None }
    }

    /// Sets the size of its blocks, rounded up to a power of two from 1 KiB to 1 MiB.
    ///
    /// The default is 32 KiB, or what eight slots need if that is more.
    #[must_use]
    pub const fn block_size(self, bytes: usize) -> Self {
        Self { block: Some(BlockSize::aligned(bytes)), ..self }
    }
}

impl Kind for Slab {}

impl Sealed for Slab {
    type __State = SlabState;
}

#[derive(Default)]
struct SlabHeader {
    free: FreeSlots,
    /// Frees until the block moves to the next bucket.
    countdown: Cell<u32>,
    bucket: Cell<u32>,
    links: BlockLinks,
}

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct SlabState {
    hand: FreeSlots,
    fresh: Span,
    /// 0 if no slot fits a block.
    slot_size: usize,
    slot_align: usize,
    block_mask: usize,
    colour_shift: u32,
    colour_mask: u32,

    block_size: BlockSize,
    /// Slots in a block. They end where it does, which aligns them.
    capacity: usize,
    partial: [BlockList; BUCKETS],
    reserve: Reserve,
}

impl SlabState {
    /// How far into a block its [`SlabHeader`] is shifted. Blocks are aligned to their size, so headers
    /// at one offset would all share a set or two of the processor's caches, and frees in random
    /// order would miss on each.
    #[inline(always)]
    fn colour(&self, block: &Block) -> usize {
        (block.addr() >> self.colour_shift) & self.colour_mask as usize
    }

    #[inline(always)]
    fn header<'b>(&self, block: &'b Block) -> &'b SlabHeader {
        // SAFETY: invariant 1: this module passes only aligned blocks that are not reserves.
        unsafe { block.extra_at(self.colour(block)) }
    }

    fn bucket_links(&self) -> impl Fn(&Block) -> &BlockLinks + Copy {
        |block| &self.header(block).links
    }

    /// Gives a block the header of one with no slot on its free list.
    ///
    /// # Safety
    ///
    /// `block` is ours and on no list, and no reference to its header is in use.
    unsafe fn mark_full(&self, block: Block) {
        let full = SlabHeader { countdown: Cell::new(1), ..SlabHeader::default() };
        // SAFETY: the caller's promise, and `new` leaves room for the colour before the slots.
        unsafe { block.set_extra_at(self.colour(&block), full) }
    }

    /// The number of free slots at which a block leaves `bucket`.
    fn threshold(&self, bucket: usize) -> usize {
        (self.capacity * bucket / BUCKETS).max(1)
    }

    /// Moves a block whose countdown has run out to its bucket, or retires it if it is empty.
    ///
    /// # Safety
    ///
    /// `block` is one of ours, and keeps invariant 3 but for its countdown.
    #[inline(never)]
    unsafe fn promote(&self, store: &BlockStore, block: Block) {
        let from = self.header(&block).bucket.get() as usize;
        if from > 0 {
            self.partial[from - 1].remove(block, self.bucket_links());
        }
        let free = self.threshold(from);
        match (from + 1..=BUCKETS).find(|&bucket| self.threshold(bucket) > free) {
            Some(to) => {
                self.header(&block).bucket.set(to as u32);
                self.header(&block).countdown.set((self.threshold(to) - free) as u32);
                self.partial[to - 1].push(block, self.bucket_links());
            }
            // SAFETY: every slot is on its free list, so none is live or in the hand.
            None => unsafe { self.reserve.put(store, block) },
        }
    }

    /// Gives the slots in the hand back to their blocks.
    fn empty_hand(&self, store: &BlockStore) {
        while self.capacity > 0
            && let Some(slot) = self.take_slot()
        {
            // SAFETY: the slot was free, and counted as in use.
            unsafe { self.put_slot(store, slot) };
        }
    }

    #[inline(always)]
    fn take_slot(&self) -> Option<usize> {
        self.hand.pop().or_else(|| self.fresh.cut(self.slot_size, GRAIN))
    }

    /// # Safety
    ///
    /// `slot` is ours, counts as in use, and is not used again.
    #[inline(always)]
    unsafe fn put_slot(&self, store: &BlockStore, slot: usize) {
        // SAFETY: the caller's promise, and blocks are aligned to their size.
        unsafe {
            let block = Block::at(slot & self.block_mask);
            let header = self.header(&block);
            header.free.push(slot);
            let countdown = header.countdown.get() - 1;
            header.countdown.set(countdown);
            if countdown == 0 {
                self.promote(store, block);
            }
        }
    }
}

// SAFETY: a slot is on one list or in `fresh` exactly while it is free, and a block is retired only
// when all its slots are on its own list.
unsafe impl KindState for SlabState {
    type Settings = Slab;
    const NAME: &'static str = "Slab";
    const PUT_RELEASES: bool = true;

    fn new(Slab { slot, block }: Slab, _: &BlockStore) -> Self {
        let size = slot.size().max(1).next_multiple_of(slot.align().max(GRAIN));
        let slots_in = |block: BlockSize| (block.bytes() - BLOCK_HEADER) / size;
        let block_size = block.unwrap_or_else(|| {
            let wanted = size.saturating_mul(MIN_SLOTS).saturating_add(BLOCK_HEADER);
            let fitting = BlockSize::aligned(wanted.max(DEFAULT_BLOCK));
            if slots_in(fitting) >= MIN_SLOTS { fitting } else { BlockSize::aligned(DEFAULT_BLOCK) }
        });
        // Small slots give up some room to the colour. Others lend it what they leave unused.
        let bytes = block_size.bytes();
        let front = if size <= SMALL_SLOT {
            (bytes / COLOUR_DIVISOR).clamp(BLOCK_HEADER, MAX_COLOUR)
        } else {
            BLOCK_HEADER
        };
        let capacity = (bytes - front) / size;
        let colour_room = (bytes - capacity * size).min(MAX_COLOUR);
        Self {
            hand: FreeSlots::default(),
            fresh: Span::default(),
            slot_size: if capacity == 0 { 0 } else { size },
            slot_align: 1 << size.trailing_zeros(),
            block_mask: !(bytes - 1),
            colour_shift: (bytes / BLOCK_HEADER).ilog2(),
            colour_mask: (1 << colour_room.ilog2()) - BLOCK_HEADER as u32,
            block_size,
            capacity,
            partial: Default::default(),
            reserve: Reserve::default(),
        }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        // The first test is settled at compile time for most types.
        is_within(layout, self.slot_size, usize::MAX)
            && (layout.align() <= GRAIN || layout.align() <= self.slot_align)
    }

    #[inline(always)]
    unsafe fn try_allocate(&self, _: Layout) -> Option<usize> {
        self.take_slot()
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s BlockStore,
        _: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>> {
        loop {
            if let Some(slot) = self.take_slot() {
                return Ok(slot);
            }
            // The hand is empty, and nothing runs between that test and its being filled.
            if let Some((list, block)) = self.partial.iter().find_map(|l| Some((l, l.first()?))) {
                list.remove(block, self.bucket_links());
                self.hand.replace_with(&self.header(&block).free);
                // SAFETY: no reference to the header is in use.
                unsafe { self.mark_full(block) };
            } else if let Some(block) = self.reserve.pop() {
                // SAFETY: as above.
                unsafe { self.mark_full(block) };
                let end = block.room().end;
                self.fresh.replace(end - self.capacity * self.slot_size..end);
            } else {
                self.reserve.stock(store, self.block_size, attempt.mode)?;
            }
        }
    }

    #[inline(always)]
    unsafe fn put(&self, store: &BlockStore, chunk: usize, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.put_slot(store, chunk) }
    }

    #[inline]
    unsafe fn resize(&self, _: usize, _: Layout, _: Layout) -> bool {
        true
    }

    fn shed(&self, store: &BlockStore) {
        self.empty_hand(store);
        self.reserve.shed(store);
    }

    unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        self.hand.replace_with(&FreeSlots::default());
        self.fresh.replace(0..0);
        self.partial.iter().for_each(BlockList::clear);
        self.reserve.forget();
        // SAFETY: the caller's promise, and the state has forgotten every block.
        store.release(unsafe { store.give_all(None) } + owed);
    }

    fn visit_free(&self, _: &BlockStore, visit: Visit<'_>) -> usize {
        visit(self.fresh.room().start, self.fresh.room().len());
        self.hand.for_each(|slot| visit(slot, self.slot_size));
        for block in self.partial.iter().flat_map(|list| list.iter(self.bucket_links())) {
            self.header(&block).free.for_each(|slot| visit(slot, self.slot_size));
        }
        self.reserve.iter().for_each(|block| visit(block.room().start, block.room().len()));
        0
    }
}
