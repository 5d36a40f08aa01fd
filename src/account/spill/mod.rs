//! Asking holders to spill. Asking only raises flags and wakes tasks: nobody spills in here.
//!
//! `flag` is what an operator holds, `spiller` is what the accounts know of it, and `ranking` chooses
//! whom to ask.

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
    /// Asks the [spillable](Self::spill_flag) holders at or below this account to free `bytes`, as a
    /// refusal would. This is for a host that has its own reasons, such as memory pressure.
    ///
    /// Returns how much those who have been asked could free. Nothing is freed within the call, and a
    /// request that is still unanswered counts towards this one.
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

    /// For an operator that keeps within what is available, and so is never refused by an ancestor.
    /// Asks for what each ancestor lacks of `bytes`, from holders that could free more than
    /// `spared_up_to`.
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
    /// Asks the holders at or below this account for `bytes`, and returns how much those who have been
    /// asked could free.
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

    /// Asks for the `excess` by which a charge of `bytes` to `origin` would pass this account's limit.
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
        // What is freed within a floor never reaches this account, but the charge may then fit there.
        if let Some(node) = origin.chain_below(self).find(|node| node.floor.load(SeqCst) >= bytes) {
            let excess = node.used().saturating_add(bytes).saturating_sub(node.floor.load(SeqCst));
            node.ask(excess, 0, occasion);
        }
    }

    /// Asks for as much as the account is past the lower of its limits.
    pub(super) fn ask_if_past_limit(&self, occasion: Occasion) {
        let excess = || self.used().saturating_sub(self.lower_limit());
        if excess() > 0 {
            self.recall_leases();
            self.ask(excess(), 0, occasion);
        }
    }

    /// Deals with a charge that has taken the total to `after`, which is past `alarm`.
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
        // One of them may now have what a waiter needs.
        self.serve_waiters();
    }

    /// Has this account's flags measured again if it has several, since one has let go of bytes that
    /// counted against them all.
    fn rank_again_if_shared(&self) {
        self.rank_again(|ranking| ranking.own_flags > 1, |_| {});
    }

    /// Has the flags of the accounts on this chain measured again, since they have started to wait.
    pub(super) fn rank_as_waiting(&self) {
        self.chain().for_each(|node| _ = node.rank_again(|ranking| ranking.own_flags > 0, |_| {}));
    }

    /// The same when a task learns that its request was served. Until then it could not spill those
    /// bytes, so an answer that freed nothing no longer counts. Returns whether there are any flags.
    pub(super) fn rank_as_served(&self) -> bool {
        self.chain().fold(false, |has_flags, node| {
            let forgive = |holder: &Spiller| {
                if holder.account.depth == node.depth {
                    holder.refused_at.store(0, SeqCst);
                }
            };
            has_flags | node.rank_again(|ranking| ranking.own_flags > 0, forgive)
        })
    }

    /// If this account's ranking meets `condition`, passes each holder in it to `prepare`, has it
    /// measured again and returns true.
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
