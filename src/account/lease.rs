//! Leases: a cover (see `floor`) that grows and shrinks in steps, ahead of the account's total.
//!
//! A lease is *active* from the first charge that takes a step ahead until the lease is *recalled*,
//! which gives its unused part back. An account that lacks room recalls every lease below it before
//! it refuses a request or asks a holder to spill.
//!
//! # Invariants
//!
//! 1. A lease is listed in the account and in each ancestor before it takes a step, and checks the
//!    limits and the waiters again afterwards. A thread that lowers a limit or starts to wait does
//!    so before it reads the list. So at least one of the two threads ends the lease.
//! 2. A recall lowers the totals for every lease before it unlocks the list, and serves waiters
//!    only afterwards. So a thread that finds the list empty never mistakes a half-finished recall
//!    for a real shortage.

use std::{mem, sync::Weak};

use super::{Account, Mode, node::AccountNode};
use crate::{
    meter, safe_point,
    sync::{Ordering::SeqCst, lock, store_load_fence},
};

/// A step is taken only while the ancestors have room for this many steps. With a smaller value,
/// leases near a limit would be recalled as fast as they were taken. With a larger one, leasing
/// would stop further from the limit. The exact value is arbitrary.
const STEPS_OF_ROOM: usize = 4;

impl Account {
    /// Lets this account charge its ancestors in steps of `step` bytes, so that most charges stop
    /// here. A step of 0, the default, turns leasing off.
    ///
    /// With a lease for each query, threads seldom contend for the server's account. The query's
    /// own total stays exact, but its ancestors' totals count up to two steps that it does not use.
    /// That never causes a refusal: the unused part is taken back before any ancestor refuses a
    /// request, lets one wait, or asks a holder to spill. Near a limit, charges are exact. Only a
    /// step that another thread is taking or giving back at that very moment can be in the way, as
    /// any charge in flight can.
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
    /// Leases one step ahead, if the account has a lease. It is called when a charge has just
    /// outgrown the cover. A charge inside the global allocator skips this, since starting a lease
    /// takes locks.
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
        // A limit, a waiter or the step may have changed meanwhile (invariant 1).
        if !self.is_in_the_way() && self.lease_step.load(SeqCst) == step {
            self.pass_on_surplus();
        } else {
            self.end_lease();
        }
    }

    /// Whether the ancestors have `room` to spare, and no request waits for it.
    fn may_lease(&self, room: usize) -> bool {
        self.above().is_none_or(|parent| parent.has_room_for(room))
    }

    /// Whether an ancestor that is charged for the lease is past a limit or has a waiter. The
    /// search stops at an ancestor that is within its floor, since the lease costs the accounts
    /// above that one nothing.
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

    /// Deactivates the lease and removes its unused part from the cover. Returns the bytes that the
    /// caller must release from the parent.
    fn stop_lease(&self) -> usize {
        self.active_lease.swap(0, SeqCst);
        store_load_fence();
        if self.total().is_covered { self.withdraw_surplus() } else { 0 }
    }

    fn end_lease(&self) {
        self.refund(self.stop_lease(), None);
    }

    /// Ends the leases at and below this account, and returns whether there were any.
    pub(super) fn recall_leases(&self) -> bool {
        if !self.has_leased.load(SeqCst) {
            return false;
        }
        let mut listed = lock(&self.leases);
        let leases = mem::take(&mut *listed);
        if leases.is_empty() {
            return false;
        }
        // The totals are lowered while the list is still locked (invariant 2).
        let accounts = || leases.values().filter_map(Weak::upgrade);
        let for_host = accounts().map(|node| node.lower_ancestors(node.stop_lease(), None).1).sum();
        drop(listed);
        self.top().repay_host(for_host);
        accounts().for_each(|node| node.serve_waiters());
        true
    }

    /// Removes an account that is ending from the lease lists on its chain.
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
