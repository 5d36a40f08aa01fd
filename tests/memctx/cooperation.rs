//! Operators that are asked to spill.

use std::{sync::Barrier, thread};

use memctx::{Account, Bump, Limit, Root};

use crate::support::{KIB, MIB, layout};

#[test]
fn idle_spillable_children_claim_no_share() {
    let parent = Account::new("parent", Limit::hard(100 * MIB));
    let idle: Vec<_> = (0..128).map(|_| parent.child("idle", Limit::NONE).spill_flag()).collect();
    let busy = parent.child("busy", Limit::NONE);
    let flag = busy.spill_flag();
    let cx = Root::builder("busy", Bump::new()).account(&busy).build().unwrap();
    while cx.try_alloc_layout(layout(8 * KIB, 8)).is_ok() {}
    assert!(busy.used() >= 95 * MIB && flag.is_requested());
    assert!(!idle.iter().any(|flag| flag.is_requested()));
}

#[test]
fn the_largest_holders_are_asked_until_they_cover_the_excess() {
    let parent = Account::new("parent", Limit::hard(100));
    let operators = [10, 40, 30, 20].map(|bytes| {
        let account = parent.child("query", Limit::NONE).child("operator", Limit::NONE);
        (account.spill_flag(), account.reserve(bytes).unwrap())
    });
    let asked = || operators.each_ref().map(|(flag, _)| flag.is_requested());
    assert_eq!(asked(), [false; 4]);
    for (wanted, expected) in [
        (5, [false, true, false, false]),
        (40, [false, true, false, false]),
        (41, [false, true, true, false]),
    ] {
        assert!(parent.reserve(wanted).is_err());
        assert_eq!(asked(), expected);
    }
    operators.iter().for_each(|(flag, _)| flag.clear());
    parent.set_limit(Limit::soft(20));
    assert_eq!(asked(), [false, true, true, true]);
}

#[test]
fn a_soft_limit_asks_and_never_refuses() {
    let account = Account::new("sort", Limit::soft(100));
    let (flag, mut held) = (account.spill_flag(), account.reserve(100).unwrap());
    assert!(!account.is_over_soft_limit() && !flag.is_requested());
    held.try_grow(MIB).unwrap();
    assert!(account.is_over_soft_limit() && flag.is_requested() && account.check().is_ok());
}

#[test]
fn a_holder_within_its_floor_or_under_another_account_is_left_alone() {
    let server = Account::new("server", Limit::NONE);
    let query = server.child("query", Limit::hard(100));
    let floored = query.guaranteed_child("floored", Limit::NONE, 80).unwrap();
    let operators = [
        (floored, 80),
        (query.child("small", Limit::NONE), 5),
        (server.child("other", Limit::NONE), 500),
    ];
    let operators =
        operators.map(|(account, bytes)| (account.spill_flag(), account.reserve(bytes).unwrap()));
    assert!(query.reserve(90).is_err());
    assert_eq!(operators.map(|(flag, _)| flag.is_requested()), [false, true, false]);
}

#[test]
fn two_operators_that_must_allocate_in_order_to_spill_both_finish() {
    let (parent, both_full) = (Account::new("parent", Limit::hard(2 * MIB)), Barrier::new(2));
    let operator = || {
        let account = parent.child("operator", Limit::NONE);
        let for_spilling = account.guaranteed_child("spill buffer", Limit::NONE, 80 * KIB).unwrap();
        let flag = account.spill_flag();
        let build = |name, account| Root::builder(name, Bump::new()).account(account).build();
        let (mut rows, mut buffer) =
            (build("rows", &account).unwrap(), build("buffer", &for_spilling).unwrap());
        for _ in 0..50 {
            both_full.wait();
            while !flag.is_requested() && rows.try_alloc([0u8; 500]).is_ok() {}
            both_full.wait();
            buffer.scope(|cx| cx.try_alloc_layout(layout(64 * KIB, 8)).map(drop)).unwrap();
            rows.reset();
            flag.clear();
        }
    };
    thread::scope(|scope| {
        scope.spawn(operator);
        scope.spawn(operator);
    });
    assert!(parent.used() == 0 && parent.refusals() >= 50);
}

#[test]
fn among_thousands_only_as_many_as_needed_are_asked() {
    let parent = Account::new("parent", Limit::hard(40_000));
    let operators: Vec<_> = (0..4000)
        .map(|_| parent.child("operator", Limit::NONE))
        .map(|account| (account.spill_flag(), account.reserve(10).unwrap()))
        .collect();
    for (wanted, asked) in [(40_001, 0), (30_001, 3001)] {
        assert!(parent.reserve(wanted).is_err());
        assert_eq!(operators.iter().filter(|(flag, _)| flag.is_requested()).count(), asked);
    }
}
