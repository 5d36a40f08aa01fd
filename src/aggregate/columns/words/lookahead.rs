//! What to prefetch while the rows of a batch change their states.
//!
//! That loop is the longest stretch of arithmetic, and so the best time to wait for memory.

use super::tile::TILE_ROWS;
use crate::aggregate::{columns::data::BatchSlice, policy::BATCH};

const CACHE_LINE: usize = 64;
/// How many rows ahead a group's states are prefetched.
const STATES_AHEAD: usize = 24;
/// The most columns whose input is prefetched.
const MAX_COLUMNS: usize = 8;

/// Up to one address for each row of a chunk.
pub(super) struct Lookahead {
    addresses: [*const u8; TILE_ROWS],
    /// For each column, where the input to prefetch next starts, and its bytes for each chunk.
    inputs: [(*const u8, usize); MAX_COLUMNS],
}

impl Lookahead {
    pub(super) fn new(slice: &BatchSlice<'_, '_>) -> Self {
        let (rows, null) = (slice.rows.start + BATCH..slice.rows.end + BATCH, std::ptr::null());
        let (mut inputs, tiles) = ([(null, 0); MAX_COLUMNS], rows.len().div_ceil(TILE_ROWS).max(1));
        let columns = slice.columns.iter().filter(|column| rows.end <= column.len());
        for (input, column) in inputs.iter_mut().zip(columns) {
            let (start, bytes) = column.slice(rows.clone()).memory();
            *input = (start, bytes / tiles);
        }
        Self { addresses: [null; TILE_ROWS], inputs }
    }

    /// The states that later rows will change, for a table that has outgrown the cache. `groups`
    /// starts with those of the chunk.
    pub(super) fn states(&mut self, words: &[u64], width: usize, groups: &[u32]) -> &[*const u8] {
        let later = groups.get(STATES_AHEAD..).unwrap_or_default();
        for (address, &group) in self.addresses.iter_mut().zip(later) {
            *address = words.as_ptr().wrapping_add(group as usize * width).cast();
        }
        &self.addresses[..later.len().min(TILE_ROWS)]
    }

    /// The input of the next chunk of the batch after this one.
    pub(super) fn input(&mut self) -> &[*const u8] {
        let mut len = 0;
        for (start, bytes) in self.inputs.iter_mut().filter(|input| input.1 > 0) {
            let lines = bytes.div_ceil(CACHE_LINE).min(TILE_ROWS - len);
            for (line, address) in self.addresses[len..len + lines].iter_mut().enumerate() {
                *address = start.wrapping_add(line * CACHE_LINE);
            }
            (*start, len) = (start.wrapping_add(*bytes), len + lines);
        }
        &self.addresses[..len]
    }
}
