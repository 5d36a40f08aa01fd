//! Code that runs when a context is reset or dropped.
//!
//! # Invariants
//!
//! 1. Each link of the list points to a [`CleanupRecord`] in a chunk of the same context, whose `run` is
//!    the one for its type. A record is unlinked before it runs, so it runs once.

use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    thread,
};

use crate::sync::contain;

struct CleanupLink {
    next: Option<NonNull<CleanupLink>>,
    run: unsafe fn(NonNull<CleanupLink>),
}

#[repr(C)]
pub(super) struct CleanupRecord<T> {
    link: CleanupLink,
    value: T,
}

/// A context's cleanups, newest first.
#[derive(Default)]
pub(super) struct Cleanups(Cell<Option<NonNull<CleanupLink>>>);

impl Cleanups {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    /// Writes `value` to `record`, and makes that record the newest cleanup.
    ///
    /// # Safety
    ///
    /// `record` is a new chunk of this list's context, and fits its type. The returned reference is
    /// not used once the cleanup has started.
    #[inline(always)]
    pub(super) unsafe fn push<'a, T>(
        &self,
        record: NonNull<CleanupRecord<T>>,
        value: T,
    ) -> &'a mut T {
        /// # Safety
        ///
        /// `link` starts a `CleanupRecord<T>` whose value is not used again.
        unsafe fn drop_value<T>(link: NonNull<CleanupLink>) {
            // SAFETY: the caller's promise.
            unsafe { (&raw mut (*link.cast::<CleanupRecord<T>>().as_ptr()).value).drop_in_place() }
        }

        let next = self.0.replace(Some(record.cast()));
        // SAFETY: the chunk is new and fits a record, which this makes keep invariant 1. The
        // reference covers only the value, and ends before any reset.
        unsafe {
            record.write(CleanupRecord { link: CleanupLink { next, run: drop_value::<T> }, value });
            &mut (*record.as_ptr()).value
        }
    }

    /// # Safety
    ///
    /// No reference to a value of the list is still in use.
    pub(super) unsafe fn run_newest(&self, panic: &mut FirstPanic) {
        let Some(link) = self.0.get() else { return };
        // SAFETY: invariant 1 and the caller's promise.
        unsafe {
            let CleanupLink { next, run } = link.read();
            self.0.set(next);
            panic.catch(|| run(link));
        }
    }
}

/// Holds back the first panic of a teardown until all memory has been returned.
#[derive(Default)]
pub(super) struct FirstPanic(Option<Box<dyn Any + Send>>);

impl FirstPanic {
    fn catch(&mut self, user_code: impl FnOnce()) {
        if self.0.is_some() || thread::panicking() {
            contain(user_code);
        } else {
            self.0 = panic::catch_unwind(AssertUnwindSafe(user_code)).err();
        }
    }

    pub(super) fn resume(self) {
        if let Some(payload) = self.0 {
            panic::resume_unwind(payload);
        }
    }
}
