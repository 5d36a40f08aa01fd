//! The `checks` feature: a record of every live chunk, to catch misuse without a sanitizer.
//!
//! The record lies outside the context's blocks and is not charged. So a stray write cannot damage
//! it, a bad pointer is never followed, and totals are the same as without the feature.

use std::{alloc::Layout, cell::RefCell, collections::BTreeMap, ops::Range};

use super::misuse;
use crate::{meter, raw};

/// The byte that freed chunks are filled with. A word of these is invalid as a pointer and absurd
/// as a length, so a use after free tends to fail at once.
const WIPE_BYTE: u8 = 0xDD;

/// The layout of each live chunk of a context, by address. The map is boxed so that it adds only a
/// pointer to the context, which must still fit its part of the home block.
pub(super) struct LiveChunks(pub(super) Box<RefCell<BTreeMap<usize, Layout>>>);

impl Default for LiveChunks {
    fn default() -> Self {
        Self(meter::pause(Box::default))
    }
}

/// Overwrites a chunk that is being freed.
///
/// # Safety
///
/// The `len` bytes at `chunk` belong to a chunk that was live until now, and is not used again.
pub(super) unsafe fn wipe(chunk: usize, len: usize) {
    // SAFETY: The caller guarantees that the bytes are a chunk's, and that nobody uses them any
    // more.
    unsafe { raw::pointer::<u8>(chunk).write_bytes(WIPE_BYTE, len) }
}

impl LiveChunks {
    /// Records a new chunk. Ends the process if it overlaps a live one, which means that a write to
    /// freed memory has corrupted a free list.
    pub(super) fn add(&self, context: &str, chunk: usize, layout: Layout) {
        let mut live = self.0.borrow_mut();
        let before = live.range(..chunk + layout.size()).next_back();
        if before.is_some_and(|(&start, other)| start + other.size() > chunk) {
            let problem = format_args!("chunk {chunk:#x} is in use: freed memory was written to");
            misuse::abort(context, problem);
        }
        meter::pause(|| live.insert(chunk, layout));
    }

    /// Ends the process unless `chunk` is live with `layout`. An empty chunk is never recorded, so
    /// it passes without a record.
    pub(super) fn assert_live(&self, context: &str, chunk: usize, layout: Layout) {
        let real = self.0.borrow().get(&chunk).copied();
        if real.map_or(layout.size() > 0, |real| real != layout) {
            misuse::bad_chunk(context, chunk, real, layout);
        }
    }

    pub(super) fn remove(&self, context: &str, chunk: usize, layout: Layout) {
        self.assert_live(context, chunk, layout);
        self.0.borrow_mut().remove(&chunk);
    }

    /// Wipes and forgets the chunks that start at these addresses, as they are freed in bulk.
    ///
    /// # Safety
    ///
    /// No chunk that starts in `chunks` is used again.
    pub(super) unsafe fn wipe_all(&self, chunks: Range<usize>) {
        for (chunk, layout) in self.0.borrow_mut().extract_if(chunks, |_, _| true) {
            // SAFETY: The record says that the chunk is live with this layout, and the caller is
            // freeing it.
            unsafe { wipe(chunk, layout.size()) };
        }
    }
}
