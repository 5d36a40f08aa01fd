//! The account tree: totals, limits and cooperation between holders.
#![forbid(unsafe_code)]

mod charge;
mod error;
mod fault;
mod host;
mod limit;
mod node;
mod reservation;
mod snapshot;
mod spill;

use std::{borrow::Cow, fmt, sync::Arc};

use crate::{name::Name, sync::Ordering::Relaxed};
pub(crate) use charge::{Denial, Mode};
pub(crate) use error::Refusal;
pub use error::{OutOfMemory, Reason};
pub use fault::Fault;
pub use host::Budget;
pub use limit::Limit;
use node::Node;
pub use reservation::Reservation;
pub use spill::SpillFlag;

/// A running total of bytes, with limits, in a tree of such totals.
///
/// Contexts charge an account for the blocks that they hold, and [`Reservation`]s charge it for
/// memory allocated elsewhere. A charge counts in the account and in each ancestor, and is refused
/// if it would take any of them past a hard limit. Clones refer to the same account, compare
/// equal, and can be used from any thread.
///
/// ```
/// use memctx::{Account, Limit};
///
/// let server = Account::new("server", Limit::hard(10 << 20));
/// let query = server.child("query", Limit::NONE);
///
/// let buffers = query.reserve(8 << 20)?;
/// assert_eq!(server.used(), 8 << 20);
/// assert_eq!(query.reserve(4 << 20).unwrap_err().refused_by(), Some("server"));
///
/// drop(buffers);
/// assert_eq!((server.used(), server.peak()), (0, 8 << 20));
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[derive(Clone)]
pub struct Account(Arc<Node>);

impl Account {
    /// Creates the top of a tree.
    pub fn new(name: impl Into<Cow<'static, str>>, limit: Limit) -> Self {
        Self::create(Name::new(name), limit, None)
    }

    /// Creates the top of a tree whose every charge is also drawn from `host`.
    ///
    /// This lets one operator use contexts inside an engine that has a budget of its own.
    pub fn drawing_on(name: impl Into<Cow<'static, str>>, limit: Limit, host: impl Budget) -> Self {
        let mut node = Node::new(Name::new(name), limit);
        node.host = Some(host::Host::new(host));
        node.attach(None)
    }

    /// Creates an account below this one.
    pub fn child(&self, name: impl Into<Cow<'static, str>>, limit: Limit) -> Self {
        Self::create(Name::new(name), limit, Some(self))
    }

    /// Creates an account below this one that can always have `floor` bytes.
    ///
    /// Its ancestors are charged `max(used, floor)` until its last clone is dropped. Requests
    /// within the floor never consult them, so no sibling can take that room and no cache line is
    /// shared with one. The account's own limit still applies.
    ///
    /// # Errors
    ///
    /// If the ancestors cannot spare `floor` bytes now.
    pub fn guaranteed_child(
        &self,
        name: impl Into<Cow<'static, str>>,
        limit: Limit,
        floor: usize,
    ) -> Result<Self, OutOfMemory> {
        let name = Name::new(name);
        self.charge_as(&name, floor, Mode::Strict, None)?;
        let mut node = Node::new(name, limit);
        node.floor = floor;
        Ok(node.attach(Some(self)))
    }

    pub(crate) fn create(name: Name, limit: Limit, parent: Option<&Self>) -> Self {
        Node::new(name, limit).attach(parent)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The account above it.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// Bytes charged to it and its descendants. This is one load.
    #[inline]
    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    /// The highest that [`used`](Self::used) has been.
    pub fn peak(&self) -> usize {
        // A charge raises the total a moment before it raises the peak.
        self.used().max(self.0.peak.load(Relaxed))
    }

    /// Bytes [guaranteed](Self::guaranteed_child) to it.
    pub fn floor(&self) -> usize {
        self.0.floor
    }

    /// How many requests its hard limit or its [`Budget`] has refused.
    pub fn refusals(&self) -> u64 {
        self.0.refusals.load(Relaxed) as u64
    }

    /// Its own limits.
    pub fn limit(&self) -> Limit {
        Limit { hard: self.0.hard.load(Relaxed), soft: self.0.soft.load(Relaxed) }
    }

    /// Changes its limits.
    ///
    /// Nothing is taken away. If it is past the new hard limit, strict requests for blocks fail
    /// until enough is released; past either limit, the largest spillable holders are asked to
    /// spill.
    pub fn set_limit(&self, limit: Limit) {
        self.0.hard.store(limit.hard, Relaxed);
        self.0.soft.store(limit.soft, Relaxed);
        self.0.ask_to_spill(self.used().saturating_sub(limit.hard.min(limit.soft)));
    }

    /// Whether it is past its own soft limit.
    #[inline]
    pub fn is_over_soft_limit(&self) -> bool {
        self.used() > self.0.soft.load(Relaxed)
    }

    /// The largest request that every hard limit above it would let through now.
    ///
    /// Other threads can change this at any moment, and a [`Budget`] is not asked.
    pub fn available(&self) -> usize {
        let mut available = usize::MAX;
        let mut unspent_floors = 0usize;
        for node in self.0.chain() {
            let used = node.used.load(Relaxed);
            let room = node.hard.load(Relaxed).saturating_sub(used);
            available = available.min(room.saturating_add(unspent_floors));
            unspent_floors = unspent_floors.saturating_add(node.floor.saturating_sub(used));
        }
        available
    }

    /// Whether `bytes` more would pass no limit, hard or soft, so that memory can be held on spec.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        let mut amount = bytes;
        for node in self.0.chain() {
            let used = node.used.load(Relaxed);
            if used.saturating_add(amount) > node.hard.load(Relaxed).min(node.soft.load(Relaxed)) {
                return false;
            }
            amount = node.beyond_floor(used, amount);
            if amount == 0 {
                break;
            }
        }
        true
    }

    /// Checks that neither it nor any ancestor is past its hard limit.
    ///
    /// Code that allocates through an [`Overdraft`](crate::Overdraft) calls this once a batch.
    ///
    /// # Errors
    ///
    /// Names the nearest account that is past its hard limit.
    pub fn check(&self) -> Result<(), OutOfMemory> {
        self.0.chain().try_for_each(|account| {
            let (used, limit) = (account.used.load(Relaxed), account.hard.load(Relaxed));
            if used <= limit {
                return Ok(());
            }
            let refusal = Refusal::by(account, Reason::Limit, used, limit);
            Err(OutOfMemory::new(self.0.name.clone(), refusal))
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
