//! Columns that own their values.

use std::any::Any;

use super::BitmapBuilder;

/// Rows of output: an array for each key, and then those of the aggregates, in the query's order.
///
/// A batch belongs to the caller. Its vectors come from the global allocator, so that Arrow can
/// take them over, and are not charged to the operator.
#[derive(Debug)]
pub struct Batch {
    pub(in super::super) columns: Vec<Array>,
    pub(in super::super) len: usize,
}

impl Batch {
    /// How many rows it has.
    #[must_use]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no rows.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The batch's arrays. A batch with no rows still has all of them.
    #[must_use]
    pub fn columns(&self) -> &[Array] {
        &self.columns
    }

    /// Takes its arrays, whose vectors [`Array::into_parts`] then gives.
    #[must_use]
    pub fn into_columns(self) -> Vec<Array> {
        self.columns
    }
}

/// The values of one column, and which of them are NULL.
///
/// ```
/// use memctx::aggregate::columns::{Array, Scalar, Values};
///
/// let names: Array = [Some("Oslo".as_bytes()), None].into_iter().collect();
/// assert_eq!([names.get(0), names.get(1)], [Scalar::Bytes(b"Oslo"), Scalar::Null]);
///
/// let array: Array = [Some(7i64), None].into_iter().collect();
/// assert_eq!(array.get(1), Scalar::Null);
/// let (Values::I64(values), Some(validity)) = array.into_parts() else { unreachable!() };
/// assert_eq!((values[0], validity[0] & 0b11), (7, 0b01));
/// ```
#[derive(Debug)]
pub struct Array {
    values: Values,
    validity: Option<Vec<u8>>,
}

/// The values of an [`Array`], in Arrow's layouts.
#[derive(Debug)]
#[non_exhaustive]
pub enum Values {
    /// Booleans.
    Bool {
        /// A bit for each row, as in a [`Bitmap`](super::Bitmap).
        bits: Vec<u8>,
        /// How many rows there are.
        len: usize,
    },
    /// `i8`s.
    I8(Vec<i8>),
    /// `i16`s.
    I16(Vec<i16>),
    /// `i32`s.
    I32(Vec<i32>),
    /// `i64`s.
    I64(Vec<i64>),
    /// `i128`s.
    I128(Vec<i128>),
    /// `u8`s.
    U8(Vec<u8>),
    /// `u16`s.
    U16(Vec<u16>),
    /// `u32`s.
    U32(Vec<u32>),
    /// `u64`s.
    U64(Vec<u64>),
    /// `u128`s.
    U128(Vec<u128>),
    /// `f32`s.
    F32(Vec<f32>),
    /// `f64`s.
    F64(Vec<f64>),
    /// Strings, as in [`Column::large_bytes`](super::Column::large_bytes).
    Bytes {
        /// The offset at which each row starts, and then the offset at which the last row ends.
        offsets: Vec<i64>,
        /// Their bytes.
        data: Vec<u8>,
    },
    /// Lists, as in [`Column::large_lists`](super::Column::large_lists).
    List {
        /// The offset at which each row starts, and then the offset at which the last row ends.
        offsets: Vec<i64>,
        /// Their items.
        items: Box<Array>,
    },
    /// Whatever a [`Custom`](super::super::Custom) function gives, such as an Arrow array.
    Opaque {
        /// All the rows.
        value: Box<dyn Any + Send + Sync>,
        /// How many there are.
        len: usize,
    },
}

impl Array {
    /// Makes an array, in which a row is NULL if `validity` has its bit clear.
    #[must_use]
    pub fn new(values: Values, validity: Option<Vec<u8>>) -> Self {
        Self { values, validity }
    }

    /// The array's values. The value in a NULL row means nothing.
    #[must_use]
    pub fn values(&self) -> &Values {
        &self.values
    }

    /// A bit for each row, which is clear for a NULL. An operator gives `None` if there is no NULL.
    #[must_use]
    pub fn validity(&self) -> Option<&[u8]> {
        self.validity.as_deref()
    }

    /// Takes its values and its validity.
    #[must_use]
    pub fn into_parts(self) -> (Values, Option<Vec<u8>>) {
        (self.values, self.validity)
    }

    /// If `is_bool`, converts an array of bytes into an array of booleans. The operator handles
    /// booleans as bytes until they are given out.
    pub(in super::super) fn pack_bools_if(mut self, is_bool: bool) -> Self {
        if let (true, Values::U8(bytes)) = (is_bool, &self.values) {
            let bits = BitmapBuilder::pack(bytes.iter().map(|&byte| byte != 0));
            self.values = Values::Bool { bits, len: bytes.len() };
        }
        self
    }
}

impl<'a> FromIterator<Option<&'a [u8]>> for Array {
    fn from_iter<I: IntoIterator<Item = Option<&'a [u8]>>>(strings: I) -> Self {
        let (mut offsets, mut data, mut present) = (vec![0], Vec::new(), Vec::new());
        for string in strings {
            data.extend_from_slice(string.unwrap_or_default());
            offsets.push(data.len() as i64);
            present.push(string.is_some());
        }
        let validity = present.contains(&false).then(|| BitmapBuilder::pack(present.into_iter()));
        Self::new(Values::Bytes { offsets, data }, validity)
    }
}
