//! What the cache keeps as time passes, against an injected clock.

use std::{cell::Cell, time::Duration};

use super::{BlockSize, cache::Cache, shard::IDLE_SECONDS, source::Source};

thread_local! {
    static NOW: Cell<usize> = const { Cell::new(0) };
}

const SMALL: usize = 4 << 10;
const LARGE: usize = 256 << 10;

fn cache() -> Cache {
    Cache::with_clock(Source::best(), usize::MAX / 2, || Duration::from_secs(NOW.get() as u64))
}

fn wait(seconds: usize) {
    NOW.set(NOW.get() + seconds);
}

/// Takes `count` blocks, and gives them all back.
fn query(cache: &Cache, bytes: usize, count: usize) {
    let size = BlockSize::at_least(bytes).unwrap();
    let blocks: Vec<_> = (0..count).map(|_| cache.take(size, false).unwrap().addr).collect();
    // SAFETY: each was just taken with this size.
    blocks.into_iter().for_each(|addr| unsafe { cache.give(addr, size) });
}

#[test]
fn after_a_spike_only_what_is_still_needed_stays() {
    let cache = cache();
    query(&cache, LARGE, 800);
    let cached: Vec<usize> = (0..10)
        .map(|_| {
            wait(1);
            query(&cache, LARGE, 4);
            cache.stats().cached() / LARGE
        })
        .collect();
    assert_eq!(cached, [800, 800, 800, 800, 4, 4, 4, 4, 4, 4]);
    assert_eq!(cache.stats().misses(), 800);
}

#[test]
fn a_size_that_nobody_asks_for_decays_as_others_are_used() {
    let cache = cache();
    query(&cache, LARGE, 100);
    for _ in 0..=IDLE_SECONDS {
        wait(1);
        query(&cache, SMALL, 50);
    }
    assert_eq!(cache.stats().cached(), 50 * SMALL);
}

#[test]
fn a_query_every_few_seconds_finds_all_its_blocks() {
    let cache = cache();
    for second in 0..40 {
        if second % IDLE_SECONDS == 0 {
            query(&cache, LARGE, 20);
        }
        wait(1);
        cache.tick();
    }
    assert_eq!((cache.stats().misses(), cache.stats().returned()), (20, 0));
}

#[test]
fn one_tick_after_a_long_silence_returns_everything() {
    let cache = cache();
    query(&cache, SMALL, 100);
    cache.tick();
    assert_eq!(cache.stats().cached(), 100 * SMALL);
    wait(3600);
    cache.tick();
    assert_eq!((cache.stats().cached(), cache.stats().returned()), (0, 100 * SMALL as u64));
}

#[test]
fn falling_demand_is_followed_step_by_step() {
    let cache = cache();
    for count in (1..=20).rev() {
        query(&cache, LARGE, count);
        assert_eq!(cache.stats().cached() / LARGE, (count + IDLE_SECONDS).min(20));
        wait(1);
    }
}
