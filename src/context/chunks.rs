//! Allocating, freeing and resizing chunks: the untyped core under every public method.
//!
//! This picks each chunk's route, and tells the sanitizer and the checks. A *padded* layout is the
//! user's with its red zone, if the build has those. A failure is recorded in the context.

use std::{
    alloc::Layout,
    hint,
    ptr::{self, NonNull},
};

use super::{Context, shortage};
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
        match self.take_at_hand(layout) {
            // SAFETY: the kind has just given the chunk.
            Some(chunk) => Some(unsafe { self.hand_out(chunk, layout, dirty(layout, zeroed)) }),
            None => {
                hint::cold_path();
                self.allocate_otherwise(layout, mode, zeroed)
            }
        }
    }

    /// The fast path of [`Self::allocate_chunk`] by itself. It neither charges nor releases.
    #[inline(always)]
    pub(super) fn allocate_at_hand(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        let chunk = self.take_at_hand(layout)?;
        // SAFETY: the kind has just given the chunk.
        Some(unsafe { self.hand_out(chunk, layout, dirty(layout, zeroed)) })
    }

    #[inline(always)]
    fn take_at_hand(&self, layout: Layout) -> Option<usize> {
        let padded = sanitizer::pad(layout);
        // SAFETY: the layout suits.
        self.state().suits(padded).then(|| unsafe { self.state().take(padded) }).flatten()
    }

    #[inline(never)]
    fn allocate_otherwise(&self, layout: Layout, mode: Mode, zeroed: bool) -> Option<NonNull<u8>> {
        if layout.size() == 0 {
            return NonNull::new(ptr::without_provenance_mut(layout.align()));
        }
        let padded = sanitizer::pad(layout);
        if !self.state().suits(padded)
            && let Some(chunk) = large::take_spare(self.store(), padded)
        {
            // SAFETY: the chunk is new.
            return Some(unsafe { self.hand_out(chunk, layout, dirty(layout, zeroed)) });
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
        let padded = sanitizer::pad(layout);
        let (chunk, not_zero) = self.obtain(
            layout,
            mode,
            #[inline(always)]
            move |attempt| {
                if self.state().suits(padded) {
                    // SAFETY: the layout suits.
                    Ok((
                        unsafe { self.state().refill(self.store(), padded, attempt) }?,
                        layout.size(),
                    ))
                } else {
                    large::take(self.store(), padded, attempt)
                }
            },
        )?;
        // SAFETY: the chunk is new.
        Some(unsafe { self.hand_out(chunk, layout, dirty(layout, zeroed).min(not_zero)) })
    }

    /// Makes a chunk the user's, and zeroes its first `to_zero` bytes.
    ///
    /// # Safety
    ///
    /// `chunk` is new, of this context, and fits `layout`, which is at least `to_zero` long.
    #[inline(always)]
    unsafe fn hand_out(&self, chunk: usize, layout: Layout, to_zero: usize) -> NonNull<u8> {
        sanitizer::unpoison(chunk, layout.size());
        #[cfg(feature = "checks")]
        self.node.live.add(self.name(), chunk, layout);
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
    fn obtain<'s, T>(
        &'s self,
        layout: Layout,
        mode: Mode,
        try_once: impl Fn(&Attempt) -> Result<T, Denial<'s>>,
    ) -> Option<T> {
        let padded = sanitizer::pad(layout);
        let cut_up = move || self.state().suits(padded) && self.state().cut_up_free_chunk(padded);
        shortage::obtain(layout.size(), mode, try_once, cut_up, || self.release_any_spare())
            .map_err(|refusal| self.node.refusal.set(Some(refusal)))
            .ok()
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
    pub(super) fn refusal(&self) -> OutOfMemory {
        self.last_refusal().unwrap_or_else(|| self.overflow())
    }

    /// Records, and returns, the failure of a request too large to have a layout.
    #[cold]
    pub(super) fn overflow(&self) -> OutOfMemory {
        let refusal = Denial::new(Reason::Overflow).announce(usize::MAX);
        self.node.refusal.set(Some(refusal.clone()));
        OutOfMemory::new(self.node.name.clone(), refusal)
    }

    /// Whether freeing a chunk of `layout` is sure to release nothing.
    #[inline(always)]
    pub(super) fn frees_in_place(&self, layout: Layout) -> bool {
        !K::__State::PUT_RELEASES && self.state().suits(sanitizer::pad(layout))
    }

    /// # Safety
    ///
    /// `chunk` is live, of this context, has `layout`, and is not used again.
    #[inline(always)]
    pub(super) unsafe fn free_chunk(&self, chunk: NonNull<u8>, layout: Layout) {
        let (chunk, padded) = (chunk.addr().get(), sanitizer::pad(layout));
        // SAFETY: the caller's promise, and the route is the one that gave the chunk.
        unsafe {
            self.take_back(chunk, layout);
            if self.state().suits(padded) {
                self.state().put(self.store(), chunk, padded);
            } else {
                hint::cold_path();
                self.free_otherwise(chunk, layout.size());
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::free_chunk`], for a chunk of `size` bytes that does not suit the kind.
    #[inline(never)]
    unsafe fn free_otherwise(&self, chunk: usize, size: usize) {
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
    unsafe fn take_back(&self, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise.
        #[cfg(feature = "checks")]
        unsafe {
            self.node.live.remove(self.name(), chunk, layout);
            super::checks::wipe(chunk, layout.size());
        }
        sanitizer::assert_live(chunk, layout.size());
        sanitizer::poison(chunk, layout.size());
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
        let addr = chunk.addr().get();
        let (old_padded, new_padded) = (sanitizer::pad(old), sanitizer::pad(new));
        #[cfg(feature = "checks")]
        self.node.live.expect(self.name(), addr, old);
        sanitizer::assert_live(addr, old.size());
        // SAFETY: the caller's promise, and the tests just before `resize`.
        unsafe {
            if self.state().suits(old_padded)
                && self.state().suits(new_padded)
                && addr & (new.align() - 1) == 0
                && self.state().resize(addr, old_padded, new_padded)
            {
                Some(self.relabel(addr, addr, old, new, dirty(new, zeroed)))
            } else {
                self.resize_otherwise(addr, old, new, mode, zeroed)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::resize_chunk`].
    #[inline(never)]
    unsafe fn resize_otherwise(
        &self,
        chunk: usize,
        old: Layout,
        new: Layout,
        mode: Mode,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let is_large =
            |layout: Layout| layout.size() > 0 && !self.state().suits(sanitizer::pad(layout));
        let may_stay = is_large(old) && is_large(new) && chunk & (new.align() - 1) == 0;
        let padded = sanitizer::pad(new);
        // SAFETY: the caller's promise. `large` is given only a live chunk that it gave, and the
        // copy is between two live chunks that both hold that much.
        unsafe {
            let relabel =
                |to, not_zero| self.relabel(chunk, to, old, new, dirty(new, zeroed).min(not_zero));
            let resize = |attempt: &_| large::resize(self.store(), chunk, padded, attempt, relabel);
            let is_shrink = new.size() <= old.size();
            if may_stay {
                match self.obtain(new, mode, resize) {
                    Some(Some(resized)) => return Some(resized),
                    None if !is_shrink => return None,
                    _ => {}
                }
            }
            let Some(moved) = self.allocate_chunk(new, mode, zeroed) else {
                // Even the system's refusal does not fail a shrink that can stay where it is.
                return (may_stay && is_shrink).then(|| self.relabel(chunk, chunk, old, new, 0));
            };
            moved.copy_from_nonoverlapping(raw::pointer(chunk), old.size().min(new.size()));
            if is_shrink && is_large(old) {
                // The point of shrinking is to hold less, so the block does not stay as a spare.
                self.take_back(chunk, old);
                large::give(self.store(), chunk);
            } else {
                self.free_chunk(raw::pointer(chunk), old);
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
    unsafe fn relabel(
        &self,
        from: usize,
        to: usize,
        old: Layout,
        new: Layout,
        zero_to: usize,
    ) -> NonNull<u8> {
        #[cfg(feature = "checks")]
        self.node.live.remove(self.name(), from, old);
        sanitizer::poison(from, old.size());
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

/// How much of a chunk has to be zeroed, if nothing is known of what it holds.
#[inline(always)]
fn dirty(layout: Layout, zeroed: bool) -> usize {
    if zeroed { layout.size() } else { 0 }
}
