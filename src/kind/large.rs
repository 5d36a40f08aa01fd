//! Large chunks: those that do not suit their context's kind, and so have a block each.
//!
//! When a large chunk is freed, a block of up to [`MAX_SPARE`] bytes is kept as a *spare*. A loop
//! that allocates and frees one buffer then touches no account.
//!
//! A big context that keeps asking for one such size *takes ahead*: it takes several spares with
//! one charge, so that threads seldom contend for an account that they share. Without that, two
//! threads under one account run such a query at half the speed.
//!
//! ```text
//! | block header | colour offset and padding | the chunk | unused |
//!                                           ^ the word before the chunk is the block's address
//! ```
//!
//! # Invariants
//!
//! 1. The word before a large chunk is the address of its block. The extra of that block, and of
//!    every spare, is a [`LargeHeader`].
//! 2. The spares, chained from `BlockStore::spare`, have no chunk.

use std::{alloc::Layout, cell::Cell, iter};

use super::{
    BlockAttempt, BlockStore, Visit,
    block::{BLOCK_HEADER, Block},
};
use crate::{
    account::{Denial, Mode, Reason},
    pool::{BLOCK_ALIGN, BlockSize, PAGE},
    raw,
};

/// The largest block that is kept as a spare: 64 KiB, and a page for the header. A larger bound
/// would spare larger buffers a charge, but keep more unused memory charged.
const MAX_SPARE: usize = (64 << 10) + PAGE;
/// The most bytes that are taken ahead at once. More would mean fewer charges, but more unused
/// memory charged to the account.
const MAX_AHEAD: usize = 512 << 10;
/// A context takes ahead at most what it holds divided by this, which bounds the share of its
/// memory that is unused.
const HELD_PER_AHEAD: usize = 16;
/// Blocks are taken ahead only if the account has this much room, so that spares do not push it to
/// a limit. The factor is arbitrary.
const ROOM_FOR_AHEAD: usize = 4 * MAX_AHEAD;
/// Taking fewer blocks ahead than this would save no charge.
const MIN_AHEAD_BLOCKS: usize = 2;

const WORD: usize = size_of::<usize>();

/// The extra in the header of a large chunk's block.
struct LargeHeader {
    next_spare: Cell<Option<Block>>,
    /// `false` if the block is too large to keep, or was not charged strictly. An overdraft's block
    /// may be what puts the account over its limit.
    may_be_spare: bool,
}

fn header(block: &Block) -> &LargeHeader {
    // SAFETY: this module passes only spares and the blocks of large chunks (invariant 1).
    unsafe { block.extra() }
}

fn init_header(block: Block, mode: Mode) {
    let may_be_spare = mode == Mode::Strict && block.size().bytes() <= MAX_SPARE;
    // SAFETY: both callers pass a block that was just taken, so nothing refers to its extra.
    unsafe { block.set_extra(LargeHeader { next_spare: Cell::new(None), may_be_spare }) };
}

/// The size of a block that is sure to hold `layout`, whatever the block's address.
#[inline]
fn bytes_needed(layout: Layout) -> usize {
    layout.size().saturating_add(layout.align().max(BLOCK_HEADER))
}

/// Chooses the chunk's address in `block`, and writes the block's address before it.
///
/// # Safety
///
/// `block` has a [`LargeHeader`] and no chunk, and has at least [`bytes_needed`] for `layout`.
#[inline]
unsafe fn place(block: Block, layout: Layout) -> usize {
    // Cache colouring. Blocks start on page boundaries, so the same field of many chunks would map
    // to the same few cache sets. Each chunk is therefore shifted by some cache lines, within the
    // room that it does not need. The block's page number picks the shift.
    let slack = (block.size().bytes() - bytes_needed(layout)).min(PAGE - 1);
    let shift = (block.addr() / PAGE * BLOCK_ALIGN) & ((1 << (slack | 1).ilog2()) - 1);
    let chunk =
        (block.addr() + BLOCK_HEADER + shift + (layout.align() - 1)) & !(layout.align() - 1);
    // SAFETY: the caller guarantees that the block has room for the chunk. The word before the
    // chunk lies after the `LargeHeader`, in the block's header or in the padding after that.
    unsafe { raw::write_word(chunk - WORD, block.addr()) };
    chunk
}

/// # Safety
///
/// `chunk` is live and from this module.
#[inline]
unsafe fn block_of(chunk: usize) -> Block {
    // SAFETY: the caller guarantees that `chunk` is live and large, so the word before it is the
    // address of its block (invariant 1).
    unsafe { Block::at(raw::read_word(chunk - WORD)) }
}

/// The fast path: places a chunk in the first spare, if it fits with less than a page left over.
#[inline]
pub(crate) fn take_spare(store: &BlockStore, layout: Layout) -> Option<usize> {
    let spare = store.spare.get()?;
    if spare.size().bytes().checked_sub(bytes_needed(layout))? >= PAGE {
        return None;
    }
    store.spare.set(header(&spare).next_spare.get());
    // SAFETY: a spare has a header (invariant 1) and no chunk (invariant 2), and its size was
    // checked above.
    Some(unsafe { place(spare, layout) })
}

/// Places a chunk in a new block. Returns the chunk, and how many of its first bytes may not be
/// zero.
pub(crate) fn allocate<'s>(
    store: &'s BlockStore,
    layout: Layout,
    attempt: &BlockAttempt,
) -> Result<(usize, usize), Denial<'s>> {
    let (block, zero_from) =
        store.take_block(size_for(bytes_needed(layout), attempt)?, attempt.mode)?;
    init_header(block, attempt.mode);
    // SAFETY: the block is new, its header has just been written, and it was sized for `layout`.
    let chunk = unsafe { place(block, layout) };
    if header(&block).may_be_spare {
        take_ahead(store, block.size());
    }
    Ok((chunk, zero_from.saturating_sub(chunk - block.addr())))
}

/// The size of block to ask for. The first try rounds `need` up to one of the pool's size classes.
/// After a denial, it is rounded only to whole pages.
#[inline(always)]
fn size_for(need: usize, attempt: &BlockAttempt) -> Result<BlockSize, Denial<'static>> {
    let size = match attempt.reductions() {
        0 => BlockSize::at_least(need),
        _ => BlockSize::tightest(need),
    };
    let size = size.ok_or(Denial::new(Reason::Overflow))?;
    attempt.set_could_be_smaller(size.bytes() - need >= PAGE);
    Ok(size)
}

/// Takes several spares of `size`, if the last two blocks had that size and the context is big.
fn take_ahead(store: &BlockStore, size: BlockSize) {
    let count = (store.held() / HELD_PER_AHEAD).min(MAX_AHEAD) / size.bytes();
    let is_repeat = store.blocks().nth(1).is_some_and(|block| block.size() == size);
    let has_room = || store.account().is_none_or(|account| account.has_room_for(ROOM_FOR_AHEAD));
    if count < MIN_AHEAD_BLOCKS || !is_repeat || !has_room() {
        return;
    }
    shed(store);
    store.take_several(size, count, |block| {
        init_header(block, Mode::Strict);
        header(&block).next_spare.set(store.spare.replace(Some(block)));
    });
}

/// Frees a chunk, keeping its block as the spare if that is of use.
///
/// # Safety
///
/// `chunk` is live, from this module and `store`, and not used again.
#[inline]
pub(crate) unsafe fn put(store: &BlockStore, chunk: usize) {
    // SAFETY: the caller guarantees that `chunk` is live and large.
    let block = unsafe { block_of(chunk) };
    if header(&block).may_be_spare && store.spare.get().is_none() {
        header(&block).next_spare.set(None);
        store.spare.set(Some(block));
    } else {
        // SAFETY: the caller guarantees that the block's one chunk is not used again. A block that
        // had a chunk is not a spare (invariant 2).
        unsafe { put_beside_spare(store, block) };
    }
}

/// Frees a block that cannot simply become the only spare. If it may be a spare and has a different
/// size from the present spares, it replaces them. Otherwise it is given back.
///
/// # Safety
///
/// `block` has a [`LargeHeader`], has no live chunk, and is not a spare.
#[inline(never)]
unsafe fn put_beside_spare(store: &BlockStore, block: Block) {
    let is_new_size = store.spare.get().is_some_and(|spare| spare.size() != block.size());
    // SAFETY: the caller guarantees that `block` is empty and not a spare. The spares are empty too
    // (invariant 2), and each is unlinked before it is given back.
    unsafe {
        if header(&block).may_be_spare && is_new_size {
            header(&block).next_spare.set(None);
            return give_chain(store, store.spare.replace(Some(block)));
        }
        store.give(block);
        // The context is now freeing rather than allocating. So each free also gives back one of
        // the spares that were taken ahead, until only one is left.
        if let Some(spare) = store.spare.get()
            && let Some(next) = header(&spare).next_spare.get()
        {
            store.spare.set(Some(next));
            store.give(spare);
        }
    }
}

/// Frees a chunk and returns its block at once.
///
/// # Safety
///
/// As for [`put`].
pub(crate) unsafe fn give(store: &BlockStore, chunk: usize) {
    // SAFETY: the caller guarantees that `chunk` is live, large, from `store` and not used again.
    // It is its block's only chunk.
    unsafe { store.give(block_of(chunk)) }
}

/// Gives back the spares.
pub(crate) fn shed(store: &BlockStore) {
    // SAFETY: the chain has only spares (invariant 2), and has just been taken out of the store.
    unsafe { give_chain(store, store.spare.take()) }
}

/// # Safety
///
/// `first` heads a chain of spares that `store` no longer refers to.
unsafe fn give_chain(store: &BlockStore, first: Option<Block>) {
    for block in chain(first) {
        // SAFETY: the caller guarantees that the store no longer refers to this spare. The spare is
        // empty (invariant 2), and `chain` has already read its link.
        unsafe { store.give(block) };
    }
}

fn chain(first: Option<Block>) -> impl Iterator<Item = Block> {
    iter::successors(first, |block| header(block).next_spare.get())
}

/// Calls `visit` with the address and length of the room in each spare.
pub(crate) fn visit_free(store: &BlockStore, visit: Visit<'_>) {
    chain(store.spare.get()).for_each(|block| visit(block.room().start, block.room().len()));
}

/// Resizes a chunk without a second block: in place, or by having the pool remap its block. Returns
/// `None` if the chunk has to be copied instead.
///
/// `relabel` gets the chunk's new address, and how many of its first bytes may not be zero. No user
/// code runs between the move and that call.
///
/// # Safety
///
/// `chunk` is live, from this module and `store`, and aligned for `new`, which is not empty.
pub(crate) unsafe fn resize<'s, T>(
    store: &'s BlockStore,
    chunk: usize,
    new: Layout,
    attempt: &BlockAttempt,
    relabel: impl Fn(usize, usize) -> T,
) -> Result<Option<T>, Denial<'s>> {
    // SAFETY: the caller guarantees that `chunk` is live and large.
    let block = unsafe { block_of(chunk) };
    let (offset, old) = (chunk - block.addr(), block.size());
    let need = offset.saturating_add(new.size());
    let class = BlockSize::at_least(need).ok_or(Denial::new(Reason::Overflow))?;
    if (need..=class.bytes()).contains(&old.bytes()) {
        return Ok(Some(relabel(chunk, new.size())));
    }
    let tightest = BlockSize::tightest(need).unwrap_or(class);
    if new.align() > PAGE || !store.pool.can_resize(old, tightest) {
        return Ok(None);
    }
    let moved = |block: Block, zero_from: usize| {
        let chunk = block.addr() + offset;
        // SAFETY: the word is at the same offset as in the old block, before the chunk. Writing it
        // restores invariant 1, since the `LargeHeader` moved with the contents.
        unsafe { raw::write_word(chunk - WORD, block.addr()) };
        relabel(chunk, zero_from - offset)
    };
    // SAFETY: the caller guarantees that the chunk is from `store`, and `can_resize` agreed above.
    // Only `chunk` refers to the block, and `relabel` replaces that address.
    unsafe { store.resize(block, size_for(need, attempt)?, attempt.mode, moved) }.map(Some)
}
