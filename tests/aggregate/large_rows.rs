//! A row that is a large part of the limit is taken, or refused with the real bound.

use memctx::aggregate::{
    CountDistinct, Error, Max,
    columns::{Batch, Function, GroupBy, Scalar, Type},
};

use crate::{
    batches::{
        borrowed, expect_keys, for_each_group, numbers, padded, pull_states, push_partial,
        push_rows, strings, unsigned,
    },
    support::{MIB, expect_each_key, reduced, seeded},
};

#[test]
fn a_few_large_distinct_values_do_not_make_every_spill_small() -> Result<(), Error> {
    // The limit is never reduced, since tiny spills only stand out against a large one.
    let (rows, most_spills, limit) = (reduced(1_000_000, 8), reduced(600, 8) as u64, 25 * MIB / 4);
    let value = |row: usize| {
        let mut value = padded::<40>(row as u64).to_vec();
        value.resize(if row.is_multiple_of(25_000) { MIB } else { 40 }, b'x');
        value
    };

    let mut counts = seeded::<u64, _>(CountDistinct::<[u8]>::new(), limit).build()?;
    (0..rows).try_for_each(|row| counts.push(0, &value(row)))?;
    let mut groups = counts.finish();
    expect_each_key(&mut groups, 1, |_, count| assert_eq!(count, rows as u64))?;
    assert!(groups.stats().spills() <= most_spills, "{:?}", groups.stats());

    let query = GroupBy::new([Type::U8, Type::Bytes]).key(0).aggregate(Function::count_distinct(1));
    let mut counts = query.builder().limit(limit).seed(1).build()?;
    push_rows(&mut counts, 0..rows, |rows| [numbers(rows, |_| 0u8), strings(rows, value)])?;
    let mut groups = counts.finish();
    expect_keys(&mut groups, 1, |_, count| assert_eq!(unsigned(count[0]), rows))?;
    assert!(groups.stats().spills() <= most_spills, "{:?}", groups.stats());
    Ok(())
}

const LIMIT: usize = 4 * MIB;

/// A key and a value for each row. All are short, but for one string in the middle row.
#[derive(Clone, Copy, Debug)]
struct Input {
    rows: usize,
    /// The column of the large string: 0 for the key, and 1 for the value.
    column: usize,
    size: usize,
}

impl Input {
    fn string(self, row: usize, column: usize) -> Vec<u8> {
        let is_large = (row, column) == (self.rows / 2, self.column);
        if is_large { vec![b'x'; self.size] } else { padded::<40>(row as u64).to_vec() }
    }
}

/// Asserts that `aggregate` takes a row of `bound` bytes, alone or among enough others to fill its
/// table, and that it takes a larger one or names that bound.
fn assert_bound_is_real(
    column: usize,
    bound: usize,
    aggregate: impl Fn(Input) -> Result<(), Error>,
) {
    for rows in [1, reduced(100_000, 5)] {
        // The rest of the row takes some bytes too.
        let largest = Input { rows, column, size: bound - 100 };
        aggregate(largest).unwrap_or_else(|error| panic!("{largest:?}: {error}"));
        for size in [3 * MIB / 2, LIMIT] {
            let input = Input { rows, column, size };
            let Err(error) = aggregate(input) else {
                assert!(size < LIMIT, "{input:?} cannot have fitted");
                continue;
            };
            let names_bound = error.to_string().contains(&format!("is {bound} bytes"));
            assert!(
                matches!(error, Error::RowTooLarge { .. }) && names_bound,
                "{input:?}: {error}"
            );
        }
    }
}

#[test]
fn a_large_row_is_taken_or_the_error_gives_the_bound() {
    for column in [0, 1] {
        assert_bound_is_real(column, LIMIT / 4, |input| {
            let mut most = seeded::<[u8], _>(Max::<[u8]>::new(), LIMIT).build()?;
            for row in 0..input.rows {
                most.push(&input.string(row, 0), &input.string(row, 1))?;
            }
            let (mut groups, mut longest) = (most.finish(), 0);
            while let Some((key, value)) = groups.next_group()? {
                longest = longest.max(key.len()).max(value.len());
            }
            assert_eq!((groups.stats().groups(), longest), (input.rows as u64, input.size));
            Ok(())
        });
    }
}

#[test]
fn a_large_distinct_value_is_taken_or_the_error_gives_the_bound() {
    assert_bound_is_real(1, LIMIT / 8, |input| {
        let mut counts = seeded::<u64, _>(CountDistinct::<[u8]>::new(), LIMIT).build()?;
        (0..input.rows).try_for_each(|row| counts.push(0, &input.string(row, 1)))?;
        expect_each_key(&mut counts.finish(), 1, |_, count| assert_eq!(count, input.rows as u64))
    });
}

/// The length of the string that a result holds, if it holds one.
fn length(value: Scalar<'_>) -> usize {
    match value {
        Scalar::Bytes(string) => string.len(),
        Scalar::List(items) => length(items.get(0)),
        _ => 0,
    }
}

fn query(function: Function) -> GroupBy {
    GroupBy::new([Type::Bytes, Type::Bytes]).key(0).aggregate(function)
}

#[test]
fn a_large_string_in_a_column_is_taken_or_the_error_gives_the_bound() {
    for (column, function, bound, is_given_out) in [
        (0, Function::count_rows(), LIMIT / 4, true),
        (1, Function::max(1), LIMIT / 4, true),
        (1, Function::list(1), LIMIT / 4, true),
        (1, Function::count_distinct(1), LIMIT / 8, false),
        (0, Function::count_distinct(1), LIMIT / 8, true),
    ] {
        let query = query(function);
        assert_bound_is_real(column, bound, |input| {
            let mut aggregator = query.builder().limit(LIMIT).seed(1).build()?;
            push_rows(&mut aggregator, 0..input.rows, |rows| {
                [0, 1].map(|column| strings(rows, |row| input.string(row, column)))
            })?;
            let (mut groups, mut longest) = (aggregator.finish(), 0);
            for_each_group(&mut groups, |group| longest = longest.max(length(group[column])))?;
            assert_eq!(groups.stats().groups(), input.rows as u64);
            assert_eq!(longest, if is_given_out { input.size } else { 0 });
            Ok(())
        });
    }
}

#[test]
fn a_partial_operator_takes_a_large_string_or_the_error_gives_the_bound() {
    for column in [0, 1] {
        assert_bound_is_real(column, LIMIT / 4, |input| {
            let builder = query(Function::max(1)).builder();
            let (mut partial, mut longest) = (builder.limit(LIMIT).seed(1).build_partial()?, 0);
            let mut measure = |states: &Batch| {
                let lengths =
                    (0..states.len()).map(|row| length(states.columns()[column].get(row)));
                longest = lengths.fold(longest, usize::max);
                Ok(())
            };
            let rows = 0..input.rows;
            let arrays = [0, 1].map(|column| strings(&rows, |row| input.string(row, column)));
            push_partial(&mut partial, &borrowed(&arrays), &mut measure)?;
            partial.flush();
            pull_states(&mut partial, &mut measure)?;
            assert_eq!((partial.stats().groups(), longest), (input.rows as u64, input.size));
            Ok(())
        });
    }
}
