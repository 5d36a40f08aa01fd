//! How values are laid out in tables, states and pages.
//!
//! Every [`Value`](super::Value) has one of two codecs, [`Inline`] or [`BytesCodec`], and the
//! operator is compiled for the codec. A value is *framed* when its end can be found from its
//! bytes: a string is preceded by its length, and a fixed-width value needs nothing.
//!
//! The items are `pub` only because sealed traits name them.

use allocator_api2::{alloc::Allocator, vec::Vec};

use super::Fixed;
use crate::{OutOfMemory, VecExt};

/// A sequence of bytes whose length is known, and which can be written part by part without a
/// temporary buffer.
pub trait Encode: Copy {
    fn size(self) -> usize;

    /// Passes the bytes to `out`, in any number of calls.
    fn encode(self, out: &mut impl FnMut(&[u8]));

    /// Fills `target`, which is `size()` bytes long.
    #[inline(always)]
    fn copy_to(self, mut target: &mut [u8]) {
        self.encode(&mut |bytes| {
            let (first, rest) = std::mem::take(&mut target).split_at_mut(bytes.len());
            first.copy_from_slice(bytes);
            target = rest;
        });
    }

    /// Appends to `target`, in which `size()` bytes are reserved.
    #[inline(always)]
    fn append_to<A: Allocator>(self, target: &mut Vec<u8, A>) {
        self.encode(&mut |bytes| target.try_extend_from_slice(bytes).expect("room was reserved"));
    }
}

impl Encode for &[u8] {
    #[inline(always)]
    fn size(self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        out(self);
    }
}

impl<A: Encode, B: Encode> Encode for (A, B) {
    #[inline(always)]
    fn size(self) -> usize {
        self.0.size() + self.1.size()
    }

    #[inline(always)]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        self.0.encode(out);
        self.1.encode(out);
    }
}

/// A number in LEB128: seven bits in each byte, lowest first, with the top bit set in all but the
/// last byte.
#[derive(Clone, Copy, Debug)]
pub struct Varint(pub usize);

impl Varint {
    /// Splits a number off the front of `bytes`. Returns `None` if the number is cut short.
    #[inline(always)]
    pub fn split(bytes: &[u8]) -> Option<(usize, &[u8])> {
        match bytes {
            [first @ ..0x80, rest @ ..] => Some((usize::from(*first), rest)),
            _ => {
                let (number, size) = Self::read_long(bytes)?;
                Some((number, &bytes[size..]))
            }
        }
    }

    /// Returns the number at the front of `bytes`, and how many bytes it takes.
    fn read_long(bytes: &[u8]) -> Option<(usize, usize)> {
        let size = bytes.iter().position(|&byte| byte < 0x80)? + 1;
        let digits = bytes[..size].iter().rev();
        Some((digits.fold(0, |n, byte| n << 7 | usize::from(byte & 0x7f)), size))
    }
}

impl Encode for Varint {
    #[inline(always)]
    fn size(self) -> usize {
        if self.0 < 0x80 { 1 } else { self.0.ilog2() as usize / 7 + 1 }
    }

    #[inline(always)]
    fn encode(mut self, out: &mut impl FnMut(&[u8])) {
        while self.0 >= 0x80 {
            out(&[self.0 as u8 | 0x80]);
            self.0 >>= 7;
        }
        out(&[self.0 as u8]);
    }
}

/// A value as its codec sees it.
pub type Raw<'a, C> = <C as Codec>::Raw<'a>;

/// How one kind of value is encoded in records and kept in states.
pub trait Codec: 'static {
    type Raw<'a>: Encode;
    /// The part of a state that keeps at most one value, as for a minimum.
    type Cell<A: Allocator + Copy>;
    /// Whether a framed value takes no bytes.
    const IS_EMPTY: bool = false;

    /// Reads a value that takes up all of `bytes`.
    fn decode(bytes: &[u8]) -> Self::Raw<'_>;
    /// The value in a form whose end [`split`](Self::split) can find.
    fn framed(value: Self::Raw<'_>) -> impl Encode;
    /// The form of `value` that is the same for all values equal to it.
    fn canonical(value: Self::Raw<'_>) -> Self::Raw<'_>;
    /// Splits a framed value off the front of `bytes`. Returns `None` if the value is cut short.
    fn split(bytes: &[u8]) -> Option<(Self::Raw<'_>, &[u8])>;

    fn empty_cell<A: Allocator + Copy>(alloc: A) -> Self::Cell<A>;
    fn get<A: Allocator + Copy>(cell: &Self::Cell<A>) -> Option<Self::Raw<'_>>;
    /// Allocates what [`set`](Self::set) will need to put `value` in `cell`.
    fn reserve<A: Allocator + Copy>(
        cell: &mut Self::Cell<A>,
        value: Self::Raw<'_>,
    ) -> Result<(), OutOfMemory>;
    fn set<A: Allocator + Copy>(cell: &mut Self::Cell<A>, value: Self::Raw<'_>);
}

/// A codec whose values can be compared.
pub trait OrderedCodec: Codec {
    fn less(a: Self::Raw<'_>, b: Self::Raw<'_>) -> bool;
}

/// The codec of fixed-width values. It also wraps such a value, as the codec's raw form.
#[derive(Clone, Copy, Debug)]
pub struct Inline<T>(pub T);

impl<T: Fixed> Encode for Inline<T> {
    #[inline(always)]
    fn size(self) -> usize {
        T::SIZE
    }

    #[inline(always)]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        self.0.encode(out);
    }
}

impl<T: Fixed> Codec for Inline<T> {
    type Raw<'a> = Self;
    type Cell<A: Allocator + Copy> = Option<T>;
    const IS_EMPTY: bool = T::SIZE == 0;

    #[inline(always)]
    fn decode(bytes: &[u8]) -> Self {
        Inline(T::decode(bytes))
    }

    #[inline(always)]
    fn framed(value: Self::Raw<'_>) -> impl Encode {
        value
    }

    #[inline(always)]
    fn canonical(value: Self::Raw<'_>) -> Self::Raw<'_> {
        Inline(T::canonical(value.0))
    }

    #[inline(always)]
    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (value, rest) = bytes.split_at_checked(T::SIZE)?;
        Some((Self::decode(value), rest))
    }

    #[inline]
    fn empty_cell<A: Allocator + Copy>(_: A) -> Option<T> {
        None
    }

    #[inline]
    fn get<A: Allocator + Copy>(cell: &Option<T>) -> Option<Self> {
        cell.map(Inline)
    }

    #[inline]
    fn reserve<A: Allocator + Copy>(_: &mut Option<T>, _: Self) -> Result<(), OutOfMemory> {
        Ok(())
    }

    #[inline]
    fn set<A: Allocator + Copy>(cell: &mut Option<T>, value: Self) {
        *cell = Some(value.0);
    }
}

impl<T: Fixed + PartialOrd> OrderedCodec for Inline<T> {
    #[inline]
    fn less(Inline(a): Self, Inline(b): Self) -> bool {
        let comparable = |value: T| value.partial_cmp(&value).is_some();
        a < b || (!comparable(b) && comparable(a))
    }
}

/// The codec of byte strings. As a key, a string is packed into `W` words if it fits.
#[derive(Debug)]
pub struct BytesCodec<const W: usize = 2>;

impl<const W: usize> Codec for BytesCodec<W> {
    type Raw<'a> = &'a [u8];
    /// The value, and whether there is one.
    type Cell<A: Allocator + Copy> = (Vec<u8, A>, bool);

    #[inline(always)]
    fn decode(bytes: &[u8]) -> &[u8] {
        bytes
    }

    #[inline(always)]
    fn framed(value: Self::Raw<'_>) -> impl Encode {
        (Varint(value.len()), value)
    }

    #[inline(always)]
    fn canonical(value: Self::Raw<'_>) -> Self::Raw<'_> {
        value
    }

    #[inline(always)]
    fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (size, rest) = Varint::split(bytes)?;
        rest.split_at_checked(size)
    }

    #[inline]
    fn empty_cell<A: Allocator + Copy>(alloc: A) -> Self::Cell<A> {
        (Vec::new_in(alloc), false)
    }

    #[inline]
    fn get<A: Allocator + Copy>((bytes, is_set): &Self::Cell<A>) -> Option<&[u8]> {
        is_set.then_some(bytes)
    }

    #[inline]
    fn reserve<A: Allocator + Copy>(
        (bytes, _): &mut Self::Cell<A>,
        value: &[u8],
    ) -> Result<(), OutOfMemory> {
        reserve_bytes(bytes, value.len().saturating_sub(bytes.len()))
    }

    #[inline]
    fn set<A: Allocator + Copy>((bytes, is_set): &mut Self::Cell<A>, value: &[u8]) {
        bytes.clear();
        value.append_to(bytes);
        *is_set = true;
    }
}

impl OrderedCodec for BytesCodec {
    #[inline]
    fn less(a: &[u8], b: &[u8]) -> bool {
        a < b
    }
}

/// A vector that is refused doubling grows by `1 / this`. Smaller steps fit more often but copy
/// more.
const FALLBACK_GROWTH_DIVISOR: usize = 8;

/// Makes room for `more` bytes. It tries doubling first, and a much smaller step if that is
/// refused.
#[inline(always)]
pub fn reserve_bytes<A: Allocator>(bytes: &mut Vec<u8, A>, more: usize) -> Result<(), OutOfMemory> {
    #[inline(never)]
    fn grow<A: Allocator>(bytes: &mut Vec<u8, A>, more: usize) -> Result<(), OutOfMemory> {
        if bytes.try_reserve(more).is_err() {
            bytes.try_reserve_exact(more.max(bytes.len() / FALLBACK_GROWTH_DIVISOR))?;
        }
        Ok(())
    }
    if bytes.capacity() - bytes.len() >= more { Ok(()) } else { grow(bytes, more) }
}
