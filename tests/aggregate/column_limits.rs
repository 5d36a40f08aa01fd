//! An operator for columns keeps to its limit, takes its memory where it is told, and gives it
//! back.

use std::ops::Range;

use memctx::{
    Account, Limit, Pool,
    aggregate::{
        DiskQuota, Error,
        columns::{Array, Function, GroupBy, Scalar, Type},
    },
};

use crate::{
    batches::{
        borrowed, computing, count_by_key, expect_keys, for_each_group, numbers, padded,
        push_partial, push_rows, show, strings, unique_keys, unsigned,
    },
    median::Median,
    support::{MIB, TestStorage, reduced},
};

const KEYS: usize = reduced(100_000, 5);

/// Three rows for each key, far apart. Their values are the key plus 0, 1 and 2, also as text.
fn three_rounds(rows: &Range<usize>, keys: usize) -> [Array; 3] {
    let value = |row| (row % keys + row / keys) as u64;
    let texts = strings(rows, |row| padded::<8>(value(row)));
    [numbers(rows, |row| (row % keys) as u64), numbers(rows, value), texts]
}

fn by_key(functions: impl IntoIterator<Item = Function>) -> GroupBy {
    computing(GroupBy::new([Type::U64, Type::U64, Type::Bytes]).key(0), functions)
}

/// Gives the result that a key of [`three_rounds`] should have.
type Expected = fn(usize) -> String;

fn every_function() -> [(Function, Expected); 16] {
    [
        (Function::count(1), |_| "3".into()),
        (Function::count_distinct(2), |_| "3".into()),
        (Function::sum(1), |key| (3 * key + 3).to_string()),
        (Function::wrapping_sum(1), |key| (3 * key + 3).to_string()),
        (Function::compensated_sum(1), |key| format!("{}.0", 3 * key + 3)),
        (Function::mean(1), |key| format!("{}.0", key + 1)),
        (Function::variance(1), |_| "1.0".into()),
        (Function::min(1), |key| key.to_string()),
        (Function::last(1), |key| (key + 2).to_string()),
        (Function::min(2), |key| format!("'{key:08}'")),
        (Function::max(2), |key| format!("'{:08}'", key + 2)),
        (Function::first(2), |key| format!("'{key:08}'")),
        (Function::last(2), |key| format!("'{:08}'", key + 2)),
        (Function::list(1), |key| format!("[{key}, {}, {}]", key + 1, key + 2)),
        (Function::concat(2, " "), |key| format!("'{key:08} {:08} {:08}'", key + 1, key + 2)),
        (Function::custom(Median::default(), [1]), |key| (key + 1).to_string()),
    ]
}

/// Asserts that some functions together are partitioned, stay within 1 MiB, and give what is
/// expected.
fn assert_fits(functions: &[(Function, Expected)], keys: usize) -> Result<(), Error> {
    let query = by_key(functions.iter().map(|(function, _)| function.clone()));
    let mut aggregator = query.builder().limit(MIB).seed(1).build()?;
    push_rows(&mut aggregator, 0..3 * keys, |rows| three_rounds(rows, keys))?;
    let mut groups = aggregator.finish();
    expect_keys(&mut groups, keys, |key, results| {
        // Comparing text is slow, so a sample of the keys stands for all.
        if key.is_multiple_of(16) {
            for (&result, (function, expected)) in results.iter().zip(functions) {
                assert_eq!(show([result]), expected(key), "{function:?}");
            }
        }
    })?;
    let stats = groups.stats();
    assert!(stats.depth() > 0 && stats.peak() <= MIB, "{query:?}: {stats:?}");
    Ok(())
}

#[test]
fn each_function_finishes_many_groups_in_one_mebibyte() -> Result<(), Error> {
    every_function().chunks(1).try_for_each(|function| assert_fits(function, KEYS))
}

#[test]
fn all_functions_together_finish_many_groups_in_one_mebibyte() -> Result<(), Error> {
    assert_fits(&every_function(), KEYS / 4)
}

#[test]
fn what_a_custom_function_allocates_counts_towards_the_limit() -> Result<(), Error> {
    let rows = reduced(600_000, 6);
    // With few keys it is the groups that grow, and with many it is their number.
    for keys in [rows / 10_000, rows / 100, rows] {
        let median = Median::default();
        let query = computing(count_by_key(), [Function::custom(median.clone(), [0])]);
        let mut aggregator = query.builder().limit(MIB).seed(1).build()?;
        push_rows(&mut aggregator, 0..rows, |rows| [numbers(rows, |row| (row % keys) as u64)])?;
        let mut groups = aggregator.finish();
        expect_keys(&mut groups, keys, |key, results| {
            assert_eq!((unsigned(results[0]), unsigned(results[1])), (rows / keys, key));
        })?;
        let stats = groups.stats();
        assert!(median.peak() <= stats.peak() && stats.peak() <= MIB, "{keys} keys: {stats:?}");
        assert_eq!(median.held(), 0);
    }
    Ok(())
}

#[test]
fn an_accumulator_gives_a_large_table_out_from_its_first_group() -> Result<(), Error> {
    let query = computing(count_by_key(), [Function::custom(Median::default(), [0])]);
    let mut aggregator = query.builder().seed(1).build()?;
    push_rows(&mut aggregator, 0..20_000, unique_keys)?;
    expect_keys(&mut aggregator.finish(), 20_000, |key, results| {
        assert_eq!(unsigned(results[1]), key);
    })
}

#[test]
fn one_group_can_have_more_distinct_values_than_fit() -> Result<(), Error> {
    let values = reduced(1_000_000, 5);
    let query = GroupBy::new([Type::U64]).aggregate(Function::count_distinct(0));
    let mut count = query.builder().limit(MIB).seed(1).build()?;
    push_rows(&mut count, 0..values, unique_keys)?;
    push_rows(&mut count, 0..1000, unique_keys)?;
    let mut groups = count.finish();
    for_each_group(&mut groups, |group| {
        assert_eq!(group, [Scalar::UInt(values as u128)]);
    })?;
    assert!(groups.stats().groups() == 1 && groups.stats().peak() <= MIB);
    Ok(())
}

#[test]
fn a_group_that_cannot_fit_is_an_error_and_does_not_pass_the_limit() -> Result<(), Error> {
    // A list is saved in short pieces, but an accumulator saves each group whole.
    for (function, message) in [
        (Function::list(0), "one group needs at least"),
        (Function::custom(Median::default(), [0]), "saved state of a group, may take a quarter"),
    ] {
        let query = GroupBy::new([Type::U64]).aggregate(function);
        let mut aggregator = query.builder().limit(MIB).seed(1).build()?;
        let account = aggregator.account().clone();
        let result = push_rows(&mut aggregator, 0..200_000, unique_keys)
            .and_then(|()| for_each_group(&mut aggregator.finish(), |_| {}));
        let error = result.unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
        assert!(account.peak() <= MIB && account.used() == 0, "{query:?}: {}", account.peak());
    }
    Ok(())
}

/// A query with every kind of state: words, strings, lists, distinct values and an accumulator.
fn with_every_kind_of_state(median: &Median) -> GroupBy {
    let built_in = [Function::sum, Function::max, Function::list, Function::count_distinct];
    let built_in = built_in.into_iter().zip([1, 2, 1, 2]).map(|(function, at)| function(at));
    by_key(built_in.chain([Function::custom(median.clone(), [1])]))
}

#[test]
fn stopping_at_any_point_frees_memory_and_files() -> Result<(), Error> {
    const KEYS: usize = 5000;
    for groups_wanted in [None, Some(0), Some(1), Some(KEYS / 2)] {
        let (parent, pool) = (Account::new("query", Limit::hard(MIB)), Pool::new());
        let (storage, quota) = (TestStorage::default(), DiskQuota::new(u64::MAX));
        let median = Median::default();
        let builder = with_every_kind_of_state(&median).builder().parent(&parent).pool(&pool);
        let mut aggregator = builder.storage(storage.clone()).shared_disk_quota(&quota).build()?;
        push_rows(&mut aggregator, 0..3 * KEYS, |rows| three_rounds(rows, KEYS))?;
        assert!(quota.used() > 0);
        match groups_wanted {
            None => drop(aggregator),
            Some(wanted) => {
                let mut groups = aggregator.finish();
                while groups.stats().groups() < wanted as u64 {
                    assert!(groups.next_batch(100)?.is_some());
                }
            }
        }
        assert_eq!((parent.used(), pool.stats().in_use(), median.held()), (0, 0, 0));
        assert_eq!((storage.files().open, quota.used()), (0, 0));
    }
    Ok(())
}

#[test]
fn all_blocks_come_from_the_chosen_pool() -> Result<(), Error> {
    let query = by_key([Function::sum(1), Function::list(2), Function::count_distinct(1)]);
    let assert_holds_the_blocks = |pool: &Pool, account: &Account| {
        // The account is also charged for the unused parts of its floors.
        let (blocks, charged) = (pool.stats().in_use(), account.used());
        assert!(charged > MIB && blocks + MIB / 4 >= charged, "{blocks} of {charged} bytes");
    };

    let pool = Pool::new();
    let mut aggregator = query.builder().pool(&pool).build()?;
    push_rows(&mut aggregator, 0..60_000, |rows| three_rounds(rows, 60_000))?;
    assert_holds_the_blocks(&pool, aggregator.account());
    let mut groups = aggregator.finish();
    while groups.stats().groups() == 0 {
        groups.next_batch(1)?;
    }
    assert_holds_the_blocks(&pool, groups.account());
    drop(groups);

    let mut partial = query.builder().pool(&pool).build_partial()?;
    push_partial(&mut partial, &borrowed(&three_rounds(&(0..10_000), 10_000)), |_| Ok(()))?;
    assert_holds_the_blocks(&pool, partial.account());
    drop(partial);
    assert_eq!(pool.stats().in_use(), 0);
    Ok(())
}
