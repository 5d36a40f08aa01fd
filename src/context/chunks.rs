//! Allocating, freeing and resizing chunks: the untyped core under every public method.
//!
//! This file picks each chunk's route. An empty chunk is a dangling pointer, a layout that suits
//! the kind goes to the kind, and any other goes to `kind::large`. By invariant 1 of `kind` the
//! route depends only on the layout, so a chunk is freed by the route that allocated it. A failure
//! is recorded in the context.
//!
//! Under AddressSanitizer the user has a stand-in instead of the real chunk (see `quarantine`). The
//! entry points, such as `allocate_chunk`, `free_chunk` and `resize_chunk`, convert between the
//! two. The functions that they call deal only in real chunks.

use std::{alloc::Layout, hint, ptr::NonNull};

use super::{Context, retry};
use crate::{
    Kind, OutOfMemory, Reason,
    account::{Denial, Mode},
    kind::{BlockAttempt, KindState, large},
    raw, sanitizer,
};

/// The largest alignment at which a chunk is sure to shrink without a new block. An `AllocSet` may
/// have to move a chunk of a larger alignment. A lower value would be correct too, but would leave
/// more buffers with their unused capacity.
const MAX_ALIGN_TO_SHRINK_IN_PLACE: usize = align_of::<u128>();

impl<K: Kind> Context<K> {
    /// Allocates a chunk for `layout`. On failure, the refusal is recorded in the context.
    #[inline(always)]
    pub(super) fn allocate_chunk(
        &self,
        layout: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let chunk = self.allocate_real_chunk(layout, mode, zeroed)?;
        Some(self.node.stand_ins.create(chunk, layout, zeroed))
    }

    /// Allocates a chunk for values that will not be resized. The kind may pack such chunks more
    /// tightly than others.
    #[inline(always)]
    pub(super) fn allocate_for_values(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let state = self.state();
        // SAFETY: `suits` has just accepted the layout.
        let found = state.suits(layout).then(|| unsafe { state.try_allocate_values(layout) });
        let chunk = self.hand_out_or_allocate(found.flatten(), layout, Mode::Strict, false);
        Ok(self.node.stand_ins.create(chunk.ok_or_else(|| self.refusal_error())?, layout, false))
    }

    /// Tries only the fast path of [`Self::allocate_chunk`], which neither charges nor releases.
    #[inline(always)]
    pub(super) fn allocate_fast(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        let chunk = self.try_kind_fast_path(layout)?;
        // SAFETY: The kind has just allocated the chunk for `layout`.
        let chunk = unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) };
        Some(self.node.stand_ins.create(chunk, layout, zeroed))
    }

    #[inline(always)]
    fn allocate_real_chunk(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        self.hand_out_or_allocate(self.try_kind_fast_path(layout), layout, mode, zeroed)
    }

    /// Hands out the chunk that the fast path has `found` for `layout`, or else takes the slow
    /// path.
    #[inline(always)]
    fn hand_out_or_allocate(
        &self,
        found: Option<usize>,
        layout: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let Some(chunk) = found else {
            hint::cold_path();
            return self.allocate_slow(layout, mode, zeroed);
        };
        // SAFETY: The kind has just allocated the chunk for `layout`.
        Some(unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) })
    }

    #[inline(always)]
    fn try_kind_fast_path(&self, layout: Layout) -> Option<usize> {
        // SAFETY: `suits` has just accepted the layout.
        self.state().suits(layout).then(|| unsafe { self.state().try_allocate(layout) }).flatten()
    }

    /// Serves what the fast path could not: an empty chunk, a large chunk, or a chunk for which the
    /// kind has no room ready.
    #[inline(never)]
    fn allocate_slow(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        if layout.size() == 0 {
            return Some(layout.dangling_ptr());
        }
        if self.state().suits(layout) {
            return self.allocate_by_search(layout, mode, zeroed);
        }
        let spare = large::take_spare(self.store(), layout);
        self.hand_out_or_take_block(spare, layout, mode, zeroed)
    }

    /// Has the kind search its free chunks before a new block is taken.
    ///
    /// This is not inlined into `allocate_slow`, so that the path there that reuses a spare block
    /// does not have to save registers.
    #[inline(never)]
    fn allocate_by_search(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        self.hand_out_or_take_block(self.state().search(layout), layout, mode, zeroed)
    }

    /// Hands out the chunk that was `found` for `layout` in a block that the context already holds,
    /// or else allocates from a new block.
    #[inline(always)]
    fn hand_out_or_take_block(
        &self,
        found: Option<usize>,
        layout: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        if let Some(chunk) = found {
            // SAFETY: The callers pass a chunk that has just been allocated for `layout`.
            return Some(unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) });
        }
        self.allocate_from_new_block(layout, mode, zeroed)
    }

    /// Allocates from a new block. The end of a large chunk may be memory that is known to be zero
    /// already, so at most its first `maybe_nonzero_len` bytes are zeroed.
    #[inline(never)]
    fn allocate_from_new_block(
        &self,
        layout: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let (chunk, maybe_nonzero_len) = self.obtain_or_record_refusal(
            layout,
            mode,
            #[inline(always)]
            move |attempt| {
                if self.state().suits(layout) {
                    // SAFETY: `suits` has just accepted the layout.
                    Ok((
                        unsafe { self.state().refill(self.store(), layout, attempt) }?,
                        layout.size(),
                    ))
                } else {
                    large::allocate(self.store(), layout, attempt)
                }
            },
        )?;
        // SAFETY: The chunk has just been allocated for `layout`.
        Some(unsafe {
            self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed).min(maybe_nonzero_len))
        })
    }

    /// Turns a newly allocated address into a pointer, records the chunk as live for the `checks`
    /// feature, and zeroes its first `to_zero` bytes.
    ///
    /// # Safety
    ///
    /// `chunk` is a newly allocated chunk of this context and fits `layout`. `to_zero` is at most
    /// the size of `layout`.
    #[inline(always)]
    pub(super) unsafe fn hand_out(
        &self,
        chunk: usize,
        layout: Layout,
        to_zero: usize,
    ) -> NonNull<u8> {
        debug_assert!(to_zero <= layout.size());
        #[cfg(feature = "checks")]
        self.node.live_chunks.add(self.name(), chunk, layout);
        // SAFETY: The caller guarantees that the chunk fits `layout`, so its address is not 0 and
        // it has at least `to_zero` bytes.
        unsafe {
            let chunk = raw::pointer::<u8>(chunk);
            if to_zero > 0 {
                chunk.write_bytes(0, to_zero);
            }
            chunk
        }
    }

    /// Calls `try_once` to get memory for `layout`, and retries while the context has spare memory
    /// to give up. If every try fails, records the refusal in the context and returns `None`.
    #[inline(always)]
    pub(super) fn obtain_or_record_refusal<'s, T>(
        &'s self,
        layout: Layout,
        mode: Mode,
        try_once: impl Fn(&BlockAttempt) -> Result<T, Denial<'s>>,
    ) -> Option<T> {
        let cut_up = move || self.state().suits(layout) && self.state().cut_up_free_chunk(layout);
        retry::obtain(layout.size(), mode, try_once, cut_up, || self.release_any_spare())
            .map_err(|refusal| self.node.refusal.set(Some(refusal)))
            .ok()
    }

    /// Returns the empty blocks that the context keeps for later.
    ///
    /// The context does this itself before it refuses a request. Call this method to leave the room
    /// to others.
    pub fn release_spare(&self) {
        large::shed(self.store());
        self.state().shed(self.store());
    }

    /// Releases the spare blocks, and tells whether there were any.
    #[cold]
    pub(super) fn release_any_spare(&self) -> bool {
        let before = self.held();
        self.release_spare();
        self.held() < before
    }

    /// The error for the failure just recorded.
    #[cold]
    pub(super) fn refusal_error(&self) -> OutOfMemory {
        self.last_refusal().unwrap_or_else(|| self.record_overflow())
    }

    /// Passes `chunk` through. If it is `None`, also saves the refusal just recorded as this
    /// thread's last. `AllocError` carries no reason, so `?` on a collection's error looks the
    /// reason up there.
    #[inline(always)]
    pub(super) fn remember_if_refused(&self, chunk: Option<NonNull<u8>>) -> Option<NonNull<u8>> {
        #[cold]
        fn remember(context: &Context<impl Kind>) {
            context.refusal_error().remember();
        }
        if chunk.is_none() {
            remember(self);
        }
        chunk
    }

    /// Records, and returns, the failure of a request too large to have a layout.
    #[cold]
    pub(super) fn record_overflow(&self) -> OutOfMemory {
        let refusal = Denial::new(Reason::Overflow).announce(usize::MAX);
        self.node.refusal.set(Some(refusal.clone()));
        OutOfMemory::new(self.node.name.clone(), refusal)
    }

    /// Whether shrinking a chunk of `layout` is sure to need no new block.
    #[inline(always)]
    pub(super) fn shrinks_without_block(&self, layout: Layout) -> bool {
        self.state().suits(layout) && layout.align() <= MAX_ALIGN_TO_SHRINK_IN_PLACE
    }

    /// Whether freeing a chunk of `layout` is sure to release nothing from the account.
    #[inline(always)]
    pub(super) fn frees_without_release(&self, layout: Layout) -> bool {
        !K::__State::PUT_RELEASES && self.state().suits(layout)
    }

    /// Frees a chunk that the user had.
    ///
    /// # Safety
    ///
    /// `chunk` is a live chunk of this context, has `layout`, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn free_chunk(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: The caller guarantees that the chunk is live, has `layout` and is not used again.
        // The same then holds for the real chunk behind it.
        unsafe {
            let chunk = self.node.stand_ins.free(self.name(), chunk, layout);
            match K::__State::PUT_IS_RARE {
                true => self.free_out_of_line(chunk, layout),
                false => self.free_real_chunk(chunk, layout),
            }
        }
    }

    /// Frees a real chunk in a function that is never inlined. `KindState::PUT_IS_RARE` says why.
    ///
    /// # Safety
    ///
    /// `chunk` is a live real chunk of this context, has `layout`, and is not used again.
    #[inline(never)]
    unsafe fn free_out_of_line(&self, chunk: usize, layout: Layout) {
        // SAFETY: The caller guarantees that this is a live real chunk with `layout`, and is not
        // used again.
        unsafe { self.free_real_chunk(chunk, layout) }
    }

    /// Frees a real chunk by the route that allocated it.
    ///
    /// # Safety
    ///
    /// `chunk` is a live real chunk of this context, has `layout`, and is not used again.
    #[inline(always)]
    unsafe fn free_real_chunk(&self, chunk: usize, layout: Layout) {
        // SAFETY: The caller guarantees that the chunk is live, has `layout` and is not used again.
        // By invariant 1 of `kind`, `suits` picks the route that allocated the chunk.
        unsafe {
            self.mark_freed(chunk, layout);
            if self.state().suits(layout) {
                self.state().put(self.store(), chunk, layout);
            } else {
                hint::cold_path();
                self.free_slow(chunk, layout.size());
            }
        }
    }

    /// Frees a large chunk. An empty chunk has no memory to free.
    ///
    /// # Safety
    ///
    /// `chunk` is a real chunk of this context, of `size` bytes, whose layout does not suit the
    /// kind. It has not been freed, and is not used again.
    #[inline(never)]
    unsafe fn free_slow(&self, chunk: usize, size: usize) {
        if size > 0 {
            // SAFETY: The caller guarantees that the chunk does not suit the kind and is not used
            // again. It is not empty, so by invariant 1 of `kind` it came from `large`.
            unsafe { large::put(self.store(), chunk) };
        }
    }

    /// Undoes [`Self::hand_out`]. With the `checks` feature, this removes the chunk from the record
    /// of live chunks and wipes it. Otherwise it does nothing.
    ///
    /// # Safety
    ///
    /// `chunk` is a live real chunk of this context, has `layout`, and is not used again.
    #[inline(always)]
    #[cfg_attr(not(feature = "checks"), allow(unused_variables))]
    pub(super) unsafe fn mark_freed(&self, chunk: usize, layout: Layout) {
        // SAFETY: The caller guarantees that the chunk was live until now, with `layout`.
        #[cfg(feature = "checks")]
        unsafe {
            self.node.live_chunks.remove(self.name(), chunk, layout);
            super::live_chunks::wipe(chunk, layout.size());
        }
    }

    /// Gives a chunk the layout `new`, keeping its contents. On failure the chunk is unchanged.
    ///
    /// # Safety
    ///
    /// `chunk` is a live chunk of this context, and has the layout `old`. If this succeeds, only
    /// the returned pointer is used afterwards.
    #[inline]
    pub(super) unsafe fn resize_chunk(
        &self,
        chunk: NonNull<u8>,
        old: Layout,
        new: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        // SAFETY: The caller guarantees that the chunk is live with the layout `old`, and gives it
        // up on success. `stand_ins` passes the real chunk behind it to the closure.
        unsafe {
            let resize = |chunk| self.resize_real_chunk(chunk, old, new, mode, zeroed);
            self.node.stand_ins.resize(self.name(), chunk, (old, new), zeroed, resize)
        }
    }

    /// Resizes a real chunk, in place if the kind can.
    ///
    /// # Safety
    ///
    /// The address is that of a live real chunk of this context, which has the layout `old`. If
    /// this succeeds, only the returned pointer is used afterwards.
    #[inline(always)]
    unsafe fn resize_real_chunk(
        &self,
        addr: usize,
        old: Layout,
        new: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        #[cfg(feature = "checks")]
        self.node.live_chunks.assert_live(self.name(), addr, old);
        // SAFETY: The caller guarantees that the chunk is live with the layout `old`. The
        // conditions before the kind's `resize` are the rest of what that requires, and if it
        // succeeds the chunk fits `new`.
        unsafe {
            if self.state().suits(old)
                && self.state().suits(new)
                && addr & (new.align() - 1) == 0
                && self.state().resize(addr, old, new)
            {
                Some(self.finish_resize(addr, addr, old, new, bytes_to_zero(new, zeroed)))
            } else {
                self.resize_slow(addr, old, new, mode, zeroed)
            }
        }
    }

    /// Resizes a large chunk together with its block if that is possible. Otherwise allocates a new
    /// chunk, copies the contents and frees the old chunk.
    ///
    /// # Safety
    ///
    /// The address is that of a live real chunk of this context, which has the layout `old`. If
    /// this succeeds, only the returned pointer is used afterwards.
    #[inline(never)]
    unsafe fn resize_slow(
        &self,
        chunk: usize,
        old: Layout,
        new: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let is_large = |layout: Layout| layout.size() > 0 && !self.state().suits(layout);
        let may_stay = is_large(old) && is_large(new) && chunk & (new.align() - 1) == 0;
        // SAFETY: The caller guarantees that the chunk is live with the layout `old`. `large` gets
        // the chunk only if `old` is large, so by invariant 1 of `kind` it came from there, and
        // `may_stay` checks its alignment. The copy is between two live chunks, and is no longer
        // than either.
        unsafe {
            let finish_resize = |to, maybe_nonzero_len| {
                self.finish_resize(
                    chunk,
                    to,
                    old,
                    new,
                    bytes_to_zero(new, zeroed).min(maybe_nonzero_len),
                )
            };
            let resize =
                |attempt: &_| large::resize(self.store(), chunk, new, attempt, finish_resize);
            let is_shrink = new.size() <= old.size();
            if may_stay {
                // `None` is a refusal, which is final only if the chunk has to grow. `Some(None)`
                // means that the block cannot be resized, so the chunk is copied below.
                match self.obtain_or_record_refusal(new, mode, resize) {
                    Some(Some(resized)) => return Some(resized),
                    None if !is_shrink => return None,
                    _ => {}
                }
            }
            let Some(moved) = self.allocate_real_chunk(new, mode, zeroed) else {
                // A shrink succeeds even if the system refuses a smaller block, as long as the
                // chunk can stay in the block that it has.
                return (may_stay && is_shrink)
                    .then(|| self.finish_resize(chunk, chunk, old, new, 0));
            };
            copy_contents(chunk, moved, old.size().min(new.size()));
            if is_shrink && is_large(old) {
                // The point of shrinking is to hold less, so the block does not stay as a spare.
                self.mark_freed(chunk, old);
                large::give(self.store(), chunk);
            } else {
                self.free_real_chunk(chunk, old);
            }
            Some(moved)
        }
    }

    /// Records that the chunk at `from` is now at `to` with the layout `new`, and zeroes the bytes
    /// from its old size up to the offset `zero_to`.
    ///
    /// # Safety
    ///
    /// The chunk that was at `from` with the layout `old` is now at `to`, and fits `new`. `zero_to`
    /// is at most the size of `new`.
    #[inline(always)]
    #[cfg_attr(not(feature = "checks"), allow(unused_variables))]
    pub(super) unsafe fn finish_resize(
        &self,
        from: usize,
        to: usize,
        old: Layout,
        new: Layout,
        zero_to: usize,
    ) -> NonNull<u8> {
        debug_assert!(zero_to <= new.size());
        #[cfg(feature = "checks")]
        self.node.live_chunks.remove(self.name(), from, old);
        // SAFETY: The caller guarantees that the chunk at `to` fits `new`, and that `zero_to` is
        // within it.
        unsafe {
            let chunk = self.hand_out(to, new, 0);
            if zero_to > old.size() {
                chunk.add(old.size()).write_bytes(0, zero_to - old.size());
            }
            chunk
        }
    }
}

/// Copies `len` bytes from one real chunk to another. Under AddressSanitizer this does nothing,
/// because the contents are in the stand-ins.
///
/// # Safety
///
/// The two chunks are distinct and live, and each is at least `len` bytes long.
#[inline(always)]
pub(super) unsafe fn copy_contents(from: usize, to: NonNull<u8>, len: usize) {
    if !sanitizer::ENABLED {
        // SAFETY: The caller guarantees that the chunks are distinct, live and at least `len` bytes
        // long.
        unsafe { to.copy_from_nonoverlapping(raw::pointer(from), len) };
    }
}

/// How many bytes of a real chunk must be zeroed, if nothing is known of its contents. Under
/// AddressSanitizer none must, because the stand-in is zeroed instead.
#[inline(always)]
pub(super) fn bytes_to_zero(layout: Layout, zeroed: bool) -> usize {
    if zeroed && !sanitizer::ENABLED { layout.size() } else { 0 }
}
