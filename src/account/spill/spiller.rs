//! The state of one spill flag, which its operator shares with the rankings on its account's chain.
//!
//! # Invariants
//!
//! 1. A holder joins the rankings from the top account down, and leaves them from its own account
//!    up. So while one ranking is locked, every holder in it is also in each ranking above.
//! 2. Rankings are locked from lower accounts to higher ones, and `wakers` last.

use std::{hint, iter, sync::Arc, task::Waker};

use super::Ranking;
use crate::{
    account::{node::AccountNode, slot_map::SlotMap},
    sync::{AtomicBool, AtomicUsize, Mutex, Ordering::SeqCst, lock, store_load_fence},
    wake::Wakers,
};

pub(super) struct Spiller {
    pub(super) account: Arc<AccountNode>,
    pub(super) requested: AtomicBool,
    /// Whether the flag has ever been awaited.
    pub(super) listens: AtomicBool,
    /// The bytes that the operator has declared it cannot free.
    pub(super) unspillable: AtomicUsize,
    /// The account's total when the flag was last raised.
    pub(super) used_when_asked: AtomicUsize,
    /// The account's total at the holder's last answer, if that answer freed nothing. Otherwise 0.
    /// It is the holder that refused to spill here, not an account that refused a charge.
    pub(super) unyielding_at: AtomicUsize,
    /// One slot for each future that awaits the flag.
    pub(super) wakers: Mutex<SlotMap<Option<Waker>>>,
    /// The holder's slot in the ranking of each account on its chain, indexed by the depth of that
    /// account.
    slots: Box<[AtomicUsize]>,
}

impl Spiller {
    /// Creates a holder, and adds it to every ranking on the chain of `account` (invariant 1).
    pub(super) fn join(account: &AccountNode) -> Arc<Self> {
        let holder = Arc::new(Self {
            account: account.shared(),
            requested: AtomicBool::new(false),
            listens: AtomicBool::new(false),
            unspillable: AtomicUsize::new(0),
            used_when_asked: AtomicUsize::new(0),
            unyielding_at: AtomicUsize::new(0),
            wakers: Mutex::default(),
            slots: iter::repeat_with(AtomicUsize::default).take(account.depth + 1).collect(),
        });
        for node in Vec::from_iter(account.chain()).into_iter().rev() {
            let mut ranking = lock(&node.ranking);
            let ranking = ranking.get_or_insert_default();
            holder.slots[node.depth].store(ranking.insert(holder.clone()), SeqCst);
            ranking.own_flags += usize::from(node.depth == account.depth);
        }
        holder
    }

    /// Removes the holder from every ranking on its chain (invariant 1), and frees each ranking
    /// that this leaves empty.
    pub(super) fn leave(&self) {
        for node in self.account.chain() {
            let mut guard = lock(&node.ranking);
            let ranking = guard.as_mut().expect("the holder is in it");
            ranking.remove(self.slot_in(node));
            ranking.own_flags -= usize::from(node.depth == self.account.depth);
            guard.take_if(|ranking| ranking.is_empty());
        }
    }

    /// Records the bytes that the operator cannot free, and returns the previous value.
    pub(super) fn declare_unspillable(&self, bytes: usize) -> usize {
        let mut ranking = lock(&self.account.ranking);
        let sum = &mut ranking.as_mut().expect("the holder is in it").own_unspillable;
        let old = self.unspillable.swap(bytes, SeqCst);
        *sum = *sum - old as u128 + bytes as u128;
        self.account.unspillable.store((*sum).try_into().unwrap_or(usize::MAX), SeqCst);
        old
    }

    pub(super) fn slot_in(&self, account: &AccountNode) -> usize {
        self.slots[account.depth].load(SeqCst)
    }

    /// Marks the holder for measuring again in the ranking of `lowest` and of each ancestor.
    pub(super) fn invalidate_from(&self, lowest: Option<&AccountNode>, has_answered: bool) {
        for node in lowest.into_iter().flat_map(AccountNode::chain) {
            let mut ranking = lock(&node.ranking);
            let ranking: &mut Ranking = ranking.as_mut().expect("invariant 1");
            ranking.invalidate(self.slot_in(node), has_answered);
        }
    }

    pub(super) fn listens(&self) -> bool {
        self.listens.load(SeqCst)
    }

    /// Whether the holder freed nothing at its last answer, and has not grown since.
    pub(super) fn is_unyielding(&self) -> bool {
        (1..=self.unyielding_at.load(SeqCst)).contains(&self.account.used())
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.account.is_waited_on()
    }

    /// Raises the flag, and adds the tasks that await it to `wakers`. Returns `false` if the flag
    /// was already raised.
    pub(super) fn raise(&self, wakers: &mut Wakers) -> bool {
        if self.requested.load(SeqCst) {
            return false;
        }
        self.used_when_asked.store(self.account.used(), SeqCst);
        self.requested.store(true, SeqCst);
        wakers.extend(lock(&self.wakers).iter_mut().filter_map(Option::take));
        true
    }

    /// Prefetches the fields that measuring reads, by loading them.
    pub(super) fn read_ahead(&self) {
        hint::black_box((self.is_unyielding(), self.listens(), self.account.pinned.load(SeqCst)));
    }

    /// Returns the holder's relief for `ancestor`. It also sets a *watch*: a total that a charge
    /// must pass before the relief can grow. Passing the watch sounds the alarm, which has the
    /// holder measured again.
    pub(super) fn watch_relief(&self, ancestor: &AccountNode) -> usize {
        let (mut relief, mut bound, mut level) = self.relief(ancestor);
        loop {
            bound.watch.fetch_min(level, SeqCst);
            bound.alarm.fetch_min(level, SeqCst);
            store_load_fence();
            // A concurrent charge may have missed the new watch, so measure again.
            let watched = relief;
            (relief, bound, level) = self.relief(ancestor);
            if relief <= watched {
                return watched;
            }
        }
    }

    /// Returns the holder's relief for `ancestor`, the account whose total bounds that relief, and
    /// the total up to which the bound holds.
    ///
    /// Spilling cannot release the floors below the holder, its unspillable bytes, or any floor on
    /// the way up to `ancestor`.
    fn relief<'a>(&'a self, ancestor: &'a AccountNode) -> (usize, &'a AccountNode, usize) {
        let beyond = |node: &'a AccountNode, kept: usize| {
            let used = node.used();
            (used.saturating_sub(kept), node, used.max(kept))
        };
        // The relief is the least of several bounds: what the holder's account has beyond the bytes
        // that it must keep, and what each account with a floor has beyond that floor.
        let kept = self.account.pinned.load(SeqCst).max(self.account.unspillable.load(SeqCst));
        let floors = self.account.chain_below(ancestor).filter_map(|node| {
            Some(node.floor.load(SeqCst))
                .filter(|&floor| floor > 0)
                .map(|floor| beyond(node, floor))
        });
        floors.fold(beyond(&self.account, kept), |a, b| if b.0 < a.0 { b } else { a })
    }
}
