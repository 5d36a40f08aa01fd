//! The context tree, and the handles that own it.
//!
//! # Invariants
//!
//! 1. A context lives at the start of its home block. Links and handles are raw pointers made from
//!    the block's address, never from a `&self`, and nobody ever has a `&mut Context`.
//! 2. Chunks are taken back in bulk only through `&mut` to, or the drop of, the handle that owns
//!    the context or an ancestor. Every chunk and every handle to a descendant borrows that handle,
//!    and nothing yields a descendant from a `&Context`. The one exception is `try_branch`.
//! 3. A whole tree is used by one thread at a time: only a root can be sent, and only unborrowed.
//! 4. No `Allocator` method unwinds.

mod allocator;
mod branch;
#[cfg(feature = "checks")]
mod checks;
mod child;
mod chunks;
mod cleanup;
mod format;
mod lock;
mod misuse;
mod owned;
#[cfg_attr(not(memctx_asan), path = "no_quarantine.rs")]
mod quarantine;
mod root;
mod shared;
mod shortage;
mod snapshot;
mod tree;
mod typed;
mod vec_ext;

use std::{borrow::Cow, fmt};

use crate::{
    Account, AllocSet, Kind, Limit, OutOfMemory, Pool,
    kind::{State, Store, large},
    name::Name,
};
pub use allocator::Overdraft;
pub use branch::Branch;
pub use child::Child;
pub use owned::{Arena, Family, Owned};
pub use root::{Root, RootBuilder};
pub use shared::Shared;
use tree::Node;
pub use vec_ext::VecExt;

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
    node: Node,
    state: OwnLine<K::__State>,
}

/// Starts a kind's state, whose first fields are all that its fast paths read, on a cache line.
#[repr(C, align(64))]
struct OwnLine<T>(T);

impl<K: Kind> Context<K> {
    #[inline(always)]
    fn store(&self) -> &Store {
        &self.node.store
    }

    #[inline(always)]
    fn state(&self) -> &K::__State {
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

    /// Creates a context below this one, charged to the same account.
    ///
    /// # Errors
    ///
    /// If its first block, of 512 bytes, is refused.
    #[inline]
    pub fn child<C: Kind>(
        &self,
        name: impl Into<Cow<'static, str>>,
        kind: C,
    ) -> Result<Child<'_, C>, OutOfMemory> {
        Child::new(self, Name::new(name), kind, None)
    }

    /// Creates a context below this one, with an account of its own below this one's.
    ///
    /// The account has the context's name, and counts it and all its descendants.
    ///
    /// # Errors
    ///
    /// If its first block, of 512 bytes, is refused.
    pub fn tracked_child<C: Kind>(
        &self,
        name: impl Into<Cow<'static, str>>,
        kind: C,
        limit: Limit,
    ) -> Result<Child<'_, C>, OutOfMemory> {
        let name = Name::new(name);
        let account = Account::create(name.clone(), limit, self.account());
        Child::new(self, name, kind, Some(account))
    }

    /// Creates a new tree with this context's account and pool.
    ///
    /// It borrows nothing, so it can be stored in a table and dropped singly, and no reset of this
    /// context deletes it.
    ///
    /// # Errors
    ///
    /// If its first block, of 512 bytes, is refused.
    pub fn detached<C: Kind>(
        &self,
        name: impl Into<Cow<'static, str>>,
        kind: C,
    ) -> Result<Root<C>, OutOfMemory> {
        let (home, name) = self.take_home_for(Name::new(name), self.account())?;
        // SAFETY: the block was taken with this account and pool.
        Ok(unsafe { Root::at(home, name, kind, self.account().cloned(), self.pool().clone()) })
    }

    /// A view of it as an allocator that no limit refuses.
    #[inline]
    pub fn overdraft(&self) -> Overdraft<&Self> {
        Overdraft(self)
    }

    /// Why it last failed to allocate, for callers whose own error does not say.
    pub fn last_refusal(&self) -> Option<OutOfMemory> {
        self.node.last_refusal()
    }

    /// Returns the blocks that it keeps empty for later.
    ///
    /// It does this itself before it refuses a request. Call it to leave the room to others.
    pub fn release_spare(&self) {
        large::shed(self.store());
        self.state().shed(self.store());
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
