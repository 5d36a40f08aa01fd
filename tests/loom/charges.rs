//! Racing charges, releases and moves, under nested limits and floors.

use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use memctx::{Account, Budget, Limit, Reservation};

use crate::{explore, outcomes, race};

/// A charge takes the routine path only below a peak that each account has reached already.
#[derive(Clone, Copy)]
enum Path {
    Planned,
    Routine,
}

impl Path {
    fn prepare(self, account: &Account, peak: usize) {
        if let Self::Routine = self {
            drop(account.reserve(peak).unwrap());
        }
    }
}

macro_rules! on_each_path {
    ($($model:ident),* $(,)?) => {$(
        mod $model {
            #[test]
            fn planned() {
                super::$model(super::Path::Planned);
            }
            #[test]
            fn routine() {
                super::$model(super::Path::Routine);
            }
        }
    )*};
}

on_each_path!(
    one_of_two_gets_the_last_room,
    siblings_race_for_their_parents_room,
    charges_that_both_fit_both_count,
    a_release_makes_room_for_a_racer,
    two_charges_cross_a_floor_together,
    a_release_and_a_charge_meet_at_a_floor,
    a_floor_is_kept_from_a_sibling,
    a_move_races_for_its_targets_room,
);

fn size(reservation: &Option<Reservation>) -> usize {
    reservation.as_ref().map_or(0, Reservation::size)
}

/// Reserves, and looks at the totals while the racer may be half way through its own charge.
fn reserve(account: &Account, bytes: usize) -> Option<Reservation> {
    let reservation = account.reserve(bytes).ok();
    account.check().unwrap();
    reservation
}

fn one_of_two_gets_the_last_room(path: Path) {
    outcomes([(60, 0), (0, 50)], move || {
        let server = Account::new("server", Limit::hard(200));
        let query = server.child("query", Limit::hard(100));
        path.prepare(&query, 100);
        let (a, b) = race(&query, |query| reserve(&query, 60), |query| reserve(&query, 50));
        assert_eq!([query.used(), server.used()], [size(&a) + size(&b); 2]);
        assert!(query.peak() <= 100);
        assert_eq!((query.refusals(), server.refusals()), (1, 0));
        (size(&a), size(&b))
    });
}

fn siblings_race_for_their_parents_room(path: Path) {
    outcomes([(60, 0), (0, 50)], move || {
        let server = Account::new("server", Limit::hard(100));
        let queries = ["a", "b"].map(|name| server.child(name, Limit::hard(80)));
        queries.iter().for_each(|query| path.prepare(query, 80));
        let (a, b) = race(&queries, |[a, _]| reserve(&a, 60), |[_, b]| reserve(&b, 50));
        assert_eq!(queries.each_ref().map(Account::used), [size(&a), size(&b)]);
        assert_eq!(server.used(), size(&a) + size(&b));
        if let Path::Planned = path {
            assert_eq!(queries.each_ref().map(Account::peak), [size(&a), size(&b)]);
        }
        (size(&a), size(&b))
    });
}

fn charges_that_both_fit_both_count(path: Path) {
    explore(move || {
        let server = Account::new("server", Limit::hard(100));
        let query = server.child("query", Limit::hard(100));
        path.prepare(&query, 100);
        let held = race(&query, |query| query.reserve(60), |query| query.reserve(40));
        assert_eq!([query.used(), server.used()], [100; 2]);
        drop(held);
        assert_eq!([query.used(), server.used()], [0; 2]);
        assert_eq!([query.peak(), server.peak()], [100; 2]);
    });
}

fn a_release_makes_room_for_a_racer(path: Path) {
    outcomes([0, 70], move || {
        let server = Account::new("server", Limit::hard(100));
        let query = server.child("query", Limit::hard(100));
        path.prepare(&query, 100);
        let held = query.reserve(60).unwrap();
        let (got, ()) = race(&query, |query| reserve(&query, 70), |_| drop(held));
        assert_eq!([query.used(), server.used()], [size(&got); 2]);
        size(&got)
    });
}

/// An operator under a query with a floor of 50, under a server.
fn floored(server_limit: usize) -> [Account; 3] {
    let server = Account::new("server", Limit::hard(server_limit));
    let query = server.guaranteed_child("query", Limit::NONE, 50).unwrap();
    [query.child("operator", Limit::NONE), query, server]
}

/// Each fits within the floor alone, so neither plans to charge the server.
fn two_charges_cross_a_floor_together(path: Path) {
    for (limit, expected) in [(200, &[70][..]), (60, &[30, 40])] {
        outcomes(expected.to_vec(), move || {
            let accounts = floored(limit);
            let operator = &accounts[0];
            path.prepare(operator, limit);
            let (a, b) = race(operator, |op| reserve(&op, 40), |op| reserve(&op, 30));
            let held = size(&a) + size(&b);
            assert_eq!(accounts.each_ref().map(Account::used), [held, held, held.max(50)]);
            drop((a, b));
            assert_eq!(accounts.each_ref().map(Account::used), [0, 0, 50]);
            held
        });
    }
}

/// The release may pass up bytes that the charge paid for, and the charge may pay for too many.
fn a_release_and_a_charge_meet_at_a_floor(path: Path) {
    for (released, charged) in [(40, 30), (70, 20), (30, 60)] {
        explore(move || {
            let accounts = floored(200);
            path.prepare(&accounts[0], 200);
            let held = accounts[0].reserve(released).unwrap();
            let release = |[_, _, server]: [Account; 3]| {
                drop(held);
                assert!(server.used() >= 50, "the floor is not covered");
            };
            let (got, ()) = race(&accounts, move |[op, ..]| reserve(&op, charged), release);
            assert_eq!(accounts.each_ref().map(Account::used), [charged, charged, charged.max(50)]);
            drop(got);
            assert_eq!(accounts.each_ref().map(Account::used), [0, 0, 50]);
        });
    }
}

fn a_floor_is_kept_from_a_sibling(path: Path) {
    outcomes([0, 50], move || {
        let accounts = floored(100);
        let [operator, _, server] = &accounts;
        path.prepare(operator, 100);
        let held = operator.reserve(70).unwrap();
        let take_all = |[_, _, server]: [Account; 3]| {
            assert!(server.reserve(51).is_err());
            reserve(&server, 50)
        };
        let (taken, _refilled) = race(&accounts, take_all, |[operator, ..]| {
            drop(held);
            operator.reserve(50).unwrap()
        });
        assert_eq!(server.used(), 50 + size(&taken));
        size(&taken)
    });
}

fn a_move_races_for_its_targets_room(path: Path) {
    outcomes([(true, 0), (false, 40)], move || {
        let query = Account::new("query", Limit::hard(100));
        let (scan, join) = (query.child("scan", Limit::NONE), query.child("join", Limit::hard(80)));
        path.prepare(&join, 80);
        let mut batch = scan.reserve(60).unwrap();
        let (got, moved) = race(&join, |to| reserve(&to, 40), |to| batch.move_to(&to).is_ok());
        let expected = if moved { [0, 60, 60] } else { [60, 40, 100] };
        assert_eq!([scan.used(), join.used(), query.used()], expected);
        (moved, size(&got))
    });
}

#[test]
fn a_move_between_siblings_never_shows_in_their_parent() {
    explore(|| {
        let query = Account::new("query", Limit::hard(100));
        let (scan, join) = (query.child("scan", Limit::NONE), query.child("join", Limit::NONE));
        let mut batch = scan.reserve(60).unwrap();
        let fill = |query: Account| {
            assert!(query.reserve(41).is_err());
            query.reserve(40).unwrap()
        };
        let _held = race(&query, fill, |_| batch.move_to(&join).unwrap());
        assert_eq!([scan.used(), join.used(), query.used()], [0, 60, 100]);
    });
}

#[test]
fn a_move_out_of_a_floor_races_with_a_charge_within_it() {
    explore(|| {
        let accounts = floored(200);
        let [operator, _, server] = &accounts;
        let other = server.child("other", Limit::NONE);
        let mut batch = operator.reserve(40).unwrap();
        let _held = race(operator, |op| reserve(&op, 30), |_| batch.move_to(&other).unwrap());
        assert_eq!(accounts.each_ref().map(Account::used), [30, 30, 50 + 40]);
        assert_eq!(other.used(), 40);
    });
}

/// The smaller charge is routine and goes upwards, while the other is planned and comes downwards.
#[test]
fn the_two_paths_meet_and_leave_nothing_of_a_refusal() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let query = server.child("query", Limit::hard(100));
        Path::Routine.prepare(&query, 50);
        let (a, b) = race(&query, |query| reserve(&query, 50), |query| reserve(&query, 60));
        let held = size(&a) + size(&b);
        assert_eq!([query.used(), server.used()], [held; 2]);
        assert_eq!([query.peak(), server.peak()], [held.max(50); 2]);
    });
}

#[test]
fn a_host_is_repaid_for_a_charge_that_loses_a_race() {
    struct Drawn(Arc<AtomicUsize>);

    impl Budget for Drawn {
        fn try_grow(&self, bytes: usize) -> bool {
            self.force_grow(bytes);
            true
        }
        fn force_grow(&self, bytes: usize) {
            self.0.fetch_add(bytes, SeqCst);
        }
        fn shrink(&self, bytes: usize) {
            self.0.fetch_sub(bytes, SeqCst);
        }
    }

    outcomes([50, 60], || {
        let drawn = Arc::new(AtomicUsize::new(0));
        let join = Account::drawing_on("join", Limit::hard(100), Drawn(drawn.clone()));
        let (a, b) = race(&join, |join| reserve(&join, 60), |join| reserve(&join, 50));
        assert_eq!([join.used(), drawn.load(SeqCst)], [size(&a) + size(&b); 2]);
        join.used()
    });
}
