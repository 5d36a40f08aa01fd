//! The tree of contexts, and the handles that own it.
//!
//! A [`Context`] hands out *chunks* to its user. Its [kind](crate::Kind) cuts the chunks from
//! *blocks*, which the context takes from a pool and charges to an account. This folder has
//! everything that is the same for all kinds: the tree, the public allocation methods, and the
//! retries after a block is denied.
//!
//! # Terms
//!
//! - The *home block* is a context's first block, of `MIN_BLOCK` (512) bytes. The context itself is
//!   stored at its start.
//! - A context *holds* its blocks. When it *returns* one to the pool, it *releases* that many bytes
//!   from its account.
//! - A *spare* block is an empty one that a context keeps for later chunks.
//! - A context is *tracked* if it has an account of its own. Any other child charges the same
//!   account as its parent.
//! - A *handle* is a value through which a context is reached. [`Root`] and [`Child`] are the
//!   *owning* handles: only they can reset a context, and dropping one deletes its context.
//! - A *cleanup* is user code that runs when its context is reset or deleted.
//! - A context's *dependants* are its descendants and its cleanups.
//! - A layout *suits* a kind if the kind cuts such chunks itself. Any other chunk that is not empty
//!   is *large*, and has a block of its own.
//! - A *denial* is the failure of one try for a block. It becomes a *refusal*, which the user sees,
//!   when no retry is left.
//! - A *holder* is user code that has memory charged to an account. It *spills* by freeing some of
//!   that memory, for example by writing its data to disk. A `SpillFlag` tells it when to do so.
//! - A *stand-in* is what the user gets in place of the *real chunk* under AddressSanitizer. In
//!   other builds the user gets the real chunk.
//! - *Metering* charges an account for what the global allocator gives out. This folder allocates
//!   its own bookkeeping inside `meter::pause`, so that no account is charged for it.
//!
//! # Files
//!
//! Each file imports only from those listed before it. On a first reading, take `node`, `root`,
//! `child`, `tree` and `chunks`, in that order.
//!
//! | File | Purpose |
//! |---|---|
//! | `misuse` | Ends the process for a misuse that cannot be returned as an error |
//! | `lock` | The lock of a [`Shared`] |
//! | `vec_ext`, `format` | Fallible appends to a vector, and the buffer of `alloc_fmt` |
//! | `family` | [`Family`], which names borrowed data for `owned` and `branch` |
//! | `retry` | Retries a denied request for a block |
//! | `cleanup_list` | Stores cleanups and runs them |
//! | `live_chunks` | The record of live chunks that the `checks` feature keeps |
//! | `quarantine`, `no_quarantine` | Stand-ins, and the no-op version for ordinary builds |
//! | `node` | [`Context`] itself: its fields and accessors |
//! | `chunks` | Allocates, frees and resizes chunks |
//! | `tree` | Creates, links, resets and deletes contexts |
//! | `handle` | The traits that let all handles share one allocator, and [`Overdraft`] |
//! | `root`, `child` | The owning handles |
//! | `shared`, `owned` | A root behind a lock, and a root with data that borrows from it |
//! | `branch` | Backtracking in a `Bump` |
//! | `allocator` | The `Allocator` traits, for every handle |
//! | `typed`, `cleanup` | The `alloc` methods, and the methods that register cleanups |
//! | `snapshot`, `verify` | Reports on a tree, and the consistency check of `checks` |
//!
//! # The path of an allocation
//!
//! 1. A collection calls `Allocator::allocate` on a handle (`allocator`). The handle finds its
//!    context (`handle`) and calls `allocate_chunk` (`chunks`).
//! 2. `try_kind_fast_path` asks the kind for a chunk. Most allocations end here.
//! 3. `allocate_slow` looks further in the blocks that the context holds: it has the kind search
//!    its free chunks, or reuses a spare block for a large chunk.
//! 4. `allocate_from_new_block` has the kind, or `kind::large`, charge the account and take a block
//!    from the pool.
//! 5. If that is denied, `retry` tries a smaller block, then cuts up a larger free chunk, then
//!    releases the context's empty blocks and starts again.
//! 6. If all of that fails, the refusal is announced, which asks holders to spill. It is recorded
//!    in the context and for the thread, because `AllocError` cannot carry a reason.
//!
//! # Invariants
//!
//! Safety comments cite these as "invariant 2 of `context`". A bare "invariant 2" refers to the
//! list at the top of the comment's own file.
//!
//! 1. A context lives at the start of its home block, and never moves. Links and owning handles are
//!    raw pointers made from the block's address, so they are valid for the whole block and are not
//!    tied to any borrow. Nobody ever has a `&mut Context`.
//! 2. Chunks are freed in bulk only through `&mut` to, or the drop of, the handle that owns the
//!    context or an ancestor. Every chunk and every handle to a descendant borrows that handle, and
//!    no method yields an existing descendant from a `&Context`. The one exception is `try_branch`,
//!    which frees the chunks of a failed branch under the invariants of `branch`.
//! 3. A whole tree is used by one thread at a time: only a root can be sent, and only while nothing
//!    borrows it.
//! 4. No `Allocator` method unwinds.

mod allocator;
mod branch;
mod child;
mod chunks;
mod cleanup;
mod cleanup_list;
mod family;
mod format;
mod handle;
#[cfg(feature = "checks")]
mod live_chunks;
mod lock;
mod misuse;
mod node;
mod owned;
#[cfg_attr(not(memctx_asan), path = "no_quarantine.rs")]
mod quarantine;
mod retry;
mod root;
mod shared;
mod snapshot;
mod tree;
mod typed;
mod vec_ext;
#[cfg(feature = "checks")]
mod verify;

pub use branch::Branch;
pub use child::Child;
pub use family::Family;
pub use handle::Overdraft;
pub use node::Context;
pub use owned::{Arena, Owned};
pub use root::{Root, RootBuilder};
pub use shared::Shared;
pub use vec_ext::VecExt;
