//! The `Allocator` traits, each implemented for every handle from one body.

use std::{alloc::Layout, ptr::NonNull};

use super::{Arena, Child, Context, Root, Shared};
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

/// Runs a request for a chunk of `layout`, and if it fails leaves the reason where `?` finds it.
#[inline(always)]
fn request<H: Handle>(
    handle: &H,
    layout: Layout,
    shortcut: impl FnOnce(&Context<H::Kind>) -> Option<NonNull<u8>>,
    action: impl FnOnce(&Context<H::Kind>, Mode) -> Option<NonNull<u8>>,
) -> Option<NonNull<[u8]>> {
    #[cold]
    fn remember_refusal(context: &Context<impl Kind>) {
        context.refusal().remember();
    }
    let chunk = handle.enter_with_shortcut(
        |context| shortcut(context).map(Some),
        |context| {
            let chunk = action(context, H::MODE);
            if chunk.is_none() {
                remember_refusal(context);
            }
            chunk
        },
    );
    Some(NonNull::slice_from_raw_parts(chunk?, layout.size()))
}

#[inline(always)]
fn allocate(handle: &impl Handle, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
    request(
        handle,
        layout,
        |cx| cx.allocate_at_hand(layout, zeroed),
        |cx, mode| cx.allocate_chunk(layout, mode, zeroed),
    )
}

macro_rules! implement {
    ($($api:ident)::+) => {
        implement! {
            @each [$($api)::+]
            &Context<K>, &Root<K>, &Child<'_, K>, Arena<'_, K>, Shared<K>,
            Overdraft<&Context<K>>, Overdraft<Arena<'_, K>>, Overdraft<Shared<K>>
        }
    };
    (@each $api:tt $($handle:ty),*) => { $(implement!(@one $api $handle);)* };
    (@one [$($api:tt)*] $handle:ty) => {
        // SAFETY: chunks stay valid until the context is reset or dropped, which cannot happen while
        // this handle or a clone of it exists. The size returned is the size asked for, so the only
        // layout that fits a chunk is the one that it has. Nothing here unwinds.
        unsafe impl<K: Kind> $($api)*::Allocator for $handle {
            #[inline(always)]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                allocate(self, layout, false).ok_or($($api)*::AllocError)
            }

            #[inline]
            fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                allocate(self, layout, true).ok_or($($api)*::AllocError)
            }

            #[inline(always)]
            unsafe fn deallocate(&self, chunk: NonNull<u8>, layout: Layout) {
                // SAFETY: the trait's contract.
                let free = |cx: &Context<K>| unsafe { cx.free_chunk(chunk, layout) };
                self.enter_with_shortcut(|cx| cx.frees_in_place(layout).then(|| free(cx)), free)
            }

            implement!(@resize [$($api)*] grow, |mode| mode, false);
            implement!(@resize [$($api)*] grow_zeroed, |mode| mode, true);
            // `shrink_to_fit` aborts if it is refused.
            implement!(@resize [$($api)*] shrink, |_| Mode::Overdraft, false);
        }
    };
    (@resize [$($api:tt)*] $method:ident, $mode:expr, $zeroed:expr) => {
        #[inline]
        unsafe fn $method(
            &self,
            chunk: NonNull<u8>,
            old: Layout,
            new: Layout,
        ) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
            let choose: fn(Mode) -> Mode = $mode;
            // SAFETY: the trait's contract.
            let resize = |cx: &Context<K>, mode| unsafe { cx.resize_chunk(chunk, old, new, choose(mode), $zeroed) };
            request(self, new, |_| None, resize).ok_or($($api)*::AllocError)
        }
    };
}

implement!(allocator_api2::alloc);
#[cfg(feature = "allocator-api2-04")]
implement!(allocator_api2_04::alloc);
#[cfg(feature = "core-allocator")]
implement!(std::alloc);
