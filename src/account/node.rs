//! An account's state, its place in the tree, and the end of its life.

use std::{
    any::Any,
    collections::BTreeMap,
    iter, ptr,
    sync::{Arc, OnceLock, Weak},
};

use super::{Limit, host::HostBudget, slot_map::SlotMap, spill::Ranking, wait::Queue};
use crate::{
    meter::{self, Errand, Meter, MeterLedger},
    name::Name,
    sync::{
        AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Mutex, Ordering::SeqCst, catch_panic, lock,
        store_load_fence,
    },
};

/// A running total of bytes, with limits, in a tree of such totals.
///
/// Contexts charge an account for the blocks that they hold, and
/// [`Reservation`](crate::Reservation)s charge it for memory allocated elsewhere. A charge counts
/// in the account and in each ancestor, and is refused if it would take any of them past a hard
/// limit. Clones refer to the same account, compare equal, and can be used from any thread.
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
pub struct Account(pub(super) Arc<AccountHandle>);

impl Account {
    #[inline(always)]
    pub(super) fn node(&self) -> &AccountNode {
        &self.0.node
    }
}

/// What the clones of an [`Account`] share. When this is dropped, the account *ends* and its floor
/// is released.
///
/// Reports, queues and metered allocations refer only to the [`AccountNode`], so they cannot delay
/// the end of the account.
pub(super) struct AccountHandle {
    pub(super) node: Arc<AccountNode>,
    pub(super) parent: Option<Account>,
    /// Created when the account first meters. See `metering`.
    pub(super) meter: OnceLock<Meter>,
}

/// An account's counters and its links in the tree. The node can outlive its [`AccountHandle`].
///
/// The fields before `hard` fill the first cache line. A routine charge or release touches only
/// that line, and the alignment keeps other data out of it.
#[repr(C, align(64))]
pub(crate) struct AccountNode {
    /// The bytes charged, and whether the account has a cover. See `total`.
    pub(super) total: AtomicU64,
    pub(super) peak: AtomicUsize,
    /// The least of `hard`, `soft` and `watch`. A charge that stays within this value passes none
    /// of the three, so the fast path needs only one comparison.
    pub(super) alarm: AtomicUsize,
    /// What the parent is charged for this account, once it has had a floor or a lease. See
    /// `floor`.
    pub(super) cover: AtomicUsize,
    pub(super) floor: AtomicUsize,
    /// The step of the lease while the lease is active, and otherwise 0. See `lease`.
    pub(super) active_lease: AtomicUsize,
    parent: Option<Arc<AccountNode>>,
    /// How many waiting requests a release here could help.
    pub(super) waiting: AtomicU32,
    /// Whether the top bit of `total` is a flag rather than part of the number.
    pub(super) has_cover: AtomicBool,
    /// Whether `host` is set. This copy keeps the test within the first cache line.
    pub(super) has_host: bool,
    /// Whether this is a declarations child, to which its parent's meter reports. See `metering`.
    pub(super) is_declarations: bool,

    pub(super) hard: AtomicUsize,
    pub(super) soft: AtomicUsize,
    /// The total past which the spill flags at or below this account must be ranked again, or
    /// `usize::MAX` if there is no such watch. See `spill::ranking`.
    pub(super) watch: AtomicUsize,
    /// The part of the total that floors below keep charged, whatever is released. Spilling cannot
    /// free these bytes, so `spill` leaves them out of what a holder could free.
    pub(super) pinned: AtomicUsize,
    /// The sum of what this account's own spill flags have declared unspillable.
    pub(super) unspillable: AtomicUsize,
    /// What this account adds to its parent's `pinned`.
    pub(super) pinned_in_parent: Mutex<usize>,
    /// The step that `set_lease` chose.
    pub(super) lease_step: AtomicUsize,
    /// Whether a lease has ever been active at or below this account.
    pub(super) has_leased: AtomicBool,
    /// The accounts at or below this one whose leases may be active, by address.
    pub(super) leases: Mutex<BTreeMap<usize, Weak<AccountNode>>>,
    /// In a declarations child, the bytes that the parent's meter has counted, as a signed number.
    pub(super) allocated: AtomicU64,
    /// Requested when a charge passes `alarm` inside the global allocator, where the alarm cannot
    /// be sounded. A later safe point sounds it.
    pub(super) late_alarm: Errand,
    pub(super) refusals: AtomicUsize,
    /// The outside budget that the tree draws on. Only the top account can have one.
    pub(super) host: Option<HostBudget>,
    pub(super) name: Name,
    /// How many ancestors the account has.
    pub(super) depth: usize,
    pub(super) this: Weak<AccountNode>,
    handle: Mutex<Weak<AccountHandle>>,
    /// The index of this node in its parent's `children`.
    slot: usize,
    /// Every spill flag at or below this account.
    pub(super) ranking: Mutex<Option<Box<Ranking>>>,
    /// The whole tree's waiting requests. Only the top account has a queue.
    pub(super) queue: Mutex<Option<Box<Queue>>>,
    pub(super) faults: Mutex<SlotMap<FaultCountdown>>,
    children: Mutex<SlotMap<Weak<AccountNode>>>,
}

#[cfg(not(memctx_loom))]
static_assertions::const_assert!(std::mem::offset_of!(AccountNode, hard) <= 64);

/// How many requests remain until an injected fault fires, counting the one that fails.
pub(super) type FaultCountdown = Arc<std::sync::atomic::AtomicUsize>;

/// The declarations child that serves as `ledger`. See `metering`.
pub(super) fn declarations_of(ledger: &dyn MeterLedger) -> &AccountNode {
    (ledger as &dyn Any).downcast_ref().expect("every ledger is a node")
}

impl AccountNode {
    pub(super) fn new(name: Name, limit: Limit) -> Self {
        Self {
            total: AtomicU64::new(0),
            peak: AtomicUsize::new(0),
            alarm: AtomicUsize::new(limit.hard.min(limit.soft)),
            cover: AtomicUsize::new(0),
            floor: AtomicUsize::new(0),
            active_lease: AtomicUsize::new(0),
            parent: None,
            waiting: AtomicU32::new(0),
            has_cover: AtomicBool::new(false),
            has_host: false,
            is_declarations: false,
            hard: AtomicUsize::new(limit.hard),
            soft: AtomicUsize::new(limit.soft),
            watch: AtomicUsize::new(usize::MAX),
            pinned: AtomicUsize::new(0),
            unspillable: AtomicUsize::new(0),
            pinned_in_parent: Mutex::new(0),
            lease_step: AtomicUsize::new(0),
            has_leased: AtomicBool::new(false),
            leases: Mutex::default(),
            allocated: AtomicU64::new(0),
            late_alarm: Errand::default(),
            refusals: AtomicUsize::new(0),
            host: None,
            name,
            depth: 0,
            this: Weak::new(),
            handle: Mutex::default(),
            slot: 0,
            ranking: Mutex::default(),
            queue: Mutex::default(),
            faults: Mutex::default(),
            children: Mutex::default(),
        }
    }

    /// Turns this node into an account below `parent`.
    pub(super) fn attach(self, parent: Option<&Account>) -> Account {
        let create = |handle: &Weak<AccountHandle>| {
            AccountHandle::new(self.join(parent.map(Account::node), handle.clone()), parent)
        };
        Account(meter::pause(|| Arc::new_cyclic(create)))
    }

    /// Links this node into the tree, where it stays until it is dropped.
    pub(super) fn join(
        mut self,
        parent: Option<&AccountNode>,
        handle: Weak<AccountHandle>,
    ) -> Arc<AccountNode> {
        self.has_host = self.host.is_some();
        self.parent = parent.map(AccountNode::shared);
        self.depth = parent.map_or(0, |parent| parent.depth + 1);
        self.handle = Mutex::new(handle);
        Arc::new_cyclic(|this| {
            self.this = this.clone();
            self.slot = parent.map_or(0, |parent| lock(&parent.children).insert(this.clone()));
            self
        })
    }

    /// Unlinks this node from the tree, and returns the reference that kept the parent alive.
    fn leave(&mut self) -> Option<Arc<AccountNode>> {
        self.parent.take().inspect(|parent| _ = lock(&parent.children).remove(self.slot))
    }

    /// This node's account, unless the account has ended.
    pub(super) fn account(&self) -> Option<Account> {
        lock(&self.handle).upgrade().map(Account)
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.handle).strong_count() == 0
    }

    /// This node's account. If the account has ended, it gets a new handle below `parent`. This is
    /// for a declarations child, which has a handle only while a user holds one.
    pub(super) fn reopen(&self, parent: &Account) -> Account {
        let mut known = lock(&self.handle);
        Account(known.upgrade().unwrap_or_else(|| {
            let handle = meter::pause(|| Arc::new(AccountHandle::new(self.shared(), Some(parent))));
            *known = Arc::downgrade(&handle);
            handle
        }))
    }

    /// This account and then each ancestor.
    #[inline]
    pub(super) fn chain(&self) -> impl Iterator<Item = &AccountNode> {
        iter::successors(Some(self), |node| node.above())
    }

    /// This account and then each ancestor, up to but not including `stop`.
    pub(super) fn chain_below<'a>(
        &'a self,
        stop: &'a AccountNode,
    ) -> impl Iterator<Item = &'a AccountNode> {
        self.chain().take_while(move |&node| !ptr::eq(node, stop))
    }

    #[inline]
    pub(super) fn above(&self) -> Option<&AccountNode> {
        self.parent.as_deref()
    }

    pub(super) fn top(&self) -> &AccountNode {
        self.chain().last().unwrap_or(self)
    }

    /// A key that distinguishes this node from every other live node.
    pub(super) fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// A new strong reference to this node.
    pub(super) fn shared(&self) -> Arc<AccountNode> {
        self.this.upgrade().expect("a node that can be borrowed is alive")
    }

    pub(super) fn children(&self) -> Vec<Arc<AccountNode>> {
        lock(&self.children).iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn peak(&self) -> usize {
        // A charge raises the total a moment before it raises the peak.
        self.used().max(self.peak.load(SeqCst))
    }

    pub(super) fn limit(&self) -> Limit {
        Limit { hard: self.hard.load(SeqCst), soft: self.soft.load(SeqCst) }
    }

    /// Whether `bytes` more would pass no limit, hard or soft, and keep no waiter waiting.
    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        let mut amount = bytes;
        for node in self.chain() {
            let total = node.total();
            if total.used.saturating_add(amount) > node.lower_limit() || node.is_waited_on() {
                return false;
            }
            amount = node.beyond_cover(total, amount);
            if amount == 0 && total.is_covered {
                break;
            }
        }
        true
    }

    /// The lower of the hard and the soft limit.
    pub(super) fn lower_limit(&self) -> usize {
        self.hard.load(SeqCst).min(self.soft.load(SeqCst))
    }

    /// Recomputes `alarm` after a limit or `watch` has changed. It retries until the stored value
    /// is current, since another thread may change one of them meanwhile.
    pub(super) fn reset_alarm(&self) {
        let least = || self.lower_limit().min(self.watch.load(SeqCst));
        loop {
            let alarm = least();
            self.alarm.swap(alarm, SeqCst);
            store_load_fence();
            if least() == alarm {
                return;
            }
        }
    }
}

impl AccountHandle {
    fn new(node: Arc<AccountNode>, parent: Option<&Account>) -> Self {
        Self { node, parent: parent.cloned(), meter: OnceLock::new() }
    }

    /// Ends the account, and returns the reference that kept the parent alive.
    fn close(&mut self) -> Option<Account> {
        // A declarations child can be reopened, so it keeps its cover until its parent ends.
        if let Some(meter) = self.meter.get() {
            declarations_of(meter.ledger()).give_up_cover();
        }
        if !self.node.is_declarations {
            self.node.give_up_cover();
        }
        self.parent.take()
    }
}

impl Drop for AccountHandle {
    /// Also ends each ancestor that only this account kept alive. A loop does that instead of
    /// recursion, so that a deep tree cannot overflow the stack.
    fn drop(&mut self) {
        let mut next = self.close();
        while let Some(mut handle) = next.and_then(|account| Arc::into_inner(account.0)) {
            next = handle.close();
        }
    }
}

impl Drop for AccountNode {
    fn drop(&mut self) {
        if let Some(host) = self.host.take() {
            // Dropping the budget runs user code. The last reference to this node may be dropped
            // with a `Shared`, whose drop must not unwind.
            catch_panic(|| drop(host));
        }
        let mut next = self.leave();
        while let Some(mut node) = next.and_then(Arc::into_inner) {
            next = node.leave();
        }
    }
}
