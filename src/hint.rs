//! Two ways to get more from the processor, which safe Rust lacks.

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

/// Runs a copy of `work` that is compiled for AVX2 and the bit instructions of its generation, if
/// the processor has them. `work` must be `#[inline(always)]`, or both copies are the portable one.
///
/// Builds with debug assertions always take the portable copy, so that the tests cover both.
#[inline(always)]
pub(crate) fn with_wide_instructions<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(all(target_arch = "x86_64", not(debug_assertions)))]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt")]
        fn wide<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt") {
            // SAFETY: the processor has each feature that the function is compiled for.
            return unsafe { wide(work) };
        }
    }
    work()
}
