//! Floors that change while charges, releases and moves cross them.

use memctx::{Account, Limit};

use crate::{explore, race};

/// A server and a query. With a `floor` of 0 the query has never had one. Charges of up to `peak`
/// take the routine path.
fn query_with(floor: usize, peak: usize) -> (Account, Account) {
    let server = Account::new("server", Limit::hard(200));
    let query = server.guaranteed_child("query", Limit::NONE, floor).unwrap();
    drop(query.reserve(peak).unwrap());
    (server, query)
}

/// Each is a floor, and the one that replaces it.
const CHANGES: [(usize, usize); 4] = [(0, 50), (0, 10), (20, 50), (50, 10)];

#[test]
fn a_new_floor_races_a_charge() {
    for ((old, new), peak) in CHANGES.into_iter().zip([0, 100, 100, 0]) {
        explore(move || {
            let (server, query) = query_with(old, peak);
            let (held, ()) =
                race(&query, |q| q.reserve(30).unwrap(), |q| q.set_floor(new).unwrap());
            assert_eq!((query.used(), server.used()), (30, new.max(30)));
            drop(held);
            assert_eq!(server.used(), new);
        });
    }
}

#[test]
fn a_new_floor_races_a_release() {
    for (old, new) in CHANGES {
        explore(move || {
            let (server, query) = query_with(old, 0);
            let held = query.reserve(60).unwrap();
            let set_floor = |query: Account| {
                query.set_floor(new).unwrap();
                assert!(server.used() >= new, "the floor is not covered");
            };
            race(&query, |_| drop(held), set_floor);
            assert_eq!((query.used(), server.used()), (0, new));
        });
    }
}

#[test]
fn two_new_floors_race() {
    explore(|| {
        let (server, query) = query_with(0, 0);
        let _held = query.reserve(30).unwrap();
        race(&query, |query| query.set_floor(80).unwrap(), |query| query.set_floor(10).unwrap());
        assert_eq!(server.used(), query.floor().max(30));
    });
}

#[test]
fn a_move_races_a_release_at_a_floor() {
    for (limit, is_outwards) in [(100, true), (10, true), (100, false)] {
        explore(move || {
            let (server, query) = query_with(50, 0);
            let other = server.child("other", Limit::hard(limit));
            let (source, target) = if is_outwards { (&query, &other) } else { (&other, &query) };
            let (held, mut batch) = (query.reserve(30).unwrap(), source.reserve(40).unwrap());
            let ((), moved) = race(&(), |()| drop(held), |()| batch.move_to(target).is_ok());
            assert_eq!(moved, limit >= 40);
            assert_eq!((query.used() + other.used(), server.used()), (40, 50 + other.used()));
        });
    }
}

#[test]
fn a_move_races_the_first_floor_of_either_side() {
    for (floor, is_outwards) in [(50, true), (10, true), (50, false), (10, false)] {
        explore(move || {
            let (server, query) = query_with(0, 0);
            let other = server.child("other", Limit::NONE);
            let (source, target) = if is_outwards { (&query, &other) } else { (&other, &query) };
            let mut batch = source.reserve(40).unwrap();
            race(&query, move |q| q.set_floor(floor).unwrap(), |_| batch.move_to(target).unwrap());
            assert_eq!(server.used(), query.used().max(floor) + other.used());
        });
    }
}
