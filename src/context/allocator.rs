//! The `Allocator` traits, implemented for every handle.
//!
//! There are up to three such traits, depending on the features: those of allocator-api2 0.2 and
//! 0.4, and the standard library's. One macro implements each by forwarding to [`AllocatorCore`].

use std::{alloc::Layout, ptr::NonNull};

use super::{
    Arena, Branch, Child, Context, Overdraft, Root, Shared,
    handle::{AllocatorCore, ContextHandle},
};
use crate::Kind;

/// Implements [`ContextHandle`] for types that dereference to their context.
macro_rules! handle_by_deref {
    ($($handle:ty),*) => {$(
        impl<K: Kind> ContextHandle for $handle {
            type Kind = K;

            #[inline(always)]
            fn with_context<R>(&self, action: impl FnOnce(&Context<K>) -> R) -> R {
                action(self)
            }
        }
    )*};
}

handle_by_deref!(&Context<K>, &Root<K>, &Child<'_, K>, Arena<'_, K>);

#[inline(always)]
fn with_size(chunk: Option<NonNull<u8>>, layout: Layout) -> Option<NonNull<[u8]>> {
    Some(NonNull::slice_from_raw_parts(chunk?, layout.size()))
}

/// Implements the `Allocator` trait of the module `$api` for every handle.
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
        // SAFETY: Chunks stay valid until the context is reset or dropped, or their branch is
        // rewound. By invariant 2 of `context` and invariant 2 of `branch`, none of those can
        // happen while a handle that borrows the context exists. A `Shared` owns its tree instead,
        // and resets it only through `&mut` to its only clone, when no collection can have it. The
        // size returned is the size asked for, so the only layout that fits a chunk is the one that
        // it has. Nothing here unwinds (invariant 4 of `context`).
        unsafe impl<$($generics)*> $($api)*::Allocator for $handle {
            #[inline(always)]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                with_size(self.new_chunk(layout, false), layout).ok_or($($api)*::AllocError)
            }

            #[inline]
            fn allocate_zeroed(
                &self,
                layout: Layout,
            ) -> Result<NonNull<[u8]>, $($api)*::AllocError> {
                with_size(self.new_chunk(layout, true), layout).ok_or($($api)*::AllocError)
            }

            #[inline(always)]
            unsafe fn deallocate(&self, chunk: NonNull<u8>, layout: Layout) {
                // SAFETY: The trait requires a live chunk of this allocator that `layout` fits, and
                // only the layout that a chunk has fits it.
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
            // SAFETY: The trait requires a live chunk of this allocator that `old` fits, and a
            // `new` whose size is on the side of `old` that `is_shrink` says.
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
