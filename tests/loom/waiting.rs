//! Requests that wait, racing with what serves them. A lost wake-up leaves a task unfinished.

use memctx::{Account, Limit};

use crate::{explore, outcomes, race, task::Task};

fn waiters(account: &Account) -> usize {
    account.report().entries().iter().map(|entry| entry.waiters.len()).sum()
}

#[test]
fn a_release_races_a_new_waiter() {
    outcomes([0, 1], || {
        let server = Account::new("server", Limit::hard(100));
        let held = server.reserve(60).unwrap();
        let (task, ()) = race(&server, |s| Task::start(s.reserve_async(70)), |_| drop(held));
        let wakes = task.wakes();
        let _rows = task.finish().unwrap();
        assert_eq!((server.used(), waiters(&server)), (70, 0));
        wakes
    });
}

#[test]
fn a_release_in_a_sibling_races_a_request_that_moves_up_to_their_parents_line() {
    for floor in [0, 20] {
        explore(move || {
            let server = Account::new("server", Limit::hard(100));
            let [a, b] =
                ["a", "b"].map(|n| server.guaranteed_child(n, Limit::NONE, floor).unwrap());
            let held = a.reserve(60).unwrap();
            let (task, ()) = race(&b, |b| Task::start(b.reserve_async(70)), |_| drop(held));
            let _rows = task.finish().unwrap();
            assert_eq!(server.used(), 70 + floor);
        });
    }
}

/// The release never reaches the server, in whose line the request stands.
#[test]
fn a_release_within_a_floor_races_a_new_waiter() {
    explore(|| {
        let server = Account::new("server", Limit::hard(50));
        let query = server.guaranteed_child("query", Limit::NONE, 50).unwrap();
        let held = query.reserve(40).unwrap();
        let (task, ()) = race(&query, |q| Task::start(q.reserve_async(30)), |_| drop(held));
        let _rows = task.finish().unwrap();
        assert_eq!((query.used(), server.used()), (30, 50));
    });
}

#[test]
fn a_raised_limit_races_a_new_waiter() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let _held = server.reserve(60).unwrap();
        let admit = |server: Account| Task::start(server.admit("query", Limit::NONE, 70));
        let (task, ()) = race(&server, admit, |server| server.set_limit(Limit::hard(130)));
        assert_eq!(task.finish().unwrap().floor(), 70);
    });
}

#[test]
fn a_lowered_limit_races_a_new_waiter() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let _held = server.reserve(60).unwrap();
        let wait = |server: Account| Task::start(server.reserve_async(70));
        let (task, ()) = race(&server, wait, |server| server.set_limit(Limit::hard(65)));
        assert!(task.finish().is_err());
    });
}

#[test]
fn a_cancellation_races_a_grant() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let held = server.reserve(100).unwrap();
        let [cancelled, next] = [70, 60].map(|bytes| Task::waiting(server.reserve_async(bytes)));
        race(&(), |()| drop(cancelled), |()| drop(held));
        let _rows = next.finish().unwrap();
        assert_eq!((server.used(), waiters(&server)), (60, 0));
    });
}

#[test]
fn two_releases_race_to_serve_two_waiters() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let [a, b] = [50, 50].map(|bytes| server.reserve(bytes).unwrap());
        let tasks = [40, 60].map(|bytes| Task::waiting(server.reserve_async(bytes)));
        race(&(), |()| drop(a), |()| drop(b));
        let _rows = tasks.map(|task| task.finish().unwrap());
        assert_eq!(server.used(), 100);
    });
}

#[test]
fn a_charge_that_does_not_wait_races_a_grant() {
    outcomes([false, true], || {
        let server = Account::new("server", Limit::hard(100));
        let held = server.reserve(100).unwrap();
        let task = Task::waiting(server.reserve_async(70));
        let (taken, ()) = race(&server, |server| server.reserve(50).is_ok(), |_| drop(held));
        let _rows = task.finish().unwrap();
        assert_eq!(server.used(), 70);
        taken
    });
}

#[test]
fn a_request_to_spill_races_the_first_poll_of_the_flag() {
    outcomes([0, 1], || {
        let sort = Account::new("sort", Limit::NONE);
        let (flag, _runs) = (sort.spill_flag(), sort.reserve(60).unwrap());
        let (_, task) =
            race(&sort, |sort| sort.request_spill(1), |_| Task::start(flag.requested()));
        let wakes = task.wakes();
        task.finish();
        wakes
    });
}

#[test]
fn a_holder_that_grows_races_a_new_waiter() {
    explore(|| {
        let server = Account::new("server", Limit::hard(100));
        let sort = server.child("sort", Limit::NONE);
        drop(sort.reserve(20).unwrap());
        let (flag, _fixed) = (sort.spill_flag(), server.reserve(50).unwrap());
        let wait = |server: Account| Task::waiting(server.reserve_async(60));
        let _both = race(&server, wait, |_| sort.reserve(20).unwrap());
        assert!(flag.is_requested());
    });
}
