//! The account tree: totals, limits and cooperation between holders.
#![forbid(unsafe_code)]

mod charge;
mod denial;
mod error;
mod fault;
mod floor;
mod host;
mod lease;
mod limit;
mod metering;
mod mode;
mod node;
mod reader;
mod refusal;
mod reservation;
mod routine;
mod slot_map;
mod snapshot;
mod spill;
#[cfg(feature = "system-memory")]
mod system;
mod total;
mod transfer;
mod wait;

use std::{borrow::Cow, fmt, sync::Arc};

use crate::{
    name::Name,
    sync::Ordering::{Relaxed, SeqCst},
};
pub(crate) use mode::Mode;
pub(crate) use denial::Denial;
pub use error::OutOfMemory;
pub(crate) use error::or_panic;
pub use refusal::Reason;
pub(crate) use refusal::Refusal;
pub use fault::Fault;
pub use host::Budget;
pub use limit::Limit;
pub use node::Account;
use node::AccountNode;
pub use reader::CheckedReader;
pub use reservation::Reservation;
pub(crate) use spill::Occasion;
pub use spill::SpillFlag;
#[cfg(feature = "aggregate")]
pub(crate) use wait::PATIENCE;

impl Account {
    /// Creates the top of a tree.
    pub fn new(name: impl Into<Cow<'static, str>>, limit: Limit) -> Self {
        Self::create(Name::new(name), limit, None)
    }

    /// Creates the top of a tree whose every charge is also drawn from `host`.
    ///
    /// This lets one operator use contexts inside an engine that has a budget of its own.
    pub fn drawing_on(name: impl Into<Cow<'static, str>>, limit: Limit, host: impl Budget) -> Self {
        let mut node = AccountNode::new(Name::new(name), limit);
        node.host = Some(host::HostBudget::new(host));
        node.attach(None)
    }

    /// Creates an account below this one.
    pub fn child(&self, name: impl Into<Cow<'static, str>>, limit: Limit) -> Self {
        Self::create(Name::new(name), limit, Some(self))
    }

    pub(crate) fn create(name: Name, limit: Limit, parent: Option<&Self>) -> Self {
        AccountNode::new(name, limit).attach(parent)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.node().name
    }

    /// The account above it.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// Bytes charged to it and its descendants. This takes constant time, and no lock.
    #[inline]
    pub fn used(&self) -> usize {
        self.node().used()
    }

    /// The highest that [`used`](Self::used) has been.
    pub fn peak(&self) -> usize {
        self.node().peak()
    }

    /// How many requests its hard limit or its [`Budget`] has refused.
    ///
    /// A request that waits counts only if it fails in the end.
    pub fn refusals(&self) -> u64 {
        self.node().refusals.load(Relaxed) as u64
    }

    /// Its own limits.
    pub fn limit(&self) -> Limit {
        self.node().limit()
    }

    /// Changes its limits.
    ///
    /// Nothing is taken away. If it is past the new hard limit, strict requests for blocks fail
    /// until enough is released; past either limit, the largest spillable holders are asked to
    /// spill. Requests that wait are served if they fit now, and fail if they no longer ever could.
    pub fn set_limit(&self, limit: Limit) {
        let node = self.node();
        let old_hard = node.hard.swap(limit.hard, SeqCst);
        node.soft.store(limit.soft, SeqCst);
        node.reset_alarm();
        node.ask_if_past_limit(Occasion::NewLimit);
        if limit.hard < old_hard {
            node.reconsider_waiters(limit.hard);
        }
        node.serve_waiters();
    }

    /// Whether it is past its own soft limit.
    #[inline]
    pub fn is_over_soft_limit(&self) -> bool {
        self.used() > self.node().soft.load(Relaxed)
    }

    /// The largest request that every hard limit above it would let through now.
    ///
    /// Other threads can change this at any moment, and a [`Budget`] is not asked. What other
    /// accounts have [leased](Self::set_lease) counts as taken, though a request could have it.
    pub fn available(&self) -> usize {
        let (mut available, mut unspent) = (usize::MAX, 0usize);
        for node in self.node().chain() {
            let used = node.used();
            let room = node.hard.load(Relaxed).saturating_sub(used);
            available = available.min(room.saturating_add(unspent));
            unspent = unspent.saturating_add(node.cover.load(Relaxed).saturating_sub(used));
        }
        available
    }

    /// Whether `bytes` more would pass no limit and delay no waiter, so that memory can be held on spec.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        self.node().has_room_for(bytes)
    }

    /// Checks that neither it nor any ancestor is past its hard limit.
    ///
    /// Code that allocates through an [`Overdraft`](crate::Overdraft), or in a
    /// [`metering`](Self::metering) scope, calls this once a batch. In a scope it first brings the
    /// totals up to date with this thread's allocations, and asks holders to spill for them. Like a
    /// charge, it may then call a waker or a [`Budget`], as it may when it takes unused leases back.
    ///
    /// # Errors
    ///
    /// Names the nearest account that is past its hard limit.
    pub fn check(&self) -> Result<(), OutOfMemory> {
        self.settle_metering();
        self.node().chain().try_for_each(|account| {
            let (mut used, limit) = (account.used(), account.hard.load(Relaxed));
            // A charge inside another thread's allocator cannot recall the leases that are in its way.
            if used > limit {
                account.recall_leases();
                used = account.used();
            }
            if used <= limit {
                return Ok(());
            }
            let refusal = Refusal::by(account, Reason::Limit, used, limit);
            Err(OutOfMemory::new(self.node().name.clone(), refusal))
        })
    }
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Account {}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Account")
            .field("name", &self.name())
            .field("used", &self.used())
            .field("limit", &self.limit())
            .finish_non_exhaustive()
    }
}
