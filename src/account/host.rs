//! Drawing on a budget that the host program already has.

use std::{panic::AssertUnwindSafe, sync::Arc};

use super::Mode;
use crate::{
    meter, safe_point,
    sync::{
        AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering::SeqCst, catch_panic, lock,
        thread_number,
    },
    wake,
};

/// A budget outside this crate, for an account to [draw on](crate::Account::drawing_on).
///
/// Its methods are called inside a context's allocations, once for each block or change of a
/// reservation, from any thread that uses the account. They must not spill, wait for other holders,
/// or use a [`Shared`](crate::Shared) that is charged to the account, which would deadlock. A panic
/// goes no further than the call, and in `try_grow` counts as a refusal. A budget does not say when
/// it has room again, so its refusal also ends a request that would
/// [wait](crate::Account::reserve_async).
///
/// The methods are never called inside the global allocator. A budget therefore learns of
/// [metered](crate::Account::metering) memory a little later, and perhaps on another thread. If a
/// budget owns memory that was metered to its own accounts, the budget and the accounts keep each
/// other alive. Allocate such memory [`unmetered`](crate::unmetered).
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

/// Wraps a [`Budget`] so that it cannot unwind into an allocation, and is never called inside the
/// global allocator. Charges and releases made there go into a *backlog*, `owed` and `freed`, which
/// is reported to the budget at a safe point.
///
/// # Invariants
///
/// 1. The bytes drawn from the budget are the top account's total, less `owed` and plus `freed`.
/// 2. `owed` and `freed` fall only after the budget has been told. While anything is owed, each
///    release goes to `freed`, so the budget never gets back more than it has given.
pub(super) struct HostBudget {
    budget: AssertUnwindSafe<Box<dyn Budget>>,
    /// The charges that the budget has not been told of yet.
    owed: AtomicU64,
    /// The releases that the budget has not been told of yet.
    freed: AtomicU64,
    /// Held while the backlog is reported, so that threads take turns.
    turn: Mutex<()>,
    /// The number of the thread that holds `turn`, or 0.
    reporting_thread: AtomicUsize,
    /// Whether the budget itself used the account during this turn, which may have added to the
    /// backlog.
    is_reentered: AtomicBool,
}

impl HostBudget {
    pub(super) fn new(budget: impl Budget) -> Self {
        Self {
            budget: AssertUnwindSafe(meter::pause(|| Box::new(budget))),
            owed: AtomicU64::new(0),
            freed: AtomicU64::new(0),
            turn: Mutex::default(),
            reporting_thread: AtomicUsize::new(0),
            is_reentered: AtomicBool::new(false),
        }
    }

    /// Calls the budget, and returns `None` if it panics. Metering is paused, because what a budget
    /// allocates belongs to the host and not to the scope that happens to call it.
    #[inline]
    fn call<R>(&self, method: impl FnOnce(&dyn Budget) -> R) -> Option<R> {
        meter::pause(|| catch_panic(|| method(&**self.budget)))
    }

    /// Draws `bytes` from the budget, and returns whether the budget allowed that.
    #[inline(never)]
    pub(super) fn draw(&self, bytes: usize, mode: Mode) -> bool {
        match mode {
            // No allocation can be this large, and the host's own arithmetic might wrap.
            Mode::Strict | Mode::Optional if bytes > isize::MAX as usize => false,
            Mode::Strict | Mode::Optional => {
                self.catch_up();
                self.call(|budget| budget.try_grow(bytes)) == Some(true)
            }
            Mode::Overdraft if safe_point::put_off_if_in_allocator() => {
                self.owed.fetch_add(bytes as u64, SeqCst);
                true
            }
            Mode::Overdraft => {
                self.call(|budget| budget.force_grow(bytes));
                true
            }
        }
    }

    #[inline(never)]
    pub(super) fn repay(&self, bytes: usize) {
        if safe_point::put_off_if_in_allocator() {
            self.freed.fetch_add(bytes as u64, SeqCst);
        } else if self.owed.load(SeqCst) > 0 {
            // The budget may not have been told of the matching charge yet (invariant 2).
            self.freed.fetch_add(bytes as u64, SeqCst);
            self.catch_up();
        } else {
            self.call(|budget| budget.shrink(bytes));
        }
    }

    /// Reports the backlog to the budget. The report is complete when this returns, unless the call
    /// comes from inside the budget.
    #[inline]
    pub(super) fn catch_up(&self) {
        if self.owed.load(SeqCst) > 0 || self.freed.load(SeqCst) > 0 {
            self.report_backlog_in_turn();
        }
    }

    /// Reports the backlog under the lock. A thread waits for the lock instead of skipping the
    /// report. Otherwise its request could be refused for bytes that another thread is still giving
    /// back.
    #[cold]
    fn report_backlog_in_turn(&self) {
        if self.reporting_thread.load(SeqCst) == thread_number() {
            return self.is_reentered.store(true, SeqCst);
        }
        // The budget may wake a task, which must not run under the lock.
        wake::after(|| {
            let _turn = lock(&self.turn);
            self.reporting_thread.store(thread_number(), SeqCst);
            self.report_backlog();
            while self.is_reentered.swap(false, SeqCst) {
                self.report_backlog();
            }
            self.reporting_thread.store(0, SeqCst);
        });
    }

    fn report_backlog(&self) {
        // Bytes are owed before they can be freed. Reading `freed` first ensures that the charge of
        // every release seen here is seen too.
        let freed = self.freed.load(SeqCst);
        let owed = self.owed.load(SeqCst);
        if owed > freed {
            self.call(|budget| budget.force_grow((owed - freed) as usize));
        } else if freed > owed {
            self.call(|budget| budget.shrink((freed - owed) as usize));
        }
        self.owed.fetch_sub(owed, SeqCst);
        self.freed.fetch_sub(freed, SeqCst);
    }
}
