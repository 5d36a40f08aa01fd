//! A stack of a slab's free slots, linked through their first words.
//!
//! Each slot links to the one *two* below it. Slots freed in random order are far apart, and this
//! lets the processor fetch two of them at a time instead of waiting for each in turn.
//!
//! # Invariants
//!
//! 1. `top` and `second` are the two newest slots, or 0 if there are not so many. Each slot on the
//!    stack is free, and its first word is the slot two below it, or 0.

use std::cell::Cell;

use super::GRAIN;
use crate::raw;

#[derive(Default)]
pub(super) struct FreeSlots {
    top: Cell<usize>,
    second: Cell<usize>,
}

impl FreeSlots {
    /// # Safety
    ///
    /// `slot` is free, and stays in a held block and otherwise unused until it is popped.
    #[inline(always)]
    pub(super) unsafe fn push(&self, slot: usize) {
        debug_assert!(slot != 0 && slot.is_multiple_of(GRAIN), "invariant 3 of `kind`");
        // SAFETY: the caller guarantees that `slot` is free and in a held block. By invariant 3 of
        // `kind` it is aligned for a word and can hold one.
        unsafe { raw::write_word(slot, self.second.replace(self.top.replace(slot))) };
    }

    #[inline(always)]
    pub(super) fn pop(&self) -> Option<usize> {
        let slot = Some(self.top.get()).filter(|&slot| slot != 0)?;
        self.top.set(self.second.get());
        // SAFETY: the slot was on the stack, so its first word is a link (invariant 1).
        self.second.set(unsafe { raw::read_word(slot) });
        Some(slot)
    }

    /// Forgets these slots, and takes all of `other`'s.
    pub(super) fn replace_with(&self, other: &Self) {
        self.top.set(other.top.take());
        self.second.set(other.second.take());
    }

    /// Calls `visit` with each slot, before reading its link.
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize)) {
        let rest = Self { top: self.top.clone(), second: self.second.clone() };
        while rest.top.get() != 0 {
            visit(rest.top.get());
            rest.pop();
        }
        // `second` is 0 by now, unless a link was damaged. Visit it so that the checker notices.
        if rest.second.get() != 0 {
            visit(rest.second.get());
        }
    }
}
