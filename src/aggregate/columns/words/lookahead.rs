//! What to prefetch while the rows of a chunk change their states.
//!
//! That loop is the longest stretch of arithmetic, and so the best time to wait for memory.

use super::{CHUNK, Slice};
use crate::aggregate::policy::BATCH;

const CACHE_LINE: usize = 64;
/// How many rows ahead a group's states are prefetched.
const STATES_AHEAD: usize = 24;

/// Up to one address for each row of a chunk.
pub(super) struct Lookahead([*const u8; CHUNK]);

impl Lookahead {
    pub(super) fn new() -> Self {
        Self([std::ptr::null(); CHUNK])
    }

    /// The states that later rows will change, for a table that has outgrown the cache. `groups`
    /// starts with those of the chunk.
    pub(super) fn states(&mut self, words: &[u64], width: usize, groups: &[u32]) -> &[*const u8] {
        let later = groups.get(STATES_AHEAD..).unwrap_or_default();
        for (address, &group) in self.0.iter_mut().zip(later) {
            *address = words.as_ptr().wrapping_add(group as usize * width).cast();
        }
        &self.0[..later.len().min(CHUNK)]
    }

    /// The input of the same chunk of the next batch.
    pub(super) fn input(&mut self, chunk: &Slice<'_, '_>) -> &[*const u8] {
        let (rows, mut len) = (chunk.rows.start + BATCH..chunk.rows.end + BATCH, 0);
        for column in chunk.columns.iter().filter(|column| rows.end <= column.len()) {
            let (start, bytes) = column.slice(rows.clone()).memory();
            let lines = bytes.div_ceil(CACHE_LINE).min(CHUNK - len);
            for (line, address) in self.0[len..len + lines].iter_mut().enumerate() {
                *address = start.wrapping_add(line * CACHE_LINE);
            }
            len += lines;
        }
        &self.0[..len]
    }
}
