//! The test rig: a central cache over the fake system, and blocks whose contents are checked.

use std::{cell::Cell, iter, ops::Range, ptr::NonNull, sync::Arc};

use super::fake::{FakeOs, marks};
use crate::pool::{
    central::CentralCache,
    outcome::{PoolShortage, TakenBlock},
    policy::{DEFAULT_CAP, Millis},
    size::BlockSize,
    source::PageSource,
    thread_cache::ThreadCache,
};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

thread_local! {
    static NOW: Cell<Millis> = const { Cell::new(0) };
    static LAST_STAMP: Cell<usize> = const { Cell::new(0) };
}

/// Moves the rig's clock forward.
pub(super) fn wait(millis: Millis) {
    NOW.set(NOW.get() + millis);
}

pub(super) fn size(bytes: usize) -> BlockSize {
    BlockSize::at_least(bytes).unwrap()
}

/// A block that a test holds. Its marks are set to a stamp that no other block has, which reveals
/// any block that overlaps it and any purge that reaches into it.
pub(super) struct TestBlock {
    pub(super) addr: usize,
    pub(super) size: BlockSize,
    stamp: usize,
}

impl TestBlock {
    /// Checks a new block's alignment and the part that should be zero, and stamps its marks.
    fn new(TakenBlock { addr, zero_from }: TakenBlock, size: BlockSize) -> Self {
        assert!(addr.is_multiple_of(size.align()) && zero_from <= size.bytes());
        LAST_STAMP.set(LAST_STAMP.get() + 1);
        let block = Self { addr, size, stamp: LAST_STAMP.get() };
        block.assert_marks(zero_from..size.bytes(), 0);
        // SAFETY: the pool has just handed the block to this test (invariant 1 of `pool`).
        unsafe { marks(block.range()) }.for_each(|mark| *mark = block.stamp);
        block
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.addr..self.addr + self.size.bytes()
    }

    fn assert_marks(&self, offsets: Range<usize>, value: usize) {
        // SAFETY: the test still owns the block (invariant 1 of `pool`), and `offsets` lie within
        // it.
        let mut marks = unsafe { marks(self.addr + offsets.start..self.addr + offsets.end) };
        let wrong = marks.position(|mark| *mark != value);
        assert_eq!(wrong, None, "a mark in {offsets:?} of {:?} bytes is not {value}", self.size);
    }

    fn into_parts(self) -> (usize, BlockSize) {
        self.assert_marks(0..self.size.bytes(), self.stamp);
        (self.addr, self.size)
    }
}

#[derive(Clone)]
pub(super) struct Rig {
    pub(super) cache: Arc<CentralCache>,
    pub(super) os: FakeOs,
}

impl Rig {
    pub(super) fn new(page_size: usize) -> Self {
        let os = FakeOs::new(page_size);
        Self::over(Some(PageSource::new(Box::new(os.clone()))), os)
    }

    /// A rig that takes loose blocks, and leaves the fake system unused.
    pub(super) fn loose() -> Self {
        Self::over(None, FakeOs::new(4 * KIB))
    }

    fn over(source: Option<PageSource>, os: FakeOs) -> Self {
        // The clock starts well above 0, so that subtracting a period from it does not saturate.
        NOW.set(1 << 20);
        Self { cache: Arc::new(CentralCache::new(source, DEFAULT_CAP, || NOW.get())), os }
    }

    /// Makes every system call check that no lock is held. This suits only tests with one thread.
    pub(super) fn forbid_locks_in_calls(self) -> Self {
        self.os.watched.get_or_init(|| Arc::downgrade(&self.cache));
        self
    }

    pub(super) fn try_take_block(
        &self,
        shard: usize,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TestBlock, PoolShortage> {
        Ok(TestBlock::new(self.cache.take_block(shard, size, overdraft)?, size))
    }

    pub(super) fn take_block(&self, shard: usize, bytes: usize) -> TestBlock {
        self.try_take_block(shard, size(bytes), false).unwrap()
    }

    pub(super) fn take_many(&self, shard: usize, bytes: usize, count: usize) -> Vec<TestBlock> {
        (0..count).map(|_| self.take_block(shard, bytes)).collect()
    }

    pub(super) fn take_batch(&self, shard: usize, size: BlockSize, most: usize) -> Vec<TestBlock> {
        let extent = self.cache.take_batch(shard, size, most).unwrap_or_default();
        extent
            .step_by(size.bytes())
            .map(|addr| TestBlock::new(TakenBlock { addr, zero_from: size.bytes() }, size))
            .collect()
    }

    pub(super) fn give(&self, shard: usize, block: TestBlock) {
        self.give_all(shard, iter::once(block));
    }

    /// Gives blocks back newest first, as a context does.
    pub(super) fn give_all(
        &self,
        shard: usize,
        blocks: impl IntoIterator<Item = TestBlock, IntoIter: DoubleEndedIterator>,
    ) {
        // SAFETY: the tests give a block back only to the rig that it came from.
        unsafe {
            self.cache.give_blocks(shard, blocks.into_iter().rev().map(TestBlock::into_parts))
        };
    }

    /// Resizes a block and checks its contents. The caller has checked `can_resize`.
    pub(super) fn resize(
        &self,
        shard: usize,
        block: &mut TestBlock,
        new: BlockSize,
        overdraft: bool,
    ) -> Result<(), PoolShortage> {
        // SAFETY: the tests resize a block only in the rig that it came from, and only after
        // checking `can_resize`.
        let taken = unsafe { self.cache.resize(shard, block.addr, block.size, new, overdraft) }?;
        block.addr = taken.addr;
        block.assert_marks(0..block.size.bytes().min(new.bytes()), block.stamp);
        *block = TestBlock::new(taken, new);
        Ok(())
    }

    /// Checks that nothing is in use, and that a trim then leaves nothing cached or mapped.
    pub(super) fn assert_all_goes_back(&self) {
        assert_eq!(self.cache.stats().in_use(), 0);
        self.cache.trim();
        assert_eq!((self.cache.ledger().total(), self.cache.stats().cached()), (0, 0));
        assert_eq!(self.os.state().mapped_bytes(), 0);
    }
}

/// A simulated thread, which uses its thread cache as `global` does.
pub(super) struct TestThread {
    rig: Rig,
    cache: NonNull<ThreadCache>,
}

impl TestThread {
    pub(super) fn new(rig: &Rig, shard: usize) -> Self {
        Self { rig: rig.clone(), cache: ThreadCache::create(shard).unwrap() }
    }

    fn cache(&self) -> &ThreadCache {
        // SAFETY: `self` has the owner's reference (invariant 4 of `thread_cache`).
        unsafe { self.cache.as_ref() }
    }

    pub(super) fn take_block(
        &self,
        size: BlockSize,
        overdraft: bool,
    ) -> Result<TestBlock, PoolShortage> {
        let Some((addr, should_check_clock)) = self.cache().take_block(size) else {
            return self.rig.try_take_block(self.cache().shard, size, overdraft);
        };
        if should_check_clock {
            // SAFETY: `self` owns the cache, and uses it only with this rig.
            unsafe { self.rig.cache.sweep_for_thread(self.cache) };
        }
        Ok(TestBlock::new(TakenBlock { addr, zero_from: size.bytes() }, size))
    }

    pub(super) fn give(&self, block: TestBlock) {
        let (addr, size) = block.into_parts();
        // SAFETY: `self` owns the cache, and opens it only when it is closed. The block came from
        // this rig, and is handed over once.
        unsafe {
            if self.cache().is_closed() {
                self.rig.cache.open_thread_cache(self.cache);
            }
            if !self.cache().keep_block(addr, size) {
                self.rig.cache.give_blocks(self.cache().shard, iter::once((addr, size)));
            }
        }
    }
}

impl Drop for TestThread {
    fn drop(&mut self) {
        // SAFETY: `self` has the owner's reference (invariant 4 of `thread_cache`), and does not
        // use the cache again.
        unsafe {
            self.rig.cache.close_own_cache(self.cache);
            ThreadCache::drop_reference(self.cache);
        }
    }
}
