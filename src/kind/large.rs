//! Chunks that do not suit their context's kind, and so have a block each.
//!
//! A freed medium block stays as the spare, so that a loop that allocates and frees touches no
//! account. A large context that keeps asking for one medium size takes several spares for one
//! charge, so that threads seldom meet at an account that they share. Without that, two threads
//! under one account run such a query at half the speed.
//!
//! # Invariants
//!
//! 1. The word before such a chunk is the address of its block, whose header holds an [`LargeHeader`].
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

/// The largest block that is kept as a spare: 64 KiB and its header.
const MAX_SPARE: usize = (64 << 10) + PAGE;
/// Spares taken ahead come to at most this much, and at most this fraction of what is held.
const MAX_AHEAD: usize = 512 << 10;
const HELD_PER_AHEAD: usize = 16;
const ROOM_FOR_AHEAD: usize = 4 * MAX_AHEAD;
const MIN_AHEAD_BLOCKS: usize = 2;

const WORD: usize = size_of::<usize>();

struct LargeHeader {
    next_spare: Cell<Option<Block>>,
    /// Not if it is too large, or if an overdraft took it and it may be what passes a limit.
    may_be_spare: bool,
}

fn header(block: &Block) -> &LargeHeader {
    // SAFETY: this module is given only blocks that `claim` has marked.
    unsafe { block.extra() }
}

fn init_header(block: Block, mode: Mode) {
    let may_be_spare = mode == Mode::Strict && block.size().bytes() <= MAX_SPARE;
    // SAFETY: the block is new to this module.
    unsafe { block.set_extra(LargeHeader { next_spare: Cell::new(None), may_be_spare }) };
}

/// The bytes that a block needs to hold `layout` wherever it lies.
#[inline]
fn bytes_needed(layout: Layout) -> usize {
    layout.size().saturating_add(layout.align().max(BLOCK_HEADER))
}

/// # Safety
///
/// `block` is claimed, has no chunk, and meets the [`need`] of `layout`.
#[inline]
unsafe fn place(block: Block, layout: Layout) -> usize {
    // Blocks start on pages, so like fields of many chunks would share a few sets of the processor's
    // caches. Each chunk is moved along by some cache lines of the room that it does not need.
    let slack = (block.size().bytes() - bytes_needed(layout)).min(PAGE - 1);
    let shift = (block.addr() / PAGE * BLOCK_ALIGN) & ((1 << (slack | 1).ilog2()) - 1);
    let chunk =
        (block.addr() + BLOCK_HEADER + shift + (layout.align() - 1)) & !(layout.align() - 1);
    // SAFETY: the word is past the `LargeHeader`, in the header or in the padding after it.
    unsafe { raw::write_word(chunk - WORD, block.addr()) };
    chunk
}

/// # Safety
///
/// `chunk` is live and from this module.
#[inline]
unsafe fn block_of(chunk: usize) -> Block {
    // SAFETY: invariant 1.
    unsafe { Block::at(raw::read_word(chunk - WORD)) }
}

/// The fast path: a chunk in a spare that is the right size.
#[inline]
pub(crate) fn take_spare(store: &BlockStore, layout: Layout) -> Option<usize> {
    let spare = store.spare.get()?;
    if spare.size().bytes().checked_sub(bytes_needed(layout))? >= PAGE {
        return None;
    }
    store.spare.set(header(&spare).next_spare.get());
    // SAFETY: invariant 2, and it is large enough.
    Some(unsafe { place(spare, layout) })
}

/// A chunk in a new block, and how many of its first bytes may not be zero.
pub(crate) fn allocate<'s>(
    store: &'s BlockStore,
    layout: Layout,
    attempt: &BlockAttempt,
) -> Result<(usize, usize), Denial<'s>> {
    let (block, zero_from) =
        store.take_block(size_for(bytes_needed(layout), attempt)?, attempt.mode)?;
    init_header(block, attempt.mode);
    // SAFETY: the block is new, claimed and large enough.
    let chunk = unsafe { place(block, layout) };
    if header(&block).may_be_spare {
        take_ahead(store, block.size());
    }
    Ok((chunk, zero_from.saturating_sub(chunk - block.addr())))
}

pub(crate) use allocate as take;

/// The class that holds `need` bytes, or once that has been denied, no more pages than they fill.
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

/// Stocks spares of `size`, if the last two blocks had that size and the context is large.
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
    // SAFETY: the caller's promise.
    let block = unsafe { block_of(chunk) };
    if header(&block).may_be_spare && store.spare.get().is_none() {
        header(&block).next_spare.set(None);
        store.spare.set(Some(block));
    } else {
        // SAFETY: its one chunk is dead.
        unsafe { put_beside_spare(store, block) };
    }
}

/// # Safety
///
/// `block` is claimed, has no live chunk, and is not a spare.
#[inline(never)]
unsafe fn put_beside_spare(store: &BlockStore, block: Block) {
    let is_new_size = store.spare.get().is_some_and(|spare| spare.size() != block.size());
    // SAFETY: the caller's promise, and invariant 2 for the spares that go.
    unsafe {
        if header(&block).may_be_spare && is_new_size {
            header(&block).next_spare.set(None);
            return give_chain(store, store.spare.replace(Some(block)));
        }
        store.give(block);
        // Demand has turned, so those taken ahead go too, one with each free.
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
    // SAFETY: the caller's promise.
    unsafe { store.give(block_of(chunk)) }
}

/// Returns the spares.
pub(crate) fn shed(store: &BlockStore) {
    // SAFETY: invariant 2.
    unsafe { give_chain(store, store.spare.take()) }
}

/// # Safety
///
/// `first` heads a chain of spares that `store` no longer refers to.
unsafe fn give_chain(store: &BlockStore, first: Option<Block>) {
    for block in chain(first) {
        // SAFETY: the caller's promise, and `chain` has read the block's link.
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

/// Gives a chunk the layout `new` without a second block: where it lies, or by remapping. Returns
/// `None` if it has to be copied.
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
    // SAFETY: the caller's promise.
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
        // SAFETY: this restores invariant 1. The `LargeHeader` came with the contents.
        unsafe { raw::write_word(chunk - WORD, block.addr()) };
        relabel(chunk, zero_from - offset)
    };
    // SAFETY: the block is ours and can be resized. Only `chunk` refers to it.
    unsafe { store.resize(block, size_for(need, attempt)?, attempt.mode, moved) }.map(Some)
}
