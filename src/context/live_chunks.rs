//! The `checks` feature: a record of every live chunk, to catch misuse in ordinary builds.
//!
//! The record lies outside the context's blocks and is not charged. So a stray write cannot damage
//! it, a bad pointer is never followed, and totals are the same as without the feature.

use std::{alloc::Layout, cell::RefCell, collections::BTreeMap, ops::Range};

use super::misuse;
use crate::{meter, raw};

/// What freed memory is filled with. As a pointer it is invalid, and as a length absurd.
const WIPE_BYTE: u8 = 0xDD;

/// Boxed, to fit the context's header in the same space as without the feature.
pub(super) struct LiveChunks(pub(super) Box<RefCell<BTreeMap<usize, Layout>>>);

impl Default for LiveChunks {
    fn default() -> Self {
        Self(meter::pause(Box::default))
    }
}

/// # Safety
///
/// The bytes are of a chunk that was live until now.
pub(super) unsafe fn wipe(chunk: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { raw::pointer::<u8>(chunk).write_bytes(WIPE_BYTE, len) }
}

impl LiveChunks {
    pub(super) fn add(&self, context: &str, chunk: usize, layout: Layout) {
        let mut live = self.0.borrow_mut();
        let before = live.range(..chunk + layout.size()).next_back();
        if before.is_some_and(|(&start, other)| start + other.size() > chunk) {
            let problem = format_args!("chunk {chunk:#x} is in use: freed memory was written to");
            misuse::abort(context, problem);
        }
        meter::pause(|| live.insert(chunk, layout));
    }

    /// Ends the process unless `chunk` is live with `layout`.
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
    pub(super) fn wipe_all(&self, chunks: Range<usize>) {
        for (chunk, layout) in self.0.borrow_mut().extract_if(chunks, |_, _| true) {
            // SAFETY: the record says that it is live, and the caller is taking it back.
            unsafe { wipe(chunk, layout.size()) };
        }
    }
}
