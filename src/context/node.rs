//! What a context consists of.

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
    kind::{HOME_OFFSET, Header, State, Store},
    name::Name,
    raw,
};

/// An arena in a tree of arenas. It is only ever seen as `&Context`, through a [`Root`] or a
/// [`Child`].
///
/// A reference to it is an `Allocator` for collections, and its `alloc` methods place single
/// values. Resetting or dropping its handle frees all that at once, and deletes its descendants.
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

/// Starts a kind's state, whose first fields are all that its fast paths read, on a cache line.
#[repr(C, align(64))]
pub(super) struct CacheAligned<T>(pub(super) T);

impl<K: Kind> Context<K> {
    #[inline(always)]
    pub(super) fn store(&self) -> &Store {
        &self.node.store
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &K::__State {
        &self.state.0
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.node.name
    }

    /// Bytes in its blocks, counting the one that it lives in and leaving out its descendants.
    #[inline]
    pub fn held(&self) -> usize {
        self.store().held()
    }

    /// The account that it charges: its own if it is tracked, or else its nearest ancestor's.
    #[inline]
    pub fn account(&self) -> Option<&Account> {
        self.store().account()
    }

    /// The pool that it takes blocks from.
    pub fn pool(&self) -> &Pool {
        &self.store().pool
    }

    /// Why it last failed to allocate, for callers whose own error does not say.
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

/// The part of a context that does not depend on its kind. It starts with the [`Header`].
#[repr(C)]
pub(super) struct ContextNode {
    pub(super) store: Store,
    pub(super) name: Name,
    pub(super) cleanups: Cleanups,
    pub(super) refusal: Cell<Option<Refusal>>,
    pub(super) stand_ins: StandIns,
    #[cfg(feature = "checks")]
    pub(super) live_chunks: super::live_chunks::LiveChunks,
}

// These two kinds put chunks in the rest of the home block.
static_assertions::const_assert!(size_of::<Context<AllocSet>>() <= HOME_OFFSET);
static_assertions::const_assert!(size_of::<Context<Bump>>() <= HOME_OFFSET);

/// # Safety
///
/// `header` is of a context that is live for `'a`, on this thread.
#[inline(always)]
pub(super) unsafe fn node_at<'a>(header: NonNull<Header>) -> &'a ContextNode {
    // SAFETY: the caller's promise, and a node starts with its header.
    unsafe { header.cast().as_ref() }
}

impl ContextNode {
    /// A link to this node that does not derive from `self`.
    #[inline(always)]
    pub(super) fn as_link(&self) -> NonNull<Header> {
        // SAFETY: a reference is not null.
        unsafe { raw::pointer(ptr::from_ref(self).addr()) }
    }

    /// Most nodes have nothing, and testing that inline is quicker than calling their drop.
    #[inline(always)]
    pub(super) fn has_anything_to_drop(&mut self) -> bool {
        const { assert!(!mem::needs_drop::<Store>() && !mem::needs_drop::<Cleanups>()) };
        cfg!(any(feature = "checks", memctx_asan))
            || matches!(self.name, Name::Owned(_))
            || self.refusal.get_mut().is_some()
    }

    /// Tells the checks and the sanitizer that the chunks at these addresses are freed in bulk.
    ///
    /// # Safety
    ///
    /// None of those chunks is used again.
    #[inline(always)]
    pub(super) unsafe fn end_chunks(&self, addresses: Range<usize>) {
        #[cfg(feature = "checks")]
        self.live_chunks.wipe_all(addresses.clone());
        // SAFETY: the caller's promise.
        unsafe { self.stand_ins.free_all(addresses) };
    }

    pub(super) fn last_refusal(&self) -> Option<OutOfMemory> {
        let refusal = self.refusal.take();
        self.refusal.set(refusal.clone());
        Some(OutOfMemory::new(self.name.clone(), refusal?))
    }
}
