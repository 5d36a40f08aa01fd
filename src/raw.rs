//! Turns addresses into pointers.
//!
//! The pool and the kinds compute with plain addresses. A pointer that a user hands back may have
//! provenance for its own chunk alone. So it is never masked, written through or handed out again,
//! and only its address is kept. The provenance of all memory is exposed when the memory comes from
//! the system, and [`pointer()`] is the only way from an address back to a pointer.

use std::ptr::{self, NonNull};

/// A pointer to `addr` that is valid for the whole block around it.
///
/// # Safety
///
/// `addr` is not 0.
#[inline(always)]
pub(crate) unsafe fn pointer<T>(addr: usize) -> NonNull<T> {
    // SAFETY: the caller guarantees that `addr` is not 0.
    unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(addr)) }
}

/// Reads a word of bookkeeping from a block.
///
/// # Safety
///
/// `addr` is an aligned word of a live block, outside any live chunk, set by [`write_word`].
#[inline(always)]
pub(crate) unsafe fn read_word(addr: usize) -> usize {
    // SAFETY: the caller guarantees that `addr` is an aligned, initialised word of a live block.
    unsafe { pointer::<usize>(addr).read() }
}

/// Writes a word of bookkeeping to a block.
///
/// # Safety
///
/// `addr` is an aligned word of a live block, outside any live chunk.
#[inline(always)]
pub(crate) unsafe fn write_word(addr: usize, word: usize) {
    // SAFETY: the caller guarantees that `addr` is an aligned word of a live block, and that no
    // live chunk covers it.
    unsafe { pointer::<usize>(addr).write(word) };
}
