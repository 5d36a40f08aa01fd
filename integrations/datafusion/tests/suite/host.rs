//! Accounts that draw on one of DataFusion's own pools.

use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, TrackConsumersPool,
};
use memctx::allocator_api2::vec::Vec;
use memctx::{AllocSet, Limit, Reason, Root, VecExt};
use memctx_datafusion::account_drawing_on;

use crate::{MIB, holding, spiller};

#[test]
fn a_context_is_refused_by_the_pool_and_overdraws_it() {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(4 * MIB));
    let _sort = holding(&pool, spiller("sort"), 3 * MIB);
    let account = account_drawing_on(&pool, MemoryConsumer::new("join"), Limit::NONE);
    let root = Root::builder("table", AllocSet::new()).account(&account).build().unwrap();
    let row = vec![0_u8; 2 * MIB];

    let refusal = Vec::new_in(&root).try_extend_from_slice(&row).unwrap_err();
    assert_eq!((refusal.reason(), refusal.refused_by()), (Reason::Budget, Some("join")));
    assert_eq!(pool.reserved(), 3 * MIB + root.held());

    let mut forced = Vec::new_in(root.overdraft());
    forced.try_extend_from_slice(&row).unwrap();
    assert!(root.held() > 2 * MIB);
    assert_eq!(pool.reserved(), 3 * MIB + root.held());

    drop(forced);
    drop(root);
    assert_eq!(pool.reserved(), 3 * MIB);
}

#[test]
fn the_accounts_own_limit_refuses_without_charging_the_pool() {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(4 * MIB));
    let account = account_drawing_on(&pool, MemoryConsumer::new("join"), Limit::hard(MIB));
    assert_eq!(account.reserve(2 * MIB).unwrap_err().reason(), Reason::Limit);
    assert_eq!(pool.reserved(), 0);
}

#[test]
fn a_huge_request_does_not_wrap_the_pools_total() {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(4 * MIB));
    let _sort = holding(&pool, spiller("sort"), MIB);
    let account = account_drawing_on(&pool, MemoryConsumer::new("join"), Limit::NONE);
    assert!(account.reserve(usize::MAX).is_err());
    assert_eq!(pool.reserved(), MIB);
}

#[test]
fn the_whole_account_is_one_consumer_with_one_fair_share() {
    let tracked = Arc::new(TrackConsumersPool::new(FairSpillPool::new(4 * MIB), NonZeroUsize::MIN));
    let pool: Arc<dyn MemoryPool> = tracked.clone();
    let _other = spiller("sort").register(&pool);
    let account = account_drawing_on(&pool, spiller("join"), Limit::NONE);

    let left = account.child("left", Limit::NONE).reserve(2 * MIB).unwrap();
    assert!(account.child("right", Limit::NONE).reserve(1).is_err());

    let join = || tracked.metrics().into_iter().find(|consumer| consumer.name == "join");
    drop(account);
    assert_eq!(join().unwrap().reserved, 2 * MIB);
    drop(left);
    assert!(join().is_none());
}
