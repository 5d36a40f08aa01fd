//! Counting rows and distinct values.

use allocator_api2::alloc::Allocator;

use crate::{
    OutOfMemory,
    aggregate::{
        Aggregate, Error, Fixed, Sink, Value,
        codec::Codec,
        function::{Put, Tagged, untag},
    },
};

/// The number of rows. Its input is `()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count;

impl Aggregate for Count {
    type Input<'r> = ();
    type State<A: Allocator + Copy> = u64;
    type Output<'s> = u64;

    #[inline]
    fn init<A: Allocator + Copy>(&self, _: A) -> Result<u64, OutOfMemory> {
        Ok(0)
    }

    #[inline]
    fn update<A: Allocator + Copy>(&self, count: &mut u64, (): ()) {
        *count += 1;
    }

    #[inline]
    fn save<A: Allocator + Copy>(&self, count: &u64, out: &mut impl Sink) {
        // A count of 1 is saved as an empty piece, like a single row.
        match count {
            1 => self.save_input((), out),
            _ => out.write_fixed(*count),
        }
    }

    #[inline]
    fn merge<A: Allocator + Copy>(&self, count: &mut u64, piece: &[u8]) {
        *count += if piece.is_empty() { 1 } else { u64::decode(piece) };
    }

    #[inline]
    fn output<A: Allocator + Copy>(&self, count: &u64) -> Result<u64, Error> {
        Ok(*count)
    }

    #[inline]
    fn has_save_input(&self) -> bool {
        true
    }

    #[inline(always)]
    fn save_input(&self, (): (), out: &mut impl Sink) {
        out.write(&[]);
    }
}

typed_aggregate! {
    /// The exact number of different values, compared by their bytes. As in SQL, 0.0 and -0.0
    /// are one value, and so are all NaNs.
    ///
    /// The values of a group need not fit in memory: the operator first groups by key and value
    /// together, for which it uses half of its limit.
    CountDistinct
}

/// The tag of a piece that is one distinct value.
const VALUE: usize = 0;
/// The tag of a piece that is a count of distinct values.
const COUNT: usize = 1;

impl<T: Value + ?Sized> Aggregate for CountDistinct<T> {
    type Input<'r> = T::Ref<'r>;
    type State<A: Allocator + Copy> = u64;
    type Output<'s> = u64;

    #[inline]
    fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<u64, OutOfMemory> {
        Count.init(alloc)
    }

    #[inline]
    fn update<A: Allocator + Copy>(&self, _: &mut u64, _: T::Ref<'_>) {}

    #[inline]
    fn save<A: Allocator + Copy>(&self, count: &u64, out: &mut impl Sink) {
        if *count > 0 {
            Count.save::<A>(count, &mut Tagged::new(out, COUNT));
        }
    }

    #[inline]
    fn merge<A: Allocator + Copy>(&self, count: &mut u64, piece: &[u8]) {
        match untag(piece) {
            (VALUE, _) => *count += 1,
            (_, piece) => Count.merge::<A>(count, piece),
        }
    }

    #[inline]
    fn output<A: Allocator + Copy>(&self, count: &u64) -> Result<u64, Error> {
        Ok(*count)
    }

    fn has_save_input(&self) -> bool {
        true
    }

    fn save_input(&self, _: T::Ref<'_>, _: &mut impl Sink) {}

    fn has_save_distinct(&self) -> bool {
        true
    }

    #[inline]
    fn save_distinct(&self, value: T::Ref<'_>, out: &mut impl Sink) {
        Tagged::new(out, VALUE).put(T::Codec::canonical(T::to_raw(value)));
    }
}
