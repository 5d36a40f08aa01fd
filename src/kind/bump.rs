//! `Bump`: chunks packed end to end, and freed all at once.

use std::alloc::Layout;

use super::{
    Attempt, Kind, Sealed, State, Store, Visit, is_within, round_to_grain, runway::Runway,
    span::room_for,
};
use crate::account::Denial;

const MAX_CHUNK: usize = 16 << 10;
const MAX_ALIGN: usize = 256;

/// The kind for chunks that are never freed singly: a hash join's rows, or scratch space for a row.
///
/// Chunks are packed end to end, in multiples of 8 bytes. Only the newest is resized in place or
/// taken back when freed; the rest wait for a reset. A chunk over 16 KiB has a block of its own,
/// which freeing it does return.
///
/// ```
/// use memctx::{Bump, Root};
///
/// let mut row = Root::new("row", Bump::new());
/// for line in ["a,b", "c,d"] {
///     let copy = row.alloc_str(line);
///     copy.make_ascii_uppercase();
///     assert_eq!(*copy, line.to_uppercase());
///     row.reset();
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Bump {}

impl Bump {
    /// The settings of a `Bump` context.
    pub const fn new() -> Self {
        Self {}
    }
}

impl Kind for Bump {}

impl Sealed for Bump {
    type __State = BumpState;
}

#[allow(missing_debug_implementations)]
pub struct BumpState(Runway);

// SAFETY: chunks are cut from the runway's span, which regains only a chunk that is freed.
unsafe impl State for BumpState {
    type Settings = Bump;
    const NAME: &'static str = "Bump";
    const PUT_RELEASES: bool = false;

    #[inline]
    fn new(_: Bump, store: &Store) -> Self {
        Self(Runway::new(store))
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, MAX_CHUNK, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn take(&self, layout: Layout) -> Option<usize> {
        self.0.span.take(round_to_grain(layout.size()), layout.align())
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s Store,
        layout: Layout,
        attempt: &Attempt,
    ) -> Result<usize, Denial<'s>> {
        let size = round_to_grain(layout.size());
        loop {
            self.0.extend(store, room_for(size, layout.align()), attempt)?;
            if let Some(chunk) = self.0.span.take(size, layout.align()) {
                return Ok(chunk);
            }
        }
    }

    #[inline(always)]
    unsafe fn put(&self, _: &Store, chunk: usize, layout: Layout) {
        self.0.span.resize_last(chunk, round_to_grain(layout.size()), 0);
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let (old, new) = (round_to_grain(old.size()), round_to_grain(new.size()));
        self.0.span.resize_last(chunk, old, new) || new <= old
    }

    fn shed(&self, store: &Store) {
        if self.0.is_untouched() {
            // SAFETY: just checked, and only the runway refers to blocks.
            unsafe { self.0.shed(store) };
        }
    }

    #[inline]
    unsafe fn reset(&self, store: &Store, owed: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.reset(store, owed) }
    }

    fn visit_free(&self, _: &Store, visit: Visit<'_>) -> usize {
        visit(self.0.span.room().start, self.0.span.room().len());
        0
    }
}
