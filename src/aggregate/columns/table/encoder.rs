//! Encoding the keys of a slice as byte strings, one key column at a time.
//!
//! A key is the [encoding](super::super::data::encoding) of its values, one after the other. If
//! every key is short, each is packed in two words. Otherwise the keys are written to a buffer.

use std::ops::Range;

use allocator_api2::vec::Vec;

use super::short_keys::{PaddedKey, ShortKey, pack_column};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        codec::{Encode, Varint},
        columns::{Column, Type, data::RowMask},
        policy::BATCH,
    },
};

/// The most keys that are written to the buffer at a time. More keys overlap more cache misses in
/// the lookup that follows, and take more stack.
pub(super) const BUFFERED_KEYS: usize = 128;
/// The most bytes that the buffered keys take, unless a single key is longer. A larger buffer fits
/// more long keys at a time, but takes level 1 cache, and memory from groups.
const BUFFER_BYTES: usize = 12 << 10;
/// A small buffer is allocated this many times as large as needed, and an oversized one is kept
/// while it is at most this many times too large. More slack reallocates less often, and takes
/// memory from groups.
const BUFFER_SLACK: usize = 2;
/// The spare bytes after each key in the buffer. They let a value of up to this size be copied with
/// one vector load and one store, without overwriting the next key.
const PADDING: usize = 16;
/// For how many slices packing is not tried after a key was too long. A longer pause wastes fewer
/// attempts on long keys, but is slower to notice that keys are short again.
const SLICES_AFTER_LONG_KEY: u8 = 32;

pub(super) struct KeyEncoder {
    buffer: Vec<u8, Shared>,
    slices_until_packing: u8,
}

impl KeyEncoder {
    pub(super) fn new(context: &Shared) -> Self {
        Self { buffer: Vec::new_in(context.clone()), slices_until_packing: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Packs the key of each row into `room`. Returns `None` if a key is too long, or if one was in
    /// a recent slice.
    pub(super) fn pack<'k>(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        room: &'k mut Option<[ShortKey; BATCH]>,
        rows: usize,
    ) -> Option<&'k mut [ShortKey]> {
        if self.slices_until_packing > 0 {
            self.slices_until_packing -= 1;
            return None;
        }
        let (keys, mut common_len) = (&mut room.insert([[0; _]; _])[..rows], Some(0));
        for (column, data_type) in columns.iter().zip(types) {
            if !pack_column(column, data_type, keys, &mut common_len) {
                self.slices_until_packing = SLICES_AFTER_LONG_KEY;
                return None;
            }
        }
        Some(keys)
    }

    /// Writes one key to the buffer, and returns its bytes.
    pub(super) fn write_one(&mut self, key: impl Encode) -> Result<&[u8], OutOfMemory> {
        let size = key.size();
        self.make_room(size)?;
        key.copy_to(&mut self.buffer[..size]);
        Ok(&self.buffer[..size])
    }

    /// Makes the buffer at least `size` bytes long. A buffer that grew for a very long key is
    /// shrunk again, because it would take memory from groups.
    fn make_room(&mut self, size: usize) -> Result<(), OutOfMemory> {
        let len = self.buffer.len();
        if len < size || (len > BUFFER_BYTES && len > BUFFER_SLACK * size) {
            self.buffer = Vec::new_in(self.buffer.allocator().clone());
            let size =
                if size < BUFFER_BYTES { (BUFFER_SLACK * size).min(BUFFER_BYTES) } else { size };
            self.buffer.try_reserve_exact(size)?;
            self.buffer.resize(size, 0);
        }
        Ok(())
    }

    /// Writes the keys of the first of `rows` to the buffer: as many as fit, and at least one.
    /// Returns the part of `keys` that now points to them.
    pub(super) fn write<'k, 'o>(
        &'k mut self,
        columns: &[Column<'_>],
        types: &[Type],
        rows: Range<usize>,
        keys: &'o mut [PaddedKey<'k>; BUFFERED_KEYS],
    ) -> Result<&'o [PaddedKey<'k>], OutOfMemory> {
        let (first, most) = (rows.start, rows.len().min(BUFFERED_KEYS));
        // Each key takes `fixed` bytes, plus its entry in `sizes` for strings of varying length.
        let (mut fixed, mut sizes) = (PADDING, [0; BUFFERED_KEYS]);
        for (column, data_type) in columns.iter().zip(types) {
            let column = column.slice(first..first + most);
            match (data_type.width(), column.equal_length_strings()) {
                (Some(width), _) => fixed += 1 + width,
                (_, Some((.., len))) => fixed += Varint(len + 1).size() + len,
                _ => column.for_each_string(sizes.iter_mut(), |size, _, len| {
                    *size += Varint(len + 1).size() + len;
                }),
            }
        }
        let (mut starts, mut count, mut total) = ([0; BUFFERED_KEYS], 0, 0);
        while count < most && (count == 0 || total + fixed + sizes[count] <= BUFFER_BYTES) {
            (starts[count], total, count) = (total, total + fixed + sizes[count], count + 1);
        }
        self.make_room(total)?;

        let mut ends = starts;
        for (column, data_type) in columns.iter().zip(types) {
            let column = column.slice(first..first + count);
            write_column(&column, data_type, &mut self.buffer, &mut ends[..count]);
        }
        for (key, (&start, &end)) in keys[..count].iter_mut().zip(starts.iter().zip(&ends)) {
            *key = (&self.buffer[start..], end - start);
        }
        Ok(&keys[..count])
    }
}

/// Writes each row's value to `out` at the row's offset in `ends`, and advances that offset.
fn write_column(column: &Column<'_>, data_type: &Type, out: &mut [u8], ends: &mut [usize]) {
    let mut nulls = RowMask::NONE;
    column.mask_nulls(&mut nulls);
    match data_type.width() {
        Some(width @ ..=8) => {
            // Each value is stored as 9 bytes, the leading byte and a whole word, whatever its
            // width. The excess is overwritten by the next column, or lands in the key's padding.
            let words = &mut [0; BUFFERED_KEYS][..ends.len()];
            column.widen_keys(words);
            for (end, word) in ends.iter_mut().zip(words) {
                let target = &mut out[*end..*end + 9];
                target[0] = 1;
                target[1..].copy_from_slice(&word.to_le_bytes());
                *end += 1 + width;
            }
            nulls.for_each_left_out(|row| out[ends[row] - 1 - width..][..9].fill(0));
        }
        Some(width) => {
            for (row, end) in ends.iter_mut().enumerate() {
                let bits = if nulls.keeps(row) { column.bits(row) } else { 0 };
                out[*end] = nulls.keeps(row).into();
                out[*end + 1..][..width].copy_from_slice(&bits.to_le_bytes());
                *end += 1 + width;
            }
        }
        None => column.for_each_string(
            ends.iter_mut().enumerate(),
            #[inline(always)]
            |(row, end), bytes, len| {
                let (mark, len) = if nulls.keeps(row) { (len + 1, len) } else { (0, 0) };
                match bytes.first_chunk::<PADDING>() {
                    Some(padded) if len <= PADDING => {
                        let target = &mut out[*end..*end + 1 + PADDING];
                        target[0] = mark as u8;
                        target[1..].copy_from_slice(padded);
                        *end += 1 + len;
                    }
                    _ => *end += write_string(mark, &bytes[..len], &mut out[*end..]),
                }
            },
        ),
    }
}

#[inline(never)]
fn write_string(mark: usize, string: &[u8], out: &mut [u8]) -> usize {
    let value = (Varint(mark), string);
    value.copy_to(&mut out[..value.size()]);
    value.size()
}
