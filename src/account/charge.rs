//! Charging and releasing a chain of accounts. While no limit is near, neither takes a lock.
//!
//! A charge has three phases. `plan` works out how much reaches each account, `commit` raises the
//! totals from the top down, and `conclude` updates the peaks and sounds alarms. While a charge is
//! committed, its *funds* are the bytes that the level above has already been charged for it. Funds
//! that turn out not to be needed are *refunded*.
//!
//! # Invariants
//!
//! 1. A strict charge raises a total only by a compare-and-swap that keeps it within its hard
//!    limit. So a total is above the limit only after an overdraft, or after the limit is lowered.
//! 2. A parent is charged before its child, and released after it, so no total wraps.
//! 3. A charge is planned with loads alone, so a request that cannot fit writes nothing. Peaks are
//!    raised last, once nothing can fail.
//! 4. A charge reads `alarm` after it has raised a total, and a release reads `waiting` after it
//!    has lowered one. A thread that changes `alarm` or `waiting` reads the total afterwards. All
//!    of these accesses are `SeqCst`, so of two racing threads at least one sees the other, and no
//!    request to spill or wake-up is lost.

use std::ptr;

use smallvec::SmallVec;

use super::{Account, Denial, Mode, OutOfMemory, Reason, fault, node::AccountNode, total::Total};
use crate::{
    meter,
    name::Name,
    sync::Ordering::{Relaxed, SeqCst},
};

/// One account's part in a charge.
pub(super) struct Step<'a> {
    account: &'a AccountNode,
    amount: usize,
    /// The account's total after the charge. `commit` fills this in.
    after: usize,
    /// Whether some of the charge reaches the level above this account.
    goes_on: bool,
}

/// The longest chain whose plan needs no allocation. A larger value costs stack space. The exact
/// value is arbitrary.
const INLINE_PLAN_STEPS: usize = 16;

/// The steps of a charge, from the charged account upwards.
pub(super) type Plan<'a> = SmallVec<[Step<'a>; INLINE_PLAN_STEPS]>;

/// The general path, which handles any charge. The fast path is in `routine`.
impl AccountNode {
    /// The total with `amount` more, or `None` if that overflows or passes a hard limit that
    /// applies in this `mode`.
    #[inline]
    pub(super) fn admits(&self, total: Total, amount: usize, mode: Mode) -> Option<usize> {
        total
            .plus(amount)
            .filter(|&after| mode == Mode::Overdraft || after <= self.hard.load(SeqCst))
    }

    /// How much of a rise of `amount` from `total` reaches the parent.
    #[inline]
    pub(super) fn beyond_cover(&self, total: Total, amount: usize) -> usize {
        if !total.is_covered {
            return amount;
        }
        total.used.saturating_add(amount).saturating_sub(self.cover.load(SeqCst))
    }

    /// Charges this account and its ancestors, and then calls `obtain` for the memory. If that
    /// fails, the charge is undone.
    #[inline(never)]
    pub(super) fn charge<'a, T>(
        &'a self,
        bytes: usize,
        mode: Mode,
        obtain: impl FnOnce() -> Result<T, Denial<'a>>,
    ) -> Result<T, Denial<'a>> {
        let mut plan = Plan::new();
        self.plan_and_commit(bytes, mode, &mut plan)?;
        let obtained = fault::count_request(self, bytes, mode)
            .and_then(|()| obtain())
            .inspect_err(|_| self.undo(bytes))?;
        conclude(&plan);
        Ok(obtained)
    }

    /// Charges whatever is above this account: its parent, or else its host.
    pub(super) fn charge_above(&self, bytes: usize, mode: Mode) -> Result<(), Denial<'_>> {
        match (self.above(), &self.host) {
            _ if bytes == 0 => Ok(()),
            (Some(parent), _) => parent.charge(bytes, mode, || Ok(())),
            (None, Some(host)) if !host.draw(bytes, mode) => {
                Err(self.deny(Reason::Budget, self.used(), bytes).of_charge(self, bytes))
            }
            (None, _) => Ok(()),
        }
    }

    /// Plans and commits a charge. It retries if a racing thread invalidates the plan, and after
    /// each way of making room for a strict charge: reporting this thread's metered frees, and
    /// recalling leases.
    fn plan_and_commit<'a>(
        &'a self,
        bytes: usize,
        mode: Mode,
        plan: &mut Plan<'a>,
    ) -> Result<(), Denial<'a>> {
        // The depth of the highest account whose leases were recalled. Only a higher account may
        // cause another recall, which bounds those retries.
        let mut recalled = usize::MAX;
        loop {
            plan.clear();
            let funds = self.plan(bytes, mode, None, plan).and_then(|beyond| {
                let top = plan.last().expect("a plan has a step").account;
                top.charge_above(beyond, mode).map(|()| beyond)
            });
            match funds {
                Ok(funds) if commit(plan, funds, mode, None).0 => break,
                Ok(_) => {}
                // This thread may have freed metered memory that it has not reported yet.
                Err(_) if mode == Mode::Strict && meter::settle_frees() => {}
                Err(denial) => match denial.account {
                    Some(short)
                        if mode == Mode::Strict
                            && short.depth < recalled
                            && (short.recall_leases() || denial.is_out_of_date()) =>
                    {
                        recalled = short.depth;
                    }
                    _ => return Err(denial.of_charge(self, bytes)),
                },
            }
        }
        for step in plan.iter().filter(|step| step.goes_on && mode != Mode::Optional) {
            step.account.extend_lease();
        }
        Ok(())
    }

    /// Adds a step to `plan` for each account below `stop` that a charge of `bytes` reaches.
    /// Returns how much must be charged above the last of those accounts.
    pub(super) fn plan<'a>(
        &'a self,
        bytes: usize,
        mode: Mode,
        stop: Option<&AccountNode>,
        plan: &mut Plan<'a>,
    ) -> Result<usize, Denial<'a>> {
        let mut amount = bytes;
        for account in self.chain().take_while(|&account| !is_stop(account, stop)) {
            let total = account.total();
            if account.admits(total, amount, mode).is_none() {
                // The total of an account with a cover has one bit less, so it can overflow below
                // the limit. That is reported as an overflow, since waiting cannot help.
                let hard = account.hard.load(SeqCst);
                let limited = mode != Mode::Overdraft
                    && (total.plus(amount).is_some() || total.used.saturating_add(amount) > hard);
                let reason = if limited { Reason::Limit } else { Reason::Overflow };
                return Err(account.deny(reason, total.used, amount));
            }
            let beyond = account.beyond_cover(total, amount);
            plan.push(Step { account, amount, after: 0, goes_on: beyond > 0 });
            amount = beyond;
            if amount == 0 {
                break;
            }
        }
        Ok(amount)
    }

    /// Adds `amount` to the total, given the `funds` that the level above was charged for it.
    /// Returns the new total, or `None` if the plan no longer holds, and the bytes that the caller
    /// must refund to the level above.
    fn raise(&self, amount: usize, mut funds: usize, mode: Mode) -> (Option<usize>, usize) {
        loop {
            let total = self.total();
            // Funds for an account with a cover go into the cover first. If the charge then fails,
            // they come back out as surplus.
            if total.is_covered && funds > 0 {
                self.deposit(std::mem::take(&mut funds));
                continue;
            }
            let is_paid = |after| !total.is_covered || after <= self.cover.load(SeqCst);
            let mut after = self.admits(total, amount, mode).filter(|&after| is_paid(after));
            if after.is_some() && !self.try_raise(total, amount) {
                continue;
            }
            if !total.is_covered {
                return (after, if after.is_some() { 0 } else { funds });
            }
            // Another thread may have lowered the cover meanwhile (invariant 2 of `floor`).
            if after.take_if(|&mut after| !is_paid(after)).is_some() {
                self.lower(amount);
            }
            return (after, self.withdraw_surplus());
        }
    }
}

#[inline]
fn is_stop(account: &AccountNode, stop: Option<&AccountNode>) -> bool {
    stop.is_some_and(|stop| ptr::eq(account, stop))
}

/// Carries out a plan from the top down, given the `funds` that the level above it was charged.
///
/// Returns whether the charge succeeded, and how much of the funds came back to `stop`. If a racing
/// thread invalidated the plan, nothing stays charged.
pub(super) fn commit(
    plan: &mut Plan<'_>,
    mut funds: usize,
    mode: Mode,
    stop: Option<&AccountNode>,
) -> (bool, usize) {
    let mut returned = 0;
    for step in plan.iter_mut().rev() {
        let (after, left_over) = step.account.raise(step.amount, funds, mode);
        if left_over > 0 || after.is_none() {
            returned += step.account.refund(left_over, stop);
        }
        let Some(after) = after else { return (false, returned) };
        (step.after, funds) = (after, step.amount);
    }
    (true, returned)
}

/// Raises the peaks after a charge, and sounds each alarm that the charge passed (invariant 4).
#[inline]
pub(super) fn conclude(plan: &Plan<'_>) {
    for &Step { account, after, .. } in plan {
        if after > account.peak.load(Relaxed) {
            account.peak.fetch_max(after, Relaxed);
        }
    }
    for &Step { account, after, .. } in plan {
        if after > account.alarm.load(SeqCst) {
            account.sound_alarm(after);
        }
    }
}

/// Releasing.
impl AccountNode {
    /// Releases `bytes` from this account and its ancestors. The loop handles the common case, and
    /// leaves waiters and surplus cover to `pass_on`.
    #[inline]
    pub(super) fn release(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let mut account = self;
        loop {
            let Total { used, is_covered, .. } = account.lower(bytes);
            if account.is_waited_on() || (is_covered && account.has_surplus(used)) {
                account.pass_on(bytes, is_covered, None);
                return;
            }
            match account.above() {
                _ if is_covered => return,
                Some(parent) => account = parent,
                None if account.has_host => return account.repay_host(bytes),
                None => return,
            }
        }
    }

    /// Releases a charge that could not be completed. It is cold, to keep `release` from being
    /// inlined into failure paths.
    #[cold]
    pub(super) fn undo(&self, bytes: usize) {
        self.release(bytes);
    }

    /// Returns `bytes` to the host's budget, if this account draws on one.
    #[inline(never)]
    pub(super) fn repay_host(&self, bytes: usize) {
        if let Some(host) = self.host.as_ref().filter(|_| bytes > 0) {
            host.repay(bytes);
        }
    }

    /// Continues a release above this account, whose own total has already been lowered by `bytes`.
    /// An account with a cover passes on its surplus instead of `bytes`. Returns how much reached
    /// `stop`.
    #[inline(never)]
    pub(super) fn pass_on(
        &self,
        bytes: usize,
        is_covered: bool,
        stop: Option<&AccountNode>,
    ) -> usize {
        self.refund(if is_covered { self.withdraw_surplus() } else { bytes }, stop)
    }

    /// Releases `bytes` from the ancestors below `stop`, and then serves waiters. Returns how much
    /// reached `stop`.
    #[inline(never)]
    pub(super) fn refund(&self, bytes: usize, stop: Option<&AccountNode>) -> usize {
        let (last, mut bytes, is_waited_on) = self.lower_ancestors(bytes, stop);
        if last.above().is_none() {
            last.repay_host(std::mem::take(&mut bytes));
        }
        if is_waited_on {
            self.serve_waiters();
        }
        bytes
    }

    /// The part of a refund that runs no user code. Returns the last account that the refund
    /// reached, how much remains to be released above that account, and whether any account on the
    /// way has a waiter.
    #[inline(always)]
    pub(super) fn lower_ancestors(
        &self,
        mut bytes: usize,
        stop: Option<&AccountNode>,
    ) -> (&AccountNode, usize, bool) {
        let (mut account, mut is_waited_on) = (self, self.is_waited_on());
        while bytes > 0
            && let Some(parent) = account.above().filter(|&parent| !is_stop(parent, stop))
        {
            if parent.lower(bytes).is_covered {
                bytes = parent.withdraw_surplus();
            }
            // `waiting` is read after the total is lowered (invariant 4).
            is_waited_on |= parent.is_waited_on();
            account = parent;
        }
        (account, bytes, is_waited_on)
    }
}

impl Account {
    /// Charges `bytes` for the memory that `obtain` gets. A [`Budget`](super::Budget) or a waker
    /// may run, both before and after `obtain`.
    #[inline(always)]
    pub(crate) fn charge<'a, T>(
        &'a self,
        bytes: usize,
        mode: Mode,
        obtain: impl FnOnce() -> Result<T, Denial<'a>>,
    ) -> Result<T, Denial<'a>> {
        if self.charge_routinely(bytes) {
            obtain().inspect_err(|_| self.node().undo(bytes))
        } else {
            self.node().charge(bytes, mode, obtain)
        }
    }

    /// Charges `bytes` if the fast path can, and returns whether it did. `false` is not a refusal:
    /// the general path may still succeed. A [`Budget`](super::Budget) or a waker runs only if the
    /// attempt has to give bytes back. That is rare, but is possible with either result.
    #[inline(always)]
    pub(crate) fn charge_routinely(&self, bytes: usize) -> bool {
        self.node().charge_routinely(bytes)
    }

    /// Charges `bytes` for memory that was allocated elsewhere. An error names `requester`.
    #[inline]
    pub(super) fn charge_as(
        &self,
        requester: &Name,
        bytes: usize,
        mode: Mode,
    ) -> Result<(), OutOfMemory> {
        if bytes == 0 {
            return Ok(());
        }
        self.charge(bytes, mode, || Ok(()))
            .map_err(|denial| OutOfMemory::new(requester.clone(), denial.announce(bytes)))
    }

    /// Undoes a charge. A [`Budget`](super::Budget) or a waker may run.
    #[inline]
    pub(crate) fn release(&self, bytes: usize) {
        self.node().release(bytes);
    }
}
