//! Reading the cells of a column as numbers or text, without guessing where that could go wrong.

use std::net::Ipv4Addr;

use super::{
    args::{Error, Kind, Result},
    decimal::{Decimal, ParseError},
    input::Input,
    messages::{Notes, Tally, encoding_advice, quoted},
    spelling::{is_missing, parse_displayed, possible_points},
    text_order,
};

pub enum Value<'a> {
    Empty,
    Number(Decimal),
    Text(&'a [u8]),
}

/// What a column holds, which its first value decides.
#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Unknown,
    Numbers,
    Text,
    /// The cells are not looked into, as for `list` or with `--compare-as-text`.
    AsWritten,
}

pub struct CellReader<'a> {
    name: &'a str,
    index: usize,
    pub contents: Contents,
    /// Whether a column of text would do, as it does for `min` and `max`.
    allows_text: bool,
    /// Whether the first value is a date.
    has_dates: bool,
    /// Whether any value is text other than a date.
    has_text: bool,
    /// The decimal point, once an option or a value has settled it. Until then it is taken as `.`.
    point: Option<u8>,
    /// The error for the first value that would be another number with a decimal comma.
    ambiguity: Option<Error>,
    /// Whether that error stands even if no later value has a decimal comma.
    must_settle_point: bool,
    currency: Option<char>,
    date_style: Option<(u8, Vec<u8>)>,
    missing: Tally,
    rounded: Tally,
}

impl<'a> CellReader<'a> {
    pub fn new(
        input: &Input<'_>,
        name: &'a str,
        kind: Kind,
        point: Option<u8>,
        as_text: bool,
    ) -> Result<Self> {
        let contents = match kind {
            Kind::Sum | Kind::Avg => Contents::Numbers,
            Kind::Min | Kind::Max if !as_text => Contents::Unknown,
            _ => Contents::AsWritten,
        };
        let allows_text = contents == Contents::Unknown;
        let index = input.column(name)?;
        let sample = input.sample.iter().filter(|row| index < row.len());
        let sample = sample.map(|row| row[index].trim_ascii());
        // Looking ahead lets `30,5` settle the meaning of a `1.250` that comes before it.
        let settled = sample.clone().map(possible_points).find(|points| points.len() == 1);
        let first = sample.clone().find(|cell| !cell.is_empty() && !is_missing(cell));
        Ok(Self {
            name,
            index,
            contents,
            allows_text,
            has_dates: first.is_some_and(text_order::is_sortable_date),
            has_text: false,
            point: point.or(settled.map(|points| points[0])),
            ambiguity: None,
            must_settle_point: false,
            currency: None,
            date_style: None,
            missing: Tally::default(),
            rounded: Tally::default(),
        })
    }

    /// The current row's cell, which must be of the same sort as the column's earlier ones.
    #[inline]
    pub fn value<'r>(&mut self, input: &'r Input<'_>) -> Result<Value<'r>> {
        let written = &input.row[self.index];
        if self.contents == Contents::AsWritten && !written.is_empty() {
            return Ok(Value::Text(written));
        }
        let cell = written.trim_ascii();
        if cell.is_empty() {
            return Ok(Value::Empty);
        }
        let may_have_point = || !cell.iter().all(u8::is_ascii_digit);
        if self.point.is_none() && self.contents != Contents::Text && may_have_point() {
            self.learn_point(cell, input)?;
        }
        let point = self.point.unwrap_or(b'.');
        let number = match Decimal::parse(cell, point) {
            Err(ParseError::NotANumber) => return self.other_value(written, point, input),
            number => number,
        };
        self.accept(number, input)
    }

    /// Reads a cell that is not a plain number.
    #[inline(never)]
    fn other_value<'r>(
        &mut self,
        written: &'r [u8],
        point: u8,
        input: &Input<'_>,
    ) -> Result<Value<'r>> {
        let cell = written.trim_ascii();
        if is_missing(cell) {
            self.missing.add(input.row.line);
            // Among other text, `NA` may be Namibia. It is passed on until the column proves to
            // hold numbers or dates, and loses to any number.
            return Ok(if self.has_dates { Value::Empty } else { Value::Text(written) });
        }
        let is_first = self.contents == Contents::Unknown;
        if self.contents == Contents::Numbers || (is_first && !is_ip_address(cell)) {
            match parse_displayed(cell, point) {
                Ok((_, Some(currency))) if *self.currency.get_or_insert(currency) != currency => {
                    return Err(self.error("is in another currency than an earlier value", input));
                }
                Err(ParseError::NotANumber) if is_first => {}
                number => return self.accept(number.map(|(number, _)| number), input),
            }
        }
        if text_order::is_sortable_date(cell) {
            let style = text_order::date_style(cell);
            let first = self.date_style.get_or_insert_with(|| (style.0, style.1.into()));
            if (first.0, &first.1[..]) != style {
                let why = "has another separator or time zone than an earlier date";
                return Err(self.error(why, input));
            }
        } else if let Some(why) = text_order::fault(cell, is_first || self.has_dates) {
            return Err(self.error(why, input));
        } else {
            self.has_text = true;
        }
        self.contents = Contents::Text;
        Ok(Value::Text(written))
    }

    #[inline(always)]
    fn accept(
        &mut self,
        number: Result<Decimal, ParseError>,
        input: &Input<'_>,
    ) -> Result<Value<'static>> {
        let why = match (number, self.contents) {
            (Ok(number), Contents::Unknown | Contents::Numbers) => {
                self.contents = Contents::Numbers;
                if number.is_rounded() {
                    self.rounded.add(input.row.line);
                }
                return Ok(Value::Number(number));
            }
            (Ok(_), _) => "is a number, but an earlier value is not a number",
            (Err(ParseError::TooManyDigits), _) => {
                "overflows: a number may have 38 digits before its point, and an exponent up to 999"
            }
            (Err(_), _) => match possible_points(&input.row[self.index])[..] {
                [b','] => "is not a number; if its comma is a decimal point, pass --decimal-comma",
                [b'.'] => "is not a number in a column with decimal commas",
                _ => "is not a number",
            },
        };
        Err(self.error(why, input))
    }

    /// Settles the decimal point if `cell` can be read with only one.
    #[inline(never)]
    fn learn_point(&mut self, cell: &[u8], input: &Input<'_>) -> Result<()> {
        // A column in which every number has three places never settles, so this must be quick.
        let digits = cell.strip_prefix(b"-").unwrap_or(cell);
        let is_like_1_250 =
            matches!(digits, [b'1'..=b'9', more @ .., b'.', _, _, _] if more.len() < 3);
        if is_like_1_250 && self.ambiguity.is_some() {
            return Ok(());
        }
        match possible_points(cell)[..] {
            [] => {}
            [point] => {
                self.point = Some(point);
                if let Some(error) = self.ambiguity.take().filter(|_| point == b',') {
                    return Err(error);
                }
            }
            _ => {
                // A lone point is a decimal point, except between semicolons, which are what
                // spreadsheets save where a point marks thousands.
                let is_doubtful = cell.contains(&b',') || input.delimiter() == b';';
                if self.ambiguity.is_none() || (is_doubtful && !self.must_settle_point) {
                    let why = "is ambiguous: pass --decimal-point or --decimal-comma";
                    self.ambiguity = Some(self.error(why, input));
                }
                self.must_settle_point |= is_doubtful;
            }
        }
        Ok(())
    }

    /// Tells what was skipped or assumed. Call this after the last row.
    pub fn finish(&mut self, notes: &mut Notes) -> Result<()> {
        if let Some(error) = self.ambiguity.take().filter(|_| self.must_settle_point) {
            return Err(error);
        }
        let name = self.name;
        if self.has_text {
            notes.push(format!("column {name:?} has text, so it is compared as text"));
        }
        let is_text = self.contents == Contents::Text && !self.has_dates;
        let outcome = if is_text { "compared as text too" } else { "skipped as a missing value" };
        self.missing.report(format_args!("the like of NA in {name:?} is {outcome}"), notes);
        self.rounded.report(format_args!("a number in {name:?} is rounded to 38 digits"), notes);
        Ok(())
    }

    #[cold]
    fn error(&self, why: &str, input: &Input<'_>) -> Error {
        let cell = &input.row[self.index];
        let option = if self.allows_text { "; --compare-as-text orders by bytes" } else { "" };
        let (shown, name, encoding) = (quoted(cell), self.name, encoding_advice([cell]));
        input.error(input.row.line, format!("{shown} in column {name:?} {why}{option}{encoding}"))
    }
}

/// Whether this is the like of `10.100.200.250`, whose points do not mark thousands.
fn is_ip_address(cell: &[u8]) -> bool {
    str::from_utf8(cell).is_ok_and(|text| text.parse::<Ipv4Addr>().is_ok())
}
