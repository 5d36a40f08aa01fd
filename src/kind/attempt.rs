//! The state of one request for a block across its tries: its mode, and how far it has been reduced.
#![forbid(unsafe_code)]

use std::cell::Cell;

use crate::account::Mode;

/// A kind tries once and never again by itself. It only says whether a smaller block would have
/// done, and the context decides what to give up, by the rule in [`spare`](crate::spare).
#[allow(missing_debug_implementations)]
pub struct BlockAttempt {
    pub(super) mode: Mode,
    reductions: Cell<u32>,
    could_be_smaller: Cell<bool>,
}

impl BlockAttempt {
    #[inline]
    pub(crate) fn new(mode: Mode) -> Self {
        Self { mode, reductions: Cell::new(0), could_be_smaller: Cell::new(false) }
    }

    /// How many steps below its usual size the block is to be.
    pub(super) fn reductions(&self) -> u32 {
        self.reductions.get()
    }

    pub(super) fn set_could_be_smaller(&self, could: bool) {
        self.could_be_smaller.set(could);
    }

    /// Has the next try ask for a smaller block. `false` if the last one was the smallest that will
    /// do.
    pub(crate) fn reduce(&self) -> bool {
        let could = self.could_be_smaller.take();
        self.reductions.update(|reductions| reductions + u32::from(could));
        could
    }

    /// Has the next try ask for the usual size again.
    pub(crate) fn restart(&self) {
        self.reductions.set(0);
    }
}
