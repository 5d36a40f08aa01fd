//! A future whose every poll is a scope.
//!
//! # Invariants
//!
//! 1. `future` is pinned whenever the wrapper is. Nothing moves it out, and the wrapper has no
//!    destructor and no `Unpin` of its own.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::Meter;

struct EachPoll<F, H> {
    // Dropped first, so that what it frees finds the account as it was.
    future: F,
    holder: H,
    meter_of: fn(&H) -> &Meter,
}

/// Polls `future` in scopes of the meter that `holder` has.
pub(crate) fn meter_each_poll<F: Future, H>(
    future: F,
    holder: H,
    meter_of: fn(&H) -> &Meter,
) -> impl Future<Output = F::Output> {
    EachPoll { future, holder, meter_of }
}

impl<F: Future, H> Future for EachPoll<F, H> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // SAFETY: nothing is moved out of it.
        let this = unsafe { self.get_unchecked_mut() };
        // SAFETY: invariant 1.
        let future = unsafe { Pin::new_unchecked(&mut this.future) };
        (this.meter_of)(&this.holder).scope(|| future.poll(cx))
    }
}
