//! `Slab`: slots of one size. Blocks are aligned to their size, so a free finds its block by
//! masking the slot's address.
//!
//! Allocation draws on the *hand*: all the free slots of one block, taken from it at once. The
//! block counts them as in use from then on, so the fast path touches no block header.
//!
//! A freed slot goes on its own block's free list. Blocks are sorted into *buckets* by how many
//! free slots they have, and move to higher buckets as they empty. The next hand comes from the
//! lowest bucket, whose blocks are the fullest, so that the emptier blocks can drain.
//!
//! # Invariants
//!
//! 1. Every size-aligned block of the store has a [`SlabHeader`] before its first slot, or is in
//!    the reserve.
//! 2. A free slot is in `hand`, on its block's `free` list, or in `fresh`, which is the slots of a
//!    new block that have not been handed out yet.
//! 3. A block in bucket `b` has `threshold(b) - countdown` slots on its `free` list, and its
//!    countdown is above 0. A block in bucket 0 has no slot on that list, and is not in `partial`.
//!    Any other block is on `partial[b - 1]`.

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

/// The number of buckets for partly used blocks: one for each quarter of the slots being free. More
/// buckets would find the fullest block more exactly, but move blocks between lists more often.
const BUCKETS: usize = 4;
/// By default a block is large enough for this many slots, if any block size is. More slots waste a
/// smaller share of each block, but make the blocks larger.
const MIN_SLOTS: usize = 8;
/// Slots up to this size give up some of a block's room for cache colouring. Larger slots would
/// lose too much of a block that way, so they colour only within the room that is left over.
const SMALL_SLOT: usize = 256;
/// Small slots give up a block's size divided by this for its header and colouring. More room
/// spreads the headers over more cache sets, but leaves fewer slots.
const COLOUR_DIVISOR: usize = 32;
/// The most room that a block's header is shifted within. It bounds the cost in large blocks.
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

/// The extra in the header of a block of slots.
#[derive(Default)]
struct SlabHeader {
    free: FreeSlots,
    /// How many more frees move the block to a higher bucket.
    countdown: Cell<u32>,
    bucket: Cell<u32>,
    links: BlockLinks,
}

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct SlabState {
    hand: FreeSlots,
    fresh: Span,
    /// The size of a slot, or 0 if no slot fits in a block. No layout suits then.
    slot_size: usize,
    slot_align: usize,
    block_mask: usize,
    colour_shift: u32,
    colour_mask: u32,

    block_size: BlockSize,
    /// The number of slots in a block. The last slot ends where the block does, which aligns them
    /// all.
    capacity: usize,
    partial: [BlockList; BUCKETS],
    reserve: Reserve,
}

impl SlabState {
    /// How far into a block its [`SlabHeader`] is shifted, for cache colouring. Blocks are aligned
    /// to their size, so headers at one offset would all map to one or two cache sets. Frees in
    /// random order would then miss the cache on every header.
    #[inline(always)]
    fn colour(&self, block: &Block) -> usize {
        (block.addr() >> self.colour_shift) & self.colour_mask as usize
    }

    #[inline(always)]
    fn header<'b>(&self, block: &'b Block) -> &'b SlabHeader {
        // SAFETY: this module passes only size-aligned blocks that are not in the reserve. Those
        // have a header (invariant 1), which `mark_full` wrote at this shift.
        unsafe { block.extra_at(self.colour(block)) }
    }

    fn bucket_links(&self) -> impl Fn(&Block) -> &BlockLinks + Copy {
        |block| &self.header(block).links
    }

    /// Resets a block's header to bucket 0, with no slot on its free list.
    ///
    /// # Safety
    ///
    /// `block` is one of this slab's blocks, is in no bucket's list and not in the reserve, and no
    /// reference to its header is in use.
    unsafe fn mark_full(&self, block: Block) {
        let full = SlabHeader { countdown: Cell::new(1), ..SlabHeader::default() };
        // SAFETY: the caller guarantees that no reference to the header is in use. `new` leaves
        // room before the slots for every shift that `colour` returns.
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
    /// `block` is one of this slab's blocks, and keeps invariant 3 except that its countdown is 0.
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
            // SAFETY: no higher bucket exists, so by invariant 3 every slot is on the block's free
            // list, and none is live or in the hand. The block has left its bucket.
            None => unsafe { self.reserve.put(store, block) },
        }
    }

    /// Gives the slots in the hand and in `fresh` back to their blocks.
    fn empty_hand(&self, store: &BlockStore) {
        while self.capacity > 0
            && let Some(slot) = self.take_slot()
        {
            // SAFETY: the slot came from the hand or from `fresh`, so no user has it, and its block
            // counts it as in use.
            unsafe { self.put_slot(store, slot) };
        }
    }

    #[inline(always)]
    fn take_slot(&self) -> Option<usize> {
        self.hand.pop().or_else(|| self.fresh.cut(self.slot_size, GRAIN))
    }

    /// # Safety
    ///
    /// `slot` belongs to this slab, its block counts it as in use, and it is not used again.
    #[inline(always)]
    unsafe fn put_slot(&self, store: &BlockStore, slot: usize) {
        // SAFETY: the caller guarantees that `slot` is this slab's and is not used again. Its block
        // is aligned to its size, so the mask gives the block's start. The push and the decrement
        // keep invariant 3, unless the countdown reaches 0.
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
        // The room before the first slot is for the header and its colouring. See `SMALL_SLOT`.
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
        // For most types the comparison with `GRAIN` is settled at compile time, which saves
        // loading `slot_align`.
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
            // The hand is empty. No user code runs before it is filled below, so replacing it loses
            // no slot (invariant 2 of `kind`).
            if let Some((list, block)) = self.partial.iter().find_map(|l| Some((l, l.first()?))) {
                list.remove(block, self.bucket_links());
                self.hand.replace_with(&self.header(&block).free);
                // SAFETY: the block has just left its bucket, and the borrow of its header has
                // ended.
                unsafe { self.mark_full(block) };
            } else if let Some(block) = self.reserve.pop() {
                // SAFETY: the block has just left the reserve, so nothing else refers to it.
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
        // SAFETY: the caller guarantees that `chunk` is live, suits, and is not used again. By
        // invariant 1 of `kind` it is one of this slab's slots.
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
        // SAFETY: the caller guarantees that no chunk is used again, and the state has just
        // forgotten every block.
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
