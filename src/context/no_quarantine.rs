//! The no-op version of `quarantine`, for builds without AddressSanitizer. Users get the real
//! chunks.
//!
//! A function that is `unsafe` in `quarantine` is `unsafe` here too, so that the same calling code
//! compiles with both.

use std::{alloc::Layout, ops::Range, ptr::NonNull};

#[derive(Default)]
pub(super) struct StandIns {}

impl StandIns {
    #[inline(always)]
    pub(super) fn create(&self, chunk: NonNull<u8>, _: Layout, _: bool) -> NonNull<u8> {
        chunk
    }

    #[inline(always)]
    pub(super) unsafe fn free(&self, _: &str, chunk: NonNull<u8>, _: Layout) -> usize {
        chunk.addr().get()
    }

    #[inline(always)]
    pub(super) unsafe fn resize(
        &self,
        _: &str,
        chunk: NonNull<u8>,
        _: (Layout, Layout),
        _: bool,
        resize: impl FnOnce(usize) -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        resize(chunk.addr().get())
    }

    #[inline(always)]
    pub(super) unsafe fn free_all(&self, _: Range<usize>) {}
}
