//! An account as DataFusion's memory pool.

use std::fmt;

use datafusion_common::{DataFusionError, Result, human_readable_size};
use datafusion_execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use memctx::Account;
use spin::Yield;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::consumer::{Consumer, Refusal};
use crate::limits;

/// Consumer ids are consecutive, so a query's consumers seldom share a shard, and scanning one is
/// faster than hashing.
const SHARDS: usize = 64;

/// How many of the largest holders a refusal names.
const HOLDERS_NAMED: usize = 5;

/// An [`Account`] as DataFusion's [`MemoryPool`].
///
/// Each [`MemoryConsumer`] is a child account, under its own name, for as long as it is
/// registered. Make one pool for each query, over that query's account.
///
/// - `try_grow` is refused at the hard limit of the account or of any ancestor. It then charges
///   nothing and returns [`ResourcesExhausted`](DataFusionError::ResourcesExhausted), naming the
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
/// A reservation is spared if it is under 1 MiB, or is only part of what its consumer holds, as
/// while an operator merges its spills.
///
/// DataFusion's sort declares that it can spill even when the disk manager is disabled, and then
/// fails at such a refusal.
pub struct DataFusionPool {
    account: Account,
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
        Self { account, shards }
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
        let mut shard = self.shard(consumer);
        f(match shard.iter_mut().find(|known| known.is(consumer)) {
            Some(known) => known,
            None => shard.push_mut(Consumer::new(&self.account, consumer)),
        })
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
        self.with(reservation.consumer(), |consumer| {
            consumer.try_grow(reservation.size(), additional)
        })
        .map_err(|refusal| exhausted(reservation, refusal))
    }

    fn reserved(&self) -> usize {
        self.account.used()
    }

    fn memory_limit(&self) -> MemoryLimit {
        limits::tightest(&self.account).map_or(MemoryLimit::Infinite, MemoryLimit::Finite)
    }
}

/// The error for a refusal. Operators match on this variant to spill, so it cannot be wrapped.
#[cold]
fn exhausted(reservation: &MemoryReservation, refusal: Refusal) -> DataFusionError {
    DataFusionError::ResourcesExhausted(match refusal {
        Refusal::OutOfMemory(error) => {
            let mut message = error.to_string();
            let holders = error.largest_holders(HOLDERS_NAMED);
            if !holders.is_empty() {
                message.push_str("\nLargest holders:");
                message.extend(holders.iter().map(|holder| format!("\n  {holder}")));
            }
            message
        }
        Refusal::AskedToSpill => format!(
            "{} holds {} and is asked to spill: an account above it passed its soft limit or \
             refused a request",
            reservation.consumer().name(),
            human_readable_size(reservation.size()),
        ),
    })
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
