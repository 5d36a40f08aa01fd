//! Hooks into AddressSanitizer. In other builds they compile to nothing.
//!
//! A block is poisoned while a pool caches it. Chunks are guarded by `context::quarantine`.

/// Whether this build runs under AddressSanitizer.
pub(crate) const ENABLED: bool = cfg!(memctx_asan);

#[cfg(memctx_asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
    fn __lsan_ignore_object(start: *const u8);
}

/// Makes any access to `len` bytes from `addr` a reported error.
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

/// Makes the leak checker treat a heap allocation, and all that it points to, as reachable.
#[inline(always)]
#[allow(unused_variables)]
pub(crate) fn keep_from_leak_reports(addr: usize) {
    // SAFETY: this changes only the sanitizer's records.
    #[cfg(memctx_asan)]
    unsafe {
        __lsan_ignore_object(std::ptr::without_provenance(addr));
    }
}
