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

/// The most bytes that a scope leaves unreported. Reporting costs about as much as ten small
/// allocations, and this many bytes are some hundreds of them.
pub(crate) const BATCH: usize = 32 << 10;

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
pub(super) fn report_batch() {
    if let (Some(owner), bytes) = take_batch()
        && bytes != 0
    {
        // SAFETY: the bytes are the batch of one of its scopes.
        unsafe { owner.report_in_allocator(bytes) }
    }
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
    let has_freed = batch_is_negative();
    if has_freed {
        settle_scope();
    }
    has_freed
}

fn settle_scope() {
    let (Some(owner), bytes) = take_batch() else { return };
    debug_assert!(bytes.unsigned_abs() <= BATCH as u64, "invariant 2");
    // SAFETY: invariant 1.
    let state = unsafe { owner.state() };
    if bytes != 0 {
        state.report(bytes);
    }
    state.catch_up();
}

impl OwnerState {
    /// Reports the batch of a scope, at a safe point.
    fn report(&self, bytes: i64) {
        // The scope keeps the owner open, so the order of invariant 3 does not matter here.
        self.claims.fetch_add(bytes.cast_unsigned(), SeqCst);
        pause(|| self.ledger().add(bytes));
    }
}

impl Owner {
    /// Reports that the owner has `bytes` more, or fewer, in a way that is safe inside the allocator.
    ///
    /// # Safety
    ///
    /// `bytes` is the batch of one of the owner's scopes, or the change in the size of one of its
    /// allocations.
    #[cold]
    unsafe fn report_in_allocator(self, bytes: i64) {
        // SAFETY: the scope or the allocation keeps it alive (invariant 2) until claims are lowered.
        let state = unsafe { self.state() };
        if bytes > 0 {
            state.claims.fetch_add(bytes.unsigned_abs(), SeqCst);
        }
        if pause(|| safe_point::in_allocator(|| state.ledger().add(bytes))) {
            state.catching_up.request();
            if state.link.try_mark_queued() {
                state.claims.fetch_add(1, SeqCst);
                // SAFETY: the link and a claim have just been taken for the backlog.
                unsafe { backlog::push(self) };
            }
        }
        if bytes < 0 && state.claims.fetch_sub(bytes.unsigned_abs(), SeqCst) == bytes.unsigned_abs()
        {
            // Invariant 4. With no claims left, nobody else can reach the owner.
            state.claims.store(1, SeqCst);
            // SAFETY: the claim is the backlog's, and the link is free since the backlog had no claim.
            unsafe { backlog::push(self) };
        }
    }
}
