//! Aggregating a CSV file. Every aggregate but `count` skips an empty cell, as SQL's skip `NULL`.

use std::{
    io::{self, Read, Seek, Write},
    iter::zip,
    path::Path,
};

use memctx::aggregate::{
    Error, Stats,
    columns::{Aggregator, Function, GroupBy, Type},
};

use super::{
    args::{Args, BATCH_ROWS, Kind, Result},
    cells::{CellReader, Contents, Value},
    input::Input,
    messages::Notes,
    names::Names,
    output::{Output, winning_byte},
    strings::Strings,
    sum::{DecimalSum, Total},
};

/// A batch ends with the row that brings it to this many bytes, since it is not charged to the
/// memory limit. Any row that is too large for the smallest limit is longer than this.
const BATCH_BYTES: usize = 16 << 10;

/// A row of this size fits the smallest limit, even with a distinct count.
const ALWAYS_FITS_BYTES: usize = 20 << 10;

/// The row being read is not charged either. It may be a quarter of the limit, or else this long.
const LONG_ROW_BYTES: usize = 2 << 20;

/// The input has a column for each key, and then one for each aggregate but `count`. If that
/// makes none, a column of NULLs tells how many rows a batch has.
fn query(keys: usize, args: &Args) -> GroupBy {
    let inputs = args.agg.iter().filter(|spec| spec.kind != Kind::Count).count();
    let mut query = GroupBy::new(vec![Type::Bytes; (keys + inputs).max(1)]);
    query = (0..keys).fold(query, GroupBy::key);
    let mut column = keys;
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

pub fn run(
    path: &Path,
    stdin: impl Read,
    args: &Args,
    limit: usize,
    mut out: impl Write,
    notes: &mut Notes,
) -> Result<Stats> {
    let values = args.agg.iter().filter_map(|spec| Some((spec.kind, spec.column.as_deref()?)));
    let names = Names { keys: &args.by, values: values.clone().map(|(_, name)| name).collect() };
    let mut input = Input::open(path, stdin, args, &names, (limit / 4).max(LONG_ROW_BYTES))?;
    let key_names = names.keys_in(&input.header);
    let keys = key_names.iter().map(|name| input.column(name)).collect::<Result<_>>()?;

    let point = args.decimal_comma.then_some(b',').or(args.decimal_point.then_some(b'.'));
    let mut readers = Vec::new();
    for (kind, name) in values {
        readers.push((kind, CellReader::new(&input, name, kind, point, args.compare_as_text)?));
    }
    input.sample = Vec::new();

    let mut aggregator = query(key_names.len(), args).builder().limit(limit).build()?;
    let mut feed = Feed { keys, readers, largest_batch: (0, 0), has_huge_number: false };
    let result = feed.push_rows(&mut input, &mut aggregator).and_then(|()| {
        input.finish(notes);
        feed.readers.iter_mut().try_for_each(|(_, reader)| reader.finish(notes))?;
        let mut contents = feed.readers.iter().map(|(_, reader)| reader.contents);
        let contents =
            args.agg.iter().map(|spec| spec.column.as_ref().and_then(|_| contents.next()));
        let contents = contents.map(|contents| contents.unwrap_or(Contents::Unknown)).collect();
        let output = Output { args, key_names, contents };
        // A sum can overflow, or a row prove too large, after other groups are written. Where that
        // is possible the result waits in a file, so that an error prints none of it.
        if !feed.has_huge_number && feed.largest_batch.0 <= ALWAYS_FITS_BYTES {
            return output.write(aggregator.finish(), out, notes);
        }
        let mut waiting = tempfile::spooled_tempfile(LONG_ROW_BYTES);
        let stats = output.write(aggregator.finish(), &mut waiting, notes)?;
        waiting.rewind()?;
        io::copy(&mut waiting, &mut out)?;
        out.flush()?;
        Ok(stats)
    });
    // A row may prove too large long after it was pushed, when its group is spilled or merged.
    result.map_err(|error| match error.downcast_ref() {
        Some(Error::RowTooLarge { .. }) => input.error(feed.largest_batch.1, error),
        _ => error,
    })
}

/// Turns rows into the columns that [`query`] describes.
struct Feed<'a> {
    /// The index of each key in a row.
    keys: Vec<usize>,
    readers: Vec<(Kind, CellReader<'a>)>,
    /// The bytes of the largest batch and the line that ended it. A long row always ends its batch.
    largest_batch: (usize, u64),
    has_huge_number: bool,
}

impl Feed<'_> {
    fn push_rows(&mut self, input: &mut Input<'_>, aggregator: &mut Aggregator) -> Result<()> {
        let columns = self.keys.len() + self.readers.len();
        let mut batch: Vec<_> = (0..columns.max(1)).map(|_| Strings::new()).collect();
        let mut push = |batch: &mut [Strings]| {
            let result = aggregator.push(&Vec::from_iter(batch.iter().map(Strings::as_column)));
            batch.iter_mut().for_each(Strings::clear);
            result
        };
        let mut sort_key = Vec::new();
        while input.next_row()? {
            if columns == 0 {
                batch[0].push(None);
            }
            self.append_row(input, &mut batch, &mut sort_key)?;
            let bytes: usize = batch.iter().map(Strings::bytes).sum();
            if batch[0].len() == BATCH_ROWS || bytes >= BATCH_BYTES {
                self.largest_batch = self.largest_batch.max((bytes, input.row.line));
                push(&mut batch)?;
            }
        }
        Ok(push(&mut batch)?)
    }

    fn append_row(
        &mut self,
        input: &Input<'_>,
        batch: &mut [Strings],
        sort_key: &mut Vec<u8>,
    ) -> Result<()> {
        let (key_columns, columns) = batch.split_at_mut(self.keys.len());
        zip(key_columns, &self.keys).for_each(|(column, &key)| column.push(Some(&input.row[key])));
        for (column, (kind, reader)) in zip(columns, &mut self.readers) {
            match (*kind, reader.value(input)?) {
                (Kind::Sum | Kind::Avg, Value::Number(number)) => {
                    self.has_huge_number |= number.is_huge();
                    Total::Sum(number).write(column);
                }
                (Kind::Sum | Kind::Avg, _) | (_, Value::Empty) => column.push(None),
                (kind, Value::Text(text)) if reader.contents == Contents::Dates => {
                    sort_key.clear();
                    sort_key.push(winning_byte(kind));
                    sort_key.extend(text);
                    column.push(Some(sort_key));
                }
                (_, Value::Text(text) | Value::Marker(text)) => column.push(Some(text)),
                // Numbers become sort keys, so one built-in function serves numbers and text. The
                // rank makes the first of equal numbers win, as between `1` and `1.0`.
                (kind, Value::Number(number)) => {
                    let line = input.row.line;
                    sort_key.clear();
                    sort_key.push(winning_byte(kind));
                    number.write_sort_key(if kind == Kind::Min { line } else { !line }, sort_key);
                    column.push(Some(sort_key));
                }
            }
        }
        Ok(())
    }
}
