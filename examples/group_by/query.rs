//! Aggregating a CSV file. An empty cell is skipped by every aggregate but `count`, like SQL's `NULL`.

use std::{io::Write, iter::zip, path::Path, str::FromStr};

use clap::ValueEnum;
use memctx::aggregate::{
    Error, Stats,
    columns::{Aggregator, Array, Column, Function, GroupBy, Groups, Scalar, Type},
};

use super::{
    Args, BATCH_ROWS, Result,
    cells::CellReader,
    decimal::Decimal,
    input::{Input, Place, quoted},
    strings::Strings,
    sum::{DecimalSum, Total},
};

/// A batch ends with the row that brings it to this many bytes, since it is not charged to the
/// memory limit. Any row that is too large for the smallest limit is longer than this.
const BATCH_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Count,
    Sum,
    Avg,
    Min,
    Max,
    List,
    Distinct,
}

/// One `--agg`.
#[derive(Clone)]
pub struct Spec {
    kind: Kind,
    column: Option<String>,
    title: String,
}

impl FromStr for Spec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, column) =
            text.split_once(':').map_or((text, None), |(name, column)| (name, Some(column)));
        let kind = Kind::from_str(name, true)
            .ok()
            .filter(|&kind| (kind == Kind::Count) == column.is_none())
            .ok_or(
                "expected count, sum:COL, min:COL, max:COL, avg:COL, list:COL or distinct:COL",
            )?;
        let title = column.map_or(name.into(), |column| format!("{name}({column})"));
        Ok(Self { kind, column: column.map(String::from), title })
    }
}

/// The input has a column for each key, and then one for each aggregate but `count`.
fn query(args: &Args) -> GroupBy {
    let inputs = args.agg.iter().filter(|spec| spec.kind != Kind::Count).count();
    let mut query = GroupBy::new(vec![Type::Bytes; args.by.len() + inputs]);
    query = (0..args.by.len()).fold(query, GroupBy::key);
    let mut column = args.by.len();
    for spec in &args.agg {
        query = query.aggregate(match spec.kind {
            Kind::Count => Function::count_rows(),
            Kind::Sum | Kind::Avg => Function::custom(DecimalSum, [column]),
            Kind::Min => Function::min(column),
            Kind::Max => Function::max(column),
            Kind::List => Function::concat(column, ","),
            Kind::Distinct => Function::count_distinct(column),
        });
        if spec.kind == Kind::Avg {
            query = query.aggregate(Function::count(column));
        }
        column += usize::from(spec.kind != Kind::Count);
    }
    query
}

pub fn run(path: &Path, args: &Args, limit: usize, out: impl Write) -> Result<Stats> {
    let mut aggregator = query(args).builder().limit(limit).build()?;
    let read = args.agg.iter().filter_map(|spec| Some((spec.kind, spec.column.as_deref()?)));
    let names: Vec<_> =
        args.by.iter().map(String::as_str).chain(read.clone().map(|(_, name)| name)).collect();
    let input = Input::open(path, args.delimiter, &names, (limit / 4).max(2 << 20))?;

    let keys = args.by.iter().map(|name| input.column(name)).collect::<Result<Vec<_>>>()?;

    let point = args.decimal_comma.then_some(b',').or(args.decimal_point.then_some(b'.'));
    let mut readers = Vec::new();
    for (kind, name) in read {
        let numbers_only = matches!(kind, Kind::Sum | Kind::Avg);
        readers.push((kind, CellReader::new(&input, name, numbers_only, point)?));
    }

    // A row may prove too large long after it was pushed, when its group is spilled or merged.
    let mut longest = input.place();
    let result = push_rows(&mut aggregator, input, &keys, &mut readers, &mut longest)
        .and_then(|()| write_result(aggregator.finish(), args, &readers, out));
    result.map_err(|error| match error.downcast_ref() {
        Some(Error::RowTooLarge { .. }) => longest.error(error),
        _ => error,
    })
}

/// Gathers the rows into batches of the columns that [`query`] describes, and pushes each batch.
/// Leaves in `longest` the row that ended the largest batch. A very long row always ends its batch.
fn push_rows(
    aggregator: &mut Aggregator,
    mut input: Input,
    keys: &[usize],
    readers: &mut [(Kind, CellReader<'_>)],
    longest: &mut Place,
) -> Result<()> {
    let mut batch: Vec<_> = (0..keys.len() + readers.len()).map(|_| Strings::new()).collect();
    let mut push = |batch: &mut [Strings]| {
        let result = aggregator.push(&Vec::from_iter(batch.iter().map(Strings::as_column)));
        batch.iter_mut().for_each(Strings::clear);
        result
    };
    let (mut row, mut most_bytes, mut sort_key) = (0, 0, Vec::new());
    while input.next_row()? {
        let (key_columns, columns) = batch.split_at_mut(keys.len());
        zip(key_columns, keys).for_each(|(column, &key)| column.push(Some(&input.row[key])));
        for (column, (kind, reader)) in zip(columns, &mut *readers) {
            match kind {
                Kind::Sum | Kind::Avg => {
                    reader.value(&input)?.0.map_or(Total::Empty, Total::Exact).write(column);
                }
                // Numbers become sort keys, so one built-in function serves numbers and text. The
                // rank makes the first of equal numbers win, as between `1` and `1.0`.
                Kind::Min | Kind::Max => {
                    let (number, text) = reader.value(&input)?;
                    let rank = if *kind == Kind::Min { row } else { u64::MAX - row };
                    column.push(number.map(|number| number.sort_key(rank, &mut sort_key)).or(text));
                }
                _ => column.push(reader.text(&input)),
            }
        }
        row += 1;
        let bytes: usize = batch.iter().map(Strings::bytes).sum();
        if batch[0].len() == BATCH_ROWS || bytes >= BATCH_BYTES {
            if bytes > most_bytes {
                (most_bytes, *longest) = (bytes, input.place());
            }
            push(&mut batch)?;
        }
    }
    push(&mut batch)?;
    readers.iter_mut().try_for_each(|(_, reader)| reader.finish())
}

enum Field<'a> {
    Number(Decimal),
    Text(&'a [u8]),
}

/// Takes the results of one aggregate, and makes its field. Returns `None` if a sum overflowed.
fn field<'a>(
    kind: Kind,
    has_numbers: bool,
    results: &mut impl Iterator<Item = Scalar<'a>>,
) -> Option<Field<'a>> {
    let mut next = || results.next().expect("each function has a result");
    Some(match (kind, next()) {
        (Kind::Count | Kind::Distinct, result) => Field::Number(count(result).into()),
        (Kind::Sum | Kind::Avg, total) => {
            let divisor = (kind == Kind::Avg).then(|| count(next()));
            match Total::read(total) {
                Total::Empty => Field::Text(b""),
                Total::Exact(sum) => Field::Number(divisor.map_or(sum, |count| sum.divide(count))),
                Total::Overflowed => return None,
            }
        }
        (_, Scalar::Bytes(key)) if has_numbers => Field::Number(Decimal::from_sort_key(key)),
        (_, result) => Field::Text(text(result)),
    })
}

fn write_result(
    mut groups: Groups,
    args: &Args,
    readers: &[(Kind, CellReader<'_>)],
    out: impl Write,
) -> Result<Stats> {
    let mut out = csv::WriterBuilder::new().buffer_capacity(64 << 10).from_writer(out);
    out.write_record(args.by.iter().chain(args.agg.iter().map(|spec| &spec.title)))?;
    let mut readers = readers.iter().map(|(_, reader)| reader.has_numbers());
    let has_numbers: Vec<_> = args
        .agg
        .iter()
        .map(|spec| spec.kind != Kind::Count && readers.next() == Some(true))
        .collect();
    let mut digits = Vec::new();
    while let Some(batch) = groups.next_batch(BATCH_ROWS)? {
        let columns: Vec<Column<'_>> = batch.columns().iter().map(Array::as_column).collect();
        let mut fields = Vec::new();
        for row in 0..batch.len() {
            let (keys, results) = columns.split_at(args.by.len());
            let keys = keys.iter().map(|column| text(column.get(row)));
            let mut results = results.iter().map(|column| column.get(row));
            // Nothing of a row is written until all of it is known to be right.
            fields.extend(keys.clone().map(Field::Text));
            for (spec, &has_numbers) in zip(&args.agg, &has_numbers) {
                fields.push(field(spec.kind, has_numbers, &mut results).ok_or_else(|| {
                    let key = keys.clone().map(quoted).collect::<Vec<_>>().join(", ");
                    format!("{} overflows 38 digits for the key {key}", spec.title)
                })?);
            }
            for field in fields.drain(..) {
                match field {
                    Field::Text(text) => out.write_field(text)?,
                    Field::Number(number) => {
                        digits.clear();
                        write!(digits, "{number}")?;
                        out.write_field(&digits)?;
                    }
                }
            }
            out.write_record(None::<&[u8]>)?;
        }
    }
    out.flush()?;
    Ok(groups.stats())
}

/// A value of a column of strings, with NULL as an empty string.
fn text(value: Scalar<'_>) -> &[u8] {
    if let Scalar::Bytes(text) = value { text } else { b"" }
}

fn count(value: Scalar<'_>) -> u64 {
    let Scalar::UInt(count) = value else { unreachable!("a count is a U64, and never NULL") };
    count as u64
}
