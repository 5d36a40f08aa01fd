//! A future whose every poll is a scope.
//!
//! # Invariants
//!
//! 1. `future` is pinned whenever the wrapper is. Nothing moves it out, it is dropped in place,
//!    and the wrapper has no `Unpin` of its own.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::scope::Meter;

struct EachPoll<F, H> {
    /// `None` only while the wrapper is dropped.
    future: Option<F>,
    holder: H,
    meter_of: fn(&H) -> &Meter,
}

/// Polls `future` in scopes of the meter that `holder` has.
pub(crate) fn meter_each_poll<F: Future, H>(
    future: F,
    holder: H,
    meter_of: fn(&H) -> &Meter,
) -> impl Future<Output = F::Output> {
    EachPoll { future: Some(future), holder, meter_of }
}

impl<F: Future, H> Future for EachPoll<F, H> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // SAFETY: nothing is moved out of `this` (invariant 1).
        let this = unsafe { self.get_unchecked_mut() };
        // SAFETY: the wrapper is pinned, so `future` is too (invariant 1).
        let future = unsafe { Pin::new_unchecked(&mut this.future) };
        let future = future.as_pin_mut().expect("it has not been dropped");
        (this.meter_of)(&this.holder).scope(|| future.poll(cx))
    }
}

impl<F, H> Drop for EachPoll<F, H> {
    /// Drops the future in a scope. A cancelled future frees all that it holds, and frees are
    /// batched only in a scope.
    fn drop(&mut self) {
        (self.meter_of)(&self.holder).scope(|| self.future = None);
    }
}
