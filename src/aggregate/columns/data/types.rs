//! The types of columns, and the Rust numbers that stand for them.

use std::ops::Range;

use super::{Scalar, Values};
use crate::aggregate::Fixed;

/// What the values of a column are, whatever its layout.
///
/// Dates, times and decimals are the integers that Arrow keeps them in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Type {
    /// Booleans, of which false is the lesser.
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
    /// `f64`. As a key or a distinct value, 0.0 equals -0.0 and all NaNs are equal. NaN is the greatest.
    F64,
    /// Text or bytes, compared byte by byte. Values come out whole, so UTF-8 stays UTF-8.
    Bytes,
    /// Lists of some type. They are results and partial states, and cannot be keys.
    List(Box<Type>),
    /// Whatever a [`Custom`](super::super::Custom) function reads or gives, unseen by the operator.
    Opaque,
}

impl Type {
    /// The bytes of a value, if all have the same. A boolean has one.
    pub(in super::super) fn width(&self) -> Option<usize> {
        with_number!(self, T => Some(size_of::<T>()), _ => None)
    }

    /// Whether values are numbers, booleans or strings.
    pub(in super::super) fn is_flat(&self) -> bool {
        !matches!(self, Self::List(_) | Self::Opaque)
    }

    pub(in super::super) fn is_signed(&self) -> bool {
        with_number!(self, T => T::IS_SIGNED, _ => false)
    }

    pub(in super::super) fn is_float(&self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }
}

/// Evaluates an expression with `$T` as the Rust type of a [`Type`]: `u8` for booleans.
macro_rules! with_number {
    ($type:expr, $T:ident => $number:expr, _ => $other:expr) => {
        with_number!(@arms $type, $T, $number, $other, I8 i8, I16 i16, I32 i32, I64 i64, I128 i128,
            U16 u16, U32 u32, U64 u64, U128 u128, F32 f32, F64 f64)
    };
    (@arms $type:expr, $T:ident, $number:expr, $other:expr, $($variant:ident $native:ty),*) => {
        match $type {
            Type::Bool | Type::U8 => {
                type $T = u8;
                $number
            }
            $(Type::$variant => {
                type $T = $native;
                $number
            })*
            _ => $other,
        }
    };
}
pub(in super::super) use with_number;

/// The integers and floats that columns are made of. The trait is sealed.
pub trait Native: Number {}

/// The private half of [`Native`].
pub trait Number: Fixed + Default + Sync {
    const TYPE: Type;
    const IS_SIGNED: bool;
    const IS_FLOAT: bool;

    fn wrap(values: &[Self]) -> Numbers<'_>;
    fn unwrap(numbers: Numbers<'_>) -> Option<&[Self]>;
    fn into_values(values: Vec<Self>) -> Values;
    /// The bits as they are in memory, and zeroes above them.
    fn bits(self) -> u128;
    /// Ignores the bits that do not fit.
    fn with_bits(bits: u128) -> Self;
    /// The value of an integer, of which only the largest `u128`s wrap.
    fn integer(self) -> i128;
    fn float(self) -> f64;
}

macro_rules! numbers {
    ($($variant:ident $native:ident $unsigned:ty, $scalar:ident;)*) => {
        /// A slice of any native type.
        #[derive(Clone, Copy, Debug)]
        pub enum Numbers<'a> {
            $($variant(&'a [$native]),)*
        }

        impl<'a> Numbers<'a> {
            pub fn of(values: &'a Values) -> Option<Self> {
                match values {
                    $(Values::$variant(values) => Some(Self::$variant(values)),)*
                    _ => None,
                }
            }

            pub fn data_type(self) -> Type {
                match self {
                    $(Self::$variant(_) => Type::$variant,)*
                }
            }

            pub fn len(self) -> usize {
                match self {
                    $(Self::$variant(values) => values.len(),)*
                }
            }

            /// Where the values start, and how many bytes they take.
            pub fn memory(self) -> (*const u8, usize) {
                match self {
                    $(Self::$variant(values) => (values.as_ptr().cast(), size_of_val(values)),)*
                }
            }

            #[inline]
            pub fn slice(self, rows: Range<usize>) -> Self {
                match self {
                    $(Self::$variant(values) => Self::$variant(&values[rows]),)*
                }
            }

            #[inline]
            pub fn bits(self, row: usize) -> u128 {
                match self {
                    $(Self::$variant(values) => values[row].bits(),)*
                }
            }

            /// A dictionary's code. One that cannot be an index is too large for any dictionary.
            #[inline]
            pub fn code(self, row: usize) -> usize {
                match self {
                    $(Self::$variant(_) if $native::IS_FLOAT => usize::MAX,)*
                    $(Self::$variant(codes) => codes[row].integer().try_into().unwrap_or(usize::MAX),)*
                }
            }

            pub fn scalar(self, row: usize) -> Scalar<'a> {
                match self {
                    $(Self::$variant(values) => Scalar::$scalar(values[row].into()),)*
                }
            }
        }

        $(
            impl Native for $native {}

            impl Number for $native {
                const TYPE: Type = Type::$variant;
                const IS_SIGNED: bool = matches!(Scalar::$scalar(0 as _), Scalar::Int(_));
                const IS_FLOAT: bool = matches!(Scalar::$scalar(0 as _), Scalar::Float(_));

                #[inline]
                fn wrap(values: &[Self]) -> Numbers<'_> {
                    Numbers::$variant(values)
                }

                #[inline]
                fn unwrap(numbers: Numbers<'_>) -> Option<&[Self]> {
                    if let Numbers::$variant(values) = numbers { Some(values) } else { None }
                }

                fn into_values(values: Vec<Self>) -> Values {
                    Values::$variant(values)
                }

                #[inline(always)]
                fn bits(self) -> u128 {
                    <$unsigned>::from_ne_bytes(self.to_ne_bytes()).into()
                }

                #[inline(always)]
                fn with_bits(bits: u128) -> Self {
                    Self::from_ne_bytes((bits as $unsigned).to_ne_bytes())
                }

                #[inline(always)]
                fn integer(self) -> i128 {
                    self as i128
                }

                #[inline(always)]
                fn float(self) -> f64 {
                    self as f64
                }
            }
        )*
    };
}

numbers! {
    I8 i8 u8, Int;
    I16 i16 u16, Int;
    I32 i32 u32, Int;
    I64 i64 u64, Int;
    I128 i128 u128, Int;
    U8 u8 u8, UInt;
    U16 u16 u16, UInt;
    U32 u32 u32, UInt;
    U64 u64 u64, UInt;
    U128 u128 u128, UInt;
    F32 f32 u32, Float;
    F64 f64 u64, Float;
}
