//! Leases: a cover (see `floor`) that grows and shrinks in steps, ahead of the account's total.
//!
//! A lease *runs* from the first charge that takes a step ahead until it is *recalled*. An account
//! that is short recalls every lease below it before it refuses, or asks anyone to spill.
//!
//! # Invariants
//!
//! 1. A lease is listed in the account and in each ancestor before it takes a step, and afterwards
//!    looks at the limits and the waiters again. Whoever lowers a limit or starts to wait does that
//!    before reading the list. So at least one of the two ends the lease.
//! 2. A recall lowers the totals for every lease before it unlocks the list, and serves waiters only
//!    afterwards. So whoever finds the list empty does not take half-recalled leases for a shortage.

use std::{mem, sync::Weak};

use super::{Account, Mode, node::AccountNode};
use crate::{
    meter, safe_point,
    sync::{Ordering::SeqCst, lock, store_load_fence},
};

/// A step is taken only while the ancestors have room for this many. Nearer to a limit, leases would
/// be recalled as fast as they were taken.
const STEPS_OF_ROOM: usize = 4;

impl Account {
    /// Lets it charge its ancestors in steps of `step` bytes, so that most charges stop here. A step
    /// of 0, the default, ends that.
    ///
    /// With a lease for each query, threads seldom meet at the server's account. Its own total stays
    /// exact, but those of its ancestors count up to two steps that it does not use. That never causes
    /// a refusal: the unused part is taken back before any ancestor refuses a request, lets one wait,
    /// or asks a holder to spill. Near a limit, charges are exact. Only a step that another thread is
    /// taking or giving back at that very moment can be in the way, as any charge in flight can.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// let server = Account::new("server", Limit::hard(10_000));
    /// let query = server.child("query", Limit::NONE);
    /// query.set_lease(1000);
    ///
    /// let held = [query.reserve(10)?, query.reserve(500)?];
    /// assert_eq!((query.used(), server.used()), (510, 1010));
    /// let all_the_rest = server.reserve(10_000 - 510)?;
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    pub fn set_lease(&self, step: usize) {
        let node = self.node();
        if step == 0 || node.start_cover() {
            node.lease_step.swap(step, SeqCst);
            node.end_lease();
        }
    }
}

impl AccountNode {
    /// Takes a step ahead, if the account has a lease and a charge has just outgrown its cover. A charge
    /// inside the allocator does without, since starting a lease takes locks.
    #[inline]
    pub(super) fn extend_lease(&self) {
        let step = self.lease_step.load(SeqCst);
        if step > 0
            && safe_point::is_outside_allocator()
            && self.may_lease(step.saturating_mul(STEPS_OF_ROOM))
        {
            self.lease_step_ahead(step);
        }
    }

    #[cold]
    fn lease_step_ahead(&self, step: usize) {
        if self.active_lease.swap(step, SeqCst) == 0 {
            for node in self.chain() {
                node.has_leased.store(true, SeqCst);
                meter::pause(|| lock(&node.leases).insert(self.address(), self.this.clone()));
            }
            store_load_fence();
        }
        if self.charge_above(step, Mode::Optional).is_ok() {
            self.deposit(step);
        }
        // Invariant 1.
        if !self.is_in_the_way() && self.lease_step.load(SeqCst) == step {
            self.pass_on_surplus();
        } else {
            self.end_lease();
        }
    }

    /// Whether the ancestors have `room`, and nobody waits for theirs.
    fn may_lease(&self, room: usize) -> bool {
        self.above().is_none_or(|parent| parent.has_room_for(room))
    }

    /// Whether an ancestor that is charged for the lease is past a limit, or has a waiter. Only a floor
    /// keeps the lease from the accounts above it.
    fn is_in_the_way(&self) -> bool {
        for node in self.chain().skip(1) {
            let total = node.total();
            if total.used > node.lower_limit() || node.is_waited_on() {
                return true;
            }
            if total.is_covered && total.used <= node.floor.load(SeqCst) {
                break;
            }
        }
        false
    }

    /// Stops the lease from running, and takes what it had to spare out of the cover.
    fn stop_lease(&self) -> usize {
        self.active_lease.swap(0, SeqCst);
        store_load_fence();
        if self.total().is_covered { self.withdraw_surplus() } else { 0 }
    }

    fn end_lease(&self) {
        self.refund(self.stop_lease(), None);
    }

    /// Ends the leases at and below this account, and tells whether there were any.
    pub(super) fn recall_leases(&self) -> bool {
        if !self.has_leased.load(SeqCst) {
            return false;
        }
        let mut listed = lock(&self.leases);
        let leases = mem::take(&mut *listed);
        if leases.is_empty() {
            return false;
        }
        // Invariant 2.
        let accounts = || leases.values().filter_map(Weak::upgrade);
        let for_host = accounts().map(|node| node.lower_ancestors(node.stop_lease(), None).1).sum();
        drop(listed);
        self.top().repay_host(for_host);
        accounts().for_each(|node| node.serve_waiters());
        true
    }

    /// Takes an account that is ending off the lists.
    pub(super) fn forget_lease(&self) {
        if self.lease_step.load(SeqCst) == 0 && !self.has_leased.load(SeqCst) {
            return;
        }
        self.lease_step.swap(0, SeqCst);
        self.active_lease.swap(0, SeqCst);
        for node in self.chain() {
            lock(&node.leases).remove(&self.address());
        }
    }
}
