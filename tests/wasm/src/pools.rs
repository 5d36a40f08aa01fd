//! Pools, whose clock stands still.

use std::alloc::Layout;

use memctx::{Bump, Pool, Reason, Root};

fn run_query(pool: &Pool, bytes: usize) {
    let query = Root::builder("query", Bump::new()).pool(pool).build().unwrap();
    for _ in 0..bytes / 1024 {
        query.alloc_layout(Layout::new::<[u8; 1024]>());
    }
}

fn both_pools() -> [Pool; 2] {
    [Pool::global().clone(), Pool::new()]
}

#[unsafe(no_mangle)]
extern "C" fn a_pool_caches_at_most_four_mib_by_default() {
    for pool in both_pools() {
        assert_eq!(pool.cache_cap(), 4 << 20);
        run_query(&pool, 32 << 20);
        assert!(pool.stats().cached() <= 4 << 20, "{pool:?}");
        assert!(pool.stats().returned() >= 28 << 20, "{pool:?}");
    }
}

#[unsafe(no_mangle)]
extern "C" fn cached_blocks_outlast_a_tick_but_not_a_trim() {
    for pool in both_pools() {
        run_query(&pool, 200 << 10);
        let before = pool.stats();
        assert!(before.cached() >= 200 << 10);

        pool.tick();
        assert_eq!(pool.stats().cached(), before.cached());
        run_query(&pool, 200 << 10);
        assert_eq!(pool.stats().misses(), before.misses());

        pool.trim();
        assert_eq!((pool.stats().cached(), pool.stats().in_use()), (0, 0));
    }
}

#[unsafe(no_mangle)]
extern "C" fn a_pool_returns_its_cache_before_it_refuses_at_its_limit() {
    for pool in both_pools() {
        pool.set_limit(Some(5 << 20));
        run_query(&pool, 2 << 20);
        let query = Root::builder("query", Bump::new()).pool(&pool).build().unwrap();
        let large = Layout::new::<[u8; 4 << 20]>();
        query.try_alloc_layout(large).unwrap();
        assert_eq!(query.try_alloc_layout(large).unwrap_err().reason(), Reason::PoolLimit);
        assert_eq!(pool.stats().cached(), 0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn a_full_address_space_is_a_refusal() {
    let query = Root::new("query", Bump::new());
    let allocate = || query.try_alloc_layout(Layout::new::<[u8; 1 << 30]>());
    let refusal = (0..4).find_map(|_| allocate().err()).unwrap();
    assert_eq!(refusal.reason(), Reason::System);
    assert_eq!(query.alloc_str("still usable"), "still usable");
}
