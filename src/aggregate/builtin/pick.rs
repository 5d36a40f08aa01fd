//! Aggregates that keep one of their inputs.

use allocator_api2::alloc::Allocator;

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Error, Ordered, Sink, Value,
        codec::{Codec, OrderedCodec},
    },
};

/// Declares an aggregate that replaces the value it has kept with a new one when `$replaces` holds.
macro_rules! picker {
    ($(#[$doc:meta])* $name:ident<T: $bound:ident>, |$new:pat_param, $kept:pat_param| $replaces:expr) => {
        typed_aggregate! { $(#[$doc])* $name }

        impl<T: $bound + ?Sized> $name<T> {
            #[inline(always)]
            fn wants<A: Allocator + Copy>(
                cell: &<T::Codec as Codec>::Cell<A>,
                $new: <T::Codec as Codec>::Raw<'_>,
            ) -> bool {
                T::Codec::get(cell).is_none_or(|$kept| $replaces)
            }
        }

        impl<T: $bound + ?Sized> Aggregate for $name<T> {
            type Input<'r> = T::Ref<'r>;
            type State<A: Allocator + Copy> = <T::Codec as Codec>::Cell<A>;
            type Output<'s> = T::Ref<'s>;

            #[inline]
            fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory> {
                Ok(T::Codec::empty_cell(alloc))
            }

            #[inline]
            fn reserve<A: Allocator + Copy>(
                &self,
                cell: &mut Self::State<A>,
                value: T::Ref<'_>,
            ) -> Result<(), OutOfMemory> {
                let value = T::to_raw(value);
                if Self::wants(cell, value) { T::Codec::reserve(cell, value) } else { Ok(()) }
            }

            #[inline]
            fn update<A: Allocator + Copy>(&self, cell: &mut Self::State<A>, value: T::Ref<'_>) {
                let value = T::to_raw(value);
                if Self::wants(cell, value) {
                    T::Codec::set(cell, value);
                }
            }

            #[inline]
            fn save<A: Allocator + Copy>(&self, cell: &Self::State<A>, out: &mut impl Sink) {
                if let Some(value) = T::Codec::get(cell) {
                    out.put(value);
                }
            }

            #[inline]
            fn reserve_merge<A: Allocator + Copy>(
                &self,
                cell: &mut Self::State<A>,
                piece: &[u8],
            ) -> Result<(), OutOfMemory> {
                self.reserve::<A>(cell, T::from_raw(T::Codec::decode(piece)))
            }

            #[inline]
            fn merge<A: Allocator + Copy>(&self, cell: &mut Self::State<A>, piece: &[u8]) {
                self.update::<A>(cell, T::from_raw(T::Codec::decode(piece)));
            }

            #[inline]
            fn output<'s, A: Allocator + Copy>(
                &'s self,
                cell: &'s Self::State<A>,
            ) -> Result<T::Ref<'s>, Error> {
                let value = T::Codec::get(cell).map(T::from_raw);
                value.ok_or_else(|| Error::Custom("the group has no rows".into()))
            }

            #[inline]
            fn has_save_input(&self) -> bool {
                true
            }

            #[inline]
            fn save_input(&self, value: T::Ref<'_>, out: &mut impl Sink) {
                out.put(T::to_raw(value));
            }
        }
    };
}

picker! {
    /// The least value; of equal ones, the first.
    Min<T: Ordered>, |new, kept| T::Codec::less(new, kept)
}

picker! {
    /// The greatest value; of equal ones, the first.
    Max<T: Ordered>, |new, kept| T::Codec::less(kept, new)
}

picker! {
    /// The value of the first row.
    First<T: Value>, |_, _| false
}

picker! {
    /// The value of the last row.
    Last<T: Value>, |_, _| true
}
