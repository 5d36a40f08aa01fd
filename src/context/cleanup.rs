//! Code that runs when a context is reset or dropped.
//!
//! # Invariants
//!
//! 1. Each link of the list points to a [`Record`] in a chunk of the same context, whose `run` is
//!    the one for its type. A record is unlinked before it runs, so it runs once.

use std::{
    alloc::Layout,
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
    thread,
};

use super::Context;
use crate::{Kind, OutOfMemory, sync::contain};

struct Link {
    next: Option<NonNull<Link>>,
    run: unsafe fn(NonNull<Link>),
}

#[repr(C)]
struct Record<T> {
    link: Link,
    value: T,
}

/// A context's cleanups, newest first.
#[derive(Default)]
pub(super) struct Cleanups(Cell<Option<NonNull<Link>>>);

impl Cleanups {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    /// # Safety
    ///
    /// No reference to a value of the list is still in use.
    pub(super) unsafe fn run_newest(&self, panic: &mut FirstPanic) {
        let Some(link) = self.0.get() else { return };
        // SAFETY: invariant 1 and the caller's promise.
        unsafe {
            let Link { next, run } = link.read();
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

/// Calls a function when dropped.
struct Defer<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for Defer<F> {
    fn drop(&mut self) {
        if let Some(function) = self.0.take() {
            function();
        }
    }
}

impl<K: Kind> Context<K> {
    /// Has `cleanup` run when this context is next reset, or dropped.
    ///
    /// Cleanups run once, newest first and children's before their parent's, while the context
    /// still has its memory. If one panics the others still run and all memory is returned. The
    /// first panic then resumes, unless the thread is already panicking or a [`Shared`](crate::Shared)
    /// is being dropped.
    ///
    /// ```
    /// use std::sync::mpsc;
    /// use memctx::{AllocSet, Root};
    ///
    /// let (closed, log) = mpsc::channel();
    /// let mut scan = Root::new("scan", AllocSet::new());
    /// scan.on_reset(move || closed.send("cursor").unwrap())?;
    /// assert!(log.try_recv().is_err());
    ///
    /// scan.reset();
    /// assert_eq!(log.try_recv(), Ok("cursor"));
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no memory to record it. It has then been run.
    pub fn on_reset(&self, cleanup: impl FnOnce() + Send + 'static) -> Result<(), OutOfMemory> {
        self.try_alloc_owned(Defer(Some(cleanup))).map(drop)
    }

    /// Moves `value` into the context, and drops it there as a [cleanup](Self::on_reset).
    ///
    /// What `value` owns on the heap, such as a `String`'s text, is charged only if it was
    /// [metered](crate::Account::metering).
    ///
    /// # Panics
    ///
    /// Where [`try_alloc_owned`](Self::try_alloc_owned) fails.
    #[track_caller]
    #[allow(clippy::mut_from_ref)]
    pub fn alloc_owned<T: Send + 'static>(&self, value: T) -> &mut T {
        crate::account::or_panic(self.try_alloc_owned(value))
    }

    /// Like [`alloc_owned`](Self::alloc_owned), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused. `value` has then been dropped.
    #[allow(clippy::mut_from_ref)]
    pub fn try_alloc_owned<T: Send + 'static>(&self, value: T) -> Result<&mut T, OutOfMemory> {
        /// # Safety
        ///
        /// `link` starts a `Record<T>` whose value is not used again.
        unsafe fn drop_value<T>(link: NonNull<Link>) {
            // SAFETY: the caller's promise.
            unsafe { (&raw mut (*link.cast::<Record<T>>().as_ptr()).value).drop_in_place() }
        }

        let record = match self.try_alloc_layout(Layout::new::<Record<T>>()) {
            Ok(chunk) => chunk.cast::<Record<T>>(),
            Err(error) => {
                // Dropped on the way out instead, a value that panics would leak the error.
                drop(value);
                return Err(error);
            }
        };
        let next = self.node.cleanups.0.replace(Some(record.cast()));
        // SAFETY: the chunk is new and fits a record, which this makes keep invariant 1. The
        // reference covers only the value, and ends before any reset.
        unsafe {
            record.write(Record { link: Link { next, run: drop_value::<T> }, value });
            Ok(&mut (*record.as_ptr()).value)
        }
    }
}
