//! Each thread's own small cache of the global pool's blocks, with no lock and no atomic.
//!
//! # Invariants
//!
//! 1. `lists[class]` owns blocks of that class from the global pool. No context points into it.
//! 2. `room` plus the bytes on the lists is `CAPACITY` while the cache is open. Otherwise both are 0.
//! 3. It opens only after its destructor is registered, and never after that has run. The cache
//!    itself needs no destructor, so the fast paths test nothing and work in any thread-local's drop.

use std::{
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{BlockSize, GLOBAL, PAGE, cache::SHARDS, list::List, shard::Pace, size::CLASSES};

const CAPACITY: usize = 256 << 10;
const MAX_BLOCK: usize = (64 << 10) + PAGE;
/// Thread caches together get at most this fraction of the pool's cap, however many threads idle.
const SHARE_OF_CAP: usize = 4;
/// And this fraction of its limit, as a request on another thread cannot evict them.
const SHARE_OF_LIMIT: usize = 16;

static OPEN_CACHES: AtomicUsize = AtomicUsize::new(0);
/// How many live threads use each shard.
static SHARD_USERS: [AtomicUsize; SHARDS] = [const { AtomicUsize::new(0) }; SHARDS];

struct Local {
    room: Cell<usize>,
    pace: Cell<Pace>,
    hits: Cell<u64>,
    lists: [List; CLASSES],
    is_open: Cell<bool>,
    /// The pool's generation when the cache last tried to open.
    generation: Cell<Option<usize>>,
    shard: Cell<Option<usize>>,
}

/// A thread's claim on a shard. Dropping it, as the thread ends, closes the thread's cache.
struct Membership(usize);

thread_local! {
    static LOCAL: Local = const {
        Local {
            room: Cell::new(0),
            pace: Cell::new(Pace::new()),
            hits: Cell::new(0),
            lists: [const { List::new() }; CLASSES],
            is_open: Cell::new(false),
            generation: Cell::new(None),
            shard: Cell::new(None),
        }
    };
    static MEMBERSHIP: Membership = {
        let quietest = (0..SHARDS).min_by_key(|&i| SHARD_USERS[i].load(Relaxed)).unwrap_or(0);
        SHARD_USERS[quietest].fetch_add(1, Relaxed);
        Membership(quietest)
    };
}

impl Drop for Membership {
    fn drop(&mut self) {
        flush();
        SHARD_USERS[self.0].fetch_sub(1, Relaxed);
    }
}

/// The shard that this thread uses, in every pool.
#[inline]
pub(super) fn shard() -> usize {
    if cfg!(memctx_loom) {
        return crate::sync::model_thread() % SHARDS;
    }
    let join = |local: &Local| {
        let shard = MEMBERSHIP.try_with(|membership| membership.0).unwrap_or(0);
        local.shard.set(Some(shard));
        shard
    };
    LOCAL.try_with(|local| local.shard.get().unwrap_or_else(|| join(local))).unwrap_or(0)
}

/// Whether any live thread uses this shard.
pub(super) fn is_in_use(shard: usize) -> bool {
    SHARD_USERS[shard].load(Relaxed) > 0
}

#[inline]
pub(super) fn take(size: BlockSize) -> Option<usize> {
    let take = |local: &Local| {
        let addr = local.lists[size.class()?].pop()?;
        local.room.set(local.room.get() + size.bytes());
        local.hits.set(local.hits.get() + 1);
        let mut pace = local.pace.get();
        let due = pace.is_due_after(size);
        local.pace.set(pace);
        if due {
            local.keep_time();
        }
        Some(addr)
    };
    LOCAL.try_with(take).ok().flatten()
}

/// Keeps a block if there is room.
///
/// # Safety
///
/// The caller owns the block, which the global pool gave with this size, and gives it up if this
/// returns `true`.
#[inline(always)]
pub(super) unsafe fn give(addr: usize, size: BlockSize) -> bool {
    let Some(class) = size.class().filter(|_| size.bytes() <= MAX_BLOCK) else { return false };
    let give = |local: &Local| {
        let fits = size.bytes() <= local.room.get() || (!local.is_open.get() && local.open());
        if fits {
            local.room.set(local.room.get() - size.bytes());
            // SAFETY: the caller's promise, which keeps invariant 1.
            unsafe { local.lists[class].push(addr) };
        }
        fits
    };
    LOCAL.try_with(give).unwrap_or(false)
}

/// Moves this thread's blocks to the shared lists. `true` if it had any.
pub(super) fn flush() -> bool {
    LOCAL.try_with(Local::close).unwrap_or(false)
}

/// This thread's cached bytes, and its hits that the pool has not been told of.
pub(super) fn stats() -> (usize, u64) {
    LOCAL.try_with(|local| (local.cached(), local.hits.get())).unwrap_or((0, 0))
}

impl Local {
    fn cached(&self) -> usize {
        if self.is_open.get() { CAPACITY - self.room.get() } else { 0 }
    }

    /// Tries, once in each of the pool's generations, to get an allowance.
    #[cold]
    fn open(&self) -> bool {
        let generation = Some(GLOBAL.generation());
        if self.generation.replace(generation) == generation
            || MEMBERSHIP.try_with(|_| ()).is_err()
            || GLOBAL.excess(0) > 0
        {
            return false;
        }
        let most = (GLOBAL.cap() / SHARE_OF_CAP).min(GLOBAL.limit() / SHARE_OF_LIMIT) / CAPACITY;
        if OPEN_CACHES.fetch_add(1, Relaxed) >= most || !GLOBAL.claim(CAPACITY) {
            OPEN_CACHES.fetch_sub(1, Relaxed);
            return false;
        }
        self.is_open.set(true);
        self.room.set(CAPACITY);
        true
    }

    #[cold]
    fn close(&self) -> bool {
        let had_blocks = self.cached() > 0;
        if !self.is_open.replace(false) {
            return false;
        }
        self.room.set(0);
        self.generation.set(None);
        let lists: [List; CLASSES] = std::array::from_fn(|class| self.lists[class].take_all());
        OPEN_CACHES.fetch_sub(1, Relaxed);
        GLOBAL.undraw(CAPACITY);
        GLOBAL.count_hits(self.hits.take());
        for (class, list) in lists.iter().enumerate() {
            while let Some(addr) = list.pop() {
                // SAFETY: invariant 1, and the block has left its list.
                unsafe { GLOBAL.give(addr, BlockSize::of_class(class)) };
            }
        }
        had_blocks
    }

    /// Ages the pool. Once a second, or after a trim, this cache empties into the shared lists,
    /// where what the thread no longer asks for decays.
    #[cold]
    fn keep_time(&self) {
        GLOBAL.tick();
        if self.generation.get() != Some(GLOBAL.generation()) {
            self.close();
        }
    }
}
