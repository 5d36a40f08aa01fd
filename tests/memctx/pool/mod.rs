//! The pool, through its public API. Its policy over time is tested beside its code.

mod idle_threads;
#[cfg(memctx_mmap)]
mod kernel;

use std::{cell::RefCell, thread};

use memctx::{AllocSet, Bump, Pool, Reason, Root, allocator_api2::vec::Vec as CxVec};

use crate::support::{KIB, MIB, alone, layout};

fn private_pools() -> [Pool; 2] {
    [Pool::new(), Pool::over_global_allocator()]
}

fn on(pool: &Pool) -> Root {
    Root::builder("work", AllocSet::new()).pool(pool).build().unwrap()
}

fn query(pool: &Pool) -> Root {
    let cx = on(pool);
    for size in (0..50).flat_map(|_| [27_312, 500, 3000]).chain([3 * MIB]) {
        cx.alloc_layout(layout(size, 8));
    }
    cx
}

#[test]
fn a_repeated_query_takes_nothing_more_from_the_system() {
    for pool in private_pools() {
        let held = query(&pool).held();
        let cold = pool.stats();
        assert_eq!((cold.in_use(), cold.cached(), cold.hits()), (0, held, 0));
        let again = query(&pool);
        let warm = pool.stats();
        assert_eq!((warm.in_use(), warm.cached()), (again.held(), 0));
        assert_eq!((warm.hits(), warm.misses()), (cold.misses(), cold.misses()));
        drop(again);
        pool.trim();
        assert_eq!((pool.stats().cached(), pool.stats().returned()), (0, held as u64));
    }
}

/// About 32 MiB, in blocks of many sizes.
fn large_query(pool: &Pool) -> Root {
    let cx = on(pool);
    for row in 0..1000 {
        cx.alloc_layout(layout(27_312, 8));
        (0..10)
            .for_each(|column| _ = cx.alloc_layout(layout(16 + (row * 7 + column * 31) % 999, 8)));
    }
    cx
}

#[test]
fn a_query_over_many_units_is_served_from_the_cache_the_second_time() {
    for pool in private_pools() {
        let held = large_query(&pool).held();
        let cold = pool.stats().misses();
        for _ in 0..3 {
            drop(large_query(&pool));
            assert_eq!((pool.stats().misses(), pool.stats().cached()), (cold, held));
        }
    }
}

#[test]
fn the_cap_and_the_limit_can_be_read_back() {
    let pool = Pool::new();
    assert_eq!((pool.cache_cap(), pool.limit()), (256 * MIB, None));
    pool.set_cache_cap(3 * MIB);
    pool.set_limit(Some(0));
    assert_eq!((pool.cache_cap(), pool.limit()), (3 * MIB, Some(0)));
    pool.set_limit(None);
    assert_eq!(pool.limit(), None);
}

#[test]
fn the_cache_stays_within_its_cap() {
    for pool in private_pools() {
        for cap in [64 * MIB, MIB, 100 * KIB, 0] {
            pool.set_cache_cap(cap);
            assert!(pool.stats().cached() <= cap);
            drop(query(&pool));
            assert!((cap.min(MIB) / 2..=cap).contains(&pool.stats().cached()));
        }
    }
}

#[test]
fn a_full_cache_serves_the_sizes_now_in_demand() {
    // Blocks from the global allocator cannot be cut up, so the old ones make way for new ones.
    let misses_for_new_size = [if cfg!(memctx_mmap) { 0 } else { 16 }, 16];
    for (pool, expected) in private_pools().into_iter().zip(misses_for_new_size) {
        pool.set_cache_cap(2 * MIB);
        let run = |size| {
            let (cx, before) = (on(&pool), pool.stats().misses());
            (0..16).for_each(|_| _ = cx.alloc_layout(layout(size, 8)));
            pool.stats().misses() - before
        };
        assert_eq!([run(110 * KIB), run(90 * KIB), run(90 * KIB)], [16, expected, 0]);
    }
}

#[test]
fn a_limit_evicts_the_cache_and_then_refuses() {
    for pool in private_pools() {
        drop(query(&pool));
        pool.set_limit(Some(6 * MIB));
        let cx = on(&pool);
        cx.try_alloc_layout(layout(5 * MIB, 8)).unwrap();
        let stats = pool.stats();
        assert!(stats.returned() > 0 && stats.in_use() + stats.cached() <= 6 * MIB);
        assert_eq!(cx.try_alloc_layout(layout(MIB, 8)).unwrap_err().reason(), Reason::PoolLimit);

        let overdraft = CxVec::<u8, _>::with_capacity_in(MIB, cx.overdraft());
        assert!(pool.is_over_limit());
        drop(overdraft);
        assert!(!pool.is_over_limit());
    }
}

#[test]
fn a_root_keeps_its_pool_alive() {
    let cx = on(&Pool::over_global_allocator());
    let child = cx.child("row", Bump::new()).unwrap();
    assert_eq!(child.alloc([7u8; 5000])[4999], 7);
    assert_eq!(child.pool().stats().in_use(), cx.held() + child.held());
}

#[test]
fn threads_that_end_leave_nothing_behind() {
    thread_local! {
        static KEPT: RefCell<Option<Root>> = const { RefCell::new(None) };
    }
    alone(|| {
        let pool = Pool::global();
        pool.set_cache_cap(256 * MIB);
        for round in 0..40 {
            let from_here = query(pool);
            let work = move || {
                // Its destructor runs after the thread cache's in one case, and before it in the
                // other.
                if round % 2 == 0 {
                    KEPT.with(|_| ());
                }
                drop((from_here, query(pool)));
                KEPT.set(Some(query(pool)));
            };
            thread::spawn(work).join().unwrap();
        }
        assert!(pool.stats().in_use() == 0 && pool.stats().cached() < 16 * MIB);
        pool.trim();
        assert_eq!((pool.stats().in_use(), pool.stats().cached()), (0, 0));
    });
}

#[test]
fn the_global_limit_and_cap_cover_the_thread_cache() {
    alone(|| {
        let pool = Pool::global();
        pool.set_cache_cap(256 * MIB);
        pool.set_limit(Some(4 * MIB));
        let cx = on(pool);
        drop([0; 8].map(|_| CxVec::<u8, _>::with_capacity_in(30 * KIB, &cx)));
        assert!(pool.stats().cached() > 200 * KIB);
        cx.try_alloc_layout(layout(4 * MIB - 48 * KIB, 8)).unwrap();
        pool.set_cache_cap(0);
        drop(cx);
        assert_eq!((pool.stats().in_use(), pool.stats().cached()), (0, 0));
    });
}

/// Under valgrind this also shows that it knows them to be initialised.
#[test]
fn pages_that_held_uninitialised_bytes_come_back_as_zeroes() {
    use memctx::allocator_api2::alloc::Allocator;
    let (pool, len) = (Pool::new(), 100 * KIB);
    let (kept, mut junk) = (on(&pool), Vec::<u8>::with_capacity(len));
    on(&pool).alloc_slice_copy(std::hint::black_box(&junk.spare_capacity_mut()[..len]));
    pool.trim();
    let chunk = (&kept).allocate_zeroed(layout(len, 8)).unwrap();
    // SAFETY: the chunk is live, and was asked for zeroed.
    assert!(unsafe { chunk.as_ref() }.iter().all(|&byte| byte == 0));
}

#[test]
fn blocks_freed_on_a_busy_thread_go_back_to_the_thread_that_needs_them() {
    let pool = &Pool::new();
    let (send, receive) = std::sync::mpsc::sync_channel(0);
    thread::scope(|scope| {
        scope.spawn(move || {
            receive.into_iter().for_each(|theirs: Root| drop((theirs, query(pool))))
        });
        (0..100).for_each(|_| send.send(query(pool)).unwrap());
        drop(send);
    });
    // At most three queries are alive at once. Without reuse there would be a hundred.
    assert!(pool.stats().cached() <= 8 * query(pool).held(), "{pool:?}");
}
