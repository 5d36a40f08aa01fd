//! Giving cached memory back to the system: for the cap, for the limit, for its age, and on
//! request.
//!
//! Each step purges at most one unit, or frees a few loose blocks, with no lock held meanwhile.

use smallvec::SmallVec;

use super::CentralCache;
use crate::{
    pool::{
        area::PurgeSelection,
        front::SizeTier,
        loose,
        policy::{
            self, MAX_IDLE, Millis, NEVER, PURGE_FOR_OTHERS, SWEEP_PERIOD, THREAD_CACHE_GRACE,
            THREAD_CACHE_PERIOD,
        },
        shard::{LockedShard, Shard},
        size::UNIT,
        source::PageSource,
        stock::AreaRef,
    },
    sync::Ordering::Relaxed,
};

/// The most loose blocks that one step frees. A larger batch takes the shard's lock less often, but
/// keeps it for longer and needs more stack. The exact value is arbitrary.
const LOOSE_PER_STEP: usize = 32;

impl CentralCache {
    pub(in crate::pool) fn set_cap(&self, bytes: usize) {
        self.ledger().cap.store(bytes, Relaxed);
        self.apply_new_bounds();
    }

    pub(in crate::pool) fn set_limit(&self, bytes: usize) {
        self.ledger().limit.store(bytes, Relaxed);
        self.apply_new_bounds();
    }

    /// Applies a new cap or limit. Every thread cache is recalled, since fewer may now be allowed.
    fn apply_new_bounds(&self) {
        self.recall_all();
        self.enforce_bounds(self.ledger().total(), (self.clock)());
    }

    /// Brings the pool within its cap and its limit, after `freed` bytes were cached. It purges
    /// little more than `freed`, so that a small free does not pay for another thread's large one.
    #[inline]
    pub(super) fn enforce_bounds(&self, freed: usize, now: Millis) {
        if self.ledger().drawn() > self.ledger().cap() || self.ledger().excess(0) > 0 {
            self.purge_to_bounds(freed, now);
        }
    }

    /// The slow path of [`Self::enforce_bounds`]. Unused allowances are given up first, which may
    /// be enough.
    #[cold]
    fn purge_to_bounds(&self, freed: usize, now: Millis) {
        for shard in self.shards.with_allowance() {
            self.shards.try_lock(shard).iter_mut().for_each(LockedShard::shed_allowance);
        }
        let excess = || {
            let cached = self.shards.cached() + self.open_caches.allowance();
            cached.saturating_sub(self.ledger().cap()).max(self.ledger().excess(0))
        };
        // While there is an excess, each step first recalls a batch of thread caches that are past
        // their grace period. That returns their allowances, and lets their blocks be purged.
        self.purge_while(freed + PURGE_FOR_OTHERS, || match excess() {
            1.. if self.recall_some(now.saturating_sub(THREAD_CACHE_GRACE)) => excess(),
            unchanged => unchanged,
        });
    }

    /// Purges until `bytes` more would fit the limit. Returns `false` if nothing was purged and the
    /// bytes still do not fit.
    pub(super) fn make_room(&self, bytes: usize) -> bool {
        let excess = || self.ledger().excess(bytes);
        self.purge_while(excess(), excess) > 0 || excess() == 0
    }

    /// Purges all that the shards have cached, and unmaps every wholly free unit. Returns `false`
    /// if there was nothing to purge or unmap.
    pub(super) fn purge_all(&self) -> bool {
        self.empty_fronts();
        let purged = self.purge_while(self.shards.cached(), || usize::MAX);
        self.unmap_free_units() || purged > 0
    }

    fn empty_fronts(&self) {
        self.shards
            .all()
            .for_each(|shard| drop(self.empty_front(self.shards.lock(shard), &SizeTier::ALL)));
    }

    pub(in crate::pool) fn trim(&self) {
        self.recall_all();
        self.purge_all();
    }

    /// Purges the oldest memory while `excess` returns more than 0, but stops once `quota` bytes
    /// have gone. Returns the bytes purged.
    fn purge_while(&self, quota: usize, excess: impl Fn() -> usize) -> usize {
        let bound = self.ledger().cap().min(self.ledger().limit());
        let mut purged = 0;
        while purged < quota
            && let excess @ 1.. = excess()
            && let Some(locked) = self.lock_next_to_purge()
        {
            let selection =
                PurgeSelection { freed_before: NEVER, enough: policy::purge_len(excess, bound) };
            let locked = self.empty_front(locked, &SizeTier::ALL);
            purged += match (&self.source, locked.next_to_purge()) {
                (Some(source), Some(entry)) => self.purge_unit(source, locked, entry, selection),
                // A pool with a source gets here if the shard has nothing left to purge, as when
                // its front went to other shards' areas. The shelf is then empty, so this only
                // gives up the shard's unused allowance.
                _ => self.free_loose(locked, PurgeSelection { enough: excess, ..selection }),
            };
        }
        purged
    }

    /// Locks the shard with the oldest cached memory, and skips shards that other threads have
    /// locked. It waits only if every shard with cached memory is locked.
    fn lock_next_to_purge(&self) -> Option<LockedShard<'_>> {
        let in_order = || self.shards.earliest(|shard| shard.summary.purge_time());
        in_order()
            .find_map(|shard| self.shards.try_lock(shard))
            .or_else(|| Some(self.shards.lock(in_order().next()?)))
    }

    /// Purges the selected memory in one unit of an area that `locked` owns, and returns the bytes
    /// purged. The shard is unlocked during the system calls.
    fn purge_unit(
        &self,
        source: &PageSource,
        mut locked: LockedShard<'_>,
        entry: AreaRef,
        selection: PurgeSelection,
    ) -> usize {
        let Some(purge) = locked.stock_of(entry).change(entry, |area| area.start_purge(selection))
        else {
            return 0;
        };
        self.ledger().count_returned(purge.bytes);
        locked.shed_allowance();
        drop(locked);
        // SAFETY: the granules are withheld until `finish_purge` below. They count as taken, which
        // also keeps the entry live (invariant 1 of `stock`).
        unsafe { source.purge(&purge) };
        let mut locked = self.shards.lock_owner(entry);
        locked.stock_of(entry).change(entry, |area| area.finish_purge(&purge));
        self.retire_if_finished(locked, entry);
        purge.bytes
    }

    /// Frees the oldest selected blocks on a shard's shelf, and returns the bytes.
    fn free_loose(&self, mut locked: LockedShard<'_>, selection: PurgeSelection) -> usize {
        let (mut blocks, mut bytes) = (SmallVec::<[_; LOOSE_PER_STEP]>::new(), 0);
        while blocks.len() < LOOSE_PER_STEP
            && bytes < selection.enough
            && locked.shelf().oldest().is_some_and(|freed_at| freed_at < selection.freed_before)
            && let Some((addr, size)) = locked.shelf().take_oldest()
        {
            blocks.push((addr, size));
            bytes += size.bytes();
        }
        self.ledger().count_returned(bytes);
        locked.shed_allowance();
        drop(locked);
        // SAFETY: each block has just left the shelf that owned it (invariant 1 of `loose`), with
        // the size that it was allocated with.
        blocks.into_iter().for_each(|(addr, size)| unsafe { loose::free(addr, size) });
        bytes
    }

    /// Does one step of the sweep for idle memory, if a sweep is due. Returns `true` if there may
    /// be more to do.
    #[inline]
    pub(super) fn sweep_if_due(&self, now: Millis) -> bool {
        now >= self.next_sweep.load(Relaxed) && self.sweep(now)
    }

    /// Does one step of purging in the first shard that has idle memory, starting where the last
    /// step stopped. Once no shard is left, schedules the next sweep.
    #[cold]
    fn sweep(&self, now: Millis) -> bool {
        let has_more = |(_, shard): &(usize, &Shard)| {
            self.shards.try_lock(shard).is_some_and(|locked| self.purge_idle(locked, now))
        };
        let stopped_at =
            self.shards.all().enumerate().skip(self.swept.load(Relaxed)).find(has_more);
        self.swept.store(stopped_at.map_or(0, |(position, _)| position), Relaxed);
        if stopped_at.is_none() {
            self.next_sweep.store(now + SWEEP_PERIOD, Relaxed);
        }
        stopped_at.is_some()
    }

    /// Does one step of purging a shard's idle memory. Returns `false` if the shard has none.
    fn purge_idle(&self, locked: LockedShard<'_>, now: Millis) -> bool {
        let mut locked = self.empty_front(locked, &SizeTier::ALL);
        let selection = PurgeSelection { freed_before: now.saturating_sub(MAX_IDLE), enough: UNIT };
        let Some(source) = &self.source else { return self.free_loose(locked, selection) > 0 };
        let found =
            locked.stocks().iter().find_map(|stock| stock.find_older(selection.freed_before));
        match found {
            Some(entry) => _ = self.purge_unit(source, locked, entry, selection),
            None => locked.shed_allowance(),
        }
        found.is_some()
    }

    /// Empties the thread caches that have been open for [`THREAD_CACHE_PERIOD`], and purges all
    /// idle memory.
    pub(in crate::pool) fn tick(&self) {
        let now = (self.clock)();
        while self.recall_some(now.saturating_sub(THREAD_CACHE_PERIOD)) {}
        self.empty_fronts();
        for shard in self.shards.with_allowance() {
            while self.purge_idle(self.shards.lock(shard), now) {}
        }
    }
}

impl Drop for CentralCache {
    fn drop(&mut self) {
        self.trim();
    }
}
