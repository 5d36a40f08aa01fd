//! Spilling an aggregation on behalf of whoever needs its memory.
//!
//! DataFusion's `try_grow` cannot await, and a stream that nobody polls never sees a request to
//! spill. So each aggregation is listed here, and a neighbour that would otherwise fail spills it
//! from its own thread.
//!
//! The neighbour holds no lock while it waits for an aggregation's. An aggregation that is locked
//! waits for no other, since it charges its account directly or else a pool that is not a
//! `DataFusionPool`.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, Weak};

use datafusion::execution::memory_pool::MemoryPool;
use memctx::{Account, unmetered};

use crate::{limits, lock};

pub(crate) trait Reclaimable: Send + Sync {
    fn account(&self) -> &Account;

    fn pool(&self) -> &Arc<dyn MemoryPool>;

    /// Writes what it can to disk, once its current call has ended.
    fn spill(&self, only_if_asked: bool);
}

/// One list serves the whole process, since pools that share an account know nothing of each other.
static OPERATORS: Mutex<Vec<Weak<dyn Reclaimable>>> = Mutex::new(Vec::new());

/// Lists `operator` until it is dropped.
pub(crate) fn register(operator: Weak<dyn Reclaimable>) {
    let mut operators = lock(&OPERATORS);
    // Dropped operators are cleared out only when the list is full, which takes constant time on
    // average.
    if operators.len() == operators.capacity() {
        operators.retain(|operator| operator.strong_count() > 0);
    }
    unmetered(|| {
        let live = operators.len();
        operators.reserve(live);
        operators.push(operator);
    });
}

fn live() -> Vec<Arc<dyn Reclaimable>> {
    lock(&OPERATORS).iter().filter_map(Weak::upgrade).collect()
}

fn under(account: &Account) -> Vec<Arc<dyn Reclaimable>> {
    live().into_iter().filter(|operator| limits::is_under(operator.account(), account)).collect()
}

/// Spills the aggregations that share a limit with `account`, largest first, until it has room for
/// `bytes`. Returns whether there were any.
pub(crate) fn make_room(account: &Account, bytes: usize) -> bool {
    let mut operators = under(limits::fullest(account));
    operators.sort_by_cached_key(|operator| Reverse(operator.account().used()));
    let needed = operators.iter().take_while(|_| account.available() < bytes);
    needed.for_each(|operator| operator.spill(false));
    !operators.is_empty()
}

/// Spills the aggregations under `account` that have been asked to and have not answered.
pub(crate) fn answer_requests(account: &Account) {
    under(account).iter().for_each(|operator| operator.spill(true));
}

/// Spills every aggregation that draws on `pool`, which cannot say how much room it has.
pub(crate) fn empty(pool: &Arc<dyn MemoryPool>) {
    live().iter().filter(|it| Arc::ptr_eq(it.pool(), pool)).for_each(|it| it.spill(false));
}
