//! Counting bytes in the thread's batch, and reporting them to an owner's ledger.
//!
//! The batch is a thread-local sum, so most allocations are counted without an atomic operation.
//!
//! # Invariants
//!
//! 1. A scope's batch is reported before the scope ends, also on a panic. Outside any scope the
//!    batch is reported to nobody.
//! 2. Between calls of the allocator, a batch is at most [`BATCH`] bytes, up or down.

use super::{
    backlog,
    current::{add_to_batch, batch_is_negative, current_owner, pause, take_batch},
    owner::{Owner, OwnerState},
};
use crate::{atomic::Ordering::SeqCst, safe_point};

/// The most bytes that a scope leaves unreported. A larger batch is reported less often, but lets
/// the ledger lag further behind. Reporting costs about as much as ten small allocations, and this
/// many bytes are some hundreds of them.
pub(crate) const BATCH: usize = 32 << 10;

/// Counts `bytes` more for the current owner. Like [`count_freed`] and [`count_resized`], this is
/// called inside the allocator.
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
        // SAFETY: the caller guarantees that an allocation of `owner` has lost these bytes.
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
        // SAFETY: the caller guarantees that the allocation went from `old` to `new`, so it has
        // lost the difference.
        _ if new <= old => unsafe { count_freed(owner, old - new) },
        // A buffer with no owner joins the current scope, at its full size. Otherwise a buffer that
        // was made before the scope could grow inside the scope and never be charged.
        None => {
            count_new(new);
            return current_owner();
        }
        _ if owner == current_owner() => count_new(new - old),
        // SAFETY: the caller guarantees that an allocation of `owner` has grown by this much.
        Some(owner) => unsafe { owner.report_in_allocator((new - old) as i64) },
    }
    owner
}

/// Reports the batch. This takes no lock and runs no user code, so the caller need not be at a safe
/// point.
#[cold]
#[inline(never)]
pub(super) fn report_batch() {
    if let (Some(owner), bytes) = take_batch()
        && bytes != 0
    {
        // SAFETY: `bytes` is the batch of the current scope, whose owner is `owner`.
        unsafe { owner.report_in_allocator(bytes) }
    }
}

/// Reports this thread's batch, and has the current ledger do the work that it put off. The caller
/// must be at a safe point.
#[inline]
pub(crate) fn settle() {
    if current_owner().is_some() {
        settle_scope();
    }
}

/// Settles if this thread's batch has freed more than it has allocated. Returns whether it settled.
pub(crate) fn settle_frees() -> bool {
    let has_freed = batch_is_negative();
    if has_freed {
        settle_scope();
    }
    has_freed
}

fn settle_scope() {
    let (Some(owner), bytes) = take_batch() else { return };
    debug_assert!(bytes.unsigned_abs() <= BATCH as u64, "invariant 2");
    // SAFETY: the current owner is open (invariant 1 of `current`).
    let state = unsafe { owner.state() };
    if bytes != 0 {
        state.report(bytes);
    }
    state.catch_up();
}

impl OwnerState {
    /// Reports the batch of a scope, at a safe point.
    fn report(&self, bytes: i64) {
        // The scope keeps the owner open, so the order in invariant 3 of `owner` does not matter
        // here.
        self.claims.fetch_add(bytes.cast_unsigned(), SeqCst);
        pause(|| self.ledger().add(bytes));
    }
}

impl Owner {
    /// Reports a change of `bytes`, which may be negative, in a way that is safe inside the
    /// allocator. If the ledger puts work off, or the owner's last claim goes, the owner joins the
    /// backlog.
    ///
    /// # Safety
    ///
    /// `bytes` is the batch of one of the owner's scopes, or the change in the size of one of its
    /// allocations.
    #[cold]
    unsafe fn report_in_allocator(self, bytes: i64) {
        // SAFETY: the caller guarantees a scope or an allocation, which keeps the owner alive until
        // the claims are lowered below (invariant 2 of `owner`).
        let state = unsafe { self.state() };
        if bytes > 0 {
            state.claims.fetch_add(bytes.unsigned_abs(), SeqCst);
        }
        if pause(|| safe_point::in_allocator(|| state.ledger().add(bytes))) {
            state.catching_up.request();
            if state.link.try_mark_queued() {
                state.claims.fetch_add(1, SeqCst);
                // SAFETY: this thread has just marked the link, and has added a claim for the
                // backlog.
                unsafe { backlog::push(self) };
            }
        }
        if bytes < 0 && state.claims.fetch_sub(bytes.unsigned_abs(), SeqCst) == bytes.unsigned_abs()
        {
            // The owner must not be freed inside the allocator (invariant 4 of `owner`), so the
            // backlog frees it. With no claims left, nobody else can reach the owner meanwhile.
            state.claims.store(1, SeqCst);
            // SAFETY: the claim just stored is for the backlog. The link is unused, since the
            // backlog had no claim before.
            unsafe { backlog::push(self) };
        }
    }
}
