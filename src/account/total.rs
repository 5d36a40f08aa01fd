//! The word that holds an account's total.
//!
//! The top bit of the word is set permanently when the account first gets a floor or a lease, and
//! with it a *cover* (see `floor`). One atomic operation thus both changes the total and tells
//! whether the change goes to the parent or to the cover.
//!
//! An account with no cover may use the top bit as part of its total, so the bit counts as a flag
//! only if `has_cover` is set too. This matters only for totals of 8 EiB and more.

use super::node::AccountNode;
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst, store_load_fence};

/// The bit of the word that marks an account with a cover.
const COVERED: u64 = 1 << 63;

/// A decoded snapshot of the word.
#[derive(Clone, Copy)]
pub(super) struct Total {
    pub(super) used: usize,
    pub(super) is_covered: bool,
    word: u64,
}

impl Total {
    /// The total with `bytes` more, or `None` if the word cannot represent that.
    #[inline(always)]
    pub(super) fn plus(self, bytes: usize) -> Option<usize> {
        self.used.checked_add(bytes).filter(|&after| !self.is_covered || (after as u64) < COVERED)
    }
}

impl AccountNode {
    #[inline(always)]
    fn decode(&self, word: u64) -> Total {
        if word & COVERED != 0 && self.has_cover.load(SeqCst) {
            Total { used: (word ^ COVERED) as usize, is_covered: true, word }
        } else {
            Total { used: word as usize, is_covered: false, word }
        }
    }

    #[inline(always)]
    pub(super) fn total(&self) -> Total {
        self.decode(self.total.load(SeqCst))
    }

    #[inline(always)]
    pub(super) fn used(&self) -> usize {
        self.total().used
    }

    /// Adds `bytes` if the total is still `seen`, and returns whether it was. The caller has
    /// checked with [`Total::plus`] that the sum can be represented.
    #[inline(always)]
    pub(super) fn try_raise(&self, seen: Total, bytes: usize) -> bool {
        let word = seen.word;
        let raised = self.total.compare_exchange(word, word + bytes as u64, SeqCst, SeqCst).is_ok();
        store_load_fence();
        raised
    }

    /// Subtracts `bytes`, and returns the new total.
    #[inline(always)]
    pub(super) fn lower(&self, bytes: usize) -> Total {
        let before = self.total.fetch_sub(bytes as u64, SeqCst);
        store_load_fence();
        debug_assert!(self.decode(before).used >= bytes, "more is released than was charged");
        self.decode(before.wrapping_sub(bytes as u64))
    }

    /// Gives a new account a floor that its parent has been charged for.
    pub(super) fn with_floor(mut self, floor: usize) -> Self {
        (self.total, self.has_cover) = (AtomicU64::new(COVERED), AtomicBool::new(true));
        (self.cover, self.floor) = (AtomicUsize::new(floor), AtomicUsize::new(floor));
        self
    }

    /// Gives the account a cover if it has none. The cover starts as what the parent has been
    /// charged so far. Returns `false` if the total is so large that it needs the flag bit.
    pub(super) fn start_cover(&self) -> bool {
        loop {
            let total = self.total();
            if total.is_covered || total.word >= COVERED {
                return total.is_covered;
            }
            self.has_cover.store(true, SeqCst);
            let word = total.word;
            if self.total.compare_exchange(word, word | COVERED, SeqCst, SeqCst).is_ok() {
                self.deposit(total.used);
                return true;
            }
        }
    }
}
