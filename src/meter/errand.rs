//! Work that the allocator asks for, and that a safe point does.
#![forbid(unsafe_code)]

use crate::atomic::{AtomicU64, Ordering::SeqCst, store_load_fence};

/// Counts the requests for some work, and how many of them it has been done for.
#[derive(Default)]
pub(crate) struct Errand {
    requested: AtomicU64,
    done: AtomicU64,
}

impl Errand {
    pub(crate) fn request(&self) {
        self.requested.fetch_add(1, SeqCst);
        store_load_fence();
    }

    /// Calls `work` if it has been requested since it last began, or if another thread is still in the
    /// middle of it. So the work has been done when this returns, and nobody has waited.
    #[inline]
    pub(crate) fn run(&self, work: impl FnOnce()) {
        let requested = self.requested.load(SeqCst);
        if requested > self.done.load(SeqCst) {
            work();
            self.done.fetch_max(requested, SeqCst);
        }
    }
}
