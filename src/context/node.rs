//! What a context consists of: a [`ContextNode`], which is the same for all kinds, followed by the
//! state of its kind. Other files add the methods that allocate and that change the tree.

use std::{
    cell::Cell,
    fmt, mem,
    ops::Range,
    ptr::{self, NonNull},
};

use super::{cleanup_list::Cleanups, quarantine::StandIns};
use crate::{
    Account, AllocSet, Bump, Kind, OutOfMemory, Pool,
    account::Refusal,
    kind::{BlockStore, ContextHeader, HOME_OFFSET, KindState},
    name::Name,
    raw,
};

/// An arena in a tree of arenas. It is only ever seen as `&Context`, through a
/// [`Root`](crate::Root) or a [`Child`](crate::Child).
///
/// A reference to a context is an `Allocator` for collections, and its `alloc` methods place single
/// values. Resetting or dropping its handle frees all of that memory at once, and deletes its
/// descendants.
///
/// ```
/// use memctx::{AllocSet, Bump, Limit, Root, allocator_api2::vec::Vec};
///
/// let query = Root::new("query", AllocSet::new());
/// let sort = query.tracked_child("sort", AllocSet::new(), Limit::hard(1 << 20))?;
/// let keys = sort.child("keys", Bump::new())?;
///
/// let mut rows = Vec::new_in(&sort);
/// rows.try_reserve(1000)?;
/// rows.push(keys.try_alloc_str("pear")?);
///
/// assert_eq!(sort.account().unwrap().used(), sort.held() + keys.held());
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[repr(C)]
pub struct Context<K: Kind = AllocSet> {
    pub(super) node: ContextNode,
    pub(super) state: CacheAligned<K::__State>,
}

/// Aligns a kind's state to a cache line. The fast paths read only the first fields of the state,
/// so they touch one line of the context.
#[repr(C, align(64))]
pub(super) struct CacheAligned<T>(pub(super) T);

impl<K: Kind> Context<K> {
    #[inline(always)]
    pub(super) fn store(&self) -> &BlockStore {
        &self.node.store
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &K::__State {
        &self.state.0
    }

    /// The context's name.
    pub fn name(&self) -> &str {
        &self.node.name
    }

    /// The bytes in the context's blocks. This includes the block that the context itself lives in,
    /// and excludes the blocks of its descendants.
    #[inline]
    pub fn held(&self) -> usize {
        self.store().held()
    }

    /// The account that the context charges: its own if it is tracked, or else its nearest
    /// ancestor's.
    #[inline]
    pub fn account(&self) -> Option<&Account> {
        self.store().account()
    }

    /// The pool that the context takes blocks from.
    pub fn pool(&self) -> &Pool {
        &self.store().pool
    }

    /// Why the context last failed to allocate, for callers whose own error does not say.
    pub fn last_refusal(&self) -> Option<OutOfMemory> {
        self.node.last_refusal()
    }
}

impl<K: Kind> fmt::Debug for Context<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("name", &self.name())
            .field("kind", &K::__State::NAME)
            .field("held", &self.held())
            .field("account", &self.account())
            .finish()
    }
}

/// The part of a context that does not depend on its kind, so that one tree can mix kinds.
///
/// A context starts with its node, the node with its [`BlockStore`], and the store with its
/// [`ContextHeader`]. A pointer to the header is therefore a pointer to all four.
#[repr(C)]
pub(super) struct ContextNode {
    /// The context's links in the tree, its blocks, its account and its pool.
    pub(super) store: BlockStore,
    pub(super) name: Name,
    pub(super) cleanups: Cleanups,
    /// The most recent refusal, for `last_refusal`.
    pub(super) refusal: Cell<Option<Refusal>>,
    pub(super) stand_ins: StandIns,
    #[cfg(feature = "checks")]
    pub(super) live_chunks: super::live_chunks::LiveChunks,
}

// These two kinds cut chunks from the rest of the home block, from `HOME_OFFSET` on, so the context
// must end before that offset. The other kinds put no chunks there, and may fill the whole block.
static_assertions::const_assert!(size_of::<Context<AllocSet>>() <= HOME_OFFSET);
static_assertions::const_assert!(size_of::<Context<Bump>>() <= HOME_OFFSET);

/// The node that starts with `header`.
///
/// # Safety
///
/// `header` belongs to a context that is live for `'a`, and whose tree this thread is using.
#[inline(always)]
pub(super) unsafe fn node_at<'a>(header: NonNull<ContextHeader>) -> &'a ContextNode {
    // SAFETY: The caller guarantees that the context is live for `'a`. A node starts with its
    // header, and by invariant 1 of `context` there is no `&mut Context`.
    unsafe { header.cast().as_ref() }
}

impl ContextNode {
    /// A pointer to this node, for storing in the tree. It is rebuilt from the address, because a
    /// pointer derived from `self` would be valid only for the node and only for this borrow
    /// (invariant 1 of `context`).
    #[inline(always)]
    pub(super) fn as_link(&self) -> NonNull<ContextHeader> {
        // SAFETY: The address of a reference is not 0.
        unsafe { raw::pointer(ptr::from_ref(self).addr()) }
    }

    /// Whether the context has a child or a cleanup.
    #[inline(always)]
    pub(super) fn has_dependants(&self) -> bool {
        self.store.header.first_child.get().is_some() || !self.cleanups.is_empty()
    }

    /// Whether any field needs its destructor to run. Usually none does, and this inline test is
    /// quicker than a call of the node's drop glue.
    #[inline(always)]
    pub(super) fn has_anything_to_drop(&mut self) -> bool {
        const { assert!(!mem::needs_drop::<BlockStore>() && !mem::needs_drop::<Cleanups>()) };
        cfg!(any(feature = "checks", memctx_asan))
            || matches!(self.name, Name::Owned(_))
            || self.refusal.get_mut().is_some()
    }

    /// Tells the checks and the sanitizer that the chunks at these addresses are freed in bulk.
    ///
    /// # Safety
    ///
    /// No chunk that starts in `addresses` is used again.
    #[inline(always)]
    pub(super) unsafe fn end_chunks(&self, addresses: Range<usize>) {
        #[cfg(feature = "checks")]
        // SAFETY: The caller guarantees that these chunks are not used again.
        unsafe {
            self.live_chunks.wipe_all(addresses.clone())
        };
        // SAFETY: The caller guarantees that these chunks are not used again, and the user knows
        // each chunk only by its stand-in.
        unsafe { self.stand_ins.free_all(addresses) };
    }

    pub(super) fn last_refusal(&self) -> Option<OutOfMemory> {
        let refusal = self.refusal.take();
        self.refusal.set(refusal.clone());
        Some(OutOfMemory::new(self.name.clone(), refusal?))
    }
}
