//! The fast path, for a *routine* charge: one that sets no new peak, passes no alarm, does not
//! extend a lease and does not reach a host's budget. Such a charge needs no plan. This path keeps
//! the invariants of `charge`.
//!
//! Each charging function returns `false`, with nothing left charged, if the charge turns out not
//! to be routine.

use super::{fault, node::AccountNode, total::Total};
use crate::sync::Ordering::{Relaxed, SeqCst};

/// The most accounts that this path charges. A longer chain takes the general path. A larger value
/// keeps deeper trees on the fast path, at one stack frame for each account. The exact value is
/// arbitrary.
const MAX_ROUTINE_CHAIN: usize = 8;

impl AccountNode {
    /// Tries to charge `bytes` on the fast path. The two most common cases are inlined: a charge
    /// that ends at this account, and one that ends at a parent which is the top of the tree.
    #[inline(always)]
    pub(super) fn charge_routinely(&self, bytes: usize) -> bool {
        if fault::any_armed() {
            return false;
        }
        let total = self.total();
        if total.is_covered {
            if self.is_routine(total, bytes) && self.covers(total.used + bytes) {
                return self.raise_routinely::<true>(total, bytes, 0);
            }
        } else if self.is_routine(total, bytes) {
            let Some(parent) = self.above() else {
                return !self.has_host && self.raise_routinely::<false>(total, bytes, 0);
            };
            let above = parent.total();
            if parent.above().is_none() && !parent.has_host && !above.is_covered {
                return parent.is_routine(above, bytes)
                    && parent.raise_routinely::<false>(above, bytes, 0)
                    && self.raise_routinely::<false>(total, bytes, bytes);
            }
            return parent.charge_chain_routinely(bytes, MAX_ROUTINE_CHAIN - 1)
                && self.raise_routinely::<false>(total, bytes, bytes);
        }
        self.charge_chain_routinely(bytes, MAX_ROUTINE_CHAIN)
    }

    /// Tries the fast path on a chain of any shape, charging at most `most` accounts.
    #[inline(never)]
    fn charge_chain_routinely(&self, bytes: usize, most: usize) -> bool {
        let total = self.total();
        if most == 0 || !self.is_routine(total, bytes) {
            return false;
        }
        let beyond = self.beyond_cover(total, bytes);
        let is_paid = match self.above() {
            _ if beyond == 0 => true,
            _ if total.is_covered && self.lease_step.load(Relaxed) > 0 => false,
            Some(parent) => parent.charge_chain_routinely(beyond, most - 1),
            None => !self.has_host,
        };
        if !is_paid {
            return false;
        }
        if !total.is_covered {
            return self.raise_routinely::<false>(total, bytes, beyond);
        }
        if beyond == 0 {
            return self.raise_routinely::<true>(total, bytes, 0);
        }
        self.deposit(beyond);
        let is_charged = self.raise_routinely::<true>(total, bytes, 0);
        // The deposit is surplus if the charge failed. It can also be if a concurrent release
        // checked for surplus before the deposit arrived.
        if !is_charged || self.has_surplus(self.used()) {
            self.pass_on_surplus();
        }
        is_charged
    }

    /// Whether `bytes` more stays within both the peak and the alarm.
    #[inline(always)]
    fn is_routine(&self, total: Total, bytes: usize) -> bool {
        let most = self.peak.load(Relaxed).min(self.alarm.load(SeqCst));
        total.used.checked_add(bytes).is_some_and(|after| after <= most)
    }

    #[inline(always)]
    fn covers(&self, used: usize) -> bool {
        used <= self.cover.load(SeqCst)
    }

    /// Adds `bytes` to `total`, which the caller has checked with `is_routine`. If a racing thread
    /// makes the charge no longer routine, the `funds` that the parent was charged for it are
    /// refunded.
    #[inline(always)]
    fn raise_routinely<const IS_COVERED: bool>(
        &self,
        mut total: Total,
        bytes: usize,
        funds: usize,
    ) -> bool {
        while !self.try_raise(total, bytes) {
            std::hint::cold_path();
            total = self.total();
            if total.is_covered != IS_COVERED || !self.is_routine(total, bytes) {
                self.refund(funds, None);
                return false;
            }
        }
        // Another thread may have lowered the alarm or the cover meanwhile, so both are read again
        // (invariant 4 of `charge`, and invariant 2 of `floor`).
        let after = total.used + bytes;
        if after <= self.alarm.load(SeqCst) && (!IS_COVERED || self.covers(after)) {
            return true;
        }
        self.undo(bytes);
        false
    }
}
