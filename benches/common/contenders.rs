//! Each allocator under test, behind one interface that inlines away.

use std::{
    alloc::{GlobalAlloc, Layout, handle_alloc_error},
    ptr::NonNull,
};

use bump_scope::traits::BumpAllocatorTyped;
use memctx::{
    Account, AllocSet, Child, Kind, Limit, Root, Shared, allocator_api2::alloc::Allocator,
};

pub trait Arena {
    /// Whether dropping or resetting it frees its chunks. If not, a workload frees each.
    const FREES_IN_BULK: bool = true;

    fn alloc(&self, layout: Layout) -> NonNull<u8>;

    fn alloc_zeroed(&self, layout: Layout) -> NonNull<u8> {
        let chunk = self.alloc(layout);
        // SAFETY: the chunk is that long.
        unsafe { chunk.write_bytes(0, layout.size()) };
        chunk
    }

    /// # Safety
    ///
    /// `chunk` is live, from this arena, with `layout`.
    unsafe fn free(&self, _chunk: NonNull<u8>, _layout: Layout) {}

    fn reset(&mut self) {}
}

pub trait Contender {
    fn arena(&self) -> impl Arena;
}

/// The inner of two nested accounts with hard limits, which is where our side always runs.
pub fn nested_account() -> Account {
    let limit = Limit::hard(usize::MAX / 2);
    Account::new("server", limit).child("query", limit)
}

/// Contexts of one kind, each a child of one root.
pub struct Ours<K> {
    parent: Root,
    kind: K,
}

impl<K: Kind> Ours<K> {
    pub fn new(kind: K) -> Self {
        Self::under(Some(&nested_account()), kind)
    }

    pub fn under(account: Option<&Account>, kind: K) -> Self {
        let builder = Root::builder("parent", AllocSet::new());
        let builder =
            account.into_iter().fold(builder, |builder, account| builder.account(account));
        Self { parent: builder.build().unwrap(), kind }
    }
}

impl<K: Kind> Contender for Ours<K> {
    #[inline(always)]
    fn arena(&self) -> impl Arena {
        self.parent.child("work", self.kind).unwrap()
    }
}

impl<K: Kind> Arena for Child<'_, K> {
    #[inline(always)]
    fn alloc(&self, layout: Layout) -> NonNull<u8> {
        self.alloc_layout(layout)
    }

    #[inline(always)]
    fn alloc_zeroed(&self, layout: Layout) -> NonNull<u8> {
        self.allocate_zeroed(layout).unwrap().cast()
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.deallocate(chunk, layout) }
    }

    #[inline(always)]
    fn reset(&mut self) {
        Child::reset(self);
    }
}

/// One context, which every arena and every thread uses.
impl Contender for Shared {
    #[inline(always)]
    fn arena(&self) -> impl Arena {
        self.clone()
    }
}

impl Arena for Shared {
    const FREES_IN_BULK: bool = false;

    #[inline(always)]
    fn alloc(&self, layout: Layout) -> NonNull<u8> {
        self.allocate(layout).unwrap().cast()
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.deallocate(chunk, layout) }
    }
}

/// A general-purpose allocator, as a Rust program would call it.
pub struct Malloc<A>(pub A);

impl<A: GlobalAlloc> Contender for Malloc<A> {
    #[inline(always)]
    fn arena(&self) -> impl Arena {
        self
    }
}

impl<A: GlobalAlloc> Arena for &Malloc<A> {
    const FREES_IN_BULK: bool = false;

    #[inline(always)]
    fn alloc(&self, layout: Layout) -> NonNull<u8> {
        // SAFETY: no workload asks for an empty chunk.
        NonNull::new(unsafe { self.0.alloc(layout) }).unwrap_or_else(|| handle_alloc_error(layout))
    }

    #[inline(always)]
    fn alloc_zeroed(&self, layout: Layout) -> NonNull<u8> {
        // SAFETY: as above.
        NonNull::new(unsafe { self.0.alloc_zeroed(layout) }).unwrap()
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.dealloc(chunk.as_ptr(), layout) }
    }
}

pub struct Bumpalo;

impl Contender for Bumpalo {
    #[inline(always)]
    fn arena(&self) -> impl Arena {
        bumpalo::Bump::new()
    }
}

impl Arena for bumpalo::Bump {
    #[inline(always)]
    fn alloc(&self, layout: Layout) -> NonNull<u8> {
        self.alloc_layout(layout)
    }

    #[inline(always)]
    fn reset(&mut self) {
        bumpalo::Bump::reset(self);
    }
}

pub struct BumpScope;

impl Contender for BumpScope {
    #[inline(always)]
    fn arena(&self) -> impl Arena {
        <bump_scope::Bump>::new()
    }
}

impl Arena for bump_scope::Bump {
    #[inline(always)]
    fn alloc(&self, layout: Layout) -> NonNull<u8> {
        self.allocate_layout(layout)
    }

    #[inline(always)]
    fn reset(&mut self) {
        bump_scope::Bump::reset(self);
    }
}
