//! The functions of `linux` and `mappings` for every other platform, from the standard library
//! alone.

use std::{cell::Cell, ffi::c_void, ptr, sync::LazyLock};

use crate::{
    clock::Instant,
    pool::{policy::Millis, source::PageSource},
};

pub(in crate::pool) fn source() -> Option<PageSource> {
    None
}

/// A monotonic clock. It stands still under loom, whose models must be deterministic.
pub(in crate::pool) fn now() -> Millis {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    if cfg!(memctx_loom) { 0 } else { START.elapsed().as_millis() as Millis }
}

pub(in crate::pool) fn can_fence_other_threads() -> bool {
    false
}

pub(in crate::pool) fn fence_other_threads() -> bool {
    false
}

/// Arranges for `at_end` to be called as this thread ends. Its argument means nothing. Returns
/// `false` if the thread is already too far into its exit.
pub(in crate::pool) fn watch_for_thread_end(at_end: extern "C" fn(*mut c_void)) -> bool {
    struct EndWatch(Cell<Option<extern "C" fn(*mut c_void)>>);
    impl Drop for EndWatch {
        fn drop(&mut self) {
            if let Some(at_end) = self.0.get() {
                at_end(ptr::null_mut());
            }
        }
    }
    thread_local!(static WATCH: EndWatch = const { EndWatch(Cell::new(None)) });
    WATCH.try_with(|watch| watch.0.set(Some(at_end))).is_ok()
}
