//! The owners that have work waiting for a safe point, and the thread that provides one.
//!
//! A scope catches up by itself when it ends. But memory is also freed outside any scope, by a
//! thread that may never call this crate again, while a request waits for exactly that memory. So a
//! *helper* thread is woken to catch up. If there is no helper, the end of any scope empties the
//! backlog.
//!
//! # Invariants
//!
//! 1. The backlog is a lock-free stack of owners. It holds one claim on each, which keeps the owner
//!    alive. An owner that can still be reached from elsewhere has `link.is_queued` set while it is
//!    on the stack. The stack is only pushed to or emptied whole, so a link never changes under a
//!    reader.
//! 2. The helper starts before the first owner exists, and whoever pushes to an empty stack wakes
//!    the helper.

use std::{
    ptr::{self, NonNull},
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

use super::{
    current::{is_allocator_installed, pause},
    owner::{Owner, OwnerState},
};
use crate::atomic::store_load_fence;

/// How long the helper sleeps after it is woken. A thread that keeps putting work off then makes a
/// system call to wake it only this often, and a short scope catches up by itself first. A longer
/// delay would keep a waiting request waiting longer.
const HELPER_DELAY: Duration = Duration::from_millis(1);

static TOP: AtomicPtr<OwnerState> = AtomicPtr::new(ptr::null_mut());
static HELPER: OnceLock<Option<Thread>> = OnceLock::new();

impl OwnerState {
    /// Has the ledger do the work that it put off, if there is any. The caller is at a safe point.
    #[inline]
    pub(super) fn catch_up(&self) {
        self.catching_up.run(|| pause(|| self.ledger().catch_up()));
    }
}

/// Adds an owner. This takes no lock and allocates nothing.
///
/// # Safety
///
/// The caller hands over one claim on the owner, and nobody else can use its link.
pub(super) unsafe fn push(owner: Owner) {
    let mut below = TOP.load(SeqCst);
    loop {
        // SAFETY: the caller guarantees a claim, which stays the caller's until the exchange
        // succeeds.
        unsafe { owner.state() }.link.next.store(below, SeqCst);
        match TOP.compare_exchange_weak(below, owner.0.as_ptr(), SeqCst, SeqCst) {
            Ok(_) => break,
            Err(top) => below = top,
        }
    }
    if let Some(helper) = helper().filter(|_| below.is_null()) {
        helper.unpark();
    }
}

#[inline]
fn helper() -> Option<&'static Thread> {
    HELPER.get()?.as_ref()
}

#[inline]
fn is_empty() -> bool {
    TOP.load(SeqCst).is_null()
}

/// Starts the helper, once, if `Metered` is installed and the platform can start a thread.
pub(super) fn start_helper() {
    let start = || {
        let helper = thread::Builder::new().name("memctx-meter".into()).spawn(helper_loop);
        Some(helper.ok()?.thread().clone())
    };
    HELPER.get_or_init(|| is_allocator_installed().then(start).flatten());
}

fn helper_loop() {
    loop {
        while is_empty() {
            thread::park();
        }
        thread::sleep(HELPER_DELAY);
        drain();
    }
}

/// Empties the backlog on this thread, if there is no helper to do so.
#[inline]
pub(super) fn drain_unless_helped() {
    if helper().is_none() && !is_empty() {
        pause(drain);
    }
}

/// Catches up every owner in the backlog, and frees those that have no other claim.
#[cold]
fn drain() {
    let mut next = TOP.swap(ptr::null_mut(), SeqCst);
    while let Some(owner) = NonNull::new(next).map(Owner) {
        // SAFETY: the swap has given this thread the backlog's claim on the owner (invariant 1).
        let state = unsafe { owner.state() };
        next = state.link.next.load(SeqCst);
        // Work that is put off from here on pushes the owner again.
        state.link.is_queued.store(false, SeqCst);
        store_load_fence();
        state.catch_up();
        // SAFETY: this thread has the backlog's claim (invariant 1), and does not use the owner
        // again.
        unsafe { owner.drop_claims(1) };
    }
}
