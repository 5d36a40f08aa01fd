//! Operators under a parent that others use too.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use memctx::{
    Account, Budget, Limit,
    aggregate::{Aggregator, Count, CountDistinct, Error, List, MIN_LIMIT},
};

use crate::{
    heap::off_the_heap,
    support::{KIB, MIB, expect_each_key, scaled, seeded},
};

/// Asserts that spills were, on average, a good part of the smallest floor.
fn assert_no_tiny_spills(stats: memctx::aggregate::Stats) {
    assert!(
        stats.spills() > 0 && stats.spilled_bytes() / stats.spills() >= 32 * KIB as u64,
        "{stats:?}"
    );
}

#[test]
fn a_sibling_that_takes_all_spare_memory_leaves_the_floor() -> Result<(), Error> {
    let keys = scaled(2_000_000);
    for limit in [1, 2, 4, 8, 16, 32].map(|size| size * MIB) {
        off_the_heap(1, || {
            let parent = Account::new("query", Limit::hard(limit));
            let mut sibling = parent.reservation();
            let mut grab = || {
                sibling.try_grow(parent.available()).unwrap();
                // The refusal asks the operator to spill.
                assert!(sibling.try_grow(MIB).is_err());
            };
            let mut counts = seeded::<u64, _>(Count, limit).parent(&parent).build()?;
            counts.push_batch((0..keys / 2).map(|key| (key, ())))?;
            for start in (keys / 2..keys).step_by(1000) {
                grab();
                counts.push_batch((start..start + 1000).map(|key| (key, ())))?;
            }
            assert!(counts.account().used() <= MIN_LIMIT);
            let mut groups = counts.finish();
            expect_each_key(&mut groups, keys, |_, count| assert_eq!(count, 1))?;
            assert_no_tiny_spills(groups.stats());
            assert!(parent.peak() <= limit);
            Ok::<(), Error>(())
        })?;
    }
    Ok(())
}

#[test]
fn a_sibling_can_take_the_memory_while_groups_are_drained() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(64 * MIB));
    let mut lists = seeded::<u64, _>(List::<u64>::new(), 64 * MIB).parent(&parent).build()?;
    lists.push_batch((0..600_000).map(|row| (row % 200_000, row)))?;
    assert_eq!(lists.stats().spills(), 0);
    let (mut groups, mut sibling) = (lists.finish(), parent.reservation());
    expect_each_key(&mut groups, 200_000, |key, list| {
        assert!(list.eq([key, key + 200_000, key + 400_000]));
        sibling.try_grow(parent.available()).unwrap();
        assert!(sibling.try_grow(MIB).is_err());
    })?;
    assert!(groups.stats().spills() > 0 && sibling.size() > 63 * MIB);
    Ok(())
}

#[test]
fn a_soft_limit_makes_it_spill_but_not_for_every_row() -> Result<(), Error> {
    let parent = Account::new("query", Limit::soft(2 * MIB));
    let mut counts = Aggregator::<u64, _>::builder(Count).parent(&parent).seed(1).build()?;
    (0..1_000_000).try_for_each(|key| counts.push(key, ()))?;
    assert!(parent.used() <= 3 * MIB);
    let mut groups = counts.finish();
    expect_each_key(&mut groups, 1_000_000, |_, count| assert_eq!(count, 1))?;
    assert_no_tiny_spills(groups.stats());
    Ok(())
}

/// A host's budget, whose room the accounts cannot see.
struct Host(AtomicUsize);

impl Budget for Host {
    fn try_grow(&self, bytes: usize) -> bool {
        self.0
            .fetch_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|&used| used <= MIB))
            .is_ok()
    }

    fn force_grow(&self, _: usize) {
        unreachable!("the operator never overdraws");
    }

    fn shrink(&self, bytes: usize) {
        self.0.fetch_sub(bytes, Relaxed);
    }
}

#[test]
fn it_learns_a_limit_that_shows_only_in_refusals() -> Result<(), Error> {
    let parent = Account::drawing_on("host", Limit::NONE, Host(AtomicUsize::new(0)));
    let mut counts = Aggregator::<u64, _>::builder(Count).parent(&parent).seed(1).build()?;
    counts.push_batch((0..1_000_000).map(|key| (key, ())))?;
    let mut groups = counts.finish();
    expect_each_key(&mut groups, 1_000_000, |_, count| assert_eq!(count, 1))?;
    assert_no_tiny_spills(groups.stats());
    Ok(())
}

#[test]
fn an_idle_operator_releases_its_memory_when_told_to() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(32 * MIB));
    let mut counts = Aggregator::<u64, _>::builder(Count).parent(&parent).build()?;
    counts.push_batch((0..500_000).map(|key| (key, ())))?;
    assert!(!counts.is_spill_requested());
    assert!(parent.reserve(31 * MIB).is_err() && counts.is_spill_requested());
    counts.spill()?;
    let _sibling = parent.reserve(31 * MIB)?;
    assert!(!counts.is_spill_requested());
    expect_each_key(&mut counts.finish(), 500_000, |_, count| assert_eq!(count, 1))
}

#[test]
fn a_paused_result_releases_its_memory_when_told_to() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(32 * MIB));
    let mut counts = seeded::<u64, _>(Count, 32 * MIB).parent(&parent).build()?;
    counts.push_batch((0..500_000).map(|key| (key, ())))?;
    let mut groups = counts.finish();
    let mut keys = groups.next_group()?.unwrap().0;
    assert!(parent.reserve(31 * MIB).is_err() && groups.is_spill_requested());
    groups.spill()?;
    let _sibling = parent.reserve(31 * MIB)?;
    assert!(!groups.is_spill_requested());
    while groups.next_batch(1000, |key, count| keys += key * count)? {
        groups.spill()?;
    }
    assert_eq!((groups.stats().groups(), keys), (500_000, (0..500_000).sum()));
    groups.spill()?;
    assert_eq!(groups.next_group()?, None);
    Ok(())
}

#[test]
fn a_parent_with_no_room_for_the_floor_refuses_construction() {
    let parent = Account::new("query", Limit::hard(MIB));
    let built = Aggregator::<u64, _>::builder(Count).parent(&parent).floor(2 * MIB).build();
    assert!(
        matches!(built, Err(Error::OutOfMemory(refusal)) if refusal.refused_by() == Some("query"))
    );
    assert_eq!(parent.used(), 0);
}

#[test]
fn threads_share_one_budget_and_their_results_combine_in_order() -> Result<(), Error> {
    const KEYS: u64 = 50_000;
    let parent = Account::new("query", Limit::hard(4 * MIB));
    let aggregate = (List::<u64>::new(), CountDistinct::<u64>::new());
    let parts =
        [(); 4].map(|()| Aggregator::<u64, _>::builder(aggregate).parent(&parent).build().unwrap());
    let threads: Vec<_> = (0..)
        .zip(parts)
        .map(|(nth, mut part)| {
            let rows = (0..KEYS).map(move |key| (key, (nth, nth / 2)));
            thread::spawn(move || part.push_batch(rows).map(|()| part))
        })
        .collect();
    let mut parts = threads.into_iter().map(|thread| thread.join().unwrap());
    let mut all = parts.next().unwrap()?;
    parts.try_for_each(|part| all.combine(part?))?;
    assert_eq!(all.stats().rows(), 4 * KEYS);
    expect_each_key(&mut all.finish(), KEYS, |_, (list, distinct)| {
        assert!(list.eq(0..4) && distinct == 2)
    })?;
    assert!(parent.peak() <= 4 * MIB && parent.used() == 0);
    Ok(())
}

#[cfg(unix)]
#[test]
fn many_operators_spill_often_with_few_file_descriptors() -> Result<(), Error> {
    // The limit is the whole process's, so the test runs itself in another.
    const CHILD: &str = "MEMCTX_TEST_FEW_DESCRIPTORS";
    if std::env::var_os(CHILD).is_none() {
        let output = std::process::Command::new("sh")
            .args(["-c", r#"ulimit -n 64 && exec "$0" --exact "$1""#])
            .arg(std::env::current_exe()?)
            .arg("sharing::many_operators_spill_often_with_few_file_descriptors")
            .env(CHILD, "1")
            .output()?;
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        return Ok(());
    }
    off_the_heap(16, || {
        let mut all = [(); 16].map(|()| seeded::<u64, _>(Count, MIN_LIMIT).build().unwrap());
        for round in 0..1000 {
            for counts in &mut all {
                counts.push(round % 100, ())?;
                counts.spill()?;
            }
        }
        all.into_iter().try_for_each(|counts| {
            assert_eq!(counts.stats().spills(), 1000);
            expect_each_key(&mut counts.finish(), 100, |_, count| assert_eq!(count, 10))
        })
    })
}
