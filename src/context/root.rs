//! The handle that owns a whole tree.

use std::{borrow::Cow, fmt, mem::ManuallyDrop, ops::Deref, panic::UnwindSafe, ptr::NonNull};

use super::{Context, tree};
use crate::{Account, AllocSet, Kind, OutOfMemory, Pool, account::or_panic, kind::Tie, name::Name};

/// Owns a tree of contexts, and dereferences to the [`Context`] at its top.
///
/// It can be sent to another thread with all its descendants, but threads cannot share it. For
/// that, use [`Shared`](crate::Shared).
///
/// ```
/// use memctx::{Account, Bump, Limit, Root};
///
/// let query = Account::new("query", Limit::hard(64 << 20));
/// let mut plan = Root::builder("plan", Bump::new()).account(&query).build()?;
///
/// plan.alloc_slice_fill_with(1 << 20, |_| 0u8);
/// assert!(query.used() > 1 << 20);
///
/// plan.reset();
/// assert_eq!(query.used(), 512);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
pub struct Root<K: Kind = AllocSet>(NonNull<Context<K>>);

// SAFETY: By invariant 2 of `context`, whatever else can reach the tree borrows the root, and none
// of that is `Send`. So the whole tree changes threads at once, which keeps invariant 3. Of the
// values in its chunks, only cleanups are ever touched again, and they are `Send`.
unsafe impl<K: Kind> Send for Root<K> {}

// A panic never leaves a context half changed, so it can be used after the panic is caught.
impl<K: Kind> UnwindSafe for Root<K> {}
impl<K: Kind> std::panic::RefUnwindSafe for Context<K> {}

impl<K: Kind> Root<K> {
    /// Creates a tree with no account, on the global pool.
    ///
    /// # Panics
    ///
    /// If its first block is refused. [`builder`](Self::builder) returns that error.
    #[inline]
    #[track_caller]
    pub fn new(name: impl Into<Cow<'static, str>>, kind: K) -> Self {
        or_panic(Self::builder(name, kind).build())
    }

    /// Starts building a tree that has an account, or a pool of its own.
    #[inline]
    pub fn builder(name: impl Into<Cow<'static, str>>, kind: K) -> RootBuilder<K> {
        RootBuilder { name: Name::new(name), kind, account: None, pool: Pool::global().clone() }
    }

    /// Creates a root context in the block `home`.
    ///
    /// # Safety
    ///
    /// `home` is an unused block from [`tree::take_home`] with this account and pool.
    #[inline(always)]
    unsafe fn from_home(
        home: usize,
        name: Name,
        kind: K,
        account: Option<Account>,
        pool: Pool,
    ) -> Self {
        let (account, pool) = (ManuallyDrop::new(account), ManuallyDrop::new(pool));
        // SAFETY: The caller guarantees that `home` was taken with this account and pool. The
        // context takes ownership of both, as `Tie::Root` says.
        Self(unsafe { Context::write_to_home(home, name, kind, account, pool, Tie::Root) })
    }

    /// Deletes the descendants, runs the cleanups, and frees every chunk.
    ///
    /// Only the 512 bytes that the context lives in stay held, with one exception. An [`AllocSet`]
    /// or [`Bump`](crate::Bump) that is reset repeatedly, and needs at most 256 KiB between resets,
    /// keeps one block of the size that it needs, as long as it is far from its limits.
    /// [`release_spare`](Context::release_spare) returns that block.
    ///
    /// # Panics
    ///
    /// If a cleanup panics. The reset is completed first.
    #[inline]
    pub fn reset(&mut self) {
        // SAFETY: This is the owning handle, and `&mut self` borrows it exclusively.
        unsafe { Context::reset(self) }
    }

    /// Runs `work` and then [resets](Self::reset), even if it panics.
    ///
    /// This is scratch memory for async code: nothing borrowed from the context outlives the call,
    /// so the future stays `Send`.
    ///
    /// ```
    /// let mut scratch = memctx::Root::new("scratch", memctx::Bump::new());
    /// let median = scratch.scope(|cx| {
    ///     let sorted = cx.alloc_slice_copy(&[9, 1, 5]);
    ///     sorted.sort();
    ///     sorted[1]
    /// });
    /// assert_eq!(median, 5);
    /// ```
    #[inline]
    pub fn scope<R>(&mut self, work: impl FnOnce(&Context<K>) -> R) -> R {
        // SAFETY: This is the owning handle, and `&mut self` borrows it exclusively.
        unsafe { Context::run_and_reset(self, work) }
    }
}

impl<K: Kind> Context<K> {
    /// Creates a new tree with this context's account and pool.
    ///
    /// The new tree borrows nothing, so it can be stored in a table and dropped on its own, and no
    /// reset of this context deletes it.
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
        // SAFETY: `home` has just been taken with this account and pool.
        Ok(unsafe {
            Root::from_home(home, name, kind, self.account().cloned(), self.pool().clone())
        })
    }
}

impl<K: Kind> Deref for Root<K> {
    type Target = Context<K>;

    #[inline(always)]
    fn deref(&self) -> &Context<K> {
        // SAFETY: The context lives until this handle is dropped, and by invariant 1 of `context`
        // there is no `&mut Context`.
        unsafe { self.0.as_ref() }
    }
}

impl<K: Kind> Drop for Root<K> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: This is the drop of the handle that owns the context.
        unsafe { tree::delete(self.0.cast()) }
    }
}

impl<K: Kind> fmt::Debug for Root<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Root").field(&**self).finish()
    }
}

/// The settings of a new tree, from [`Root::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct RootBuilder<K: Kind = AllocSet> {
    name: Name,
    kind: K,
    account: Option<Account>,
    pool: Pool,
}

impl<K: Kind> RootBuilder<K> {
    /// Charges the tree to `account`. Any number of trees, on any threads, can share one.
    #[inline]
    pub fn account(self, account: &Account) -> Self {
        Self { account: Some(account.clone()), ..self }
    }

    /// Takes the tree's blocks from `pool`, which the tree keeps alive.
    #[inline]
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: pool.clone(), ..self }
    }

    /// Creates the tree.
    ///
    /// # Errors
    ///
    /// If its first block, of 512 bytes, is refused.
    #[inline]
    pub fn build(self) -> Result<Root<K>, OutOfMemory> {
        let Self { name, kind, account, pool } = self;
        let (home, name) = tree::take_home(name, account.as_ref(), &pool, || false)?;
        // SAFETY: `home` has just been taken with this account and pool.
        Ok(unsafe { Root::from_home(home, name, kind, account, pool) })
    }
}

impl<K: Kind> fmt::Debug for RootBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RootBuilder")
            .field("name", &&*self.name)
            .field("kind", &self.kind)
            .field("account", &self.account)
            .finish_non_exhaustive()
    }
}
