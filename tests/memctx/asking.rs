//! Which holders are asked to spill, and how they hear of it.

use std::{thread, time::Duration};

use memctx::{Account, Limit, Reason, Reservation, SpillFlag};

use crate::{
    support::{Host, heap_allocations, scaled},
    task::{Task, at_once},
};

fn holder(parent: &Account, bytes: usize) -> (SpillFlag, Reservation) {
    let account = parent.child("holder", Limit::NONE);
    (account.spill_flag(), account.reserve(bytes).unwrap())
}

/// A full server, with a large holder and a smaller one.
fn two_holders() -> (Account, [SpillFlag; 2], [Reservation; 2]) {
    let server = Account::new("server", Limit::hard(100));
    let (large, small) = (holder(&server, 60), holder(&server, 40));
    (server, [large.0, small.0], [large.1, small.1])
}

fn asked(flags: &[SpillFlag; 2]) -> [bool; 2] {
    flags.each_ref().map(SpillFlag::is_requested)
}

#[test]
fn an_unspent_floor_below_a_holder_is_nothing_that_it_could_free() {
    let server = Account::new("server", Limit::hard(1000));
    let sort = server.child("sort", Limit::NONE);
    let _buffer = sort.guaranteed_child("buffer", Limit::NONE, 400).unwrap();
    let (sort_flag, (join_flag, _table)) = (sort.spill_flag(), holder(&server, 350));
    for _ in 0..1000 {
        assert!(server.reserve(300).is_err());
        assert!(join_flag.is_requested() && !sort_flag.is_requested());
    }
}

#[test]
fn a_holder_that_never_answers_is_passed_over_within_three_refusals() {
    let (server, flags, _held) = two_holders();
    assert!(server.reserve(10).is_err());
    assert_eq!(asked(&flags), [true, false]);
    assert!(server.reserve(10).is_err() && server.reserve(10).is_err());
    assert_eq!(asked(&flags), [true, true]);
}

#[test]
fn a_holder_that_freed_nothing_is_passed_over_until_it_grows() {
    let (server, flags, [mut large, mut small]) = two_holders();
    assert!(server.reserve(10).is_err());
    flags[0].clear();
    assert!(server.reserve(10).is_err());
    assert_eq!(asked(&flags), [false, true]);

    small.shrink(1);
    flags[1].clear();
    large.try_grow(1).unwrap();
    assert!(server.reserve(10).is_err());
    assert_eq!(asked(&flags), [true, false]);
}

#[test]
fn what_the_flags_of_one_account_cannot_spill_adds_up() {
    let server = Account::new("server", Limit::hard(100));
    let ((first, parts), (other, _rows)) = (holder(&server, 80), holder(&server, 20));
    let second = parts.account().spill_flag();
    first.set_unspillable(40);
    second.set_unspillable(40);
    assert_eq!(server.request_spill(100), 20);
    assert!(other.is_requested() && !first.is_requested() && !second.is_requested());

    second.set_unspillable(usize::MAX);
    assert_eq!(server.request_spill(100), 20);
    drop(second);
    assert_eq!(server.request_spill(100), 60);
    assert!(first.is_requested());
}

#[test]
fn a_holder_is_asked_only_for_what_it_says_it_can_spill() {
    let (server, flags, _held) = two_holders();
    flags[0].set_unspillable(60);
    (0..5).for_each(|_| assert!(server.reserve(50).is_err()));
    assert_eq!(asked(&flags), [false, true]);
    flags[0].set_unspillable(45);
    assert!(!flags[0].is_requested());
    server.request_spill(100);
    assert_eq!(asked(&flags), [true, true]);
}

#[test]
fn a_soft_limit_that_is_lowered_during_a_charge_asks_holders() {
    let host = Host::with_limit(usize::MAX);
    let server = Account::drawing_on("server", Limit::NONE, host.clone());
    let (flag, mut held) = holder(&server, 10);
    let same = server.clone();
    host.on_next_call(move || same.set_limit(Limit::soft(50)));
    held.try_grow(50).unwrap();
    assert!(server.is_over_soft_limit() && flag.is_requested());
}

#[test]
fn an_overdraft_past_a_hard_limit_asks_holders() {
    let (server, flags, _held) = two_holders();
    let mut overdraft = server.reservation();
    // The second time, the charge sets no new peak.
    for _ in 0..2 {
        overdraft.force_grow(10);
        assert!(asked(&flags).contains(&true));
        overdraft.shrink(10);
        flags.iter().for_each(SpillFlag::clear);
    }
}

#[test]
fn a_request_that_no_budget_could_grant_asks_nobody() {
    let server = Account::drawing_on("server", Limit::NONE, Host::with_limit(100));
    let (flag, _held) = holder(&server, 60);
    assert_eq!(server.reserve(isize::MAX as usize + 1).unwrap_err().reason(), Reason::Budget);
    assert!(!flag.is_requested() && server.peak() == 60);
    assert!(server.reserve(41).is_err() && flag.is_requested());
}

#[test]
fn a_host_can_ask_for_its_own_reasons() {
    let (server, flags, held) = two_holders();
    assert_eq!((server.request_spill(0), asked(&flags)), (0, [false, false]));
    assert_eq!((held[1].account().request_spill(1), asked(&flags)), (40, [false, true]));
    assert_eq!((server.request_spill(usize::MAX), asked(&flags)), (100, [true, true]));
    drop(flags);
    assert_eq!((server.request_spill(1), server.used(), server.refusals()), (0, 100, 0));
}

#[test]
fn a_request_wakes_every_future_that_still_awaits_the_flag() {
    let (server, [flag, _], _held) = two_holders();
    let [first, dropped, last] = [(); 3].map(|()| Task::waiting(flag.requested()));
    drop(dropped);
    server.request_spill(1);
    server.request_spill(1);
    assert_eq!((first.wakes(), last.wakes()), (1, 1));
    first.finish();
    at_once(flag.requested());

    // The flag is lowered before the last future has seen it, so that one waits on.
    flag.clear();
    let mut last = last;
    assert!(!last.is_done());
    server.request_spill(1);
    last.finish();
}

#[test]
fn a_waiter_asks_the_next_holder_when_one_frees_nothing_and_then_rests() {
    let (server, flags, [_large, mut small]) = two_holders();
    let mut request = Task::waiting(server.reserve_async(30));
    assert_eq!(asked(&flags), [true, false]);
    flags[0].clear();
    assert_eq!(asked(&flags), [false, true]);
    flags[1].clear();
    assert_eq!((asked(&flags), request.wakes()), ([false, false], 0));
    small.shrink(29);
    assert!(!request.is_done());
    small.shrink(1);
    assert!(request.finish().is_ok());
}

#[test]
fn a_waiter_asks_the_next_holder_when_one_leaves_or_a_new_one_appears() {
    let (server, [large, small], held) = two_holders();
    let _request = Task::waiting(server.reserve_async(30));
    drop(large);
    assert!(small.is_requested());
    drop(small);
    assert!(held[0].account().spill_flag().is_requested());
}

#[test]
fn a_waiter_asks_a_listening_holder_beside_a_silent_one() {
    let (server, flags, _held) = two_holders();
    let listener = Task::waiting(flags[1].requested());
    let _request = Task::waiting(server.reserve_async(30));
    listener.finish();

    let (server, flags, _held) = two_holders();
    let _request = Task::waiting(server.reserve_async(30));
    at_once(flags[1].requested());
}

#[test]
fn a_waiter_does_not_rely_on_its_own_flag() {
    let (_server, flags, held) = two_holders();
    let _request = Task::waiting(held[0].account().reserve_async(30));
    assert_eq!(asked(&flags), [true, true]);
}

#[test]
fn a_waiter_asks_a_holder_again_that_says_it_can_spill_more() {
    let server = Account::new("server", Limit::hard(100));
    let (flag, _table) = holder(&server, 100);
    let _request = Task::waiting(server.reserve_async(30));
    flag.set_unspillable(100);
    flag.clear();
    assert!(!flag.is_requested());
    flag.set_unspillable(0);
    assert!(flag.is_requested());
}

/// A task cannot spill bytes that were granted to it until it has polled their future.
#[test]
fn a_waiter_asks_a_holder_again_once_that_has_collected_its_own_request() {
    let server = Account::new("server", Limit::hard(100));
    let (sort, held) = (server.child("sort", Limit::NONE), server.reserve(100).unwrap());
    let flag = sort.spill_flag();
    let runs = Task::waiting(sort.reserve_async(80));
    let _next = Task::waiting(server.reserve_async(80));
    drop(held);
    assert!(flag.is_requested());
    flag.clear();
    let _runs = runs.finish().unwrap();
    assert!(flag.is_requested());
}

#[test]
fn blocked_threads_pass_over_a_holder_that_never_answers() {
    let (server, flags, [_large, small]) = two_holders();
    thread::scope(|scope| {
        let request = scope.spawn(|| server.reserve_timeout(30, Duration::MAX));
        while !flags[1].is_requested() {
            request.thread().unpark();
            thread::yield_now();
        }
        drop(small);
        assert!(request.join().unwrap().is_ok());
    });
}

#[test]
fn a_holder_that_grows_after_thousands_of_idle_flags_were_ranked_is_asked() {
    let server = Account::new("server", Limit::hard(100));
    let mut holders: Vec<_> = (0..scaled(10_000)).map(|_| holder(&server, 0)).collect();
    let _fixed = server.reserve(50).unwrap();
    assert!(server.reserve(60).is_err());
    holders[123].1.try_grow(20).unwrap();
    assert_eq!(heap_allocations(|| assert!(server.reserve(60).is_err())), 0);
    let asked = holders.iter().enumerate().filter(|(_, (flag, _))| flag.is_requested());
    assert_eq!(Vec::from_iter(asked.map(|(index, _)| index)), [123]);

    let _request = Task::waiting(server.reserve_async(60));
    holders[321].1.try_grow(20).unwrap();
    assert!(holders[321].0.is_requested());
}

#[test]
fn a_refusal_that_recalls_a_lease_and_wakes_a_holder_allocates_nothing() {
    let server = Account::new("server", Limit::hard(100));
    let query = server.child("query", Limit::NONE);
    query.set_lease(5);
    let (flag, _held) = holder(&query, 60);
    let listener = Task::waiting(flag.requested());
    assert_eq!(heap_allocations(|| assert!(server.reserve(41).is_err())), 0);
    listener.finish();
}
