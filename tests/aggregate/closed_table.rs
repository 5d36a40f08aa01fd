//! A full table that has a good share of the keys is kept, and only the other keys go to disk.

use std::ops::Range;

use memctx::aggregate::{
    Error,
    columns::{Aggregator, Array, Function, GroupBy, Scalar, Type},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{
    batches::{computing, for_each_group, numbers, push_rows, unsigned},
    support::MIB,
};

/// About twice as many as a table can hold in 1 MiB.
const KEYS: u32 = 16_000;
const ROWS: usize = 300_000;

fn aggregator() -> Result<Aggregator, Error> {
    let functions = [Function::count(1), Function::first(1), Function::last(1)];
    let query = computing(GroupBy::new([Type::U32, Type::U64]).key(0), functions);
    query.builder().limit(MIB).seed(1).build()
}

/// Each row's value is its number, and is NULL from `first_null` on in every seventh row.
struct Input {
    keys: Vec<u32>,
    first_null: usize,
}

impl Input {
    /// Draws the key of each row at random from those that `keys` gives for it.
    fn new(keys: impl Fn(usize) -> Range<u32>) -> Self {
        let mut rng = SmallRng::seed_from_u64(1);
        Self { keys: (0..ROWS).map(|row| rng.random_range(keys(row))).collect(), first_null: ROWS }
    }

    fn value(&self, row: usize) -> Option<u64> {
        (row < self.first_null || !row.is_multiple_of(7)).then_some(row as u64)
    }

    fn push(&self, aggregator: &mut Aggregator, rows: Range<usize>) -> Result<(), Error> {
        push_rows(aggregator, rows, |rows| {
            let values: Array = rows.clone().map(|row| self.value(row)).collect();
            [numbers(rows, |row| self.keys[row]), values]
        })
    }

    /// Asserts that each key has the count, the first value and the last of its rows.
    fn check(&self, aggregator: Aggregator) -> Result<(), Error> {
        let mut expected = vec![None; 2 * KEYS as usize];
        for (row, &key) in self.keys.iter().enumerate() {
            let (count, first, last) = expected[key as usize].get_or_insert((0, None, None));
            *count += u64::from(self.value(row).is_some());
            (*first, *last) = (first.or(self.value(row)), self.value(row).or(*last));
        }
        let mut groups = aggregator.finish();
        for_each_group(&mut groups, |group| {
            let (count, first, last) = expected[unsigned(group[0])].take().expect("a key, once");
            let scalar =
                |value: Option<u64>| value.map_or(Scalar::Null, |n| Scalar::UInt(n.into()));
            assert_eq!(group[1..], [Some(count), first, last].map(scalar));
        })?;
        assert!(expected.iter().all(Option::is_none));
        assert!(groups.stats().peak() <= MIB);
        Ok(())
    }
}

#[test]
fn only_the_rows_of_keys_that_the_table_lacks_are_written() -> Result<(), Error> {
    let written = |input: Input| {
        let mut aggregator = aggregator()?;
        input.push(&mut aggregator, 0..ROWS)?;
        aggregator.spill().map(|()| aggregator.stats().spilled_bytes())
    };
    let (some, all) = (written(Input::new(|_| 0..KEYS))?, written(Input::new(|_| 0..u32::MAX))?);
    // A table of this size that was flushed each time it filled would write over 70% as much.
    assert!(all / 3 < some && some < all / 10 * 7, "{some} bytes, or {all} if no key comes back");
    Ok(())
}

#[test]
fn rows_keep_their_order_when_the_keys_change_and_nulls_begin() -> Result<(), Error> {
    let keys = |row| match row / (ROWS / 6) {
        3 => KEYS..2 * KEYS,
        _ => 0..KEYS,
    };
    for first_null in [ROWS / 12 * 5, ROWS] {
        let (input, mut aggregator) = (Input { first_null, ..Input::new(keys) }, aggregator()?);
        input.push(&mut aggregator, 0..ROWS)?;
        input.check(aggregator)?;
    }
    Ok(())
}

#[test]
fn rows_keep_their_order_across_a_spill_and_a_combine() -> Result<(), Error> {
    let (input, mut all, mut small) = (Input::new(|_| 0..KEYS), aggregator()?, aggregator()?);
    let (spilled, joined) = (ROWS / 2, ROWS - 3000);
    input.push(&mut all, 0..spilled)?;
    all.spill()?;
    input.push(&mut all, spilled..joined)?;
    input.push(&mut small, joined..ROWS - 1000)?;
    all.combine(small)?;
    input.push(&mut all, ROWS - 1000..ROWS)?;
    input.check(all)
}
