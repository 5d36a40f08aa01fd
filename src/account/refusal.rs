//! The record of a failed request, from which `error` builds the public error.

use std::sync::Weak;

use super::node::AccountNode;
use crate::name::Name;

/// Why a request for memory failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// An account's hard limit refused it.
    Limit,
    /// The [`Budget`](crate::Budget) that an account draws on refused it.
    Budget,
    /// The [pool's limit](crate::Pool::set_limit) refused it.
    PoolLimit,
    /// The operating system or the global allocator refused it.
    System,
    /// Its size cannot be represented.
    Overflow,
    /// A test [asked for it to fail](crate::Account::fail_nth_request).
    Injected,
    /// A collection's error was converted after its details were gone: on another thread, or after
    /// a later refusal. [`Context::last_refusal`](crate::Context::last_refusal) may still know.
    Unknown,
    /// It [waited](crate::Account::reserve_timeout) for room until its time was up.
    Timeout,
}

/// An [`OutOfMemory`](crate::OutOfMemory) without its requester: what a context remembers.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub(super) reason: Reason,
    pub(super) requested: usize,
    /// The bytes that were to be charged. Rounding up to blocks can make this more than
    /// `requested`.
    pub(super) charge: usize,
    /// The account that refused. The reference is weak, so that an error kept for a log does not
    /// keep the node and its ancestors alive. The name is kept beside it to outlast the node.
    pub(super) account: Option<(Weak<AccountNode>, Name)>,
    pub(super) used: usize,
    pub(super) limit: usize,
}

impl Refusal {
    pub(crate) fn new(reason: Reason) -> Self {
        Self { reason, requested: 0, charge: 0, account: None, used: 0, limit: usize::MAX }
    }

    /// A refusal by `account`, with its total and its hard limit at the time.
    pub(super) fn by(account: &AccountNode, reason: Reason, used: usize, limit: usize) -> Self {
        let account = Some((account.this.clone(), account.name.clone()));
        Self { account, used, limit, ..Self::new(reason) }
    }

    /// Fills in the size of the request, and the size of the charge that it needed.
    pub(super) fn of(self, requested: usize, charge: usize) -> Self {
        Self { requested, charge, ..self }
    }
}
