//! The trait that names borrowed data apart from its lifetime and its allocator.
#![forbid(unsafe_code)]

use allocator_api2::alloc::Allocator;

/// Names a type that is generic over a lifetime and an allocator: the data in an
/// [`Owned`](crate::Owned), or what a [`Branch`](crate::Branch) returns.
pub trait Family: 'static {
    /// The data, whose references into the context last for `'a` and whose collections use `A`.
    type Of<'a, A: Allocator + Copy + 'a>;
}
