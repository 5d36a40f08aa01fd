//! An account that draws on a DataFusion pool.

use std::sync::Arc;

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use memctx::{Account, Budget, Limit};

/// An account whose charges are reserved in `pool` as `consumer`, whose name it takes.
///
/// With this, one operator can use contexts in an engine that keeps its own pool. A request must
/// pass `limit` and then the pool, whose refusal has the reason [`Budget`](memctx::Reason::Budget).
/// Overdrafts and forced charges go to the pool's infallible `grow`. The consumer stays registered
/// until the account and all that is charged to it have dropped.
///
/// ```
/// use std::sync::Arc;
///
/// use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryConsumer, MemoryPool};
/// use memctx::{Bump, Limit, Reason, Root};
/// use memctx_datafusion::account_drawing_on;
///
/// // In an operator, this is `TaskContext::memory_pool()`.
/// let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(1 << 20));
/// let account = account_drawing_on(&pool, MemoryConsumer::new("MyJoin[0]"), Limit::NONE);
///
/// let keys = Root::builder("keys", Bump::new()).account(&account).build()?;
/// keys.try_alloc_str("a key")?;
/// assert_eq!(pool.reserved(), keys.held());
///
/// let refusal = account.reserve(2 << 20).unwrap_err();
/// assert_eq!(refusal.reason(), Reason::Budget);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
pub fn account_drawing_on(
    pool: &Arc<dyn MemoryPool>,
    consumer: MemoryConsumer,
    limit: Limit,
) -> Account {
    let name = consumer.name().to_owned();
    Account::drawing_on(name, limit, Host(consumer.register(pool)))
}

/// One reservation for the whole account, because `FairSpillPool` holds each reservation, rather
/// than each consumer, to a share.
struct Host(MemoryReservation);

impl Budget for Host {
    fn try_grow(&self, bytes: usize) -> bool {
        // DataFusion's pools add without checking, so a huge request would wrap and be granted.
        isize::try_from(bytes).is_ok() && self.0.try_grow(bytes).is_ok()
    }

    fn force_grow(&self, bytes: usize) {
        self.0.grow(bytes);
    }

    fn shrink(&self, bytes: usize) {
        self.0.shrink(bytes);
    }
}
