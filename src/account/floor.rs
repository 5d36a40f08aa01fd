//! Floors, and the *cover* with which both floors and leases are implemented.
//!
//! An account that has never had a floor or a lease passes each charge and release on to its
//! parent. Any other account keeps a cover: the bytes that its parent is charged for it. A charge
//! that fits in the cover goes no higher. When no operation is in flight, the cover is
//! `max(used, floor)`, or somewhat more with a lease. Metered bytes can raise the cover too (see
//! `metering`).
//!
//! # Invariants
//!
//! 1. Bytes are charged to the parent before they are added to the cover, and are released from the
//!    parent after they have left the cover. So no total wraps.
//! 2. A thread that raises the total or the floor then reads the cover, and backs out if the cover
//!    is too small. A thread that lowers the cover then reads the total and the floor, and puts
//!    back what they need. All of these accesses are `SeqCst`, so of two racing threads at least
//!    one sees the other.

use std::borrow::Cow;

use super::{Account, Denial, Limit, Mode, OutOfMemory, Reason, node::AccountNode};
use crate::{
    name::Name,
    sync::{Ordering::SeqCst, lock, store_load_fence},
};

/// How many unused steps a lease may have before it is trimmed. More would make releases reach the
/// parent less often, but overstate the parent's total by more. `set_lease` documents this value.
pub(super) const MAX_SPARE_STEPS: usize = 2;

/// How many unused steps a trimmed lease keeps. The gap to [`MAX_SPARE_STEPS`] is hysteresis: a
/// total that hovers around one value does not reach the parent on every change.
const SPARE_STEPS_AFTER_TRIM: usize = 1;

impl Account {
    /// Creates an account below this one that can always have `floor` bytes.
    ///
    /// The child's ancestors are charged `max(used, floor)` until its last clone is dropped.
    /// Requests within the floor never consult the ancestors, so no sibling can take that room or
    /// contend for a cache line. The child's own limit still applies.
    ///
    /// # Errors
    ///
    /// If the ancestors cannot spare `floor` bytes now. [`admit`](Self::admit) waits for them.
    pub fn guaranteed_child(
        &self,
        name: impl Into<Cow<'static, str>>,
        limit: Limit,
        floor: usize,
    ) -> Result<Self, OutOfMemory> {
        let name = Name::new(name);
        self.charge_as(&name, floor, Mode::Strict)?;
        Ok(self.child_with_paid_floor(name, limit, floor))
    }

    /// Creates a child for whose floor this account has just been charged.
    pub(super) fn child_with_paid_floor(&self, name: Name, limit: Limit, floor: usize) -> Self {
        let node = AccountNode::new(name, limit);
        if floor == 0 {
            return node.attach(Some(self));
        }
        let child = node.with_floor(floor).attach(Some(self));
        child.node().update_pinned();
        child
    }

    /// Bytes [guaranteed](Self::guaranteed_child) to this account.
    pub fn floor(&self) -> usize {
        self.node().floor.load(SeqCst)
    }

    /// Changes the bytes that are guaranteed to this account. Any account can be given a floor.
    ///
    /// Bytes that the account already uses count towards the floor, so raising the floor to
    /// [`used`](Self::used) charges its ancestors nothing more. Lowering the floor never fails, and
    /// the bytes that this releases go to waiting requests.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// let server = Account::new("server", Limit::hard(100));
    /// let query = server.child("query", Limit::NONE);
    /// let rows = query.reserve(30)?;
    ///
    /// query.set_floor(80)?;
    /// assert_eq!(server.used(), 80);
    /// assert!(query.set_floor(101).is_err());
    /// query.set_floor(0)?;
    /// assert_eq!(server.used(), 30);
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the ancestors cannot spare the difference now. The floor is then as it was.
    pub fn set_floor(&self, bytes: usize) -> Result<(), OutOfMemory> {
        let node = self.node();
        if bytes == self.floor() {
            return Ok(());
        }
        let outcome = node.change_floor(bytes);
        node.update_pinned();
        node.pass_on_surplus();
        // The floor decides how far up the chain a waiting request reaches, so every request at or
        // below this account is judged again, whatever its size.
        if node.is_waited_on() {
            node.reconsider_waiters(0);
        }
        outcome.map_err(|denial| OutOfMemory::new(node.name.clone(), denial.announce(bytes)))
    }
}

impl AccountNode {
    /// Stores the floor, and charges the parent for the part of it that the cover lacks.
    fn change_floor(&self, floor: usize) -> Result<(), Denial<'_>> {
        if !self.start_cover() {
            return Err(Denial::new(Reason::Overflow));
        }
        let old = self.floor.load(SeqCst);
        loop {
            let missing = floor.saturating_sub(self.cover.load(SeqCst));
            if let Err(denial) = self.charge_above(missing, Mode::Strict) {
                // An earlier iteration may have stored the new floor. If so, go back to as much of
                // the old floor as the cover still pays for.
                let paid_for = old.min(self.cover.load(SeqCst));
                let _ = self.floor.compare_exchange(floor, paid_for, SeqCst, SeqCst);
                return Err(denial);
            }
            self.floor.swap(floor, SeqCst);
            self.deposit(missing);
            // Invariant 2: a release may have lowered the cover before it could see the floor.
            if self.cover.load(SeqCst) >= floor {
                return Ok(());
            }
        }
    }

    /// Adds to the cover bytes that the parent has been charged.
    #[inline]
    pub(super) fn deposit(&self, bytes: usize) {
        self.cover.fetch_add(bytes, SeqCst);
        store_load_fence();
    }

    /// The cover needed for a total of `used`, with `steps` unused steps of the lease.
    #[inline(always)]
    pub(super) fn cover_for(&self, used: usize, steps: usize) -> usize {
        let spare = self.active_lease.load(SeqCst).saturating_mul(steps);
        used.saturating_add(spare).max(self.least_cover())
    }

    /// The least that the cover may be, whatever the total: the floor or the metered bytes.
    #[inline(always)]
    pub(super) fn least_cover(&self) -> usize {
        self.floor.load(SeqCst).max(self.allocated())
    }

    /// Whether the cover is larger than a total of `used` justifies, so that some of it should go
    /// back to the parent.
    #[inline(always)]
    pub(super) fn has_surplus(&self, used: usize) -> bool {
        let cover = self.cover.load(SeqCst);
        cover > self.floor.load(SeqCst) && cover > self.cover_for(used, MAX_SPARE_STEPS)
    }

    /// Removes the surplus from the cover, and returns its size. The caller must release that much
    /// from the parent (invariant 1).
    #[inline(always)]
    pub(super) fn withdraw_surplus(&self) -> usize {
        let mut surplus = 0;
        loop {
            let (cover, used) = (self.cover.load(SeqCst), self.used());
            if cover <= self.cover_for(used, MAX_SPARE_STEPS) {
                return surplus;
            }
            let target = self.cover_for(used, SPARE_STEPS_AFTER_TRIM).min(cover);
            surplus += self.withdraw(cover, target, || self.cover_for(self.used(), 0));
        }
    }

    /// Lowers the cover from `seen` to `target`, unless another thread has changed it. Then raises
    /// it again if more is `needed` by now (invariant 2). Returns the net amount removed.
    #[inline(always)]
    pub(super) fn withdraw(&self, seen: usize, target: usize, needed: impl Fn() -> usize) -> usize {
        if self.cover.compare_exchange(seen, target, SeqCst, SeqCst).is_err() {
            return 0;
        }
        store_load_fence();
        let kept = needed().clamp(target, seen);
        if kept > target {
            self.deposit(kept - target);
        }
        seen - kept
    }

    /// Releases the cover's surplus from the ancestors, as after a change of the floor or the
    /// lease.
    pub(super) fn pass_on_surplus(&self) {
        self.pass_on(0, true, None);
    }

    /// Ends the floor and the lease of an account whose last clone has been dropped.
    pub(super) fn give_up_cover(&self) {
        if self.total().is_covered {
            self.floor.swap(0, SeqCst);
            self.forget_lease();
            self.update_pinned();
            self.pass_on_surplus();
        }
    }

    /// Updates `pinned` in each ancestor after this account's floor has changed.
    fn update_pinned(&self) {
        store_load_fence();
        for node in self.chain() {
            // With a lower floor, a holder's spill may free more than was measured.
            node.rank_again_if_watched();
            let mut told = lock(&node.pinned_in_parent);
            let pinned = node.floor.load(SeqCst).max(node.pinned.load(SeqCst));
            let Some(parent) = node.above().filter(|_| pinned != *told) else { return };
            // The difference wraps if `pinned` has fallen, and the addition then subtracts.
            parent.pinned.fetch_add(pinned.wrapping_sub(*told), SeqCst);
            store_load_fence();
            *told = pinned;
        }
    }
}
