//! Hooks that let AddressSanitizer see inside blocks. In other builds they compile to nothing.
//!
//! All of a block is poisoned but for its header and the requested bytes of its live chunks.

use std::alloc::Layout;

/// Whether this build runs under AddressSanitizer.
pub(crate) const ENABLED: bool = cfg!(memctx_asan);

/// Poisoned bytes after each chunk, which also guard the start of the next.
const RED_ZONE: usize = 16;

#[cfg(memctx_asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
    fn __lsan_ignore_object(start: *const u8);
}

/// The layout that a kind is asked for in order to serve `layout`.
#[inline(always)]
pub(crate) fn pad(layout: Layout) -> Layout {
    if !ENABLED || layout.size() == 0 {
        return layout;
    }
    // A size too large to pad is too large for any block, and is refused as it stands.
    Layout::from_size_align(layout.size() + RED_ZONE, layout.align()).unwrap_or(layout)
}

/// Makes any access to `len` bytes of a block, from `addr`, a reported error.
#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn poison(addr: usize, len: usize) {
    // SAFETY: this changes only the sanitizer's shadow memory.
    #[cfg(memctx_asan)]
    unsafe {
        __asan_poison_memory_region(std::ptr::without_provenance(addr), len);
    }
}

/// Undoes [`poison`].
#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn unpoison(addr: usize, len: usize) {
    // SAFETY: this changes only the sanitizer's shadow memory.
    #[cfg(memctx_asan)]
    unsafe {
        __asan_unpoison_memory_region(std::ptr::without_provenance(addr), len);
    }
}

/// Has the leak checker take a heap allocation, and all that it points to, as reachable.
#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn keep_from_leak_reports(addr: usize) {
    // SAFETY: this changes only the sanitizer's records.
    #[cfg(memctx_asan)]
    unsafe {
        __lsan_ignore_object(std::ptr::without_provenance(addr));
    }
}

/// Has the sanitizer report a chunk that is being freed or resized if it is not live.
#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn assert_live(addr: usize, len: usize) {
    // SAFETY: a live chunk may be read, and a byte of it may be uninitialised. If the chunk is not
    // live the sanitizer stops the process at this read.
    #[cfg(memctx_asan)]
    unsafe {
        if len > 0 {
            std::ptr::with_exposed_provenance::<std::mem::MaybeUninit<u8>>(addr).read_volatile();
        }
    }
}
