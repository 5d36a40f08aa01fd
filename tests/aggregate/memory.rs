//! Memory follows the groups, and not the rows.

use std::ops::Range;

use memctx::aggregate::{
    Aggregate, Aggregator, Count, Error, Last, Stats, Sum,
    columns::{Array, Function, GroupBy, Scalar, Type},
};

use crate::{
    batches::{
        computing, count_by_key, for_each_group, numbers, padded, push_rows, strings, unsigned,
    },
    support::{KIB, MIB, random_key, reduced},
};

const NO_LIMIT: usize = usize::MAX;

/// Aggregates through the row API, and passes each group to `check`.
fn by_rows<'r, G: Aggregate>(
    aggregate: G,
    limit: usize,
    rows: impl Iterator<Item = (u64, G::Input<'r>)>,
    mut check: impl FnMut(u64, G::Output<'_>),
) -> Result<Stats, Error> {
    let mut aggregator = Aggregator::<u64, _>::builder(aggregate).limit(limit).seed(1).build()?;
    aggregator.push_batch(rows)?;
    let mut groups = aggregator.finish();
    while groups.next_batch(8192, &mut check)? {}
    Ok(groups.stats())
}

/// Aggregates through the column API, and passes each group to `check`.
fn by_columns<const N: usize>(
    query: &GroupBy,
    limit: usize,
    rows: usize,
    make: impl FnMut(&Range<usize>) -> [Array; N],
    check: impl FnMut(&[Scalar<'_>]),
) -> Result<Stats, Error> {
    let mut aggregator = query.builder().limit(limit).seed(1).build()?;
    push_rows(&mut aggregator, 0..rows, make)?;
    let mut groups = aggregator.finish();
    for_each_group(&mut groups, check)?;
    Ok(groups.stats())
}

/// As [`by_columns`], for a query whose one result is a number of rows, which must add up.
fn count_by_columns<const N: usize>(
    query: &GroupBy,
    limit: usize,
    rows: usize,
    make: impl FnMut(&Range<usize>) -> [Array; N],
) -> Result<Stats, Error> {
    let mut total = 0;
    let stats = by_columns(query, limit, rows, make, |group| total += unsigned(group[1]))?;
    assert_eq!(total, rows);
    Ok(stats)
}

/// As [`count_by_columns`], through the row API.
fn count_by_rows(limit: usize, rows: usize, key: impl Fn(usize) -> u64) -> Result<Stats, Error> {
    let (input, mut total) = ((0..rows).map(|row| (key(row), ())), 0);
    let stats = by_rows(Count, limit, input, |_, count| total += count as usize)?;
    assert_eq!(total, rows);
    Ok(stats)
}

/// Spreads keys over all 64 bits, so that they cannot index an array.
fn sparse(key: u64) -> u64 {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[test]
fn a_sum_of_many_rows_over_keys_that_fit_writes_nothing() -> Result<(), Error> {
    let [rows, keys, limit] = [20_000_000, 200_000, 64 * MIB].map(|size| reduced(size, 32));
    let (key, mut total) = (|row| sparse(random_key(row, keys)), 0);
    let input = (0..rows).map(|row| (key(row), 1));
    let stats = by_rows(Sum::<u64>::new(), limit, input, |_, sum| total += sum as usize)?;
    assert_eq!((stats.spilled_bytes(), total), (0, rows));

    let query = GroupBy::new([Type::U64, Type::U64]).key(0).aggregate(Function::sum(1));
    let make = |rows: &_| [numbers(rows, key), numbers(rows, |_| 1u64)];
    assert_eq!(count_by_columns(&query, limit, rows, make)?.spilled_bytes(), 0);
    Ok(())
}

#[test]
fn sixteen_sums_over_keys_that_fit_write_nothing() -> Result<(), Error> {
    let [rows, keys, limit] = [2_000_000, 20_000, 64 * MIB].map(|size| reduced(size, 32));
    let (key, mut total) = (|row| sparse(random_key(row, keys)), 0);
    let input = (0..rows).map(|row| (key(row), &[1; 16][..]));
    let sums = vec![Sum::<u64>::new(); 16];
    let stats = by_rows(sums, limit, input, |_, sums| total += sums.sum::<u64>() as usize)?;
    assert_eq!((stats.spilled_bytes(), total), (0, 16 * rows));

    let query = computing(GroupBy::new(vec![Type::U64; 17]).key(0), (1..=16).map(Function::sum));
    let make = |rows: &_| -> [_; 17] {
        std::array::from_fn(|at| numbers(rows, |row| if at == 0 { key(row) } else { 1 }))
    };
    assert_eq!(count_by_columns(&query, limit, rows, make)?.spilled_bytes(), 0);
    Ok(())
}

/// The bytes that a group takes in a plain map that is as full as it can be: an entry of `size`
/// bytes and a control byte, in a table that is seven eighths full.
const fn in_a_map(size: usize) -> usize {
    (size + 1) * 8 / 7
}

/// A `u64` and its count.
const INTEGER_GROUP: usize = in_a_map(16);
/// A boxed string of 24 bytes and its count.
const TEXT_GROUP: usize = in_a_map(24) + 24;

fn count_by_text() -> GroupBy {
    GroupBy::new([Type::Bytes]).key(0).aggregate(Function::count_rows())
}

/// Gives a row its key, from a number of keys.
type Order = fn(usize, usize) -> u64;

/// Keys in a cycle are the harder case, as a table that lacks room for all never sees one again.
const ORDERS: [(&str, Order); 2] =
    [("random", random_key), ("cyclic", |row, keys| (row % keys) as u64)];

/// Asserts that `count` writes nothing, given a limit, rows, keys and their order, if the groups
/// of `group_size` bytes take half the limit. The rows would fill the limit several times.
fn assert_half_the_limit_stays_in_memory(
    group_size: usize,
    count: impl Fn(usize, usize, usize, Order) -> Result<Stats, Error>,
) -> Result<(), Error> {
    let limits: &[_] =
        if cfg!(debug_assertions) { &[MIB, 1536 * KIB] } else { &[MIB, 3 * MIB, 8 * MIB] };
    for &limit in limits {
        for (name, order) in ORDERS {
            let keys = limit / 2 / group_size;
            let stats = count(limit, reduced(16, 2) * keys, keys, order)?;
            assert_eq!(stats.spilled_bytes(), 0, "{keys} {name} keys in {limit} bytes: {stats:?}");
        }
    }
    Ok(())
}

#[test]
fn rows_whose_groups_take_half_the_limit_are_never_written() -> Result<(), Error> {
    assert_half_the_limit_stays_in_memory(INTEGER_GROUP, |limit, rows, keys, order| {
        count_by_rows(limit, rows, |row| sparse(order(row, keys)))
    })
}

#[test]
fn integer_keys_that_take_half_the_limit_are_never_written() -> Result<(), Error> {
    assert_half_the_limit_stays_in_memory(INTEGER_GROUP, |limit, rows, keys, order| {
        let make = |rows: &_| [numbers(rows, |row| sparse(order(row, keys)))];
        count_by_columns(&count_by_key(), limit, rows, make)
    })
}

#[test]
fn text_keys_that_take_half_the_limit_are_never_written() -> Result<(), Error> {
    assert_half_the_limit_stays_in_memory(TEXT_GROUP, |limit, rows, keys, order| {
        let make = |rows: &_| [strings(rows, |row| padded::<24>(order(row, keys)))];
        count_by_columns(&count_by_text(), limit, rows, make)
    })
}

/// Asserts that the peak is at most 16 MiB, or four times a plain map of `map` bytes.
#[track_caller]
fn assert_peak_follows(stats: Stats, map: usize) {
    assert!(stats.peak() <= (4 * map).max(16 * MIB), "a map takes {map} bytes: {stats:?}");
}

/// The bytes of a hash map's table, once it has `keys` entries of `size` bytes.
fn map_table(keys: usize, size: usize) -> usize {
    (keys * 8 / 7).next_power_of_two() * (size + 1)
}

#[test]
fn with_no_limit_many_rows_take_a_few_times_a_map_of_their_groups() -> Result<(), Error> {
    let [rows, keys] = [40_000_000, 1_000_000].map(|size| reduced(size, 16));
    let (key, map) = (|row| sparse(random_key(row, keys)), map_table(keys, 16));
    assert_peak_follows(count_by_rows(NO_LIMIT, rows, key)?, map);
    let make = |rows: &_| [numbers(rows, key)];
    assert_peak_follows(count_by_columns(&count_by_key(), NO_LIMIT, rows, make)?, map);
    Ok(())
}

#[test]
fn with_no_limit_the_peak_follows_the_groups_in_any_order() -> Result<(), Error> {
    // Each number of keys all but fills a map's table, which makes the bound as tight as it gets.
    let all_keys: &[_] = if cfg!(debug_assertions) { &[28_000] } else { &[57_000, 229_000] };
    for (&keys, (_, order)) in all_keys.iter().flat_map(|keys| ORDERS.map(|order| (keys, order))) {
        let make = |rows: &_| [numbers(rows, |row| sparse(order(row, keys)))];
        let stats = count_by_columns(&count_by_key(), NO_LIMIT, 12 * keys, make)?;
        assert_peak_follows(stats, map_table(keys, 16));

        let make = |rows: &_| [strings(rows, |row| padded::<24>(order(row, keys)))];
        let stats = count_by_columns(&count_by_text(), NO_LIMIT, 12 * keys, make)?;
        assert_peak_follows(stats, map_table(keys, 24) + 24 * keys);
    }
    Ok(())
}

#[test]
fn with_no_limit_strings_that_were_replaced_are_not_kept() -> Result<(), Error> {
    let [rows, keys] = [2_000_000, 20_000].map(|size| reduced(size, 16));
    let (key, map) = (|row| random_key(row, keys), map_table(keys, 24) + 300 * keys);
    let text = Vec::from_iter((0..600).map(|byte| byte as u8));
    let value = |row: usize| &text[row % 256..][..300];
    let mut last_rows = vec![0; keys];
    (0..rows).for_each(|row| last_rows[key(row) as usize] = row);

    let input = (0..rows).map(|row| (key(row), value(row)));
    let stats = by_rows(Last::<[u8]>::new(), NO_LIMIT, input, |key, last| {
        assert_eq!(last, value(last_rows[key as usize]));
    })?;
    assert_peak_follows(stats, map);

    let query = GroupBy::new([Type::U64, Type::Bytes]).key(0).aggregate(Function::last(1));
    let make = |rows: &_| [numbers(rows, key), strings(rows, value)];
    let stats = by_columns(&query, NO_LIMIT, rows, make, |group| {
        assert_eq!(group[1], Scalar::Bytes(value(last_rows[unsigned(group[0])])));
    })?;
    assert_peak_follows(stats, map);
    Ok(())
}
