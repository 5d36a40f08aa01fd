//! Allocating, freeing and resizing chunks: the untyped core under every public method.
//!
//! This picks each chunk's route, and tells the checks. A failure is recorded in the context. The
//! functions with `in_block` in their names deal in real chunks. The ones that call them exchange
//! those for what the user has, which under AddressSanitizer is a stand-in (see `quarantine`).

use std::{alloc::Layout, hint, ptr::NonNull};

use super::{Context, retry};
use crate::{
    Kind, OutOfMemory, Reason,
    account::{Denial, Mode},
    kind::{Attempt, State, large},
    raw, sanitizer,
};

impl<K: Kind> Context<K> {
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

    /// A chunk for values that are not going to be resized, which the kind may pack.
    #[inline(always)]
    pub(super) fn allocate_for_values(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let state = self.state();
        // SAFETY: the layout suits.
        let found = state.suits(layout).then(|| unsafe { state.take_for_values(layout) });
        let chunk = self.hand_out_or_allocate(found.flatten(), layout, Mode::Strict, false);
        Ok(self.node.stand_ins.create(chunk.ok_or_else(|| self.refusal_error())?, layout, false))
    }

    /// The fast path of [`Self::allocate_chunk`] by itself. It neither charges nor releases.
    #[inline(always)]
    pub(super) fn allocate_fast(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        let chunk = self.try_kind_fast_path(layout)?;
        // SAFETY: the kind has just given the chunk.
        let chunk = unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) };
        Some(self.node.stand_ins.create(chunk, layout, zeroed))
    }

    #[inline(always)]
    fn allocate_real_chunk(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        self.hand_out_or_allocate(self.try_kind_fast_path(layout), layout, mode, zeroed)
    }

    /// `found` is what the kind has just given for `layout`.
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
        // SAFETY: the kind has just given the chunk.
        Some(unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) })
    }

    #[inline(always)]
    fn try_kind_fast_path(&self, layout: Layout) -> Option<usize> {
        // SAFETY: the layout suits.
        self.state().suits(layout).then(|| unsafe { self.state().take(layout) }).flatten()
    }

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

    /// This is apart from its caller so that a loop that reuses a spare block saves no registers.
    #[inline(never)]
    fn allocate_by_search(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        self.hand_out_or_take_block(self.state().search(layout), layout, mode, zeroed)
    }

    #[inline(always)]
    fn hand_out_or_take_block(
        &self,
        found: Option<usize>,
        layout: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        if let Some(chunk) = found {
            // SAFETY: the callers pass a chunk that is new.
            return Some(unsafe { self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) });
        }
        self.allocate_from_new_block(layout, mode, zeroed)
    }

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
                    // SAFETY: the layout suits.
                    Ok((
                        unsafe { self.state().refill(self.store(), layout, attempt) }?,
                        layout.size(),
                    ))
                } else {
                    large::take(self.store(), layout, attempt)
                }
            },
        )?;
        // SAFETY: the chunk is new.
        Some(unsafe {
            self.hand_out(chunk, layout, bytes_to_zero(layout, zeroed).min(maybe_nonzero_len))
        })
    }

    /// Makes a chunk the user's, and zeroes its first `to_zero` bytes.
    ///
    /// # Safety
    ///
    /// `chunk` is new, of this context, and fits `layout`, which is at least `to_zero` long.
    #[inline(always)]
    #[cfg_attr(not(feature = "checks"), allow(unused_variables))]
    pub(super) unsafe fn hand_out(
        &self,
        chunk: usize,
        layout: Layout,
        to_zero: usize,
    ) -> NonNull<u8> {
        #[cfg(feature = "checks")]
        self.node.live_chunks.add(self.name(), chunk, layout);
        // SAFETY: the caller's promise.
        unsafe {
            let chunk = raw::pointer::<u8>(chunk);
            if to_zero > 0 {
                chunk.write_bytes(0, to_zero);
            }
            chunk
        }
    }

    /// Tries to get memory for `layout` until nothing spare is left. If that fails, records the
    /// refusal.
    #[inline(always)]
    pub(super) fn obtain_or_record_refusal<'s, T>(
        &'s self,
        layout: Layout,
        mode: Mode,
        try_once: impl Fn(&Attempt) -> Result<T, Denial<'s>>,
    ) -> Option<T> {
        let cut_up = move || self.state().suits(layout) && self.state().cut_up_free_chunk(layout);
        retry::obtain(layout.size(), mode, try_once, cut_up, || self.release_any_spare())
            .map_err(|refusal| self.node.refusal.set(Some(refusal)))
            .ok()
    }

    /// Returns the blocks that it keeps empty for later.
    ///
    /// It does this itself before it refuses a request. Call it to leave the room to others.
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

    /// If `chunk` is `None`, leaves the failure just recorded where `?` on a collection's error
    /// finds it.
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

    /// Whether shrinking a chunk of `layout` is sure to take no block. An `AllocSet` may have to
    /// move one that has a large alignment.
    #[inline(always)]
    pub(super) fn shrinks_without_block(&self, layout: Layout) -> bool {
        self.state().suits(layout) && layout.align() <= align_of::<u128>()
    }

    /// Whether freeing a chunk of `layout` is sure to release nothing.
    #[inline(always)]
    pub(super) fn frees_without_release(&self, layout: Layout) -> bool {
        !K::__State::PUT_RELEASES && self.state().suits(layout)
    }

    /// # Safety
    ///
    /// `chunk` is live, of this context, has `layout`, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn free_chunk(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            let chunk = self.node.stand_ins.free(self.name(), chunk, layout);
            match K::__State::PUT_IS_RARE {
                true => self.free_out_of_line(chunk, layout),
                false => self.free_real_chunk(chunk, layout),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::free_chunk`].
    #[inline(never)]
    unsafe fn free_out_of_line(&self, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.free_real_chunk(chunk, layout) }
    }

    /// # Safety
    ///
    /// As for [`Self::free_chunk`].
    #[inline(always)]
    unsafe fn free_real_chunk(&self, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise, and the route is the one that gave the chunk.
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

    /// # Safety
    ///
    /// As for [`Self::free_chunk`], for a chunk of `size` bytes that does not suit the kind.
    #[inline(never)]
    unsafe fn free_slow(&self, chunk: usize, size: usize) {
        if size > 0 {
            // SAFETY: the caller's promise.
            unsafe { large::put(self.store(), chunk) };
        }
    }

    /// Undoes [`Self::hand_out`].
    ///
    /// # Safety
    ///
    /// As for [`Self::free_chunk`].
    #[inline(always)]
    #[cfg_attr(not(feature = "checks"), allow(unused_variables))]
    pub(super) unsafe fn mark_freed(&self, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise.
        #[cfg(feature = "checks")]
        unsafe {
            self.node.live_chunks.remove(self.name(), chunk, layout);
            super::live_chunks::wipe(chunk, layout.size());
        }
    }

    /// Gives a chunk the layout `new`, keeping its contents. On failure it is intact.
    ///
    /// # Safety
    ///
    /// `chunk` is live, of this context, and has the layout `old`.
    #[inline]
    pub(super) unsafe fn resize_chunk(
        &self,
        chunk: NonNull<u8>,
        old: Layout,
        new: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe {
            let resize = |chunk| self.resize_real_chunk(chunk, old, new, mode, zeroed);
            self.node.stand_ins.resize(self.name(), chunk, (old, new), zeroed, resize)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::resize_chunk`].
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
        // SAFETY: the caller's promise, and the tests just before `resize`.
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

    /// # Safety
    ///
    /// As for [`Self::resize_chunk`].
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
        // SAFETY: the caller's promise. `large` is given only a live chunk that it gave, and the
        // copy is between two live chunks that both hold that much.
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
                match self.obtain_or_record_refusal(new, mode, resize) {
                    Some(Some(resized)) => return Some(resized),
                    None if !is_shrink => return None,
                    _ => {}
                }
            }
            let Some(moved) = self.allocate_real_chunk(new, mode, zeroed) else {
                // Even the system's refusal does not fail a shrink that can stay where it is.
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

    /// Records that the chunk at `from` is now at `to` with the layout `new`, and zeroes what it
    /// has gained up to the offset `zero_to`.
    ///
    /// # Safety
    ///
    /// That is so, and `zero_to` is within `new`.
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
        #[cfg(feature = "checks")]
        self.node.live_chunks.remove(self.name(), from, old);
        // SAFETY: the caller's promise.
        unsafe {
            let chunk = self.hand_out(to, new, 0);
            if zero_to > old.size() {
                chunk.add(old.size()).write_bytes(0, zero_to - old.size());
            }
            chunk
        }
    }
}

/// Copies `len` bytes from one real chunk to another, unless stand-ins have their contents.
///
/// # Safety
///
/// Both chunks are live, and at least that long.
#[inline(always)]
pub(super) unsafe fn copy_contents(from: usize, to: NonNull<u8>, len: usize) {
    if !sanitizer::ENABLED {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(raw::pointer(from), len) };
    }
}

/// How much of a real chunk has to be zeroed, if nothing is known of what it holds.
#[inline(always)]
pub(super) fn bytes_to_zero(layout: Layout, zeroed: bool) -> usize {
    if zeroed && !sanitizer::ENABLED { layout.size() } else { 0 }
}
