//! Charging and releasing a chain of accounts. While no limit is near, neither takes a lock.
//!
//! # Invariants
//!
//! 1. A strict charge raises a total only by a compare-and-swap that keeps it within its hard
//!    limit, so no thread sees a total above it.
//! 2. A parent is charged before its child, and released after it, so no total wraps.
//! 3. A charge is planned with loads alone, so a request that cannot fit writes nothing. Peaks are
//!    raised last, once nothing can fail.
//! 4. A charge reads `alarm` after it has raised a total, and a release reads `waiting` after it has
//!    lowered one. Whoever changes those reads the total afterwards. All of these are `SeqCst`, so at
//!    least one of two racers sees the other, and no request to spill or wake-up is lost.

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
    /// Its total once charged.
    after: usize,
    /// Whether some of the charge goes past this account.
    goes_on: bool,
}

/// The longest chain whose plan needs no allocation. A larger value costs stack space. The exact value is arbitrary.
const INLINE_PLAN_STEPS: usize = 16;

/// From the charged account upwards. Only a chain longer than this allocates.
pub(super) type Plan<'a> = SmallVec<[Step<'a>; INLINE_PLAN_STEPS]>;

/// The planned path, which serves any charge. `routine` has the fast one.
impl AccountNode {
    /// The total with `amount` more, if that may be stored.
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

    /// Charges this account and its ancestors, and then calls `obtain` for the memory. If that fails,
    /// the charge is undone.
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

    fn plan_and_commit<'a>(
        &'a self,
        bytes: usize,
        mode: Mode,
        plan: &mut Plan<'a>,
    ) -> Result<(), Denial<'a>> {
        // The depth of the highest account whose leases were recalled. Each gets one turn.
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
                // The room that is missing may be metered memory that this very thread has freed.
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

    /// Adds a step for each account below `stop` that a charge reaches. Returns how much goes past
    /// the last of them.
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
                // An account with a cover can overflow below its limit, and waiting cannot cure that.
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

    /// Adds `amount` to the total, given the `funds` that the level above was charged for it. Returns
    /// the new total if that worked, and what is left over for the level above.
    fn raise(&self, amount: usize, mut funds: usize, mode: Mode) -> (Option<usize>, usize) {
        loop {
            let total = self.total();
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
            // Invariant 2 of `floor`.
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
/// Returns whether that worked, and how much of the funds came back to `stop`. If a racer spoiled the
/// plan, nothing stays charged.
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

/// Raises the peaks after a charge, and tells whoever must know of it (invariant 4).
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

    #[cold]
    pub(super) fn undo(&self, bytes: usize) {
        self.release(bytes);
    }

    #[inline(never)]
    pub(super) fn repay_host(&self, bytes: usize) {
        if let Some(host) = self.host.as_ref().filter(|_| bytes > 0) {
            host.repay(bytes);
        }
    }

    /// Goes on with a release of `bytes` by which this account's total has been lowered.
    #[inline(never)]
    pub(super) fn pass_on(&self, bytes: usize, is_covered: bool, stop: Option<&AccountNode>) -> usize {
        self.refund(if is_covered { self.withdraw_surplus() } else { bytes }, stop)
    }

    /// Releases `bytes` above this account and below `stop`, and then serves those who wait. Returns
    /// how much reached `stop`.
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

    /// The part of a refund that runs no user code. Returns the last account that it reached, how much
    /// goes past that account, and whether a request waits at any on the way.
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
            // Invariant 4.
            is_waited_on |= parent.is_waited_on();
            account = parent;
        }
        (account, bytes, is_waited_on)
    }
}

impl Account {
    /// Charges `bytes` for the memory that `obtain` gets. A [`Budget`](super::Budget) or a waker may
    /// run, both before and after `obtain`.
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

    /// Charges `bytes` if that is a matter of routine. It refuses nothing, and runs user code only
    /// if it returns `false`.
    #[inline(always)]
    pub(crate) fn charge_routinely(&self, bytes: usize) -> bool {
        self.node().charge_routinely(bytes)
    }

    /// Charges `bytes` of outside memory on behalf of `requester`.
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
