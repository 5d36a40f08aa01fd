//! Under AddressSanitizer, users get a *stand-in* for each chunk.
//!
//! A stand-in is an allocation from the sanitizer's own `malloc`, with the chunk's layout. It
//! therefore has the sanitizer's red zones, quarantine and stack traces. The kind still cuts the
//! real chunk from a block, although nobody uses its bytes, so that blocks and charges are the same
//! as in an ordinary build. Other builds have `no_quarantine` in the place of this module.
//!
//! # Invariants
//!
//! 1. The two maps of [`StandInMaps`] are each other's inverse, and every stand-in in them is a
//!    live allocation of `System` with the recorded layout.
//! 2. The maps are never borrowed while a kind runs, because a kind that takes or returns a block
//!    can call user code that reaches the context again (invariant 2 of `kind`).

use std::{
    alloc::{GlobalAlloc, Layout, System, handle_alloc_error},
    cell::RefCell,
    collections::BTreeMap,
    mem::MaybeUninit,
    ops::Range,
    ptr::NonNull,
};

use super::misuse;
use crate::{meter, raw};

/// A context's stand-ins. The maps are boxed so that the context still fits its part of the home
/// block.
pub(super) struct StandIns(Box<RefCell<StandInMaps>>);

#[derive(Default)]
struct StandInMaps {
    /// From a real chunk's address to its stand-in's address and layout.
    by_chunk: BTreeMap<usize, (usize, Layout)>,
    /// From a stand-in's address to its real chunk's.
    chunk_of: BTreeMap<usize, usize>,
}

impl Default for StandIns {
    fn default() -> Self {
        Self(meter::pause(Box::default))
    }
}

impl StandIns {
    /// Allocates and returns the stand-in for a new real `chunk`. An empty chunk needs none.
    pub(super) fn create(&self, chunk: NonNull<u8>, layout: Layout, zeroed: bool) -> NonNull<u8> {
        if layout.size() == 0 {
            return chunk;
        }
        // This uses `System`, because the global allocator may be metered, or hidden from the
        // sanitizer.
        // SAFETY: An empty layout has returned above.
        let stand_in =
            unsafe { if zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) } };
        // The context has just been granted a chunk of this size, so a failure here is very
        // unlikely.
        let stand_in = NonNull::new(stand_in).unwrap_or_else(|| handle_alloc_error(layout));
        self.record(chunk.addr().get(), stand_in.expose_provenance().get(), layout);
        stand_in
    }

    /// Frees a stand-in, and returns the address of its real chunk.
    ///
    /// # Safety
    ///
    /// `stand_in` is not used again.
    pub(super) unsafe fn free(
        &self,
        context: &str,
        stand_in: NonNull<u8>,
        layout: Layout,
    ) -> usize {
        if layout.size() == 0 {
            return stand_in.addr().get();
        }
        let chunk = self.forget(context, stand_in, layout);
        // SAFETY: `forget` has just removed the stand-in and checked its layout. The caller
        // guarantees that it is not used again.
        unsafe { free_stand_in(stand_in.addr().get(), layout) };
        chunk
    }

    /// Calls `resize` on the real chunk of `stand_in`. If that succeeds, the contents move to a new
    /// stand-in, even if the real chunk has not moved, so that the sanitizer catches uses of the
    /// old pointer.
    ///
    /// # Safety
    ///
    /// `stand_in` has the layout `old`, and is not used again if this succeeds.
    pub(super) unsafe fn resize(
        &self,
        context: &str,
        stand_in: NonNull<u8>,
        (old, new): (Layout, Layout),
        zeroed: bool,
        resize: impl FnOnce(usize) -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        if old.size() == 0 {
            return Some(self.create(resize(stand_in.addr().get())?, new, zeroed));
        }
        let (addr, chunk) = (stand_in.addr().get(), self.forget(context, stand_in, old));
        let Some(resized) = resize(chunk) else {
            self.record(chunk, addr, old);
            return None;
        };
        let moved = self.create(resized, new, zeroed);
        // SAFETY: By invariant 1 the old stand-in is a live allocation with the layout `old`, as
        // `forget` has checked, and `moved` is a new one with `new`. The caller guarantees that the
        // old one is not used again.
        unsafe {
            moved.copy_from_nonoverlapping(raw::pointer(addr), old.size().min(new.size()));
            free_stand_in(addr, old);
        }
        Some(moved)
    }

    /// Frees the stand-ins of the real chunks that start in the address range `chunks`.
    ///
    /// # Safety
    ///
    /// None of those stand-ins is used again.
    pub(super) unsafe fn free_all(&self, chunks: Range<usize>) {
        let StandInMaps { by_chunk, chunk_of } = &mut *self.0.borrow_mut();
        for (_, (stand_in, layout)) in by_chunk.extract_if(chunks, |_, _| true) {
            chunk_of.remove(&stand_in);
            // SAFETY: The stand-in has just been removed from the maps with this layout. The caller
            // guarantees that it is not used again.
            unsafe { free_stand_in(stand_in, layout) };
        }
    }

    fn record(&self, chunk: usize, stand_in: usize, layout: Layout) {
        let mut maps = self.0.borrow_mut();
        let earlier = meter::pause(|| {
            maps.chunk_of.insert(stand_in, chunk);
            maps.by_chunk.insert(chunk, (stand_in, layout))
        });
        debug_assert!(earlier.is_none(), "a kind has handed out a live chunk");
    }

    /// Removes a stand-in from the maps, and returns its real chunk. Ends the process if the
    /// stand-in is not recorded with `layout`.
    fn forget(&self, context: &str, stand_in: NonNull<u8>, layout: Layout) -> usize {
        let (mut maps, addr) = (self.0.borrow_mut(), stand_in.addr().get());
        match maps.chunk_of.remove(&addr).and_then(|chunk| maps.by_chunk.remove_entry(&chunk)) {
            Some((chunk, (_, real))) if real == layout => chunk,
            other => {
                // SAFETY: The `Allocator` contract requires the user to pass a live chunk. If it
                // has been freed, the sanitizer stops the process at this read, and says where it
                // was freed.
                unsafe { stand_in.cast::<MaybeUninit<u8>>().read_volatile() };
                misuse::bad_chunk(context, addr, other.map(|(_, (_, real))| real), layout)
            }
        }
    }
}

/// # Safety
///
/// `stand_in` has just been removed from the maps, where it had `layout`, and is not used again.
unsafe fn free_stand_in(stand_in: usize, layout: Layout) {
    // SAFETY: The caller guarantees that the stand-in was in the maps with `layout`, so by
    // invariant 1 it is a live allocation of `System` with that layout.
    unsafe { System.dealloc(raw::pointer(stand_in).as_ptr(), layout) }
}
