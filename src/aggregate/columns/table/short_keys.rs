//! Packing short keys into two words each, one key column at a time.
//!
//! A short key has its encoded values in the first 15 bytes, padded with zeroes, and its length in
//! the last byte. Such keys are hashed and compared as two words, with no loop over their bytes.

use std::hint::select_unpredictable;

use crate::{
    aggregate::{
        columns::{Column, Type, data::RowMask},
        keys::Packed,
        policy::BATCH,
    },
    hint::with_wide_instructions,
};

/// The most bytes in a short key. This is also the index of the byte that holds its length.
const MAX_SHORT_LEN: usize = Packed::<2>::SHORT;

/// A key of any length, as `(bytes, len)`. The key is `bytes[..len]`. Any bytes after it are
/// padding, which lets the key be read with loads of a fixed size.
pub(super) type PaddedKey<'k> = (&'k [u8], usize);

/// A short key, as the little-endian bytes of the two words of a [`Packed`].
pub(super) type ShortKey = [u8; 16];

/// The form in which an index of `W` words looks up `key`.
#[inline(always)]
pub(super) fn probe<const W: usize>(key: &ShortKey) -> Packed<'_, W> {
    let word = |at: usize| u64::from_le_bytes(key.as_chunks().0[at % 2]);
    match W {
        2 => Packed::from_words(std::array::from_fn(word)),
        _ => Packed::new(&key[..key[MAX_SHORT_LEN].into()]),
    }
}

/// Zero if two keys are the same.
#[inline(always)]
pub(super) fn differences(a: &ShortKey, b: &ShortKey) -> u64 {
    let bits = u128::from_ne_bytes(*a) ^ u128::from_ne_bytes(*b);
    bits as u64 | (bits >> 64) as u64
}

/// Views a short key as a padded one.
#[inline(always)]
pub(super) fn padded(key: &ShortKey) -> PaddedKey<'_> {
    (key, usize::from(key[MAX_SHORT_LEN]) % 16)
}

/// Packs each of `keys` into `short`. Returns false if any key is too long.
pub(super) fn from_padded(keys: &[PaddedKey<'_>], short: &mut [ShortKey]) -> bool {
    for (&(bytes, len), short) in keys.iter().zip(short) {
        if len > MAX_SHORT_LEN {
            return false;
        }
        let [low, high] = Packed::<2>::prefix(bytes, len).words();
        *short = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
    }
    true
}

/// A mask of the first `bytes` bytes of a key. Above [`MAX_SHORT_LEN`] the mask is arbitrary, which
/// does no harm because a key that is too long is discarded.
#[inline(always)]
fn low_bytes(bytes: usize) -> u128 {
    const MASKS: [u128; 16] = {
        let (mut masks, mut bytes) = ([0; 16], 0);
        while bytes < 16 {
            masks[bytes] = (1 << (8 * bytes)) - 1;
            bytes += 1;
        }
        masks
    };
    MASKS[bytes % 16]
}

/// Appends each row's value in `column` to its key. Returns false if any key becomes too long.
///
/// `common_len` is the length of the keys so far, if all have the same, which allows simpler loops.
/// It is updated for the next column.
pub(super) fn pack_column(
    column: &Column<'_>,
    data_type: &Type,
    keys: &mut [ShortKey],
    common_len: &mut Option<usize>,
) -> bool {
    let mut nulls = RowMask::NONE;
    column.mask_nulls(&mut nulls);
    match (data_type.width(), *common_len) {
        (Some(9..), _) => false,
        (Some(width), _) => {
            let words = &mut [0; BATCH][..keys.len()];
            column.widen_keys(words);
            let longest = pack_words(words, width, &nulls, keys, *common_len);
            *common_len = common_len.map(|len| len + 1 + width);
            longest <= MAX_SHORT_LEN
        }
        (None, Some(before))
            if !nulls.any()
                && let Some((data, start, len)) = column.equal_length_strings() =>
        {
            *common_len = Some(before + 1 + len);
            if before + 1 + len <= MAX_SHORT_LEN {
                pack_equal_length_strings(data, start, len, keys, before);
            }
            before + 1 + len <= MAX_SHORT_LEN
        }
        (None, _) => {
            pack_strings(column, &nulls, keys, common_len.take() == Some(0)) <= MAX_SHORT_LEN
        }
    }
}

/// Appends the low `size` bytes of `value`, whose other bytes must be zero. Returns the key's new
/// length. If that is above [`MAX_SHORT_LEN`], the key is garbage and must be discarded.
#[inline(always)]
fn append(key: &mut ShortKey, value: u128, size: usize) -> usize {
    let len = usize::from(key[MAX_SHORT_LEN]);
    let longer = u128::from_le_bytes(*key).wrapping_add((size as u128) << (8 * MAX_SHORT_LEN));
    *key = (longer | value.wrapping_shl(8 * len as u32)).to_le_bytes();
    len + size
}

/// Appends numbers of `width` bytes, and returns the length of the longest key.
fn pack_words(
    words: &mut [u64],
    width: usize,
    nulls: &RowMask,
    keys: &mut [ShortKey],
    common_len: Option<usize>,
) -> usize {
    let bits = low_bytes(width) as u64;
    nulls.for_each_left_out(|row| words[row] = 0);
    let mut longest = 0;
    if common_len == Some(0) {
        longest = 1 + width;
        with_wide_instructions(
            #[inline(always)]
            || {
                for (key, word) in keys.iter_mut().zip(words.iter().map(|word| word & bits)) {
                    let halves = [word << 8 | 1, word >> 56 | (1 + width as u64) << 56];
                    key.as_chunks_mut().0.copy_from_slice(&halves.map(u64::to_le_bytes));
                }
            },
        );
    } else {
        with_wide_instructions(
            #[inline(always)]
            || {
                for (key, word) in keys.iter_mut().zip(words) {
                    longest =
                        longest.max(append(key, u128::from(*word & bits) << 8 | 1, 1 + width));
                }
            },
        );
    }
    if longest <= MAX_SHORT_LEN {
        // Each NULL was packed as the number zero. Clear its first byte, which marks it as a value.
        nulls.for_each_left_out(|row| {
            keys[row][usize::from(keys[row][MAX_SHORT_LEN]) - 1 - width] = 0
        });
    }
    longest
}

/// Appends strings, and returns the length of the longest key. `first` says that the keys are still
/// empty, so that the strings need not be shifted into place.
fn pack_strings(column: &Column<'_>, nulls: &RowMask, keys: &mut [ShortKey], first: bool) -> usize {
    #[inline(always)]
    fn encoded(bytes: &[u8], len: usize) -> u128 {
        #[inline(never)]
        fn near_the_end(bytes: &[u8]) -> u128 {
            let [low, high] = Packed::<2>::new(bytes).words();
            u128::from(high) << 64 | u128::from(low)
        }
        let padded = bytes.first_chunk().map(|&padded| u128::from_le_bytes(padded));
        (padded.unwrap_or_else(|| near_the_end(bytes)) & low_bytes(len)) << 8 | (len as u128 + 1)
    }

    let mut longest = 0;
    if first {
        column.for_each_string(
            keys.iter_mut(),
            #[inline(always)]
            |key, bytes, len| {
                longest = longest.max(1 + len);
                *key =
                    (encoded(bytes, len) | (len as u128 + 1) << (8 * MAX_SHORT_LEN)).to_le_bytes();
            },
        );
        nulls.for_each_left_out(|row| keys[row] = (1u128 << (8 * MAX_SHORT_LEN)).to_le_bytes());
        return longest;
    }
    with_wide_instructions(
        #[inline(always)]
        || {
            column.for_each_string(
                keys.iter_mut().enumerate(),
                #[inline(always)]
                |(row, key), bytes, len| {
                    let (kept, value) = (nulls.keeps(row), encoded(bytes, len));
                    let (value, size) = select_unpredictable(kept, (value, 1 + len), (0, 1));
                    longest = longest.max(append(key, value, size));
                },
            );
        },
    );
    longest
}

/// Appends strings of `len` bytes, which lie end to end in `data` from `start`, to keys that all
/// have `before` bytes. Each load starts `before + 1` bytes before its string, which puts the
/// string at the right position in the key with no shift.
fn pack_equal_length_strings(
    data: &[u8],
    start: usize,
    len: usize,
    keys: &mut [ShortKey],
    before: usize,
) {
    #[inline(always)]
    fn append(key: &mut ShortKey, loaded: ShortKey, [new, marks]: [ShortKey; 2]) {
        let mut longer = *key;
        for byte in 0..16 {
            longer[byte] ^= loaded[byte] & new[byte] ^ marks[byte];
        }
        *key = longer;
    }
    /// How many strings share one bounds check. More save checks, but need a longer window of
    /// `data`, and so leave more strings at its end to be copied.
    const UNROLL: usize = 4;
    let (lead, after) = (before + 1, before + 1 + len);
    // A mask of the bytes that the string takes in the key.
    let new = low_bytes(after) ^ low_bytes(lead);
    // XOR with `marks` writes the string's length prefix, and changes the key's length to `after`.
    let marks =
        (len as u128 + 1) << (8 * before) | ((before ^ after) as u128) << (8 * MAX_SHORT_LEN);
    let bits = [new, marks].map(u128::to_le_bytes);
    // Near the ends of `data` such a load would be out of bounds, so those strings are copied.
    let append_copies = |keys: &mut [ShortKey], first: usize| {
        for (key, string) in keys.iter_mut().zip(data[start + first * len..].chunks(len)) {
            let mut loaded = [0; 16];
            loaded[lead..after].copy_from_slice(string);
            append(key, loaded, bits);
        }
    };

    let mut done = lead.saturating_sub(start).div_ceil(len).min(keys.len());
    append_copies(&mut keys[..done], 0);
    let ahead = data.get((start + done * len).wrapping_sub(lead)..).unwrap_or_default();
    let steps = keys[done..].as_chunks_mut::<UNROLL>().0;
    done += with_wide_instructions(
        #[inline(always)]
        || {
            let (count, len, bits, mut ahead) = (steps.len(), len % 16, bits, ahead);
            for (number, step) in steps.iter_mut().enumerate() {
                let Some(window) = ahead.first_chunk::<{ 16 * UNROLL }>() else { return number };
                for (nth, key) in step.iter_mut().enumerate() {
                    append(key, *window[nth * len..].first_chunk().expect("it has room"), bits);
                }
                ahead = &ahead[UNROLL * len..];
            }
            count
        },
    ) * UNROLL;
    append_copies(&mut keys[done..], done);
}
