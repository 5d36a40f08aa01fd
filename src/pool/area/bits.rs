//! Searching an area's bitmaps. Every position here is the number of a granule.

use std::{iter, ops::Range};

use crate::pool::policy::Millis;

pub(super) const WORD_BITS: usize = u64::BITS as usize;

/// The state of 64 granules.
#[derive(Clone, Copy, Default)]
pub(super) struct BitmapWord {
    /// One bit for each granule, set if the granule is free.
    pub(super) free: u64,
    /// The free granules that have been used since they were last purged.
    pub(super) cached: u64,
    /// When one of the granules was last freed.
    pub(super) freed_at: Millis,
}

/// The first granule in `range` whose bit is set, or else the range's end. `bits` picks the bitmap
/// to search from each word.
#[inline]
pub(super) fn next_set(
    words: &[BitmapWord],
    range: Range<usize>,
    bits: impl Fn(&BitmapWord) -> u64,
) -> usize {
    let mut from = range.start;
    while from < range.end {
        let ahead = bits(&words[from / WORD_BITS]) >> (from % WORD_BITS);
        if ahead != 0 {
            return range.end.min(from + ahead.trailing_zeros() as usize);
        }
        from = (from / WORD_BITS + 1) * WORD_BITS;
    }
    range.end
}

/// Calls `visit` with each word that `range` touches, and the mask of the range's bits in it.
#[inline]
pub(super) fn for_each_mask(
    words: &mut [BitmapWord],
    range: Range<usize>,
    mut visit: impl FnMut(&mut BitmapWord, u64),
) {
    let mut mask = u64::MAX << (range.start % WORD_BITS);
    if let Some((last, others)) =
        words[range.start / WORD_BITS..range.end.div_ceil(WORD_BITS)].split_last_mut()
    {
        for word in others {
            visit(word, mask);
            mask = u64::MAX;
        }
        visit(last, mask & (u64::MAX >> (range.end.wrapping_neg() % WORD_BITS)));
    }
}

/// The maximal extents within `range` whose bits are all set. `bits` picks the bitmap from each
/// word.
pub(super) fn extents(
    words: &[BitmapWord],
    mut range: Range<usize>,
    bits: impl Fn(&BitmapWord) -> u64,
) -> impl Iterator<Item = Range<usize>> {
    iter::from_fn(move || {
        let start = next_set(words, range.clone(), &bits);
        range.start = next_set(words, start..range.end, |word| !bits(word));
        (start < range.end).then_some(start..range.start)
    })
}

/// Converts the bits of eight pages to the bits of their pieces: each bit becomes eight.
pub(super) fn widen(narrow: u8) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|bit| if narrow >> bit & 1 == 1 { u8::MAX } else { 0 }))
}

/// Converts the bits of 64 pieces to the bits of their pages. A page's bit is set if the bit of any
/// of its eight pieces is.
pub(super) fn narrow(wide: u64) -> u8 {
    (0..8).map(|bit| u8::from(wide.to_le_bytes()[bit] != 0) << bit).sum()
}
