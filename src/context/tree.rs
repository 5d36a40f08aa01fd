//! Creating, linking, resetting and deleting contexts, whatever their kinds.
//!
//! # Invariants
//!
//! 1. Every link points to a live [`ContextNode`], and the sibling lists agree with the parent
//!    links.
//! 2. Invariant 1 holds whenever user code runs. A cleanup is user code, and so are the
//!    [`Budget`](crate::Budget) and the wakers that a charge or a release can call. Such code has
//!    no handle to the subtree being torn down. It can, however, have a `&'static` to an ancestor
//!    whose handle was leaked. Through that it can add and drop other contexts, and can take a
//!    report that reads a subtree being reset. So a context is unlinked before any of its memory is
//!    returned, a kind's state is consistent at each release, and links are read afresh after user
//!    code has run.
//! 3. Nothing recurses over the depth of the tree, so a deep tree cannot overflow the stack.

use std::{
    cell::Cell,
    hint,
    mem::{self, ManuallyDrop},
    ptr::{self, NonNull},
};

use super::{
    Context,
    cleanup_list::{Cleanups, FirstPanic},
    node::{ContextNode, node_at},
    quarantine::StandIns,
    retry,
};
use crate::{
    Account, Kind, OutOfMemory, Pool,
    account::{Mode, Refusal},
    kind::{BlockStore, ContextHeader, KindInfo, KindState, Tie},
    name::Name,
    pool::{BlockSize, MIN_BLOCK},
    raw,
};

/// Takes and charges the home block for a context called `name`, and returns its address. The name
/// is passed through, because a failure moves it into the error.
///
/// If the block is denied, `make_room` is called to release spare memory. If that returns `true`,
/// the request is retried.
#[inline(always)]
pub(super) fn take_home(
    name: Name,
    account: Option<&Account>,
    pool: &Pool,
    make_room: impl Fn() -> bool,
) -> Result<(usize, Name), OutOfMemory> {
    #[inline(never)]
    fn take_home_slow(
        account: Option<&Account>,
        pool: &Pool,
        make_room: &dyn Fn() -> bool,
    ) -> Result<usize, Refusal> {
        let try_once = |_: &_| BlockStore::take_home(account, pool);
        retry::obtain(MIN_BLOCK, Mode::Strict, try_once, || false, make_room)
    }
    // Nothing here unwinds, but the compiler cannot tell. `ManuallyDrop` removes the unwinding path
    // that would drop the name, so the name can stay in registers.
    let name = ManuallyDrop::new(name);
    let home = BlockStore::take_home_at_hand(account, pool)
        .map_or_else(|| take_home_slow(account, pool, &make_room), Ok);
    let name = ManuallyDrop::into_inner(name);
    match home {
        Ok(home) => Ok((home, name)),
        Err(refusal) => Err(OutOfMemory::new(name, refusal)),
    }
}

impl<K: Kind> Context<K> {
    /// What code that has only a header needs to know about this kind.
    const KIND: &'static KindInfo = &KindInfo {
        name: K::__State::NAME,
        visit_free: |header, visit| {
            // SAFETY: `KindInfo::visit_free` requires a live context of this kind.
            let context = unsafe { header.cast::<Self>().as_ref() };
            context.state().visit_free(context.store(), visit)
        },
    };

    /// Takes a home block from this context's pool, for a new context that will charge `account`.
    #[inline(always)]
    pub(super) fn take_home_for(
        &self,
        name: Name,
        account: Option<&Account>,
    ) -> Result<(usize, Name), OutOfMemory> {
        take_home(name, account, self.pool(), || self.release_any_spare())
    }

    /// Writes a context, not yet linked, to its home block.
    ///
    /// # Safety
    ///
    /// `home` is an unused block from [`take_home`] with this account and pool. The context owns or
    /// borrows `account` and `pool` as `tie` says.
    #[inline(always)]
    pub(super) unsafe fn write_to_home(
        home: usize,
        name: Name,
        kind: K,
        account: ManuallyDrop<Option<Account>>,
        pool: ManuallyDrop<Pool>,
        tie: Tie,
    ) -> NonNull<Self> {
        const { assert!(size_of::<Self>() <= MIN_BLOCK) };
        // SAFETY: The caller guarantees that `home` is an unused home block. Such a block is large
        // enough for a context, as asserted above, and aligned enough.
        unsafe {
            let context = raw::pointer::<Self>(home);
            // The fields are written one by one. Otherwise the compiler builds the whole context on
            // the stack and copies it.
            let node = &raw mut (*context.as_ptr()).node;
            (&raw mut (*node).store).write(BlockStore::new(Self::KIND, account, pool, tie));
            (&raw mut (*node).name).write(name);
            (&raw mut (*node).cleanups).write(Cleanups::default());
            (&raw mut (*node).refusal).write(Cell::new(None));
            (&raw mut (*node).stand_ins).write(StandIns::default());
            #[cfg(feature = "checks")]
            (&raw mut (*node).live_chunks).write(Default::default());
            let state = &raw mut (*context.as_ptr()).state;
            (&raw mut (*state).0).write(K::__State::new(kind, &(*node).store));
            context
        }
    }

    /// Deletes the descendants, runs the cleanups and frees every chunk.
    ///
    /// # Safety
    ///
    /// The caller has `&mut` to the handle that owns this context.
    #[inline]
    pub(super) unsafe fn reset(&self) {
        // SAFETY: The caller has `&mut` to the owning handle. `reset_chunks` is called only if
        // there is no descendant or cleanup.
        unsafe {
            if !self.node.has_dependants() {
                self.reset_chunks(0);
            } else {
                self.reset_with_dependants();
            }
        }
    }

    /// Runs `work` and then resets, even if it panics.
    ///
    /// # Safety
    ///
    /// The caller has `&mut` to the handle that owns this context.
    #[inline(always)]
    pub(super) unsafe fn run_and_reset<R>(&self, work: impl FnOnce(&Self) -> R) -> R {
        struct ResetOnExit<'a, K: Kind>(&'a Context<K>);
        impl<K: Kind> Drop for ResetOnExit<'_, K> {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: The caller of `run_and_reset` has `&mut` to the owning handle. `work` has
                // ended, and its result cannot borrow from the context, since `R` cannot name that
                // lifetime.
                unsafe { self.0.reset() };
            }
        }
        let guard = ResetOnExit(self);
        work(guard.0)
    }

    /// The slow path of [`Self::reset`], for a context that has descendants or cleanups.
    ///
    /// # Safety
    ///
    /// The caller has `&mut` to the handle that owns this context.
    #[inline(never)]
    unsafe fn reset_with_dependants(&self) {
        let mut panic = FirstPanic::default();
        // SAFETY: The caller has `&mut` to the owning handle, so by invariant 2 of `context` no
        // chunk or descendant is used again. `clear_subtree` leaves no descendant or cleanup.
        unsafe { self.reset_chunks(clear_subtree(self.node.as_link(), &mut panic)) };
        panic.resume();
    }

    /// Frees every chunk, and releases the returned blocks plus `owed` bytes from the account.
    ///
    /// # Safety
    ///
    /// The caller has `&mut` to the handle that owns this context, and no descendant or cleanup is
    /// left.
    #[inline(always)]
    unsafe fn reset_chunks(&self, owed: usize) {
        debug_assert!(!self.node.has_dependants());
        // SAFETY: The caller has `&mut` to the owning handle, so by invariant 2 of `context` no
        // chunk is used again and nothing else can allocate here meanwhile.
        unsafe {
            self.node.end_chunks(0..usize::MAX);
            self.state().reset(self.store(), owed);
        }
    }
}

/// Makes `child` the newest child of `parent`.
///
/// # Safety
///
/// `child` is live and not linked.
#[inline(always)]
pub(super) unsafe fn link_child(parent: &ContextNode, child: NonNull<ContextHeader>) {
    let next = parent.store.header.first_child.replace(Some(child));
    // SAFETY: The caller guarantees that `child` is live, and `next` is live by invariant 1.
    unsafe {
        debug_assert!(child.as_ref().parent.get().is_none());
        child.as_ref().parent.set(Some(parent.as_link()));
        child.as_ref().next_sibling.set(next);
        if let Some(next) = next {
            next.as_ref().prev_sibling.set(Some(child));
        }
    }
}

/// Takes a context out of its parent's list of children, if it has a parent. The context's own
/// links are left stale, so this is called once, just before the context is freed.
///
/// # Safety
///
/// The context has not been unlinked before.
#[inline(always)]
unsafe fn unlink(header: &ContextHeader) {
    let (prev, next) = (header.prev_sibling.get(), header.next_sibling.get());
    // SAFETY: By invariant 1, the context's parent and siblings are live.
    unsafe {
        match (prev, header.parent.get()) {
            (Some(prev), _) => prev.as_ref().next_sibling.set(next),
            (None, Some(parent)) => parent.as_ref().first_child.set(next),
            (None, None) => {}
        }
        if let Some(next) = next {
            next.as_ref().prev_sibling.set(prev);
        }
    }
}

/// Deletes a context and its descendants. The first panic of a cleanup resumes at the end.
///
/// # Safety
///
/// The caller is the drop of the handle that owns `top`.
#[inline(always)]
pub(super) unsafe fn delete(top: NonNull<ContextHeader>) {
    // SAFETY: The caller owns `top`, and by invariant 2 of `context` nothing borrows it any more.
    // `free_context` gets it unlinked and with no dependants. `node` is not used once its memory is
    // returned.
    unsafe {
        let node = node_at(top);
        unlink(&node.store.header);
        if !node.has_dependants() {
            free_context(top, 0);
        } else {
            delete_with_dependants(top);
        }
    }
}

/// The slow path of [`delete`], for a context that has descendants or cleanups.
///
/// # Safety
///
/// The caller is the drop of the handle that owns `top`, and `top` is unlinked.
#[inline(never)]
unsafe fn delete_with_dependants(top: NonNull<ContextHeader>) {
    let mut panic = FirstPanic::default();
    // SAFETY: The owning handle is being dropped, so by invariant 2 of `context` no chunk or
    // descendant is used again. The caller has unlinked `top`, and `clear_subtree` leaves it no
    // child or cleanup.
    unsafe { free_context(top, clear_subtree(top, &mut panic)) };
    panic.resume();
}

/// Deletes the descendants of `top` and runs every cleanup, children first, ending with the
/// cleanups of `top` itself.
///
/// Returns the bytes *owed*: those that deleted descendants held and that are still charged to
/// `top`'s account. The caller must release them. It adds them to `top`'s own bytes, so that one
/// release serves many contexts.
///
/// # Safety
///
/// No handle to `top`'s descendants, and no chunk of theirs or `top`'s, is used again.
unsafe fn clear_subtree(top: NonNull<ContextHeader>, panic: &mut FirstPanic) -> usize {
    let (mut current, mut owed) = (top, 0);
    // SAFETY: The caller guarantees that no chunk or descendant is used again, so cleanups may run.
    // Every link followed is live by invariants 1 and 2. A context is freed only once it is
    // unlinked and has no child or cleanup, and no reference to it is used afterwards.
    unsafe {
        let top_store = &node_at(top).store;
        loop {
            let node = node_at(current);
            if let Some(child) = node.store.header.first_child.get() {
                current = child;
            } else if !node.cleanups.is_empty() {
                // A cleanup can read the account, so the bytes owed are released first.
                top_store.release(mem::take(&mut owed));
                node.cleanups.run_newest(panic);
            } else if let Some(parent) = node.store.header.parent.get().filter(|_| current != top) {
                unlink(&node.store.header);
                if node.store.account() == top_store.account() {
                    owed += return_blocks(current, &top_store.pool);
                } else {
                    // This context charges another account, so its bytes cannot be added to `owed`.
                    free_context(current, 0);
                }
                current = parent;
            } else {
                return owed;
            }
        }
    }
}

/// Frees a context, and releases the bytes that it held plus `owed` bytes from its account.
///
/// # Safety
///
/// The context is unlinked and unreachable, and has no child or cleanup.
#[inline(always)]
unsafe fn free_context(header: NonNull<ContextHeader>, owed: usize) {
    // SAFETY: The caller guarantees that the context is unlinked and unreachable, with no
    // dependants. The account and pool handles are copied out before the home block is returned,
    // and are dropped only if `tie` says that the context owned them.
    unsafe {
        let store = &node_at(header).store;
        let tie = store.header.tie;
        let (mut account, mut pool) = (ptr::read(&store.header.account), ptr::read(&store.pool));
        let held = return_blocks(header, &pool);
        if let Some(account) = &*account {
            account.release(held + owed);
        }
        if tie != Tie::Inherited {
            ManuallyDrop::drop(&mut account);
        }
        if tie == Tie::Root {
            ManuallyDrop::drop(&mut pool);
        }
    }
}

/// Returns a context's blocks to the pool, the home block last. The result is their total size,
/// which the caller must release from the account.
///
/// # Safety
///
/// The context is unlinked and unreachable, and has no child or cleanup. `pool` is the context's
/// pool, through a handle that is stored outside the home block.
#[inline(always)]
unsafe fn return_blocks(header: NonNull<ContextHeader>, pool: &Pool) -> usize {
    // SAFETY: The caller guarantees that the context is unreachable, so its chunks are dead and the
    // `&mut` to its node is unique. The home block is returned last, through a pool handle that
    // lies outside it.
    unsafe {
        debug_assert!(!node_at(header).has_dependants());
        let held = node_at(header).store.held();
        node_at(header).end_chunks(0..usize::MAX);
        if held > MIN_BLOCK {
            return_other_blocks(header);
        }
        if header.cast::<ContextNode>().as_mut().has_anything_to_drop() {
            hint::cold_path();
            header.cast::<ContextNode>().drop_in_place();
        }
        pool.give(header.addr().get(), BlockSize::MIN);
        held
    }
}

/// Returns every block but the home block to the pool.
///
/// # Safety
///
/// The context is live, and none of its chunks is used again.
#[inline(never)]
unsafe fn return_other_blocks(header: NonNull<ContextHeader>) {
    // SAFETY: The caller guarantees that the context is live and that none of its chunks is used
    // again.
    unsafe { node_at(header).store.give_all(None) };
}
