//! What the allocator puts off, and who does it later. Debug builds also assert that no lock is
//! taken inside the allocator, in every test.

use std::{
    sync::{
        Arc, Barrier, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use memctx::{Account, Budget, Limit};

use super::{LAG, bytes, eventually};
use crate::{
    support::{Host, KIB, MIB, scaled},
    task::Task,
};

#[test]
fn the_tree_can_be_used_while_any_allocation_would_sound_its_alarm() {
    let query = Account::new("query", Limit::hard(0));
    let actions: [fn(&Account); 4] = [
        |query| drop(query.spill_flag()),
        |query| drop(query.child("operator", Limit::NONE).spill_flag()),
        // These two allocate under a lock of the tree, or beside one.
        |query| drop(query.report()),
        |query| drop(query.reserve_timeout(1, Duration::ZERO)),
    ];
    let (flag, _child) = (query.spill_flag(), query.child("operator", Limit::NONE));
    for action in actions {
        let _full_batch = query.metering(|| {
            let full_batch = bytes(LAG);
            action(&query);
            full_batch
        });
        assert!(query.used() == LAG && flag.is_requested());
        flag.clear();
    }
}

#[test]
fn leaving_a_scope_for_a_while_calls_no_budget() {
    let host = Arc::new(Strict::default());
    let query = Account::drawing_on("query", Limit::NONE, host.clone());
    query.metering(|| {
        let (_rows, _locked) = (bytes(100), host.drawn.lock().unwrap());
        assert_eq!(memctx::unmetered(|| query.used()), 100);
    });
}

#[test]
fn a_holder_is_asked_while_a_long_scope_runs() {
    let query = Account::new("query", Limit::soft(KIB));
    let flag = query.spill_flag();
    query.metering(|| {
        let _rows = bytes(MIB);
        eventually(|| flag.is_requested());
    });
}

#[test]
fn a_free_outside_any_scope_serves_a_waiter() {
    let server = Account::new("server", Limit::hard(100));
    let rows = server.child("query", Limit::NONE).metering(|| bytes(100));
    let next = Task::waiting(server.admit("next", Limit::NONE, 100));
    drop(rows);
    eventually(|| next.wakes() > 0);
    assert_eq!(next.finish().unwrap().floor(), 100);
}

#[test]
fn a_waker_may_need_the_lock_under_which_memory_is_allocated_or_freed() {
    let query = Account::new("query", Limit::hard(MIB));
    let (flag, run_queue) = (query.spill_flag(), Arc::new(Mutex::new(0)));
    let schedule = || {
        let run_queue = run_queue.clone();
        move || *run_queue.lock().unwrap() += 1
    };
    let mut holder = Task::with_waker(flag.requested(), schedule());
    let rows = query.metering(|| {
        let _locked = run_queue.lock().unwrap();
        bytes(2 * MIB)
    });
    eventually(|| holder.is_done());

    let mut waiter = Task::with_waker(query.reserve_async(1), schedule());
    let locked = run_queue.lock().unwrap();
    drop(rows);
    drop(locked);
    eventually(|| waiter.is_done());
}

/// A budget behind a lock, which notices if it gets back more than it has given.
#[derive(Default)]
struct Strict {
    drawn: Mutex<usize>,
    underflows: AtomicUsize,
}

impl Budget for Strict {
    fn try_grow(&self, bytes: usize) -> bool {
        self.force_grow(bytes);
        true
    }

    fn force_grow(&self, bytes: usize) {
        *self.drawn.lock().unwrap() += bytes;
    }

    fn shrink(&self, bytes: usize) {
        let mut drawn = self.drawn.lock().unwrap();
        self.underflows.fetch_add(usize::from(bytes > *drawn), SeqCst);
        *drawn = drawn.saturating_sub(bytes);
    }
}

#[test]
fn a_budget_is_called_later_and_may_need_the_same_lock() {
    let host = Arc::new(Strict::default());
    let query = Account::drawing_on("query", Limit::NONE, host.clone());
    let rows = query.metering(|| {
        let _locked = host.drawn.lock().unwrap();
        bytes(MIB)
    });
    eventually(|| *host.drawn.lock().unwrap() == MIB);

    let locked = host.drawn.lock().unwrap();
    drop(rows);
    drop(locked);
    eventually(|| *host.drawn.lock().unwrap() == 0);
}

#[test]
fn threads_never_give_a_budget_more_than_it_gave() {
    let host = Arc::new(Strict::default());
    let query = Account::drawing_on("query", Limit::NONE, host.clone());
    let work = || {
        for _ in 0..scaled(5000) {
            let rows = query.metering(|| {
                let (rows, declared) = (bytes(LAG + 1), query.declarations().reserve(LAG));
                drop(rows);
                drop(declared);
                bytes(LAG + 1)
            });
            drop((query.reserve(1), rows));
        }
    };
    thread::scope(|threads| (0..3).for_each(|_| _ = threads.spawn(work)));
    assert_eq!(query.used(), 0);
    drop(query);
    eventually(|| Arc::strong_count(&host) == 1);
    assert_eq!((*host.drawn.lock().unwrap(), host.underflows.load(SeqCst)), (0, 0));
}

#[test]
fn a_chain_too_long_to_plan_on_the_stack_is_charged() {
    let top = Account::new("top", Limit::hard(KIB));
    let deepest = (0..100).fold(top.clone(), |above, _| above.child("link", Limit::NONE));
    deepest.set_lease(KIB);
    let rows = deepest.metering(|| bytes(MIB));
    assert_eq!(top.used(), MIB);
    drop((deepest, rows));
    assert_eq!(top.used(), 0);
}

#[test]
fn a_request_waits_for_bytes_that_the_helper_is_giving_back_to_the_budget() {
    let (host, in_call) = (Host::with_limit(MIB), Arc::new(Barrier::new(2)));
    let query = Account::drawing_on("query", Limit::NONE, host.clone());
    let rows = query.metering(|| bytes(MIB));
    assert_eq!(host.drawn(), MIB);
    let on_the_helper = in_call.clone();
    host.on_next_call(move || {
        on_the_helper.wait();
        thread::sleep(Duration::from_millis(20));
    });
    drop(rows);
    in_call.wait();
    assert_eq!(query.reserve(MIB).unwrap().size(), MIB);
}

#[test]
fn a_budget_may_use_the_account_while_it_is_told() {
    let host = Host::with_limit(MIB);
    let query = Account::drawing_on("query", Limit::NONE, host.clone());
    let cache = query.reserve(KIB).unwrap();
    host.on_next_call(move || drop(cache));
    let _rows = query.metering(|| bytes(MIB));
    assert_eq!((query.used(), host.drawn()), (MIB, MIB));
}

#[test]
fn frees_that_were_put_off_ask_nobody_to_spill() {
    let server = Account::drawing_on("server", Limit::NONE, Host::with_limit(MIB));
    let (sort, join) = (server.child("sort", Limit::NONE), server.child("join", Limit::NONE));
    let (sort_flag, join_flag, _table) = (sort.spill_flag(), join.spill_flag(), join.reserve(KIB));
    let runs = sort.metering(|| [0; 10].map(|_| bytes(KIB)));
    server.set_limit(Limit::soft(2 * KIB));
    for run in runs {
        drop(run);
        sort.check().unwrap();
    }
    assert!(sort_flag.is_requested() && !join_flag.is_requested());
}
