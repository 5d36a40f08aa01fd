//! The kinds of context: how each turns blocks into chunks.
//!
//! A context takes *blocks* from the pool and hands out *chunks* of them to its user. This folder
//! decides where each chunk goes, and when a block is taken or returned. The tree of contexts, the
//! typed API and the retries after a refusal are in `context`. Chunks are plain addresses here.
//!
//! # Terms
//!
//! | Term | Means |
//! |---|---|
//! | Store | The list of blocks that a context holds, with its account and its pool |
//! | Home block | A context's first block, which contains the context itself |
//! | Grain | 8 bytes, the unit of chunk sizes and addresses |
//! | Room | A range of addresses that chunks may use, or its length |
//! | Span | A bump region: unused room from which chunks are *cut* by moving one end |
//! | Runway | The span of an `AllocSet` or `Bump`, with the policy that sizes its next block |
//! | Suit | A layout suits a kind if the kind serves it from its ordinary blocks |
//! | Large chunk | A chunk that does not suit its kind, and so has a block of its own |
//! | Spare | A block that is kept empty for the next large chunk |
//! | Reserve | The empty blocks that a `Slab` or `Generation` keeps |
//! | Put, give | A chunk is *put* back when it is freed. A block is *given* back to the pool |
//! | Shed | To give back the empty blocks that are kept only for speed |
//!
//! # Files
//!
//! Start with [`KindState`] below, which every kind implements. Then read down this table. `bump`
//! is the simplest kind, and needs only the rows above it.
//!
//! | File | Holds |
//! |---|---|
//! | `header` | The fields that every context starts with |
//! | `block` | A block's header, and lists of blocks |
//! | `store` | Taking and returning blocks, and charging the account for them |
//! | `attempt` | What a request for a block remembers between retries |
//! | `span`, `runway` | The bump region, and the growth of block sizes |
//! | `branches`, `bump` | [`Bump`], and the blocks of it that can be rewound |
//! | `class`, `free_lists`, `alloc_set` | [`AllocSet`], its size classes and its free lists |
//! | `reserve`, `generation` | [`Generation`], and the empty blocks that it and `Slab` keep |
//! | `free_slots`, `slab` | [`Slab`] and its free lists |
//! | `large` | Large chunks, for every kind |
//!
//! # The path of one allocation
//!
//! 1. The context asks whether the layout [suits](KindState::suits). If not, `large` serves it.
//! 2. [`KindState::try_allocate`] pops a free list or cuts from a span. Most calls end here.
//! 3. [`KindState::search`] looks through free chunks that the fast path does not see.
//! 4. [`KindState::refill`] gets more room, usually from [`BlockStore::take_block`], which charges
//!    the account and then takes a block from the pool.
//! 5. If the block is denied, the context gives up spare memory by the rule in `spare`, and calls
//!    `refill` again. It may ask for a smaller block ([`BlockAttempt::reduce`]), have a free chunk
//!    [cut up](KindState::cut_up_free_chunk), or have empty blocks [shed](KindState::shed).
//!
//! # Invariants
//!
//! 1. Where a chunk comes from depends only on the kind's settings and the chunk's `Layout`: the
//!    chunk is empty, or it [suits](KindState::suits) the kind, or it is large. Callers are told
//!    exactly the size that they asked for. So a chunk is freed with the layout that it has, and
//!    needs no header to say where it came from.
//! 2. Taking or returning a block can call a host's `Budget` or a waker, which are user code and
//!    can use the same context again. So all state is in `Cell`s, is consistent at each such call,
//!    and is read again after the call.
//! 3. Chunks start and end at multiples of [`GRAIN`], so a freed chunk can hold a link. The
//!    exception is the chunks that a `Bump` packs, and a `Bump` stores no links.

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
pub(crate) use header::{ContextHeader, ContextLink, KindInfo, Tie};
pub use slab::Slab;
pub(crate) use store::{BlockStore, HOME_OFFSET};

/// The unit of chunk sizes and addresses. It is the least that holds a link on a 64-bit target, and
/// a larger unit would waste more on rounding.
pub(crate) const GRAIN: usize = 8;

/// A callback that gets the address and length of each piece of free memory.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(usize, usize);

/// The default block size of a [`Slab`] or [`Generation`]. Larger blocks mean fewer calls to the
/// pool, but one live chunk then keeps more memory held.
const DEFAULT_BLOCK: usize = 32 << 10;

#[inline(always)]
const fn round_to_grain(size: usize) -> usize {
    (size + GRAIN - 1) & !(GRAIN - 1)
}

/// Whether `layout` is not empty, and is within both bounds. A size of 0 wraps around, so one
/// comparison tests both ends.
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

/// The working state of a context of one kind. Chunks are passed as addresses.
///
/// Every `store` argument must be the store of the context that the state is part of. Outside code
/// can get neither a state nor a store.
///
/// # Safety
///
/// Every chunk that a method returns, or that `resize` resizes, must fit its layout and overlap no
/// other live chunk. It must stay in a block that the store holds until it is `put` or the state is
/// `reset`.
pub unsafe trait KindState: Sized {
    /// The public type that configures the kind, such as [`Slab`].
    type Settings;
    const NAME: &'static str;
    /// Whether [`Self::put`] can return a block to the pool, and so release bytes from the account.
    const PUT_RELEASES: bool;
    /// Whether the kind's chunks are seldom freed singly, so that freeing should not be inlined.
    ///
    /// Inlined freeing makes a collection's destructor too large to be inlined in turn on the paths
    /// that unwind. Every collection then has to live on the stack instead of in registers, which
    /// slows the code around it.
    const PUT_IS_RARE: bool = false;

    fn new(settings: Self::Settings, store: &BlockStore) -> Self;

    /// Whether the kind itself serves this layout. It never serves an empty one.
    fn suits(&self, layout: Layout) -> bool;

    /// The fast path: returns a chunk if the kind has one ready, and never takes a block.
    ///
    /// # Safety
    ///
    /// `layout` suits.
    unsafe fn try_allocate(&self, layout: Layout) -> Option<usize>;

    /// Like [`Self::try_allocate`], for values that will not be resized. A kind may pack such
    /// values more tightly.
    ///
    /// # Safety
    ///
    /// `layout` suits.
    #[inline(always)]
    unsafe fn try_allocate_values(&self, layout: Layout) -> Option<usize> {
        // SAFETY: the caller guarantees that `layout` suits.
        unsafe { self.try_allocate(layout) }
    }

    /// After `try_allocate` has failed, looks among the free chunks that are too slow for the fast
    /// path to search. `layout` must suit.
    #[inline(always)]
    fn search(&self, _layout: Layout) -> Option<usize> {
        None
    }

    /// The slow path, for when `try_allocate` has failed. It takes a new block if it needs one.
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

    /// Frees a chunk. This never charges the account.
    ///
    /// # Safety
    ///
    /// `chunk` is live, has `layout`, which suits, and is not used again.
    unsafe fn put(&self, store: &BlockStore, chunk: usize, layout: Layout);

    /// Resizes a chunk in place, and returns whether that was possible.
    ///
    /// # Safety
    ///
    /// `chunk` is live and has the layout `old`. Both layouts suit, and `chunk` is aligned for
    /// `new`.
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool;

    /// Returns the kind's blocks that hold no live chunk and are only kept for later.
    fn shed(&self, store: &BlockStore);

    /// Frees every chunk, large ones too, and returns the blocks that the kind does not keep. The
    /// account is released once, for those blocks plus `owed`, which is the bytes of the context's
    /// deleted descendants that are still charged to it.
    ///
    /// # Safety
    ///
    /// No chunk is used again, and nothing else can allocate in the context meanwhile.
    unsafe fn reset(&self, store: &BlockStore, owed: usize);

    /// Calls `visit` with the address and length of each piece of free memory that the kind knows
    /// of. The call comes before any link is read from that piece, so that a checker can catch a
    /// damaged link. Returns the number of further free bytes, whose addresses were not visited.
    fn visit_free(&self, store: &BlockStore, visit: Visit<'_>) -> usize;
}
