//! Synchronisation types, which loom replaces in its models, and helpers that lock a mutex,
//! identify a thread and catch a panic.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::PoisonError,
};

#[cfg(memctx_loom)]
use loom::sync as imp;
#[cfg(not(memctx_loom))]
use std::sync as imp;

pub(crate) use crate::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence, store_load_fence,
};
use crate::{meter, safe_point};

pub(crate) use imp::{Arc, Mutex, MutexGuard};

/// The number of this thread in a loom model, or 0 in a normal build. A model's threads share one
/// real thread, so std's thread-locals cannot tell them apart.
pub(crate) fn model_thread() -> usize {
    #[cfg(memctx_loom)]
    {
        loom::lazy_static! { static ref NEXT: std::sync::atomic::AtomicUsize = 0.into(); }
        loom::thread_local! { static NUMBER: usize = NEXT.fetch_add(1, Ordering::Relaxed); }
        NUMBER.with(|number| *number)
    }
    #[cfg(not(memctx_loom))]
    0
}

/// A number that is not 0, and that no other live thread has.
pub(crate) fn thread_number() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr()) + model_thread()
}

/// Locks `mutex`, ignoring poison. The crate holds no lock over a step that a panic could leave
/// half done.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    debug_assert!(safe_point::is_outside_allocator(), "a lock is taken inside the allocator");
    let lock = || mutex.lock().unwrap_or_else(PoisonError::into_inner);
    // Except on Linux and Windows, a mutex can allocate when it is first locked. If an account's
    // mutex were metered to that same account, the allocation would keep the account alive for
    // ever.
    if cfg!(any(target_os = "linux", windows)) { lock() } else { meter::pause(lock) }
}

/// Runs user code where unwinding is forbidden. `None` means that it panicked.
pub(crate) fn catch_panic<T>(user_code: impl FnOnce() -> T) -> Option<T> {
    debug_assert!(safe_point::is_outside_allocator(), "user code runs inside the allocator");
    catch_unwind(AssertUnwindSafe(user_code))
        .map_err(|payload| {
            // Dropping the payload runs user code too, and can panic again. The second payload is
            // leaked, since dropping it could panic without end.
            if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
                mem::forget(second);
            }
        })
        .ok()
}
