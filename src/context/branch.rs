//! Backtracking in a `Bump`.
//!
//! `try_branch` opens a branch and runs a closure on it. If the closure fails, the branch is
//! *rewound*: everything allocated through it is freed. `kind::branches` keeps the blocks, and this
//! file makes sure that no reference outlives a rewind.
//!
//! Branches are numbered from 1 in the order in which they open, and the default number, 0, stands
//! for the context itself. A number is *current* if it belongs to the innermost open branch, or to
//! a branch that has succeeded inside that one. While no branch is open, every number is current. A
//! handle whose number is not current allocates from the context's ordinary blocks, which are never
//! rewound.
//!
//! # Invariants
//!
//! 1. The closure of a branch is generic over the lifetime of the branch's chunks, and its error
//!    type is not. So unless it returns `Ok`, no such chunk and no copy of the handle outlives it.
//! 2. The lifetime `'a` of a `Branch<'a, '_>` ends before the rewind of any branch whose number is
//!    at most the handle's own. For the handle's own branch, this is invariant 1. For the branches
//!    around it, it holds because a handle with a new number is made only from a handle whose
//!    number is current. That number is at least the number of every open branch, so the old
//!    handle's lifetime ends before any of their rewinds, and the new handle lasts no longer than
//!    the old one.
//! 3. A chunk of a branch is never large. The kind cuts it from a block even if its layout does not
//!    suit a `Bump`, so `kind::large` never sees it.

use std::{alloc::Layout, fmt, hint, marker::PhantomData, ptr::NonNull};

use super::{
    Context, Family,
    chunks::{bytes_to_zero, copy_contents},
    handle::AllocatorCore,
    misuse,
};
use crate::{
    Bump, OutOfMemory,
    account::Mode,
    kind::{BranchNumber, Mark, SpanEnd},
};

/// Allocates for one alternative of a parser, in memory that is given back if the alternative
/// fails.
///
/// [`Context::try_branch`] makes one. It is `Copy`, it has the `alloc` methods of a [`Context`],
/// and it is an `Allocator` for collections. Its chunks last for `'a`. The second lifetime only
/// tells the compiler that what was allocated before the branch lasts at least as long, so
/// functions take a `Branch<'a, '_>`.
///
/// The branches of a context share a separate set of blocks, which count in its
/// [`held`](Context::held) and are all returned at a reset. No chunk of a branch has a block to
/// itself, so the buffers that a large `Vec` outgrows stay allocated.
///
/// ```
/// use memctx::{Branch, Bump, Family, Root, allocator_api2::alloc::Allocator};
///
/// // This names what a branch returns, for any lifetime.
/// struct Numbers;
/// impl Family for Numbers {
///     type Of<'a, A: Allocator + Copy + 'a> = &'a [u32];
/// }
///
/// fn numbers<'a>(cx: Branch<'a, '_>, text: &str, separator: char) -> Result<&'a [u32], ()> {
///     let mut numbers = memctx::collections::Vec::new_in(cx);
///     for word in text.split(separator) {
///         numbers.push(word.parse().map_err(drop)?);
///     }
///     Ok(numbers.leak())
/// }
///
/// let cx = Root::new("parser", Bump::new());
/// let text = "1,2,3;4";
/// assert!(cx.try_branch::<Numbers, _>(|cx| numbers(cx, text, ',')).is_err());
/// assert_eq!(cx.held(), 512); // all of it is given back
///
/// let kept = cx.try_branch::<Numbers, _>(|cx| numbers(cx, &text[4..], ';'));
/// assert_eq!(kept, Ok(&[3, 4][..]));
/// ```
#[derive(Clone, Copy)]
pub struct Branch<'a, 'outer: 'a> {
    context: &'a Context<Bump>,
    number: BranchNumber,
    outer: PhantomData<&'outer ()>,
}

/// What a branch returns when it succeeds.
type Kept<'a, F> = <F as Family>::Of<'a, Branch<'a, 'a>>;

impl Context<Bump> {
    /// Runs `attempt` on a new [`Branch`]. If that returns `Ok`, all that it has allocated stays.
    /// If it returns `Err` or panics, the memory is given back.
    ///
    /// `F` names the type of the `Ok` value, which may borrow from the branch and from anything
    /// that was there before. Nothing else that borrows from the branch can leave `attempt`. See
    /// [`Branch`] for an example.
    ///
    /// The context can still be used meanwhile, and no branch gives back what is allocated through
    /// it. That includes a call of this method inside a branch: to nest, use
    /// [`Branch::try_branch`].
    ///
    /// # Errors
    ///
    /// What `attempt` returns. Opening a branch allocates nothing.
    #[inline]
    pub fn try_branch<'a, F: Family, E>(
        &'a self,
        attempt: impl for<'b> FnOnce(Branch<'b, 'a>) -> Result<Kept<'b, F>, E>,
    ) -> Result<Kept<'a, F>, E> {
        let outside = Branch { context: self, number: BranchNumber::default(), outer: PhantomData };
        outside.try_branch::<F, E>(attempt)
    }
}

impl<'a> Branch<'a, '_> {
    /// Runs `attempt` on a branch inside this one, as [`Context::try_branch`] does. What the inner
    /// branch keeps is still given back if this outer one fails.
    ///
    /// While the inner branch is open, use its handle. The outer handle works too, but whatever is
    /// allocated through it meanwhile stays until the context is reset. That is so even for a
    /// `try_branch` on the outer handle that fails.
    ///
    /// # Errors
    ///
    /// What `attempt` returns.
    #[inline]
    pub fn try_branch<F: Family, E>(
        &self,
        attempt: impl for<'b> FnOnce(Branch<'b, 'a>) -> Result<Kept<'b, F>, E>,
    ) -> Result<Kept<'a, F>, E> {
        let context = self.context;
        let inner = |number| Branch { context, number, outer: PhantomData };
        let Some(mark) = context.state().branches().open(self.number) else {
            // A branch inside this one is open, and the result has to outlive a rewind of that
            // branch. So no new branch opens, and a failure frees nothing.
            return attempt(inner(self.number));
        };
        let mut open = OpenBranch { context, mark, has_succeeded: false };
        let outcome = attempt(inner(open.mark.branch));
        open.has_succeeded = outcome.is_ok();
        outcome
    }

    /// The context that the branch allocates in. No branch gives back what is allocated directly
    /// through the context.
    #[inline]
    pub fn context(&self) -> &'a Context<Bump> {
        self.context
    }

    /// Allocates a chunk for values that will not be resized. Such chunks may be packed more
    /// tightly than others.
    #[inline(always)]
    pub(super) fn allocate_for_values(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        self.allocate_chunk(layout, SpanEnd::for_values(layout), false)
            .ok_or_else(|| self.context.refusal_error())
    }

    /// Allocates a chunk from the given `end` of the block's unused room. Buffers go at the front,
    /// where the newest can grow in place, and values of a small alignment are packed at the back.
    /// On failure, the refusal is recorded in the context.
    #[inline(always)]
    fn allocate_chunk(&self, layout: Layout, end: SpanEnd, zeroed: bool) -> Option<NonNull<u8>> {
        let chunk = self.allocate_real_chunk(layout, end, zeroed)?;
        Some(self.context.node.stand_ins.create(chunk, layout, zeroed))
    }

    #[inline(always)]
    fn allocate_real_chunk(
        &self,
        layout: Layout,
        end: SpanEnd,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        if layout.size() == 0 {
            return Some(layout.dangling_ptr());
        }
        let chunk =
            self.context.state().try_allocate_for(self.number, layout, end).or_else(|| {
                hint::cold_path();
                self.allocate_from_new_block(layout)
            })?;
        // SAFETY: The kind has just allocated the chunk for `layout`.
        Some(unsafe { self.context.hand_out(chunk, layout, bytes_to_zero(layout, zeroed)) })
    }

    #[inline(never)]
    fn allocate_from_new_block(self, layout: Layout) -> Option<usize> {
        let cx = self.context;
        cx.obtain_or_record_refusal(layout, Mode::Strict, |attempt| {
            cx.state().refill_for(self.number, cx.store(), layout, attempt)
        })
    }

    /// Frees a real chunk. This is never inlined, for the reason that `KindState::PUT_IS_RARE`
    /// gives.
    ///
    /// # Safety
    ///
    /// `chunk` is a live real chunk of this branch, has `layout`, and is not used again.
    #[inline(never)]
    unsafe fn free_real_chunk(self, chunk: usize, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: The caller guarantees that the chunk is live, has `layout` and is not used
            // again. By invariant 3 it is never large, so the kind frees it.
            unsafe {
                self.context.mark_freed(chunk, layout);
                self.context.state().put_for(self.number, chunk, layout);
            }
        }
    }

    /// Resizes a real chunk in place if possible, and otherwise moves it to a new one.
    ///
    /// # Safety
    ///
    /// `chunk` is a live real chunk of this branch and has the layout `old`. If this succeeds, only
    /// the returned pointer is used afterwards.
    #[inline(always)]
    unsafe fn resize_real_chunk(
        &self,
        chunk: usize,
        (old, new): (Layout, Layout),
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let cx = self.context;
        #[cfg(feature = "checks")]
        cx.node.live_chunks.assert_live(cx.name(), chunk, old);
        let may_stay = old.size() > 0 && new.size() > 0 && chunk & (new.align() - 1) == 0;
        // SAFETY: The caller guarantees that the chunk is live with the layout `old`, and by
        // invariant 3 it is never large. `may_stay` checks the sizes and the alignment for a resize
        // in place. The copy is between two live chunks, and is no longer than either.
        unsafe {
            if may_stay && cx.state().resize_for(self.number, chunk, old, new) {
                return Some(cx.finish_resize(chunk, chunk, old, new, bytes_to_zero(new, zeroed)));
            }
            let moved = self.allocate_real_chunk(new, SpanEnd::Front, zeroed)?;
            copy_contents(chunk, moved, old.size().min(new.size()));
            self.free_real_chunk(chunk, old);
            Some(moved)
        }
    }
}

impl AllocatorCore for Branch<'_, '_> {
    #[inline(always)]
    fn new_chunk(&self, layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
        self.context.remember_if_refused(self.allocate_chunk(layout, SpanEnd::Front, zeroed))
    }

    #[inline(always)]
    unsafe fn free(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: The caller guarantees that the chunk is live in this branch, has `layout` and is
        // not used again. The same then holds for the real chunk behind it.
        unsafe {
            let chunk = self.context.node.stand_ins.free(self.context.name(), chunk, layout);
            self.free_real_chunk(chunk, layout);
        }
    }

    #[inline]
    unsafe fn resize(
        &self,
        chunk: NonNull<u8>,
        layouts: (Layout, Layout),
        _: bool,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        // `is_shrink` is ignored. A chunk of a branch shrinks in place, so no limit can refuse a
        // shrink unless the new layout needs an alignment that the chunk does not have.
        let cx = self.context;
        // SAFETY: The caller guarantees that the chunk is live in this branch with the first
        // layout. `stand_ins` passes the real chunk behind it to the closure.
        cx.remember_if_refused(unsafe {
            let resize = |chunk| self.resize_real_chunk(chunk, layouts, zeroed);
            cx.node.stand_ins.resize(cx.name(), chunk, layouts, zeroed, resize)
        })
    }
}

impl fmt::Debug for Branch<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Branch").field(self.context).finish()
    }
}

/// Closes a branch when dropped, and first rewinds it unless it has succeeded.
struct OpenBranch<'a> {
    context: &'a Context<Bump>,
    mark: Mark,
    has_succeeded: bool,
}

impl Drop for OpenBranch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let (cx, branches) = (self.context, self.context.state().branches());
        // Branches close in the reverse order of opening, unless a stackful coroutine was suspended
        // inside an inner branch.
        if !branches.is_innermost(&self.mark) {
            misuse::abort(cx.name(), format_args!("a branch has ended before one inside it"));
        }
        if !self.has_succeeded {
            // SAFETY: The branch is the innermost, as checked above. It has failed, so by
            // invariants 1 and 2 neither its chunks nor its handles are used again.
            unsafe { branches.rewind(cx.store(), &self.mark, |room| cx.node.end_chunks(room)) };
        }
        branches.close(&self.mark);
    }
}
