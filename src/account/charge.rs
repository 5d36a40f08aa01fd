//! Charging and releasing a chain of accounts, without locks.
//!
//! # Invariants
//!
//! 1. A strict charge raises a total only by a compare-and-swap that keeps it within its hard
//!    limit, so no thread sees a total above it.
//! 2. A release at a floor may pass up bytes that another thread charged. So above a floor the
//!    parent is charged before the child, and released after it, with `AcqRel` swaps. The parent
//!    then always covers `max(used, floor)`, and no total wraps.
//! 3. A charge is planned with loads alone, so a request that cannot fit writes nothing. Peaks are
//!    raised last, once nothing can fail.

use std::ptr;

use smallvec::SmallVec;

use super::{Account, OutOfMemory, Reason, Refusal, fault, node::Node};
use crate::{
    name::Name,
    sync::Ordering::{AcqRel, Relaxed},
};

/// Whether limits may refuse a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Strict,
    /// Strict, for memory that the caller can do without. No injected fault is spent on it.
    Optional,
    Overdraft,
}

/// A failed attempt that nobody has been told of, as the caller may yet try something smaller.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations)]
pub struct Denial<'a> {
    reason: Reason,
    /// The account that denied it.
    account: Option<&'a Node>,
    used: usize,
    amount: usize,
}

impl Denial<'_> {
    /// A denial that no account made.
    pub(crate) fn new(reason: Reason) -> Self {
        Self { reason, account: None, used: 0, amount: 0 }
    }

    /// Whether trying again, with less or after making room, is pointless or unwanted.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self.reason, Reason::Injected | Reason::Overflow)
    }

    /// Makes it the answer to a request for `requested` bytes: counts it and asks holders to spill.
    #[cold]
    pub(crate) fn announce(self, requested: usize) -> Refusal {
        let Some(account) = self.account else {
            return Refusal::new(self.reason).of(requested, requested);
        };
        let limit = account.hard.load(Relaxed);
        if !self.is_final() {
            account.refusals.fetch_add(1, Relaxed);
            account.ask_to_spill(match self.reason {
                // No spilling would make room for it.
                Reason::Limit if self.amount > limit => 0,
                Reason::Limit => self.used.saturating_add(self.amount).saturating_sub(limit),
                _ => self.amount,
            });
        }
        Refusal::by(account, self.reason, self.used, limit).of(requested, self.amount)
    }
}

/// One account's part in a charge.
struct Step<'a> {
    account: &'a Node,
    amount: usize,
    /// Its total once charged.
    after: usize,
}

/// From the charged account upwards. Only a chain longer than this allocates.
type Plan<'a> = SmallVec<[Step<'a>; 16]>;

impl Node {
    /// How much of a rise of `amount` from `used` reaches the parent.
    #[inline]
    pub(super) fn beyond_floor(&self, used: usize, amount: usize) -> usize {
        amount.saturating_sub(self.floor.saturating_sub(used))
    }

    #[inline]
    fn admits(&self, used: usize, amount: usize, mode: Mode) -> bool {
        used.checked_add(amount)
            .is_some_and(|after| mode == Mode::Overdraft || after <= self.hard.load(Relaxed))
    }

    #[cold]
    pub(super) fn deny(&self, reason: Reason, used: usize, amount: usize) -> Denial<'_> {
        Denial { reason, account: Some(self), used, amount }
    }

    /// The parent, unless that is `stop`.
    #[inline]
    fn above_until(&self, stop: Option<&Node>) -> Option<&Node> {
        self.above().filter(|&parent| stop.is_none_or(|stop| !ptr::eq(parent, stop)))
    }

    /// Whether a total of `after` needs no more than to be stored: it passes no limit and no peak,
    /// and what reaches the parent is all of the charge or none of it.
    #[inline(always)]
    fn is_routine(&self, after: usize) -> bool {
        // With no floor, the last bound wraps round to the greatest.
        let most =
            self.peak.load(Relaxed).min(self.hard.load(Relaxed)).min(self.soft.load(Relaxed));
        after <= most && after.wrapping_sub(1) <= self.floor.wrapping_sub(1)
    }

    /// The fast path, for a charge that is [routine](Self::is_routine) at every level and reaches no
    /// host. It needs no plan. `false` means that nothing stays charged.
    #[inline(always)]
    fn charge_routinely(&self, bytes: usize) -> bool {
        let raised = |account: &Node, used: usize| {
            used.checked_add(bytes).filter(|&after| account.is_routine(after))
        };
        let mut top = self;
        while let Some(parent) = top.above().filter(|_| top.floor == 0) {
            if raised(parent, parent.used.load(Relaxed)).is_none() {
                return false;
            }
            top = parent;
        }
        if top.host.is_some() || fault::any_armed() {
            return false;
        }
        let mut account = self;
        loop {
            if account.used.fetch_update(AcqRel, Relaxed, |used| raised(account, used)).is_err() {
                if !ptr::eq(account, self) {
                    self.undo(bytes, Some(account));
                }
                return false;
            }
            match account.above() {
                Some(parent) if !ptr::eq(account, top) => account = parent,
                _ => return true,
            }
        }
    }

    #[cold]
    fn undo(&self, bytes: usize, stop: Option<&Node>) {
        self.release(bytes, stop);
    }

    /// Charges this account and its ancestors below `stop`, and then calls `obtain` for the memory.
    /// If that fails, the charge is undone.
    #[inline(never)]
    fn charge<'a, T>(
        &'a self,
        bytes: usize,
        mode: Mode,
        stop: Option<&Node>,
        obtain: impl FnOnce() -> Result<T, Denial<'a>>,
    ) -> Result<T, Denial<'a>> {
        let mut plan = Plan::new();
        while !self.try_charge(bytes, mode, stop, &mut plan)? {
            plan.clear();
        }
        let obtained = fault::strike(self, bytes, mode)
            .and_then(|()| obtain())
            .inspect_err(|_| self.undo(bytes, stop))?;
        for &Step { account, after, .. } in &plan {
            if after > account.peak.load(Relaxed) {
                account.peak.fetch_max(after, Relaxed);
            }
            let soft = account.soft.load(Relaxed);
            if after > soft {
                account.ask_to_spill(after - soft);
            }
        }
        Ok(obtained)
    }

    /// One attempt. `false` means that a racer spoiled the plan, and nothing stays charged.
    #[inline(always)]
    fn try_charge<'a>(
        &'a self,
        bytes: usize,
        mode: Mode,
        stop: Option<&Node>,
        plan: &mut Plan<'a>,
    ) -> Result<bool, Denial<'a>> {
        let (mut account, mut amount) = (self, bytes);
        loop {
            let used = account.used.load(Relaxed);
            if !account.admits(used, amount, mode) {
                let limited = mode != Mode::Overdraft && account.hard.load(Relaxed) < usize::MAX;
                let reason = if limited { Reason::Limit } else { Reason::Overflow };
                return Err(account.deny(reason, used, amount));
            }
            plan.push(Step { account, amount, after: 0 });
            amount = account.beyond_floor(used, amount);
            if amount == 0 {
                break;
            }
            match (account.above_until(stop), &account.host) {
                (Some(parent), _) => account = parent,
                (None, Some(host)) if !host.draw(amount, mode) => {
                    return Err(account.deny(Reason::Budget, used, amount));
                }
                (None, _) => break,
            }
        }

        // What the level above has been charged on behalf of the next step.
        let mut paid = amount;
        for step in plan.iter_mut().rev() {
            let Step { account, amount, .. } = *step;
            let raised = account.used.fetch_update(AcqRel, Relaxed, |used| {
                (account.admits(used, amount, mode) && account.beyond_floor(used, amount) <= paid)
                    .then(|| used + amount)
            });
            let Ok(before) = raised else {
                account.refund(paid, stop);
                return Ok(false);
            };
            let surplus = paid - account.beyond_floor(before, amount);
            if surplus > 0 {
                account.refund(surplus, stop);
            }
            step.after = before + amount;
            paid = amount;
        }
        Ok(true)
    }

    /// Returns `bytes` to whatever is above this account.
    #[cold]
    fn refund(&self, bytes: usize, stop: Option<&Node>) {
        match (self.above_until(stop), &self.host) {
            (Some(parent), _) => parent.release(bytes, stop),
            (None, Some(host)) if bytes > 0 => host.repay(bytes),
            (None, _) => {}
        }
    }

    /// Releases this account and its ancestors below `stop`.
    #[inline]
    pub(super) fn release(&self, bytes: usize, stop: Option<&Node>) {
        let (mut account, mut amount) = (self, bytes);
        while amount > 0 {
            let before = account.used.fetch_sub(amount, AcqRel);
            if account.floor > 0 {
                amount = account.beyond_floor(before - amount, amount);
            }
            match (account.above_until(stop), &account.host) {
                (Some(parent), _) => account = parent,
                (None, Some(host)) => return host.repay(amount),
                (None, None) => return,
            }
        }
    }
}

impl Account {
    /// Charges `bytes` for the memory that `obtain` gets. A [`Budget`](super::Budget) may run.
    #[inline(always)]
    pub(crate) fn charge<'a, T>(
        &'a self,
        bytes: usize,
        mode: Mode,
        obtain: impl FnOnce() -> Result<T, Denial<'a>>,
    ) -> Result<T, Denial<'a>> {
        if self.charge_routinely(bytes) {
            obtain().inspect_err(|_| self.0.undo(bytes, None))
        } else {
            self.0.charge(bytes, mode, None, obtain)
        }
    }

    /// Charges `bytes` if that is a matter of routine. It runs no user code, and refuses nothing.
    #[inline(always)]
    pub(crate) fn charge_routinely(&self, bytes: usize) -> bool {
        self.0.charge_routinely(bytes)
    }

    /// Charges `bytes` of outside memory, below `stop`, on behalf of `requester`.
    #[inline]
    pub(super) fn charge_as(
        &self,
        requester: &Name,
        bytes: usize,
        mode: Mode,
        stop: Option<&Node>,
    ) -> Result<(), OutOfMemory> {
        if bytes == 0 || (stop.is_none() && self.charge_routinely(bytes)) {
            return Ok(());
        }
        self.0
            .charge(bytes, mode, stop, || Ok(()))
            .map_err(|denial| OutOfMemory::new(requester.clone(), denial.announce(bytes)))
    }

    /// Undoes a charge. A [`Budget`](super::Budget) may run.
    #[inline]
    pub(crate) fn release(&self, bytes: usize) {
        self.0.release(bytes, None);
    }
}
