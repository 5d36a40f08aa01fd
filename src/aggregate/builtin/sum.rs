//! Sums and averages.

use allocator_api2::alloc::Allocator;

use crate::{
    OutOfMemory,
    aggregate::{Aggregate, Error, Fixed, Sink},
};

/// A type that [`Sum`] and [`Average`] take: an integer of 32 bits or more, `f32` or `f64`.
///
/// The trait is sealed.
pub trait Number: Accumulate {}

/// The private half of [`Number`].
#[doc(hidden)]
pub trait Accumulate: Fixed {
    /// A running total, which cannot overflow.
    type Total: Fixed + Default;

    /// The total of this one value.
    fn widen(self) -> Self::Total;
    fn add_to_total(total: &mut Self::Total, more: Self::Total);
    /// The total as a result, or `None` if it overflows this type.
    fn narrow(total: Self::Total) -> Option<Self>;
    fn total_as_f64(total: Self::Total) -> f64;
    /// The total in four bytes, if it fits them.
    fn compress(total: Self::Total) -> Option<i32>;
    /// The inverse of [`compress`](Self::compress).
    fn expand(total: i32) -> Self::Total;
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Number for $integer {}

        impl Accumulate for $integer {
            /// The wrapping sum, and the number of times that it wrapped upwards less the number
            /// downwards. Whether a sum overflows then does not depend on how spills divided its
            /// rows.
            type Total = ($integer, i64);

            #[inline(always)]
            fn widen(self) -> Self::Total {
                (self, 0)
            }

            #[inline(always)]
            fn add_to_total(total: &mut Self::Total, (more, wraps): Self::Total) {
                let (sum, wrapped) = total.0.overflowing_add(more);
                total.0 = sum;
                if wrapped || wraps != 0 {
                    std::hint::cold_path();
                    total.1 += wraps + i64::from(wrapped) * if more > 0 { 1 } else { -1 };
                }
            }

            #[inline(always)]
            fn narrow((sum, wraps): Self::Total) -> Option<Self> {
                (wraps == 0).then_some(sum)
            }

            #[inline]
            fn total_as_f64((sum, wraps): Self::Total) -> f64 {
                sum as f64 + wraps as f64 * 2f64.powi(Self::BITS as i32)
            }

            #[inline(always)]
            fn compress(total: Self::Total) -> Option<i32> {
                i32::try_from(Self::narrow(total)?).ok()
            }

            #[inline(always)]
            fn expand(total: i32) -> Self::Total {
                (total as Self, 0)
            }
        }
    )*};
}
integers!(i32 i64 i128 u32 u64 u128);

macro_rules! floats {
    ($($float:ty)*) => {$(
        impl Number for $float {}

        impl Accumulate for $float {
            type Total = f64;

            #[inline(always)]
            fn widen(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn add_to_total(total: &mut f64, more: f64) {
                *total += more;
            }

            #[inline(always)]
            fn narrow(total: f64) -> Option<Self> {
                Some(total as Self)
            }

            #[inline]
            fn total_as_f64(total: f64) -> f64 {
                total
            }

            #[inline(always)]
            fn compress(_: f64) -> Option<i32> {
                None
            }

            #[inline(always)]
            fn expand(total: i32) -> f64 {
                total.into()
            }
        }
    )*};
}
floats!(f32 f64);

typed_aggregate! {
    /// The sum of [`Number`]s.
    ///
    /// A sum of integers is exact, and is [`Error::Overflow`] only if the final sum does not fit
    /// `T`. A sum of floats follows IEEE 754, and its rounding depends on where spills cut it.
    Sum
}

impl<T: Number> Aggregate for Sum<T> {
    type Input<'r> = T;
    type State<A: Allocator + Copy> = T::Total;
    type Output<'s> = T;

    #[inline]
    fn init<A: Allocator + Copy>(&self, _: A) -> Result<T::Total, OutOfMemory> {
        Ok(T::Total::default())
    }

    #[inline]
    fn update<A: Allocator + Copy>(&self, total: &mut T::Total, value: T) {
        T::add_to_total(total, value.widen());
    }

    #[inline(always)]
    fn save<A: Allocator + Copy>(&self, total: &T::Total, out: &mut impl Sink) {
        save_total::<T>(*total, out);
    }

    #[inline(always)]
    fn merge<A: Allocator + Copy>(&self, total: &mut T::Total, piece: &[u8]) {
        match piece.len() {
            i32::SIZE => T::add_to_total(total, T::expand(i32::decode(piece))),
            _ => T::add_to_total(total, Fixed::decode(piece)),
        }
    }

    #[inline]
    fn output<A: Allocator + Copy>(&self, total: &T::Total) -> Result<T, Error> {
        match T::narrow(*total) {
            Some(sum) => Ok(sum),
            None => Err(Error::Overflow),
        }
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        true
    }

    #[inline(always)]
    fn save_input(&self, value: T, out: &mut impl Sink) {
        save_total::<T>(value.widen(), out);
    }
}

/// Saves a total in four bytes if it fits, and else in full. `merge` tells the two apart by length.
#[inline(always)]
fn save_total<T: Number>(total: T::Total, out: &mut impl Sink) {
    match T::compress(total) {
        Some(short) => out.write_fixed(short),
        None => out.write_fixed(total),
    }
}

typed_aggregate! {
    /// The mean of [`Number`]s, as an `f64`. Integers are summed exactly, and never overflow.
    Average
}

impl<T: Number> Aggregate for Average<T> {
    type Input<'r> = T;
    type State<A: Allocator + Copy> = (T::Total, u64);
    type Output<'s> = f64;

    #[inline]
    fn init<A: Allocator + Copy>(&self, _: A) -> Result<Self::State<A>, OutOfMemory> {
        Ok(Default::default())
    }

    #[inline]
    fn update<A: Allocator + Copy>(&self, (total, count): &mut Self::State<A>, value: T) {
        T::add_to_total(total, value.widen());
        *count += 1;
    }

    #[inline]
    fn save<A: Allocator + Copy>(&self, state: &Self::State<A>, out: &mut impl Sink) {
        out.write_fixed(*state);
    }

    #[inline]
    fn merge<A: Allocator + Copy>(&self, state: &mut Self::State<A>, piece: &[u8]) {
        // A piece is either one input or a whole state, and a state is always longer.
        if piece.len() == T::SIZE {
            return self.update::<A>(state, T::decode(piece));
        }
        let (total, count): Self::State<A> = Fixed::decode(piece);
        T::add_to_total(&mut state.0, total);
        state.1 += count;
    }

    #[inline]
    fn output<A: Allocator + Copy>(&self, &(total, count): &Self::State<A>) -> Result<f64, Error> {
        Ok(T::total_as_f64(total) / count as f64)
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        true
    }

    #[inline]
    fn save_input(&self, value: T, out: &mut impl Sink) {
        out.write_fixed(value);
    }
}
