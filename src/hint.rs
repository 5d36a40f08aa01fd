//! A hint to the processor that stable Rust lacks.

/// Starts to bring the cache line at `address` in, and does not wait for it. Any address will do.
///
/// A load in its place would hold up the instructions after it, and gains nothing.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: the target has SSE. A prefetch never faults, and neither reads nor writes for the program.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}
