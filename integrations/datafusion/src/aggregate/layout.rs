//! Lends Arrow's arrays to the engine as columns, and hands the engine's arrays over to Arrow.

use std::ops::BitOr;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayData, ArrayRef, ArrowNativeTypeOp, AsArray, BooleanArray, LargeBinaryArray,
    LargeStringArray, ListArray, StringArray, UInt32Array, make_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Float32Type, Float64Type};
use datafusion::common::{Result, exec_err, internal_err};
use memctx::aggregate::columns::{Array, Bitmap, Column, Type, Values};
use memctx::{Bump, Context};

/// The engine's type for numbers, booleans and strings, also in a dictionary.
pub(super) fn flat_type(data_type: &DataType) -> Option<Type> {
    use DataType::*;
    Some(match data_type {
        Boolean => Type::Bool,
        Int8 => Type::I8,
        Int16 => Type::I16,
        Int32 | Date32 | Time32(_) | Decimal32(..) => Type::I32,
        Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) | Decimal64(..) => Type::I64,
        Decimal128(..) => Type::I128,
        UInt8 => Type::U8,
        UInt16 => Type::U16,
        UInt32 => Type::U32,
        UInt64 => Type::U64,
        Float32 => Type::F32,
        Float64 => Type::F64,
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => Type::Bytes,
        Dictionary(_, values) => flat_type(values)?,
        _ => return None,
    })
}

/// As [`flat_type`], but with integers for the bits of floats, which the engine then tells all
/// apart.
pub(super) fn bitwise_type(data_type: &DataType) -> Option<Type> {
    flat_type(data_type).map(|found| match found {
        Type::F32 => Type::I32,
        Type::F64 => Type::I64,
        other => other,
    })
}

/// As [`flat_type`], and for lists of those types.
pub(super) fn engine_type(data_type: &DataType) -> Option<Type> {
    match data_type {
        DataType::List(item) => Some(Type::List(Box::new(flat_type(item.data_type())?))),
        _ => flat_type(data_type),
    }
}

/// Evaluates `$body` with `$values` as the first buffer of `$data`, read as numbers of `$of`.
macro_rules! with_numbers {
    ($data:expr, $of:expr, $values:ident => $body:expr) => {
        with_numbers!(@arms $data, $of, $values, $body, I8 i8, I16 i16, I32 i32, I64 i64, I128 i128,
            U8 u8, U16 u16, U32 u32, U64 u64, F32 f32, F64 f64)
    };
    (@arms $data:expr, $of:expr, $values:ident, $body:expr, $($variant:ident $native:ty),*) => {
        match $of {
            $(Type::$variant => {
                let $values = &$data.buffer::<$native>(0)[..$data.len()];
                $body
            })*
            other => unreachable!("{other:?} is not the type of an Arrow array of numbers"),
        }
    };
}

/// Borrows `data` as a column of the type `of`, which is its [`engine_type`] or an integer as wide.
/// What a column borrows in turn, such as its dictionary, is kept in `arena`.
pub(super) fn column<'a>(data: &'a ArrayData, of: &Type, arena: &'a Context<Bump>) -> Column<'a> {
    use DataType::*;
    let buffers = data.buffers();
    let child = |of| &*arena.alloc(column(&data.child_data()[0], of, arena));
    let column = match (data.data_type(), of) {
        (Boolean, _) => Column::bools(Bitmap::new(&buffers[0], data.offset()), data.len()),
        (Utf8 | Binary, _) => Column::bytes(offsets(data), &buffers[1]),
        (LargeUtf8 | LargeBinary, _) => Column::large_bytes(offsets(data), &buffers[1]),
        (Utf8View | BinaryView, _) => {
            let views = &buffers[0].as_chunks().0[data.offset()..][..data.len()];
            let text = arena.alloc_slice_fill_with(buffers.len() - 1, |at| &buffers[at + 1][..]);
            Column::views(views, text)
        }
        (Dictionary(code, _), _) => {
            let code = flat_type(code).expect("a dictionary's codes are integers");
            with_numbers!(data, code, codes => Column::dictionary(codes, child(of)))
        }
        (_, Type::List(item)) => Column::lists(offsets(data), child(item)),
        _ => with_numbers!(data, of, numbers => Column::new(numbers)),
    };
    let nulls = data.nulls().filter(|nulls| nulls.null_count() > 0);
    column.with_validity(nulls.map(|nulls| Bitmap::new(nulls.validity(), nulls.offset())))
}

/// An array with no rows need not have any offset.
fn offsets<T: ArrowNativeType>(data: &ArrayData) -> &[T] {
    if data.is_empty() { &[] } else { &data.buffer(0)[..=data.len()] }
}

/// At least the bytes of the largest value in `data`, or zero if the values have a fixed size.
pub(super) fn largest_value(data: &ArrayData) -> usize {
    use DataType::*;
    // The bitwise or of the lengths is less than twice the greatest, and far quicker to find.
    fn longest<T: ArrowNativeTypeOp + BitOr<Output = T>>(offsets: &[T]) -> Option<usize> {
        let ends = offsets.iter().zip(offsets.get(1..)?);
        ends.fold(T::ZERO, |all, (&start, &end)| all | end.sub_wrapping(start)).to_usize()
    }
    let bytes = match data.data_type() {
        Utf8 | Binary => longest::<i32>(offsets(data)),
        LargeUtf8 | LargeBinary => longest::<i64>(offsets(data)),
        // A view of a long string refers to one of the other buffers, and starts with the length.
        Utf8View | BinaryView if data.buffers().len() > 1 => {
            let views = data.buffer::<u128>(0)[..data.len()].iter();
            views.fold(0, |all, &view| all | view as u32).to_usize()
        }
        FixedSizeBinary(bytes) => bytes.to_usize(),
        Dictionary(..) => Some(largest_value(&data.child_data()[0])),
        other if other.is_nested() => Some(data.get_buffer_memory_size()),
        _ => None,
    };
    bytes.unwrap_or(0)
}

/// How many rows an array of this type can have, if each has a code of its own in a dictionary.
pub(super) fn most_rows(data_type: &DataType) -> usize {
    match data_type {
        DataType::Dictionary(code, _) => match code.primitive_width() {
            Some(1) => i8::MAX as usize,
            Some(2) => i16::MAX as usize,
            _ => usize::MAX,
        },
        _ => usize::MAX,
    }
}

/// Converts an array that may differ in its layout, and fails if a value does not fit.
pub(super) fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// Makes an Arrow array of the type `to`, which takes over the vectors of `array`.
pub(super) fn to_arrow(array: Array, to: &DataType) -> Result<ArrayRef> {
    let len = array.as_column().len();
    let (values, validity) = array.into_parts();
    let bits = |bytes: Vec<u8>| BooleanBuffer::new(Buffer::from_vec(bytes), 0, len);
    let nulls = validity.clone().map(|bytes| NullBuffer::new(bits(bytes)));

    if let DataType::Dictionary(code, value) = to {
        let codes: ArrayRef = Arc::new(UInt32Array::new((0..len as u32).collect(), nulls));
        let values = to_arrow(Array::new(values, validity), value)?.to_data();
        let codes = cast(&codes, code)?.to_data().into_builder();
        return Ok(make_array(codes.data_type(to.clone()).add_child_data(values).build()?));
    }
    let numbers = match (values, to) {
        (Values::Bool { bits: values, .. }, _) => {
            return Ok(Arc::new(BooleanArray::new(bits(values), nulls)));
        }
        (Values::Bytes { offsets, mut data }, _) => {
            // The operators that keep this array are charged for its capacity.
            data.shrink_to_fit();
            let data = Buffer::from_vec(data);
            let strings: ArrayRef = match to {
                DataType::Utf8 => Arc::new(StringArray::try_new(narrow(&offsets)?, data, nulls)?),
                DataType::LargeUtf8 | DataType::Utf8View => Arc::new(LargeStringArray::try_new(
                    OffsetBuffer::new(offsets.into()),
                    data,
                    nulls,
                )?),
                _ => Arc::new(LargeBinaryArray::try_new(
                    OffsetBuffer::new(offsets.into()),
                    data,
                    nulls,
                )?),
            };
            return cast(&strings, to);
        }
        (Values::List { offsets, items }, DataType::List(item)) => {
            let (offsets, items) = (narrow(&offsets)?, to_arrow(*items, item.data_type())?);
            return Ok(Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls)?));
        }
        (Values::I8(numbers), _) => Buffer::from_vec(numbers),
        (Values::I16(numbers), _) => Buffer::from_vec(numbers),
        (Values::I32(numbers), _) => Buffer::from_vec(numbers),
        (Values::I64(numbers), _) => Buffer::from_vec(numbers),
        (Values::I128(numbers), _) => Buffer::from_vec(numbers),
        (Values::U8(numbers), _) => Buffer::from_vec(numbers),
        (Values::U16(numbers), _) => Buffer::from_vec(numbers),
        (Values::U32(numbers), _) => Buffer::from_vec(numbers),
        (Values::U64(numbers), _) => Buffer::from_vec(numbers),
        (Values::F32(numbers), _) => Buffer::from_vec(numbers),
        (Values::F64(numbers), _) => Buffer::from_vec(numbers),
        _ => return internal_err!("the aggregation gave values that are not of the type {to}"),
    };
    Ok(make_array(
        ArrayData::builder(to.clone()).len(len).add_buffer(numbers).nulls(nulls).build()?,
    ))
}

fn narrow(offsets: &[i64]) -> Result<OffsetBuffer<i32>> {
    if offsets.last().is_some_and(|&end| end > i32::MAX.into()) {
        return exec_err!("a string or a list is too long for offsets of 32 bits");
    }
    Ok(OffsetBuffer::new(offsets.iter().map(|&offset| offset as i32).collect()))
}

/// Changes the bits of floats so that, read as signed integers, they are in DataFusion's order.
/// That has a NaN with its sign bit set first, where the engine has every NaN last. Doing it twice
/// undoes it.
pub(super) fn flip_negative_floats(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Float32 => {
            let flip = |bits: u32| bits ^ ((bits.cast_signed() >> 31).cast_unsigned() >> 1);
            let floats = array.as_primitive::<Float32Type>();
            Arc::new(floats.unary::<_, Float32Type>(|it| f32::from_bits(flip(it.to_bits()))))
        }
        DataType::Float64 => {
            let flip = |bits: u64| bits ^ ((bits.cast_signed() >> 63).cast_unsigned() >> 1);
            let floats = array.as_primitive::<Float64Type>();
            Arc::new(floats.unary::<_, Float64Type>(|it| f64::from_bits(flip(it.to_bits()))))
        }
        _ => Arc::clone(array),
    }
}

/// Replaces the NULLs of `array`. Each value that is no longer NULL must be a valid one.
pub(super) fn with_nulls(array: &ArrayRef, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    Ok(make_array(array.to_data().into_builder().nulls(nulls).build()?))
}
