//! Tests that a miss does no extra work in a fragmented pool, or for threads that are idle.

use super::rig::{KIB, MIB, Rig, TestThread, size, wait};
use crate::pool::{
    area::{Area, Granule, Search},
    policy::ASLEEP_AFTER,
    size::{PAGE, UNIT},
    stock::{NewAreaEntry, Stock},
};

#[test]
fn a_search_looks_at_no_unit_whose_holes_are_known_to_be_too_small() {
    for holes in [12_800, 128_000] {
        let mut stock = Stock::new(0);
        let units: Vec<_> = (1..=holes / (UNIT / PAGE / 2))
            .map(|number| {
                let range = number * UNIT..(number + 1) * UNIT;
                let mut area = Area::new(range.clone(), Granule::Page, false).unwrap();
                range.step_by(2 * PAGE).for_each(|hole| area.mark_free(hole..hole + PAGE, None));
                let unit = NewAreaEntry::new(area).unwrap().into_ref(None);
                stock.insert(unit);
                unit
            })
            .collect();
        assert!(stock.find(Search::Any, 2 * PAGE, 1).is_none());
        // A search that looked at an area while it is borrowed would panic.
        let borrowed: Vec<_> = units.iter().map(|unit| unit.area()).collect();
        assert!((2..64).all(|pages| stock.find(Search::Any, pages * PAGE, 1).is_none()));
        drop(borrowed);
        assert!(stock.find(Search::Any, PAGE, 1).is_some());
        for unit in units {
            stock.remove(unit);
            // SAFETY: the entry has just left the stock, and was never in a table.
            unsafe { unit.free() };
        }
    }
}

#[test]
fn a_miss_and_a_threads_end_wait_for_no_idle_threads_shard() {
    let rig = Rig::new(4 * KIB);
    let kept: Vec<_> = (1..20).map(|shard| rig.take_block(shard, 512)).collect();
    rig.cache.set_cap(4 * MIB);
    wait(ASLEEP_AFTER);
    let idle: Vec<_> = rig.cache.shards.all().filter(|s| !s.is_depot()).collect();
    // If the pool waited for any of these locks, this thread would deadlock.
    let locked: Vec<_> = idle.iter().map(|shard| shard.state.lock()).collect();
    let thread = TestThread::new(&rig, 0);
    for bytes in [512, 28 * KIB, MIB, 5 * MIB] {
        let blocks = [(); 4].map(|()| thread.take_block(size(bytes), false).unwrap());
        blocks.into_iter().for_each(|block| thread.give(block));
    }
    drop((thread, locked));
    // Every request missed: the 19 blocks in `kept`, and four blocks in each of four sizes.
    assert_eq!(rig.cache.stats().misses(), 19 + 16);
    rig.give_all(0, kept);
    rig.assert_all_goes_back();
}
