//! Work that is requested inside the allocator, and done later at a safe point.
#![forbid(unsafe_code)]

use crate::atomic::{AtomicU64, Ordering::SeqCst, store_load_fence};

/// Counts the requests for some piece of work, and how many of them have been served.
#[derive(Default)]
pub(crate) struct Errand {
    requested: AtomicU64,
    done: AtomicU64,
}

impl Errand {
    /// Asks for the work to be done. This takes no lock, so it is allowed inside the allocator.
    pub(crate) fn request(&self) {
        self.requested.fetch_add(1, SeqCst);
        store_load_fence();
    }

    /// Calls `work` unless every request so far has been served. If another thread is still in the
    /// middle of the work, this thread does the work too instead of waiting. So all earlier
    /// requests have been served when this returns.
    #[inline]
    pub(crate) fn run(&self, work: impl FnOnce()) {
        let requested = self.requested.load(SeqCst);
        if requested > self.done.load(SeqCst) {
            work();
            self.done.fetch_max(requested, SeqCst);
        }
    }
}
