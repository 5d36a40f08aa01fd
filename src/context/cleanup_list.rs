//! The list of a context's cleanups, which run when the context is reset or dropped.
//!
//! A cleanup is a value stored in a chunk, and running the cleanup means dropping the value. The
//! list is linked through those chunks.
//!
//! # Invariants
//!
//! 1. Each link of the list points to a [`CleanupRecord`] in a chunk of the same context, whose
//!    `run` is the one for its type. A record is unlinked before it runs, so it runs once.

use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    thread,
};

use crate::sync::catch_panic;

/// The part of a [`CleanupRecord`] that does not depend on the type of its value.
struct CleanupLink {
    next: Option<NonNull<CleanupLink>>,
    /// Drops the value of the record that starts with this link.
    run: unsafe fn(NonNull<CleanupLink>),
}

/// The contents of a cleanup's chunk.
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
            // SAFETY: The caller guarantees that `link` starts a record of `T`, whose value is not
            // used again.
            unsafe { (&raw mut (*link.cast::<CleanupRecord<T>>().as_ptr()).value).drop_in_place() }
        }

        let next = self.0.replace(Some(record.cast()));
        // SAFETY: The caller guarantees that the chunk is new and fits a record. Writing the record
        // with the `run` for `T` restores invariant 1. The reference covers only the value, and the
        // caller stops using it before the cleanup runs.
        unsafe {
            record.write(CleanupRecord { link: CleanupLink { next, run: drop_value::<T> }, value });
            &mut (*record.as_ptr()).value
        }
    }

    /// Unlinks and runs the newest cleanup, if there is one. A panic is caught in `panic`.
    ///
    /// # Safety
    ///
    /// No reference to a value of the list is still in use.
    pub(super) unsafe fn run_newest(&self, panic: &mut FirstPanic) {
        let Some(link) = self.0.get() else { return };
        // SAFETY: By invariant 1 the link starts a record, and `run` is for its type. The record is
        // unlinked first, so it runs once. The caller guarantees that no reference to its value is
        // in use.
        unsafe {
            let CleanupLink { next, run } = link.read();
            self.0.set(next);
            panic.catch(|| run(link));
        }
    }
}

/// Keeps the first panic of a cleanup, so that a reset or deletion can return all its memory before
/// the panic resumes.
#[derive(Default)]
pub(super) struct FirstPanic(Option<Box<dyn Any + Send>>);

impl FirstPanic {
    /// Runs `user_code`, and keeps its panic. The panic is discarded instead if an earlier one is
    /// kept, or if the thread is already unwinding.
    fn catch(&mut self, user_code: impl FnOnce()) {
        if self.0.is_some() || thread::panicking() {
            catch_panic(user_code);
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
