//! Waking tasks from inside a charge or a release.
//!
//! A waker is user code. It is called with none of our locks held, and its panic goes no further.
#![forbid(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    mem::ManuallyDrop,
    task::Waker,
};

use smallvec::SmallVec;

use crate::{meter, sync::contain};

/// The most wakers that can be collected without allocating. A larger value costs stack space. The exact value is arbitrary.
const INLINE_WAKERS: usize = 8;

/// Wakers that were collected under a lock. A few need no allocation.
pub(crate) type Wakers = SmallVec<[Waker; INLINE_WAKERS]>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    Immediate,
    /// The thread is inside [`after`].
    Postponed,
    /// The same, and `POSTPONED` has wakers.
    Pending,
}

// Neither has a destructor, so both work while a thread ends. The list is empty outside `after`.
thread_local! {
    static TIMING: Cell<Timing> = const { Cell::new(Timing::Immediate) };
    static POSTPONED: RefCell<ManuallyDrop<Option<Wakers>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Wakes each of `wakers`, now or at the end of the enclosing [`after`].
///
/// A waker may release memory, as when it drops its task, and so cause another to be woken. That one
/// is called after the first has returned, so a long line of them needs no deep stack.
pub(crate) fn wake(wakers: &mut Wakers) {
    for waker in wakers.drain(..) {
        if TIMING.get() == Timing::Immediate {
            after(|| call(waker));
        } else {
            TIMING.set(Timing::Pending);
            POSTPONED.with_borrow_mut(|postponed| postponed.get_or_insert_default().push(waker));
        }
    }
}

/// What a waker allocates is its runtime's, and so is not charged to the scope that happens to call it.
fn call(waker: Waker) {
    meter::pause(|| contain(|| waker.wake()));
}

/// Runs `work`, which may charge or release under a lock, and ends by unlocking it.
/// Tasks are woken afterwards.
#[inline(always)]
pub(crate) fn after<R>(work: impl FnOnce() -> R) -> R {
    struct Outermost;
    impl Drop for Outermost {
        #[inline(always)]
        fn drop(&mut self) {
            if TIMING.replace(Timing::Immediate) == Timing::Pending {
                wake_postponed();
            }
        }
    }
    let _outermost = (TIMING.get() == Timing::Immediate).then(|| {
        TIMING.set(Timing::Postponed);
        Outermost
    });
    work()
}

#[cold]
fn wake_postponed() {
    TIMING.set(Timing::Postponed);
    while let Some(wakers) = POSTPONED.with_borrow_mut(|postponed| postponed.take()) {
        wakers.into_iter().for_each(call);
    }
    TIMING.set(Timing::Immediate);
}
