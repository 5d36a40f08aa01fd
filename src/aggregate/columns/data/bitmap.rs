//! A bit for each row: borrowed from the caller, built for the caller, or used within one batch.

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

    /// The 64 bits from `row` on, with zeroes past the end.
    #[inline]
    fn word(self, row: usize) -> u64 {
        let bit = self.offset + row;
        let rest = &self.bytes[bit / 8..];
        let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        (u128::from_le_bytes(bytes) >> (bit % 8)) as u64
    }
}

/// Which rows of up to a [`BATCH`] are left out.
#[derive(Clone, Copy)]
pub struct Mask {
    left_out: [u64; BATCH / 64],
    any: bool,
}

impl Mask {
    pub const NONE: Self = Self { left_out: [0; BATCH / 64], any: false };

    #[inline]
    pub fn any(&self) -> bool {
        self.any
    }

    #[inline]
    pub fn keeps(&self, row: usize) -> bool {
        self.left_out[row / 64 % (BATCH / 64)] >> (row % 64) & 1 == 0
    }

    pub(super) fn leave_out(&mut self, row: usize) {
        self.left_out[row / 64] |= 1 << (row % 64);
        self.any = true;
    }

    /// Leaves out those of the first `len` rows whose bit is not set.
    #[inline]
    pub(super) fn require(&mut self, bits: Bitmap<'_>, len: usize) {
        for (word, row) in self.left_out.iter_mut().zip((0..len).step_by(64)) {
            *word |= !bits.word(row) & u64::MAX >> (row + 64).saturating_sub(len);
            self.any |= *word != 0;
        }
    }

    /// Calls `visit` with each row that is left out, in order.
    #[inline]
    pub fn for_each_left_out(&self, mut visit: impl FnMut(usize)) {
        for (at, mut word) in self.left_out.into_iter().enumerate().filter(|_| self.any) {
            while word != 0 {
                visit(64 * at + word.trailing_zeros() as usize);
                word &= word - 1;
            }
        }
    }
}

/// A bitmap of known length whose bits start set. It allocates when the first is cleared.
pub struct Bits {
    bytes: Option<Vec<u8>>,
    len: usize,
}

impl Bits {
    pub fn all_set(len: usize) -> Self {
        Self { bytes: None, len }
    }

    #[inline]
    pub fn clear(&mut self, row: usize) {
        self.bytes.get_or_insert_with(|| vec![0xff; self.len.div_ceil(8)])[row / 8] &=
            !(1 << (row % 8));
    }

    /// `None` if every bit is set.
    pub fn into_validity(self) -> Option<Vec<u8>> {
        self.bytes
    }

    pub(super) fn pack(values: impl ExactSizeIterator<Item = bool>) -> Vec<u8> {
        let mut bytes = vec![0; values.len().div_ceil(8)];
        values.enumerate().for_each(|(row, value)| bytes[row / 8] |= u8::from(value) << (row % 8));
        bytes
    }
}
