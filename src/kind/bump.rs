//! `Bump`: chunks packed end to end, and freed all at once.
//!
//! A span is used from both ends. Chunks at the front are rounded up to [`GRAIN`], so most need no
//! padding, and the newest of them can grow. Strings and other values of a small alignment are
//! *packed* at the back, with no rounding. So a string never causes padding before an aligned
//! value, and adds no work to the path for aligned values.

use std::alloc::Layout;

use super::{
    BlockAttempt, BlockStore, GRAIN, Kind, KindState, Sealed, Visit,
    branches::{BranchNumber, Branches},
    is_within, round_to_grain,
    runway::Runway,
    span::{Span, room_for},
};
use crate::account::Denial;

/// The largest chunk that is cut from the span. A larger bound gives fewer chunks a block each, but
/// abandons more room at the end of a block, and keeps more freed memory held until a reset.
const MAX_CHUNK: usize = 16 << 10;
/// The largest alignment that is served from the span, which bounds the padding before a chunk. The
/// exact value is arbitrary.
const MAX_ALIGN: usize = 256;

/// The kind for chunks that are never freed singly: a hash join's rows, or scratch space for a row.
///
/// Chunks are packed end to end. Strings and other values from the `alloc` methods take only their
/// size, and are aligned only as their type asks. A collection's buffer of 8 bytes or more is
/// rounded up to a multiple of 8. Only the newest buffer grows in place or is taken back when
/// freed; the rest wait for a reset. A chunk over 16 KiB has a block of its own, which freeing it
/// does return.
///
/// [`try_branch`](crate::Context::try_branch) gives back what a parser's failed alternative has
/// allocated.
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

/// The end of a span that a chunk is cut from.
#[derive(Clone, Copy)]
pub(crate) enum SpanEnd {
    Front,
    Back,
}

impl SpanEnd {
    /// The end for values that are not going to be resized.
    #[inline(always)]
    pub(crate) fn for_values(layout: Layout) -> Self {
        if layout.align() < GRAIN { Self::Back } else { Self::Front }
    }
}

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct BumpState {
    runway: Runway,
    branches: Branches,
}

/// Gives a chunk's room back to `span`, if the chunk is the newest at either end.
#[inline(always)]
fn put_in(span: &Span, chunk: usize, layout: Layout) {
    if !span.resize_last(chunk, round_to_grain(layout.size()), 0) && layout.align() == 1 {
        span.put_at_end(chunk, layout.size());
    }
}

/// Resizes a chunk in place. Any chunk can shrink, but only the newest at the front can grow.
#[inline(always)]
fn resize_in(span: &Span, chunk: usize, old: Layout, new: Layout) -> bool {
    span.resize_last(chunk, round_to_grain(old.size()), round_to_grain(new.size()))
        || new.size() <= old.size()
}

// SAFETY: chunks are cut from the runway's span, which regains only a chunk that is freed. A packed
// chunk lies beyond the span's end, so it is never mistaken for the newest at the front.
unsafe impl KindState for BumpState {
    type Settings = Bump;
    const NAME: &'static str = "Bump";
    const PUT_RELEASES: bool = false;
    const PUT_IS_RARE: bool = true;

    #[inline]
    fn new(_: Bump, store: &BlockStore) -> Self {
        Self { runway: Runway::new(store), branches: Branches::default() }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, MAX_CHUNK, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn try_allocate(&self, layout: Layout) -> Option<usize> {
        // This may be a buffer that will grow, and a packed chunk cannot grow in place. So it is
        // packed only where that saves the most: if it is shorter than a grain, and the context has
        // outgrown its home block. Its alignment must also be 1. Padding would remain after the
        // chunk is freed, and keep the chunk before it from being recognised as the newest.
        if layout.align() == 1 && layout.size() < GRAIN && self.runway.taken() > 0 {
            return self.runway.span.cut_from_end(layout.size(), layout.align());
        }
        self.runway.span.cut(round_to_grain(layout.size()), layout.align())
    }

    #[inline(always)]
    unsafe fn try_allocate_values(&self, layout: Layout) -> Option<usize> {
        match SpanEnd::for_values(layout) {
            SpanEnd::Front => self.runway.span.cut(round_to_grain(layout.size()), layout.align()),
            SpanEnd::Back => self.runway.span.cut_from_end(layout.size(), layout.align()),
        }
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s BlockStore,
        layout: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>> {
        let size = round_to_grain(layout.size());
        loop {
            self.runway.extend(store, room_for(size, layout.align()), attempt)?;
            if let Some(chunk) = self.runway.span.cut(size, layout.align()) {
                return Ok(chunk);
            }
        }
    }

    #[inline(always)]
    unsafe fn put(&self, _: &BlockStore, chunk: usize, layout: Layout) {
        put_in(&self.runway.span, chunk, layout);
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        resize_in(&self.runway.span, chunk, old, new)
    }

    fn shed(&self, store: &BlockStore) {
        if self.runway.is_untouched() {
            // SAFETY: the runway is untouched, as just checked, and nothing else refers to its
            // block.
            unsafe { self.runway.shed(store) };
        }
    }

    #[inline]
    unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        self.branches.forget();
        // SAFETY: the caller guarantees that no chunk is used again and that nothing else allocates
        // meanwhile. The branches have just forgotten their blocks.
        unsafe { self.runway.reset(store, owed) }
    }

    fn visit_free(&self, _: &BlockStore, visit: Visit<'_>) -> usize {
        let of_branches = self.branches.with_span(|span| Some(span.room()));
        for room in [self.runway.span.room(), of_branches.unwrap_or_default()] {
            visit(room.start, room.len());
        }
        0
    }
}

/// The counterparts of [`KindState`]'s methods for a branch's chunks. They serve every layout that
/// is not empty, so a branch has no large chunks, and a rewind has only one sort of block to
/// return.
impl BumpState {
    #[inline(always)]
    pub(crate) fn branches(&self) -> &Branches {
        &self.branches
    }

    /// Calls `action` with the span that serves `branch`. A branch that is not current is served
    /// from the runway's span, which is never rewound.
    #[inline(always)]
    fn with_span_for<R>(
        &self,
        branch: BranchNumber,
        action: impl FnOnce(&Span) -> Option<R>,
    ) -> Option<R> {
        match self.branches.is_current(branch) {
            true => self.branches.with_span(action),
            false => action(&self.runway.span),
        }
    }

    /// The fast path: cuts a chunk for `branch` from one end of its span.
    #[inline(always)]
    pub(crate) fn try_allocate_for(
        &self,
        branch: BranchNumber,
        layout: Layout,
        end: SpanEnd,
    ) -> Option<usize> {
        self.with_span_for(branch, |span| match end {
            SpanEnd::Front => span.cut_any(round_to_grain(layout.size()), layout.align()),
            SpanEnd::Back => span.cut_from_end(layout.size(), layout.align()),
        })
    }

    /// The slow path: takes a block for `branch`, and cuts the chunk from it.
    pub(crate) fn refill_for<'s>(
        &self,
        branch: BranchNumber,
        store: &'s BlockStore,
        layout: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>> {
        let room = room_for(round_to_grain(layout.size()), layout.align());
        loop {
            match self.branches.is_current(branch) {
                true => self.branches.extend(store, room, attempt)?,
                false => _ = self.runway.extend(store, room, attempt)?,
            }
            if let Some(chunk) = self.try_allocate_for(branch, layout, SpanEnd::Front) {
                return Ok(chunk);
            }
        }
    }

    /// # Safety
    ///
    /// `chunk` is live, belongs to `branch`, has `layout`, and is not used again.
    #[inline(always)]
    pub(crate) unsafe fn put_for(&self, branch: BranchNumber, chunk: usize, layout: Layout) {
        self.with_span_for(branch, |span| {
            put_in(span, chunk, layout);
            Some(())
        });
    }

    /// # Safety
    ///
    /// `chunk` is live, belongs to `branch`, has the layout `old`, and is aligned for `new`.
    #[inline(always)]
    pub(crate) unsafe fn resize_for(
        &self,
        branch: BranchNumber,
        chunk: usize,
        old: Layout,
        new: Layout,
    ) -> bool {
        self.with_span_for(branch, |span| Some(resize_in(span, chunk, old, new)))
            .unwrap_or(new.size() <= old.size())
    }
}
