//! The owners that have work waiting for a safe point, and the thread that provides one.
//!
//! A scope catches up by itself when it ends. But memory is also freed outside any scope, by a thread
//! that may never call this crate again, while a request waits for exactly that memory. So a *helper*
//! thread is woken to catch up. Where there is none, the end of any scope does its work.
//!
//! # Invariants
//!
//! 1. The backlog is a stack of owners, each of which has `link.is_queued` set and holds one claim
//!    that keeps it alive. It is only pushed to and emptied whole, so a link never changes under a
//!    reader.
//! 2. The helper starts before the first owner exists, and whoever pushes to an empty stack wakes it.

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

/// How long the helper waits once it is woken. A thread that keeps putting work off thus makes a
/// system call only this often, and a short scope does its own work first.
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
        // SAFETY: the claim is still the caller's.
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

#[inline]
pub(super) fn drain_unless_helped() {
    if helper().is_none() && !is_empty() {
        pause(drain);
    }
}

#[cold]
fn drain() {
    let mut next = TOP.swap(ptr::null_mut(), SeqCst);
    while let Some(owner) = NonNull::new(next).map(Owner) {
        // SAFETY: invariant 1: the backlog's claim is now this thread's.
        let state = unsafe { owner.state() };
        next = state.link.next.load(SeqCst);
        // Work that is put off from here on pushes the owner again.
        state.link.is_queued.store(false, SeqCst);
        store_load_fence();
        state.catch_up();
        // SAFETY: the same claim, and the owner is not used again.
        unsafe { owner.drop_claims(1) };
    }
}
