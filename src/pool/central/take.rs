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
    /// Takes a block for a thread that uses shard number `shard`. `overdraft` lets it pass the
    /// limit.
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
            // The global allocator may have room where there is none for a whole unit.
            Err(PoolShortage::System)
                if self.source.is_some() && size.bytes() < MIN_MAPPED_ALONE =>
            {
                self.allocate_loose(size, self.limit_for(overdraft))
            }
            _ => taken,
        }
    }

    /// Makes `attempt` for `bytes` within the limit that it is given, and gives up the pool's spare
    /// memory for it by the rule in [`spare`].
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

    /// Each kind is given up once, or a request that can never fit would retry for as long as other
    /// threads free memory. Cached memory is tried again after the threads' caches are emptied into
    /// it, and whenever purging could make the request fit the limit.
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

    /// Takes a block of the right size from the shard's shelf or another's, or allocates one.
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
                // SAFETY: it was just allocated. It lies in a hole of an area, against invariant 1
                // of `central`.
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

    /// Maps a very large block by itself.
    pub(super) fn map_alone(&self, source: &PageSource, bytes: usize) -> Option<usize> {
        source.map(bytes, self.uses_huge_pages()).inspect(|&addr| self.mark_mapped_alone(addr))
    }

    /// Keeps invariant 1 of `central` for a new mapping. An area that has lost the unit may have left
    /// an entry.
    pub(super) fn mark_mapped_alone(&self, addr: usize) {
        let unit = addr.next_multiple_of(UNIT);
        self.table.set(unit..unit + UNIT, None);
    }

    /// Counts a miss that `bytes` of clean memory serve.
    pub(super) fn count_miss(&self, bytes: usize, limit: usize) -> Result<(), PoolShortage> {
        self.count_miss_with(bytes, limit, || Some(()))
    }

    /// Counts a miss, and `bytes` that `ask_system` gets for it.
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
        // SAFETY: each block goes straight back to where it came from.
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
