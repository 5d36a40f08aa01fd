//! Taking a step of a lease, and recalling it, while a limit comes near.

use memctx::{Account, Limit, Reservation};

use crate::{explore, race, task::Task};

/// A server, and a query with a lease. A tenant between them has a floor that it has used up.
fn leasing(has_tenant: bool) -> ([Account; 2], Option<Reservation>) {
    let server = Account::new("server", Limit::hard(1000));
    let tenant = has_tenant.then(|| server.guaranteed_child("tenant", Limit::NONE, 5).unwrap());
    let query = tenant.as_ref().unwrap_or(&server).child("query", Limit::NONE);
    query.set_lease(100);
    let fixed = tenant.as_ref().unwrap_or(&server).reserve(5).ok();
    ([server, query], fixed)
}

#[test]
fn a_step_races_a_lowered_limit() {
    for limit in [Limit::hard(50), Limit::soft(50)] {
        explore(move || {
            let ([server, query], _fixed) = leasing(false);
            let _held =
                race(&query, |query| query.reserve(10).unwrap(), |_| server.set_limit(limit));
            assert_eq!(server.used(), 15);
        });
    }
}

#[test]
fn a_step_races_a_new_waiter() {
    for has_tenant in [false, true] {
        explore(move || {
            let ([server, query], _fixed) = leasing(has_tenant);
            let wait = |_| Task::waiting(server.reserve_async(1000));
            let _both = race(&query, |query| query.reserve(10).unwrap(), wait);
            assert_eq!(server.used(), 15, "a lease is active while a request waits");
        });
    }
}

#[test]
fn a_step_does_not_keep_a_new_waiter_from_room_that_it_could_have() {
    explore(|| {
        let ([server, query], _fixed) = leasing(false);
        let wait = |_| Task::start(server.reserve_async(985));
        let (_held, task) = race(&query, |query| query.reserve(10).unwrap(), wait);
        let _rest = task.finish().unwrap();
        assert_eq!(server.used(), 1000);
    });
}

#[test]
fn two_charges_that_each_need_a_lease_recalled_both_succeed() {
    explore(|| {
        let ([server, query], _fixed) = leasing(false);
        let _held = (query.reserve(10).unwrap(), server.reserve(885).unwrap());
        let take = |server: Account| server.reserve(50).unwrap();
        let _both = race(&server, take, take);
        assert_eq!(server.used(), 1000);
    });
}

#[test]
fn a_recall_races_a_charge_within_the_lease() {
    explore(|| {
        let ([server, query], _fixed) = leasing(false);
        drop(query.reserve(60).unwrap());
        let take = |_| server.reserve(950).ok();
        let (own, other) = race(&query, |query| query.reserve(50).ok(), take);
        assert!(own.is_none() || other.is_none());
        query.set_lease(0);
        assert_eq!(server.used(), 5 + query.used() + other.as_ref().map_or(0, Reservation::size));
    });
}
