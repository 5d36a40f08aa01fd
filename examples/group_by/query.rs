//! Aggregating a CSV file. An empty cell is skipped by every aggregate but `count`, like SQL's `NULL`.

use std::{io::Write, path::Path, str::FromStr};

use clap::ValueEnum;
use memctx::aggregate::{
    Aggregator, Concat, Count, CountDistinct, Error, Groups, Max, Min, Optional, Stats,
};
use smallvec::SmallVec;

use super::{
    Args, Result,
    column::Column,
    decimal::{Decimal, Total},
    input::{Input, quoted},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Function {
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
    function: Function,
    column: Option<String>,
    title: String,
}

impl FromStr for Spec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, column) =
            text.split_once(':').map_or((text, None), |(name, column)| (name, Some(column)));
        let function = Function::from_str(name, true)
            .ok()
            .filter(|&function| (function == Function::Count) == column.is_none())
            .ok_or(
                "expected count, sum:COL, min:COL, max:COL, avg:COL, list:COL or distinct:COL",
            )?;
        let title = column.map_or(name.into(), |column| format!("{name}({column})"));
        Ok(Self { function, column: column.map(String::from), title })
    }
}

/// Every `--agg`, by kind. A minimum or maximum is of numbers or of text, whichever its column has.
type Aggregates = (
    Count,
    Vec<Optional<Total>>,
    Vec<(Optional<Min<Decimal>>, Optional<Min<[u8]>>)>,
    Vec<(Optional<Max<Decimal>>, Optional<Max<[u8]>>)>,
    Vec<Optional<Concat>>,
    Vec<Optional<CountDistinct<[u8]>>>,
);

fn aggregates(specs: &[Spec]) -> Aggregates {
    let mut all = Aggregates::default();
    for spec in specs {
        match spec.function {
            Function::Count => {}
            Function::Sum | Function::Avg => all.1.push(Optional::new(Total)),
            Function::Min => all.2.push(Default::default()),
            Function::Max => all.3.push(Default::default()),
            Function::List => all.4.push(Optional::new(Concat::new(","))),
            Function::Distinct => all.5.push(Default::default()),
        }
    }
    all
}

pub fn run(path: &Path, args: &Args, limit: usize, out: impl Write) -> Result<Stats> {
    let mut aggregator = Aggregator::<[u8], _>::new(aggregates(&args.agg), limit)?;
    let read = args.agg.iter().filter_map(|spec| Some((spec.function, spec.column.as_deref()?)));
    let names: Vec<_> =
        args.by.iter().map(String::as_str).chain(read.clone().map(|(_, name)| name)).collect();
    let mut input = Input::open(path, args.delimiter, &names, (limit / 4).max(2 << 20))?;

    let keys = args.by.iter().map(|name| input.column(name)).collect::<Result<Vec<_>>>()?;

    let point = args.decimal_comma.then_some(b',').or(args.decimal_point.then_some(b'.'));
    let mut columns = Vec::new();
    for (function, name) in read {
        let numbers_only = matches!(function, Function::Sum | Function::Avg);
        columns.push((function, Column::new(&input, name, numbers_only, point)?));
    }

    let mut key = Vec::new();
    while input.next_row()? {
        join_key(keys.iter().map(|&index| &input.row[index]), &mut key);
        push_row(&mut aggregator, &key, &mut columns, &input)?;
    }
    columns.into_iter().try_for_each(|(_, column)| column.finish())?;
    drop(input);
    let mut groups = aggregator.finish();
    write_result(&mut groups, args, out)?;
    Ok(groups.stats())
}

/// Puts a length before each cell but the last, so that `ab`, `c` differs from `a`, `bc`.
fn join_key<'a>(mut cells: impl ExactSizeIterator<Item = &'a [u8]>, key: &mut Vec<u8>) {
    key.clear();
    while let Some(cell) = cells.next() {
        if cells.len() > 0 {
            key.extend(cell.len().to_le_bytes());
        }
        key.extend_from_slice(cell);
    }
}

fn split_key(mut key: &[u8], cells: usize) -> impl Iterator<Item = &[u8]> {
    (1..=cells).map(move |nth| {
        let Some((size, rest)) = key.split_first_chunk().filter(|_| nth < cells) else {
            return key;
        };
        let cell;
        (cell, key) = rest.split_at(usize::from_le_bytes(*size));
        cell
    })
}

fn push_row(
    aggregator: &mut Aggregator<[u8], Aggregates>,
    key: &[u8],
    columns: &mut [(Function, Column<'_>)],
    input: &Input,
) -> Result<()> {
    let mut totals = SmallVec::<[_; 4]>::new();
    let (mut mins, mut maxes) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
    let (mut lists, mut sets) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
    for (function, column) in columns {
        match function {
            Function::Count => {}
            Function::Sum | Function::Avg => totals.push(column.value(input)?.0),
            Function::Min => mins.push(column.value(input)?),
            Function::Max => maxes.push(column.value(input)?),
            Function::List => lists.push(column.text(input)),
            Function::Distinct => sets.push(column.text(input)),
        }
    }
    aggregator.push(key, ((), &totals, &mins, &maxes, &lists, &sets)).map_err(|error| match error {
        Error::RowTooLarge { .. } => input.error(error),
        _ => error.into(),
    })
}

fn write_result(groups: &mut Groups<[u8], Aggregates>, args: &Args, out: impl Write) -> Result<()> {
    let mut out = csv::WriterBuilder::new().buffer_capacity(64 << 10).from_writer(out);
    out.write_record(args.by.iter().chain(args.agg.iter().map(|spec| &spec.title)))?;
    let mut digits = Vec::new();
    while let Some((key, results)) = groups.next_group()? {
        let (count, mut totals, mut mins, mut maxes, mut lists, mut sets) = results;
        let cells = || split_key(key, args.by.len());
        // Nothing of a row is written until all of it is known to be right.
        let mut fields = SmallVec::<[_; 8]>::new();
        for spec in &args.agg {
            fields.push(match spec.function {
                Function::Count => (Some(count.into()), None),
                Function::Sum | Function::Avg => match totals.next().flatten() {
                    None => (None, None),
                    Some((Some(sum), _)) if spec.function == Function::Sum => (Some(sum), None),
                    Some((Some(sum), count)) => (Some(sum.divide(count)), None),
                    Some((None, _)) => {
                        let key = cells().map(quoted).collect::<Vec<_>>().join(", ");
                        return Err(format!(
                            "{} overflows 38 digits for the key {key}",
                            spec.title
                        )
                        .into());
                    }
                },
                Function::Min => mins.next().unwrap_or_default(),
                Function::Max => maxes.next().unwrap_or_default(),
                Function::List => (None, lists.next().flatten()),
                Function::Distinct => (Some(sets.next().flatten().unwrap_or(0).into()), None),
            });
        }
        cells().try_for_each(|cell| out.write_field(cell))?;
        for (number, text) in fields {
            digits.clear();
            number.map_or(Ok(()), |number: Decimal| write!(digits, "{number}"))?;
            out.write_field(text.unwrap_or(&digits))?;
        }
        out.write_record(None::<&[u8]>)?;
    }
    Ok(out.flush()?)
}
