//! What takes the place of `quarantine` without AddressSanitizer: users get the chunks themselves.
//!
//! The functions that are `unsafe` there are so here too, so that their callers are the same.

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
