//! A pool of loose blocks, which is what every pool is under loom. A model's two threads have a
//! shard each. The models of units and of the threads' caches are in `src/pool/tests/races.rs`.

use memctx::{Bump, OutOfMemory, Pool, Reason, Root};

use crate::{explore, outcomes, race};

/// A context that holds one block.
fn take(pool: Pool) -> Result<Root<Bump>, OutOfMemory> {
    Root::builder("work", Bump::new()).pool(&pool).build()
}

/// A pool with `count` blocks in this thread's shard, and their size.
fn stocked(count: usize) -> (Pool, usize) {
    let pool = Pool::new();
    let roots: Vec<_> = (0..count).map(|_| take(pool.clone()).unwrap()).collect();
    let block = roots[0].held();
    drop(roots);
    assert_eq!(pool.stats().cached(), count * block);
    (pool, block)
}

/// Has the pool give up every block, and checks that each one it ever got goes back just once.
fn assert_balanced(pool: &Pool, block: usize) {
    assert_eq!(pool.stats().in_use(), 0);
    pool.trim();
    let stats = pool.stats();
    assert_eq!((stats.in_use(), stats.cached()), (0, 0));
    assert_eq!(stats.returned(), stats.misses() * block as u64);
}

#[test]
fn a_thief_and_an_owner_never_get_the_same_block() {
    for count in [1, 2] {
        explore(move || {
            let (pool, block) = stocked(count);
            // With a cap this tight, a thread's own recent demand does not protect its blocks.
            pool.set_cache_cap(count * block);
            let (a, b) = race(&pool, |pool| take(pool).unwrap(), |pool| take(pool).unwrap());
            assert!(!std::ptr::eq(&*a, &*b));
            let stats = pool.stats();
            assert_eq!(stats.in_use(), 2 * block);
            assert_eq!(stats.hits() + stats.misses(), count as u64 + 2);
            drop((a, b));
            assert_balanced(&pool, block);
        });
    }
}

#[test]
fn a_block_is_stolen_as_it_is_given_back() {
    outcomes([1, 2], || {
        let (pool, block) = stocked(1);
        pool.set_cache_cap(block);
        let held = take(pool.clone()).unwrap();
        let (got, ()) = race(&pool, |pool| take(pool).unwrap(), |_| drop(held));
        assert_eq!(pool.stats().in_use(), block);
        drop(got);
        assert_balanced(&pool, block);
        pool.stats().misses()
    });
}

#[test]
fn racing_gives_stay_within_the_cap() {
    explore(|| {
        let (pool, block) = stocked(1);
        let [a, b] = [(); 2].map(|()| take(pool.clone()).unwrap());
        pool.set_cache_cap(block);
        race(&pool, |_| drop(a), |_| drop(b));
        assert!(pool.stats().cached() <= block);
        assert_balanced(&pool, block);
    });
}

#[test]
fn a_trim_races_with_a_take_and_a_give() {
    outcomes([0, 1], || {
        let (pool, block) = stocked(1);
        race(&pool, |pool| pool.trim(), |pool| drop(take(pool).unwrap()));
        assert_balanced(&pool, block);
        pool.stats().hits()
    });
}

#[test]
fn one_of_two_gets_the_last_block_under_the_limit() {
    for cached in [false, true] {
        outcomes([(false, true), (true, false)], move || {
            let (pool, block) = stocked(1);
            if !cached {
                pool.trim();
            }
            pool.set_limit(Some(block));
            let (a, b) = race(&pool, take, take);
            let got = (a.is_ok(), b.is_ok());
            assert_eq!((pool.stats().in_use(), pool.stats().cached()), (block, 0));
            assert_eq!(a.and(b).unwrap_err().reason(), Reason::PoolLimit);
            assert_balanced(&pool, block);
            got
        });
    }
}
