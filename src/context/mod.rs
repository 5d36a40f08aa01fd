//! The context tree, and the handles that own it.
//!
//! # Invariants
//!
//! 1. A context lives at the start of its home block. Links and handles are raw pointers made from
//!    the block's address, never from a `&self`, and nobody ever has a `&mut Context`.
//! 2. Chunks are taken back in bulk only through `&mut` to, or the drop of, the handle that owns
//!    the context or an ancestor. Every chunk and every handle to a descendant borrows that handle,
//!    and nothing yields a descendant from a `&Context`. The one exception is `try_branch`.
//! 3. A whole tree is used by one thread at a time: only a root can be sent, and only unborrowed.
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
