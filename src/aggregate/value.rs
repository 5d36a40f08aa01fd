//! The traits for the types that can be keys and inputs. Each maps a type to its codec.

use std::hash::Hash;

use super::{
    Fixed,
    codec::{BytesCodec, Codec, Inline, OrderedCodec, Raw},
    keys::KeyCodec,
};

/// A type that the operator can store and spill: any [`Fixed`] type, `[u8]` or `str`.
///
/// The trait is sealed; implement [`Fixed`] instead.
pub trait Value: sealed::SealedValue + 'static {
    /// How the value is passed in and out: by value if it is [`Fixed`], else `&[u8]` or `&str`.
    type Ref<'a>: Copy;

    #[doc(hidden)]
    type Codec: Codec;

    #[doc(hidden)]
    fn to_raw<'a>(value: Self::Ref<'a>) -> Raw<'a, Self::Codec>;

    #[doc(hidden)]
    fn from_raw<'a>(raw: Raw<'a, Self::Codec>) -> Self::Ref<'a>;
}

/// A [`Value`] to group by: a [`Fixed`] type that is `Hash + Eq`, `[u8]` or `str`.
///
/// Fixed-width keys are stored inline, and are faster than strings. Keys that are equal must
/// [encode](Fixed::encode) to the same bytes, because a distinct count compares keys by their
/// bytes.
///
/// The trait is sealed; implement [`Fixed`] instead.
pub trait Key: Value<Codec: KeyCodec> {}

/// A [`Value`] that can be compared: a [`Fixed`] type that is `PartialOrd`, `[u8]` or `str`.
///
/// A value that is not equal to itself, such as NaN, is greater than all others.
///
/// The trait is sealed; implement [`Fixed`] instead.
pub trait Ordered: Value<Codec: OrderedCodec> {}

mod sealed {
    pub trait SealedValue {}
    impl<T: super::Fixed> SealedValue for T {}
    impl SealedValue for [u8] {}
    impl SealedValue for str {}
}

impl<T: Fixed> Value for T {
    type Ref<'a> = T;
    type Codec = Inline<T>;

    #[inline]
    fn to_raw<'a>(value: Self::Ref<'a>) -> Raw<'a, Self::Codec> {
        Inline(value)
    }

    #[inline]
    fn from_raw<'a>(raw: Raw<'a, Self::Codec>) -> Self::Ref<'a> {
        raw.0
    }
}

impl Value for [u8] {
    type Ref<'a> = &'a [u8];
    type Codec = BytesCodec;

    #[inline]
    fn to_raw<'a>(value: Self::Ref<'a>) -> Raw<'a, BytesCodec> {
        value
    }

    #[inline]
    fn from_raw<'a>(raw: Raw<'a, BytesCodec>) -> Self::Ref<'a> {
        raw
    }
}

impl Value for str {
    type Ref<'a> = &'a str;
    type Codec = BytesCodec;

    #[inline]
    fn to_raw<'a>(value: Self::Ref<'a>) -> Raw<'a, BytesCodec> {
        value.as_bytes()
    }

    #[inline]
    fn from_raw<'a>(raw: Raw<'a, BytesCodec>) -> Self::Ref<'a> {
        str::from_utf8(raw).expect("these bytes came from a str")
    }
}

impl<T: Fixed + Hash + Eq> Key for T {}
impl Key for [u8] {}
impl Key for str {}

impl<T: Fixed + PartialOrd> Ordered for T {}
impl Ordered for [u8] {}
impl Ordered for str {}
