//! A failed charge that the caller may still retry.

use super::{Reason, Refusal, node::AccountNode, spill::Occasion};
use crate::sync::Ordering::{Relaxed, SeqCst};

/// A failed attempt to charge. It has not been counted and no holder has been asked to spill,
/// because the caller may retry with less. [`announce`](Self::announce) does both once the caller
/// gives up.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations)]
pub struct Denial<'a> {
    pub(super) reason: Reason,
    /// The account that denied the charge, if an account did.
    pub(super) account: Option<&'a AccountNode>,
    /// That account's total at the time.
    used: usize,
    /// How much of the charge reached that account.
    amount: usize,
    /// The account that was to be charged, and by how much, if spilling could be the answer.
    origin: Option<(&'a AccountNode, usize)>,
}

impl<'a> Denial<'a> {
    /// A denial that does not come from an account, such as one from the pool or the system.
    pub(crate) fn new(reason: Reason) -> Self {
        Self { reason, account: None, used: 0, amount: 0, origin: None }
    }

    /// Records which account was to be charged, and by how many `bytes`.
    pub(super) fn of_charge(self, account: &'a AccountNode, bytes: usize) -> Self {
        Self { origin: Some((account, bytes)), ..self }
    }

    /// Whether the caller must not try again, with less or after making room. Room cannot cure an
    /// overflow, and a retry would hide an injected fault from the test that asked for it.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self.reason, Reason::Injected | Reason::Overflow)
    }

    /// Whether the denying account's total has fallen since the denial, as when another thread
    /// recalls leases.
    pub(super) fn is_out_of_date(&self) -> bool {
        self.account.is_some_and(|account| account.used() < self.used)
    }

    /// Turns the denial into the refusal of a request for `requested` bytes. This counts the
    /// refusal, and asks holders to spill if that could help.
    #[cold]
    pub(crate) fn announce(self, requested: usize) -> Refusal {
        if let (Some(account), Some((origin, bytes))) = (self.account, self.origin)
            && !self.is_final()
            && origin.could_ever_fit(bytes).is_ok()
        {
            let excess = match self.reason {
                Reason::Limit => {
                    self.used.saturating_add(self.amount).saturating_sub(account.hard.load(SeqCst))
                }
                _ => self.amount,
            };
            account.ask_on_behalf_of(origin, bytes, excess, Occasion::Refusal);
        }
        self.record(requested)
    }

    /// As [`announce`](Self::announce), but asks nobody to spill.
    pub(super) fn record(self, requested: usize) -> Refusal {
        let Some(account) = self.account else {
            return Refusal::new(self.reason).of(requested, requested);
        };
        if !self.is_final() {
            account.refusals.fetch_add(1, Relaxed);
        }
        let limit = account.hard.load(SeqCst);
        Refusal::by(account, self.reason, self.used, limit).of(requested, self.amount)
    }
}

impl AccountNode {
    #[cold]
    pub(super) fn deny(&self, reason: Reason, used: usize, amount: usize) -> Denial<'_> {
        Denial { reason, account: Some(self), used, amount, origin: None }
    }

    /// Checks that a charge of `bytes` would fit if all else were released.
    pub(super) fn could_ever_fit(&self, bytes: usize) -> Result<(), Denial<'_>> {
        for node in self.chain() {
            if bytes > node.hard.load(SeqCst) {
                return Err(node.deny(Reason::Limit, node.used(), bytes));
            }
            // A charge that fits in a floor never reaches the accounts above that floor.
            if bytes <= node.floor.load(SeqCst) {
                break;
            }
            // `HostBudget::draw` always refuses a request this large.
            if node.has_host && bytes > isize::MAX as usize {
                return Err(node.deny(Reason::Budget, node.used(), bytes));
            }
        }
        Ok(())
    }
}
