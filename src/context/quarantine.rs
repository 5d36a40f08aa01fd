//! Under AddressSanitizer, users get a *stand-in* for each chunk.
//!
//! A stand-in is an allocation of the sanitizer's own `malloc`, with the chunk's layout. It
//! therefore has the sanitizer's red zones, its quarantine, and its stack traces. The kind still
//! cuts the real chunk from a block, and nobody uses that, so blocks and charges are those of an
//! ordinary build. Other builds have `no_quarantine` in the place of this module.
//!
//! # Invariants
//!
//! 1. The two maps of a [`StandInMaps`] are each other's inverse, and every stand-in in them is a live
//!    allocation of `System` with the recorded layout.
//! 2. No borrow of the book lasts while a kind runs, since that can reach the context again.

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

/// A context's stand-ins. The box lets it fit in the context's header.
pub(super) struct StandIns(Box<RefCell<StandInMaps>>);

#[derive(Default)]
struct StandInMaps {
    by_chunk: BTreeMap<usize, (usize, Layout)>,
    chunk_of: BTreeMap<usize, usize>,
}

impl Default for StandIns {
    fn default() -> Self {
        Self(meter::pause(Box::default))
    }
}

impl StandIns {
    /// What the user gets for a new `chunk`.
    pub(super) fn create(&self, chunk: NonNull<u8>, layout: Layout, zeroed: bool) -> NonNull<u8> {
        if layout.size() == 0 {
            return chunk;
        }
        // The global allocator may be one that the sanitizer does not see, or one that is metered.
        // SAFETY: the layout is not empty.
        let stand_in =
            unsafe { if zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) } };
        // The context has just been granted as much, so the system is all but sure to have it.
        let stand_in = NonNull::new(stand_in).unwrap_or_else(|| handle_alloc_error(layout));
        self.record(chunk.addr().get(), stand_in.expose_provenance().get(), layout);
        stand_in
    }

    /// Frees a stand-in, and returns its chunk.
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
        // SAFETY: invariant 1 and the caller's promise.
        unsafe { free_stand_in(stand_in.addr().get(), layout) };
        chunk
    }

    /// Calls `resize` on the chunk of `stand_in`. If that succeeds, the contents move to a new
    /// stand-in, even where the chunk has stayed in its place.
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
        // SAFETY: the caller's promise, and invariant 1 until the stand-in was forgotten.
        unsafe {
            moved.copy_from_nonoverlapping(raw::pointer(addr), old.size().min(new.size()));
            free_stand_in(addr, old);
        }
        Some(moved)
    }

    /// Frees the stand-ins of the chunks that start at these addresses.
    ///
    /// # Safety
    ///
    /// None of them is used again.
    pub(super) unsafe fn free_all(&self, chunks: Range<usize>) {
        let StandInMaps { by_chunk, chunk_of } = &mut *self.0.borrow_mut();
        for (_, (stand_in, layout)) in by_chunk.extract_if(chunks, |_, _| true) {
            chunk_of.remove(&stand_in);
            // SAFETY: invariant 1 and the caller's promise.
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

    /// Takes a stand-in out of the book, and returns its chunk. Unless it is there with `layout`,
    /// this ends the process.
    fn forget(&self, context: &str, stand_in: NonNull<u8>, layout: Layout) -> usize {
        let (mut maps, addr) = (self.0.borrow_mut(), stand_in.addr().get());
        match maps.chunk_of.remove(&addr).and_then(|chunk| maps.by_chunk.remove_entry(&chunk)) {
            Some((chunk, (_, real))) if real == layout => chunk,
            other => {
                // SAFETY: the user has promised that this is a live chunk. If it has been freed,
                // the sanitizer stops the process at this read, and says where it was freed.
                unsafe { stand_in.cast::<MaybeUninit<u8>>().read_volatile() };
                misuse::bad_chunk(context, addr, other.map(|(_, (_, real))| real), layout)
            }
        }
    }
}

/// # Safety
///
/// `stand_in` has just left the book, where it had `layout`, and is not used again.
unsafe fn free_stand_in(stand_in: usize, layout: Layout) {
    // SAFETY: the caller's promise and invariant 1.
    unsafe { System.dealloc(raw::pointer(stand_in).as_ptr(), layout) }
}
