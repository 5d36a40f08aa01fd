//! Searching an area's bitmaps. Every position here is the number of a granule.

use std::{iter, ops::Range};

use crate::pool::policy::Millis;

pub(super) const WORD: usize = u64::BITS as usize;

/// The state of 64 granules.
#[derive(Clone, Copy, Default)]
pub(super) struct Word {
    pub(super) free: u64,
    /// The free granules that have been used since they were last purged.
    pub(super) cached: u64,
    /// When one of the granules was last freed.
    pub(super) freed_at: Millis,
}

/// The first granule in `range` whose bit is set in `bits` of its word, or else the range's end.
#[inline]
pub(super) fn next(words: &[Word], range: Range<usize>, bits: impl Fn(&Word) -> u64) -> usize {
    let mut from = range.start;
    while from < range.end {
        let ahead = bits(&words[from / WORD]) >> (from % WORD);
        if ahead != 0 {
            return range.end.min(from + ahead.trailing_zeros() as usize);
        }
        from = (from / WORD + 1) * WORD;
    }
    range.end
}

/// Calls `visit` with each word that `range` touches, and the mask of the range's bits in it.
#[inline]
pub(super) fn for_each_mask(
    words: &mut [Word],
    range: Range<usize>,
    mut visit: impl FnMut(&mut Word, u64),
) {
    let mut mask = u64::MAX << (range.start % WORD);
    if let Some((last, others)) =
        words[range.start / WORD..range.end.div_ceil(WORD)].split_last_mut()
    {
        for word in others {
            visit(word, mask);
            mask = u64::MAX;
        }
        visit(last, mask & (u64::MAX >> (range.end.wrapping_neg() % WORD)));
    }
}

/// The longest runs within `range` of granules whose bits are set in `bits` of their words.
pub(super) fn runs(
    words: &[Word],
    mut range: Range<usize>,
    bits: impl Fn(&Word) -> u64,
) -> impl Iterator<Item = Range<usize>> {
    iter::from_fn(move || {
        let start = next(words, range.clone(), &bits);
        range.start = next(words, start..range.end, |word| !bits(word));
        (start < range.end).then_some(start..range.start)
    })
}

/// The granules of `narrow` as granules an eighth of the size: each bit becomes eight.
pub(super) fn widen(narrow: u8) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|bit| if narrow >> bit & 1 == 1 { u8::MAX } else { 0 }))
}

/// The opposite of [`widen`]. A bit is set if any of its eight is.
pub(super) fn narrow(wide: u64) -> u8 {
    (0..8).map(|bit| u8::from(wide.to_le_bytes()[bit] != 0) << bit).sum()
}
