//! What a cache may keep: sharing out its cap, and evicting for the cap, the limit and age.

use std::array;

use super::{Cache, IfBusy};
use crate::{
    pool::{BlockSize, list::List, shard::Shard, size::CLASSES},
    sync::{MutexGuard, Ordering::Relaxed},
};

/// A shard draws this much allowance ahead, so that it seldom touches the shared counter.
const ALLOWANCE_STEP: usize = 4 << 20;

impl Cache {
    #[cold]
    pub(super) fn extend_allowance(&self, index: usize, bytes: usize) -> bool {
        let step = ALLOWANCE_STEP.min(self.cap.load(Relaxed) / 64);
        let drawn = if !self.open(index) {
            return false;
        } else if self.draw(bytes + step) {
            bytes + step
        } else if self.claim(bytes) {
            bytes
        } else {
            return false;
        };
        self.shard(index).allowance += drawn;
        true
    }

    fn draw(&self, bytes: usize) -> bool {
        let cap = self.cap.load(Relaxed);
        let raised = |drawn: usize| drawn.checked_add(bytes).filter(|&drawn| drawn <= cap);
        self.drawn.fetch_update(Relaxed, Relaxed, raised).is_ok()
    }

    pub(in crate::pool) fn undraw(&self, bytes: usize) {
        self.drawn.fetch_sub(bytes, Relaxed);
    }

    /// Draws `bytes` of allowance, if need be at the cost of classes unused since the last miss, so
    /// that what an earlier workload left does not keep the present one out.
    pub(in crate::pool) fn claim(&self, bytes: usize) -> bool {
        if bytes > self.cap() {
            return false;
        }
        if self.draw(bytes) {
            return true;
        }
        loop {
            self.reclaim_allowances(IfBusy::Skip);
            if self.draw(bytes) {
                return true;
            }
            if !self.evict(bytes, self.misses.load(Relaxed), IfBusy::Skip) {
                return false;
            }
        }
    }

    /// The opened shards in turn, each locked.
    fn each_shard(&self, busy: IfBusy) -> impl Iterator<Item = (usize, MutexGuard<'_, Shard>)> {
        self.opened().filter_map(move |index| Some((index, self.shard_unless(index, busy)?)))
    }

    /// Takes back the allowances that no block uses.
    fn reclaim_allowances(&self, busy: IfBusy) {
        self.undraw(self.each_shard(busy).map(|(_, mut shard)| shard.shed_allowance()).sum());
    }

    /// Evicts about `bytes` of the class that has waited longest, if it was last used before
    /// `before`. `false` if there is no such class.
    pub(super) fn evict(&self, bytes: usize, before: usize, busy: IfBusy) -> bool {
        let stalest = self
            .each_shard(busy)
            .filter_map(|(index, shard)| Some((shard.stalest()?, index)))
            .min();
        let Some(((_, class), index)) = stalest.filter(|&((last_used, _), _)| last_used < before)
        else {
            return false;
        };
        let Some(mut shard) = self.shard_unless(index, busy) else { return false };
        let evicted = shard.evict(class, bytes.div_ceil(BlockSize::of_class(class).bytes()));
        self.discard(shard, [(class, evicted)]);
        true
    }

    /// Unlocks a shard, and returns to the source these blocks, by class, that have just left it.
    fn discard(
        &self,
        mut shard: MutexGuard<'_, Shard>,
        lists: impl IntoIterator<Item = (usize, List)>,
    ) {
        self.undraw(shard.shed_allowance());
        drop(shard);
        for (class, list) in lists {
            while let Some(addr) = list.pop() {
                // SAFETY: the block has just left a list for `class`, which owned it.
                unsafe { self.return_to_source(addr, BlockSize::of_class(class)) };
            }
        }
    }

    /// Discards what `choose` takes out of each shard, and tells thread caches to join the shards.
    fn sweep(&self, busy: IfBusy, choose: impl Fn(&mut Shard) -> [List; CLASSES]) {
        self.generation.fetch_add(1, Relaxed);
        for (_, mut shard) in self.each_shard(busy) {
            let chosen = choose(&mut shard);
            self.discard(shard, chosen.into_iter().enumerate());
        }
    }

    /// Ages the cache by the time that has passed.
    pub(in crate::pool) fn tick(&self) {
        let time = (self.clock)();
        if self.millis.load(Relaxed) != time.as_millis() as u32 {
            self.millis.store(time.as_millis() as u32, Relaxed);
        }
        let (last, now) = (self.second.load(Relaxed), time.as_secs() as usize);
        if now > last && self.second.compare_exchange(last, now, Relaxed, Relaxed).is_ok() {
            self.sweep(IfBusy::Skip, |shard| {
                let seconds = now.saturating_sub(shard.second);
                shard.second += seconds;
                array::from_fn(|class| shard.decay(class, seconds))
            });
        }
    }

    pub(in crate::pool) fn trim(&self) {
        self.sweep(IfBusy::Wait, |shard| array::from_fn(|class| shard.evict(class, usize::MAX)));
    }

    pub(in crate::pool) fn cap(&self) -> usize {
        self.cap.load(Relaxed)
    }

    pub(in crate::pool) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(in crate::pool) fn set_cap(&self, bytes: usize) {
        self.cap.store(bytes, Relaxed);
        self.reclaim_allowances(IfBusy::Wait);
        self.evict_while(|| self.drawn.load(Relaxed).saturating_sub(bytes));
    }

    pub(in crate::pool) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
        self.evict_while(|| self.excess(0));
    }

    fn evict_while(&self, excess: impl Fn() -> usize) {
        self.generation.fetch_add(1, Relaxed);
        while excess() > 0 && self.evict(excess(), usize::MAX, IfBusy::Wait) {}
    }
}
