//! The public methods that register a cleanup. `cleanup_list` stores the cleanups and runs them.

use std::alloc::Layout;

use super::{Context, cleanup_list::CleanupRecord};
use crate::{Kind, OutOfMemory};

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
    /// Registers `cleanup` to run when this context is next reset, or dropped.
    ///
    /// Cleanups run once, newest first and children's before their parent's, while the context
    /// still has its memory. If one panics the others still run and all memory is returned. The
    /// first panic then resumes, unless the thread is already panicking or a
    /// [`Shared`](crate::Shared) is being dropped.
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
    /// If there is no memory to record the cleanup. It has then already been run.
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
    /// If the memory is refused.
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
        let record = match self.try_alloc_layout(Layout::new::<CleanupRecord<T>>()) {
            Ok(chunk) => chunk.cast::<CleanupRecord<T>>(),
            Err(error) => {
                // The value is dropped before the error is returned. If it were dropped implicitly
                // by the `return` and panicked, the error would leak.
                drop(value);
                return Err(error);
            }
        };
        // SAFETY: The chunk is new, is of this context and fits a record. The reference borrows
        // `self`, so by invariant 2 of `context` it ends before any cleanup runs.
        Ok(unsafe { self.node.cleanups.push(record, value) })
    }
}
