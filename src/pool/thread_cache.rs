//! A thread's own small cache of blocks. The thread uses it with no lock and no atomic
//! read-modify-write, and yet another thread can take the blocks back.
//!
//! A cache is *open* while its owner, the thread that created it, may use it. Another thread
//! *recalls* it to stop the owner, and then empties and *closes* it. The owner opens it again on a
//! later free.
//!
//! The two threads exclude each other as in Dekker's algorithm. The owner sets [`BUSY`] and then
//! reads `state`. A thread that recalls the cache sets `state` and then reads [`BUSY`]. With a
//! memory barrier between the two steps on both sides, at least one thread sees the other's write.
//! Where the system allows, the recalling thread forces the barrier on the owner (with `membarrier`
//! on Linux), so that the owner's fast path needs none.
//!
//! The owner keeps three things in one word, the *tally*:
//!
//! ```text
//! | hits since the cache opened | room left, in bytes | BUSY |
//!   multiples of HIT              below HIT             bit 0
//! ```
//!
//! # Invariants
//!
//! 1. `stacks[class]` owns blocks of that class, and while the cache is open, the tally's room plus
//!    their bytes is [`THREAD_CACHE_BYTES`].
//! 2. The stacks are touched only by the owner while it is busy and has found the cache open, or by
//!    the one thread that has recalled the cache and then found the owner not busy. Only the owner
//!    writes the tally.
//! 3. Only the owner opens the cache, and only once it is closed.
//! 4. `references` counts the owner, and the pool from the opening until the cache is closed.

use std::{
    cell::Cell,
    hint, iter,
    ptr::NonNull,
    sync::atomic::{Ordering::SeqCst, compiler_fence},
};

use allocator_api2::boxed::Box;

use super::{
    platform,
    policy::{MAX_IN_THREAD_CACHE, Millis, THREAD_CACHE_BYTES},
    ring::{RingLinks, RingMember},
    size::{BlockSize, CLASSES},
    stack::BlockStack,
};
use crate::{
    meter,
    sync::{
        AtomicU32, AtomicU64, AtomicUsize,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
        fence,
    },
};

/// The owner may use the cache. This constant and the next three are the values of `state`.
const OPEN: u32 = 0;
/// Open, on a system where the owner must make its own barrier.
const OPEN_WITH_FENCE: u32 = 1;
/// Some thread is about to close the cache, or to reopen it if the owner turns out to be busy.
const RECALLED: u32 = 2;
/// The cache is empty, and has no allowance.
const CLOSED: u32 = 3;

/// The bit of a tally that is set while the owner uses the cache. The room is a multiple of the
/// smallest block, so it never needs this bit.
const BUSY: u64 = 1;
/// One hit, in the bits of a tally above the room. The room of an empty cache is all of
/// [`THREAD_CACHE_BYTES`], so this must be a power of two that is larger than that.
const HIT: u64 = 2 * THREAD_CACHE_BYTES.next_power_of_two() as u64;
/// The owner usually reads the clock once in this many hits, which must be a power of two. Reading
/// it more often would slow the fast path, and less often would delay the return of idle memory.
const HITS_PER_CLOCK_CHECK: u64 = 64;
/// The bits of a tally that are all 0 once in [`HITS_PER_CLOCK_CHECK`] hits.
const CLOCK_CHECK_MASK: u64 = (HITS_PER_CLOCK_CHECK - 1) * HIT;

/// One thread's cache, with a stack of blocks for each size class. The alignment prevents false
/// sharing with its neighbours on the heap.
#[repr(C, align(128))]
pub(super) struct ThreadCache {
    /// Whether the owner is busy, the room left, and the hits since the cache was opened. They
    /// share a word so that one store ends an operation.
    tally: AtomicU64,
    state: AtomicU32,
    /// The owner checks the clock when these bits of the tally are 0.
    clock_check_mask: Cell<u64>,
    stacks: [BlockStack; CLASSES],
    /// The value of `state` while the cache is open: [`OPEN`] or [`OPEN_WITH_FENCE`].
    open_state: u32,
    /// The number of the owner's shard, where the blocks go when the cache is closed.
    pub(super) shard: usize,
    /// When the cache was opened, or when a recall last found its owner busy and was cancelled.
    opened_at: AtomicU64,
    references: AtomicUsize,
    links: RingLinks<Self>,
}

impl RingMember for ThreadCache {
    fn links(&self, _: usize) -> &RingLinks<Self> {
        &self.links
    }
}

/// The owner's side. Only the thread that created the cache calls these.
impl ThreadCache {
    /// Allocates a closed cache, whose one reference is the owner's. `None` if there is no memory.
    pub(super) fn create(shard: usize) -> Option<NonNull<Self>> {
        let cache = Self {
            tally: AtomicU64::new(0),
            state: AtomicU32::new(CLOSED),
            clock_check_mask: Cell::new(CLOCK_CHECK_MASK),
            stacks: [const { BlockStack::new() }; _],
            open_state: if platform::can_fence_other_threads() { OPEN } else { OPEN_WITH_FENCE },
            shard,
            opened_at: AtomicU64::new(0),
            references: AtomicUsize::new(1),
            links: RingLinks::new(),
        };
        Some(Box::leak(meter::pause(|| Box::try_new(cache)).ok()?).into())
    }

    /// Marks the owner as busy and, if the cache is open, calls `action` with the tally, which it
    /// may change. The final store of the tally clears [`BUSY`].
    #[inline(always)]
    fn if_open<R>(&self, action: impl FnOnce(&mut u64) -> Option<R>) -> Option<R> {
        let mut tally = self.tally.load(Relaxed);
        self.tally.store(tally | BUSY, Relaxed);
        compiler_fence(SeqCst);
        let state = self.state.load(Acquire);
        let is_open = state == OPEN || {
            hint::cold_path();
            state == OPEN_WITH_FENCE && {
                fence(SeqCst);
                self.state.load(Acquire) == OPEN_WITH_FENCE
            }
        };
        let result = if is_open { action(&mut tally) } else { None };
        self.tally.store(tally, Release);
        result
    }

    /// Takes a block of `size`. Returns its address, and whether it is time to check the clock.
    #[inline(always)]
    pub(super) fn take_block(&self, size: BlockSize) -> Option<(usize, bool)> {
        let stack = self.stack_for(size)?;
        self.if_open(|tally| {
            let addr = stack.pop()?;
            *tally = tally.wrapping_add(HIT + size.bytes() as u64);
            Some((addr, *tally & self.clock_check_mask.get() == 0))
        })
    }

    /// Keeps a block if the cache is open and has room.
    ///
    /// # Safety
    ///
    /// The caller owns the block, which has this size, and gives it up if this returns `true`.
    #[inline(always)]
    pub(super) unsafe fn keep_block(&self, addr: usize, size: BlockSize) -> bool {
        let Some(stack) = self.stack_for(size) else { return false };
        let keep = |tally: &mut u64| {
            (*tally % HIT >= size.bytes() as u64).then(|| {
                *tally -= size.bytes() as u64;
                // SAFETY: the caller gives up the block. Its size is this stack's class and has
                // just been subtracted from the room, which keeps invariant 1.
                unsafe { stack.push(addr) };
            })
        };
        self.if_open(keep).is_some()
    }

    #[inline(always)]
    fn stack_for(&self, size: BlockSize) -> Option<&BlockStack> {
        size.class()
            .filter(|_| size.bytes() <= MAX_IN_THREAD_CACHE)
            .map(|class| &self.stacks[class])
    }

    /// Sets whether the owner checks the clock on every hit, as it does while a sweep has more to
    /// do, or once in [`HITS_PER_CLOCK_CHECK`].
    pub(super) fn check_clock_on_every_hit(&self, is_every_hit: bool) {
        self.clock_check_mask.set(if is_every_hit { 0 } else { CLOCK_CHECK_MASK });
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.state.load(Acquire) == CLOSED
    }

    /// Opens a closed cache, and gives the pool its reference.
    pub(super) fn open(&self, now: Millis) {
        debug_assert!(self.is_closed(), "invariant 3");
        self.tally.store(THREAD_CACHE_BYTES as u64, Relaxed);
        self.references.fetch_add(1, Relaxed);
        // SAFETY: this is the owner opening its closed cache (invariant 3), which `reopen` allows.
        unsafe { self.reopen(now) };
    }
}

/// The pool's side, which need not run on the owner's thread.
impl ThreadCache {
    pub(super) fn cached(&self) -> usize {
        THREAD_CACHE_BYTES - ((self.tally.load(Relaxed) % HIT) & !BUSY) as usize
    }

    pub(super) fn hits(&self) -> u64 {
        self.tally.load(Relaxed) / HIT
    }

    pub(super) fn opened_at(&self) -> Millis {
        self.opened_at.load(Relaxed)
    }

    /// Starts to recall an open cache. [`Self::barrier`] comes next.
    pub(super) fn recall(&self) {
        self.state.store(RECALLED, Relaxed);
    }

    /// The recalling side's memory barrier. After it, the owner of each recalled cache either sees
    /// the recall or is seen to be busy. Returns `false` if the system refused the barrier, and the
    /// caller must then treat every owner as busy.
    pub(super) fn barrier<'a>(mut recalled: impl Iterator<Item = &'a Self>) -> bool {
        fence(SeqCst);
        recalled.all(|cache| cache.open_state == OPEN_WITH_FENCE) || platform::fence_other_threads()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.tally.load(Acquire) & BUSY != 0
    }

    /// Marks the cache as open, which cancels a recall.
    ///
    /// # Safety
    ///
    /// This thread has recalled the cache and has not closed it, or else is the owner and is
    /// opening it.
    pub(super) unsafe fn reopen(&self, now: Millis) {
        self.opened_at.store(now, Relaxed);
        self.state.store(self.open_state, Release);
    }

    /// Passes all the blocks to `receive`, closes the cache, and returns its hits since it opened.
    ///
    /// # Safety
    ///
    /// This thread has recalled the cache. It is the owner, or has found the owner not busy after
    /// the barrier. `receive` takes every block.
    pub(super) unsafe fn close(
        &self,
        receive: impl FnOnce(&mut dyn Iterator<Item = (usize, BlockSize)>),
    ) -> u64 {
        let blocks = self.stacks.iter().enumerate().flat_map(|(class, stack)| {
            iter::from_fn(|| stack.pop()).map(move |addr| (addr, BlockSize::of_class(class)))
        });
        let mut bytes = 0;
        receive(&mut blocks.inspect(|(_, size)| bytes += size.bytes()));
        debug_assert_eq!(bytes, self.cached(), "invariant 1");
        let hits = self.hits();
        self.state.store(CLOSED, Release);
        hits
    }

    /// Gives up a reference, and frees the cache if that was the last.
    ///
    /// # Safety
    ///
    /// The caller has one of the references of invariant 4, and does not use the cache again.
    pub(super) unsafe fn drop_reference(cache: NonNull<Self>) {
        // SAFETY: the caller's reference keeps the cache live until the decrement (invariant 4). If
        // that was the last reference, nothing else can reach the box that `create` leaked.
        unsafe {
            if cache.as_ref().references.fetch_sub(1, AcqRel) == 1 {
                drop(Box::from_raw(cache.as_ptr()));
            }
        }
    }
}
