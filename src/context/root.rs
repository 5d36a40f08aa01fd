//! The handle that owns a whole tree.

use std::{borrow::Cow, fmt, mem::ManuallyDrop, ops::Deref, panic::UnwindSafe, ptr::NonNull};

use super::{Context, tree};
use crate::{Account, AllocSet, Kind, OutOfMemory, Pool, account::or_panic, kind::Tie, name::Name};

/// Owns a tree of contexts, and dereferences to the [`Context`] at its top.
///
/// It can be sent to another thread with all its descendants, but not shared: [`Shared`](crate::Shared) can.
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

// SAFETY: whatever else can reach the tree borrows the root and is not `Send`. Of the values in its
// chunks, only cleanups are ever touched again, and they are `Send`.
unsafe impl<K: Kind> Send for Root<K> {}

// A panic never leaves a context half changed.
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

    /// Starts a tree that is to have an account, or a pool of its own.
    #[inline]
    pub fn builder(name: impl Into<Cow<'static, str>>, kind: K) -> RootBuilder<K> {
        RootBuilder { name: Name::new(name), kind, account: None, pool: Pool::global().clone() }
    }

    /// # Safety
    ///
    /// `home` is from [`tree::take_home`] with this account and pool.
    #[inline(always)]
    unsafe fn from_home(
        home: usize,
        name: Name,
        kind: K,
        account: Option<Account>,
        pool: Pool,
    ) -> Self {
        let (account, pool) = (ManuallyDrop::new(account), ManuallyDrop::new(pool));
        // SAFETY: the caller's promise, and the context now owns both handles.
        Self(unsafe { Context::write_to_home(home, name, kind, account, pool, Tie::Root) })
    }

    /// Deletes the descendants, runs the cleanups, and frees every chunk.
    ///
    /// Only the 512 bytes that the context lives in stay held, with one exception. An [`AllocSet`]
    /// or [`Bump`](crate::Bump) that is reset again and again, and needs at most 256 KiB in between,
    /// keeps one block of that size while its limits are far off.
    /// [`release_spare`](Context::release_spare) returns it.
    ///
    /// # Panics
    ///
    /// If a cleanup does, once the reset is complete.
    #[inline]
    pub fn reset(&mut self) {
        // SAFETY: we have `&mut` to the owning handle.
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
        // SAFETY: we have `&mut` to the owning handle.
        unsafe { Context::run_and_reset(self, work) }
    }
}

impl<K: Kind> Context<K> {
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
        Ok(unsafe {
            Root::from_home(home, name, kind, self.account().cloned(), self.pool().clone())
        })
    }
}

impl<K: Kind> Deref for Root<K> {
    type Target = Context<K>;

    #[inline(always)]
    fn deref(&self) -> &Context<K> {
        // SAFETY: the context lives until this handle is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl<K: Kind> Drop for Root<K> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this handle owns the context.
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
        // SAFETY: the block was taken with this account and pool.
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
