//! No call reads or writes more than a few MiB, so that a task can yield or be cancelled.

use std::ops::Range;

use memctx::aggregate::{
    Aggregator, Count, Error,
    columns::{self, Function, GroupBy, Type},
};

use crate::{
    batches::{BATCH_ROWS, batches, borrowed, count_by_key, numbers, strings, unique_keys},
    support::{KIB, MIB, MeteredStorage, reduced, seeded},
};

/// The most that one call may read: 1 MiB of partitions, and their directories.
const MOST_READ: usize = MIB + 64 * KIB;
/// The most that one call may write: a step of 4 MiB, and the shorter writes before it.
const MOST_WRITTEN: usize = 5 * MIB;

/// Makes one call to an operator, and asserts that it moved few bytes.
#[track_caller]
fn bounded<T>(storage: &MeteredStorage, call: impl FnOnce() -> T) -> T {
    let result = call();
    let traffic = storage.take_traffic();
    assert!(traffic.read <= MOST_READ && traffic.written <= MOST_WRITTEN, "{traffic:?}");
    result
}

fn count_rows(
    keys: Range<usize>,
    limit: usize,
    storage: &MeteredStorage,
) -> Result<Aggregator<u64, Count>, Error> {
    let mut counts = seeded::<u64, _>(Count, limit).storage(storage.clone()).build()?;
    for keys in batches(keys) {
        bounded(storage, || counts.push_batch(keys.map(|key| (key as u64, ()))))?;
    }
    assert!(counts.stats().spills() > 0);
    Ok(counts)
}

/// Pulls all the groups, and returns how many there were.
fn drain_rows(counts: Aggregator<u64, Count>, storage: &MeteredStorage) -> Result<usize, Error> {
    let mut groups = bounded(storage, || counts.finish());
    while bounded(storage, || groups.next_batch(BATCH_ROWS, |_, _| {}))? {}
    Ok(groups.stats().groups() as usize)
}

fn count_columns(
    query: &GroupBy,
    keys: Range<usize>,
    limit: usize,
    storage: &MeteredStorage,
) -> Result<columns::Aggregator, Error> {
    let mut counts = query.builder().limit(limit).seed(1).storage(storage.clone()).build()?;
    for keys in batches(keys) {
        bounded(storage, || counts.push(&borrowed(&unique_keys(&keys))))?;
    }
    assert!(counts.stats().spills() > 0);
    Ok(counts)
}

/// Pulls all the groups, and returns how many there were.
fn drain_columns(counts: columns::Aggregator, storage: &MeteredStorage) -> Result<usize, Error> {
    let mut groups = bounded(storage, || counts.finish());
    while let Some(batch) = bounded(storage, || groups.next_batch(BATCH_ROWS))? {
        assert!(batch.len() <= BATCH_ROWS);
    }
    Ok(groups.stats().groups() as usize)
}

const KEYS: usize = reduced(40_000_000, 32);
const LIMIT: usize = reduced(256 * MIB, 32);

#[test]
fn no_call_with_rows_moves_much_of_a_large_limit() -> Result<(), Error> {
    let storage = MeteredStorage::default();
    assert_eq!(drain_rows(count_rows(0..KEYS, LIMIT, &storage)?, &storage)?, KEYS);
    Ok(())
}

#[test]
fn no_call_with_columns_moves_much_of_a_large_limit() -> Result<(), Error> {
    let storage = MeteredStorage::default();
    let counts = count_columns(&count_by_key(), 0..KEYS, LIMIT, &storage)?;
    assert_eq!(drain_columns(counts, &storage)?, KEYS);
    Ok(())
}

#[test]
fn combining_operators_that_have_spilled_does_not_read_their_files() -> Result<(), Error> {
    let [half, limit] = [1_000_000, 8 * MIB].map(|size| reduced(size, 8));
    let (storage, first, second) = (MeteredStorage::default(), 0..2 * half, half..3 * half);

    let mut all = count_rows(first.clone(), limit, &storage)?;
    let other = count_rows(second.clone(), limit, &storage)?;
    bounded(&storage, || all.combine(other))?;
    assert_eq!(drain_rows(all, &storage)?, 3 * half);

    let mut all = count_columns(&count_by_key(), first, limit, &storage)?;
    let other = count_columns(&count_by_key(), second, limit, &storage)?;
    bounded(&storage, || all.combine(other))?;
    assert_eq!(drain_columns(all, &storage)?, 3 * half);
    Ok(())
}

#[test]
fn distinct_values_are_counted_a_little_in_each_call() -> Result<(), Error> {
    let [values, limit] = [4_000_000, 64 * MIB].map(|size| reduced(size, 16));
    let query = GroupBy::new([Type::U64]).aggregate(Function::count_distinct(0));
    let storage = MeteredStorage::default();
    assert_eq!(drain_columns(count_columns(&query, 0..values, limit, &storage)?, &storage)?, 1);
    Ok(())
}

#[test]
fn a_batch_of_long_results_is_cut_short() -> Result<(), Error> {
    let query = GroupBy::new([Type::U64, Type::Bytes]).key(0).aggregate(Function::max(1));
    let mut aggregator = query.builder().build()?;
    let rows = 0..500;
    let arrays = [numbers(&rows, |row| row as u64), strings(&rows, |_| [b'x'; 8 * KIB])];
    aggregator.push(&borrowed(&arrays))?;
    let mut groups = aggregator.finish();
    while let Some(batch) = groups.next_batch(usize::MAX)? {
        assert!(batch.len() * 8 * KIB <= MIB, "{} groups came at once", batch.len());
    }
    assert_eq!(groups.stats().groups(), 500);
    Ok(())
}
