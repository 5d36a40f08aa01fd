//! The handle that owns a subtree.

use std::{
    borrow::Cow,
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::Deref,
    ptr::{self, NonNull},
};

use super::{Context, tree};
use crate::{Account, AllocSet, Kind, Limit, OutOfMemory, kind::Tie, name::Name};

/// Owns a context below another, and dereferences to that [`Context`]. Dropping it deletes the
/// context and its descendants.
///
/// It borrows its parent, and stays on its parent's thread. If it is [kept](Self::keep) or
/// forgotten, the parent's next reset deletes the context instead.
///
/// ```
/// use memctx::{AllocSet, Bump, Root};
///
/// let query = Root::new("query", AllocSet::new());
/// let mut row = query.child("row", Bump::new())?;
/// for id in 0..1000 {
///     assert_eq!(*row.alloc(id), id);
///     row.reset();
/// }
/// assert_eq!(row.held(), 512);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
pub struct Child<'p, K: Kind = AllocSet> {
    context: NonNull<Context<K>>,
    parent: PhantomData<&'p ()>,
}

impl<K: Kind> Context<K> {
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
    /// The new account has the new context's name, and is charged for that context and all its
    /// descendants.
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
}

impl<'p, K: Kind> Child<'p, K> {
    /// Creates and links a child. It owns `account` if one is given, and otherwise uses its
    /// parent's.
    #[inline(always)]
    fn new<P: Kind>(
        parent: &'p Context<P>,
        name: Name,
        kind: K,
        account: Option<Account>,
    ) -> Result<Self, OutOfMemory> {
        let (home, name) = parent.take_home_for(name, account.as_ref().or(parent.account()))?;
        let store = parent.store();
        // SAFETY: `home` has just been taken with this account and pool. The bitwise copies of the
        // parent's account and pool are never dropped, as `tie` says, and stay valid because the
        // parent outlives the child. The new context is not yet linked.
        unsafe {
            let (account, tie) = match account {
                Some(_) => (ManuallyDrop::new(account), Tie::Tracked),
                None => (ptr::read(&store.header.account), Tie::Inherited),
            };
            let context =
                Context::write_to_home(home, name, kind, account, ptr::read(&store.pool), tie);
            tree::link_child(&parent.node, context.cast());
            Ok(Self { context, parent: PhantomData })
        }
    }

    /// Deletes the descendants, runs the cleanups, and frees every chunk, as
    /// [`Root::reset`](crate::Root::reset) does.
    ///
    /// # Panics
    ///
    /// If a cleanup panics. The reset is completed first.
    #[inline]
    pub fn reset(&mut self) {
        // SAFETY: This is the owning handle, and `&mut self` borrows it exclusively.
        unsafe { Context::reset(self) }
    }

    /// Runs `work` and then [resets](Self::reset), even if it panics, as
    /// [`Root::scope`](crate::Root::scope) does.
    ///
    /// ```
    /// let query = memctx::Root::new("query", memctx::AllocSet::new());
    /// let mut row = query.child("row", memctx::Bump::new())?;
    /// assert_eq!(row.scope(|cx| cx.alloc_fmt(format_args!("{:>5}", 42)).len()), 5);
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    #[inline]
    pub fn scope<R>(&mut self, work: impl FnOnce(&Context<K>) -> R) -> R {
        // SAFETY: This is the owning handle, and `&mut self` borrows it exclusively.
        unsafe { Context::run_and_reset(self, work) }
    }

    /// Leaves the context to its parent, whose next reset or drop deletes it.
    #[inline]
    pub fn keep(self) -> &'p Context<K> {
        // SAFETY: This handle is never dropped, so by invariant 2 of `context` only an ancestor's
        // handle can delete the context. Those handles are borrowed for `'p`.
        unsafe { ManuallyDrop::new(self).context.as_ref() }
    }
}

impl<K: Kind> Deref for Child<'_, K> {
    type Target = Context<K>;

    #[inline(always)]
    fn deref(&self) -> &Context<K> {
        // SAFETY: The context lives until this handle is dropped. By invariant 2 of `context` no
        // ancestor can delete it sooner, since this handle borrows them.
        unsafe { self.context.as_ref() }
    }
}

impl<K: Kind> Drop for Child<'_, K> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: This is the drop of the handle that owns the context.
        unsafe { tree::delete(self.context.cast()) }
    }
}

impl<K: Kind> fmt::Debug for Child<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Child").field(&**self).finish()
    }
}
