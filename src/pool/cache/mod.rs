//! A pool's shared lists, with its cap and its limit.
//!
//! The lists are split into shards, each with a list for every class. A thread uses one shard and
//! looks in the others only on a miss, so that threads on their own shards share no cache line and
//! get back the blocks that are warm in their own core.
//!
//! # Invariants
//!
//! 1. `total` is the size of all blocks that have come from the source and not gone back.
//! 2. `drawn` is the sum of the allowances of shards and thread caches, each of which caches no
//!    more than its allowance. It rises only within `cap`.
//! 3. A thread holds at most one shard's lock.

mod retention;

use std::{
    sync::atomic::{AtomicU32, AtomicU64},
    time::Duration,
};

use smallvec::SmallVec;

use super::{
    BlockSize, PoolStats, Shortage, Taken, local,
    shard::{Now, RUNNABLE, RUNNING, Shard},
    source::{self, Source},
};
use crate::{
    raw,
    sync::{AtomicUsize, Mutex, MutexGuard, Ordering::Relaxed, lock},
};

pub(super) const SHARDS: usize = if cfg!(memctx_loom) { 2 } else { usize::BITS as usize };

/// The most blocks that are given back for one taking of a lock.
const RUN: usize = 32;

/// The most that one theft from another shard brings over.
const STEAL: usize = 1 << 20;

/// Keeps a value off its neighbours' cache lines.
#[repr(align(128))]
struct Apart<T>(T);

/// What to do about another thread's shard that is locked. That thread may have lost its core, and
/// waiting for it once a block can take minutes in all, so work that can be left undone skips it.
#[derive(Clone, Copy)]
enum IfBusy {
    Wait,
    Skip,
}

pub(super) struct Cache {
    shards: [Apart<Mutex<Shard>>; SHARDS],
    /// A bit for each shard that has ever been given a block.
    opened: AtomicUsize,
    total: AtomicUsize,
    limit: AtomicUsize,
    drawn: AtomicUsize,
    cap: AtomicUsize,
    misses: AtomicUsize,
    /// Hits in thread caches. Shards count their own.
    thread_hits: AtomicU64,
    returned: AtomicU64,
    /// The second in which blocks were last aged.
    second: AtomicUsize,
    millis: AtomicU32,
    /// Rises whenever thread caches should empty themselves.
    generation: AtomicUsize,
    pub(super) source: Source,
    clock: fn() -> Duration,
}

impl Cache {
    pub(super) fn new(source: Source, cap: usize) -> Self {
        Self::with_clock(source, cap, source::time)
    }

    pub(super) fn with_clock(source: Source, cap: usize, clock: fn() -> Duration) -> Self {
        Self {
            shards: std::array::from_fn(|_| Apart(Mutex::new(Shard::new()))),
            opened: AtomicUsize::new(0),
            total: AtomicUsize::new(0),
            limit: AtomicUsize::new(usize::MAX),
            drawn: AtomicUsize::new(0),
            cap: AtomicUsize::new(cap),
            misses: AtomicUsize::new(0),
            thread_hits: AtomicU64::new(0),
            returned: AtomicU64::new(0),
            second: AtomicUsize::new(clock().as_secs() as usize),
            millis: AtomicU32::new(clock().as_millis() as u32),
            generation: AtomicUsize::new(0),
            source,
            clock,
        }
    }

    #[inline]
    fn shard(&self, index: usize) -> MutexGuard<'_, Shard> {
        lock(&self.shards[index % SHARDS].0)
    }

    fn shard_unless(&self, index: usize, busy: IfBusy) -> Option<MutexGuard<'_, Shard>> {
        match busy {
            IfBusy::Wait => Some(self.shard(index)),
            IfBusy::Skip => self.shards[index].0.try_lock().ok(),
        }
    }

    #[inline]
    fn now(&self) -> Now {
        Now { misses: self.misses.load(Relaxed), millis: self.millis.load(Relaxed) }
    }

    fn opened(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let opened = self.opened.load(Relaxed);
        let span = (usize::BITS - opened.leading_zeros()) as usize;
        (0..span).filter(move |index| opened & (1 << index) != 0)
    }

    #[inline]
    pub(super) fn take(&self, size: BlockSize, overdraft: bool) -> Result<Taken, Shortage> {
        match self.take_cached(size) {
            Some(addr) => Ok(Taken { addr, zero_from: size.bytes() }),
            None => self.expand(size.bytes(), overdraft, || self.source.take(size)),
        }
    }

    #[inline]
    fn take_cached(&self, size: BlockSize) -> Option<usize> {
        size.class()?;
        let (own, now) = (local::shard(), self.now());
        let mut shard = self.shard(own);
        let (found, due) = (shard.take(size, now), shard.pace.is_due_after(size));
        drop(shard);
        if due && found.is_some() {
            self.tick();
        }
        found.or_else(|| self.steal(own, size))
    }

    /// Takes a block from another shard, and brings more over so that the next requests need not.
    ///
    /// While the cache has room for both, a thread that is working with these blocks keeps them.
    /// Two that took each other's would end up with their blocks interleaved, which the processor's
    /// prefetching turns into contention: each then runs a third slower.
    #[inline(never)]
    fn steal(&self, own: usize, size: BlockSize) -> Option<usize> {
        self.tick();
        let (class, now) = (size.class()?, self.now());
        if !self.open(own) {
            return None;
        }
        let others = self.opened().filter(|&index| index != own);
        // A large block that is missed stays in the cache beside the one that could have served. Its
        // page faults also take longer than a wait for the lock, and there are few such waits.
        let if_busy = if size.bytes() >= STEAL { IfBusy::Wait } else { IfBusy::Skip };
        let rob = |index: usize, spare_millis: Option<u32>| {
            let spare = spare_millis.filter(|_| local::is_in_use(index));
            let most = STEAL.div_ceil(size.bytes()).min(8 * RUN);
            Some(self.shard_unless(index, if_busy)?.surrender(class, most, now, spare))
                .filter(|batch| batch.count > 0)
        };
        let is_crowded = self.drawn.load(Relaxed) > self.cap() / 2 || self.excess(size.bytes()) > 0;
        // The second pass is also a second try at shards that were busy.
        let passes = if is_crowded { [Some(RUNNING), None] } else { [Some(RUNNABLE); 2] };
        let batch = passes
            .into_iter()
            .find_map(|spare| others.clone().find_map(|index| rob(index, spare)))?;
        self.shard(own).receive(class, batch, now)
    }

    /// Gets a shard ready to keep blocks. `false` if there is no memory for that.
    fn open(&self, index: usize) -> bool {
        if self.opened.load(Relaxed) & (1 << index) != 0 {
            return true;
        }
        let mut shard = self.shard(index);
        shard.second = self.second.load(Relaxed);
        let is_open = shard.open();
        self.opened.fetch_or(usize::from(is_open) << index, Relaxed);
        is_open
    }

    /// Adds `bytes` to the total for the memory that `obtain` gets from the source.
    #[cold]
    fn expand(
        &self,
        bytes: usize,
        overdraft: bool,
        obtain: impl Fn() -> Option<Taken>,
    ) -> Result<Taken, Shortage> {
        let limit = self.limit.load(Relaxed);
        let raise_within = |limit| {
            let raised = |total: usize| total.checked_add(bytes).filter(|&total| total <= limit);
            self.total.fetch_update(Relaxed, Relaxed, raised).is_ok()
        };
        while !raise_within(limit) {
            let worth_evicting = overdraft || bytes <= limit;
            if worth_evicting && self.evict(self.excess(bytes).max(1), usize::MAX, IfBusy::Wait) {
                continue;
            }
            // A racer may have made room by evicting what this thread did not find.
            if raise_within(if overdraft { usize::MAX } else { limit }) {
                break;
            }
            self.generation.fetch_add(1, Relaxed);
            return Err(if limit < usize::MAX { Shortage::Limit } else { Shortage::System });
        }
        let taken = obtain().or_else(|| {
            self.trim();
            obtain()
        });
        match taken {
            Some(_) => self.misses.fetch_add(1, Relaxed),
            None => self.total.fetch_sub(bytes, Relaxed),
        };
        taken.ok_or(Shortage::System)
    }

    /// How far `more` bytes would leave the pool past its limit.
    pub(super) fn excess(&self, more: usize) -> usize {
        self.total.load(Relaxed).saturating_add(more).saturating_sub(self.limit.load(Relaxed))
    }

    /// # Safety
    ///
    /// The caller owns the block, which came from this cache with this size, and gives it up.
    #[inline]
    pub(super) unsafe fn give(&self, addr: usize, size: BlockSize) {
        let own = local::shard();
        while size.class().is_some() && self.excess(0) == 0 {
            let now = self.now();
            let mut shard = self.shard(own);
            // SAFETY: the caller's promise.
            if unsafe { shard.keep(addr, size, now) } {
                let due = shard.pace.is_due_after(size);
                drop(shard);
                if due {
                    self.tick();
                }
                return;
            }
            drop(shard);
            if !self.extend_allowance(own, size.bytes()) {
                break;
            }
        }
        // SAFETY: the caller's promise; no list took the block.
        unsafe { self.return_to_source(addr, size) };
    }

    /// Gives back many blocks, taking the lock once for each run of them.
    ///
    /// # Safety
    ///
    /// As for [`Self::give`], for each block. `blocks` runs no code that uses this cache.
    pub(super) unsafe fn give_all(&self, mut blocks: impl Iterator<Item = (usize, BlockSize)>) {
        while let Some((addr, size)) = blocks.next() {
            // SAFETY: the caller's promise. This also renews the allowance, and keeps time.
            unsafe { self.give(addr, size) };
            if self.excess(0) > 0 {
                continue;
            }
            // Walking to the blocks misses the processor's caches, so it is done before locking.
            let run: SmallVec<[_; RUN]> = blocks.by_ref().take(RUN).collect();
            let (now, mut shard) = (self.now(), self.shard(local::shard()));
            // SAFETY: the caller's promise.
            let kept = run
                .iter()
                .take_while(|&&(addr, size)| unsafe { shard.keep(addr, size, now) })
                .count();
            drop(shard);
            // SAFETY: the caller's promise; the shard did not take these.
            run[kept..].iter().for_each(|&(addr, size)| unsafe { self.give(addr, size) });
        }
    }

    /// Up to `count` blocks, if this thread's shard has them, for one taking of the lock.
    pub(super) fn take_run(&self, size: BlockSize, count: usize, mut keep: impl FnMut(usize)) {
        let now = self.now();
        let mut shard = self.shard(local::shard());
        let count = count.min(size.class().map_or(0, |class| shard.len(class)));
        (0..count).filter_map(|_| shard.take(size, now)).for_each(&mut keep);
    }

    /// # Safety
    ///
    /// As for [`Self::give`].
    unsafe fn return_to_source(&self, addr: usize, size: BlockSize) {
        // SAFETY: the caller's promise, and all of this cache's blocks are from its source.
        unsafe { self.source.give(addr, size) };
        self.count_returned(size.bytes());
    }

    fn count_returned(&self, bytes: usize) {
        self.total.fetch_sub(bytes, Relaxed);
        self.returned.fetch_add(bytes as u64, Relaxed);
    }

    /// # Safety
    ///
    /// As for [`Self::give`], and the source can remap between the two sizes.
    pub(super) unsafe fn resize(
        &self,
        addr: usize,
        old: BlockSize,
        new: BlockSize,
        overdraft: bool,
    ) -> Result<Taken, Shortage> {
        // SAFETY: the caller's promise. A failed call leaves the block as it was.
        let remap = || unsafe { self.source.remap(addr, old, new) };
        if new.bytes() <= old.bytes() {
            let taken = remap().ok_or(Shortage::System)?;
            self.count_returned(old.bytes() - new.bytes());
            return Ok(taken);
        }
        // Copying into resident pages costs less than faulting in the pages that a remap adds.
        let Some(to) = self.take_cached(new) else {
            return self.expand(new.bytes() - old.bytes(), overdraft, remap);
        };
        // SAFETY: we own both blocks, and the new one is the larger.
        unsafe {
            raw::pointer::<u8>(addr).copy_to_nonoverlapping(raw::pointer(to), old.bytes());
            self.give(addr, old);
        }
        Ok(Taken { addr: to, zero_from: new.bytes() })
    }

    pub(super) fn generation(&self) -> usize {
        self.generation.load(Relaxed)
    }

    pub(super) fn count_hits(&self, hits: u64) {
        self.thread_hits.fetch_add(hits, Relaxed);
    }

    pub(super) fn stats(&self) -> PoolStats {
        let (cached, hits) =
            self.opened().fold((0, self.thread_hits.load(Relaxed)), |(cached, hits), index| {
                let shard = self.shard(index);
                (cached + shard.cached, hits + shard.hits)
            });
        PoolStats {
            in_use: self.total.load(Relaxed).saturating_sub(cached),
            cached,
            hits,
            misses: self.misses.load(Relaxed) as u64,
            returned: self.returned.load(Relaxed),
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.trim();
    }
}
