//! Creating, linking, resetting and deleting contexts, whatever their kinds.
//!
//! # Invariants
//!
//! 1. Every link points to a live [`ContextNode`], and the sibling lists agree with the parent links.
//! 2. That holds whenever user code runs: a cleanup, or a host's budget. Such code has no handle to
//!    the subtree being torn down, but through a leaked ancestor can add and drop other contexts,
//!    and can take a report that reads a subtree being reset. So a context is unlinked before any
//!    of its memory goes, a kind's state is whole at each release, and no link is remembered.
//! 3. Nothing recurses over the depth of the tree.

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
    kind::{Header, KindInfo, State, Store, Tie},
    name::Name,
    pool::{BlockSize, MIN_BLOCK},
    raw,
};

/// Takes the home block for a context called `name`. If that is denied and `make_room` makes any,
/// it tries again.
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
        let try_once = |_: &_| Store::take_home(account, pool);
        retry::obtain(MIN_BLOCK, Mode::Strict, try_once, || false, make_room)
    }
    // Nothing here unwinds. Without a drop to prepare for, the name stays in registers.
    let name = ManuallyDrop::new(name);
    let home = Store::take_home_at_hand(account, pool)
        .map_or_else(|| take_home_slow(account, pool, &make_room), Ok);
    let name = ManuallyDrop::into_inner(name);
    match home {
        Ok(home) => Ok((home, name)),
        Err(refusal) => Err(OutOfMemory::new(name, refusal)),
    }
}

impl<K: Kind> Context<K> {
    const KIND: &'static KindInfo = &KindInfo {
        name: K::__State::NAME,
        visit_free: |header, visit| {
            // SAFETY: the caller passes a live context of this kind.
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
    /// `home` is from [`Store::take_home`] with this account and pool, which the context owns or
    /// borrows as `tie` says.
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
        // SAFETY: the block is ours, and large and aligned enough for a context.
        unsafe {
            let context = raw::pointer::<Self>(home);
            // Field by field, or the compiler builds the whole on the stack and copies it.
            let node = &raw mut (*context.as_ptr()).node;
            (&raw mut (*node).store).write(Store::new(Self::KIND, account, pool, tie));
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

    /// Deletes the descendants, runs the cleanups and takes back every chunk.
    ///
    /// # Safety
    ///
    /// The caller has `&mut` to the handle that owns this context.
    #[inline]
    pub(super) unsafe fn reset(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.store().header.first_child.get().is_none() && self.node.cleanups.is_empty() {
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
    /// As for [`Self::reset`].
    #[inline(always)]
    pub(super) unsafe fn run_and_reset<R>(&self, work: impl FnOnce(&Self) -> R) -> R {
        struct ResetOnExit<'a, K: Kind>(&'a Context<K>);
        impl<K: Kind> Drop for ResetOnExit<'_, K> {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: the caller's promise, and nothing that `work` returns borrows from it.
                unsafe { self.0.reset() };
            }
        }
        let guard = ResetOnExit(self);
        work(guard.0)
    }

    /// # Safety
    ///
    /// As for [`Self::reset`].
    #[inline(never)]
    unsafe fn reset_with_dependants(&self) {
        let mut panic = FirstPanic::default();
        // SAFETY: the caller's promise.
        unsafe { self.reset_chunks(clear_subtree(self.node.as_link(), &mut panic)) };
        panic.resume();
    }

    /// # Safety
    ///
    /// As for [`Self::reset`], and no descendant or cleanup is left.
    #[inline(always)]
    unsafe fn reset_chunks(&self, owed: usize) {
        // SAFETY: the caller's promise.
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
pub(super) unsafe fn link_child(parent: &ContextNode, child: NonNull<Header>) {
    let next = parent.store.header.first_child.replace(Some(child));
    // SAFETY: the caller's promise and invariant 1.
    unsafe {
        child.as_ref().parent.set(Some(parent.as_link()));
        child.as_ref().next_sibling.set(next);
        if let Some(next) = next {
            next.as_ref().prev_sibling.set(Some(child));
        }
    }
}

/// Takes a context out of its parent's list, if it has a parent. Done once, just before it goes.
#[inline(always)]
fn unlink(header: &Header) {
    let (prev, next) = (header.prev_sibling.get(), header.next_sibling.get());
    // SAFETY: invariant 1.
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
pub(super) unsafe fn delete(top: NonNull<Header>) {
    // SAFETY: the caller's promise. The reference ends before the memory goes.
    unsafe {
        let node = node_at(top);
        unlink(&node.store.header);
        if node.store.header.first_child.get().is_none() && node.cleanups.is_empty() {
            free_context(top, 0);
        } else {
            delete_with_dependants(top);
        }
    }
}

/// # Safety
///
/// As for [`delete`], and `top` is unlinked.
#[inline(never)]
unsafe fn delete_with_dependants(top: NonNull<Header>) {
    let mut panic = FirstPanic::default();
    // SAFETY: the caller's promise.
    unsafe { free_context(top, clear_subtree(top, &mut panic)) };
    panic.resume();
}

/// Deletes the descendants of `top` and runs every cleanup, children first. Returns bytes that the
/// descendants held and that the caller must release from `top`'s account, in one sum with its own.
///
/// # Safety
///
/// No handle to `top`'s descendants, and no chunk of theirs or `top`'s, is used again.
unsafe fn clear_subtree(top: NonNull<Header>, panic: &mut FirstPanic) -> usize {
    let (mut current, mut owed) = (top, 0);
    // SAFETY: the caller's promise, and invariant 1. No reference is used after its context's end.
    unsafe {
        let top_store = &node_at(top).store;
        loop {
            let node = node_at(current);
            if let Some(child) = node.store.header.first_child.get() {
                current = child;
            } else if !node.cleanups.is_empty() {
                // Totals are true whenever a cleanup runs.
                top_store.release(mem::take(&mut owed));
                node.cleanups.run_newest(panic);
            } else if let Some(parent) = node.store.header.parent.get().filter(|_| current != top) {
                unlink(&node.store.header);
                if node.store.account() == top_store.account() {
                    owed += return_blocks(current, &top_store.pool);
                } else {
                    free_context(current, 0);
                }
                current = parent;
            } else {
                return owed;
            }
        }
    }
}

/// Ends a context, and releases what it held along with `owed` bytes more.
///
/// # Safety
///
/// The context is unlinked and unreachable, and has no child or cleanup.
#[inline(always)]
unsafe fn free_context(header: NonNull<Header>, owed: usize) {
    // SAFETY: the caller's promise. The handles are copied out before the home block goes, and
    // dropped only if the context owned them.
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

/// Returns a context's blocks, its home last, and tells how many bytes that was.
///
/// # Safety
///
/// As for [`free_context`]. `pool` is the context's pool, through a handle outside its home block.
#[inline(always)]
unsafe fn return_blocks(header: NonNull<Header>, pool: &Pool) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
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

/// # Safety
///
/// As for [`free_context`].
#[inline(never)]
unsafe fn return_other_blocks(header: NonNull<Header>) {
    // SAFETY: the caller's promise.
    unsafe { node_at(header).store.give_all(None) };
}
