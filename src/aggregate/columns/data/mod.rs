//! Columns in and arrays out, and the bytes that stand for one value in between.

mod array;
mod bitmap;
mod check;
mod column;
pub(super) mod encoding;
mod numbers;
mod slice;
mod widen;

pub use array::{Array, Batch, Values};
pub use bitmap::Bitmap;
pub use column::{Column, Scalar};
pub use numbers::Native;

pub(super) use self::{
    bitmap::{BitmapBuilder, RowMask},
    check::{check_rows, check_shape},
    column::Data,
    numbers::{Primitive, with_number},
    slice::{BatchSlice, INLINE_COLUMNS, RowSelection},
};
