//! The encoding of values as bytes, for keys, lists and saved states.
//!
//! | Type | A value | NULL |
//! |---|---|---|
//! | Number or boolean | The byte 1, then the value in little-endian order | As many zero bytes |
//! | String | Its length plus one as a varint, then its bytes | One zero byte |
//! | List | Its length plus one as a varint, then its items | One zero byte |
//!
//! A reader that knows a value's type can tell where it ends, so values need no separators.

use super::{Array, BitmapBuilder, Column, Primitive, Scalar, Values, with_number};
use crate::aggregate::{
    Fixed,
    codec::{Encode, Varint},
    columns::Type,
};

/// One value of a column, ready to be encoded. Its type must not be opaque.
#[derive(Clone, Copy)]
pub struct Encoded<'c, 'a> {
    pub column: &'c Column<'a>,
    pub data_type: &'c Type,
    pub row: usize,
    /// Whether floats that SQL takes as equal get the same bytes.
    pub canonical: bool,
}

impl Encoded<'_, '_> {
    /// `out` is a trait object because this recurses for lists of lists. A generic closure would
    /// need a new instance of the function at each depth, without end.
    fn encode_list(self, item_type: &Type, mut out: &mut dyn FnMut(&[u8])) {
        let Scalar::List(items) = self.column.get(self.row) else { return out(&[0]) };
        Varint(items.len() + 1).encode(&mut out);
        for row in 0..items.len() {
            let canonical = self.canonical;
            Encoded { column: &items, data_type: item_type, row, canonical }.encode(&mut out);
        }
    }
}

impl Encode for Encoded<'_, '_> {
    #[inline]
    fn size(self) -> usize {
        self.data_type.width().map(|width| 1 + width).unwrap_or_else(|| {
            let mut size = 0;
            self.encode(&mut |bytes| size += bytes.len());
            size
        })
    }

    #[inline]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        // The arrays of 17 bytes hold the leading byte and the widest number, of 16 bytes.
        let Self { column, data_type, row, canonical } = self;
        match (data_type, data_type.width()) {
            (Type::List(item_type), _) => self.encode_list(item_type, out),
            (_, width) if column.is_null(row) => out(&[0; 17][..1 + width.unwrap_or(0)]),
            (_, Some(width)) => {
                let bits = match (data_type, column.bits(row)) {
                    (Type::F32, bits) if canonical => f32::canonical(f32::with_bits(bits)).bits(),
                    (Type::F64, bits) if canonical => f64::canonical(f64::with_bits(bits)).bits(),
                    (_, bits) => bits,
                };
                let mut bytes = [1; 17];
                bytes[1..].copy_from_slice(&bits.to_le_bytes());
                out(&bytes[..1 + width]);
            }
            (_, None) => {
                let string = column.string(row);
                (Varint(string.len() + 1), string).encode(out);
            }
        }
    }
}

/// The values of several columns in one row, one after the other.
#[derive(Clone, Copy)]
pub struct EncodedRow<'c, 'a> {
    pub columns: &'c [Column<'a>],
    pub types: &'c [Type],
    pub row: usize,
    pub canonical: bool,
}

impl<'c, 'a> EncodedRow<'c, 'a> {
    #[inline]
    fn values(self) -> impl Iterator<Item = Encoded<'c, 'a>> {
        let Self { row, canonical, .. } = self;
        (self.columns.iter().zip(self.types)).map(move |(column, data_type)| Encoded {
            column,
            data_type,
            row,
            canonical,
        })
    }
}

impl Encode for EncodedRow<'_, '_> {
    #[inline]
    fn size(self) -> usize {
        self.values().map(Encode::size).sum()
    }

    #[inline]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        self.values().for_each(|value| value.encode(out));
    }
}

/// Removes the length of a string or a list from the front of `bytes`. Returns `None` for a NULL.
#[inline(always)]
fn split_length(bytes: &mut &[u8]) -> Option<usize> {
    let length;
    (length, *bytes) = Varint::split(bytes).expect("a value starts with its length");
    length.checked_sub(1)
}

/// Advances `bytes` past one value.
pub fn skip(data_type: &Type, bytes: &mut &[u8]) {
    let size = match (data_type, data_type.width()) {
        (_, Some(width)) => 1 + width,
        (Type::List(item_type), _) => {
            return (0..split_length(bytes).unwrap_or(0)).for_each(|_| skip(item_type, bytes));
        }
        _ => split_length(bytes).unwrap_or(0),
    };
    *bytes = &bytes[size..];
}

/// Makes an array from the first value of each of `rows`, and advances each past that value.
pub fn decode_each(data_type: &Type, rows: &mut [&[u8]]) -> Array {
    decode(data_type, rows.len(), rows, usize::MAX)
}

/// Makes an array of the `len` values that follow each other in `bytes`.
pub fn decode_all(data_type: &Type, len: usize, bytes: &[u8]) -> Array {
    decode(data_type, len, &mut [bytes], 0)
}

/// Decodes `len` values, each from the front of `sources[row & mask]`. So a `mask` of all ones
/// gives each row its own source, and a `mask` of zero reads every row from the first source.
fn decode(data_type: &Type, len: usize, sources: &mut [&[u8]], mask: usize) -> Array {
    fn numbers<T: Primitive>(len: usize, sources: &mut [&[u8]], mask: usize) -> Array {
        Array::of_numbers((0..len).map(|row| {
            let value;
            (value, sources[row & mask]) = sources[row & mask].split_at(1 + T::SIZE);
            Option::<T>::decode(value)
        }))
    }
    with_number!(
        data_type,
        T => numbers::<T>(len, sources, mask).pack_bools_if(*data_type == Type::Bool),
        _ => match data_type {
            Type::List(item_type) => decode_lists(item_type, len, sources, mask),
            _ => decode_strings(len, sources, mask),
        }
    )
}

fn decode_strings(len: usize, sources: &mut [&[u8]], mask: usize) -> Array {
    /// A string of up to this length is copied together with the bytes after it, in one vector load
    /// and one store. The next string overwrites the excess.
    const PADDED: usize = 16;
    let (mut validity, mut offsets) = (BitmapBuilder::all_set(len), vec![0; len + 1]);
    let (mut data, mut end) = (vec![0; (len + 1) * PADDED], 0);
    for (row, offset) in offsets[1..].iter_mut().enumerate() {
        let mut source = sources[row & mask];
        let length = split_length(&mut source).unwrap_or_else(|| {
            validity.clear(row);
            0
        });
        match (source.first_chunk::<PADDED>(), data[end..].first_chunk_mut()) {
            (Some(padded), Some(room)) if length <= PADDED => *room = *padded,
            _ => {
                data.resize(data.len().max(end + length + PADDED), 0);
                data[end..][..length].copy_from_slice(&source[..length]);
            }
        }
        sources[row & mask] = &source[length..];
        end += length;
        *offset = end as i64;
    }
    data.truncate(end);
    Array::new(Values::Bytes { offsets, data }, validity.into_validity())
}

fn decode_lists(item_type: &Type, len: usize, sources: &mut [&[u8]], mask: usize) -> Array {
    let (mut validity, mut offsets, mut items) = (BitmapBuilder::all_set(len), vec![0], 0);
    let mut encoded = Vec::new();
    for row in 0..len {
        let source = &mut sources[row & mask];
        let length = split_length(source).unwrap_or_else(|| {
            validity.clear(row);
            0
        });
        let contents = *source;
        (0..length).for_each(|_| skip(item_type, source));
        encoded.extend_from_slice(&contents[..contents.len() - source.len()]);
        items += length;
        offsets.push(items as i64);
    }
    let items = Box::new(decode_all(item_type, items, &encoded));
    Array::new(Values::List { offsets, items }, validity.into_validity())
}
