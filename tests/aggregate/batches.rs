//! What the tests of the column API share: making batches, pushing them, and reading the output.

use std::ops::Range;

use memctx::aggregate::{
    Error,
    columns::{
        Aggregator, Array, Batch, Column, Function, GroupBy, Groups, Native, PartialAggregator,
        Scalar, Type,
    },
};

/// The rows in a batch. It is no power of two, so batches end in the middle of the engine's own.
pub const BATCH_ROWS: usize = 8000;

/// Cuts `rows` into batches.
pub fn batches(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(BATCH_ROWS).map(move |start| start..rows.end.min(start + BATCH_ROWS))
}

/// An array with a number for each of `rows`.
pub fn numbers<T: Native>(rows: &Range<usize>, number: impl FnMut(usize) -> T) -> Array {
    Vec::from_iter(rows.clone().map(number)).into()
}

/// An array with a string for each of `rows`.
pub fn strings<S: AsRef<[u8]>>(rows: &Range<usize>, string: impl FnMut(usize) -> S) -> Array {
    Vec::from_iter(rows.clone().map(string)).iter().map(|string| Some(string.as_ref())).collect()
}

/// A string of `N` bytes that ends with `number` in decimal.
pub fn padded<const N: usize>(mut number: u64) -> [u8; N] {
    let mut text = [b'0'; N];
    for digit in text.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
        if number == 0 {
            break;
        }
    }
    text
}

pub fn borrowed(arrays: &[Array]) -> Vec<Column<'_>> {
    arrays.iter().map(Array::as_column).collect()
}

/// Pushes `rows` in batches, whose arrays `make` gives.
pub fn push_rows<const N: usize>(
    aggregator: &mut Aggregator,
    rows: Range<usize>,
    mut make: impl FnMut(&Range<usize>) -> [Array; N],
) -> Result<(), Error> {
    batches(rows).try_for_each(|rows| aggregator.push(&borrowed(&make(&rows))))
}

/// Pushes a whole batch to a partial operator, and passes on the states that it gives meanwhile.
pub fn push_partial(
    partial: &mut PartialAggregator,
    columns: &[Column<'_>],
    mut pass_on: impl FnMut(&Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut row = 0;
    while row < columns[0].len() {
        row = partial.push(columns, row)?;
        pull_states(partial, &mut pass_on)?;
    }
    Ok(())
}

/// Passes on all the states that a partial operator has ready.
pub fn pull_states(
    partial: &mut PartialAggregator,
    mut pass_on: impl FnMut(&Batch) -> Result<(), Error>,
) -> Result<(), Error> {
    while let Some(states) = partial.next_batch(BATCH_ROWS)? {
        pass_on(&states)?;
    }
    Ok(())
}

/// Pulls all the groups, and calls `visit` with the keys and results of each.
pub fn for_each_group(
    groups: &mut Groups,
    mut visit: impl FnMut(&[Scalar<'_>]),
) -> Result<(), Error> {
    while let Some(batch) = groups.next_batch(BATCH_ROWS)? {
        let (columns, mut values) = (borrowed(batch.columns()), Vec::new());
        for row in 0..batch.len() {
            values.clear();
            values.extend(columns.iter().map(|column| column.get(row)));
            visit(&values);
        }
    }
    Ok(())
}

/// Asserts that the groups are the keys `0..keys`, each once, and passes their results to `check`.
pub fn expect_keys(
    groups: &mut Groups,
    keys: usize,
    mut check: impl FnMut(usize, &[Scalar<'_>]),
) -> Result<(), Error> {
    let mut seen = vec![false; keys];
    for_each_group(groups, |group| {
        let key = unsigned(group[0]);
        assert!(!std::mem::replace(&mut seen[key], true), "key {key} came twice");
        check(key, &group[1..]);
    })?;
    assert_eq!(groups.stats().groups(), keys as u64);
    Ok(())
}

/// The value of an unsigned integer.
pub fn unsigned(value: Scalar<'_>) -> usize {
    let Scalar::UInt(number) = value else { panic!("{value:?} is not an unsigned integer") };
    number as usize
}

/// Writes values as SQL would, with commas between them.
pub fn show<'a>(values: impl IntoIterator<Item = Scalar<'a>>) -> String {
    let shown = values.into_iter().map(|value| match value {
        Scalar::Null => "NULL".to_owned(),
        Scalar::Bool(value) => value.to_string(),
        Scalar::Int(value) => value.to_string(),
        Scalar::UInt(value) => value.to_string(),
        Scalar::Float(value) => format!("{value:?}"),
        Scalar::Bytes(text) => format!("'{}'", text.escape_ascii()),
        Scalar::List(items) => {
            format!("[{}]", show(Vec::from_iter((0..items.len()).map(|at| items.get(at)))))
        }
        other => format!("{other:?}"),
    });
    Vec::from_iter(shown).join(", ")
}

/// Pulls all the groups, and returns them as sorted lines of text.
pub fn sorted_lines(mut groups: Groups) -> Result<Vec<String>, Error> {
    let mut lines = Vec::new();
    for_each_group(&mut groups, |group| lines.push(show(group.iter().copied())))?;
    lines.sort();
    Ok(lines)
}

/// Adds each of `functions` to `query`.
pub fn computing(query: GroupBy, functions: impl IntoIterator<Item = Function>) -> GroupBy {
    functions.into_iter().fold(query, GroupBy::aggregate)
}

/// The query that counts the rows of each key in a single column of `u64`s.
pub fn count_by_key() -> GroupBy {
    GroupBy::new([Type::U64]).key(0).aggregate(Function::count_rows())
}

/// A batch for [`count_by_key`] in which each row's key is its number.
pub fn unique_keys(rows: &Range<usize>) -> [Array; 1] {
    [numbers(rows, |row| row as u64)]
}
