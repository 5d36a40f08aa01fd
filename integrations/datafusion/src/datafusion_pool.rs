//! An account as DataFusion's memory pool.

use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, human_readable_size};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use memctx::Account;
use spin::Yield;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::consumer::Consumer;
use crate::patience::Patience;
use crate::refusal::Refusal;
use crate::session::Attempt;
use crate::spill_turn::SpillTurn;
use crate::{limits, reclaim};

/// Consumer ids are consecutive, so a query's consumers seldom share a shard, and scanning one is
/// faster than hashing.
const SHARDS: usize = 64;

/// An [`Account`] as DataFusion's [`MemoryPool`].
///
/// Each [`MemoryConsumer`] is a child account, under its own name, for as long as it is
/// registered. Make one pool for each query, over that query's account.
///
/// - `try_grow` is refused at the hard limit of the account or of any ancestor. It then charges
///   nothing and returns [`ResourcesExhausted`](datafusion::error::DataFusionError::ResourcesExhausted), naming the
///   largest holders under the account that refused.
/// - `grow` always succeeds, and is charged even past a limit.
/// - `reserved` is all that the account is charged, including contexts and Arrow buffers.
/// - `memory_limit` is the smallest hard limit of the account and its ancestors.
///
/// # Spilling
///
/// Memory goes to whoever asks first, so an idle consumer claims no share. DataFusion's operators
/// spill only when `try_grow` fails. So a consumer that [can spill](MemoryConsumer::can_spill) has
/// one `try_grow` refused, though the hard limits leave room for it, when
///
/// - an account above it is past its soft limit, or
/// - it is [asked to spill](Account::spill_flag), as one of the largest holders under an account
///   that refused someone else.
///
/// A reservation is spared if it is under 1 MiB, or if its operator would fail instead of spilling.
/// That is so while an operator merges its spills, when the input of a sort has ended, and always
/// for the last stage of an aggregation of sorted keys, or a sort with no
/// `sort_spill_reservation_bytes`. A repartition and a sort-merge join spill only the batch that is
/// refused, so they are refused each time.
///
/// Before an operator that cannot spill is refused, the aggregations of an
/// [`AggregateRule`](crate::AggregateRule) under the same limit are spilled to make room for it.
///
/// Some operators declare that they can spill even when the disk manager is disabled, and then fail
/// at such a refusal. Set no soft limit in that case.
///
/// `SET datafusion.runtime.memory_limit` replaces a session's pool with one of DataFusion's, and
/// nothing is charged to the account from then on. To forbid it, run SQL through
/// `sql_with_options` with `SQLOptions::new().with_allow_statements(false)`. A
/// [`session`](crate::session) keeps its accounts, and takes the setting as a limit for each query.
pub struct DataFusionPool {
    account: Account,
    /// The parent of the consumers' accounts.
    consumers: Account,
    /// Present if the pool serves one query of a session.
    attempt: Option<Arc<Attempt>>,
    /// By consumer id, since reservations are split and dropped without the pool being told.
    shards: Box<[Shard; SHARDS]>,
}

/// Aligned so that threads on different shards share no cache line, nor a prefetched pair.
///
/// The lock is held for one charge, and contended only by threads that share a consumer or a shard.
/// A waiter yields rather than parks, so unlocking is a plain store. With std's `Mutex`, which
/// unlocks with an atomic swap, this pool was 8% slower than `TrackConsumersPool` on one thread.
#[derive(Default)]
#[repr(align(128))]
struct Shard(SpinMutex<Vec<Consumer>, Yield>);

impl DataFusionPool {
    /// A pool that charges `account`.
    pub fn new(account: Account) -> Self {
        let shards = Box::new(std::array::from_fn(|_| Shard::default()));
        Self { consumers: account.clone(), account, attempt: None, shards }
    }

    pub(crate) fn for_attempt(attempt: &Arc<Attempt>) -> Self {
        let pool = Self::new(attempt.account().clone());
        Self { consumers: attempt.declarations(), attempt: Some(Arc::clone(attempt)), ..pool }
    }

    /// The account that this pool charges.
    pub fn account(&self) -> &Account {
        &self.account
    }

    #[inline]
    fn shard(&self, consumer: &MemoryConsumer) -> SpinMutexGuard<'_, Vec<Consumer>, Yield> {
        self.shards[consumer.id() % SHARDS].0.lock()
    }

    /// Runs `f` on the consumer's state. That is created on first use, because a pool that wraps
    /// this one need not forward `register`.
    #[inline]
    fn with<R>(&self, consumer: &MemoryConsumer, f: impl FnOnce(&mut Consumer) -> R) -> R {
        SpillTurn::end();
        let mut shard = self.shard(consumer);
        f(match shard.iter_mut().find(|known| known.is(consumer)) {
            Some(known) => known,
            None => shard.push_mut(Consumer::new(&self.consumers, consumer)),
        })
    }

    #[inline]
    fn charge(&self, reservation: &MemoryReservation, bytes: usize) -> Result<(), Refusal> {
        self.with(reservation.consumer(), |consumer| {
            consumer.try_grow(reservation, bytes, self.attempt.as_deref())
        })
    }

    /// If a refusal would fail the query, makes room and tries again.
    #[cold]
    fn insist(
        &self,
        reservation: &MemoryReservation,
        bytes: usize,
        refusal: Refusal,
    ) -> Result<()> {
        let Refusal::OutOfMemory { error, is_fatal } = &refusal else {
            return Err(refusal.into_error(reservation));
        };
        self.attempt().inspect(|attempt| attempt.note_refusal(error));
        let (is_fatal, mut outcome) = (*is_fatal, Err(refusal));
        if is_fatal && reclaim::make_room(&self.account, bytes) {
            outcome = self.charge(reservation, bytes);
        }
        // The query's other operators may take the room that has been made before this one can.
        let mut patience = Patience::default();
        while is_fatal
            && outcome.is_err()
            && self.attempt().is_some_and(|it| it.make_room(bytes, &mut patience))
        {
            outcome = self.charge(reservation, bytes);
        }
        outcome.map_err(|refusal| refusal.into_error(reservation))
    }

    /// The query of a session that the pool serves, if any.
    pub(crate) fn attempt(&self) -> Option<&Attempt> {
        self.attempt.as_deref()
    }
}

impl MemoryPool for DataFusionPool {
    fn name(&self) -> &str {
        "memctx"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.with(consumer, |_| ());
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.shard(consumer).retain(|known| !known.is(consumer));
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.with(reservation.consumer(), |consumer| {
            consumer.force_grow(additional);
        });
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.with(reservation.consumer(), |consumer| consumer.shrink(shrink));
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        self.charge(reservation, additional)
            .or_else(|refusal| self.insist(reservation, additional, refusal))
    }

    fn reserved(&self) -> usize {
        self.account.used()
    }

    fn memory_limit(&self) -> MemoryLimit {
        limits::tightest(&self.account).map_or(MemoryLimit::Infinite, MemoryLimit::Finite)
    }
}

impl fmt::Display for DataFusionPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (account, used) = (self.account.name(), human_readable_size(self.reserved()));
        write!(f, "{}(account: {account}, used: {used})", self.name())
    }
}

impl fmt::Debug for DataFusionPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataFusionPool").field("account", &self.account).finish_non_exhaustive()
    }
}
