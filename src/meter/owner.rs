//! The owner of metered allocations, which lives until the last of them is freed.
//!
//! # Invariants
//!
//! 1. An owner is freed only when its `claims` fall to 0. They are the sum of `OPEN` while its
//!    [`Meter`] exists, the bytes that have been reported for it, and 1 while it is in the backlog.
//! 2. A batch belongs to a scope, which borrows the `Meter`. So once `OPEN` is gone no batch is
//!    outstanding, and each live allocation keeps its owner alive. Until then the reported bytes can
//!    be negative, since a free can be reported before its allocation is.
//! 3. Claims are raised before the ledger hears of more bytes, and lowered after it has heard of
//!    fewer. So the owner outlives each call of its ledger.
//! 4. An owner is never freed inside the allocator, since dropping a ledger takes locks and can run
//!    user code.

use std::{any::Any, panic::AssertUnwindSafe, ptr::NonNull, sync::Arc};

use super::{Errand, backlog, pause, scope};
use crate::{
    safe_point, sanitizer,
    sync::{AtomicU64, Ordering::SeqCst},
};

/// More than any number of bytes that can be allocated.
const OPEN: u64 = 1 << 62;

/// What a meter reports to. Metering is paused while it is called.
pub(crate) trait Ledger: Any + Send + Sync {
    /// Records that the owner has `bytes` more, or fewer. This is also called inside the allocator.
    fn add(&self, bytes: i64);

    /// Does what calls of `add` put off. This is called only at a safe point.
    fn catch_up(&self);
}

pub(super) struct State {
    ledger: AssertUnwindSafe<Arc<dyn Ledger>>,
    claims: AtomicU64,
    catching_up: Errand,
    pub(super) link: backlog::Link,
}

/// The address of an owner. Whoever uses one must *keep it alive*, by one of the claims of invariant 1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner(pub(super) NonNull<State>);

/// The right to start scopes for an owner.
pub(crate) struct Meter(Owner);

// SAFETY: a `Meter` is a counted reference to a `State`, which is `Send` and `Sync`.
unsafe impl Send for Meter {}
// SAFETY: as above.
unsafe impl Sync for Meter {}
static_assertions::assert_impl_all!(State: Send, Sync);

impl Meter {
    /// The caller has paused metering.
    pub(crate) fn new(ledger: Arc<dyn Ledger>) -> Self {
        backlog::start_helper();
        let state = State {
            ledger: AssertUnwindSafe(ledger),
            claims: AtomicU64::new(OPEN),
            catching_up: Errand::default(),
            link: backlog::Link::default(),
        };
        let state = NonNull::from(Box::leak(Box::new(state)));
        // A leak checker does not see the tags, which may come to be the only references.
        sanitizer::keep_from_leak_reports(state.addr().get());
        Self(Owner(state))
    }

    /// Counts what `work` allocates on this thread.
    #[inline]
    pub(crate) fn scope<R>(&self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` keeps the owner open until the scope has ended.
        unsafe { scope::run(self.0, work) }
    }

    /// Its ledger.
    pub(crate) fn ledger(&self) -> &dyn Ledger {
        self.state().ledger()
    }

    /// Has the ledger do what it has put off, if anything.
    #[inline]
    pub(crate) fn catch_up(&self) {
        self.state().catch_up();
    }

    #[inline]
    fn state(&self) -> &State {
        // SAFETY: invariant 1.
        unsafe { self.0.state() }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // SAFETY: `OPEN` is this meter's claim (invariant 1).
        unsafe { self.0.give_up(OPEN) }
    }
}

impl State {
    pub(super) fn ledger(&self) -> &dyn Ledger {
        &**self.ledger
    }

    /// Reports the batch of a scope, at a safe point.
    pub(super) fn report(&self, bytes: i64) {
        // The scope keeps the owner open, so the order of invariant 3 does not matter here.
        self.claims.fetch_add(bytes.cast_unsigned(), SeqCst);
        pause(|| self.ledger.add(bytes));
    }

    #[inline]
    pub(super) fn catch_up(&self) {
        self.catching_up.run(|| pause(|| self.ledger.catch_up()));
    }
}

impl Owner {
    /// # Safety
    ///
    /// The caller keeps the owner alive for `'a`.
    #[inline]
    pub(super) unsafe fn state<'a>(self) -> &'a State {
        // SAFETY: the caller keeps it alive, and it is only ever shared.
        unsafe { self.0.as_ref() }
    }

    /// Reports that the owner has `bytes` more, or fewer, in a way that is safe inside the allocator.
    ///
    /// # Safety
    ///
    /// `bytes` is the batch of one of the owner's scopes, or the change in the size of one of its
    /// allocations.
    #[cold]
    pub(super) unsafe fn report_in_allocator(self, bytes: i64) {
        // SAFETY: the scope or the allocation keeps it alive (invariant 2) until claims are lowered.
        let state = unsafe { self.state() };
        if bytes > 0 {
            state.claims.fetch_add(bytes.unsigned_abs(), SeqCst);
        }
        if pause(|| safe_point::in_allocator(|| state.ledger.add(bytes))) {
            state.catching_up.request();
            if state.link.try_take() {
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

    /// Gives up claims at a safe point, and frees the owner if they were the last.
    ///
    /// # Safety
    ///
    /// The caller has those claims, and does not use the owner again.
    pub(super) unsafe fn give_up(self, claims: u64) {
        debug_assert!(safe_point::is_outside_allocator(), "invariant 4");
        // SAFETY: the caller's claims keep it alive.
        let before = unsafe { self.state() }.claims.fetch_sub(claims, SeqCst);
        debug_assert!(before >= claims, "invariant 2");
        if before == claims {
            // SAFETY: invariant 1: nobody else can reach it. `Meter::new` made it from a box.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}
