//! Several threads take in rows and finish partitions, under one budget.

use std::{any::Any, fmt::Debug, thread};

use memctx::{
    Account, Limit,
    aggregate::{
        Builder, Count, DiskQuota, Error,
        columns::{
            Aggregator, Array, Batch, Column, Function, GroupBy, Groups, PartialAggregator, Type,
        },
    },
};
use static_assertions::assert_impl_all;

use crate::{
    batches::{
        computing, count_by_key, for_each_group, numbers, push_rows, show, unique_keys, unsigned,
    },
    median::Median,
    support::{MIB, TestStorage, reduced, seeded},
};

// `Any` stands for `'static`.
assert_impl_all!(Aggregator: Send, Any, Debug);
assert_impl_all!(PartialAggregator: Send, Any, Debug);
assert_impl_all!(Groups: Send, Any, Debug);
assert_impl_all!(Builder<(), GroupBy>: Send, Any, Debug);
assert_impl_all!(GroupBy: Send, Sync, Any, Clone);
assert_impl_all!(Batch: Send, Sync, Any);
assert_impl_all!(Array: Send, Sync, Any);
assert_impl_all!(Column<'static>: Send, Sync, Copy);
assert_impl_all!(DiskQuota: Send, Sync, Clone);

const THREADS: usize = 4;
const KEYS: usize = reduced(60_000, 4);

/// Does `work` with each of `inputs` on a thread of its own, and returns the results in order.
fn in_parallel<T: Send, R: Send>(
    inputs: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(inputs.into_iter().map(|input| scope.spawn(|| work(input))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Asserts that the parts of a result together had the keys `0..keys`, each once.
fn assert_each_key_once(parts: &[Vec<usize>], keys: usize) {
    let mut found = parts.concat();
    found.sort_unstable();
    assert!(found.into_iter().eq(0..keys));
}

/// Has each thread push every key with the thread's own number, and finishes on as many threads.
fn assert_threads_give(functions: Vec<Function>, expected: &str) -> Result<(), Error> {
    let query = computing(GroupBy::new([Type::U64, Type::U64]).key(0), functions);
    for limit in [2 * MIB, 256 * MIB] {
        let budget = Account::new("query", Limit::hard(limit));
        let quota = DiskQuota::new(u64::MAX);
        // All are built first, since one that has grown could leave no room for another's floor.
        let build = |_| query.builder().parent(&budget).shared_disk_quota(&quota).build();
        let parts = (0..THREADS).map(build).collect::<Result<Vec<_>, _>>()?;
        let mut parts = in_parallel(parts.into_iter().zip(0u64..), |(mut part, nth)| {
            let make = |rows: &_| [numbers(rows, |row| row as u64), numbers(rows, |_| nth)];
            push_rows(&mut part, 0..KEYS, make).map(|()| part)
        })?;
        let mut all = parts.remove(0);
        parts.into_iter().try_for_each(|part| all.combine(part))?;
        assert_eq!(all.stats().rows(), (THREADS * KEYS) as u64);

        let parts = all.finish().split(THREADS)?;
        assert!(limit > 2 * MIB || parts.len() > 1, "the partitions were not shared");
        let keys = in_parallel(parts, |mut part| {
            let mut keys = Vec::new();
            for_each_group(&mut part, |group| {
                keys.push(unsigned(group[0]));
                if keys.len() % 8 == 1 {
                    assert_eq!(show(group[1..].iter().copied()), expected);
                }
            })?;
            Ok(keys)
        })?;
        assert_each_key_once(&keys, KEYS);
        assert!(budget.peak() <= limit, "{} bytes were charged", budget.peak());
        assert_eq!((budget.used(), quota.used()), (0, 0));
    }
    Ok(())
}

#[test]
fn threads_keep_the_order_in_which_their_operators_are_combined() -> Result<(), Error> {
    let functions = [Function::sum, Function::first, Function::last, Function::list];
    assert_threads_give(functions.map(|function| function(1)).into(), "6, 0, 3, [0, 1, 2, 3]")
}

#[test]
fn threads_count_a_value_that_several_saw_once() -> Result<(), Error> {
    assert_threads_give(vec![Function::count_distinct(0), Function::count_distinct(1)], "1, 4")
}

#[test]
fn threads_can_run_a_custom_function() -> Result<(), Error> {
    assert_threads_give(vec![Function::custom(Median::default(), [1])], "2")
}

#[test]
fn threads_finish_the_groups_of_rows_too() -> Result<(), Error> {
    const KEYS: usize = 200_000;
    let mut counts = seeded::<u64, _>(Count, 2 * MIB).build()?;
    counts.push_batch((0..2 * KEYS).map(|row| ((row % KEYS) as u64, ())))?;
    let parts = counts.finish().split(THREADS)?;
    assert_eq!(parts.len(), THREADS);
    let keys = in_parallel(parts, |mut part| {
        let mut keys = Vec::new();
        while let Some((key, count)) = part.next_group()? {
            assert_eq!(count, 2);
            keys.push(key as usize);
        }
        Ok(keys)
    })?;
    assert_each_key_once(&keys, KEYS);
    Ok(())
}

#[test]
fn dropping_the_parts_of_a_result_early_frees_everything() -> Result<(), Error> {
    let (budget, storage) = (Account::new("query", Limit::hard(2 * MIB)), TestStorage::default());
    let mut counts = count_by_key().builder().parent(&budget).storage(storage.clone()).build()?;
    push_rows(&mut counts, 0..200_000, unique_keys)?;
    let mut parts = counts.finish().split(THREADS)?;
    assert_eq!((parts.len(), storage.files().open), (THREADS, 1));
    for part in &mut parts {
        while part.next_batch(10)?.expect("there are more groups").is_empty() {}
    }
    drop(parts);
    assert_eq!((budget.used(), storage.files().open), (0, 0));
    Ok(())
}
