//! The header that every context starts with, whatever its kind.

use std::{cell::Cell, mem::ManuallyDrop, ptr::NonNull};

use super::Visit;
use crate::account::Account;

pub(crate) type ContextLink = Cell<Option<NonNull<ContextHeader>>>;

/// What tree operations need to know of a kind that they cannot name.
pub(crate) struct KindInfo {
    pub(crate) name: &'static str,
    /// [`KindState::visit_free`](super::KindState::visit_free), for a live context of this kind.
    pub(crate) visit_free: unsafe fn(NonNull<ContextHeader>, Visit<'_>) -> usize,
}

/// How a context is tied to its account and its pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tie {
    /// It owns a handle to each.
    Root,
    /// It owns an account of its own, and uses its parent's pool.
    Tracked,
    /// It uses its parent's.
    Inherited,
}

/// What linking and accounting touch.
#[repr(C)]
pub(crate) struct ContextHeader {
    pub(crate) kind: &'static KindInfo,
    pub(crate) parent: ContextLink,
    pub(crate) first_child: ContextLink,
    pub(crate) prev_sibling: ContextLink,
    pub(crate) next_sibling: ContextLink,
    /// The account of the nearest tracked context at or above this one.
    pub(crate) account: ManuallyDrop<Option<Account>>,
    pub(crate) held: Cell<usize>,
    pub(crate) tie: Tie,
}

static_assertions::const_assert!(size_of::<ContextHeader>() <= 64);
