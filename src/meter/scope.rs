//! Each thread's current scope, and the batch in which it counts without an atomic operation.
//!
//! # Invariants
//!
//! 1. The current owner, and each that [`with_owner`] has set aside, is kept open by a call of
//!    [`run`] further up this thread's stack. Scopes are closures, so they end in reverse order.
//! 2. A scope's batch is reported before the scope ends, also on a panic. Outside any scope the batch
//!    is reported to nobody.
//! 3. Between calls of the allocator, a batch is at most [`BATCH`] bytes, up or down.
//! 4. The thread's state needs no destructor and no first use, so it works while a thread starts
//!    or ends.

use std::cell::Cell;

use super::{Ledger, backlog, owner::Owner};

/// The most bytes that a scope leaves unreported. Reporting costs about as much as ten small
/// allocations, and this many bytes are some hundreds of them.
pub(crate) const BATCH: usize = 32 << 10;

struct Scope {
    owner: Cell<Option<Owner>>,
    batch: Cell<i64>,
}

impl Scope {
    const fn none() -> Self {
        Self { owner: Cell::new(None), batch: Cell::new(0) }
    }
}

#[cfg(not(memctx_loom))]
thread_local! { static CURRENT: Scope = const { Scope::none() }; }
#[cfg(memctx_loom)]
loom::thread_local! { static CURRENT: Scope = Scope::none(); }

/// The owner that a new allocation gets.
#[inline(always)]
pub(super) fn current_owner() -> Option<Owner> {
    CURRENT.with(|scope| scope.owner.get())
}

#[inline(always)]
fn add_to_batch(bytes: i64) -> i64 {
    CURRENT.with(|scope| {
        scope.batch.update(|batch| batch.wrapping_add(bytes));
        scope.batch.get()
    })
}

/// Counts `bytes` more for the current owner. This and the next two are called inside the allocator.
#[inline(always)]
pub(super) fn count_new(bytes: usize) {
    if add_to_batch(bytes as i64) > BATCH as i64 {
        report_batch();
    }
}

/// Counts `bytes` fewer for `owner`.
///
/// Only the current owner's bytes are batched. So an owner's total is exact whenever none of its
/// scopes runs, whatever other threads are doing.
///
/// # Safety
///
/// An allocation of `owner` has just lost those bytes.
#[inline(always)]
pub(super) unsafe fn count_freed(owner: Option<Owner>, bytes: usize) {
    let change = -(bytes as i64);
    if owner == current_owner() {
        if add_to_batch(change) < -(BATCH as i64) {
            report_batch();
        }
    } else if let Some(owner) = owner {
        // SAFETY: the change is that of one of its allocations.
        unsafe { owner.report_in_allocator(change) }
    }
}

/// Counts a change of size, and returns the allocation's owner from now on.
///
/// # Safety
///
/// An allocation of `owner` has just gone from `old` bytes to `new`.
#[inline(always)]
pub(super) unsafe fn count_resized(owner: Option<Owner>, old: usize, new: usize) -> Option<Owner> {
    match owner {
        // SAFETY: the allocation has lost the difference.
        _ if new <= old => unsafe { count_freed(owner, old - new) },
        // A buffer with no owner joins the current scope, at its full size. Otherwise one that was made
        // before the scope could grow inside it and never be charged.
        None => {
            count_new(new);
            return current_owner();
        }
        _ if owner == current_owner() => count_new(new - old),
        // SAFETY: the change is that of one of its allocations.
        Some(owner) => unsafe { owner.report_in_allocator((new - old) as i64) },
    }
    owner
}

/// Reports the batch with no lock and no user code, so this need not be a safe point.
#[cold]
#[inline(never)]
fn report_batch() {
    if let (Some(owner), bytes) = take_batch()
        && bytes != 0
    {
        // SAFETY: the bytes are the batch of one of its scopes.
        unsafe { owner.report_in_allocator(bytes) }
    }
}

#[inline]
fn take_batch() -> (Option<Owner>, i64) {
    CURRENT.with(|scope| (scope.owner.get(), scope.batch.take()))
}

/// Reports this thread's batch, and has the current ledger do what it put off. The caller is a safe
/// point.
#[inline]
pub(crate) fn settle() {
    if current_owner().is_some() {
        settle_scope();
    }
}

/// Settles if this thread's batch has freed more than it has allocated, and tells whether it had.
pub(crate) fn settle_frees() -> bool {
    let has_freed = CURRENT.with(|scope| scope.owner.get().is_some() && scope.batch.get() < 0);
    if has_freed {
        settle_scope();
    }
    has_freed
}

fn settle_scope() {
    let (Some(owner), bytes) = take_batch() else { return };
    debug_assert!(bytes.unsigned_abs() <= BATCH as u64, "invariant 3");
    // SAFETY: invariant 1.
    let state = unsafe { owner.state() };
    if bytes != 0 {
        state.report(bytes);
    }
    state.catch_up();
}

/// Calls `action` with the ledger of the current scope, if there is one.
pub(crate) fn with_current_ledger<R>(action: impl FnOnce(&dyn Ledger) -> R) -> Option<R> {
    // SAFETY: invariant 1: the scope outlasts this call.
    current_owner().map(|owner| action(unsafe { owner.state() }.ledger()))
}

/// Sets the current scope and its batch aside while `work` runs.
#[inline(always)]
fn with_owner<R>(owner: Option<Owner>, work: impl FnOnce() -> R) -> R {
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

/// Reports the batch of a scope that is about to be set aside, so that a thread has only one batch.
#[inline]
fn interrupt() {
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
pub(super) unsafe fn run<R>(owner: Owner, work: impl FnOnce() -> R) -> R {
    /// Keeps invariant 2.
    struct End;
    impl Drop for End {
        #[inline]
        fn drop(&mut self) {
            settle();
            backlog::drain_unless_helped();
        }
    }
    interrupt();
    with_owner(Some(owner), || {
        let _end = End;
        work()
    })
}

/// Gives no owner to what `work` allocates. This is for the crate's own blocks and bookkeeping. It is
/// no safe point, so it can be called under a lock.
#[inline(always)]
pub(crate) fn pause<R>(work: impl FnOnce() -> R) -> R {
    with_owner(None, work)
}

/// Returns the bytes that `Metered` saw `work` allocate, and charges nobody for them. `work` must
/// allocate at most [`BATCH`] bytes, or the count starts again.
pub(super) fn measure(work: impl FnOnce()) -> i64 {
    pause(|| {
        work();
        take_batch().1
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
    interrupt();
    pause(work)
}
