//! A borrowed column, and the ways to read it.

use std::{
    any::Any,
    ops::{Range, Sub},
};

use super::{Array, Bitmap, Native, Primitive, RowMask, Values, numbers::Numbers};
use crate::aggregate::{columns::Type, policy::BATCH};

/// The values of one column for some rows, borrowed in one of Arrow's layouts.
///
/// Making a column checks nothing. An operator checks each column that it is given, and refuses a
/// bad one with [`Invalid`](super::super::Invalid). A column's layout may differ from batch to
/// batch.
///
/// ```
/// use memctx::aggregate::columns::{Bitmap, Column, Scalar};
///
/// let names = Column::bytes(&[0, 4, 8], b"OsloRome");
/// let cities = Column::dictionary(&[1u8, 0, 1], &names).with_validity(Bitmap::new(&[0b011], 0));
/// assert_eq!(cities.get(0), Scalar::Bytes(b"Rome"));
/// assert_eq!(cities.get(2), Scalar::Null);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Column<'a> {
    pub(in super::super) data: Data<'a>,
    pub(super) validity: Option<Bitmap<'a>>,
    len: usize,
}

/// The values of a column in each supported layout. The constructors of [`Column`] describe them.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    Numbers(Numbers<'a>),
    Bools(Bitmap<'a>),
    Bytes(Offsets<'a>, &'a [u8]),
    Views(&'a [[u8; 16]], &'a [&'a [u8]]),
    Strs(&'a [&'a str]),
    Dictionary(Numbers<'a>, &'a Column<'a>),
    Lists(Offsets<'a>, ListItems<'a>),
    /// The caller's value, and the row within it at which this column starts.
    Opaque(&'a (dyn Any + Send + Sync), usize),
}

/// The offset at which each row starts, followed by the offset at which the last row ends.
#[derive(Clone, Copy, Debug)]
pub enum Offsets<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl Offsets<'_> {
    fn rows(self) -> usize {
        match self {
            Self::Narrow(offsets) => offsets.len().saturating_sub(1),
            Self::Wide(offsets) => offsets.len().saturating_sub(1),
        }
    }

    #[inline]
    pub(super) fn range(self, row: usize) -> Range<usize> {
        match self {
            Self::Narrow(offsets) => offsets[row] as usize..offsets[row + 1] as usize,
            Self::Wide(offsets) => offsets[row] as usize..offsets[row + 1] as usize,
        }
    }

    #[inline]
    fn slice(self, rows: Range<usize>) -> Self {
        match self {
            _ if rows.is_empty() => Self::Narrow(&[]),
            Self::Narrow(offsets) => Self::Narrow(&offsets[rows.start..=rows.end]),
            Self::Wide(offsets) => Self::Wide(&offsets[rows.start..=rows.end]),
        }
    }
}

/// The items that the offsets of a column of lists point into. An [`Array`] of lists has no
/// `Column` of its items to lend, so it lends the array that holds them.
#[derive(Clone, Copy, Debug)]
pub enum ListItems<'a> {
    Column(&'a Column<'a>),
    Array(&'a Array),
}

impl<'a> ListItems<'a> {
    pub(super) fn column(self) -> Column<'a> {
        match self {
            Self::Column(column) => *column,
            Self::Array(array) => array.as_column(),
        }
    }
}

/// One value of a column, widened to the largest type of its kind.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar<'a> {
    /// NULL.
    Null,
    /// A boolean.
    Bool(bool),
    /// A signed integer.
    Int(i128),
    /// An unsigned integer.
    UInt(u128),
    /// A float.
    Float(f64),
    /// Text or bytes.
    Bytes(&'a [u8]),
    /// The items of a list.
    List(Column<'a>),
    /// A row of an opaque column.
    Opaque,
}

impl<'a> Numbers<'a> {
    pub fn scalar(self, row: usize) -> Scalar<'a> {
        match self {
            Self::I8(values) => Scalar::Int(values[row].into()),
            Self::I16(values) => Scalar::Int(values[row].into()),
            Self::I32(values) => Scalar::Int(values[row].into()),
            Self::I64(values) => Scalar::Int(values[row].into()),
            Self::I128(values) => Scalar::Int(values[row]),
            Self::U8(values) => Scalar::UInt(values[row].into()),
            Self::U16(values) => Scalar::UInt(values[row].into()),
            Self::U32(values) => Scalar::UInt(values[row].into()),
            Self::U64(values) => Scalar::UInt(values[row].into()),
            Self::U128(values) => Scalar::UInt(values[row]),
            Self::F32(values) => Scalar::Float(values[row].into()),
            Self::F64(values) => Scalar::Float(values[row]),
        }
    }
}

/// The longest string that Arrow stores inside its view, rather than in a buffer.
const INLINE_VIEW: usize = 12;

impl<'a> Column<'a> {
    pub(super) fn of(data: Data<'a>, len: usize) -> Self {
        Self { data, validity: None, len }
    }

    /// Numbers of one width.
    #[must_use]
    pub fn new<T: Native>(values: &'a [T]) -> Self {
        Self::of(Data::Numbers(T::wrap(values)), values.len())
    }

    /// `len` booleans.
    #[must_use]
    pub fn bools(bits: Bitmap<'a>, len: usize) -> Self {
        Self::of(Data::Bools(bits), len)
    }

    /// Strings, of which row `i` is `data[offsets[i]..offsets[i + 1]]`: Arrow's `Utf8` and
    /// `Binary`.
    #[must_use]
    pub fn bytes(offsets: &'a [i32], data: &'a [u8]) -> Self {
        let offsets = Offsets::Narrow(offsets);
        Self::of(Data::Bytes(offsets, data), offsets.rows())
    }

    /// As [`bytes`](Self::bytes), for Arrow's `LargeUtf8` and `LargeBinary`.
    #[must_use]
    pub fn large_bytes(offsets: &'a [i64], data: &'a [u8]) -> Self {
        let offsets = Offsets::Wide(offsets);
        Self::of(Data::Bytes(offsets, data), offsets.rows())
    }

    /// Strings as Arrow's `Utf8View` and `BinaryView` hold them.
    ///
    /// A view is a length and then up to 12 bytes, or else a length, a prefix, the number of one of
    /// `buffers` and an offset in it. Each number is 32 bits, little-endian.
    #[must_use]
    pub fn views(views: &'a [[u8; 16]], buffers: &'a [&'a [u8]]) -> Self {
        Self::of(Data::Views(views, buffers), views.len())
    }

    /// Strings, for a caller that has no Arrow.
    #[must_use]
    pub fn strs(values: &'a [&'a str]) -> Self {
        Self::of(Data::Strs(values), values.len())
    }

    /// A dictionary-encoded column, whose row `i` is row `codes[i]` of `values`. It has the type of
    /// `values`.
    #[must_use]
    pub fn dictionary<T: Native>(codes: &'a [T], values: &'a Column<'a>) -> Self {
        Self::of(Data::Dictionary(T::wrap(codes), values), codes.len())
    }

    /// Lists, of which row `i` has the rows `offsets[i]..offsets[i + 1]` of `items`.
    #[must_use]
    pub fn lists(offsets: &'a [i32], items: &'a Column<'a>) -> Self {
        Self::of_lists(Offsets::Narrow(offsets), ListItems::Column(items))
    }

    /// As [`lists`](Self::lists), for Arrow's `LargeList`.
    #[must_use]
    pub fn large_lists(offsets: &'a [i64], items: &'a Column<'a>) -> Self {
        Self::of_lists(Offsets::Wide(offsets), ListItems::Column(items))
    }

    pub(super) fn of_lists(offsets: Offsets<'a>, items: ListItems<'a>) -> Self {
        Self::of(Data::Lists(offsets, items), offsets.rows())
    }

    /// `len` rows of anything, such as an Arrow array, for a [`Custom`](super::super::Custom)
    /// function.
    ///
    /// An opaque column can also give a batch its length when the query reads no column, as with
    /// `count(*)` alone.
    #[must_use]
    pub fn opaque(value: &'a (dyn Any + Send + Sync), len: usize) -> Self {
        Self::of(Data::Opaque(value, 0), len)
    }

    /// Makes each row NULL whose bit in `validity` is clear. The values, views and codes of NULL
    /// rows may be anything.
    #[must_use]
    pub fn with_validity(self, validity: impl Into<Option<Bitmap<'a>>>) -> Self {
        Self { validity: validity.into(), ..self }
    }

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

    /// The type of its values.
    #[must_use]
    pub fn data_type(&self) -> Type {
        match self.data {
            Data::Numbers(numbers) => numbers.data_type(),
            Data::Bools(_) => Type::Bool,
            Data::Bytes(..) | Data::Views(..) | Data::Strs(_) => Type::Bytes,
            Data::Dictionary(_, values) => values.data_type(),
            Data::Lists(_, items) => Type::List(Box::new(items.column().data_type())),
            Data::Opaque(..) => Type::Opaque,
        }
    }

    /// The column cut to `rows`. No values are copied.
    ///
    /// # Panics
    ///
    /// If `rows` is not a range of the column's rows.
    #[must_use]
    #[inline]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.len, "the column has no such rows");
        let (start, len) = (rows.start, rows.len());
        let data = match self.data {
            Data::Numbers(numbers) => Data::Numbers(numbers.slice(rows)),
            Data::Bools(bits) => Data::Bools(bits.skip(start)),
            Data::Bytes(offsets, data) => Data::Bytes(offsets.slice(rows), data),
            Data::Views(views, buffers) => Data::Views(&views[rows], buffers),
            Data::Strs(values) => Data::Strs(&values[rows]),
            Data::Dictionary(codes, values) => Data::Dictionary(codes.slice(rows), values),
            Data::Lists(offsets, items) => Data::Lists(offsets.slice(rows), items),
            Data::Opaque(value, first) => Data::Opaque(value, first + start),
        };
        Self { data, validity: self.validity.map(|bits| bits.skip(start)), len }
    }

    /// The value in a row.
    ///
    /// # Panics
    ///
    /// If there is no such row. May panic if the column is not valid.
    #[must_use]
    pub fn get(&self, row: usize) -> Scalar<'a> {
        assert!(row < self.len, "the column has no such row");
        match self.data {
            _ if self.is_null(row) => Scalar::Null,
            Data::Numbers(numbers) => numbers.scalar(row),
            Data::Bools(bits) => Scalar::Bool(bits.get(row)),
            Data::Bytes(..) | Data::Views(..) | Data::Strs(_) => Scalar::Bytes(self.string(row)),
            Data::Dictionary(codes, values) => values.get(codes.code(row)),
            Data::Lists(offsets, items) => Scalar::List(items.column().slice(offsets.range(row))),
            Data::Opaque(..) => Scalar::Opaque,
        }
    }

    /// Whether a row is NULL.
    ///
    /// # Panics
    ///
    /// May panic if there is no such row, or if the column is not valid.
    #[must_use]
    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.validity.is_some_and(|bits| !bits.get(row))
            || matches!(self.data, Data::Dictionary(codes, values) if values.is_null(codes.code(row)))
    }

    /// The slice of numbers, if the column was made by [`new`](Self::new) from numbers of type `T`.
    #[must_use]
    #[inline]
    pub fn as_slice<T: Native>(&self) -> Option<&'a [T]> {
        self.plain()
    }

    /// What [`opaque`](Self::opaque) was given, and which of its rows this column has.
    #[must_use]
    pub fn as_opaque<T: Any>(&self) -> Option<(&'a T, Range<usize>)> {
        let Data::Opaque(value, first) = self.data else { return None };
        Some((value.downcast_ref()?, first..first + self.len))
    }
}

/// These methods read a column that has been checked. For a NULL row they give an arbitrary value
/// of the right type.
impl<'a> Column<'a> {
    /// The values, if they are laid out as a plain slice of `T`.
    #[inline]
    pub(super) fn plain<T: Primitive>(&self) -> Option<&'a [T]> {
        if let Data::Numbers(numbers) = self.data { T::unwrap(numbers) } else { None }
    }

    /// The bits of a number or a boolean.
    #[inline(never)]
    pub(in super::super) fn bits(&self, row: usize) -> u128 {
        match self.data {
            Data::Numbers(numbers) => numbers.bits(row),
            Data::Bools(bits) => bits.get(row).into(),
            Data::Dictionary(codes, values) if !self.is_null(row) => values.bits(codes.code(row)),
            _ => 0,
        }
    }

    /// The column's numbers, of which there are at most a [`BATCH`], as a slice. A column in
    /// another layout is first copied into `unpacked`.
    #[inline(always)]
    pub(in super::super) fn numbers<'s, T: Primitive>(
        &'s self,
        unpacked: &'s mut Option<[T; BATCH]>,
    ) -> &'s [T] {
        #[inline(never)]
        fn unpack<'s, T: Primitive>(
            column: &Column<'_>,
            to: &'s mut Option<[T; BATCH]>,
        ) -> &'s [T] {
            let values = &mut to.insert([T::default(); BATCH])[..column.len];
            values.iter_mut().zip(0..).for_each(|(to, row)| *to = T::with_bits(column.bits(row)));
            values
        }
        self.plain().unwrap_or_else(|| unpack(self, unpacked))
    }

    #[inline]
    pub(in super::super) fn string(&self, row: usize) -> &'a [u8] {
        match self.data {
            Data::Bytes(offsets, data) => &data[offsets.range(row)],
            Data::Views(views, buffers) => {
                view(views, buffers, row).map_or(&[], |(bytes, len)| &bytes[..len])
            }
            Data::Strs(values) => values[row].as_bytes(),
            Data::Dictionary(codes, values) if !self.is_null(row) => values.string(codes.code(row)),
            _ => &[],
        }
    }

    /// Calls `visit(target, bytes, len)` for each row, with the next of `targets`. The row's string
    /// is `bytes[..len]`. `bytes` may go on past the string, which lets the caller read a short
    /// string with a load of fixed size.
    #[inline(always)]
    pub(in super::super) fn for_each_string<T>(
        &self,
        targets: impl Iterator<Item = T>,
        mut visit: impl FnMut(T, &'a [u8], usize),
    ) {
        macro_rules! by_offsets {
            ($offsets:expr, $data:expr) => {
                for (target, &[start, end]) in targets.zip($offsets.array_windows()) {
                    visit(target, &$data[start as usize..], (end - start) as usize);
                }
            };
        }
        match self.data {
            Data::Bytes(Offsets::Narrow(offsets), data) => by_offsets!(offsets, data),
            Data::Bytes(Offsets::Wide(offsets), data) => by_offsets!(offsets, data),
            Data::Views(views, buffers) => targets.zip(0..views.len()).for_each(|(target, row)| {
                let (bytes, len) = view(views, buffers, row).unwrap_or_default();
                visit(target, bytes, len);
            }),
            _ => targets.zip(0..self.len).for_each(|(target, row)| {
                let string = self.string(row);
                visit(target, string, string.len());
            }),
        }
    }

    /// If the strings lie end to end and all have the same non-zero length, returns the buffer that
    /// holds them, the offset of the first, and that length.
    pub(in super::super) fn equal_length_strings(&self) -> Option<(&'a [u8], usize, usize)> {
        fn spacing<T: Copy + Eq + Sub<Output = T> + Into<i64>>(at: &[T]) -> Option<(i64, i64)> {
            let len = *at.get(1)? - at[0];
            // Comparing the total length rules out most other columns at once. The loop has no
            // early exit, so that it is compiled to vector instructions.
            let total = (at[at.len() - 1] - at[0]).into();
            let pairs = at.iter().zip(&at[1..]);
            (total == len.into() * (at.len() as i64 - 1)
                && pairs.fold(true, |even, (&start, &end)| even & (end - start == len)))
            .then(|| (at[0].into(), len.into()))
        }
        let Data::Bytes(offsets, data) = self.data else { return None };
        let (start, len) = match offsets {
            Offsets::Narrow(offsets) => spacing(offsets)?,
            Offsets::Wide(offsets) => spacing(offsets)?,
        };
        (len > 0).then_some((data, start as usize, len as usize))
    }

    /// The address and the size in bytes of the values, or a size of zero if they are not
    /// contiguous. This is only for prefetching, so it may be called on rows that have not been
    /// checked.
    pub(in super::super) fn memory(&self) -> (*const u8, usize) {
        match self.data {
            Data::Numbers(numbers) | Data::Dictionary(numbers, _) => numbers.memory(),
            Data::Bytes(offsets, data) if self.len > 0 => {
                let (start, end) = (offsets.range(0).start, offsets.range(self.len - 1).end);
                (data.as_ptr().wrapping_add(start), end.saturating_sub(start))
            }
            Data::Views(views, _) => (views.as_ptr().cast(), size_of_val(views)),
            _ => (std::ptr::null(), 0),
        }
    }

    /// The total length of the column's strings, or zero for a column of another type.
    pub(in super::super) fn string_bytes(&self) -> usize {
        let mut bytes = 0;
        if self.data_type() == Type::Bytes {
            self.for_each_string(0..self.len, |_, _, len| bytes += len);
        }
        bytes
    }

    /// Calls `visit` with this column and `row` or, if the row is a list, with each item of the
    /// list.
    #[inline]
    pub(in super::super) fn for_each_value(&self, row: usize, mut visit: impl FnMut(&Self, usize)) {
        match matches!(self.data, Data::Lists(..) | Data::Dictionary(..)).then(|| self.get(row)) {
            Some(Scalar::List(items)) => (0..items.len()).for_each(|item| visit(&items, item)),
            _ => visit(self, row),
        }
    }

    /// The same rows and validity, with other values.
    pub(in super::super) fn with_data(&self, data: Data<'a>) -> Self {
        Self { data, ..*self }
    }

    /// Marks the NULL rows as left out in `mask`. The column has at most a [`BATCH`] of rows.
    #[inline]
    pub(in super::super) fn mask_nulls(&self, mask: &mut RowMask) {
        self.mask_nulls_of(0..self.len, mask);
    }

    /// Does what `self.slice(rows).mask_nulls(mask)` does, without the cost of slicing the column.
    #[inline]
    pub(in super::super) fn mask_nulls_of(&self, rows: Range<usize>, mask: &mut RowMask) {
        if let Some(bits) = self.validity {
            mask.require(bits.skip(rows.start), rows.len());
        }
        if let Data::Dictionary(_, values) = self.data
            && (values.validity.is_some() || matches!(values.data, Data::Dictionary(..)))
        {
            let nulls = rows.enumerate().filter(|&(_, row)| self.is_null(row));
            nulls.for_each(|(nth, _)| mask.leave_out(nth));
        }
    }

    /// Leaves out of `mask` each row in which this column of booleans is not true.
    pub(in super::super) fn mask_unless_true(&self, mask: &mut RowMask) {
        self.mask_nulls(mask);
        match self.data {
            Data::Bools(bits) => mask.require(bits, self.len),
            _ => {
                (0..self.len).filter(|&row| self.bits(row) == 0).for_each(|row| mask.leave_out(row))
            }
        }
    }
}

/// Returns the bytes from the start of a row's string to the end of the memory that holds it, and
/// the string's length. Returns `None` if the view points outside `buffers`.
#[inline(always)]
pub(super) fn view<'a>(
    views: &'a [[u8; 16]],
    buffers: &[&'a [u8]],
    row: usize,
) -> Option<(&'a [u8], usize)> {
    let field = |at: usize| u32::from_le_bytes(views[row].as_chunks().0[at]) as usize;
    let len = field(0);
    if len <= INLINE_VIEW {
        return Some((&views.as_flattened()[16 * row + 4..], len));
    }
    let bytes = buffers.get(field(2))?.get(field(3)..)?;
    (len <= bytes.len()).then_some((bytes, len))
}

/// Columns are equal if their values are, whatever their layouts.
impl PartialEq for Column<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.len == other.len && (0..self.len).all(|row| self.get(row) == other.get(row))
    }
}

impl Array {
    /// The value in a row.
    ///
    /// # Panics
    ///
    /// As [`Column::get`] does.
    #[must_use]
    pub fn get(&self, row: usize) -> Scalar<'_> {
        self.as_column().get(row)
    }

    /// Borrows it as a column, which another operator can take.
    #[must_use]
    pub fn as_column(&self) -> Column<'_> {
        let column = match self.values() {
            Values::Bool { bits, len } => Column::bools(Bitmap::new(bits, 0), *len),
            Values::Bytes { offsets, data } => Column::large_bytes(offsets, data),
            Values::List { offsets, items } => {
                Column::of_lists(Offsets::Wide(offsets), ListItems::Array(items))
            }
            Values::Opaque { value, len } => Column::opaque(&**value, *len),
            numbers => {
                let numbers = Numbers::of(numbers).expect("all other values are numbers");
                Column::of(Data::Numbers(numbers), numbers.len())
            }
        };
        column.with_validity(self.validity().map(|bits| Bitmap::new(bits, 0)))
    }
}
