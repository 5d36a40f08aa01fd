//! The account tree: totals, limits and cooperation between holders.
//!
//! An [`Account`] counts bytes and owns no memory. A context *charges* an account before it takes a
//! block, and *releases* the bytes when it gives the block back. The charge also counts in each
//! ancestor, and any of them *refuses* a charge that would pass its hard limit. This folder has no
//! unsafe code.
//!
//! # Terms
//!
//! - The *chain* of an account is that account and its ancestors, up to the *top* of the tree.
//! - A *floor* is a number of bytes guaranteed to an account. The parent is charged for it up
//!   front.
//! - A *lease* charges the parent ahead of need, in steps, so that most charges stop at the
//!   account.
//! - The *cover* of an account with a floor or a lease is what its parent is charged for it. A
//!   charge that fits in the cover goes no higher. Cover that is no longer needed is *surplus*.
//! - The *alarm* is the total above which a charge has more to do, such as asking for a spill.
//! - A *routine* charge is one that needs only to add to totals. It takes the fast path.
//! - A *denial* is a failed attempt that the caller may still retry with less. It becomes a
//!   *refusal* when it is counted and reported to the user.
//! - A *holder* is an operator that holds memory. One with a [`SpillFlag`] can be asked to *spill*,
//!   which is to free memory, usually by writing its data to disk.
//! - A *watch* is a total past which the holders below an account must be measured again, because
//!   they may have more to spill than was recorded.
//! - A *waiter* is a request that is queued until there is room.
//! - The *host* is the embedding program, whose [`Budget`] the top account may draw on.
//! - A *meter* counts what the global allocator gives out inside an account's `metering` scopes.
//!   Each thread sums those bytes in a *batch* before it reports them. To *settle* is to report the
//!   batch now, and then do the work that was deferred inside the allocator.
//! - A *declarations child* is the child through which an account is charged for its meter's count.
//!   Users may also charge that child, to *declare* memory that is metered as well.
//! - A *safe point* is a place outside the global allocator, where locks and user code are allowed.
//!
//! # Helpers from outside this folder
//!
//! - `meter::pause` runs a closure with metering off. The tree allocates its own bookkeeping that
//!   way, so that the bytes are not charged to whichever scope the caller is in.
//! - `safe_point::put_off_if_in_allocator` returns `true` inside the global allocator. The caller
//!   then skips its step, and `catch_up` in `metering` does the step later.
//! - `store_load_fence` does nothing in a normal build. It follows a `SeqCst` write that must stay
//!   ahead of a later read, because the loom model checker sees that order only with a fence.
//!
//! # Files, in reading order
//!
//! 1. Leaf types: `limit`, `mode` (whether a charge may be refused), `slot_map` (a container) and
//!    `host` (the calls to a [`Budget`]). `system` derives a limit from the machine's memory.
//! 2. State: `node` defines an account and links the tree, and `total` encodes its atomic total. A
//!    node contains the `spill` ranking and the `wait` queue, whose entries point back to nodes.
//! 3. Failures: `refusal`, `denial` and `error` (the public [`OutOfMemory`]). `fault` injects
//!    failures for users' tests.
//! 4. Charging: `charge` has the general path, the release and the main invariants. `routine` has
//!    the fast path.
//! 5. Covers: `floor`, `lease`, and `metering`, which charges for the global allocator's memory.
//! 6. Cooperation: `spill` asks holders to free memory, and `wait` queues requests.
//! 7. Built on those: `transfer` (moving a charge), `reservation`, `reader`, `snapshot` (reports),
//!    and the basic methods of [`Account`] in this file.
//!
//! # The path of a charge
//!
//! 1. [`Account::reserve`] reaches `Account::charge`, which tries `charge_routinely`. That is one
//!    compare-and-swap for each account that the charge reaches, and is usually all.
//! 2. Otherwise `AccountNode::charge` plans the charge up the chain with loads alone, and commits
//!    the plan from the top down. It then raises the peaks and sounds any alarm that was passed.
//! 3. If an account lacks room, the leases below it are recalled and the charge is retried. If it
//!    still does not fit, `Denial::announce` asks holders to spill and records the refusal.
//! 4. Dropping the [`Reservation`] calls `release`, which lowers the totals from the account
//!    upwards and serves any waiter that now fits.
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
pub(crate) use denial::Denial;
pub use error::OutOfMemory;
pub(crate) use error::or_panic;
pub use fault::Fault;
pub use host::Budget;
pub use limit::Limit;
pub(crate) use mode::Mode;
pub use node::Account;
use node::AccountNode;
pub use reader::CheckedReader;
pub use refusal::Reason;
pub(crate) use refusal::Refusal;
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

    /// The account's name.
    pub fn name(&self) -> &str {
        &self.node().name
    }

    /// The account's parent, or `None` at the top of a tree.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// Bytes charged to this account and its descendants. This takes constant time, and no lock.
    #[inline]
    pub fn used(&self) -> usize {
        self.node().used()
    }

    /// The highest that [`used`](Self::used) has been.
    pub fn peak(&self) -> usize {
        self.node().peak()
    }

    /// How many requests this account's hard limit or [`Budget`] has refused.
    ///
    /// A request that waits counts only if it fails in the end.
    pub fn refusals(&self) -> u64 {
        self.node().refusals.load(Relaxed) as u64
    }

    /// This account's own limits, without regard to those of its ancestors.
    pub fn limit(&self) -> Limit {
        self.node().limit()
    }

    /// Changes this account's limits.
    ///
    /// No memory is taken away. If the account is past the new hard limit, strict requests for
    /// blocks fail until enough is released. If it is past either limit, the largest spillable
    /// holders are asked to spill. Waiting requests are served if they fit now, and fail if they
    /// can never fit the new limit.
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

    /// Whether this account is past its own soft limit.
    #[inline]
    pub fn is_over_soft_limit(&self) -> bool {
        self.used() > self.node().soft.load(Relaxed)
    }

    /// The largest request that the hard limits of this account and its ancestors would allow now.
    ///
    /// Other threads can change this at any moment, and a [`Budget`] is not asked. What other
    /// accounts have [leased](Self::set_lease) counts as taken, though a request could have it.
    pub fn available(&self) -> usize {
        // `unspent` is the unused cover of the accounts below `node`. A request uses that up before
        // any of it reaches `node`, so it adds to the room there.
        let (mut available, mut unspent) = (usize::MAX, 0usize);
        for node in self.node().chain() {
            let used = node.used();
            let room = node.hard.load(Relaxed).saturating_sub(used);
            available = available.min(room.saturating_add(unspent));
            unspent = unspent.saturating_add(node.cover.load(Relaxed).saturating_sub(used));
        }
        available
    }

    /// Whether `bytes` more would pass no limit and delay no waiter. Callers check this before they
    /// hold memory speculatively.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        self.node().has_room_for(bytes)
    }

    /// Checks that neither this account nor any ancestor is past its hard limit.
    ///
    /// Code that allocates through an [`Overdraft`](crate::Overdraft), or in a
    /// [`metering`](Self::metering) scope, calls this once a batch. In a scope it first brings the
    /// totals up to date with this thread's allocations, and asks holders to spill for them. Like a
    /// charge, it may then call a waker or a [`Budget`], as it may when it takes unused leases
    /// back.
    ///
    /// # Errors
    ///
    /// Names the nearest account that is past its hard limit.
    pub fn check(&self) -> Result<(), OutOfMemory> {
        self.settle_metering();
        self.node().chain().try_for_each(|account| {
            let (mut used, limit) = (account.used(), account.hard.load(Relaxed));
            // The excess may be only unused leases. A charge made inside another thread's global
            // allocator cannot recall leases, so that is done here.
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
