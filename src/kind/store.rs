//! What every kind shares: the blocks that a context holds and is charged for.
//!
//! # Invariants
//!
//! 1. A store lies at the start of its context's *home* block, which is [`MIN_BLOCK`] long and not
//!    on the list. It never moves.
//! 2. `held` is the size of the home block and of every block on the list, and the account, if
//!    there is one, is charged exactly that for this context.
//! 3. `account` and `pool` are uncounted copies of handles that this context or an ancestor owns,
//!    as its [`Tie`] says. An ancestor outlives its descendants.

use std::{cell::Cell, hint, mem::ManuallyDrop, ops::Range};

use super::{
    block::{Block, BlockList},
    header::{ContextHeader, ContextLink, KindInfo, Tie},
};
use crate::{
    account::{Account, Denial, Mode, Reason},
    pool::{BlockSize, MIN_BLOCK, Pool, Shortage, Taken},
};

/// Where chunks may begin in the home block of a kind that puts them there.
pub(crate) const HOME_OFFSET: usize = 256;

const HUGE_CHARGE: usize = 1 << 30;

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct BlockStore {
    pub(crate) header: ContextHeader,
    pub(crate) pool: ManuallyDrop<Pool>,
    blocks: BlockList,
    /// Blocks on the list that wait for a large chunk. See `large`.
    pub(super) spare: Cell<Option<Block>>,
}

impl From<Shortage> for Denial<'_> {
    fn from(shortage: Shortage) -> Self {
        Denial::new(match shortage {
            Shortage::Limit => Reason::PoolLimit,
            Shortage::System => Reason::System,
        })
    }
}

/// Calls `obtain` with `bytes` charged to `account`, if there is one.
#[inline(always)]
fn charged<'a, T>(
    account: Option<&'a Account>,
    bytes: usize,
    mode: Mode,
    obtain: impl FnOnce() -> Result<T, Shortage>,
) -> Result<T, Denial<'a>> {
    match account {
        Some(account) => account.charge(
            bytes,
            mode,
            #[inline(always)]
            || Ok(obtain()?),
        ),
        None => Ok(obtain()?),
    }
}

impl BlockStore {
    /// The fast path of [`Self::take_home`]: a block from the thread's cache, for a routine charge.
    #[inline(always)]
    pub(crate) fn take_home_at_hand(account: Option<&Account>, pool: &Pool) -> Option<usize> {
        let home = pool.take_at_hand(BlockSize::MIN)?;
        let Some(account) = account else { return Some(home) };
        if account.charge_routinely(MIN_BLOCK) {
            return Some(home);
        }
        hint::cold_path();
        // SAFETY: the pool has just given us the block.
        unsafe { pool.give(home, BlockSize::MIN) };
        None
    }

    /// Takes and charges the home block of a new context, and returns its address.
    pub(crate) fn take_home<'a>(
        account: Option<&'a Account>,
        pool: &Pool,
    ) -> Result<usize, Denial<'a>> {
        let home = charged(account, MIN_BLOCK, Mode::Strict, || pool.take(BlockSize::MIN, false))?;
        Ok(home.addr)
    }

    /// The store to write to the start of a block from [`Self::take_home`].
    #[inline]
    pub(crate) fn new(
        kind: &'static KindInfo,
        account: ManuallyDrop<Option<Account>>,
        pool: ManuallyDrop<Pool>,
        tie: Tie,
    ) -> Self {
        let header = ContextHeader {
            kind,
            parent: ContextLink::default(),
            first_child: ContextLink::default(),
            prev_sibling: ContextLink::default(),
            next_sibling: ContextLink::default(),
            account,
            held: Cell::new(MIN_BLOCK),
            tie,
        };
        Self { header, pool, blocks: BlockList::default(), spare: Cell::new(None) }
    }

    #[inline]
    pub(crate) fn account(&self) -> Option<&Account> {
        self.header.account.as_ref()
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.header.held.get()
    }

    /// The part of the home block that chunks may use.
    #[inline]
    pub(crate) fn home_room(&self) -> Range<usize> {
        let home = std::ptr::from_ref(self).addr();
        home + HOME_OFFSET..home + MIN_BLOCK
    }

    /// Every block but the home block, newest first. None may be given back meanwhile.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter(Block::links)
    }

    /// Charges for a block and takes it. Also returns the offset from which it is zeroed.
    pub(super) fn take_block(
        &self,
        size: BlockSize,
        mode: Mode,
    ) -> Result<(Block, usize), Denial<'_>> {
        self.probe_if_huge(size.bytes(), mode)?;
        charged(
            self.account(),
            size.bytes(),
            mode,
            #[inline(always)]
            || self.take_charged(size, mode),
        )
    }

    /// A charge comes before its block, and another thread's peak can record it meanwhile. So before
    /// a huge `charge` that no limit would stop, this sees whether the system would.
    #[inline]
    fn probe_if_huge(&self, charge: usize, mode: Mode) -> Result<(), Shortage> {
        let would_pass =
            |account: &Account| mode == Mode::Overdraft || account.available() >= charge;
        if charge >= HUGE_CHARGE && self.account().is_some_and(would_pass) {
            self.pool.probe(charge)?;
        }
        Ok(())
    }

    /// Takes `count` blocks for one charge, or as many as the pool has, and passes each to `keep`.
    pub(super) fn take_several(&self, size: BlockSize, count: usize, keep: impl Fn(Block)) {
        let missing = charged(self.account(), count * size.bytes(), Mode::Optional, || {
            let mut missing = count;
            while missing > 0 {
                for addr in self.pool.take_run(size, missing) {
                    // SAFETY: the pool has just given us the block.
                    keep(unsafe { self.adopt(addr, size) });
                    missing -= 1;
                }
                // A block that is taken singly also has the pool get the next run ready.
                match (missing > 0).then(|| self.take_charged(size, Mode::Optional)) {
                    Some(Ok((block, _))) => keep(block),
                    _ => break,
                }
                missing -= 1;
            }
            Ok(missing)
        });
        self.release(missing.unwrap_or(0) * size.bytes());
    }

    #[inline(always)]
    fn take_charged(&self, size: BlockSize, mode: Mode) -> Result<(Block, usize), Shortage> {
        let Taken { addr, zero_from } = self.pool.take(size, mode == Mode::Overdraft)?;
        // SAFETY: the pool has just given us the block.
        Ok((unsafe { self.adopt(addr, size) }, zero_from))
    }

    /// # Safety
    ///
    /// The caller owns a block of `size` at `addr`, from our pool, that is charged for.
    #[inline]
    unsafe fn adopt(&self, addr: usize, size: BlockSize) -> Block {
        // SAFETY: the caller's promise.
        let block = unsafe { Block::init(addr, size) };
        self.blocks.push(block, Block::links);
        self.header.held.set(self.held() + size.bytes());
        block
    }

    /// Takes a block off the list, leaving the caller to own it and its charge.
    #[inline]
    fn disown(&self, block: Block) -> BlockSize {
        self.blocks.remove(block, Block::links);
        self.header.held.set(self.held() - block.size().bytes());
        block.size()
    }

    /// Returns a block to the pool and releases it.
    ///
    /// # Safety
    ///
    /// `block` is on the list. It has no live chunk, and nothing else refers to it.
    pub(super) unsafe fn give(&self, block: Block) {
        let size = self.disown(block);
        // SAFETY: the caller's promise.
        unsafe { self.pool.give(block.addr(), size) };
        self.release(size.bytes());
    }

    /// Exchanges a block for one of another size with the same contents, charging only the
    /// difference.
    ///
    /// `moved` gets the new block and the offset from which it is zeroed. It is called before the
    /// account can run user code, which must find the chunk in that block recorded where it now is.
    ///
    /// # Safety
    ///
    /// `block` is on the list, the pool can resize it to `new`, and on success the caller forgets
    /// every address in it.
    pub(super) unsafe fn resize<T>(
        &self,
        block: Block,
        new: BlockSize,
        mode: Mode,
        moved: impl FnOnce(Block, usize) -> T,
    ) -> Result<T, Denial<'_>> {
        let old = block.size();
        let gain = new.bytes().saturating_sub(old.bytes());
        self.probe_if_huge(gain, mode)?;
        let resized = charged(self.account(), gain, mode, || {
            self.disown(block);
            // SAFETY: the caller's promise. Either way we then own one block, and adopt it.
            unsafe {
                match self.pool.resize(block.addr(), old, new, mode == Mode::Overdraft) {
                    Ok(taken) => Ok(moved(self.adopt(taken.addr, new), taken.zero_from)),
                    Err(shortage) => {
                        self.adopt(block.addr(), old);
                        Err(shortage)
                    }
                }
            }
        })?;
        self.release(old.bytes().saturating_sub(new.bytes()));
        Ok(resized)
    }

    /// Returns every block on the list but `keep` to the pool. The caller releases the sum.
    ///
    /// # Safety
    ///
    /// No chunk is live, nothing else refers to those blocks, and `keep` is on the list.
    #[inline]
    pub(crate) unsafe fn give_all(&self, keep: Option<Block>) -> usize {
        self.spare.set(None);
        let blocks = self.blocks.drain(Block::links).filter(|&block| Some(block) != keep);
        // SAFETY: the caller's promise, and `drain` reads a block's link before it yields the block.
        unsafe {
            self.pool.give_all(blocks.map(|block| (block.addr(), block.size())), self.held())
        };
        let mut held = MIN_BLOCK;
        if let Some(block) = keep {
            self.blocks.push(block, Block::links);
            held += block.size().bytes();
        }
        self.header.held.replace(held) - held
    }

    #[inline]
    pub(crate) fn release(&self, bytes: usize) {
        if let Some(account) = self.account() {
            account.release(bytes);
        }
    }
}
