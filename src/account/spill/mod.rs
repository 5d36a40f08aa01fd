//! Asking holders to spill. Asking only raises flags and wakes tasks. Each holder then spills on
//! its own thread, and *answers* by clearing its flag.
//!
//! A holder's *relief* is how much an account's total would fall if the holder spilled all it can.
//! Each account ranks the holders at or below it by relief. When the account needs room,
//! `AccountNode::ask` raises their flags, largest first, until the relief *promised* is enough.
//!
//! In reading order:
//!
//! 1. `occasion` lists the events that cause holders to be asked.
//! 2. `priority_queue` is the container that a ranking uses.
//! 3. `spiller` is the state of one flag, which the operator shares with the accounts.
//! 4. `ranking` chooses which holders to ask.
//! 5. `flag` is the public [`SpillFlag`] that an operator holds.
//! 6. This file has the calls that the rest of `account` makes.

mod flag;
mod occasion;
mod priority_queue;
mod ranking;
mod spiller;

pub use flag::SpillFlag;
pub(crate) use occasion::Occasion;
pub(super) use ranking::Ranking;

use super::{Account, node::AccountNode};
use crate::{
    safe_point,
    sync::{Ordering::SeqCst, lock, store_load_fence},
    wake::{Wakers, wake},
};
use ranking::Demand;
use spiller::Spiller;

impl Account {
    /// Asks the [spillable](Self::spill_flag) holders at or below this account to free `bytes`, as
    /// a refusal would. This is for a host that has its own reasons, such as memory pressure.
    ///
    /// Returns how much the holders that have been asked could free. Nothing is freed within the
    /// call, and a request that is still unanswered counts towards this one.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// let server = Account::new("server", Limit::NONE);
    /// let sort = server.child("sort", Limit::NONE);
    /// let (flag, _runs) = (sort.spill_flag(), sort.reserve(48 << 20)?);
    ///
    /// assert_eq!(server.request_spill(32 << 20), 48 << 20);
    /// assert!(flag.is_requested());
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    pub fn request_spill(&self, bytes: usize) -> usize {
        let node = self.node();
        if bytes > 0 {
            node.recall_leases();
        }
        node.ask(bytes, 0, Occasion::Refusal)
    }

    /// Asks holders to spill as much as each ancestor lacks for a charge of `bytes`. Only holders
    /// that could free more than `spared_up_to` are asked.
    ///
    /// This is for an operator that keeps within what is available. No ancestor ever refuses such
    /// an operator, so nothing else would ask on its behalf.
    #[cfg(feature = "aggregate")]
    pub(crate) fn ask_for_room(&self, bytes: usize, spared_up_to: usize, occasion: Occasion) {
        let mut amount = bytes;
        for node in self.node().chain() {
            let excess =
                || node.used().saturating_add(amount).saturating_sub(node.hard.load(SeqCst));
            if node.depth < self.node().depth && excess() > 0 {
                node.recall_leases();
                node.ask(excess(), spared_up_to, occasion);
            }
            amount = node.beyond_cover(node.total(), amount);
            if amount == 0 {
                break;
            }
        }
    }
}

impl AccountNode {
    /// Asks the holders at or below this account to free `bytes`, leaving out those that could free
    /// no more than `spared_up_to`. Returns the relief promised by all that have been asked.
    #[cold]
    fn ask(&self, bytes: usize, spared_up_to: usize, occasion: Occasion) -> usize {
        if bytes == 0 {
            return 0;
        }
        let mut wakers = Wakers::new();
        let promised = lock(&self.ranking).as_mut().map_or(0, |ranking| {
            let wakers = &mut wakers;
            ranking.ask(&mut Demand { account: self, bytes, spared_up_to, occasion, wakers });
            ranking.promised()
        });
        wake(&mut wakers);
        promised
    }

    /// Asks for the `excess` by which a charge of `bytes` to `origin` would pass this account's
    /// limit.
    pub(super) fn ask_on_behalf_of(
        &self,
        origin: &AccountNode,
        bytes: usize,
        excess: usize,
        occasion: Occasion,
    ) {
        if self.ask(excess, 0, occasion) >= excess {
            return;
        }
        // Memory freed within a floor never lowers this account's total. It can still help, because
        // the charge may then fit within that floor.
        if let Some(node) = origin.chain_below(self).find(|node| node.floor.load(SeqCst) >= bytes) {
            let excess = node.used().saturating_add(bytes).saturating_sub(node.floor.load(SeqCst));
            node.ask(excess, 0, occasion);
        }
    }

    /// Asks holders to free the amount by which this account is past the lower of its limits.
    pub(super) fn ask_if_past_limit(&self, occasion: Occasion) {
        let excess = || self.used().saturating_sub(self.lower_limit());
        if excess() > 0 {
            self.recall_leases();
            self.ask(excess(), 0, occasion);
        }
    }

    /// Handles a charge that took the total to `after`, which is past `alarm`. It ranks the holders
    /// again if the watch was passed, and asks them to spill if a limit was.
    #[cold]
    pub(super) fn sound_alarm(&self, after: usize) {
        if safe_point::put_off_if_in_allocator() {
            return self.late_alarm.request();
        }
        if after > self.watch.load(SeqCst) {
            self.rank_again_if_watched();
        } else if after <= self.lower_limit() {
            // The watch ended while another thread was setting it, which left the alarm too low.
            self.reset_alarm();
        }
        self.ask_if_past_limit(Occasion::Refusal);
    }

    /// Ends the watch on this account, if it has one, and has the holders below it measured again.
    pub(super) fn rank_again_if_watched(&self) {
        if self.watch.load(SeqCst) == usize::MAX {
            return;
        }
        self.watch.swap(usize::MAX, SeqCst);
        store_load_fence();
        self.reset_alarm();
        self.rank_again(|_| true, |_| {});
        // One of the holders may now be able to free what a waiter needs.
        self.serve_waiters();
    }

    /// Marks this account's flags for measuring again, if it has several. It is called when one
    /// flag lowers its unspillable bytes, which count against the relief of all of them.
    fn rank_again_if_shared(&self) {
        self.rank_again(|ranking| ranking.own_flags > 1, |_| {});
    }

    /// Marks the flags of the accounts on this chain for measuring again, because a request has
    /// started to wait there. A holder that waits cannot be relied on to spill.
    pub(super) fn rank_as_waiting(&self) {
        self.chain().for_each(|node| _ = node.rank_again(|ranking| ranking.own_flags > 0, |_| {}));
    }

    /// Marks the flags on this chain for measuring again when a task learns that its request was
    /// served. Until then the task could not spill the granted bytes, so an earlier answer that
    /// freed nothing is forgotten. Returns whether the chain has any flags.
    pub(super) fn rank_as_served(&self) -> bool {
        self.chain().fold(false, |has_flags, node| {
            let forgive = |holder: &Spiller| {
                // The ranking also lists the flags of descendants. Only the flags of `node` itself
                // are meant here, and they are the ones at its depth.
                if holder.account.depth == node.depth {
                    holder.unyielding_at.store(0, SeqCst);
                }
            };
            has_flags | node.rank_again(|ranking| ranking.own_flags > 0, forgive)
        })
    }

    /// If this account's ranking meets `condition`, passes each holder in it to `prepare`, and
    /// marks the holder for measuring again here and in each ancestor. Returns whether the
    /// condition was met.
    fn rank_again(
        &self,
        condition: impl FnOnce(&Ranking) -> bool,
        prepare: impl Fn(&Spiller),
    ) -> bool {
        let mut ranking = lock(&self.ranking);
        let Some(ranking) = ranking.as_mut().filter(|ranking| condition(ranking)) else {
            return false;
        };
        ranking.invalidate_all(|holder| {
            prepare(holder);
            holder.invalidate_from(self.above(), false);
        });
        true
    }
}
