//! Whom an operator asks to spill, and how it answers when it is asked.

use std::{
    pin::pin,
    task::{Context, Waker},
    time::Duration,
};

use memctx::{
    Account, Limit, Reservation,
    aggregate::{Aggregator, Count, CountDistinct, Error, List, MIN_LIMIT, Sum},
};

use crate::{
    batches::{borrowed, count_by_key, pull_states, push_partial, push_rows, unique_keys},
    support::{KIB, MIB, expect_each_key, random_key, reduced},
};

pub type Counts = Aggregator<u64, Count>;

pub fn counts_under(parent: &Account) -> Result<Counts, Error> {
    Aggregator::builder(Count).parent(parent).seed(1).build()
}

/// A budget of 64 MiB with 1 MiB free, three idle operators that hold nearly all the rest, and the
/// reservation that makes up the difference.
pub fn crowded() -> Result<(Account, Vec<Counts>, Reservation), Error> {
    let (parent, mut idle) = (Account::new("query", Limit::hard(64 * MIB)), Vec::new());
    for _ in 0..3 {
        let (mut counts, mut keys) = (counts_under(&parent)?, 0u64..);
        while counts.account().used() < 18 * MIB {
            counts.push_batch(keys.by_ref().take(1000).map(|key| (key, ())))?;
        }
        idle.push(counts);
    }
    let rest = parent.reserve(parent.available() - MIB)?;
    assert!(!idle.iter().any(Counts::is_spill_requested));
    Ok((parent, idle, rest))
}

/// Does what the tasks of idle operators would, and returns how many spilled.
pub fn answer(idle: &mut [Counts]) -> Result<usize, Error> {
    let asked = idle.iter_mut().filter(|counts| counts.is_spill_requested());
    asked.map(|counts| counts.spill().map(|()| 1)).sum()
}

#[test]
fn an_operator_that_idle_neighbours_crowd_out_asks_them_and_writes_little() -> Result<(), Error> {
    const KEYS: usize = 50_000;
    let (parent, mut idle, _rest) = crowded()?;

    let mut sums =
        Aggregator::<u64, _>::builder(Sum::<i64>::new()).parent(&parent).seed(1).build()?;
    let (mut answers, rows) = (0, reduced(10_000_000, 4));
    for start in (0..rows).step_by(10_000) {
        sums.push_batch((start..start + 10_000).map(|row| (random_key(row, KEYS), 1)))?;
        answers += answer(&mut idle)?;
    }
    let (mut groups, mut total) = (sums.finish(), 0);
    expect_each_key(&mut groups, KEYS as u64, |_, count| total += count)?;
    assert_eq!((total, answers), (rows as i64, 1));
    assert!(groups.stats().spilled_bytes() < 2 * MIB as u64, "{:?}", groups.stats());
    Ok(())
}

#[test]
fn two_busy_operators_of_one_size_do_not_take_memory_from_each_other_in_turn() -> Result<(), Error>
{
    let parent = Account::new("query", Limit::hard(4 * MIB));
    let (mut both, mut requests) = ([counts_under(&parent)?, counts_under(&parent)?], 0);
    for start in (0..2_000_000).step_by(1000) {
        for counts in &mut both {
            requests += u64::from(counts.is_spill_requested());
            counts.push_batch((start..start + 1000).map(|key| (key, ())))?;
        }
    }
    let spills: u64 = both.iter().map(|counts| counts.stats().spills()).sum();
    assert!(requests <= spills / 4 && spills < 100, "{requests} requests, {spills} spills");
    Ok(())
}

#[test]
fn a_partial_operator_that_is_crowded_out_asks_too() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut partial = count_by_key().builder().parent(&parent).build_partial()?;
    let sort = parent.child("sort", Limit::NONE);
    let (flag, _runs) = (sort.spill_flag(), sort.reserve(parent.available())?);
    push_partial(&mut partial, &borrowed(&unique_keys(&(0..8000))), |_| Ok(()))?;
    pull_states(&mut partial, |_| Ok(()))?;
    assert!(flag.is_requested());
    Ok(())
}

#[test]
fn a_latecomer_waits_for_its_floor_or_starts_with_next_to_none() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let mut busy = counts_under(&parent)?;
    busy.push_batch((0..40_000).map(|key| (key, ())))?;
    let rest = parent.reserve(parent.available() - 8 * KIB)?;
    assert!(matches!(counts_under(&parent), Err(Error::OutOfMemory(_))));

    // With 8 KiB and no more, it still takes every row.
    let mut late = Aggregator::<u64, _>::builder(Count).parent(&parent).minimal_floor().build()?;
    late.push_batch((0..30_000).map(|row| (row % 10_000, ())))?;
    assert!(late.stats().peak() <= 8 * KIB && busy.is_spill_requested());

    let mut admission = pin!(parent.admit("admitted", Limit::NONE, MIN_LIMIT));
    let mut poll = || admission.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    busy.spill()?;
    drop(rest);
    let std::task::Poll::Ready(admitted) = poll() else { panic!("there is room now") };
    let (admitted, _rest) = (admitted?, parent.reserve(parent.available() - 100 * KIB)?);
    counts_under(&admitted)?.push(7, ())?;
    expect_each_key(&mut late.finish(), 10_000, |_, count| assert_eq!(count, 3))
}

#[test]
fn small_operators_with_minimal_floors_hold_little() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let build = || {
        let builder = Aggregator::<u64, _>::builder(CountDistinct::<u64>::new());
        let mut counts = builder.parent(&parent).minimal_floor().build()?;
        counts.push_batch((0..100).map(|row| (row % 4, row % 20))).map(|()| counts)
    };
    for counts in (0..24).map(|_| build()).collect::<Result<Vec<_>, _>>()? {
        let mut groups = counts.finish();
        expect_each_key(&mut groups, 4, |_, count| assert_eq!(count, 5))?;
        assert_eq!(groups.stats().spills(), 0);
    }
    assert_eq!((parent.used(), parent.refusals()), (0, 0));
    Ok(())
}

#[test]
fn a_paused_result_is_not_asked_for_the_groups_that_it_is_giving_out() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut lists = Aggregator::<u64, _>::builder(List::<u64>::new()).parent(&parent).build()?;
    lists.push_batch((0..400_000).map(|row| (0, row)))?;
    let mut paused = lists.finish();
    assert!(paused.next_group()?.is_some() && paused.account().used() > 3 * MIB);

    let sort = parent.child("sort", Limit::NONE);
    let (flag, _runs) = (sort.spill_flag(), sort.reserve(2 * MIB)?);
    assert!(parent.reserve(parent.available() + MIB).is_err());
    assert!(flag.is_requested() && !paused.is_spill_requested());
    Ok(())
}

#[test]
fn nor_are_the_paused_parts_of_a_split_result() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(64 * MIB));
    let mut lists =
        Aggregator::<u64, _>::builder(List::<u64>::new()).parent(&parent).seed(1).build()?;
    lists.push_batch((0..1_600_000).map(|row| (row % 8, row)))?;
    lists.spill()?;
    let mut parts = lists.finish().split(4)?;
    for part in &mut parts {
        assert!(part.next_group()?.is_some());
    }
    assert!(parts.len() == 4 && parent.used() > 6 * MIB);

    let sort = parent.child("sort", Limit::NONE);
    let (flag, _runs) = (sort.spill_flag(), sort.reserve(2 * MIB)?);
    assert!(parent.reserve(parent.available() + MIB).is_err());
    assert!(flag.is_requested() && !parts.iter().any(|part| part.is_spill_requested()));
    Ok(())
}

#[test]
fn an_idle_operator_and_a_paused_result_wake_and_let_a_waiter_in() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(32 * MIB));
    let (mut idle, mut paused) = (counts_under(&parent)?, counts_under(&parent)?);
    idle.push_batch((0..300_000).map(|key| (key, ())))?;
    paused.push_batch((0..300_000).map(|key| (key, ())))?;
    let mut paused = paused.finish();
    assert!(paused.next_group()?.is_some());

    let runtime = tokio::runtime::Runtime::new()?;
    let idle = runtime.spawn(async move {
        idle.spill_requested().await;
        idle.spill().map(|()| idle)
    });
    let paused = runtime.spawn(async move {
        paused.spill_requested().await;
        paused.spill().map(|()| paused)
    });
    let room = parent.reserve_timeout(31 * MIB, Duration::from_secs(600))?;
    let (idle, mut paused) = (runtime.block_on(idle).unwrap()?, runtime.block_on(paused).unwrap()?);
    expect_each_key(&mut idle.finish(), 300_000, |_, count| assert_eq!(count, 1))?;
    while paused.next_batch(1000, |_, count| assert_eq!(count, 1))? {}
    assert_eq!((paused.stats().groups(), room.size()), (300_000, 31 * MIB));
    Ok(())
}

#[test]
fn idle_operators_on_columns_wake_and_let_a_waiter_in() -> Result<(), Error> {
    const KEYS: usize = 100_000;
    let (parent, query) = (Account::new("query", Limit::hard(32 * MIB)), count_by_key());
    let builder = || query.builder().parent(&parent);
    let (mut idle, mut paused) = (builder().build()?, builder().build()?);
    let mut partial = builder().build_partial()?;
    push_rows(&mut idle, 0..KEYS, unique_keys)?;
    push_rows(&mut paused, 0..KEYS, unique_keys)?;
    push_partial(&mut partial, &borrowed(&unique_keys(&(0..40_000))), |_| Ok(()))?;
    let mut paused = paused.finish();
    assert!(paused.next_batch(1)?.is_some());

    let runtime = tokio::runtime::Runtime::new()?;
    let idle = runtime.spawn(async move {
        idle.spill_requested().await;
        idle.spill().map(|()| idle)
    });
    let paused = runtime.spawn(async move {
        paused.spill_requested().await;
        paused.spill().map(|()| paused)
    });
    let partial = runtime.spawn(async move {
        partial.spill_requested().await;
        pull_states(&mut partial, |_| Ok(())).map(|()| partial)
    });
    let room = parent.reserve_timeout(31 * MIB, Duration::from_secs(600))?;
    let (idle, paused) = (runtime.block_on(idle).unwrap()?, runtime.block_on(paused).unwrap()?);
    assert_eq!(runtime.block_on(partial).unwrap()?.stats().groups(), 40_000);
    drop(room);
    for mut groups in [idle.finish(), paused] {
        while groups.next_batch(1000)?.is_some() {}
        assert_eq!(groups.stats().groups(), KEYS as u64);
    }
    Ok(())
}
