//! A mutex that a handler for `fork` can lock in one call and unlock in another.
//!
//! # Invariants
//!
//! 1. Only the thread that has locked `mutex` touches `fork_guard`.

use crate::sync::{self, Mutex, MutexGuard};

pub(super) struct ForkLock<T: 'static> {
    mutex: Mutex<T>,
    /// The guard of `mutex`, stored from just before a fork until just after it.
    #[cfg(memctx_mmap)]
    fork_guard: std::cell::Cell<Option<MutexGuard<'static, T>>>,
}

// SAFETY: the guard in `fork_guard` is the only part that is not `Send`. By invariant 1 it is
// dropped by the thread that stored it.
unsafe impl<T: Send> Send for ForkLock<T> {}
// SAFETY: `mutex` guards the value, and by invariant 1 it guards `fork_guard` too.
unsafe impl<T: Send> Sync for ForkLock<T> {}
impl<T> std::panic::RefUnwindSafe for ForkLock<T> {}

impl<T> ForkLock<T> {
    /// This version is `const` for the static in `fork`. The other cannot be, since loom's
    /// `Mutex::new` is not.
    #[cfg(memctx_mmap)]
    pub(super) const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), fork_guard: std::cell::Cell::new(None) }
    }

    #[cfg(not(memctx_mmap))]
    pub(super) fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value) }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        sync::lock(&self.mutex)
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.mutex.try_lock().ok()
    }
}

#[cfg(memctx_mmap)]
impl<T> ForkLock<T> {
    /// Locks the mutex, and leaves it locked until [`Self::take_guard`].
    ///
    /// # Safety
    ///
    /// The lock is not dropped or moved until this thread has unlocked it.
    pub(super) unsafe fn lock_for_fork(&self) {
        // SAFETY: the caller keeps the lock in place until the guard is dropped, so the guard may
        // claim to be `'static`. It is this lock's own guard.
        unsafe { self.store_guard(sync::lock(&*std::ptr::from_ref(&self.mutex))) };
    }

    /// Stores `guard`, so that the mutex stays locked until [`Self::take_guard`].
    ///
    /// # Safety
    ///
    /// `guard` came from this lock.
    pub(super) unsafe fn store_guard(&self, guard: MutexGuard<'static, T>) {
        self.fork_guard.set(Some(guard));
    }

    /// Returns the stored guard. Dropping the guard unlocks the mutex.
    ///
    /// # Safety
    ///
    /// This thread holds the lock through [`Self::lock_for_fork`] or [`Self::store_guard`].
    pub(super) unsafe fn take_guard(&self) -> Option<MutexGuard<'_, T>> {
        self.fork_guard.take()
    }
}
