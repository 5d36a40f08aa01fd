//! The type of a column.
//!
//! This file imports nothing, because the aggregation's `Error` depends on it through `invalid`.
//! The methods of [`Type`] that need the matching Rust number are in `data::numbers`.

/// What the values of a column are, whatever its layout.
///
/// Dates, times and decimals are the integers that Arrow keeps them in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    /// Booleans. False is less than true.
    Bool,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `i128`.
    I128,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `u128`.
    U128,
    /// `f32`, compared as [`F64`](Self::F64) is.
    F32,
    /// `f64`. As a key or a distinct value, 0.0 equals -0.0 and all NaNs are equal. NaN is the
    /// greatest.
    F64,
    /// Text or bytes, compared byte by byte. Values come out whole, so UTF-8 stays UTF-8.
    Bytes,
    /// Lists of some type. They are results and partial states, and cannot be keys.
    List(Box<Type>),
    /// Any data that a [`Custom`](super::Custom) function reads or gives. The operator never looks
    /// inside it.
    Opaque,
}

impl Type {
    /// Whether values are numbers, booleans or strings.
    pub(super) fn is_flat(&self) -> bool {
        !matches!(self, Self::List(_) | Self::Opaque)
    }

    pub(super) fn is_float(&self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }
}
