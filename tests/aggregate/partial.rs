//! A partial operator merges what it can in memory, and gives out states in place of spilling.

use std::ops::Range;

use memctx::{
    Account, Limit,
    aggregate::{
        Error,
        columns::{Batch, Function, GroupBy, PartialAggregator, Type},
    },
};

use crate::{
    batches::{
        batches, borrowed, computing, count_by_key, expect_keys, numbers, pull_states,
        push_partial, show, strings, unsigned,
    },
    median::Median,
    support::{MIB, TestStorage, random_key},
};

/// Pushes a key for each of `rows`, and returns how many states were given out meanwhile.
fn push_keys(
    partial: &mut PartialAggregator,
    rows: Range<usize>,
    key: impl Fn(usize) -> u64,
) -> Result<usize, Error> {
    let before = partial.stats().groups();
    for rows in batches(rows) {
        push_partial(partial, &[numbers(&rows, &key).as_column()], |_| Ok(()))?;
    }
    Ok((partial.stats().groups() - before) as usize)
}

fn counting(limit: usize) -> Result<PartialAggregator, Error> {
    count_by_key().builder().limit(limit).seed(1).build_partial()
}

#[test]
fn groups_that_fit_are_given_out_once_at_the_end() -> Result<(), Error> {
    for (keys, limit) in [(1000, MIB), (10_000, MIB), (100_000, 16 * MIB)] {
        let mut partial = counting(limit)?;
        let key = |row| random_key(row, keys) << 32;
        assert_eq!(push_keys(&mut partial, 0..5 * keys, key)?, 0, "{keys} keys");
        partial.flush();
        let mut rows = 0;
        pull_states(&mut partial, |states| {
            rows +=
                (0..states.len()).map(|at| unsigned(states.columns()[1].get(at))).sum::<usize>();
            Ok(())
        })?;
        assert!(rows == 5 * keys && partial.stats().groups() <= keys as u64);
    }
    Ok(())
}

#[test]
fn a_full_operator_gives_out_states_and_never_touches_the_disk() -> Result<(), Error> {
    const KEYS: usize = 20_000;
    let median = Function::custom(Median::default(), [1]);
    for (function, expected) in [
        (Function::mean(1), "1.5"),
        (Function::list(1), "[0, 1, 2, 3]"),
        (Function::count_distinct(1), "4"),
        (median, "2"),
    ] {
        let query = computing(GroupBy::new([Type::U64, Type::U64]).key(0), [function]);
        let storage = TestStorage::default();
        let mut partial = query.builder().limit(MIB).storage(storage.clone()).build_partial()?;
        let mut last = query.merge_states().builder().limit(MIB).build()?;
        let mut merge = |states: &Batch| last.push(&borrowed(states.columns()));
        // Each key comes as a pair of rows, and as another pair after all the other keys.
        for rows in batches(0..4 * KEYS) {
            let keys = numbers(&rows, |row| (row / 2 % KEYS) as u64);
            let values = numbers(&rows, |row| (row % 2 + row / (2 * KEYS) * 2) as u64);
            push_partial(&mut partial, &borrowed(&[keys, values]), &mut merge)?;
        }
        assert!(partial.stats().groups() > 0, "the groups should not have fitted");
        partial.flush();
        pull_states(&mut partial, &mut merge)?;

        let stats = partial.stats();
        assert!(stats.peak() <= MIB && stats.groups() < 41 * KEYS as u64 / 20, "{stats:?}");
        assert_eq!((stats.rows(), storage.files().calls), (4 * KEYS as u64, 0));
        expect_keys(&mut last.finish(), KEYS, |_, result| assert_eq!(show([result[0]]), expected))?;
    }
    Ok(())
}

#[test]
fn rows_are_passed_on_while_grouping_does_not_reduce_them() -> Result<(), Error> {
    let mut partial = counting(MIB)?;
    let given = push_keys(&mut partial, 0..50_000, |row| row as u64)?;
    assert_eq!(given, 50_000, "no row is held back");
    assert_eq!(push_keys(&mut partial, 0..100, |_| 7)?, 100, "keys are not even compared");

    // Once the input has changed, grouping is tried again and found to pay.
    let gives_nothing = (0..100).any(|_| matches!(push_keys(&mut partial, 0..8000, |_| 7), Ok(0)));
    assert!(gives_nothing, "{:?}", partial.stats());
    assert_eq!(push_keys(&mut partial, 0..100_000, |row| row as u64 % 100)?, 0);
    Ok(())
}

#[test]
fn no_state_is_given_out_for_a_row_that_was_not_taken() -> Result<(), Error> {
    // The values are so long that memory runs out early in the batch.
    let query = GroupBy::new([Type::U64, Type::Bytes]).key(0).aggregate(Function::max(1));
    let (mut partial, rows) = (query.builder().limit(MIB).build_partial()?, 0..500);
    let arrays = [numbers(&rows, |row| row as u64), strings(&rows, |_| [b'x'; 10_000])];
    let mut next = 0;
    while next < rows.end {
        next = partial.push(&borrowed(&arrays), next)?;
        partial.flush();
        pull_states(&mut partial, |_| Ok(()))?;
        assert_eq!(partial.stats().groups(), next as u64);
    }
    Ok(())
}

#[test]
fn a_call_takes_a_bounded_part_of_a_long_batch() -> Result<(), Error> {
    let (mut partial, keys) = (counting(MIB)?, numbers(&(0..100_000), |_| 7u64));
    let next = partial.push(&[keys.as_column()], 10)?;
    assert!((11..50_000).contains(&next) && partial.stats().rows() == next as u64 - 10);
    Ok(())
}

#[test]
fn a_request_to_spill_is_answered_by_giving_out_every_group() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut partial = count_by_key().builder().parent(&parent).build_partial()?;
    assert_eq!(push_keys(&mut partial, 0..40_000, |row| row as u64)?, 0);
    assert!(parent.reserve(15 * MIB).is_err() && partial.is_spill_requested());
    pull_states(&mut partial, |_| Ok(()))?;
    assert!(partial.stats().groups() == 40_000 && !partial.is_spill_requested());

    let sibling = parent.reserve(parent.available())?;
    assert!(sibling.size() > 15 * MIB);
    push_keys(&mut partial, 0..40_000, |row| row as u64)?;
    drop((partial, sibling));
    assert_eq!(parent.used(), 0);
    Ok(())
}
