//! Keeps two threads from spilling for one output of a repartition at the same time.
//!
//! In DataFusion 55 they would each open a file, and the reader can then wait on the wrong one for
//! ever. A thread spills its batch as soon as it is refused, so it has finished by its next call to
//! a pool. Until then, the batches of other threads are charged past the limit instead of being
//! refused.

use std::cell::Cell;
use std::sync::Arc;

const IS_NEEDED: bool = matches!(datafusion::DATAFUSION_VERSION.as_bytes(), [b'5', b'5', b'.', ..]);

thread_local! {
    static HELD: Cell<Option<Arc<()>>> = const { Cell::new(None) };
}

/// The turn is taken while a thread holds a clone of the `Arc`.
#[derive(Default)]
pub(crate) struct SpillTurn(Arc<()>);

impl SpillTurn {
    /// Gives this thread the turn, unless another has it.
    pub(crate) fn take(&mut self) -> bool {
        let is_free = Arc::get_mut(&mut self.0).is_some();
        if IS_NEEDED && is_free {
            HELD.set(Some(Arc::clone(&self.0)));
        }
        is_free
    }

    /// Ends any turn that this thread has.
    #[inline]
    pub(crate) fn end() {
        if IS_NEEDED {
            // A reservation may be dropped while its thread is ending.
            let _ = HELD.try_with(Cell::take);
        }
    }
}
