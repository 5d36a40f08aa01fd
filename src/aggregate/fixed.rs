//! [`Fixed`], the trait of fixed-width values, and its implementations for standard types.

/// A value that always encodes to the same number of bytes.
///
/// Numbers, `bool`, `()`, and arrays, tuples and options of such values implement it. Implement it
/// for a type of your own to use that as a key, an input or a piece of state.
///
/// ```
/// use memctx::aggregate::Fixed;
///
/// #[derive(Clone, Copy, PartialEq, Eq, Hash)]
/// struct Date { year: i16, day: u16 }
///
/// impl Fixed for Date {
///     const SIZE: usize = 4;
///
///     fn encode(&self, out: &mut impl FnMut(&[u8])) {
///         (self.year, self.day).encode(out);
///     }
///
///     fn decode(bytes: &[u8]) -> Self {
///         let (year, day) = Fixed::decode(bytes);
///         Date { year, day }
///     }
/// }
/// ```
pub trait Fixed: Copy + Send + 'static {
    /// The length of the encoding, in bytes.
    const SIZE: usize;

    /// Passes [`SIZE`](Self::SIZE) bytes to `out`, in any number of calls.
    fn encode(&self, out: &mut impl FnMut(&[u8]));

    /// Rebuilds a value from the bytes that [`encode`](Self::encode) gave.
    ///
    /// # Panics
    ///
    /// May panic if `bytes` is anything else.
    fn decode(bytes: &[u8]) -> Self;

    /// Returns the canonical form of `value`, which is the same for all values equal to it. By
    /// default, `value` itself.
    ///
    /// [`CountDistinct`](super::CountDistinct) compares canonical forms. As in SQL, a float has one
    /// zero and one NaN.
    #[inline]
    fn canonical(value: Self) -> Self {
        value
    }
}

macro_rules! fixed_numbers {
    ($($number:ty $({ $more:item })?),*) => {$(
        impl Fixed for $number {
            const SIZE: usize = size_of::<Self>();

            #[inline]
            fn encode(&self, out: &mut impl FnMut(&[u8])) {
                out(&self.to_le_bytes());
            }

            #[inline]
            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().expect("as many bytes as were encoded"))
            }

            $($more)?
        }
    )*};
}
fixed_numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! fixed_floats {
    ($($float:ty),*) => {
        fixed_numbers!($($float {
            #[inline]
            fn canonical(value: Self) -> Self {
                // Adding zero turns -0.0 into 0.0, and changes no other number.
                if value.is_nan() { Self::NAN } else { value + 0.0 }
            }
        }),*);
    };
}
fixed_floats!(f32, f64);

impl Fixed for bool {
    const SIZE: usize = 1;

    #[inline]
    fn encode(&self, out: &mut impl FnMut(&[u8])) {
        out(&[u8::from(*self)]);
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

impl Fixed for () {
    const SIZE: usize = 0;

    #[inline]
    fn encode(&self, _: &mut impl FnMut(&[u8])) {}

    #[inline]
    fn decode(_: &[u8]) {}
}

impl<T: Fixed> Fixed for Option<T> {
    const SIZE: usize = 1 + T::SIZE;

    #[inline]
    fn encode(&self, out: &mut impl FnMut(&[u8])) {
        self.is_some().encode(out);
        match self {
            Some(value) => value.encode(out),
            None => (0..T::SIZE).for_each(|_| out(&[0])),
        }
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Self {
        bool::decode(bytes).then(|| T::decode(&bytes[1..]))
    }

    #[inline]
    fn canonical(value: Self) -> Self {
        value.map(T::canonical)
    }
}

impl<T: Fixed, const N: usize> Fixed for [T; N] {
    const SIZE: usize = N * T::SIZE;

    #[inline]
    fn encode(&self, out: &mut impl FnMut(&[u8])) {
        self.iter().for_each(|item| item.encode(out));
    }

    #[inline]
    fn decode(mut bytes: &[u8]) -> Self {
        std::array::from_fn(|_| decode_next(&mut bytes))
    }

    #[inline]
    fn canonical(value: Self) -> Self {
        value.map(T::canonical)
    }
}

/// Decodes a value from the front of `bytes`, and advances `bytes` past it.
#[inline]
fn decode_next<T: Fixed>(bytes: &mut &[u8]) -> T {
    let (first, rest) = bytes.split_at(T::SIZE);
    *bytes = rest;
    T::decode(first)
}

macro_rules! fixed_tuples {
    ($(($($field:tt $T:ident),+))*) => {$(
        impl<$($T: Fixed),+> Fixed for ($($T,)+) {
            const SIZE: usize = 0 $(+ $T::SIZE)+;

            #[inline]
            fn encode(&self, out: &mut impl FnMut(&[u8])) {
                $(self.$field.encode(out);)+
            }

            #[inline]
            fn decode(mut bytes: &[u8]) -> Self {
                ($(decode_next::<$T>(&mut bytes),)+)
            }

            #[inline]
            fn canonical(value: Self) -> Self {
                ($($T::canonical(value.$field),)+)
            }
        }
    )*};
}
fixed_tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}
