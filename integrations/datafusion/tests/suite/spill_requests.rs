//! How a request to spill reaches a DataFusion consumer.

use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use memctx::{Account, Limit};

use crate::{MIB, holding, pool_over, spiller};

/// A spillable consumer that holds 8 of a server's 10 MiB and has caused a refusal elsewhere.
fn asked_to_spill() -> MemoryReservation {
    let server = Account::new("server", Limit::hard(10 * MIB));
    let sort = holding(&pool_over(&server.child("query", Limit::NONE)), spiller("sort"), 8 * MIB);
    assert!(server.child("other", Limit::NONE).reserve(3 * MIB).is_err());
    sort
}

#[test]
fn idle_spillable_consumers_claim_no_share() {
    let pool = pool_over(&Account::new("query", Limit::hard(100 * MIB)));
    let _idle: Vec<_> = (0..128).map(|_| spiller("idle").register(&pool)).collect();
    let busy = spiller("busy").register(&pool);

    while busy.try_grow(MIB).is_ok() {}
    assert_eq!(busy.size(), 100 * MIB);
}

#[test]
fn a_consumer_that_is_asked_is_refused_and_can_grow_again_after_spilling() {
    let sort = asked_to_spill();
    let error = sort.try_grow(1).unwrap_err();
    assert!(matches!(&error, DataFusionError::ResourcesExhausted(why) if why.contains("spill")));
    assert_eq!(sort.size(), 8 * MIB);

    sort.free();
    for _ in 0..10 {
        sort.try_grow(MIB).unwrap();
    }
}

#[test]
fn a_consumer_may_grow_in_order_to_spill() {
    let sort = asked_to_spill();
    assert!(sort.try_grow(1).is_err());
    sort.try_grow(MIB).unwrap();
}

#[test]
fn a_consumer_that_is_merging_is_not_refused() {
    let sort = asked_to_spill();
    sort.new_empty().try_grow(MIB).unwrap();

    let sort = asked_to_spill();
    let _run = sort.split(MIB);
    sort.try_grow(MIB).unwrap();
}

#[test]
fn a_release_answers_the_request() {
    let sort = asked_to_spill();
    sort.shrink(4 * MIB);
    sort.try_grow(MIB).unwrap();
}

#[test]
fn a_soft_limit_refuses_the_consumers_that_can_spill_unless_they_are_within_a_floor() {
    let server = Account::new("server", Limit::soft(20 * MIB));
    let guaranteed = server.guaranteed_child("guaranteed", Limit::NONE, 4 * MIB).unwrap();
    let within_floor = holding(&pool_over(&guaranteed), spiller("sort"), 3 * MIB);
    let pool = pool_over(&server.child("query", Limit::NONE));
    let large = holding(&pool, spiller("large"), 8 * MIB);
    let small = holding(&pool, spiller("small"), 2 * MIB);
    let join = holding(&pool, MemoryConsumer::new("join"), 7 * MIB);

    join.try_grow(1).unwrap();
    within_floor.try_grow(1).unwrap();
    assert!(large.try_grow(1).is_err());
    assert!(small.try_grow(1).is_err());
}

#[test]
fn a_refused_consumer_asks_a_native_operator_to_spill() {
    let query = Account::new("query", Limit::hard(10 * MIB));
    let native = query.child("native", Limit::NONE);
    let (flag, _held) = (native.spill_flag(), native.reserve(9 * MIB).unwrap());

    let join = MemoryConsumer::new("join").register(&pool_over(&query));
    assert!(join.try_grow(2 * MIB).is_err());
    assert!(flag.is_requested());
}

#[test]
fn a_soft_limit_that_others_keep_exceeded_causes_no_tiny_spills() {
    let query = Account::new("query", Limit::soft(MIB));
    let _others = query.reserve(2 * MIB).unwrap();
    let sort = spiller("sort").register(&pool_over(&query));

    for _ in 0..3 {
        while sort.size() < 2 * MIB && sort.try_grow(4096).is_ok() {}
        assert_eq!(sort.free(), MIB);
    }
}
