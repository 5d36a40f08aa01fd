//! Loom's models of each way in which memory passes between threads: `.ci/run loom`.

#[path = "../../../tests/loom/explore.rs"]
mod explore;

use super::rig::{KIB, MIB, Rig, TestThread, size, wait};
use crate::pool::{outcome::PoolShortage, policy::ASLEEP_AFTER};
use explore::{explore, explore_within, outcomes, race};

const BLOCK: usize = 64 * KIB;

fn rig() -> Rig {
    Rig::new(4 * KIB)
}

/// A rig in which shard 0 has one spare unit, with `BLOCK` cached.
fn with_spare_unit() -> Rig {
    let rig = rig();
    rig.give(0, rig.take_block(0, BLOCK));
    rig.cache.tick();
    rig
}

/// A rig, and a thread whose cache has one block.
fn with_thread_cache() -> (Rig, TestThread) {
    let rig = rig();
    let thread = TestThread::new(&rig, 0);
    thread.give(rig.take_block(0, BLOCK));
    (rig, thread)
}

#[test]
fn a_cache_is_recalled_as_its_owner_takes_a_block() {
    outcomes([0, 1], || {
        let (rig, thread) = with_thread_cache();
        let (_, block) =
            race(&rig, |rig| rig.cache.trim(), |_| thread.take_block(size(BLOCK), false).unwrap());
        let stats = rig.cache.stats();
        assert_eq!(stats.in_use(), BLOCK);
        thread.give(block);
        rig.assert_all_goes_back();
        stats.hits()
    });
}

#[test]
fn a_cache_is_recalled_as_its_owner_gives_a_block() {
    explore(|| {
        let (rig, thread) = with_thread_cache();
        let block = rig.take_block(0, BLOCK);
        race(&rig, |rig| rig.cache.set_cap(256 * MIB), |_| thread.give(block));
        assert_eq!(rig.cache.stats().cached(), 2 * BLOCK);
        rig.assert_all_goes_back();
    });
}

#[test]
fn a_cache_is_recalled_as_its_thread_ends() {
    explore(|| {
        let (rig, thread) = with_thread_cache();
        race(&rig, |rig| rig.cache.set_cap(256 * MIB), |_| drop(thread));
        assert_eq!((rig.cache.stats().cached(), rig.cache.open_caches.allowance()), (BLOCK, 0));
        rig.assert_all_goes_back();
    });
}

#[test]
fn a_spare_unit_goes_to_one_of_two_shards() {
    outcomes([(true, false), (false, true)], || {
        let rig = with_spare_unit();
        let cached = rig.take_block(0, BLOCK);
        let addr = cached.addr;
        rig.give(0, cached);
        rig.cache.tick();
        let (thief, owner) =
            race(&rig, |rig| rig.take_block(1, BLOCK), |rig| rig.take_block(0, BLOCK));
        let winner = (thief.addr == addr, owner.addr == addr);
        assert_eq!(rig.cache.stats().in_use(), 2 * BLOCK);
        rig.give_all(0, [thief, owner]);
        rig.assert_all_goes_back();
        winner
    });
}

#[test]
fn a_unit_changes_hands_as_one_of_its_blocks_is_freed() {
    outcomes([false, true], || {
        let rig = rig();
        let mut blocks = rig.take_many(0, 256 * KIB, 3);
        let hole = blocks[1].addr;
        rig.give(0, blocks.remove(1));
        rig.cache.tick();
        wait(ASLEEP_AFTER);
        let free = |rig: Rig| {
            // One block takes the other's place in the front, and that goes to the unit's owner.
            rig.give_all(1, blocks);
        };
        let (adopted, ()) = race(&rig, |rig| rig.take_block(1, BLOCK), free);
        assert_eq!(rig.cache.stats().in_use(), BLOCK);
        let is_in_hole = adopted.addr == hole;
        rig.give(1, adopted);
        rig.assert_all_goes_back();
        is_in_hole
    });
}

#[test]
fn a_block_is_taken_as_its_unit_is_purged() {
    outcomes([0, 1], || {
        let rig = with_spare_unit();
        let (_, block) = race(&rig, |rig| rig.cache.trim(), |rig| rig.take_block(0, BLOCK));
        let stats = rig.cache.stats();
        assert_eq!(stats.in_use(), BLOCK);
        rig.give(0, block);
        rig.assert_all_goes_back();
        stats.hits()
    });
}

#[test]
fn the_last_two_blocks_of_a_unit_are_freed_and_purged_together() {
    explore_within(2, || {
        let rig = rig();
        rig.cache.set_cap(0);
        let (a, b) = (rig.take_block(0, BLOCK), rig.take_block(0, BLOCK));
        race(&rig, |rig| rig.give(1, a), |rig| rig.give(0, b));
        assert_eq!(rig.cache.stats().cached(), 0);
        rig.assert_all_goes_back();
    });
}

#[test]
fn one_of_two_gets_the_room_that_a_purge_makes_under_the_limit() {
    outcomes([(false, true), (true, false)], || {
        let rig = with_spare_unit();
        rig.cache.set_limit(300 * KIB);
        let take_on = |shard| move |rig: Rig| rig.try_take_block(shard, size(288 * KIB), false);
        let (a, b) = race(&rig, take_on(1), take_on(0));
        let got = (a.is_ok(), b.is_ok());
        assert!(rig.cache.ledger().excess(0) == 0);
        for outcome in [a, b] {
            outcome.map_or_else(
                |error| assert_eq!(error, PoolShortage::Limit),
                |block| rig.give(0, block),
            );
        }
        rig.assert_all_goes_back();
        got
    });
}

#[test]
fn a_request_at_the_limit_ends_as_the_limit_is_lifted() {
    outcomes([false, true], || {
        let rig = rig();
        rig.cache.set_limit(BLOCK);
        let held = rig.take_block(0, BLOCK);
        let (_, outcome) = race(
            &rig,
            |rig| rig.cache.set_limit(usize::MAX),
            |rig| rig.try_take_block(0, size(BLOCK), false),
        );
        let is_granted = outcome.is_ok();
        rig.give_all(0, outcome.into_iter().chain([held]));
        rig.assert_all_goes_back();
        is_granted
    });
}
