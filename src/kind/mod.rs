//! The kinds of context: how each turns blocks into chunks.
//!
//! # Invariants
//!
//! 1. A chunk's route is a pure function of the kind's settings and its `Layout`: it is empty, or
//!    it [suits](KindState::suits) the kind, or it has a block of its own (`large`). Callers are told
//!    exactly the size that they asked for, so a chunk comes back with the layout that it has.
//! 2. Taking or returning a block can run a host's budget, which can reach the same context again.
//!    So state is in `Cell`s, is whole at each such call, and is read afresh after it.
//! 3. Chunks start and end at multiples of [`GRAIN`], so a freed one can hold a link. The exception
//!    is those that a `Bump` packs, and it has no links.

mod alloc_set;
mod attempt;
mod block;
mod branches;
mod bump;
mod class;
mod free_lists;
mod free_slots;
mod generation;
mod header;
pub(crate) mod large;
mod reserve;
mod runway;
mod slab;
mod span;
mod store;

use std::{
    alloc::Layout,
    fmt::Debug,
    panic::{RefUnwindSafe, UnwindSafe},
};

use crate::account::Denial;
pub use alloc_set::AllocSet;
pub(crate) use attempt::BlockAttempt;
pub(crate) use branches::{BranchNumber, Mark};
pub use bump::Bump;
pub(crate) use bump::SpanEnd;
pub use generation::Generation;
pub(crate) use header::{ContextHeader, KindInfo, Tie};
pub use slab::Slab;
pub(crate) use store::{BlockStore, HOME_OFFSET};

pub(crate) use self::{
    BlockAttempt as Attempt, BlockStore as Store, ContextHeader as Header, KindState as State,
    SpanEnd as End, header::ContextLink as Link,
};

const GRAIN: usize = 8;

/// Is told the address and length of each piece of free memory.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(usize, usize);

/// The block size of a [`Slab`] or [`Generation`] that is given none.
const DEFAULT_BLOCK: usize = 32 << 10;

#[inline(always)]
const fn round_to_grain(size: usize) -> usize {
    (size + GRAIN - 1) & !(GRAIN - 1)
}

/// Whether `layout` is neither empty nor beyond these bounds.
#[inline(always)]
fn is_within(layout: Layout, max_size: usize, max_align: usize) -> bool {
    layout.size().wrapping_sub(1) < max_size && layout.align() <= max_align
}

/// How a context hands out chunks: [`AllocSet`], [`Slab`], [`Generation`] or [`Bump`].
///
/// Every kind serves every layout, and any kind can be the parent or child of any other. The trait
/// is sealed. A function that works with all kinds takes `&Context<impl Kind>`:
///
/// ```
/// use memctx::{AllocSet, Bump, Context, Kind, Root};
///
/// fn intern<'a>(cx: &'a Context<impl Kind>, word: &str) -> &'a str {
///     cx.alloc_str(word)
/// }
///
/// assert_eq!(intern(&Root::new("a", AllocSet::new()), "key"), "key");
/// assert_eq!(intern(&Root::new("b", Bump::new()), "key"), "key");
/// ```
pub trait Kind:
    Sealed + Copy + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static
{
}

/// Ties a kind's settings to its working state. Outside code cannot name it.
pub trait Sealed: Sized {
    /// Named so as not to collide with an associated type of a user's own trait.
    #[doc(hidden)]
    type __State: KindState<Settings = Self>;
}

/// A context's working state. Chunks are addresses.
///
/// Every `store` argument must be the store of the context that the state is part of. Outside code
/// can get neither a state nor a store.
///
/// # Safety
///
/// A chunk that any method gives, or that `resize` resizes, fits its layout and overlaps no other
/// live chunk. It stays in a block that the store holds until it is `put` or the state is `reset`.
pub unsafe trait KindState: Sized {
    type Settings;
    const NAME: &'static str;
    /// Whether [`Self::put`] can return a block.
    const PUT_RELEASES: bool;
    /// Whether its chunks are seldom freed singly, so that freeing should be a call.
    ///
    /// Inlined, it makes a collection's destructor too large to be inlined in turn on the paths
    /// that unwind. Every collection then has to live on the stack, which slows the code around it.
    const PUT_IS_RARE: bool = false;

    fn new(settings: Self::Settings, store: &BlockStore) -> Self;

    /// Whether the kind itself serves this layout. It never serves an empty one.
    fn suits(&self, layout: Layout) -> bool;

    /// The fast path: a chunk from room that is at hand.
    ///
    /// # Safety
    ///
    /// `layout` suits.
    unsafe fn try_allocate(&self, layout: Layout) -> Option<usize>;

    /// Like [`Self::take`], for values that are not going to be resized. A kind may pack those.
    ///
    /// # Safety
    ///
    /// `layout` suits.
    #[inline(always)]
    unsafe fn try_allocate_values(&self, layout: Layout) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.try_allocate(layout) }
    }

    /// # Safety
    ///
    /// `layout` suits.
    #[inline(always)]
    unsafe fn take(&self, layout: Layout) -> Option<usize> {
        // SAFETY: the caller guarantees that `layout` suits.
        unsafe { self.try_allocate(layout) }
    }

    /// # Safety
    ///
    /// `layout` suits.
    #[inline(always)]
    unsafe fn take_for_values(&self, layout: Layout) -> Option<usize> {
        // SAFETY: the caller guarantees that `layout` suits.
        unsafe { self.try_allocate_values(layout) }
    }

    /// When `take` has failed, looks for a free chunk where that takes a search. `layout` suits.
    #[inline(always)]
    fn search(&self, _layout: Layout) -> Option<usize> {
        None
    }

    /// The slow path, for when `take` has failed.
    ///
    /// # Safety
    ///
    /// `layout` suits.
    unsafe fn refill<'s>(
        &self,
        store: &'s BlockStore,
        layout: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>>;

    /// When a new block is refused, makes room for `layout` out of a larger free chunk, for the
    /// next `refill` to use. `false` if the kind has no such chunk.
    fn cut_up_free_chunk(&self, _layout: Layout) -> bool {
        false
    }

    /// Takes a chunk back. This never charges.
    ///
    /// # Safety
    ///
    /// `chunk` is live, has `layout`, which suits, and is not used again.
    unsafe fn put(&self, store: &BlockStore, chunk: usize, layout: Layout);

    /// Gives a chunk the layout `new` where it lies, if it can.
    ///
    /// # Safety
    ///
    /// `chunk` is live and has the layout `old`. Both layouts suit, and `chunk` is aligned for
    /// `new`.
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool;

    /// Returns the kind's blocks that hold no live chunk and are only kept for later.
    fn shed(&self, store: &BlockStore);

    /// Takes back every chunk, large ones too, and releases the blocks along with `owed` bytes
    /// more.
    ///
    /// # Safety
    ///
    /// No chunk is used again, and nothing else can allocate in the context meanwhile.
    unsafe fn reset(&self, store: &BlockStore, owed: usize);

    /// Calls `visit` with the address and length of each piece of free memory that it knows of,
    /// before reading any link from that piece. Returns free bytes whose place it does not know.
    fn visit_free(&self, store: &BlockStore, visit: Visit<'_>) -> usize;
}
