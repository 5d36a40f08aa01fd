//! The contract of DataFusion's `MemoryPool`.

use std::thread;

use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit};
use memctx::{Account, Limit};

use crate::{MIB, holding, pool_over, spiller};

#[test]
fn a_refusal_charges_nothing_and_is_the_error_that_operators_spill_on() {
    let server = Account::new("server", Limit::hard(10 * MIB));
    let query = server.child("query", Limit::NONE);
    let pool = pool_over(&query);
    let join = holding(&pool, MemoryConsumer::new("join"), 6 * MIB);

    for bytes in [4 * MIB + 1, isize::MAX as usize, usize::MAX] {
        let error = join.try_grow(bytes).unwrap_err();
        assert!(matches!(error, DataFusionError::ResourcesExhausted(_)));
        assert_eq!([join.size(), pool.reserved(), server.used(), query.peak()], [6 * MIB; 4]);
    }
    join.try_grow(4 * MIB).unwrap();
}

#[test]
fn grow_succeeds_past_the_limit() {
    let query = Account::new("query", Limit::hard(10 * MIB));
    let pool = pool_over(&query);
    let sort = spiller("sort").register(&pool);

    sort.grow(12 * MIB);
    assert_eq!(pool.reserved(), 12 * MIB);
    assert!(query.check().is_err());
    assert!(sort.try_grow(1).is_err());
    sort.try_grow(0).unwrap();

    sort.shrink(3 * MIB);
    sort.try_grow(MIB).unwrap();
}

#[test]
fn split_reservations_are_charged_to_their_consumer_until_the_last_drops() {
    let query = Account::new("query", Limit::NONE);
    let pool = pool_over(&query);
    let mut first = holding(&pool, MemoryConsumer::new("sort"), 1000);
    let (split, taken, fresh) = (first.split(300), first.take(), first.new_empty());
    fresh.try_grow(50).unwrap();
    drop(first);

    let holders = query.largest_holders(5);
    assert_eq!(holders.len(), 1);
    assert_eq!(holders[0].bytes(), 1050);

    drop((taken, fresh));
    assert_eq!(query.used(), 300);
    drop(split);
    assert_eq!(query.used(), 0);
}

#[test]
fn consumers_with_one_name_are_kept_apart() {
    let query = Account::new("query", Limit::NONE);
    let pool = pool_over(&query);
    let mut scans: Vec<_> =
        (0..200).map(|_| holding(&pool, MemoryConsumer::new("scan"), 10)).collect();

    while scans.pop().is_some() {
        assert_eq!(query.used(), 10 * scans.len());
    }
}

#[test]
fn a_report_names_a_consumer_while_it_is_registered() {
    let server = Account::new("server", Limit::NONE);
    let pool = pool_over(&server.child("query", Limit::NONE));
    let idle = MemoryConsumer::new("HashJoinInput[3]").register(&pool);
    assert!(server.report().to_string().contains("HashJoinInput[3]"));

    drop(idle);
    assert!(!server.report().to_string().contains("HashJoinInput[3]"));
}

#[test]
fn a_refusal_names_the_largest_holders_in_other_queries_first_to_last() {
    let server = Account::new("server", Limit::hard(10 * MIB));
    let [ours, theirs] = ["ours", "theirs"].map(|name| pool_over(&server.child(name, Limit::NONE)));
    let _held = [("window", 3), ("join", 6)]
        .map(|(name, mib)| holding(&theirs, MemoryConsumer::new(name), mib * MIB));

    let error = spiller("sort").register(&ours).try_grow(2 * MIB).unwrap_err().to_string();
    let (refusal, holders) = error.split_once("Largest holders:\n").unwrap();
    assert!(refusal.contains("sort") && refusal.contains("server"), "{error}");
    let holders: Vec<_> = holders.lines().collect();
    assert!(holders[0].contains("theirs") && holders[0].contains("join"), "{error}");
    assert!(holders[1].contains("window"), "{error}");
}

#[test]
fn the_memory_limit_is_the_tightest_one_now_in_force() {
    let server = Account::new("server", Limit::NONE);
    let query = server.child("query", Limit::soft(MIB));
    let pool = pool_over(&query);
    assert!(matches!(pool.memory_limit(), MemoryLimit::Infinite));

    query.set_limit(Limit::hard(900));
    assert!(matches!(pool.memory_limit(), MemoryLimit::Finite(900)));
    server.set_limit(Limit::hard(500));
    assert!(matches!(pool.memory_limit(), MemoryLimit::Finite(500)));
}

#[test]
fn a_wrapping_pool_need_not_forward_register() {
    let query = Account::new("query", Limit::hard(100));
    let inner = pool_over(&query);
    let outer = pool_over(&Account::new("elsewhere", Limit::NONE));
    let reservation = MemoryConsumer::new("join").register(&outer);

    inner.try_grow(&reservation, 100).unwrap();
    assert!(inner.try_grow(&reservation, 1).is_err());
    inner.shrink(&reservation, 100);
    assert_eq!(query.used(), 0);
}

#[test]
fn racing_reservations_stay_within_the_limit_and_return_to_zero() {
    let query = Account::new("query", Limit::hard(1000));
    let pool = pool_over(&query);
    let common = spiller("repartition").register(&pool);

    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for bytes in (1..600).cycle().take(2000) {
                    let own = spiller("sort").register(&pool);
                    for reservation in [&common.new_empty(), &own] {
                        let charged = reservation.try_grow(bytes).map_or(0, |()| bytes);
                        assert_eq!(reservation.size(), charged);
                        assert!(pool.reserved() <= 1000);
                    }
                }
            });
        }
    });
    assert_eq!(query.used(), 0);
}
