//! What the pool keeps, whom that serves, and what it gives back as time passes.

use super::{
    fake::Call,
    rig::{KIB, MIB, Rig, TestThread, size, wait},
};
use crate::pool::{
    policy::{ASLEEP_AFTER, THREAD_CACHE_BYTES, THREAD_CACHE_GRACE},
    size::UNIT,
};

const SMALL: usize = 4 * KIB;
const LARGE: usize = 256 * KIB;

fn rigs() -> [Rig; 3] {
    [Rig::new(4 * KIB), Rig::new(64 * KIB), Rig::loose()]
}

/// Takes `count` blocks, gives them all back, and returns how many were misses.
fn query(rig: &Rig, shard: usize, bytes: usize, count: usize) -> u64 {
    let before = rig.cache.stats().misses();
    rig.give_all(shard, rig.take_many(shard, bytes, count));
    rig.cache.stats().misses() - before
}

fn cached(rig: &Rig) -> usize {
    rig.cache.stats().cached()
}

#[test]
fn after_a_spike_only_what_is_still_needed_stays() {
    for rig in rigs() {
        query(&rig, 0, LARGE, 80);
        let cached = [(); 8].map(|()| {
            wait(1000);
            (0..10).for_each(|_| assert_eq!(query(&rig, 0, LARGE, 4), 0));
            cached(&rig) / LARGE
        });
        assert_eq!(cached[..4], [80; 4]);
        // The unit that was in the shard's front counts as used until the first sweep after the
        // spike.
        assert!(cached[4] <= UNIT / LARGE && cached[5..] == [4; 3], "{cached:?}");
    }
}

#[test]
fn a_query_every_four_seconds_finds_all_its_memory() {
    for rig in rigs() {
        for second in 0..40 {
            if second % 4 == 0 {
                query(&rig, 0, LARGE, 20);
            }
            wait(1000);
            rig.cache.tick();
        }
        assert_eq!((rig.cache.stats().misses(), rig.cache.stats().returned()), (20, 0));
    }
}

#[test]
fn one_tick_after_a_long_silence_returns_everything() {
    for rig in rigs() {
        query(&rig, 0, SMALL, 100);
        rig.cache.tick();
        assert_eq!(cached(&rig), 100 * SMALL);
        // This is longer than 32 bits of milliseconds.
        wait(60 * 24 * 3600 * 1000);
        rig.cache.tick();
        assert_eq!((cached(&rig), rig.cache.stats().returned()), (0, 100 * SMALL as u64));
        assert_eq!(rig.os.state().mapped_bytes(), 0);
    }
}

#[test]
fn memory_freed_in_one_size_serves_the_others_on_any_thread() {
    let rig = Rig::new(4 * KIB);
    query(&rig, 0, 32 * KIB, 32 * MIB / (32 * KIB));
    let sizes = [SMALL, 100 * KIB, MIB + SMALL, 28 * KIB, 5 * MIB, 2 * KIB, 300 * KIB];
    for (round, bytes) in sizes.into_iter().enumerate() {
        assert_eq!(query(&rig, round % 3, bytes, 16 * MIB / bytes), 0, "{bytes}");
    }
}

#[test]
fn a_large_block_that_has_just_been_freed_serves_small_ones() {
    let rig = Rig::new(4 * KIB);
    assert_eq!([query(&rig, 0, MIB, 1), query(&rig, 0, 64 * KIB, 16)], [1, 0]);
}

#[test]
fn holes_in_a_sleeping_threads_units_serve_a_busy_thread() {
    let rig = Rig::new(4 * KIB);
    let mut blocks = rig.take_many(0, LARGE, 64);
    let survivors: Vec<_> = blocks.extract_if(.., |block| block.addr % UNIT == 0).collect();
    rig.give_all(0, blocks);
    wait(ASLEEP_AFTER);
    assert_eq!(query(&rig, 1, 64 * KIB, 150), 0);
    rig.give_all(0, survivors);
    rig.assert_all_goes_back();
}

#[test]
fn a_busy_thread_gets_a_cache_in_place_of_an_idle_ones() {
    let rig = Rig::new(4 * KIB);
    rig.cache.set_cap(8 * THREAD_CACHE_BYTES);
    let threads = [0, 1, 2].map(|shard| TestThread::new(&rig, shard));
    let cycle = |thread: &TestThread| thread.give(thread.take_block(size(SMALL), false).unwrap());
    threads[..2].iter().for_each(cycle);
    wait(THREAD_CACHE_GRACE + 1);
    cycle(&threads[2]);
    assert_eq!(rig.cache.open_caches.allowance(), THREAD_CACHE_BYTES);
    assert_eq!((cached(&rig), rig.cache.shards.cached()), (3 * SMALL, 2 * SMALL));
}

fn dropped_pages(rig: &Rig) -> Vec<usize> {
    let calls = std::mem::take(&mut rig.os.state().calls).into_iter();
    calls
        .filter_map(|call| if let Call::DropPages(pages) = call { Some(pages.len()) } else { None })
        .collect()
}

#[test]
fn the_cap_is_kept_by_purging_whole_units() {
    let rig = Rig::new(4 * KIB);
    rig.cache.set_cap(16 * MIB);
    let survivor = rig.take_block(0, 28 * KIB);
    query(&rig, 0, 28 * KIB, 1500);
    assert!((14 * MIB..=16 * MIB).contains(&cached(&rig)));
    let dropped = dropped_pages(&rig);
    assert!(dropped.len() > 10 && dropped.iter().all(|&len| len == UNIT), "{dropped:?}");
    rig.give(0, survivor);
}

#[test]
fn a_huge_page_is_split_before_part_of_it_is_dropped_unless_it_is_nearly_full() {
    let rig = Rig::new(4 * KIB);
    let mut blocks = rig.take_many(0, 64 * KIB, 64);
    let unit = blocks[32].addr..blocks[32].addr + UNIT;
    let mut free_and_trim = |count| {
        rig.give_all(0, blocks.split_off(blocks.len() - count));
        rig.os.state().calls.clear();
        rig.cache.trim();
        assert_eq!(cached(&rig), 0);
        std::mem::take(&mut rig.os.state().calls)
    };
    assert_eq!(free_and_trim(2), []);
    let hole = unit.end - 10 * 64 * KIB..unit.end;
    let split = Call::Split(hole.start..hole.start + 4 * KIB);
    assert_eq!(free_and_trim(8), [Call::Advise(unit, false), split, Call::DropPages(hole)]);
    rig.give_all(0, blocks);
}

#[test]
fn no_call_purges_more_than_a_unit_of_a_spike() {
    let rig = Rig::new(4 * KIB);
    let thread = TestThread::new(&rig, 0);
    query(&rig, 0, LARGE, 256);
    thread.give(thread.take_block(size(SMALL), false).unwrap());
    wait(5000);
    let mut returned = 0;
    for _ in 0..150 {
        let block = thread.take_block(size(SMALL), false).unwrap();
        let step = rig.cache.stats().returned() - returned;
        assert!(step <= UNIT as u64);
        thread.give(block);
        returned = rig.cache.stats().returned();
    }
    assert!(cached(&rig) < MIB, "{:?}", rig.cache.stats());
}

#[test]
fn addresses_that_a_region_gave_up_bit_by_bit_can_hold_a_block_of_their_own() {
    let rig = Rig::new(4 * KIB);
    query(&rig, 0, 8 * MIB, 1);
    let [first, second, survivor] = [MIB, 5 * MIB, MIB].map(|bytes| rig.take_block(0, bytes));
    let addr = first.addr;
    for block in [second, first] {
        rig.give(0, block);
        rig.cache.trim();
        // The system refuses this, so the holes are unmapped, and the global allocator serves it.
        rig.os.state().failures = u64::MAX;
        query(&rig, 0, 2 * MIB, 1);
    }
    rig.os.state().failures = 0;
    let alone = rig.take_block(0, 5 * MIB);
    assert_eq!(alone.addr, addr);
    rig.give_all(0, [alone, survivor]);
    rig.assert_all_goes_back();
}
