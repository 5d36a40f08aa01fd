//! Aggregates that keep all of their inputs, in order.

use std::{fmt, iter::FusedIterator, marker::PhantomData};

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Error, Sink, Value,
        codec::{Codec, Encode, reserve_bytes},
    },
};

/// The longest piece of a saved state. Pieces are joined again in order, so a cut may fall
/// anywhere. Longer pieces would repeat the key less often, but need a larger buffer to be read
/// back.
const PIECE: usize = 4096;

/// The methods of an aggregate whose state is the bytes that `self.entry` gives for each row.
macro_rules! append_entries {
    () => {
        type State<A: Allocator + Copy> = Vec<u8, A>;

        #[inline]
        fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Vec<u8, A>, OutOfMemory> {
            Ok(Vec::new_in(alloc))
        }

        #[inline]
        fn reserve<A: Allocator + Copy>(
            &self,
            bytes: &mut Vec<u8, A>,
            value: Self::Input<'_>,
        ) -> Result<(), OutOfMemory> {
            reserve_bytes(bytes, self.entry(value).size())
        }

        #[inline]
        fn update<A: Allocator + Copy>(&self, bytes: &mut Vec<u8, A>, value: Self::Input<'_>) {
            self.entry(value).append_to(bytes);
        }

        #[inline]
        fn save<A: Allocator + Copy>(&self, bytes: &Vec<u8, A>, out: &mut impl Sink) {
            bytes.chunks(PIECE).for_each(|piece| out.write(piece));
        }

        #[inline]
        fn reserve_merge<A: Allocator + Copy>(
            &self,
            bytes: &mut Vec<u8, A>,
            piece: &[u8],
        ) -> Result<(), OutOfMemory> {
            reserve_bytes(bytes, piece.len())
        }

        #[inline]
        fn merge<A: Allocator + Copy>(&self, bytes: &mut Vec<u8, A>, piece: &[u8]) {
            piece.append_to(bytes);
        }

        #[inline]
        fn has_save_input(&self) -> bool {
            true
        }

        #[inline(always)]
        fn save_input(&self, value: Self::Input<'_>, out: &mut impl Sink) {
            out.put(self.entry(value));
        }
    };
}

typed_aggregate! {
    /// All the values, in the order of their rows.
    ///
    /// A group's values are given out together, so they must fit in about a third of the limit.
    /// A `T` whose encoding is empty, such as `()`, does not compile: use [`Count`](super::Count).
    List
}

impl<T: Value + ?Sized> List<T> {
    #[inline(always)]
    fn entry<'r>(&self, value: T::Ref<'r>) -> impl Encode + use<'r, T> {
        const { assert!(!T::Codec::IS_EMPTY, "a list of empty values has no length") };
        T::Codec::framed(T::to_raw(value))
    }
}

impl<T: Value + ?Sized> Aggregate for List<T> {
    type Input<'r> = T::Ref<'r>;
    type Output<'s> = Items<'s, T>;

    append_entries!();

    #[inline]
    fn output<'s, A: Allocator + Copy>(
        &self,
        bytes: &'s Vec<u8, A>,
    ) -> Result<Items<'s, T>, Error> {
        Ok(Items { bytes, item: PhantomData })
    }
}

/// The result of a [`List`]: an iterator over a group's values.
pub struct Items<'s, T: ?Sized> {
    bytes: &'s [u8],
    item: PhantomData<fn(&T)>,
}

impl<'s, T: Value + ?Sized> Iterator for Items<'s, T> {
    type Item = T::Ref<'s>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (value, rest) = T::Codec::split(self.bytes)?;
        self.bytes = rest;
        Some(T::from_raw(value))
    }
}

impl<T: Value + ?Sized> FusedIterator for Items<'_, T> {}

impl<T: ?Sized> Clone for Items<'_, T> {
    fn clone(&self) -> Self {
        Self { bytes: self.bytes, item: PhantomData }
    }
}

impl<'s, T: Value<Ref<'s>: fmt::Debug> + ?Sized> fmt::Debug for Items<'s, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// Byte strings joined by a separator, in the order of their rows: SQL's `string_agg`.
///
/// A group's result is one slice, which must fit in about a third of the limit.
#[derive(Clone, Debug, Default)]
pub struct Concat {
    separator: Box<[u8]>,
}

impl Concat {
    /// Makes the aggregate, which puts `separator` between values.
    #[must_use]
    pub fn new(separator: impl AsRef<[u8]>) -> Self {
        Self { separator: separator.as_ref().into() }
    }

    #[inline(always)]
    fn entry<'a>(&'a self, value: &'a [u8]) -> impl Encode {
        (Separator(&self.separator), value)
    }
}

/// A separator, as bytes to encode. Every value is stored after one, and the output skips the
/// first.
#[derive(Clone, Copy)]
struct Separator<'a>(&'a [u8]);

impl Encode for Separator<'_> {
    #[inline(always)]
    fn size(self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn encode(self, out: &mut impl FnMut(&[u8])) {
        match *self.0 {
            // The usual case is one store, not a call to `memcpy`.
            [byte] => out(&[byte]),
            _ => out(self.0),
        }
    }
}

impl Aggregate for Concat {
    type Input<'r> = &'r [u8];
    type Output<'s> = &'s [u8];

    append_entries!();

    #[inline]
    fn output<'s, A: Allocator + Copy>(&self, bytes: &'s Vec<u8, A>) -> Result<&'s [u8], Error> {
        Ok(bytes.get(self.separator.len()..).unwrap_or_default())
    }
}
