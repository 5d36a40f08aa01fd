//! Floors that change, and charges that move across them.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use memctx::{Account, Limit, Reason};

use crate::support::{Host, scaled};

#[test]
fn a_plain_child_can_be_given_a_floor_and_lose_it() {
    let server = Account::new("server", Limit::hard(100));
    let query = server.child("query", Limit::NONE);
    let mut rows = query.reserve(30).unwrap();
    query.set_floor(30).unwrap();
    assert_eq!(server.peak(), 30);
    query.set_floor(80).unwrap();
    let _rest = server.reserve(20).unwrap();
    rows.try_grow(50).unwrap();
    assert!(rows.try_grow(1).is_err());
    rows.shrink(70);
    assert_eq!((query.floor(), query.used(), server.used()), (80, 10, 100));
    query.set_floor(0).unwrap();
    assert_eq!(server.used(), 30);
    query.set_floor(50).unwrap();
    drop((rows, query));
    assert_eq!(server.used(), 20);
}

#[test]
fn a_floor_that_is_refused_stays_as_it_was() {
    let server = Account::new("server", Limit::hard(100));
    let query = server.guaranteed_child("query", Limit::NONE, 40).unwrap();
    let other = server.child("other", Limit::NONE);
    let (flag, _held) = (other.spill_flag(), other.reserve(50).unwrap());
    for floor in [usize::MAX, 51] {
        assert!(!flag.is_requested());
        let error = query.set_floor(floor).unwrap_err();
        assert_eq!((error.requester(), error.refused_by()), ("query", Some("server")));
        assert_eq!((query.floor(), server.used(), server.peak()), (40, 90, 90));
    }
    assert!(flag.is_requested());
}

#[test]
fn the_floor_of_a_top_account_is_drawn_from_its_budget() {
    let host = Host::with_limit(100);
    let join = Account::drawing_on("join", Limit::NONE, host.clone());
    join.set_floor(60).unwrap();
    let calls = host.calls();
    drop(join.reserve(60).unwrap());
    assert_eq!((host.drawn(), host.calls()), (60, calls));
    assert_eq!(join.set_floor(101).unwrap_err().reason(), Reason::Budget);
    let table = join.reserve(90).unwrap();
    assert_eq!((join.floor(), host.drawn()), (60, 90));
    drop((table, join));
    assert_eq!(host.drawn(), 0);
}

#[test]
fn a_holder_is_asked_once_its_floor_is_lowered() {
    let server = Account::new("server", Limit::hard(100));
    let query = server.guaranteed_child("query", Limit::NONE, 80).unwrap();
    let sort = query.child("sort", Limit::NONE);
    let (flag, _runs) = (sort.spill_flag(), sort.reserve(80).unwrap());
    assert!(server.reserve(30).is_err() && !flag.is_requested());
    query.set_floor(0).unwrap();
    assert!(server.reserve(30).is_err() && flag.is_requested());
}

#[test]
fn reports_on_other_threads_do_not_keep_a_dropped_floor_charged() {
    let (server, is_done) = (Account::new("server", Limit::hard(100)), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                server.report();
            }
        });
        (0..scaled(20_000)).for_each(|_| drop(server.guaranteed_child("query", Limit::NONE, 60)));
        is_done.store(true, SeqCst);
    });
    assert_eq!((server.refusals(), server.used()), (0, 0));
}

#[test]
fn a_move_across_floors_that_leaves_the_parent_as_it_is_disturbs_nobody() {
    // The first parent is full. In the second, a passing charge would show as a peak.
    for limit in [Limit::hard(100), Limit::soft(100)] {
        let server = Account::new("server", limit);
        let [scan, join] =
            [(); 2].map(|()| server.guaranteed_child("op", Limit::NONE, 10).unwrap());
        let bystander = server.child("bystander", Limit::NONE);
        let (flag, _held) = (bystander.spill_flag(), bystander.reserve(30).unwrap());
        let mut batch = scan.reserve(60).unwrap();
        batch.move_to(&join).unwrap();
        assert_eq!([scan.used(), join.used(), server.used(), server.peak()], [0, 60, 100, 100]);
        assert!(!flag.is_requested() && server.refusals() == 0);
    }
}

#[test]
fn a_move_out_of_a_floor_needs_room_for_what_the_floor_keeps() {
    let server = Account::new("server", Limit::hard(100));
    let scan = server.guaranteed_child("scan", Limit::NONE, 40).unwrap();
    let (mut batch, mut rest) = (scan.reserve(60).unwrap(), server.reserve(1).unwrap());
    let join = server.child("join", Limit::NONE);
    assert!(batch.move_to(&join).is_err());
    assert_eq!([scan.used(), join.used(), server.used(), server.peak()], [60, 0, 61, 61]);
    rest.shrink(1);
    batch.move_to(&join).unwrap();
    assert_eq!([scan.used(), join.used(), server.used()], [0, 60, 100]);
}
