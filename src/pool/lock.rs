//! A mutex that a handler for `fork` can lock in one call and unlock in another.
//!
//! # Invariants
//!
//! 1. Only the thread that has locked `mutex` touches `held`.

use crate::sync::{self, Mutex, MutexGuard};

pub(super) struct Lock<T: 'static> {
    mutex: Mutex<T>,
    #[cfg(memctx_mmap)]
    held: std::cell::Cell<Option<MutexGuard<'static, T>>>,
}

// SAFETY: invariant 1. The guard in `held` is dropped by the thread that put it there.
unsafe impl<T: Send> Send for Lock<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Lock<T> {}
impl<T> std::panic::RefUnwindSafe for Lock<T> {}

impl<T> Lock<T> {
    #[cfg(memctx_mmap)]
    pub(super) const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), held: std::cell::Cell::new(None) }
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
impl<T> Lock<T> {
    /// Locks it until [`Self::release`].
    ///
    /// # Safety
    ///
    /// The lock stays live, and where it is, until this thread releases it.
    pub(super) unsafe fn hold(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.keep(sync::lock(&*std::ptr::from_ref(&self.mutex))) };
    }

    /// Stays locked until [`Self::release`].
    ///
    /// # Safety
    ///
    /// `guard` is of this lock.
    pub(super) unsafe fn keep(&self, guard: MutexGuard<'static, T>) {
        self.held.set(Some(guard));
    }

    /// Returns the guard that was kept. Dropping it unlocks.
    ///
    /// # Safety
    ///
    /// This thread holds the lock through [`Self::hold`] or [`Self::keep`].
    pub(super) unsafe fn release(&self) -> Option<MutexGuard<'_, T>> {
        self.held.take()
    }
}
