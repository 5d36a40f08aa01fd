//! The owner of metered allocations. It is reference counted, and lives until the last of its
//! allocations is freed.
//!
//! # Invariants
//!
//! 1. An owner is freed only when its `claims` fall to 0. The claims are the sum of three parts:
//!    [`OPEN`] while its `Meter` exists, the bytes that have been reported for it, and 1 while it
//!    is in the backlog.
//! 2. A batch belongs to a scope, which borrows the `Meter`. So once `OPEN` is gone no batch is
//!    outstanding, and each live allocation keeps its owner alive. Until then the reported bytes
//!    can be negative, since a free can be reported before its allocation is.
//! 3. Claims are raised before an increase is reported to the ledger, and lowered after a decrease
//!    is reported. So the owner outlives each call of its ledger.
//! 4. An owner is never freed inside the allocator, since dropping a ledger takes locks and can run
//!    user code.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr},
    },
};

use super::errand::Errand;
use crate::{
    atomic::{AtomicU64, Ordering::SeqCst},
    safe_point, sanitizer,
};

/// The claim of a `Meter`, which keeps its owner *open*. It exceeds any number of bytes that can be
/// allocated, so the claims stay above 0 even while the reported bytes are negative.
pub(super) const OPEN: u64 = 1 << 62;

/// What a meter reports to. Metering is paused while it is called.
pub(crate) trait MeterLedger: Any + Send + Sync {
    /// Adds `bytes`, which may be negative, to the owner's total. This is also called inside the
    /// allocator.
    fn add(&self, bytes: i64);

    /// Does the work that calls of `add` have put off. This is called only at a safe point.
    fn catch_up(&self);
}

/// An owner's place in the backlog.
#[derive(Default)]
pub(super) struct BacklogLink {
    pub(super) is_queued: AtomicBool,
    pub(super) next: AtomicPtr<OwnerState>,
}

impl BacklogLink {
    /// Marks the owner as being in the backlog. Returns `false` if it was marked already.
    pub(super) fn try_mark_queued(&self) -> bool {
        !self.is_queued.swap(true, SeqCst)
    }
}

/// The heap allocation that an [`Owner`] points to.
pub(super) struct OwnerState {
    ledger: AssertUnwindSafe<Arc<dyn MeterLedger>>,
    pub(super) claims: AtomicU64,
    pub(super) catching_up: Errand,
    pub(super) link: BacklogLink,
}

/// An uncounted pointer to an owner. Whoever uses one must *keep the owner alive*, by one of the
/// claims of invariant 1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner(pub(super) NonNull<OwnerState>);

impl OwnerState {
    pub(super) fn ledger(&self) -> &dyn MeterLedger {
        &**self.ledger
    }
}

impl Owner {
    /// Creates an owner whose one claim, [`OPEN`], belongs to the caller.
    pub(super) fn new(ledger: Arc<dyn MeterLedger>) -> Self {
        let state = OwnerState {
            ledger: AssertUnwindSafe(ledger),
            claims: AtomicU64::new(OPEN),
            catching_up: Errand::default(),
            link: BacklogLink::default(),
        };
        let state = NonNull::from(Box::leak(Box::new(state)));
        // A leak checker does not see the tags, which may come to be the only references.
        sanitizer::keep_from_leak_reports(state.addr().get());
        Self(state)
    }

    /// # Safety
    ///
    /// The caller keeps the owner alive for `'a`.
    #[inline]
    pub(super) unsafe fn state<'a>(self) -> &'a OwnerState {
        // SAFETY: the caller guarantees that the owner is alive, and no mutable reference to it is
        // ever made.
        unsafe { self.0.as_ref() }
    }

    /// Drops `claims` claims at a safe point, and frees the owner if they were the last.
    ///
    /// # Safety
    ///
    /// The caller has those claims, and does not use the owner again.
    pub(super) unsafe fn drop_claims(self, claims: u64) {
        debug_assert!(safe_point::is_outside_allocator(), "invariant 4");
        // SAFETY: the caller guarantees that it has these claims, which keep the owner alive
        // (invariant 1).
        let before = unsafe { self.state() }.claims.fetch_sub(claims, SeqCst);
        debug_assert!(before >= claims, "invariant 2");
        if before == claims {
            // SAFETY: no claim is left, so nobody else can reach the owner (invariant 1).
            // `Self::new` made it from a box.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}
