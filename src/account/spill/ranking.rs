//! The spill flags at or below one account, in the order that they are to be asked.
//!
//! A holder's *relief* is what this account's total would fall by if the holder spilled all it can.
//! It is measured only when the holder has grown, or is about to be asked, so a refusal costs a few
//! steps however many flags there are.
//!
//! # Invariants
//!
//! 1. A holder's key is at least its relief. Measuring sets a watch on the total that bounds the
//!    relief, and a charge past a watch has the holder measured again.
//! 2. Each heap has room for every holder, so asking allocates nothing.

use std::{iter, sync::Arc};

use smallvec::SmallVec;

use super::{Occasion, priority_queue::PriorityQueue, spiller::Spiller};
use crate::{
    account::{node::AccountNode, slot_map::SlotMap},
    wake::Wakers,
};

/// How many holders are prefetched in one batch. A larger batch overlaps more cache misses, but takes more stack and cache. The exact value is arbitrary.
const READ_AHEAD: usize = 32;

/// After this many requests that found nobody new to ask, those who were asked no longer count.
const REPEATS_TO_MOVE_ON: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum HolderTier {
    /// It is new, or has changed since it was measured.
    Unmeasured,
    /// It looks at its flag from time to time.
    Polling,
    /// It awaits its flag, so it is sure to hear.
    Listening,
    /// It freed nothing when it was last asked, and has not grown since.
    Unyielding,
}

#[derive(Clone, Copy)]
enum RankingPlace {
    /// At this index in the heap of its tier.
    Ranked(HolderTier, usize),
    /// Its flag is raised. It counts for so much relief until `round` ends.
    Asked { relief: usize, listens: bool, round: u64 },
}

struct RankingEntry {
    holder: Arc<Spiller>,
    place: RankingPlace,
}

#[derive(Default)]
pub(in crate::account) struct Ranking {
    entries: SlotMap<RankingEntry>,
    queues: [PriorityQueue; 4],
    /// How many flags are declared on this account itself.
    pub(super) own_flags: usize,
    /// The sum of what those have declared unspillable.
    pub(super) own_unspillable: u128,
    /// The relief of those who were asked in this round, and of the listening ones among them.
    promised: u128,
    promised_by_listeners: u128,
    round: u64,
    /// How many requests in a row found nobody new to ask.
    repeats: u32,
}

/// One request for memory to an account's holders.
pub(super) struct Demand<'a> {
    pub(super) account: &'a AccountNode,
    pub(super) bytes: usize,
    /// Holders with no more relief than this are left alone.
    pub(super) spared_up_to: usize,
    pub(super) occasion: Occasion,
    pub(super) wakers: &'a mut Wakers,
}

impl Ranking {
    pub(super) fn insert(&mut self, holder: Arc<Spiller>) -> usize {
        let slot = self.entries.insert(RankingEntry { holder, place: RankingPlace::Ranked(HolderTier::Unmeasured, 0) });
        // Invariant 2.
        self.queues.iter_mut().for_each(|queue| queue.make_room_for(self.entries.len()));
        self.rank(slot, HolderTier::Unmeasured, 0);
        slot
    }

    pub(super) fn remove(&mut self, slot: usize) {
        self.unrank(slot);
        self.entries.remove(slot);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.len() == 0
    }

    /// The relief of the holders who have been asked and are expected to answer.
    pub(super) fn promised(&self) -> usize {
        self.promised.try_into().unwrap_or(usize::MAX)
    }

    /// Has a holder measured again before the next request. One that has let a round pass without
    /// answering stays out of the ranking until it `has_answered`.
    pub(super) fn invalidate(&mut self, slot: usize, has_answered: bool) {
        match self.entries[slot].place {
            RankingPlace::Ranked(HolderTier::Unmeasured, _) => {}
            RankingPlace::Asked { round, .. } if round != self.round && !has_answered => {}
            _ => {
                self.unrank(slot);
                self.rank(slot, HolderTier::Unmeasured, 0);
            }
        }
    }

    /// Invalidates every holder, and passes each to `also`.
    pub(super) fn invalidate_all(&mut self, also: impl Fn(&Spiller)) {
        let mut next = 0;
        while let Some(slot) = self.entries.first_in_use(next) {
            self.invalidate(slot, false);
            also(&self.entries[slot].holder);
            next = slot + 1;
        }
    }

    /// Raises flags, largest relief first, until those raised could free the bytes of `demand`.
    pub(super) fn ask(&mut self, demand: &mut Demand<'_>) {
        use HolderTier::{Listening, Polling, Unyielding};
        self.rank_the_unmeasured(demand.account);

        let occasion = demand.occasion;
        let first: &[HolderTier] = match occasion {
            Occasion::NewLimit => &[Polling, Listening, Unyielding],
            _ => &[Polling, Listening],
        };
        if self.ask_among(first, demand, Self::promised) || self.promised == 0 {
            self.repeats = 0;
        } else if occasion.is_repeat() {
            self.repeats += 1;
        }
        if self.repeats == REPEATS_TO_MOVE_ON {
            (self.promised, self.promised_by_listeners) = (0, 0);
            (self.round, self.repeats) = (self.round + 1, 0);
            self.ask_among(first, demand, Self::promised);
        }
        if occasion.is_for_waiter() {
            // A waiter may never ask again, so it cannot rely on a holder that may never look.
            let promised =
                |ranking: &Self| ranking.promised_by_listeners.try_into().unwrap_or(usize::MAX);
            self.ask_among(&[Listening], demand, promised);
        }
        if occasion.asks_unyielding_holders() {
            self.ask_among(&[Unyielding], demand, Self::promised);
        }
    }

    /// Measuring writes to atomics, and so waits for each cache miss in turn. Plain reads of several
    /// holders beforehand let those misses overlap.
    fn rank_the_unmeasured(&mut self, account: &AccountNode) {
        let mut slots = SmallVec::<[usize; READ_AHEAD]>::new();
        while self.queues[HolderTier::Unmeasured as usize].top().is_some() {
            let unmeasured = iter::from_fn(|| self.queues[HolderTier::Unmeasured as usize].pop_any());
            slots.extend(unmeasured.take(READ_AHEAD).map(|(_, slot)| slot));
            slots.iter().for_each(|&slot| self.entries[slot].holder.read_ahead());
            for slot in slots.drain(..) {
                let (tier, relief) = self.measure(slot, account);
                self.rank(slot, tier, relief);
            }
        }
    }

    /// Asks holders of these `tiers` until enough is `promised`. Returns whether it raised a flag.
    fn ask_among(
        &mut self,
        tiers: &[HolderTier],
        demand: &mut Demand<'_>,
        promised: impl Fn(&Self) -> usize,
    ) -> bool {
        let mut has_raised = false;
        while promised(self) < demand.bytes {
            let tops = tiers.iter().filter_map(|&tier| self.queues[tier as usize].top());
            let Some((key, slot)) = tops.max().filter(|&(key, _)| key > demand.spared_up_to) else {
                break;
            };
            self.unrank(slot);
            let (tier, relief) = self.measure(slot, demand.account);
            if relief < key {
                self.rank(slot, tier, relief);
                continue;
            }
            let RankingEntry { holder, place } = &mut self.entries[slot];
            has_raised |= holder.raise(demand.wakers);
            // A holder that waits for memory itself may not look at its flag until it has got that.
            let relief = if holder.is_waiting() { 0 } else { relief };
            let listens = tier == HolderTier::Listening;
            *place = RankingPlace::Asked { relief, listens, round: self.round };
            self.promised += relief as u128;
            self.promised_by_listeners += if listens { relief as u128 } else { 0 };
        }
        has_raised
    }

    fn measure(&self, slot: usize, account: &AccountNode) -> (HolderTier, usize) {
        let holder = &self.entries[slot].holder;
        let relief = holder.watch_relief(account);
        match (holder.is_unyielding(), holder.listens()) {
            (true, _) => (HolderTier::Unyielding, relief),
            (false, true) => (HolderTier::Listening, relief),
            (false, false) => (HolderTier::Polling, relief),
        }
    }

    fn rank(&mut self, slot: usize, tier: HolderTier, relief: usize) {
        let placed = |slot, index| self.entries[slot].place = RankingPlace::Ranked(tier, index);
        self.queues[tier as usize].push((relief, slot), placed);
    }

    /// Takes a holder out of its place. The caller gives it another, or removes it.
    fn unrank(&mut self, slot: usize) {
        match self.entries[slot].place {
            RankingPlace::Ranked(tier, index) => {
                let placed = |slot, index| self.entries[slot].place = RankingPlace::Ranked(tier, index);
                self.queues[tier as usize].remove(index, placed);
            }
            RankingPlace::Asked { relief, listens, round } => {
                if round == self.round {
                    self.promised -= relief as u128;
                    self.promised_by_listeners -= if listens { relief as u128 } else { 0 };
                }
            }
        }
    }
}
