//! What one request for a block remembers between retries.
#![forbid(unsafe_code)]

use std::cell::Cell;

use crate::account::Mode;

/// The mode of a request for a block, and how far the block's size has been reduced.
///
/// A kind never retries by itself. It only records here whether a smaller block would have been
/// enough. The context then decides what to give up, by the rule in [`spare`](crate::spare).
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

    /// Records whether a smaller block than the one being asked for would serve the request.
    pub(super) fn set_could_be_smaller(&self, could: bool) {
        self.could_be_smaller.set(could);
    }

    /// Makes the next try ask for a smaller block. Returns `false` if the last try already asked
    /// for the smallest block that serves the request.
    pub(crate) fn reduce(&self) -> bool {
        let could = self.could_be_smaller.take();
        self.reductions.update(|reductions| reductions + u32::from(could));
        could
    }

    /// Makes the next try ask for the usual size again.
    pub(crate) fn restart(&self) {
        self.reductions.set(0);
    }
}
