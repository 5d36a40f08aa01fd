//! Accounts that charge their ancestors in steps.

use memctx::{Account, AllocSet, Limit, Reservation, Root};

use crate::{
    support::{Host, KIB, MIB, layout, scaled},
    task::{Task, at_once},
};

/// A query that uses 10 bytes, and has leased `step` more.
fn leased(parent: &Account, step: usize) -> Reservation {
    let query = parent.child("query", Limit::NONE);
    query.set_lease(step);
    query.reserve(10).unwrap()
}

#[test]
fn hardly_any_charges_reach_the_top_and_nothing_stays_after_the_drop() {
    let host = Host::with_limit(usize::MAX);
    let server = Account::drawing_on("server", Limit::NONE, host.clone());
    let query = server.child("query", Limit::NONE);
    query.set_lease(MIB);
    let contexts = scaled(20_000).max(5000);
    for _ in 0..contexts {
        let cx = Root::builder("row", AllocSet::new()).account(&query).build().unwrap();
        cx.alloc_layout(layout(4 * KIB, 8));
    }
    assert!(host.calls() * 1000 < contexts, "{} calls", host.calls());
    assert!(query.used() == 0 && (1..=2 * MIB).contains(&server.used()));
    drop(query);
    assert_eq!((server.used(), host.drawn()), (0, 0));
}

#[test]
fn a_lease_stays_within_two_steps_of_the_total_until_it_is_ended() {
    let server = Account::new("server", Limit::NONE);
    let mut held = leased(&server, 100);
    for is_growing in [true, false] {
        for _ in 0..200 {
            if is_growing {
                held.try_grow(7).unwrap()
            } else {
                held.shrink(7)
            }
            assert!((held.size()..=held.size() + 200).contains(&server.used()));
        }
    }
    assert_eq!(server.report().entries()[1].leased, server.used() - 10);
    held.account().set_lease(0);
    held.try_grow(1).unwrap();
    assert_eq!(server.used(), 11);
}

#[test]
fn a_lease_causes_no_refusal_no_wait_and_no_request_to_spill() {
    let takers: [fn(&Account); 6] = [
        |server| drop(server.reserve(990).unwrap()),
        |server| drop(at_once(server.reserve_async(990)).unwrap()),
        |server| drop(at_once(server.admit("next", Limit::NONE, 990)).unwrap()),
        |server| server.child("next", Limit::NONE).set_floor(990).unwrap(),
        |server| server.reservation().force_grow(990),
        |server| server.set_limit(Limit::hard(10)),
    ];
    for take_the_rest in takers {
        let server = Account::new("server", Limit::hard(1000));
        let tenant = server.child("tenant", Limit::NONE);
        tenant.set_lease(50);
        let held = leased(&tenant, 100);
        let flag = held.account().spill_flag();
        assert!(server.used() >= 110);
        take_the_rest(&server);
        assert_eq!((server.used(), server.refusals(), flag.is_requested()), (10, 0, false));
    }
}

#[test]
fn a_lease_is_recalled_before_a_budget_has_the_last_word() {
    let host = Host::with_limit(1000);
    let server = Account::drawing_on("server", Limit::NONE, host.clone());
    let _held = leased(&server, 100);
    let _rest = server.reserve(990).unwrap();
    assert_eq!((host.drawn(), server.refusals()), (1000, 0));
}

#[test]
fn every_lease_is_recalled_before_a_waiter_asks_anyone_to_spill() {
    let server = Account::new("server", Limit::hard(1000));
    let held = [(); 3].map(|()| leased(&server, 100));
    let flag = held[0].account().spill_flag();
    let query = server.child("large", Limit::hard(970));
    let own = query.reserve(1).unwrap();
    // It waits at its own limit first, so the server's leases are still active when it gets there.
    let request = Task::waiting(query.reserve_async(970));
    assert_eq!(server.used(), 331);
    drop(own);
    assert!(request.finish().is_ok() && !flag.is_requested());
}

#[test]
fn no_step_is_taken_near_a_limit_or_while_a_request_waits() {
    let server = Account::new("server", Limit::hard(1000));
    let mut fixed = server.reserve(700).unwrap();
    let mut held = leased(&server, 100);
    assert_eq!(server.used(), 710);
    fixed.shrink(600);
    let request = Task::waiting(server.reserve_async(1000));
    held.try_grow(10).unwrap();
    assert_eq!(server.used(), 120);
    drop(request);
    held.try_grow(10).unwrap();
    assert_eq!(server.used(), 230);
}
