//! The Rust number types that columns hold, and dispatch from a [`Type`] to one of them.

use std::ops::Range;

use super::{Array, BitmapBuilder, Values};
use crate::aggregate::{Fixed, columns::Type};

impl Type {
    /// The size of a value in bytes, if the type has a fixed size. A boolean takes one byte.
    pub(in super::super) fn width(&self) -> Option<usize> {
        with_number!(self, T => Some(size_of::<T>()), _ => None)
    }

    pub(in super::super) fn is_signed(&self) -> bool {
        with_number!(self, T => T::IS_SIGNED, _ => false)
    }
}

/// Evaluates `$number` with `$T` as the Rust type of a [`Type`], which is `u8` for booleans. For a
/// type that is not a number or a boolean, evaluates `$other`.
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
pub trait Native: Primitive {}

/// The methods behind [`Native`]. Users cannot name this trait, which is what seals `Native`.
pub trait Primitive: Fixed + Default + Sync {
    const TYPE: Type;
    const IS_SIGNED: bool;
    const IS_FLOAT: bool;

    fn wrap(values: &[Self]) -> Numbers<'_>;
    fn unwrap(numbers: Numbers<'_>) -> Option<&[Self]>;
    fn into_values(values: Vec<Self>) -> Values;
    /// The number's bit pattern, extended with zeroes.
    fn bits(self) -> u128;
    /// The number whose bit pattern is the low bits of `bits`.
    fn with_bits(bits: u128) -> Self;
    /// The value of an integer. Only a `u128` above `i128::MAX` wraps around.
    fn integer(self) -> i128;
    fn float(self) -> f64;
}

macro_rules! numbers {
    ($(
        $variant:ident $native:ident $unsigned:ty,
        signed: $is_signed:literal, float: $is_float:literal;
    )*) => {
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

            /// The dictionary code in `row`. A code that is negative, too large or a float becomes
            /// `usize::MAX`, which no dictionary has.
            #[inline]
            pub fn code(self, row: usize) -> usize {
                match self {
                    $(Self::$variant(_) if $native::IS_FLOAT => usize::MAX,)*
                    $(Self::$variant(codes) => codes[row].integer().try_into().unwrap_or(usize::MAX),)*
                }
            }
        }

        $(
            impl Native for $native {}

            impl Primitive for $native {
                const TYPE: Type = Type::$variant;
                const IS_SIGNED: bool = $is_signed;
                const IS_FLOAT: bool = $is_float;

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
    I8 i8 u8, signed: true, float: false;
    I16 i16 u16, signed: true, float: false;
    I32 i32 u32, signed: true, float: false;
    I64 i64 u64, signed: true, float: false;
    I128 i128 u128, signed: true, float: false;
    U8 u8 u8, signed: false, float: false;
    U16 u16 u16, signed: false, float: false;
    U32 u32 u32, signed: false, float: false;
    U64 u64 u64, signed: false, float: false;
    U128 u128 u128, signed: false, float: false;
    F32 f32 u32, signed: false, float: true;
    F64 f64 u64, signed: false, float: true;
}

impl Array {
    /// Collects numbers into an array, with a NULL for each `None`.
    #[inline]
    pub(in super::super) fn of_numbers<T: Primitive>(
        numbers: impl ExactSizeIterator<Item = Option<T>>,
    ) -> Self {
        let mut validity = BitmapBuilder::all_set(numbers.len());
        let values = numbers.enumerate().map(|(row, number)| {
            number.unwrap_or_else(|| {
                validity.clear(row);
                T::default()
            })
        });
        Self::new(T::into_values(values.collect()), validity.into_validity())
    }
}

impl<T: Native> From<Vec<T>> for Array {
    fn from(values: Vec<T>) -> Self {
        Self::new(T::into_values(values), None)
    }
}

impl<T: Native> FromIterator<Option<T>> for Array {
    fn from_iter<I: IntoIterator<Item = Option<T>>>(numbers: I) -> Self {
        Self::of_numbers(Vec::from_iter(numbers).into_iter())
    }
}
