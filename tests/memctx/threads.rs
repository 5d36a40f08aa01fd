//! Several threads at once. ThreadSanitizer runs these.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use memctx::{
    Account, AllocSet, Bump, Limit, Pool, Root, VecExt, allocator_api2::vec::Vec as CxVec,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::{KIB, MIB, layout, limited, scaled};

/// Runs `work` on `count` threads, and `watch` over and over until they end.
fn race(count: u64, work: impl Fn(SmallRng, usize) + Sync, watch: impl Fn() + Sync) {
    let (done, work) = (AtomicBool::new(false), &work);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                watch();
                thread::yield_now();
            }
        });
        let spawn = |seed| scope.spawn(move || work(SmallRng::seed_from_u64(seed), seed as usize));
        let workers: Vec<_> = (0..count).map(spawn).collect();
        let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        done.store(true, Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

#[test]
fn racing_requests_never_pass_a_limit_at_any_level() {
    let server = Account::new("server", Limit::hard(3 * MIB));
    let queries = [
        server.child("plain", Limit::hard(3 * MIB)),
        server.guaranteed_child("floored", Limit::hard(MIB + 100 * KIB), MIB + 1).unwrap(),
    ];
    // The first query meets the server's limit before its own, and the second its own first.
    let accounts = [&server, &queries[0], &queries[1]];
    let work = |mut rng: SmallRng, thread: usize| {
        let query = &queries[thread % 2];
        let (mut reservations, mut roots) = (Vec::new(), Vec::new());
        for _ in 0..scaled(10_000) {
            let bytes = rng.random_range(1..300 * KIB);
            match rng.random_range(0..40) {
                0 => (reservations, roots) = (Vec::new(), Vec::new()),
                1..20 => reservations.extend(query.reserve(bytes).ok()),
                _ => {
                    let root = Root::builder("work", Bump::new()).account(query).build().ok();
                    roots.extend(
                        root.filter(|root| root.try_alloc_layout(layout(bytes, 8)).is_ok()),
                    );
                }
            }
        }
    };
    let within = |total: fn(&Account) -> usize| {
        assert!(
            accounts.iter().all(|account| Some(total(account)) <= account.limit().hard_bytes())
        );
    };
    race(8, work, || within(Account::used));
    within(Account::peak);
    assert!(server.refusals() > 0 && queries[1].refusals() > 0);
    assert_eq!(accounts.map(Account::used), [MIB + 1, 0, 0]);
}

#[test]
fn reports_are_taken_while_accounts_come_and_go() {
    let server = Account::new("server", Limit::soft(KIB));
    let work = |_, _| {
        for _ in 0..scaled(4000) {
            let operator = server
                .child("query", Limit::NONE)
                .guaranteed_child("sort", Limit::NONE, 100)
                .unwrap();
            drop((operator.spill_flag(), operator.reserve(KIB).unwrap()));
        }
    };
    race(3, work, || assert!(server.report().entries().iter().all(|entry| entry.depth <= 2)));
    assert_eq!((server.used(), server.report().entries().len()), (0, 1));
}

#[test]
fn one_shared_context_serves_many_threads() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let shared = root.into_shared();
    let work = |mut rng: SmallRng, thread| {
        for _ in 0..scaled(2000) {
            let mut list = CxVec::new_in(shared.clone());
            (0..rng.random_range(0..300)).for_each(|_| list.try_push(thread).unwrap());
            assert!(list.iter().all(|&item| item == thread));
        }
    };
    race(4, work, || assert!(shared.held() >= 512));
    drop(shared);
    assert_eq!(account.used(), 0);
}

#[test]
fn blocks_cross_threads_while_the_pool_is_trimmed() {
    for pool in [Pool::global().clone(), Pool::new(), Pool::over_global_allocator()] {
        let passed_on = std::sync::Mutex::new(None);
        let work = |mut rng: SmallRng, thread| {
            for _ in 0..scaled(2000) {
                let root = Root::builder("work", Bump::new()).pool(&pool).build().unwrap();
                let values = root.alloc_slice_fill_with(rng.random_range(0..5000), |_| thread);
                assert!(values.iter().all(|&value| value == thread));
                let _from_another = passed_on.lock().unwrap().replace(root);
            }
        };
        race(4, work, || pool.trim());
    }
}

#[cfg(all(memctx_mmap, target_pointer_width = "64"))]
#[test]
fn a_request_that_the_system_refuses_never_shows_in_a_total() {
    let account = Account::new("query", Limit::NONE);
    let work = |_, _| {
        let cx = Root::builder("work", Bump::new())
            .account(&account)
            .pool(&Pool::new())
            .build()
            .unwrap();
        (0..scaled(5000)).for_each(|_| assert!(cx.try_alloc_layout(layout(1 << 60, 8)).is_err()));
    };
    race(2, work, || drop(account.reserve(100)));
    assert!(account.peak() <= 2 * 512 + 100);
}
