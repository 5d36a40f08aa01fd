//! Requests that wait for room: their order, and how they end.

use std::{thread, time::Duration};

use memctx::{Account, Limit, Reason};

use crate::{
    support::{Host, scaled, waiters},
    task::{Task, at_once},
};

fn server(limit: usize) -> Account {
    Account::new("server", Limit::hard(limit))
}

#[test]
fn reservations_and_admissions_are_served_in_the_order_of_their_first_polls() {
    let server = server(100);
    let held = server.reserve(100).unwrap();
    let (made_first, query) = (server.reserve_async(60), server.child("query", Limit::NONE));
    let first = Task::waiting(server.admit("first", Limit::hard(70), 60));
    let mut second = Task::waiting(query.reserve_async(60));
    let mut third = Task::waiting(server.admit("third", Limit::NONE, 60));
    let mut fourth = Task::waiting(made_first);

    drop(held);
    let first = first.finish().unwrap();
    assert_eq!((first.name(), first.limit(), first.floor()), ("first", Limit::hard(70), 60));
    assert!(!second.is_done() && !third.is_done() && !fourth.is_done());
    drop(first);
    assert!(!third.is_done() && !fourth.is_done());
    drop(second.finish().unwrap());
    assert!(!fourth.is_done());
    drop(third.finish().unwrap());
    assert_eq!(fourth.finish().unwrap().size(), 60);
    assert_eq!((server.used(), server.peak(), server.refusals()), (0, 100, 0));
}

#[test]
fn a_small_request_cannot_overtake_a_large_one() {
    let server = server(100);
    let mut held = server.reserve(50).unwrap();
    let large = Task::waiting(server.reserve_async(90));
    let mut small = Task::waiting(server.child("other", Limit::NONE).reserve_async(10));
    held.shrink(39);
    assert!(!small.is_done() && large.wakes() == 0);
    held.shrink(1);
    // The room is the waiter's before its task has run.
    assert!(server.reserve(1).is_err() && !small.is_done());
    drop(held);
    assert_eq!((large.wakes(), small.wakes(), server.used()), (1, 1, 100));
}

#[test]
fn a_query_that_waits_at_its_own_limit_delays_no_other() {
    let server = server(100);
    let query = server.child("query", Limit::hard(30));
    let held = query.reserve(30).unwrap();
    let mut stuck = Task::waiting(query.reserve_async(20));
    let other = at_once(server.child("other", Limit::NONE).reserve_async(70)).unwrap();
    let admission = Task::waiting(server.admit("next", Limit::NONE, 70));
    drop(other);
    let _next = admission.finish().unwrap();
    assert!(!stuck.is_done());
    drop(held);
    assert!(stuck.finish().is_ok());
}

#[test]
fn a_request_keeps_its_seniority_when_it_moves_to_a_higher_limit() {
    let server = server(100);
    let query = server.child("query", Limit::hard(60));
    let (own, mut others) = (query.reserve(20).unwrap(), server.reserve(80).unwrap());
    let mut older = Task::waiting(query.reserve_async(50));
    let mut younger = Task::waiting(server.reserve_async(25));
    drop(own);
    others.shrink(10);
    assert!(!older.is_done() && !younger.is_done());
    others.shrink(20);
    assert!(older.is_done() && !younger.is_done());
}

#[test]
fn a_request_within_a_floor_does_not_wait_behind_others() {
    let server = server(100);
    let query = server.guaranteed_child("query", Limit::NONE, 50).unwrap();
    let (operator, _rest) = (query.child("operator", Limit::NONE), server.reserve(50).unwrap());
    let mut ahead = Task::waiting(query.reserve_async(90));
    let within = at_once(operator.reserve_async(50)).unwrap();

    // This one fits within the floor only after a release, which the server never sees.
    let later = Task::waiting(operator.reserve_async(40));
    drop(within);
    assert!(later.finish().is_ok() && !ahead.is_done());
    assert_eq!(at_once(server.reserve_async(0)).unwrap().size(), 0);
}

#[test]
fn an_admitted_query_passes_a_waiting_admission() {
    let server = server(100);
    let running = at_once(server.admit("running", Limit::NONE, 60)).unwrap();
    let mut next = Task::waiting(server.admit("next", Limit::NONE, 60));
    let rows = at_once(running.reserve_async(90)).unwrap();
    let more = Task::waiting(running.reserve_async(80));
    drop(rows);
    assert!(more.finish().is_ok() && !next.is_done());
    drop(running);
    assert!(next.finish().is_ok());
}

/// Otherwise the three would wait for each other.
#[test]
fn an_admitted_query_passes_a_reservation_that_waits_behind_an_admission() {
    let server = server(100);
    let running = at_once(server.admit("running", Limit::NONE, 60)).unwrap();
    let next = Task::waiting(server.admit("next", Limit::NONE, 60));
    let mut between = Task::waiting(server.reserve_async(35));
    drop(at_once(running.reserve_async(70)).unwrap());
    assert!(!between.is_done());
    drop(running);
    assert!(next.finish().is_ok() && between.finish().is_ok());
}

#[test]
fn an_admitted_query_waits_behind_a_reservation_that_is_first_in_line() {
    let server = server(100);
    let running = server.guaranteed_child("running", Limit::NONE, 60).unwrap();
    let first = Task::waiting(server.reserve_async(50));
    let _next = Task::waiting(server.admit("next", Limit::NONE, 60));
    let rows = Task::waiting(running.reserve_async(70));
    drop(first);
    assert!(rows.finish().is_ok());
}

#[test]
fn dropping_a_future_gives_up_its_place() {
    let server = server(100);
    let _held = server.reserve(50).unwrap();
    let large = Task::waiting(server.admit("large", Limit::NONE, 90));
    let small = Task::waiting(server.reserve_async(10));
    drop((large, server.reserve_async(5)));
    let _small = small.finish().unwrap();
    assert_eq!((server.used(), waiters(&server), server.refusals()), (60, 0, 0));
}

#[test]
fn dropping_a_future_that_was_served_passes_its_bytes_on() {
    let server = server(100);
    let held = server.reserve(100).unwrap();
    let reservation = Task::waiting(server.reserve_async(70));
    let admission = Task::waiting(server.admit("query", Limit::NONE, 80));
    drop(held);
    assert_eq!((server.used(), admission.wakes()), (70, 0));
    drop(reservation);
    assert_eq!((server.used(), admission.wakes()), (80, 1));
    drop(admission);
    assert_eq!((server.used(), server.report().entries().len()), (0, 1));
}

#[test]
fn a_request_that_could_never_fit_fails_at_once_and_asks_nobody() {
    let server = server(100);
    let query = server.child("query", Limit::hard(500));
    let (flag, _held) = (query.spill_flag(), query.reserve(10).unwrap());
    let error = at_once(query.reserve_async(101)).unwrap_err();
    assert_eq!((error.reason(), error.refused_by()), (Reason::Limit, Some("server")));
    let error = at_once(server.admit("large", Limit::NONE, 101)).unwrap_err();
    assert_eq!((error.requester(), error.requested()), ("large", 101));
    assert!(!flag.is_requested());

    let _ahead = Task::waiting(server.reserve_async(100));
    assert!(at_once(query.reserve_async(usize::MAX)).is_err());
    assert_eq!((server.refusals(), query.refusals(), waiters(&server)), (2, 1, 1));
}

#[test]
fn a_request_that_an_account_with_a_floor_cannot_count_fails_at_once() {
    let server = Account::new("server", Limit::NONE);
    let query = server.guaranteed_child("query", Limit::hard(usize::MAX - 1), 10).unwrap();
    if let Ok(bytes) = usize::try_from(1u64 << 63) {
        assert_eq!(at_once(query.reserve_async(bytes)).unwrap_err().reason(), Reason::Overflow);
    }
}

#[test]
fn lowering_a_limit_fails_those_that_no_longer_could_fit() {
    let server = server(100);
    let _held = server.reserve(100).unwrap();
    let [mut first, large, mut last] = [50, 51, 10].map(|n| Task::waiting(server.reserve_async(n)));
    server.set_limit(Limit::hard(50));
    assert_eq!(large.finish().unwrap_err().limit(), Some(50));
    assert!(!first.is_done() && !last.is_done());
}

#[test]
fn lowering_a_limit_fails_a_request_that_waits_at_a_lower_account() {
    let server = server(100);
    let query = server.child("query", Limit::hard(60));
    let _held = query.reserve(20).unwrap();
    let request = Task::waiting(query.reserve_async(50));
    server.set_limit(Limit::hard(40));
    assert_eq!(request.finish().unwrap_err().refused_by(), Some("server"));
}

#[test]
fn raising_a_limit_or_changing_a_floor_serves_waiters() {
    let server = server(100);
    let idle = server.guaranteed_child("idle", Limit::NONE, 100).unwrap();
    let [first, mut second] = [20, 30].map(|bytes| Task::waiting(server.reserve_async(bytes)));
    server.set_limit(Limit::hard(120));
    let _first = first.finish().unwrap();
    assert!(!second.is_done());
    idle.set_floor(70).unwrap();
    let second = second.finish().unwrap();

    let _ahead = Task::waiting(server.reserve_async(100));
    drop(second);
    let query = server.child("query", Limit::NONE);
    let behind = Task::waiting(query.reserve_async(25));
    query.set_floor(25).unwrap();
    assert!(behind.finish().is_ok());
}

#[test]
fn moving_a_charge_away_serves_waiters() {
    let server = server(100);
    let (scan, join) = (server.child("scan", Limit::hard(50)), server.child("join", Limit::NONE));
    let mut batch = scan.reserve(50).unwrap();
    let next = Task::waiting(scan.reserve_async(50));
    batch.move_to(&join).unwrap();
    assert!(next.finish().is_ok());
}

#[test]
fn a_budget_or_an_injected_fault_ends_a_wait() {
    let host = Host::with_limit(50);
    let server = Account::drawing_on("server", Limit::hard(100), host.clone());
    assert_eq!(at_once(server.reserve_async(51)).unwrap_err().reason(), Reason::Budget);
    let held = server.reserve(50).unwrap();
    let [large, small] = [60, 40].map(|bytes| Task::waiting(server.reserve_async(bytes)));
    drop(held);
    assert_eq!(large.finish().unwrap_err().reason(), Reason::Budget);
    let held = small.finish().unwrap();

    let request = Task::waiting(server.reserve_async(61));
    server.set_limit(Limit::hard(60));
    assert!(request.finish().is_err());
    let request = Task::waiting(server.reserve_async(30));
    let _fault = server.fail_nth_request(1);
    drop(held);
    assert_eq!(request.finish().unwrap_err().reason(), Reason::Injected);
    assert_eq!((server.used(), host.drawn()), (0, 0));
}

#[test]
fn the_blocking_forms_time_out_and_leave_the_queue() {
    let server = server(100);
    let (query, _held) = (server.child("query", Limit::NONE), server.reserve(80).unwrap());
    for timeout in [Duration::ZERO, Duration::from_millis(2)] {
        let error = query.reserve_timeout(30, timeout).unwrap_err();
        assert_eq!(
            error.to_string(),
            "out of memory: \"query\" asked for 30 bytes, but its time ran out waiting at account \
             \"server\", which uses 80 of its hard limit of 100 bytes"
        );
        let error = server.admit_timeout("next", Limit::NONE, 30, timeout).unwrap_err();
        assert_eq!((error.reason(), error.requester()), (Reason::Timeout, "next"));
    }
    assert_eq!((server.used(), waiters(&server), server.refusals()), (80, 0, 4));
    assert!(query.reserve_timeout(20, Duration::ZERO).is_ok());
    assert_eq!(query.reserve_timeout(101, Duration::MAX).unwrap_err().reason(), Reason::Limit);
}

#[test]
fn blocked_threads_are_served_by_a_release() {
    let server = server(100);
    let held = server.reserve(100).unwrap();
    thread::scope(|scope| {
        let rows = scope.spawn(|| server.reserve_timeout(30, Duration::MAX));
        let query = scope.spawn(|| server.admit_timeout("query", Limit::NONE, 70, Duration::MAX));
        while waiters(&server) < 2 {
            thread::yield_now();
        }
        drop(held);
        let _served = (rows.join().unwrap().unwrap(), query.join().unwrap().unwrap());
        assert_eq!(server.used(), 100);
    });
}

#[test]
fn thousands_are_served_one_by_one_and_each_is_woken_once() {
    let count = scaled(10_000);
    let server = server(1);
    let mut held = server.reserve(1).unwrap();
    let queries: Vec<_> = (0..count).map(|_| server.child("query", Limit::NONE)).collect();
    let tasks: Vec<_> = queries.iter().map(|query| Task::waiting(query.reserve_async(1))).collect();
    for task in tasks {
        assert_eq!(task.wakes(), 0);
        drop(held);
        assert_eq!(task.wakes(), 1);
        held = task.finish().unwrap();
    }
    assert_eq!((server.peak(), waiters(&server)), (1, 0));
}

/// This would take minutes if each change of the limit looked at every waiter.
#[test]
fn thousands_are_served_by_a_limit_that_rises_in_small_steps() {
    let count = scaled(10_000);
    let server = server(1);
    let _held = server.reserve(1).unwrap();
    let tasks: Vec<_> = (0..count).map(|_| Task::waiting(server.reserve_async(1))).collect();
    for (served, task) in tasks.iter().enumerate() {
        server.set_limit(Limit::hard(served + 2));
        assert_eq!((task.wakes(), server.used()), (1, served + 2));
    }
}

/// Each charge makes a holder grow, which has the waiters looked at again from inside that charge.
#[test]
fn thousands_of_holders_are_served_within_a_floor_by_one_release() {
    let count = scaled(10_000);
    let server = server(count);
    let query = server.guaranteed_child("query", Limit::NONE, count).unwrap();
    let held = query.reserve(count).unwrap();
    let operators: Vec<_> = (0..count).map(|_| query.child("operator", Limit::NONE)).collect();
    let _flags: Vec<_> = operators.iter().map(Account::spill_flag).collect();
    let tasks: Vec<_> = operators.iter().map(|op| Task::waiting(op.reserve_async(1))).collect();
    drop(held);
    assert!(query.used() == count && tasks.iter().all(|task| task.wakes() == 1));
}
