//! Three kinds of bitmap with a bit for each row: [`Bitmap`] is borrowed from the caller,
//! [`BitmapBuilder`] is built for the caller, and [`RowMask`] is used within one slice.

use crate::aggregate::policy::BATCH;

/// A bit for each row, in Arrow's order: the lowest bit of a byte comes first.
#[derive(Clone, Copy, Debug)]
pub struct Bitmap<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Bitmap<'a> {
    /// The bits of `bytes`, after the first `offset` bits.
    #[must_use]
    pub fn new(bytes: &'a [u8], offset: usize) -> Self {
        Self { bytes, offset }
    }

    /// How many bits there are.
    pub(super) fn len(self) -> usize {
        self.bytes.len().saturating_mul(8).saturating_sub(self.offset)
    }

    #[inline]
    pub(super) fn skip(self, bits: usize) -> Self {
        Self { bytes: self.bytes, offset: self.offset.saturating_add(bits) }
    }

    #[inline]
    pub(super) fn get(self, row: usize) -> bool {
        let bit = self.offset + row;
        self.bytes[bit / 8] >> (bit % 8) & 1 != 0
    }

    /// Calls `visit` with each of `targets` and the next 64 bits, with zeroes past the end.
    #[inline(always)]
    fn for_each_word<T>(self, targets: &mut [T], mut visit: impl FnMut(&mut T, u64)) {
        let (bytes, shift) = (&self.bytes[self.offset / 8..], self.offset % 8);
        let word = |bytes: [u8; 16]| (u128::from_le_bytes(bytes) >> shift) as u64;
        let whole = (bytes.len() / 8).saturating_sub(1).min(targets.len());
        for (target, pair) in targets.iter_mut().zip(bytes.as_chunks::<8>().0.array_windows::<2>())
        {
            visit(target, word(pair.as_flattened().try_into().expect("two words")));
        }
        for (target, at) in targets[whole..].iter_mut().zip(whole..) {
            let (rest, mut padded) = (&bytes[8 * at..], [0; 16]);
            padded[..rest.len()].copy_from_slice(rest);
            visit(target, word(padded));
        }
    }
}

/// Which of up to a [`BATCH`] of rows are left out, because they are NULL or fail a filter.
#[derive(Clone, Copy)]
pub struct RowMask {
    left_out: [u64; BATCH / 64],
    /// The words of `left_out` from this index on are all zero. It is 0 if no row is left out.
    words: usize,
}

impl RowMask {
    /// The mask that leaves out no rows.
    pub const NONE: Self = Self { left_out: [0; BATCH / 64], words: 0 };

    /// Whether any row is left out.
    #[inline]
    pub fn any(&self) -> bool {
        self.words > 0
    }

    #[inline]
    pub fn keeps(&self, row: usize) -> bool {
        // `row` is below `BATCH`, so the remainder changes nothing but spares a bounds check.
        self.left_out[row / 64 % (BATCH / 64)] >> (row % 64) & 1 == 0
    }

    pub(super) fn leave_out(&mut self, row: usize) {
        self.left_out[row / 64] |= 1 << (row % 64);
        self.words = self.words.max(row / 64 + 1);
    }

    /// Leaves out each row whose bit is not set. `len` is how many rows the mask is for.
    pub(super) fn require(&mut self, bits: Bitmap<'_>, len: usize) {
        let words = &mut self.left_out[..len.div_ceil(64)];
        bits.for_each_word(words, |word, bits| *word |= !bits);
        if let Some(last) = words.last_mut() {
            *last &= u64::MAX >> (len.wrapping_neg() % 64);
        }
        self.words = words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
    }

    /// Calls `visit` with each row that is left out, in order.
    #[inline]
    pub fn for_each_left_out(&self, mut visit: impl FnMut(usize)) {
        for (at, mut word) in self.left_out[..self.words].iter().copied().enumerate() {
            while word != 0 {
                visit(64 * at + word.trailing_zeros() as usize);
                word &= word - 1;
            }
        }
    }
}

/// Builds a bitmap of known length whose bits start set. It allocates only when a bit is first
/// cleared, so an array with no NULLs needs no validity bitmap.
pub struct BitmapBuilder {
    bytes: Option<Vec<u8>>,
    len: usize,
}

impl BitmapBuilder {
    pub fn all_set(len: usize) -> Self {
        Self { bytes: None, len }
    }

    #[inline]
    pub fn clear(&mut self, row: usize) {
        self.bytes.get_or_insert_with(|| vec![0xff; self.len.div_ceil(8)])[row / 8] &=
            !(1 << (row % 8));
    }

    /// The bitmap's bytes, or `None` if every bit is set.
    pub fn into_validity(self) -> Option<Vec<u8>> {
        self.bytes
    }

    pub(super) fn pack(values: impl ExactSizeIterator<Item = bool>) -> Vec<u8> {
        let mut bytes = vec![0; values.len().div_ceil(8)];
        values.enumerate().for_each(|(row, value)| bytes[row / 8] |= u8::from(value) << (row % 8));
        bytes
    }
}
