//! Writing the groups as CSV.

use std::{io::Write, iter::zip};

use memctx::aggregate::{
    Stats,
    columns::{Array, Column, Groups, Scalar},
};

use super::{
    args::{Args, BATCH_ROWS, Kind, Result},
    cells::Contents,
    decimal::Decimal,
    messages::{Notes, quoted_list},
    sum::Total,
};

const BUFFER_BYTES: usize = 64 << 10;

/// The byte before a date or a number's sort key, which makes it win `min` or `max` over any `NA`.
pub fn winning_byte(kind: Kind) -> u8 {
    if kind == Kind::Min { u8::MIN } else { u8::MAX }
}

pub struct Output<'a> {
    pub args: &'a Args,
    pub key_names: Vec<String>,
    /// What the column of each aggregate proved to hold.
    pub contents: Vec<Contents>,
}

enum Field<'a> {
    Number(Decimal),
    Text(&'a [u8]),
}

impl Output<'_> {
    pub fn write(&self, mut groups: Groups, out: impl Write, notes: &mut Notes) -> Result<Stats> {
        let specs = &self.args.agg;
        let mut out = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(out);
        let mut buffer = Vec::new();
        let titles = self.key_names.iter().chain(specs.iter().map(|spec| &spec.title));
        let titles = titles.map(|title| Field::Text(title.as_bytes()));
        self.write_row(titles, &mut buffer, &mut out)?;

        let mut rounded = vec![false; specs.len()];
        while let Some(batch) = groups.next_batch(BATCH_ROWS)? {
            let columns: Vec<Column<'_>> = batch.columns().iter().map(Array::as_column).collect();
            let (keys, results) = columns.split_at(self.key_names.len());
            let mut fields = Vec::new();
            for row in 0..batch.len() {
                let keys = keys.iter().map(|column| text(column.get(row)));
                let mut results = results.iter().map(|column| column.get(row));
                fields.extend(keys.clone().map(Field::Text));
                for ((spec, &contents), rounded) in zip(specs, &self.contents).zip(&mut rounded) {
                    let field = field(spec.kind, contents, &mut results).ok_or_else(|| {
                        let key = quoted_list(keys.clone());
                        format!("{} overflows 38 digits for the key ({key})", spec.title)
                    })?;
                    *rounded |= matches!(field, Field::Number(number) if number.is_rounded());
                    fields.push(field);
                }
                self.write_row(fields.drain(..), &mut buffer, &mut out)?;
            }
        }
        out.flush()?;
        for (spec, _) in zip(specs, rounded).filter(|&(_, rounded)| rounded) {
            notes.push(format!("{} was rounded to 38 digits as it was added up", spec.title));
        }
        Ok(groups.stats())
    }

    fn write_row<'f>(
        &self,
        fields: impl Iterator<Item = Field<'f>>,
        buffer: &mut Vec<u8>,
        out: &mut csv::Writer<impl Write>,
    ) -> Result<()> {
        for field in fields {
            match field {
                Field::Text(text) if self.args.escape_formulas && is_formula(text) => {
                    out.write_field([b"'", text].concat())?;
                }
                Field::Text(text) => out.write_field(text)?,
                Field::Number(number) => {
                    buffer.clear();
                    write!(buffer, "{number}")?;
                    out.write_field(&buffer)?;
                }
            }
        }
        Ok(out.write_record(None::<&[u8]>)?)
    }
}

/// Whether a spreadsheet may run this text. A plain number such as `-5` is harmless.
fn is_formula(text: &[u8]) -> bool {
    let starts_formula = matches!(text.trim_ascii_start(), [b'=' | b'+' | b'-' | b'@', ..]);
    matches!(text, [b'\t' | b'\r', ..]) || (starts_formula && Decimal::parse(text, b'.').is_err())
}

/// Takes the results of one aggregate, and makes its field. Returns `None` if a sum overflowed.
fn field<'a>(
    kind: Kind,
    contents: Contents,
    results: &mut impl Iterator<Item = Scalar<'a>>,
) -> Option<Field<'a>> {
    let mut next = || results.next().expect("each function has a result");
    Some(match (kind, next()) {
        (Kind::Count | Kind::Distinct, result) => Field::Number(count(result).into()),
        (Kind::Sum | Kind::Avg, total) => {
            let divisor = (kind == Kind::Avg).then(|| count(next()));
            match Total::read(total) {
                Total::Empty => Field::Text(b""),
                Total::Sum(sum) => Field::Number(divisor.map_or(sum, |count| sum.divide(count))),
                Total::Overflowed => return None,
            }
        }
        (_, result) => match (contents, text(result)) {
            (Contents::Numbers, [first, key @ ..]) if *first == winning_byte(kind) => {
                Field::Number(Decimal::from_sort_key(key))
            }
            (Contents::Dates, [first, date @ ..]) if *first == winning_byte(kind) => {
                Field::Text(date)
            }
            (Contents::Text | Contents::AsWritten, text) => Field::Text(text),
            _ => Field::Text(b""),
        },
    })
}

/// A value of a column of strings, with NULL as an empty string.
fn text(value: Scalar<'_>) -> &[u8] {
    if let Scalar::Bytes(text) = value { text } else { b"" }
}

fn count(value: Scalar<'_>) -> u64 {
    let Scalar::UInt(count) = value else { unreachable!("a count is a U64, and never NULL") };
    count as u64
}
