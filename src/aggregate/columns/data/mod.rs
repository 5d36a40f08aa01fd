//! Columns in and arrays out, and the bytes that stand for one value in between.

mod array;
mod bitmap;
mod check;
mod column;
pub(super) mod encoding;
mod types;
mod widen;

pub use array::{Array, Batch, Values};
pub use bitmap::Bitmap;
pub use column::{Column, Scalar};
pub use types::{Native, Type};

pub(super) use self::{
    bitmap::{Bits, Mask},
    check::{check_rows, check_shape},
    column::Data,
    types::{Number, with_number},
};
