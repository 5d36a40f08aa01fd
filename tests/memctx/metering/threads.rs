//! Memory and scopes that cross threads.

use std::{
    cell::RefCell,
    sync::{Barrier, Mutex, mpsc},
    thread,
};

use memctx::{Account, Limit};

use super::{LAG, bytes, unlimited};
use crate::support::{KIB, MIB, scaled};

#[test]
fn memory_freed_on_another_thread_is_released() {
    let (query, other) = (unlimited("query"), unlimited("other"));
    let [small, large, mut resized] = query.metering(|| [bytes(10), bytes(MIB), bytes(5)]);
    thread::scope(|threads| {
        threads.spawn(|| drop(small));
        threads.spawn(|| other.metering(|| drop(large)));
        threads.spawn(|| resized.reserve_exact(95));
    });
    assert_eq!((query.used(), other.peak()), (100, 0));
}

#[test]
fn a_free_that_is_reported_before_its_allocation_wraps_no_total() {
    let (query, parcel, steps) = (unlimited("query"), Mutex::new(Vec::new()), Barrier::new(2));
    thread::scope(|threads| {
        threads.spawn(|| {
            steps.wait();
            *parcel.lock().unwrap() = Vec::new();
            steps.wait();
        });
        query.metering(|| {
            *parcel.lock().unwrap() = bytes(100);
            steps.wait();
            steps.wait();
            assert_eq!(query.used(), 0);
        });
    });
    assert_eq!((query.used(), query.peak()), (0, 0));
}

#[test]
fn it_works_while_a_thread_starts_and_ends() {
    /// Frees metered memory and runs a scope, from the destructor of a thread-local.
    struct Parting(Account, Vec<u8>, mpsc::SyncSender<Vec<u8>>);
    impl Drop for Parting {
        fn drop(&mut self) {
            self.1 = Vec::new();
            self.2.send(self.0.metering(|| bytes(MIB + 1))).unwrap();
        }
    }
    thread_local!(static PARTING: RefCell<Option<Parting>> = const { RefCell::new(None) });

    let (query, (sender, receiver)) = (unlimited("query"), mpsc::sync_channel(1));
    let account = query.clone();
    let work = move || {
        account.metering(|| PARTING.set(Some(Parting(account.clone(), bytes(MIB), sender))));
    };
    // What starting the thread takes is charged too, and the new thread frees some of that.
    query.metering(|| thread::spawn(work)).join().unwrap();
    let _last_words = receiver.recv().unwrap();
    assert_eq!(query.used(), MIB + 1);
}

#[test]
fn queries_come_and_go_while_other_threads_free_their_memory() {
    let server = Account::new("server", Limit::hard(MIB).with_soft(100 * KIB));
    let (_flag, parcels) = (server.spill_flag(), Mutex::new([const { Vec::new() }; 8]));
    let work = |thread: usize| {
        for round in 0..scaled(2000) {
            let query = server.guaranteed_child("query", Limit::NONE, KIB);
            let query = query.unwrap_or_else(|_| server.child("query", Limit::NONE));
            query.set_lease(round % 2 * KIB);
            query.metering(|| {
                for size in [1, KIB, LAG + 1] {
                    let place = (thread + round + size) % 8;
                    let mut old =
                        std::mem::replace(&mut parcels.lock().unwrap()[place], bytes(size));
                    old.reserve_exact(round % 3 * KIB);
                }
            });
        }
    };
    thread::scope(|threads| (0..4).for_each(|thread| _ = threads.spawn(move || work(thread))));
    let held = parcels.into_inner().unwrap();
    assert_eq!(server.used(), held.iter().map(Vec::capacity).sum::<usize>());
    drop(held);
    assert_eq!((server.used(), server.report().entries().len()), (0, 1));
}

#[test]
fn racing_allocations_and_declarations_end_exact() {
    let query = unlimited("query");
    let work = |size| {
        let replace = |_, round| (bytes(size), query.declarations().reserve(round % 3 * LAG));
        let nothing = (Vec::new(), query.reserve(0));
        query.metering(|| (0..scaled(300)).fold(nothing, replace).0)
    };
    for _ in 0..50 {
        let held = thread::scope(|threads| {
            let other = threads.spawn(|| work(LAG + 1));
            (work(2 * LAG), other.join().unwrap())
        });
        assert_eq!(query.used(), held.0.len() + held.1.len());
    }
}

#[test]
fn a_spawned_task_is_charged_only_if_it_is_given_the_account() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let query = unlimited("query");
    let rows = runtime.block_on(query.metered(async {
        let scan = |size| async move {
            tokio::task::yield_now().await;
            bytes(size)
        };
        let inherits = tokio::spawn(Account::current().unwrap().metered(scan(MIB)));
        (inherits.await.unwrap(), tokio::spawn(scan(2 * MIB)).await.unwrap())
    }));
    drop(runtime);
    assert_eq!(query.used() / MIB, 1);
    drop(rows);
    assert!(query.used() < KIB, "{}", query.report());
}
