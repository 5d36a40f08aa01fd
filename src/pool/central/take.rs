//! Serving a request that the thread's cache could not.

use std::mem;

use super::{BlockRequest, CentralCache};
use crate::{
    pool::{
        front::SizeTier,
        loose,
        outcome::{PoolShortage, TakenBlock},
        policy::MIN_MAPPED_ALONE,
        shard::{LockedShard, Shard},
        size::{BlockSize, UNIT},
        source::PageSource,
    },
    spare::{self, Spare},
    sync::Ordering::Relaxed,
};

impl CentralCache {
    /// Takes a block for a thread that uses shard number `shard`. With `overdraft`, the pool may
    /// pass its limit.
    #[inline]
    pub(in crate::pool) fn take_block(
        &self,
        shard: usize,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        let shard = self.shards.get_or_create(shard).ok_or(PoolShortage::System)?;
        let from_front = self.take_from_front(&mut self.shards.lock(shard), size);
        from_front.map_or_else(|| self.take_block_slow(shard, size, overdraft), Ok)
    }

    /// Serves a request that the shard's front could not.
    #[inline(never)]
    fn take_block_slow(
        &self,
        shard: &Shard,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TakenBlock, PoolShortage> {
        let now = (self.clock)();
        self.sweep_if_due(now);
        let taken = self.retry_without_spares(size.bytes(), overdraft, |limit| {
            let request = BlockRequest { shard, size, limit, now };
            match &self.source {
                Some(source) if SizeTier::of(size) == SizeTier::Large => {
                    self.carve_large(source, request)
                }
                Some(source) => self.carve_small(source, request),
                None => self.take_loose(request),
            }
        });
        match taken {
            // The global allocator may have room where there is none for a whole unit. A block of
            // `MIN_MAPPED_ALONE` or more must not be loose, since a free would take it to be mapped
            // alone (invariant 1 of `central`).
            Err(PoolShortage::System)
                if self.source.is_some() && size.bytes() < MIN_MAPPED_ALONE =>
            {
                self.allocate_loose(size, self.limit_for(overdraft))
            }
            _ => taken,
        }
    }

    /// Calls `attempt`, which needs `bytes`, with the limit that it must keep to. After each
    /// failure, gives up some of the pool's spare memory in the order that [`spare`] sets, and
    /// retries. An overdraft passes the limit only once giving up spare memory has not helped.
    #[inline]
    pub(super) fn retry_without_spares<T>(
        &self,
        bytes: usize,
        overdraft: bool,
        attempt: impl Fn(usize) -> Result<T, PoolShortage>,
    ) -> Result<T, PoolShortage> {
        let within = |may_pass_limit: bool| {
            // The limit is read for each try, since another thread can change it.
            let attempt = || attempt(self.limit_for(may_pass_limit));
            attempt().or_else(|shortage| {
                let mut untried = UntriedSpares { cached: true, thread_caches: true, holes: true };
                let give_up = |spare, &shortage: &PoolShortage| {
                    // A request that is larger than the limit itself can never fit, so nothing is
                    // given up for it.
                    let can_help =
                        shortage == PoolShortage::System || bytes <= self.limit_for(overdraft);
                    can_help && self.give_up_spare(spare, shortage, bytes, &mut untried)
                };
                spare::retry(shortage, attempt, give_up)
            })
        };
        match within(false) {
            Err(PoolShortage::Limit) if overdraft => within(true),
            outcome => outcome,
        }
    }

    fn limit_for(&self, may_pass_limit: bool) -> usize {
        if may_pass_limit { usize::MAX } else { self.ledger().limit() }
    }

    /// Gives up one kind of spare memory if that could help with `shortage`. Returns whether the
    /// request should be retried.
    ///
    /// Each kind is given up once, or a request that can never fit would retry for as long as other
    /// threads free memory. Cached memory is the exception. It is tried again after the thread
    /// caches are emptied into it, and whenever purging could make the request fit the limit.
    #[cold]
    fn give_up_spare(
        &self,
        spare: Spare,
        shortage: PoolShortage,
        bytes: usize,
        untried: &mut UntriedSpares,
    ) -> bool {
        match (spare, shortage) {
            (Spare::Cached, PoolShortage::Limit) => {
                let could_fit = || self.shards.cached() >= self.ledger().excess(bytes);
                (mem::take(&mut untried.cached) || could_fit()) && self.make_room(bytes)
            }
            (Spare::Cached, PoolShortage::System) => {
                mem::take(&mut untried.cached) && self.purge_all()
            }
            (Spare::ThreadCaches, _) => {
                untried.cached = mem::take(&mut untried.thread_caches) && self.recall_all();
                untried.cached
            }
            (Spare::Holes, PoolShortage::System) => {
                mem::take(&mut untried.holes) && self.unmap_holes(bytes)
            }
            _ => false,
        }
    }

    /// Takes a loose block of the right size from this shard's shelf or another's, or else
    /// allocates one.
    fn take_loose(&self, request: BlockRequest<'_>) -> Result<TakenBlock, PoolShortage> {
        let from_shelf = |mut locked: LockedShard<'_>| {
            let addr = locked.shelf().take_newest(request.size)?;
            locked.hits += 1;
            Some(TakenBlock { addr, zero_from: request.size.bytes() })
        };
        from_shelf(self.shards.lock(request.shard))
            .or_else(|| {
                self.shards
                    .with_allowance()
                    .find_map(|other| from_shelf(self.shards.try_lock(other)?))
            })
            .map_or_else(|| self.allocate_loose(request.size, request.limit), Ok)
    }

    fn allocate_loose(&self, size: BlockSize, limit: usize) -> Result<TakenBlock, PoolShortage> {
        let allocate = || {
            let addr = loose::allocate(size)?;
            if self.table.get(addr).is_some() {
                // The block lies in an unmapped hole of an area, so a free would mistake it for a
                // carved block (invariant 1 of `central`).
                //
                // SAFETY: the block was just allocated with this size, and nothing else knows of
                // it.
                unsafe { loose::free(addr, size) };
                return None;
            }
            Some(addr)
        };
        Ok(TakenBlock {
            addr: self.count_miss_with(size.bytes(), limit, allocate)?,
            zero_from: size.bytes(),
        })
    }

    /// Gives a block of at least [`MIN_MAPPED_ALONE`] a mapping of its own.
    pub(super) fn map_alone(&self, source: &PageSource, bytes: usize) -> Option<usize> {
        source.map(bytes, self.uses_huge_pages()).inspect(|&addr| self.mark_mapped_alone(addr))
    }

    /// Clears the table entry by which the block at `addr` is looked up, to keep invariant 1 of
    /// `central`. An area that has unmapped these addresses may have left its entry there.
    pub(super) fn mark_mapped_alone(&self, addr: usize) {
        let unit = addr.next_multiple_of(UNIT);
        self.table.set(unit..unit + UNIT, None);
    }

    /// Counts a miss, and adds the `bytes` of clean memory that serve it to the pool's total.
    pub(super) fn count_miss(&self, bytes: usize, limit: usize) -> Result<(), PoolShortage> {
        self.count_miss_with(bytes, limit, || Some(()))
    }

    /// Adds `bytes` to the pool's total and calls `ask_system` to get them. Counts a miss if both
    /// succeed.
    pub(super) fn count_miss_with<T>(
        &self,
        bytes: usize,
        limit: usize,
        ask_system: impl FnOnce() -> Option<T>,
    ) -> Result<T, PoolShortage> {
        let obtained = self.ledger().add_to_total_with(bytes, limit, ask_system)?;
        self.misses.fetch_add(1, Relaxed);
        Ok(obtained)
    }

    /// Sees whether the system would grant a very large block, without touching or keeping it.
    #[cold]
    pub(in crate::pool) fn probe(&self, size: BlockSize) -> Result<(), PoolShortage> {
        // SAFETY: the memory is unmapped or freed with the size that it was just given with, and
        // nothing else knows of it.
        let attempt = |_| unsafe {
            let granted = match &self.source {
                Some(source) => source
                    .map(size.bytes(), false)
                    .map(|addr| source.unmap(addr..addr + size.bytes())),
                None => loose::allocate(size).map(|addr| loose::free(addr, size)),
            };
            granted.ok_or(PoolShortage::System)
        };
        self.retry_without_spares(size.bytes(), false, attempt)
    }
}

/// The kinds of spare memory that one request has yet to give up.
struct UntriedSpares {
    cached: bool,
    thread_caches: bool,
    holes: bool,
}
