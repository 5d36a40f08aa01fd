//! Processor features that safe Rust does not offer: prefetching, and choosing AVX2 at run time.

/// Starts to load the cache line at `address`, and does not wait for it. The address need not be
/// valid. This does nothing on targets other than x86-64.
///
/// An ordinary load is no substitute, because it would stall the instructions after it.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: the `cfg` above ensures that the target has SSE. A prefetch never faults, and does
    // not count as a read or a write.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}

/// Calls a copy of `work` that is compiled for AVX2, BMI1, BMI2 and LZCNT, if the processor has
/// them all. `work` must be `#[inline(always)]`, or it is compiled only once, without them.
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
