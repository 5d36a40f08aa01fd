//! Waking tasks from inside a charge or a release.
//!
//! A waker is user code. It is called with none of this crate's locks held, and a panic in it is
//! caught. Code that charges or releases under a lock runs inside [`after`], which postpones the
//! wake-ups until the lock is released.
#![forbid(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    mem::ManuallyDrop,
    task::Waker,
};

use smallvec::SmallVec;

use crate::{meter, sync::catch_panic};

/// The most wakers that can be collected without allocating. A larger value costs stack space. The
/// exact value is arbitrary.
const INLINE_WAKERS: usize = 8;

/// Wakers that were collected under a lock, to be woken once it is released.
pub(crate) type Wakers = SmallVec<[Waker; INLINE_WAKERS]>;

/// When this thread calls the wakers that are passed to [`wake`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    Immediate,
    /// The thread is inside [`after`].
    Postponed,
    /// The thread is inside [`after`], and `POSTPONED` has wakers.
    Pending,
}

// Neither variable has a destructor, so both still work while the thread exits. Nothing leaks,
// because `POSTPONED` is empty outside `after`.
thread_local! {
    static TIMING: Cell<Timing> = const { Cell::new(Timing::Immediate) };
    static POSTPONED: RefCell<ManuallyDrop<Option<Wakers>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Wakes each of `wakers`, now or at the end of the enclosing [`after`].
///
/// A waker may release memory, as when it drops its task, and so cause another task to be woken.
/// The second waker is called after the first has returned, so a long cascade cannot overflow the
/// stack.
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

/// Calls a waker. Metering is paused, because what a waker allocates belongs to its runtime and not
/// to the scope that happens to call it.
fn call(waker: Waker) {
    meter::pause(|| catch_panic(|| waker.wake()));
}

/// Runs `work`, and postpones every wake-up that it causes until the outermost `after` returns.
/// `work` may therefore charge or release under a lock, provided that it unlocks before it returns.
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
