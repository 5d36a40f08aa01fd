//! Drawing on a budget that the host program already has.

use std::{panic::AssertUnwindSafe, sync::Arc};

use super::Mode;
use crate::sync::contain;

/// A budget outside this crate, for an account to [draw on](crate::Account::drawing_on).
///
/// Its methods are called inside allocations, once a block or reservation, from any thread that
/// uses the account. They must not spill, wait for other holders, or use a
/// [`Shared`](crate::Shared) that is charged to the account, which would deadlock. A panic goes no
/// further than the call, and in `try_grow` counts as a refusal. A budget does not say when it has room
/// again, so its refusal also ends a request that would [wait](crate::Account::reserve_async).
///
/// ```
/// use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
/// use memctx::{Account, Budget, Limit, Reason};
///
/// struct Remaining(AtomicIsize);
///
/// impl Budget for Remaining {
///     fn try_grow(&self, bytes: usize) -> bool {
///         let take = |left: isize| left.checked_sub_unsigned(bytes).filter(|&left| left >= 0);
///         self.0.fetch_update(Relaxed, Relaxed, take).is_ok()
///     }
///     fn force_grow(&self, bytes: usize) {
///         self.0.fetch_sub(bytes as isize, Relaxed);
///     }
///     fn shrink(&self, bytes: usize) {
///         self.0.fetch_add(bytes as isize, Relaxed);
///     }
/// }
///
/// let join = Account::drawing_on("join", Limit::NONE, Remaining(1000.into()));
/// assert_eq!(join.reserve(1001).unwrap_err().reason(), Reason::Budget);
/// ```
pub trait Budget: Send + Sync + 'static {
    /// Takes `bytes` from the budget and returns `true`, or takes nothing and returns `false`.
    fn try_grow(&self, bytes: usize) -> bool;

    /// Takes `bytes` even if that passes the budget, for an overdraft.
    ///
    /// [`Account::check`](crate::Account::check) cannot see that the budget was passed.
    fn force_grow(&self, bytes: usize);

    /// Returns bytes taken earlier.
    fn shrink(&self, bytes: usize);
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        impl<B: Budget + ?Sized> Budget for $pointer<B> {
            fn try_grow(&self, bytes: usize) -> bool {
                (**self).try_grow(bytes)
            }

            fn force_grow(&self, bytes: usize) {
                (**self).force_grow(bytes);
            }

            fn shrink(&self, bytes: usize) {
                (**self).shrink(bytes);
            }
        }
    )*};
}

forward!(Box, Arc);

/// A budget that cannot unwind into an allocation.
pub(super) struct Host(AssertUnwindSafe<Box<dyn Budget>>);

impl Host {
    pub(super) fn new(budget: impl Budget) -> Self {
        Self(AssertUnwindSafe(Box::new(budget)))
    }

    #[inline(never)]
    pub(super) fn draw(&self, bytes: usize, mode: Mode) -> bool {
        match mode {
            // No such memory can exist, and a host's own sums might wrap.
            Mode::Strict | Mode::Optional if bytes > isize::MAX as usize => false,
            Mode::Strict | Mode::Optional => contain(|| self.0.try_grow(bytes)) == Some(true),
            Mode::Overdraft => {
                contain(|| self.0.force_grow(bytes));
                true
            }
        }
    }

    #[inline(never)]
    pub(super) fn repay(&self, bytes: usize) {
        contain(|| self.0.shrink(bytes));
    }
}
