//! Failing a chosen request, for users' tests.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    Account, Denial, Mode, Reason,
    node::{AccountNode, FaultCountdown},
};
use crate::{meter, sync::lock};

/// How many [`Fault`]s exist in the process. While there are none, fault injection costs a charge
/// only one load, from a cache line that no thread writes.
static ARMED: AtomicUsize = AtomicUsize::new(0);

/// A pending injected failure, from [`Account::fail_nth_request`]. Dropping it cancels the failure.
#[derive(Debug)]
#[must_use = "dropping a `Fault` calls it off"]
pub struct Fault {
    account: Account,
    countdown: FaultCountdown,
    slot: usize,
}

impl Account {
    /// Makes the `n`th request from now under this account fail, once, with [`Reason::Injected`].
    ///
    /// A request is a context's taking a block or a reservation's growing, here or in any
    /// descendant. Overdrafts, and requests that a limit refuses anyway, do not count. Trying each
    /// `n` in turn walks the out-of-memory paths of the code under test:
    ///
    /// ```
    /// use memctx::{Account, Bump, Limit, OutOfMemory, Root};
    ///
    /// fn work(account: &Account) -> Result<(), OutOfMemory> {
    ///     let cx = Root::builder("work", Bump::new()).account(account).build()?;
    ///     (0..1000u64).try_for_each(|i| cx.try_alloc(i).map(drop))
    /// }
    ///
    /// let account = Account::new("test", Limit::NONE);
    /// for n in 1.. {
    ///     let fault = account.fail_nth_request(n);
    ///     assert_eq!(work(&account).is_err(), fault.has_fired());
    ///     assert_eq!(account.used(), 0);
    ///     if !fault.has_fired() {
    ///         break;
    ///     }
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If `n` is 0.
    #[track_caller]
    pub fn fail_nth_request(&self, n: usize) -> Fault {
        assert!(n > 0, "requests are counted from 1");
        let countdown = meter::pause(|| Arc::new(AtomicUsize::new(n)));
        let slot = lock(&self.node().faults).insert(countdown.clone());
        ARMED.fetch_add(1, Relaxed);
        Fault { account: self.clone(), countdown, slot }
    }
}

impl Fault {
    /// Whether the chosen request has been made, and so has failed.
    pub fn has_fired(&self) -> bool {
        self.countdown.load(Relaxed) == 0
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        ARMED.fetch_sub(1, Relaxed);
        lock(&self.account.node().faults).remove(self.slot);
    }
}

#[inline(always)]
pub(super) fn any_armed() -> bool {
    ARMED.load(Relaxed) > 0
}

/// Counts a request against every fault at or above `account`, and denies it if one fires.
#[inline]
pub(super) fn count_request(
    account: &AccountNode,
    bytes: usize,
    mode: Mode,
) -> Result<(), Denial<'_>> {
    if !any_armed() || mode != Mode::Strict {
        return Ok(());
    }
    count_down_faults(account, bytes)
}

#[cold]
fn count_down_faults(account: &AccountNode, bytes: usize) -> Result<(), Denial<'_>> {
    let mut outcome = Ok(());
    for node in account.chain() {
        for countdown in lock(&node.faults).iter() {
            if countdown.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
                let used = node.used().saturating_sub(bytes);
                outcome = Err(node.deny(Reason::Injected, used, bytes));
            }
        }
    }
    outcome
}
