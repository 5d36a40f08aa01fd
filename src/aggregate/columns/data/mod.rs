//! The data that goes in and comes out: borrowed columns, owned arrays, and values as bytes.
//!
//! A [`Column`] borrows the caller's memory in one of several Arrow layouts. It is checked once,
//! when it is pushed, so later code reads it with no error handling. An [`Array`] owns its vectors
//! and belongs to the caller. In between, keys and values of variable size are kept as bytes.
//!
//! Each file imports only those listed before it.
//!
//! | File | Holds |
//! |---|---|
//! | [`bitmap`] | A bit for each row: validity, booleans, and the rows that an aggregate skips |
//! | [`array`](mod@array) | The owned output: [`Batch`], [`Array`] and [`Values`] |
//! | [`numbers`] | The link between a column's type and its Rust number type |
//! | [`column`](mod@column) | [`Column`], and the ways to read each layout |
//! | [`check`] | The checks that a column must pass before it is read |
//! | [`widen`] | Conversion of any column of numbers to 64-bit words |
//! | [`encoding`] | Values to bytes, and bytes to arrays |
//! | [`slice`](mod@slice) | A range of a batch's rows, and which of them an aggregate reads |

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
