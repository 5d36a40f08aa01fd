//! That threads which sleep, or have ended, keep nothing from those that work.

use std::{sync::Barrier, thread, time::Duration};

use memctx::{Pool, Reason};

use super::{large_query, on};
use crate::support::{KIB, MIB, alone, layout};

const SLEEPERS: usize = 300;

/// Runs `work` while many threads sleep, each of which has used a context with `bytes` in it.
fn among_sleepers(bytes: usize, work: impl FnOnce()) {
    let (asleep, woken) = (Barrier::new(SLEEPERS + 1), Barrier::new(SLEEPERS + 1));
    thread::scope(|scope| {
        for _ in 0..SLEEPERS {
            scope.spawn(|| {
                let cx = on(Pool::global());
                (0..bytes / 1000).for_each(|_| _ = cx.alloc([1u8; 1000]));
                drop(cx);
                asleep.wait();
                woken.wait();
            });
        }
        asleep.wait();
        // The pool takes a thread for idle after a fifth of a second.
        thread::sleep(Duration::from_millis(250));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        woken.wait();
        outcome.unwrap();
    });
}

fn assert_a_repeated_query_never_misses() {
    let pool = Pool::global();
    (0..5).for_each(|_| drop(large_query(pool)));
    let warm = pool.stats().misses();
    (0..5).for_each(|_| drop(large_query(pool)));
    assert_eq!(pool.stats().misses(), warm, "{pool:?}");
}

#[test]
fn a_cap_that_is_set_as_threads_sleep_leaves_a_busy_thread_its_cache() {
    alone(|| {
        Pool::global().set_cache_cap(256 * MIB);
        among_sleepers(KIB, || {
            Pool::global().set_cache_cap(64 * MIB);
            assert_a_repeated_query_never_misses();
        });
    });
}

#[test]
#[cfg(memctx_mmap)]
fn what_sleeping_threads_have_cached_makes_way_under_a_tight_cap() {
    alone(|| {
        Pool::global().set_cache_cap(40 * MIB);
        among_sleepers(200 * KIB, assert_a_repeated_query_never_misses);
    });
}

#[test]
fn a_limit_takes_back_all_that_sleeping_threads_have_cached() {
    alone(|| {
        let pool = Pool::global();
        pool.set_cache_cap(256 * MIB);
        pool.set_limit(Some(64 * MIB));
        among_sleepers(200 * KIB, || {
            assert_eq!(pool.stats().in_use(), 0);
            let cx = on(pool);
            cx.try_alloc_layout(layout(64 * MIB - 8 * KIB, 8)).unwrap();
            let error = cx.try_alloc_layout(layout(20 * KIB, 8)).unwrap_err();
            assert_eq!(error.reason(), Reason::PoolLimit);
        });
    });
}

#[test]
fn a_trim_takes_back_all_that_sleeping_threads_have_cached() {
    alone(|| {
        let pool = Pool::global();
        pool.set_cache_cap(256 * MIB);
        among_sleepers(200 * KIB, || {
            assert!(pool.stats().cached() > 10 * MIB);
            pool.trim();
            assert_eq!((pool.stats().in_use(), pool.stats().cached()), (0, 0));
        });
    });
}

#[test]
#[cfg(memctx_mmap)]
fn a_thread_that_first_uses_the_pool_in_a_pthread_keys_destructor_loses_nothing() {
    extern "C" fn destructor(_: *mut libc::c_void) {
        on(Pool::global()).alloc([1u8; 50 * KIB]);
    }
    alone(|| {
        // The pool's own key is older than ours, so its destructor has had its turn when ours runs.
        drop(super::query(Pool::global()));
        Pool::global().trim();
        let mut key = 0;
        // SAFETY: this only writes `key`.
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(destructor)) }, 0);
        for _ in 0..1000 {
            // SAFETY: the key exists, and its destructor ignores the value.
            let set = move || unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
            assert_eq!(thread::spawn(set).join().unwrap(), 0);
        }
        let stats = Pool::global().stats();
        assert!(stats.in_use() == 0 && stats.cached() < 64 * KIB, "{stats:?}");
    });
}
