//! Starting and ending scopes: [`Meter`] runs code with an owner, and [`unmetered`] with none.

use std::sync::Arc;

use super::{
    backlog,
    batch::{report_batch, settle},
    current::{current_owner, pause, with_owner},
    owner::{MeterLedger, OPEN, Owner, OwnerState},
};

/// A handle that keeps an owner open, and starts scopes for it.
pub(crate) struct Meter(Owner);

// SAFETY: a `Meter` is a counted reference to an `OwnerState`, which is `Send` and `Sync`.
unsafe impl Send for Meter {}
// SAFETY: a shared `Meter` gives access only to a shared `OwnerState`, which is `Sync`.
unsafe impl Sync for Meter {}
static_assertions::assert_impl_all!(OwnerState: Send, Sync);

impl Meter {
    /// Creates an owner that reports to `ledger`. The caller must have paused metering, so that the
    /// owner's own memory is not counted.
    pub(crate) fn new(ledger: Arc<dyn MeterLedger>) -> Self {
        backlog::start_helper();
        Self(Owner::new(ledger))
    }

    /// Counts what `work` allocates on this thread.
    #[inline]
    pub(crate) fn scope<R>(&self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` is the owner's `Meter`, and is borrowed for the whole call.
        unsafe { run_scope(self.0, work) }
    }

    /// The ledger that this meter reports to.
    pub(crate) fn ledger(&self) -> &dyn MeterLedger {
        self.state().ledger()
    }

    /// Has the ledger do what it has put off, if anything.
    #[inline]
    pub(crate) fn catch_up(&self) {
        self.state().catch_up();
    }

    #[inline]
    fn state(&self) -> &OwnerState {
        // SAFETY: this meter's `OPEN` claim keeps the owner alive (invariant 1 of `owner`).
        unsafe { self.0.state() }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // SAFETY: `OPEN` is this meter's claim (invariant 1 of `owner`), and the meter is not used
        // again.
        unsafe { self.0.drop_claims(OPEN) }
    }
}

/// Reports the batch of a scope that is about to be set aside, so that a thread has only one batch.
#[inline]
fn report_outer_batch() {
    if current_owner().is_some() {
        report_batch();
    }
}

/// Runs `work` as a scope of `owner`. Its end is a safe point.
///
/// # Safety
///
/// The owner's `Meter` outlives the call.
#[inline]
unsafe fn run_scope<R>(owner: Owner, work: impl FnOnce() -> R) -> R {
    /// Settles when the scope ends, also on a panic (invariant 1 of `batch`).
    struct ScopeEnd;
    impl Drop for ScopeEnd {
        #[inline]
        fn drop(&mut self) {
            settle();
            backlog::drain_unless_helped();
        }
    }
    report_outer_batch();
    with_owner(Some(owner), || {
        let _end = ScopeEnd;
        work()
    })
}

/// Runs `work` without charging what it allocates, even inside a
/// [metering scope](crate::Account::metering).
///
/// Use it for memory that a query happens to create and does not own, such as a cache or a lazily
/// built static. Older allocations that `work` frees or resizes still count for their own accounts.
///
/// ```
/// use std::{alloc::System, sync::OnceLock};
/// use memctx::{Account, Limit, Metered};
///
/// #[global_allocator]
/// static HEAP: Metered<System> = Metered::new(System);
/// static TABLE: OnceLock<Vec<u64>> = OnceLock::new();
///
/// let query = Account::new("query", Limit::NONE);
/// query.metering(|| TABLE.get_or_init(|| memctx::unmetered(|| vec![0; 1000])));
/// assert_eq!(query.used(), 0);
/// ```
pub fn unmetered<R>(work: impl FnOnce() -> R) -> R {
    report_outer_batch();
    pause(work)
}
