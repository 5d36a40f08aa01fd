//! Chooses the addresses to prefetch while a tile's lanes are updated.
//!
//! The lane loop is the longest stretch of arithmetic in a push, so it hides the latency of memory
//! best. It prefetches either the states of later rows or the input of the next slice.

use super::tile::TILE_ROWS;
use crate::aggregate::{columns::data::BatchSlice, policy::BATCH};

/// The distance in bytes between prefetched addresses of input: a cache line on most processors.
const CACHE_LINE: usize = 64;
/// How many rows ahead a group's states are prefetched. With too few, the load has not finished
/// when its row is reached. With too many, more rows at the start of each slice get no prefetch.
const STATES_AHEAD: usize = 24;
/// The most columns whose input is prefetched. A tile has only one prefetch for each row, and eight
/// columns of words use them all.
const MAX_COLUMNS: usize = 8;

/// The addresses to prefetch during one tile, at most one for each of its rows.
pub(super) struct Lookahead {
    addresses: [*const u8; TILE_ROWS],
    /// For each column, the next address of input to prefetch, and how many bytes a tile takes.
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

    /// The addresses of the states that later rows will update, for a table that has outgrown the
    /// cache. `groups` starts at the current tile and goes on to the end of the slice.
    pub(super) fn states(&mut self, words: &[u64], width: usize, groups: &[u32]) -> &[*const u8] {
        let later = groups.get(STATES_AHEAD..).unwrap_or_default();
        for (address, &group) in self.addresses.iter_mut().zip(later) {
            *address = words.as_ptr().wrapping_add(group as usize * width).cast();
        }
        &self.addresses[..later.len().min(TILE_ROWS)]
    }

    /// The addresses of one more tile of the next slice's input.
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
