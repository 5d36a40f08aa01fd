//! The traits between a handle and the `Allocator` traits.

use std::{alloc::Layout, ptr::NonNull};

use super::Context;
use crate::{Kind, account::Mode};

/// A way to reach a context. It gives the same context each time, as do its clones.
pub(super) trait ContextHandle {
    type Kind: Kind;
    const MODE: Mode = Mode::Strict;

    fn with_context<R>(&self, action: impl FnOnce(&Context<Self::Kind>) -> R) -> R;

    /// Like [`Self::with_context`], for an `action` that usually neither charges nor releases.
    ///
    /// `shortcut` does the same as `action` in those cases, and nothing in the others. A handle for
    /// which charging takes preparation tries it first.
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
/// A collection's `push` or `insert` aborts the process when its allocator refuses. Code that cannot
/// use `try_reserve` allocates through this view instead. Its charges are recorded even past a hard
/// limit, strict requests for blocks then fail, and [`Account::check`](crate::Account::check)
/// returns the error, so ask it once a batch.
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
    /// A view of it as an allocator that no limit refuses.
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

/// The body of an `Allocator`. A failure leaves its reason where `?` finds it.
pub(super) trait AllocatorCore {
    fn new_chunk(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// As for `Allocator::deallocate`.
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout);

    /// Changes a chunk from the first layout to the second.
    ///
    /// # Safety
    ///
    /// As for `Allocator::shrink` if `is_shrink`, and otherwise as for `Allocator::grow`.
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
        // SAFETY: the caller's promise.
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
        // `shrink_to_fit` aborts if it is refused.
        let mode = if is_shrink { Mode::Overdraft } else { H::MODE };
        self.with_context(|cx| {
            // SAFETY: the caller's promise.
            cx.remember_if_refused(unsafe { cx.resize_chunk(chunk, old, new, mode, zeroed) })
        })
    }
}
