//! Each thread's current scope: the owner that new allocations get, and the unreported batch.
//!
//! # Invariants
//!
//! 1. The current owner, and each owner that [`with_owner`] has set aside, is kept open by a call
//!    of `Meter::scope` further up this thread's stack. Scopes are closures, so they end in reverse
//!    order.
//! 2. The thread's state needs no destructor and no lazy initialisation, so it works while a thread
//!    starts or ends.

use std::{cell::Cell, hint::black_box};

use super::owner::{MeterLedger, Owner};

struct CurrentScope {
    owner: Cell<Option<Owner>>,
    batch: Cell<i64>,
}

impl CurrentScope {
    const fn none() -> Self {
        Self { owner: Cell::new(None), batch: Cell::new(0) }
    }
}

#[cfg(not(memctx_loom))]
thread_local! { static CURRENT: CurrentScope = const { CurrentScope::none() }; }
#[cfg(memctx_loom)]
loom::thread_local! { static CURRENT: CurrentScope = CurrentScope::none(); }

/// The owner that a new allocation gets.
#[inline(always)]
pub(super) fn current_owner() -> Option<Owner> {
    CURRENT.with(|scope| scope.owner.get())
}

#[inline(always)]
pub(super) fn add_to_batch(bytes: i64) -> i64 {
    CURRENT.with(|scope| {
        scope.batch.update(|batch| batch.wrapping_add(bytes));
        scope.batch.get()
    })
}

/// Returns the current owner and its batch, and leaves the batch at 0.
#[inline]
pub(super) fn take_batch() -> (Option<Owner>, i64) {
    CURRENT.with(|scope| (scope.owner.get(), scope.batch.take()))
}

/// Calls `action` with the ledger of the current scope, if there is one.
pub(crate) fn with_current_ledger<R>(action: impl FnOnce(&dyn MeterLedger) -> R) -> Option<R> {
    // SAFETY: the current owner stays open until its scope ends (invariant 1), which is after this
    // call.
    current_owner().map(|owner| action(unsafe { owner.state() }.ledger()))
}

/// Calls `work` with `owner` as the current owner and an empty batch. The previous owner and batch
/// are restored afterwards, also on a panic.
#[inline(always)]
pub(super) fn with_owner<R>(owner: Option<Owner>, work: impl FnOnce() -> R) -> R {
    struct SetAside(Option<Owner>, i64);
    impl Drop for SetAside {
        #[inline(always)]
        fn drop(&mut self) {
            CURRENT.with(|scope| {
                scope.owner.set(self.0);
                scope.batch.set(self.1);
            });
        }
    }
    let _outer = CURRENT.with(|scope| SetAside(scope.owner.replace(owner), scope.batch.take()));
    work()
}

/// Calls `work` with metering paused, so that what it allocates has no owner. This is for the
/// crate's own blocks and bookkeeping. It reports nothing, so it can be called under a lock.
#[inline(always)]
pub(crate) fn pause<R>(work: impl FnOnce() -> R) -> R {
    with_owner(None, work)
}

/// Returns the bytes that `Metered` saw `work` allocate, and charges nobody for them. `work` must
/// allocate at most `BATCH` bytes, or the count starts again.
fn measure(work: impl FnOnce()) -> i64 {
    pause(|| {
        work();
        take_batch().1
    })
}

/// Whether this thread is in a scope whose batch has freed more than it has allocated.
#[inline]
pub(super) fn batch_is_negative() -> bool {
    CURRENT.with(|scope| scope.owner.get().is_some() && scope.batch.get() < 0)
}

/// Whether the global allocator is a `Metered`, which is so if it counts a trial allocation.
pub(super) fn is_allocator_installed() -> bool {
    let mut probe = None;
    measure(|| probe = Some(black_box(Box::new(0u8)))) != 0
}
