//! The atomic types, which loom replaces with its own in its models.
//!
//! `sync` re-exports them. They have a module of their own because `meter` needs them, and `sync`
//! needs `meter`.
#![forbid(unsafe_code)]

#[cfg(memctx_loom)]
pub(crate) use loom::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence,
};
#[cfg(not(memctx_loom))]
pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence,
};

/// Call this between a `SeqCst` write and a `SeqCst` read of another atomic, where the read must
/// not be reordered before the write.
///
/// `SeqCst` orders the two already, so in a normal build this does nothing. But loom treats
/// `SeqCst` accesses as `AcqRel`, and needs a fence to model the ordering.
#[inline(always)]
pub(crate) fn store_load_fence() {
    #[cfg(memctx_loom)]
    fence(Ordering::SeqCst);
}
