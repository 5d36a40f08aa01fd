//! The aggregates that come with the crate. Each implements [`Aggregate`](super::Aggregate).
//!
//! [`count`] is the simplest, and the one to read first. [`sum`] has sums and averages, [`pick`]
//! the aggregates that keep one input, and [`list`] those that keep all. [`optional`] and
//! [`compound`] wrap other aggregates, and tag each saved piece so that merging can find the
//! aggregate that wrote it.

/// Declares an aggregate that has no settings but the type of its input.
macro_rules! typed_aggregate {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<T: ?Sized>(std::marker::PhantomData<fn(&T)>);

        impl<T: ?Sized> $name<T> {
            /// Makes the aggregate.
            #[must_use]
            pub const fn new() -> Self {
                Self(std::marker::PhantomData)
            }
        }

        impl<T: ?Sized> Default for $name<T> {
            fn default() -> Self {
                Self::new()
            }
        }

        impl<T: ?Sized> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T: ?Sized> Copy for $name<T> {}

        impl<T: ?Sized> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}<{}>", stringify!($name), std::any::type_name::<T>())
            }
        }
    };
}

mod compound;
mod count;
mod list;
mod optional;
mod pick;
mod sum;

pub use compound::Outputs;
pub use count::{Count, CountDistinct};
pub use list::{Concat, Items, List};
pub use optional::Optional;
pub use pick::{First, Last, Max, Min};
pub use sum::{Average, Number, Sum};
