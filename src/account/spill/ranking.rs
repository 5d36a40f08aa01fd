//! The spill flags at or below one account, in the order that they are to be asked.
//!
//! A holder's *relief* is how much this account's total would fall if the holder spilled all it
//! can. Relief is measured lazily, only when the holder has grown or is about to be asked. A
//! refusal therefore costs a few steps however many flags there are.
//!
//! A holder that has been asked has *promised* its relief, and no others are asked while the
//! promises are enough. If requests keep coming and the holders do not answer, a new *round*
//! starts, in which the old promises no longer count.
//!
//! # Invariants
//!
//! 1. A measured holder's key in its priority queue is at least its relief. Measuring sets a watch
//!    on the total that bounds the relief, and a charge past the watch has the holder measured
//!    again. An unmeasured holder has the key 0, and is measured before any holder is asked.
//! 2. Each priority queue has room for every holder, so asking allocates nothing.

use std::{iter, sync::Arc};

use smallvec::SmallVec;

use super::{Occasion, priority_queue::PriorityQueue, spiller::Spiller};
use crate::{
    account::{node::AccountNode, slot_map::SlotMap},
    wake::Wakers,
};

/// How many holders are prefetched in one batch. A larger batch overlaps more cache misses, but
/// takes more stack and cache. The exact value is arbitrary.
const READ_AHEAD: usize = 32;

/// A new round starts after this many repeated requests that found no new holder to ask. A smaller
/// value passes over an unresponsive holder sooner, but asks others to spill when the first was
/// only slow. The exact value is arbitrary.
const REPEATS_TO_MOVE_ON: u32 = 2;

/// The groups into which holders are sorted. Each has a priority queue of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HolderTier {
    /// The holder is new, or has changed since it was measured.
    Unmeasured,
    /// The holder checks its flag from time to time.
    Polling,
    /// The holder awaits its flag, so it is sure to notice a request.
    Listening,
    /// The holder freed nothing when it was last asked, and has not grown since.
    Unyielding,
}

#[derive(Clone, Copy)]
enum RankingPlace {
    /// The holder is at this index in the priority queue of its tier.
    Ranked(HolderTier, usize),
    /// The holder's flag is raised. Its `relief` counts as promised until `round` ends.
    Asked { relief: usize, listens: bool, round: u64 },
}

struct RankingEntry {
    holder: Arc<Spiller>,
    place: RankingPlace,
}

#[derive(Default)]
pub(in crate::account) struct Ranking {
    entries: SlotMap<RankingEntry>,
    /// One queue for each `HolderTier`, indexed by the tier. An item is a relief and a slot in
    /// `entries`.
    queues: [PriorityQueue; 4],
    /// How many flags are declared on this account itself.
    pub(super) own_flags: usize,
    /// The sum of what this account's own flags have declared unspillable. This sum and the two
    /// below are `u128`, so that adding many `usize` values cannot overflow them.
    pub(super) own_unspillable: u128,
    /// The total relief of the holders that were asked in this round.
    promised: u128,
    /// The part of `promised` that comes from holders that await their flags.
    promised_by_listeners: u128,
    round: u64,
    /// How many repeated requests (see `Occasion::is_repeat`) have found no new holder to ask while
    /// earlier promises were still outstanding.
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
        let slot = self.entries.insert(RankingEntry {
            holder,
            place: RankingPlace::Ranked(HolderTier::Unmeasured, 0),
        });
        // Allocate now, so that asking never has to (invariant 2).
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

    /// Marks a holder to be measured again before the next request. A holder that has let a round
    /// pass without answering stays out of the priority queues until it `has_answered`.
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

    /// Raises flags, largest relief first, until the holders asked could free the bytes of
    /// `demand`.
    pub(super) fn ask(&mut self, demand: &mut Demand<'_>) {
        use HolderTier::{Listening, Polling, Unyielding};
        self.rank_the_unmeasured(demand.account);

        let occasion = demand.occasion;
        let first: &[HolderTier] = match occasion {
            Occasion::NewLimit => &[Polling, Listening, Unyielding],
            _ => &[Polling, Listening],
        };
        // A request that raises no new flag relies on earlier promises. If that keeps happening,
        // their holders are not answering, so a new round drops the promises and asks others.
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
            // A waiter may never ask again, so it cannot rely on a polling holder, which may never
            // check its flag.
            let promised =
                |ranking: &Self| ranking.promised_by_listeners.try_into().unwrap_or(usize::MAX);
            self.ask_among(&[Listening], demand, promised);
        }
        if occasion.asks_unyielding_holders() {
            self.ask_among(&[Unyielding], demand, Self::promised);
        }
    }

    /// Measures every unmeasured holder, and moves it to its tier.
    ///
    /// Measuring writes to atomics, so it would wait for each cache miss in turn. Prefetching a
    /// batch of holders first lets those misses overlap.
    fn rank_the_unmeasured(&mut self, account: &AccountNode) {
        let mut slots = SmallVec::<[usize; READ_AHEAD]>::new();
        while self.queues[HolderTier::Unmeasured as usize].top().is_some() {
            let unmeasured =
                iter::from_fn(|| self.queues[HolderTier::Unmeasured as usize].pop_any());
            slots.extend(unmeasured.take(READ_AHEAD).map(|(_, slot)| slot));
            slots.iter().for_each(|&slot| self.entries[slot].holder.read_ahead());
            for slot in slots.drain(..) {
                let (tier, relief) = self.measure(slot, account);
                self.rank(slot, tier, relief);
            }
        }
    }

    /// Asks holders of these `tiers` until enough is `promised`. Returns whether it raised a flag.
    ///
    /// A key is only an upper bound (invariant 1), since a release does not update the rankings. So
    /// the top holder is measured first, and is put back under its true relief if that is less.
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
            // A holder that is itself waiting for memory may not check its flag until it is served,
            // so it promises nothing.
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

    /// Removes a holder from its priority queue, or cancels its promise. The caller must then give
    /// the holder a new place or remove its entry.
    fn unrank(&mut self, slot: usize) {
        match self.entries[slot].place {
            RankingPlace::Ranked(tier, index) => {
                let placed =
                    |slot, index| self.entries[slot].place = RankingPlace::Ranked(tier, index);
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
