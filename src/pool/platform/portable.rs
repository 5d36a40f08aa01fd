//! The platform's part, from the standard library alone.

use std::{cell::Cell, ffi::c_void, ptr, sync::LazyLock};

use crate::{
    clock::Instant,
    pool::{policy::Millis, source::PageSource},
};

pub(in crate::pool) fn source() -> Option<PageSource> {
    None
}

/// A clock that never goes back. It stands still in a model, which must do the same on each run.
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

/// Has [`local::end_thread`] called as this thread ends. `false` if it is too late for that.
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
