//! Carrying out the queue's decisions. Charging and waking run user code, so no lock is held for
//! them.

use std::{collections::HashMap, sync::Arc, task::Waker};

use smallvec::SmallVec;

use super::queue::{Outcome, Queue, RequestSpec, ServeTask, Ticket};
use crate::{
    account::{Mode, Reason, node::AccountNode, spill::Occasion},
    meter,
    report::Waiter,
    safe_point,
    sync::{Ordering::SeqCst, lock},
    wake::{Wakers, wake},
};

/// The most chains that `serve` can have left to visit without allocating. A larger value costs
/// stack space. The exact value is arbitrary.
const INLINE_CHAINS: usize = 4;

impl AccountNode {
    /// Whether a release here could help a request that waits.
    #[inline(always)]
    pub(in crate::account) fn is_waited_on(&self) -> bool {
        self.waiting.load(SeqCst) > 0
    }

    /// Serves every request that now fits at this account or above it, and asks holders to spill
    /// for the rest. If no request waits, this costs one load for each account.
    pub(in crate::account) fn serve_waiters(&self) {
        if self.chain().any(Self::is_waited_on) && !safe_point::put_off_if_in_allocator() {
            self.serve(None, Occasion::Change);
        }
    }

    /// Judges each request for more than `bytes` at or below this account again, wherever it stands
    /// in whichever line. A change of a limit or a floor can matter to more than the first in a
    /// line.
    pub(in crate::account) fn reconsider_waiters(&self, bytes: usize) {
        let tickets =
            lock(&self.top().queue).as_ref().map(|queue| queue.tickets_under(self, bytes));
        for ticket in tickets.into_iter().flatten() {
            self.serve(Some(ticket), Occasion::Change);
        }
    }

    /// The requests that wait in this tree, by the address of their accounts.
    pub(in crate::account) fn waiters_by_account(&self) -> HashMap<usize, Vec<Waiter>> {
        let mut by_account = HashMap::<_, Vec<_>>::new();
        for (address, waiter) in lock(&self.top().queue).iter().flat_map(|queue| queue.waiters()) {
            by_account.entry(address).or_default().push(waiter);
        }
        by_account
    }

    pub(super) fn enqueue(&self, spec: RequestSpec) -> Ticket {
        self.with_queue(|queue, _| queue.push(self, spec))
    }

    /// Returns the outcome of one of this account's requests. If there is none yet, registers
    /// `waker` to be woken when there is.
    pub(super) fn poll_request(
        &self,
        ticket: Ticket,
        waker: &Waker,
        occasion: Occasion,
    ) -> Option<Outcome> {
        // Remove the old waker first. The task is running, so it need not be woken if this very
        // call serves its request.
        let mut waker_in_hand = None;
        if let Some(outcome) = self.poll_outcome(ticket, &mut waker_in_hand) {
            return Some(outcome);
        }
        if occasion == Occasion::NewWaiter {
            self.rank_as_waiting();
        }
        self.serve(Some(ticket), occasion);
        waker_in_hand = Some(waker.clone());
        self.poll_outcome(ticket, &mut waker_in_hand)
    }

    /// Collects the outcome of a request if it has one, and otherwise swaps its waker with `waker`.
    fn poll_outcome(&self, ticket: Ticket, waker: &mut Option<Waker>) -> Option<Outcome> {
        let outcome = self.with_queue(|queue, _| queue.poll(ticket, waker))?;
        if outcome.is_ok() && self.rank_as_served() {
            self.serve_waiters();
        }
        Some(outcome)
    }

    /// Ends one of this account's requests, and returns its outcome. A request with no outcome yet
    /// is refused for `reason`, if one is given.
    pub(super) fn withdraw_request(
        &self,
        ticket: Ticket,
        reason: Option<Reason>,
    ) -> Option<Outcome> {
        let (outcome, _waker) = self.with_queue(|queue, _| queue.withdraw(ticket, reason));
        self.serve_waiters();
        outcome
    }

    /// Runs `action` under the lock of the tree's queue, and then wakes the tasks that it
    /// collected.
    fn with_queue<R>(&self, action: impl FnOnce(&mut Queue, &mut Wakers) -> R) -> R {
        let mut wakers = Wakers::new();
        let result =
            meter::pause(|| action(lock(&self.top().queue).get_or_insert_default(), &mut wakers));
        wake(&mut wakers);
        result
    }

    /// Moves the request `first` as far as it can go, and then works through the lines on this
    /// chain and on the chain of every request that leaves one of them.
    #[cold]
    fn serve(&self, first: Option<Ticket>, occasion: Occasion) {
        let mut chains = SmallVec::<[Arc<AccountNode>; INLINE_CHAINS]>::new();
        while let Some(ticket) = first
            && let Ok(task) = self.with_queue(|queue, wakers| queue.advance(ticket, wakers))
        {
            chains.extend(self.perform(task, occasion));
        }
        chains.push(self.shared());
        chains.dedup_by_key(|account| account.address());

        // The caller's `occasion` applies only to the first chain visited, which is the caller's
        // own. The others count as a mere change.
        let mut occasion = Some(occasion);
        while let Some(start) = chains.pop() {
            let occasion = occasion.take().unwrap_or(Occasion::Change);
            for node in start.chain() {
                while node.is_waited_on()
                    && let Some(task) =
                        node.with_queue(|queue, wakers| queue.next_task(node, wakers))
                    && let Some(account) = node.perform(task, occasion)
                {
                    if chains.last().is_none_or(|last| !Arc::ptr_eq(last, &account)) {
                        chains.push(account);
                    }
                }
            }
        }
    }

    /// Performs a task for this account's line. Returns the account whose chain must be looked at
    /// again, or `None` if the line can only wait.
    fn perform(&self, task: ServeTask, occasion: Occasion) -> Option<Arc<AccountNode>> {
        match task {
            ServeTask::Revisit(account) => Some(account),
            ServeTask::Charge(ticket, account, bytes) => {
                let outcome = match account.charge(bytes, Mode::Strict, || Ok(())) {
                    Err(denial)
                        if denial.reason == Reason::Limit
                            && account.could_ever_fit(bytes).is_ok() =>
                    {
                        None
                    }
                    outcome => Some(outcome.map_err(|denial| denial.announce(bytes))),
                };
                let is_charged = matches!(outcome, Some(Ok(())));
                let is_wanted =
                    self.with_queue(|queue, wakers| queue.charged(ticket, outcome, wakers));
                if is_charged && !is_wanted {
                    account.release(bytes);
                }
                Some(account)
            }
            ServeTask::Ask { account, .. } if self.recall_leases() => Some(account),
            ServeTask::Ask { account, bytes, excess, is_overdue } => {
                let is_reminder = is_overdue && occasion == Occasion::Change;
                let occasion = if is_reminder { Occasion::Reminder } else { occasion };
                self.ask_on_behalf_of(&account, bytes, excess, occasion);
                None
            }
        }
    }
}
