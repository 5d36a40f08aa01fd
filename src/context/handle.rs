//! The two traits that let every handle share one implementation of `Allocator`.
//!
//! [`ContextHandle`] says how a handle reaches its context, and whether limits apply to it. Every
//! such handle gets [`AllocatorCore`], on which `allocator` builds the public traits. A `Branch`
//! has its own way to allocate, and so implements `AllocatorCore` directly.

use std::{alloc::Layout, ptr::NonNull};

use super::Context;
use crate::{Kind, account::Mode};

/// A way to reach a context. A handle and its clones always reach the same context.
pub(super) trait ContextHandle {
    type Kind: Kind;
    /// Whether an account's limit can refuse this handle's requests.
    const MODE: Mode = Mode::Strict;

    /// Calls `action` with the context.
    fn with_context<R>(&self, action: impl FnOnce(&Context<Self::Kind>) -> R) -> R;

    /// Like [`Self::with_context`], for an `action` that usually neither charges nor releases.
    ///
    /// `shortcut` is for the cases that neither charge nor release. In those it does the same as
    /// `action`, and in the others it does nothing and returns `None`. A charge or a release can
    /// wake a task, which `Shared` must put off until it has unlocked. It tries the shortcut first
    /// to save that work. Other handles ignore the shortcut.
    #[inline(always)]
    fn with_context_or_shortcut<R>(
        &self,
        _shortcut: impl FnOnce(&Context<Self::Kind>) -> Option<R>,
        action: impl FnOnce(&Context<Self::Kind>) -> R,
    ) -> R {
        self.with_context(action)
    }
}

/// A view of a context as an allocator that no limit refuses.
///
/// A collection's `push` or `insert` aborts the process when its allocator refuses. Code that
/// cannot use `try_reserve` allocates through this view instead. Its charges are recorded even past
/// a hard limit. Ordinary requests for blocks then fail, and
/// [`Account::check`](crate::Account::check) returns the error, so call that once for each batch of
/// work.
///
/// ```
/// use memctx::{Account, AllocSet, Limit, Root, allocator_api2::vec::Vec};
///
/// let query = Account::new("query", Limit::hard(1 << 20));
/// let cx = Root::builder("log", AllocSet::new()).account(&query).build()?;
///
/// let mut log = Vec::new_in(cx.overdraft());
/// log.extend(0..1_000_000u64);
/// assert!(query.check().is_err());
///
/// drop(log);
/// query.check()?;
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Overdraft<A>(pub(super) A);

impl<K: Kind> Context<K> {
    /// A view of the context as an allocator that no limit refuses.
    #[inline]
    pub fn overdraft(&self) -> Overdraft<&Self> {
        Overdraft(self)
    }
}

impl<H: ContextHandle> ContextHandle for Overdraft<H> {
    type Kind = H::Kind;
    const MODE: Mode = Mode::Overdraft;

    #[inline(always)]
    fn with_context<R>(&self, action: impl FnOnce(&Context<H::Kind>) -> R) -> R {
        self.0.with_context(action)
    }

    #[inline(always)]
    fn with_context_or_shortcut<R>(
        &self,
        shortcut: impl FnOnce(&Context<H::Kind>) -> Option<R>,
        action: impl FnOnce(&Context<H::Kind>) -> R,
    ) -> R {
        self.0.with_context_or_shortcut(shortcut, action)
    }
}

/// The operations of an `Allocator`, independent of the version of that trait. A failure is saved
/// as the thread's last refusal, where `?` on a collection's error finds it.
pub(super) trait AllocatorCore {
    fn new_chunk(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// `chunk` is a live chunk of this allocator, has `layout`, and is not used again.
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout);

    /// Changes a chunk from the first layout to the second.
    ///
    /// # Safety
    ///
    /// `chunk` is a live chunk of this allocator, and has the first layout. If this succeeds, only
    /// the returned pointer is used afterwards. The second layout is no larger than the first if
    /// `is_shrink`, and no smaller otherwise.
    unsafe fn resize(
        &self,
        chunk: NonNull<u8>,
        layouts: (Layout, Layout),
        is_shrink: bool,
        zeroed: bool,
    ) -> Option<NonNull<u8>>;
}

impl<H: ContextHandle> AllocatorCore for H {
    #[inline(always)]
    fn new_chunk(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        self.with_context_or_shortcut(
            #[inline(always)]
            |cx| cx.allocate_fast(layout, zeroed).map(Some),
            #[inline(always)]
            |cx| cx.remember_if_refused(cx.allocate_chunk(layout, H::MODE, zeroed)),
        )
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: The caller guarantees that the chunk is live, has `layout` and is not used again.
        // It is of this context, because a handle always reaches the same one.
        let free = |cx: &Context<H::Kind>| unsafe { cx.free_chunk(chunk, layout) };
        self.with_context_or_shortcut(
            |cx| cx.frees_without_release(layout).then(|| free(cx)),
            free,
        );
    }

    #[inline(always)]
    unsafe fn resize(
        &self,
        chunk: NonNull<u8>,
        (old, new): (Layout, Layout),
        is_shrink: bool,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        // No limit may refuse a shrink, because a collection's `shrink_to_fit` would abort.
        let mode = if is_shrink { Mode::Overdraft } else { H::MODE };
        self.with_context(|cx| {
            // SAFETY: The caller guarantees that the chunk is live with the layout `old`. It is of
            // this context, because a handle always reaches the same one.
            cx.remember_if_refused(unsafe { cx.resize_chunk(chunk, old, new, mode, zeroed) })
        })
    }
}
