//! A tree behind a lock, so that threads can share it and still use it one at a time (invariant 3
//! of `context`).
#![forbid(unsafe_code)]

use std::{fmt, panic::AssertUnwindSafe};

use super::{Context, Overdraft, Root, handle::ContextHandle, lock::BackoffLock};
use crate::{
    Account, AllocSet, Kind, OutOfMemory, Report, meter,
    sync::{Arc, catch_panic},
    wake,
};

/// A [`Root`] behind a lock: an allocator that is `Clone + Send + Sync + 'static`.
///
/// It suits collections that live in structs or across `.await`. Each allocation takes the lock, so
/// for many small ones [`Owned`](crate::Owned) is faster. The tree is deleted when the last clone
/// is dropped. If a cleanup panics then, the panic is caught and discarded.
///
/// Use hashbrown 0.17.2 or later with it. Earlier versions leak their allocator when a map that has
/// never allocated is iterated by value, and here that leaks the whole tree.
///
/// ```
/// use memctx::{AllocSet, Root, Shared, allocator_api2::vec::Vec};
///
/// struct Buffer {
///     bytes: Vec<u8, Shared>,
/// }
///
/// let mut memory = Root::new("buffers", AllocSet::new()).into_shared();
/// let mut buffer = Buffer { bytes: Vec::new_in(memory.clone()) };
/// assert!(!memory.try_reset());
///
/// std::thread::spawn(move || buffer.bytes.push(1)).join().unwrap();
/// assert!(memory.try_reset());
/// ```
pub struct Shared<K: Kind = AllocSet>(Arc<SharedTree<K>>);

/// What the clones of a [`Shared`] have in common.
struct SharedTree<K: Kind> {
    /// This is `None` only after the last handle has taken the root, to drop it or to return it.
    root: AssertUnwindSafe<BackoffLock<Option<Root<K>>>>,
    /// The root's account, kept here so that it can be read without the lock.
    account: Option<Account>,
}

impl<K: Kind> SharedTree<K> {
    fn take_root(&self) -> Option<Root<K>> {
        self.root.lock().take()
    }
}

impl<K: Kind> Drop for SharedTree<K> {
    fn drop(&mut self) {
        // Dropping an allocator must not unwind, so the panic of a cleanup is discarded.
        catch_panic(|| drop(self.take_root()));
    }
}

impl<K: Kind> Root<K> {
    /// Puts the tree behind a lock, as an allocator that can be cloned and shared.
    pub fn into_shared(self) -> Shared<K> {
        Shared::new(self)
    }
}

impl<K: Kind> Shared<K> {
    fn new(root: Root<K>) -> Self {
        let account = root.account().cloned();
        let inner = SharedTree { root: AssertUnwindSafe(BackoffLock::new(Some(root))), account };
        Self(meter::pause(|| Arc::new(inner)))
    }

    /// The account that the tree charges.
    pub fn account(&self) -> Option<&Account> {
        self.0.account.as_ref()
    }

    /// The bytes in the blocks of the tree's top context.
    pub fn held(&self) -> usize {
        self.with_context(Context::held)
    }

    /// A clone of this handle, as an allocator that no limit refuses.
    pub fn overdraft(&self) -> Overdraft<Self> {
        Overdraft(self.clone())
    }

    /// Why the context last failed to allocate, on any thread.
    pub fn last_refusal(&self) -> Option<OutOfMemory> {
        self.with_context(Context::last_refusal)
    }

    /// Returns the empty blocks that the context keeps for later, as [`Context::release_spare`]
    /// does.
    pub fn release_spare(&self) {
        self.with_context(Context::release_spare);
    }

    /// A snapshot of the tree.
    pub fn report(&self) -> Report {
        self.with_context(Context::report)
    }

    /// [Resets](Root::reset) the tree and returns `true`, if this is the only clone.
    ///
    /// Every collection that uses this allocator holds a clone, and so does every overdraft view.
    /// Code that calls the allocator directly must keep a clone for as long as it uses the chunks.
    ///
    /// # Panics
    ///
    /// If a cleanup panics. The reset is completed first.
    #[must_use = "nothing is reset if there are other clones"]
    pub fn try_reset(&mut self) -> bool {
        Arc::get_mut(&mut self.0)
            .and_then(|inner| inner.root.lock().as_mut().map(Root::reset))
            .is_some()
    }

    /// Takes the tree out from behind the lock.
    ///
    /// # Errors
    ///
    /// Gives this handle back if it is not the only clone.
    pub fn try_into_root(mut self) -> Result<Root<K>, Self> {
        Arc::get_mut(&mut self.0).and_then(|inner| inner.take_root()).ok_or(self)
    }
}

impl<K: Kind> ContextHandle for Shared<K> {
    type Kind = K;

    #[inline]
    fn with_context<R>(&self, action: impl FnOnce(&Context<K>) -> R) -> R {
        self.with_context_or_shortcut(|_| None, action)
    }

    #[inline(always)]
    fn with_context_or_shortcut<R>(
        &self,
        shortcut: impl FnOnce(&Context<K>) -> Option<R>,
        action: impl FnOnce(&Context<K>) -> R,
    ) -> R {
        let guard = self.0.root.lock();
        if let Some(result) = shortcut(context_of(&guard)) {
            return result;
        }
        // `action` may release memory and so wake a waiting task. A waker may use this allocator,
        // so wakers are deferred until the lock is unlocked.
        wake::after(|| {
            let result = action(context_of(&guard));
            drop(guard);
            result
        })
    }
}

#[inline(always)]
fn context_of<K: Kind>(root: &Option<Root<K>>) -> &Context<K> {
    root.as_ref().expect("the root is taken only from the last handle, which then ends")
}

impl<K: Kind> Clone for Shared<K> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Kind> From<Root<K>> for Shared<K> {
    fn from(root: Root<K>) -> Self {
        Self::new(root)
    }
}

impl<K: Kind> fmt::Debug for Shared<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The formatter is user code, and so does not run under the lock.
        let (name, held) = self.with_context(|context| (context.node.name.clone(), context.held()));
        f.debug_struct("Shared")
            .field("name", &&*name)
            .field("held", &held)
            .field("account", &self.account())
            .finish()
    }
}
