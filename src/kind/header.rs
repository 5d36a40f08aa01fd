//! The header that every context starts with, whatever its kind.

use std::{cell::Cell, mem::ManuallyDrop, ptr::NonNull};

use super::Visit;
use crate::account::Account;

/// A pointer to a parent, child or sibling in the tree of contexts.
pub(crate) type ContextLink = Cell<Option<NonNull<ContextHeader>>>;

/// A kind's vtable, for code that walks the tree and does not know each context's type.
pub(crate) struct KindInfo {
    pub(crate) name: &'static str,
    /// [`KindState::visit_free`](super::KindState::visit_free), for a live context of this kind.
    pub(crate) visit_free: unsafe fn(NonNull<ContextHeader>, Visit<'_>) -> usize,
}

/// Whether a context owns its account and its pool, or borrows them from its parent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tie {
    /// The context owns a handle to its account and one to its pool.
    Root,
    /// The context has an account of its own, and uses its parent's pool.
    Tracked,
    /// The context uses its parent's account and pool.
    Inherited,
}

/// The fields that linking and accounting use. They fit in one cache line.
#[repr(C)]
pub(crate) struct ContextHeader {
    pub(crate) kind: &'static KindInfo,
    pub(crate) parent: ContextLink,
    pub(crate) first_child: ContextLink,
    pub(crate) prev_sibling: ContextLink,
    pub(crate) next_sibling: ContextLink,
    /// The account of the nearest tracked context at or above this one.
    pub(crate) account: ManuallyDrop<Option<Account>>,
    /// The bytes of all the context's blocks, including the home block.
    pub(crate) held: Cell<usize>,
    pub(crate) tie: Tie,
}

static_assertions::const_assert!(size_of::<ContextHeader>() <= 64);
