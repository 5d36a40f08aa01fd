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
    pool::{BlockSize, MIN_BLOCK, Pool, PoolShortage, TakenBlock},
};

/// The offset in the home block at which chunks may begin, for the kinds that put chunks there. The
/// context itself must fit before it.
pub(crate) const HOME_OFFSET: usize = 256;

/// The least charge for which [`BlockStore::probe_if_huge`] asks the system first. A probe has a
/// cost, so the bound is high enough that ordinary blocks never pay it. The exact value is
/// arbitrary.
const HUGE_CHARGE: usize = 1 << 30;

/// The blocks that a context holds, and the account and pool that it gets them through.
#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct BlockStore {
    pub(crate) header: ContextHeader,
    pub(crate) pool: ManuallyDrop<Pool>,
    blocks: BlockList,
    /// The first of the spares: empty blocks on the list that are kept for large chunks. See
    /// `large`.
    pub(super) spare: Cell<Option<Block>>,
}

impl From<PoolShortage> for Denial<'_> {
    fn from(shortage: PoolShortage) -> Self {
        Denial::new(match shortage {
            PoolShortage::Limit => Reason::PoolLimit,
            PoolShortage::System => Reason::System,
        })
    }
}

/// Calls `obtain` with `bytes` charged to `account`, if there is one.
#[inline(always)]
fn charged<'a, T>(
    account: Option<&'a Account>,
    bytes: usize,
    mode: Mode,
    obtain: impl FnOnce() -> Result<T, PoolShortage>,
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
    /// The fast path of [`Self::take_home`]. It succeeds only if the thread's cache has a block and
    /// the account can be charged on its own fast path.
    #[inline(always)]
    pub(crate) fn take_home_at_hand(account: Option<&Account>, pool: &Pool) -> Option<usize> {
        let home = pool.take_from_thread_cache(BlockSize::MIN)?;
        let Some(account) = account else { return Some(home) };
        if account.charge_routinely(MIN_BLOCK) {
            return Some(home);
        }
        hint::cold_path();
        // SAFETY: the pool has just given us the block, and nothing has used it.
        unsafe { pool.give(home, BlockSize::MIN) };
        None
    }

    /// Takes and charges the home block of a new context, and returns its address.
    pub(crate) fn take_home<'a>(
        account: Option<&'a Account>,
        pool: &Pool,
    ) -> Result<usize, Denial<'a>> {
        let home =
            charged(account, MIN_BLOCK, Mode::Strict, || pool.take_block(BlockSize::MIN, false))?;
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

    /// Every block but the home block, newest first. No block may be given back during the
    /// iteration.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter(Block::links)
    }

    /// Charges for a block and takes it from the pool. Also returns the offset from which the block
    /// is known to be zero.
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

    /// Before a huge `charge` that no limit would refuse, asks whether the system would refuse it.
    ///
    /// An account is charged before the block is taken, and another thread can record that charge
    /// in the account's peak meanwhile. An impossible request would thus leave an absurd peak
    /// behind.
    #[inline]
    fn probe_if_huge(&self, charge: usize, mode: Mode) -> Result<(), PoolShortage> {
        let would_pass =
            |account: &Account| mode == Mode::Overdraft || account.available() >= charge;
        if charge >= HUGE_CHARGE && self.account().is_some_and(would_pass) {
            self.pool.probe(charge)?;
        }
        Ok(())
    }

    /// Takes up to `count` blocks with one charge, and passes each to `keep`. The charge for any
    /// that the pool cannot supply is released.
    pub(super) fn take_several(&self, size: BlockSize, count: usize, keep: impl Fn(Block)) {
        let missing = charged(self.account(), count * size.bytes(), Mode::Optional, || {
            let mut missing = count;
            while missing > 0 {
                for addr in self.pool.take_batch(size, missing) {
                    // SAFETY: the pool has just given us the block, and the charge above covers it.
                    keep(unsafe { self.adopt(addr, size) });
                    missing -= 1;
                }
                // Taking a single block also makes the pool prepare its next batch of adjacent
                // blocks.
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

    /// Takes a block that the caller has already charged for.
    #[inline(always)]
    fn take_charged(&self, size: BlockSize, mode: Mode) -> Result<(Block, usize), PoolShortage> {
        let TakenBlock { addr, zero_from } = self.pool.take_block(size, mode == Mode::Overdraft)?;
        // SAFETY: the pool has just given us the block, and both callers have charged for it.
        Ok((unsafe { self.adopt(addr, size) }, zero_from))
    }

    /// Puts a block on the list, and adds it to `held`.
    ///
    /// # Safety
    ///
    /// The caller owns a block of `size` at `addr`. It is from this store's pool, and the account
    /// has been charged for it.
    #[inline]
    unsafe fn adopt(&self, addr: usize, size: BlockSize) -> Block {
        // SAFETY: the caller guarantees that it owns the block, which the store holds from here on.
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

    /// Gives a block back to the pool, and releases its bytes from the account.
    ///
    /// # Safety
    ///
    /// `block` is on the list. It has no live chunk, and nothing else refers to it.
    pub(super) unsafe fn give(&self, block: Block) {
        let size = self.disown(block);
        // SAFETY: the caller guarantees that the block was on the list, so it is from this pool,
        // and that nothing refers to it any more.
        unsafe { self.pool.give(block.addr(), size) };
        self.release(size.bytes());
    }

    /// Exchanges a block for one of another size with the same contents, charging only the
    /// difference.
    ///
    /// `moved` gets the new block and the offset from which it is known to be zero. It is called
    /// before the account can run user code, because that code must find the block's chunk recorded
    /// at its new address.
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
            // SAFETY: the caller guarantees that the pool can resize the block, and forgets the old
            // addresses on success. Whether or not the resize succeeds, we then own one block that
            // is charged for. Adopting it restores invariant 2.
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

    /// Gives every block on the list except `keep` back to the pool. Returns their total size,
    /// which the caller must release from the account.
    ///
    /// # Safety
    ///
    /// No chunk is live, nothing else refers to those blocks, and `keep` is on the list.
    #[inline]
    pub(crate) unsafe fn give_all(&self, keep: Option<Block>) -> usize {
        self.spare.set(None);
        let blocks = self.blocks.drain(Block::links).filter(|&block| Some(block) != keep);
        // SAFETY: the caller guarantees that no chunk is live and that nothing refers to these
        // blocks. `drain` reads a block's link before it yields the block.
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
