//! The `Allocator` traits, each implemented for every handle from one body.

use std::{alloc::Layout, ptr::NonNull};

use super::{Arena, Branch, Child, Context, Root, Shared};
use crate::{Kind, account::Mode};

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

/// A way to reach a context. It gives the same context each time, as do its clones.
pub(super) trait Handle {
    type Kind: Kind;
    const MODE: Mode = Mode::Strict;

    fn enter<R>(&self, action: impl FnOnce(&Context<Self::Kind>) -> R) -> R;

    /// Like [`Self::enter`], for an `action` that usually neither charges nor releases.
    ///
    /// `shortcut` does the same as `action` in those cases, and nothing in the others. A handle for
    /// which charging takes preparation tries it first.
    #[inline(always)]
    fn enter_with_shortcut<R>(
        &self,
        _shortcut: impl FnOnce(&Context<Self::Kind>) -> Option<R>,
        action: impl FnOnce(&Context<Self::Kind>) -> R,
    ) -> R {
        self.enter(action)
    }
}

macro_rules! handle_by_deref {
    ($($handle:ty),*) => {$(
        impl<K: Kind> Handle for $handle {
            type Kind = K;

            #[inline(always)]
            fn enter<R>(&self, action: impl FnOnce(&Context<K>) -> R) -> R {
                action(self)
            }
        }
    )*};
}

handle_by_deref!(&Context<K>, &Root<K>, &Child<'_, K>, Arena<'_, K>);

impl<H: Handle> Handle for Overdraft<H> {
    type Kind = H::Kind;
    const MODE: Mode = Mode::Overdraft;

    #[inline(always)]
    fn enter<R>(&self, action: impl FnOnce(&Context<H::Kind>) -> R) -> R {
        self.0.enter(action)
    }

    #[inline(always)]
    fn enter_with_shortcut<R>(
        &self,
        shortcut: impl FnOnce(&Context<H::Kind>) -> Option<R>,
        action: impl FnOnce(&Context<H::Kind>) -> R,
    ) -> R {
        self.0.enter_with_shortcut(shortcut, action)
    }
}

/// The body of an `Allocator`. A failure leaves its reason where `?` finds it.
pub(super) trait Chunks {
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

impl<H: Handle> Chunks for H {
    #[inline(always)]
    fn new_chunk(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        self.enter_with_shortcut(
            #[inline(always)]
            |cx| cx.allocate_at_hand(layout, zeroed).map(Some),
            #[inline(always)]
            |cx| cx.remember_if_refused(cx.allocate_chunk(layout, H::MODE, zeroed)),
        )
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        let free = |cx: &Context<H::Kind>| unsafe { cx.free_chunk(chunk, layout) };
        self.enter_with_shortcut(|cx| cx.frees_in_place(layout).then(|| free(cx)), free);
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
        self.enter(|cx| {
            // SAFETY: the caller's promise.
            cx.remember_if_refused(unsafe { cx.resize_chunk(chunk, old, new, mode, zeroed) })
        })
    }
}

#[inline(always)]
fn with_size(chunk: Option<NonNull<u8>>, layout: Layout) -> Option<NonNull<[u8]>> {
    Some(NonNull::slice_from_raw_parts(chunk?, layout.size()))
}

macro_rules! implement {
    ($($api:ident)::+) => {
        implement! {
            @each [$($api)::+]
            &Context<K>, &Root<K>, &Child<'_, K>, Arena<'_, K>, Shared<K>,
            Overdraft<&Context<K>>, Overdraft<Arena<'_, K>>, Overdraft<Shared<K>>
        }
        implement!(@one [$($api)::+] [] Branch<'_, '_>);
    };
    (@each $api:tt $($handle:ty),*) => { $(implement!(@one $api [K: Kind] $handle);)* };
    (@one [$($api:tt)*] [$($generics:tt)*] $handle:ty) => {
        // SAFETY: chunks stay valid until the context is reset or dropped, or their branch is
        // rewound. None of those can happen while this handle or a clone of it exists. The size
        // returned is the size asked for, so the only layout that fits a chunk is the one that it
        // has. Nothing here unwinds.
        unsafe impl<$($generics)*> $($api)*::Allocator for $handle {
            #[inline(always)]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                with_size(self.new_chunk(layout, false), layout).ok_or($($api)*::AllocError)
            }

            #[inline]
            fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                with_size(self.new_chunk(layout, true), layout).ok_or($($api)*::AllocError)
            }

            #[inline(always)]
            unsafe fn deallocate(&self, chunk: NonNull<u8>, layout: Layout) {
                // SAFETY: the trait's contract.
                unsafe { self.free(chunk, layout) }
            }

            implement!(@resize [$($api)*] grow, is_shrink: false, zeroed: false);
            implement!(@resize [$($api)*] grow_zeroed, is_shrink: false, zeroed: true);
            implement!(@resize [$($api)*] shrink, is_shrink: true, zeroed: false);
        }
    };
    (@resize [$($api:tt)*] $method:ident, is_shrink: $is_shrink:expr, zeroed: $zeroed:expr) => {
        #[inline]
        unsafe fn $method(
            &self,
            chunk: NonNull<u8>,
            old: Layout,
            new: Layout,
        ) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
            // SAFETY: the trait's contract.
            let chunk = unsafe { self.resize(chunk, (old, new), $is_shrink, $zeroed) };
            with_size(chunk, new).ok_or($($api)*::AllocError)
        }
    };
}

implement!(allocator_api2::alloc);
#[cfg(feature = "allocator-api2-04")]
implement!(allocator_api2_04::alloc);
#[cfg(feature = "core-allocator")]
implement!(std::alloc);
