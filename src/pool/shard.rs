//! The shards of a pool, each of which owns part of its free memory behind a lock of its own.
//!
//! A thread takes blocks from one shard, so threads on their own shards share no cache line, and
//! get back the memory that is warm in their own core. A freed block goes to the front of the
//! freeing thread's shard. When it leaves that front, it goes to the shard that owns its area. The
//! last shard is the depot, which owns the regions and belongs to no thread.
//!
//! # Invariants
//!
//! 1. No lock is held across a system call or a call to the global allocator. Nor does a thread
//!    wait for one lock while it holds another, so the locks need no order. The handler for `fork`
//!    is the one exception.
//! 2. While a shard is unlocked, its [`ShardSummary`] is up to date, and its allowance covers what
//!    it has cached.
//! 3. `with_allowance` has a bit for each shard that has an allowance.

use std::{
    iter, mem,
    ops::{Deref, DerefMut},
    sync::OnceLock,
};

use allocator_api2::boxed::Box;

use super::{
    area::Granule,
    front::{Extent, Front},
    ledger::PoolLedger,
    lock::ForkLock,
    loose::Shelf,
    policy::{self, Millis, NEVER},
    stock::{AreaRef, Stock},
};
use crate::{
    meter,
    sync::{AtomicU64, MutexGuard, Ordering::Relaxed},
};

/// How many shards the threads are spread over. More shards mean less contention, and with the
/// depot this many fill the 64 bits of [`Shards::with_allowance`]. Loom's models use two, to stay
/// small.
pub(super) const THREAD_SHARDS: usize = if cfg!(memctx_loom) { 2 } else { 63 };
/// The depot's shard number.
pub(super) const DEPOT: usize = THREAD_SHARDS;

/// What a shard's lock guards.
pub(super) struct ShardState {
    pub(super) front: Front,
    /// One stock for each [`Granule`].
    stocks: [Stock; 2],
    shelf: Shelf,
    /// Whether the stocks or the shelf may have changed since the summary was updated.
    may_be_reordered: bool,
    pub(super) hits: u64,
    /// When one of the shard's threads last carved or freed a block.
    pub(super) used_at: Millis,
    /// The part of the cap that the shard has drawn from the ledger.
    allowance: usize,
}

impl ShardState {
    #[inline]
    pub(super) fn stock(&mut self, granule: Granule) -> &mut Stock {
        &mut self.stocks()[granule as usize]
    }

    #[inline]
    pub(super) fn stocks(&mut self) -> &mut [Stock; 2] {
        self.may_be_reordered = true;
        &mut self.stocks
    }

    #[inline]
    pub(super) fn shelf(&mut self) -> &mut Shelf {
        self.may_be_reordered = true;
        &mut self.shelf
    }

    #[inline]
    pub(super) fn stock_of(&mut self, entry: AreaRef) -> &mut Stock {
        let granule = entry.area().granule();
        self.stock(granule)
    }

    #[inline]
    pub(super) fn cached(&self) -> usize {
        self.front.cached + self.stocks[0].cached + self.stocks[1].cached + self.shelf.cached
    }

    /// Marks an extent as free in its area, which this shard owns.
    #[inline]
    pub(super) fn free_extent(&mut self, Extent { area, range, freed_at, .. }: Extent) {
        self.stock_of(area).change(area, |area| area.mark_free(range, freed_at));
    }

    /// The unit that has been spare for longest.
    pub(super) fn oldest_spare(&self) -> Option<AreaRef> {
        self.stocks.iter().min_by_key(|stock| stock.spare_since)?.oldest_spare()
    }

    /// The area whose cached memory is first in the order of purging.
    pub(super) fn next_to_purge(&self) -> Option<AreaRef> {
        self.stocks.iter().min_by_key(|stock| stock.purge_time())?.next_to_purge()
    }
}

/// What other threads can learn of a shard without locking it. It only guides their choice of a
/// shard to lock, so these are plain atomics in the loom models too.
#[derive(Default)]
pub(super) struct ShardSummary {
    cached: std::sync::atomic::AtomicUsize,
    used_at: std::sync::atomic::AtomicU64,
    purge_time: std::sync::atomic::AtomicU64,
    spare_since: std::sync::atomic::AtomicU64,
}

impl ShardSummary {
    pub(super) fn cached(&self) -> usize {
        self.cached.load(Relaxed)
    }

    pub(super) fn used_at(&self) -> Millis {
        self.used_at.load(Relaxed)
    }

    /// The [purge time](policy::purge_time) of the memory that the shard would purge next. If only
    /// the front has cached memory, that counts as freed when the shard was last used.
    pub(super) fn purge_time(&self) -> Option<Millis> {
        match self.purge_time.load(Relaxed) {
            NEVER => (self.cached() > 0).then(|| policy::purge_time(self.used_at(), false)),
            time => Some(time),
        }
    }

    /// When the shard's oldest spare unit was freed.
    pub(super) fn spare_since(&self) -> Option<Millis> {
        Some(self.spare_since.load(Relaxed)).filter(|&time| time != NEVER)
    }

    #[inline]
    fn update(&self, state: &mut ShardState) {
        self.cached.store(state.cached(), Relaxed);
        self.used_at.store(state.used_at, Relaxed);
        if mem::take(&mut state.may_be_reordered) {
            self.update_order(state);
        }
    }

    fn update_order(&self, state: &ShardState) {
        let [pieces, pages] = &state.stocks;
        // A pool with a source never uses its shelves, and a pool without one has empty stocks. So
        // the time comes from one or the other.
        let time = state.shelf.oldest().unwrap_or(pieces.purge_time().min(pages.purge_time()));
        self.purge_time.store(time, Relaxed);
        self.spare_since.store(pieces.spare_since.min(pages.spare_since), Relaxed);
    }
}

/// The alignment keeps a shard off its neighbours' cache lines.
#[repr(align(128))]
pub(super) struct Shard {
    number: usize,
    pub(super) summary: ShardSummary,
    pub(super) state: ForkLock<ShardState>,
}

impl Shard {
    fn new(number: usize) -> Self {
        let state = ShardState {
            front: Front::default(),
            stocks: [Stock::new(number), Stock::new(number)],
            shelf: Shelf::new(),
            may_be_reordered: true,
            hits: 0,
            used_at: 0,
            allowance: 0,
        };
        Self { number, summary: ShardSummary::default(), state: ForkLock::new(state) }
    }

    pub(super) fn is_depot(&self) -> bool {
        self.number == DEPOT
    }
}

/// All the shards of one pool, and the ledger that they draw their allowances from.
pub(super) struct Shards {
    pub(super) ledger: PoolLedger,
    with_allowance: AtomicU64,
    /// Each of these shards is created when a thread first needs it.
    for_threads: [OnceLock<Box<Shard>>; THREAD_SHARDS],
    pub(super) depot: Shard,
}

impl Shards {
    pub(super) fn new(cap: usize) -> Self {
        Self {
            ledger: PoolLedger::new(cap),
            with_allowance: AtomicU64::new(0),
            for_threads: [const { OnceLock::new() }; _],
            depot: Shard::new(DEPOT),
        }
    }

    #[inline]
    fn get(&self, number: usize) -> Option<&Shard> {
        self.for_threads.get(number).map_or(Some(&self.depot), |shard| Some(shard.get()?))
    }

    /// The shard with this number. `None` if it is new and there is no memory for it.
    #[inline]
    pub(super) fn get_or_create(&self, number: usize) -> Option<&Shard> {
        self.get(number).or_else(|| self.create(number))
    }

    #[cold]
    fn create(&self, number: usize) -> Option<&Shard> {
        let shard = meter::pause(|| Box::try_new(Shard::new(number))).ok()?;
        // The `fork` handler locks the depot before it lists the other shards. Adding the shard
        // under the same lock means that the handler misses none. If another thread added the shard
        // first, `_raced` holds this thread's copy, so that the copy is not freed under the lock,
        // which invariant 1 forbids.
        let depot = self.depot.state.lock();
        let _raced = self.for_threads[number].set(shard);
        drop(depot);
        self.get(number)
    }

    /// Every shard that exists, with the depot last.
    pub(super) fn all(&self) -> impl Iterator<Item = &Shard> {
        (0..=DEPOT).filter_map(|number| self.get(number))
    }

    /// The shards that have an allowance. Only these can have cached memory (invariant 2).
    pub(super) fn with_allowance(&self) -> impl Iterator<Item = &Shard> {
        let mut left = self.with_allowance.load(Relaxed);
        iter::from_fn(move || {
            let number = (left != 0).then(|| left.trailing_zeros())?;
            left &= left - 1;
            self.get(number as usize)
        })
    }

    /// The shards that have an allowance, ordered by `time`, earliest first. A shard for which
    /// `time` returns `None` is left out.
    pub(super) fn earliest(
        &self,
        time: impl Fn(&Shard) -> Option<Millis>,
    ) -> impl Iterator<Item = &Shard> {
        let mut seen = 0u64;
        iter::from_fn(move || {
            let unseen = self.with_allowance().filter(|shard| seen & (1 << shard.number) == 0);
            let (_, shard) =
                unseen.filter_map(|s| Some((time(s)?, s))).min_by_key(|&(time, _)| time)?;
            seen |= 1 << shard.number;
            Some(shard)
        })
    }

    /// The bytes that the shards have cached.
    pub(super) fn cached(&self) -> usize {
        self.with_allowance().map(|shard| shard.summary.cached()).sum()
    }

    #[inline]
    pub(super) fn lock<'a>(&'a self, shard: &'a Shard) -> LockedShard<'a> {
        LockedShard { shards: self, shard, state: shard.state.lock() }
    }

    /// Locks a shard unless another thread has it locked. That thread may have been preempted, so
    /// work that can be done elsewhere or later does not wait for it.
    pub(super) fn try_lock<'a>(&'a self, shard: &'a Shard) -> Option<LockedShard<'a>> {
        Some(LockedShard { shards: self, shard, state: shard.state.try_lock()? })
    }

    /// Locks two different shards. To keep invariant 1, it waits for one lock and only tries the
    /// other. If the try fails, it unlocks and starts again in the opposite order.
    pub(super) fn lock_both<'a>(
        &'a self,
        a: &'a Shard,
        b: &'a Shard,
    ) -> (LockedShard<'a>, LockedShard<'a>) {
        let in_turn = |first, second| {
            let first = self.lock(first);
            Some((first, self.try_lock(second)?))
        };
        loop {
            if let Some(both) = in_turn(a, b).or_else(|| in_turn(b, a).map(|(b, a)| (a, b))) {
                return both;
            }
            #[cfg(memctx_loom)]
            loom::thread::yield_now();
        }
    }

    /// Locks the shard that owns an area, and retries if the area changed owner in the meantime.
    /// The caller has some of the area's granules taken, which keeps the entry live (invariant 1 of
    /// `stock`).
    #[inline]
    pub(super) fn lock_owner(&self, entry: AreaRef) -> LockedShard<'_> {
        loop {
            let owner = entry.owner();
            if let Some(locked) = self.get(owner).map(|shard| self.lock(shard))
                && entry.owner() == owner
            {
                return locked;
            }
        }
    }
}

/// A locked shard. Unlocking it restores invariants 2 and 3.
pub(super) struct LockedShard<'a> {
    shards: &'a Shards,
    pub(super) shard: &'a Shard,
    state: MutexGuard<'a, ShardState>,
}

impl LockedShard<'_> {
    pub(super) fn is_depot(&self) -> bool {
        self.shard.is_depot()
    }

    pub(super) fn owns(&self, entry: AreaRef) -> bool {
        entry.owner() == self.shard.number
    }

    /// Gives up the allowance that no cached memory uses.
    pub(super) fn shed_allowance(&mut self) {
        self.set_allowance(self.allowance.min(self.cached()));
    }

    #[cold]
    fn extend_allowance(&mut self) {
        let ledger = &self.shards.ledger;
        self.set_allowance(self.cached() + policy::allowance_ahead(ledger.cap(), ledger.drawn()));
    }

    fn set_allowance(&mut self, new: usize) {
        let (old, bit) = (mem::replace(&mut self.allowance, new), 1 << self.shard.number);
        if (old == 0) != (new == 0) {
            self.shards.with_allowance.fetch_xor(bit, Relaxed);
        }
        if new > old {
            self.shards.ledger.draw_allowance(new - old);
        } else if new < old {
            self.shards.ledger.return_allowance(old - new);
        }
    }
}

impl Drop for LockedShard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.shard.summary.update(&mut self.state);
        if self.cached() > self.allowance {
            self.extend_allowance();
        }
    }
}

impl Deref for LockedShard<'_> {
    type Target = ShardState;

    #[inline]
    fn deref(&self) -> &ShardState {
        &self.state
    }
}

impl DerefMut for LockedShard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut ShardState {
        &mut self.state
    }
}
