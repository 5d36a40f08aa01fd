//! Reading the cells of a column as numbers or text, without guessing where that could go wrong.

use std::net::Ipv4Addr;

use super::{
    args::{Error, Kind, Result},
    decimal::{Decimal, ParseError},
    input::Input,
    messages::{Notes, Tally, encoding_advice, quoted},
    spelling::{is_missing, may_mark_thousands, parse_displayed, possible_points},
    text_order::{self, DateStyle},
};

pub enum Value<'a> {
    Empty,
    /// The like of `NA`, which is a missing value unless the column proves to hold text.
    Marker(&'a [u8]),
    Number(Decimal),
    Text(&'a [u8]),
}

/// What a column holds, which its first value decides.
#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Unknown,
    Numbers,
    /// Text that starts with a date, and in which `NA` is therefore a missing value.
    Dates,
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
    /// Whether the sample has dates or quantities that would be out of order as text, and little
    /// other text. An empty sample is suspect too.
    is_suspect: bool,
    /// Whether any value is text other than a date.
    has_text: bool,
    /// The decimal point, once an option or a value has settled it. Until then it is taken as `.`.
    point: Option<u8>,
    /// The error for the first value that would be another number with a decimal comma.
    ambiguity: Option<Error>,
    /// Whether that error stands even if no later value has a decimal comma.
    must_settle_point: bool,
    currency: Option<char>,
    date_style: DateStyle,
    /// Whether the decimal point is to be learnt from the values.
    infers_point: bool,
    inferred_thousands: Tally,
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
        let sample =
            input.sample.iter().filter(|row| contents != Contents::AsWritten && index < row.len());
        let sample = sample.map(|row| row[index].trim_ascii());
        // Looking ahead lets `30,5` settle the meaning of a `1.250` that comes before it.
        let settled = sample.clone().map(possible_points).find(|points| points.len() == 1);
        let values = sample.filter(|cell| allows_text && !cell.is_empty() && !is_missing(cell));
        let is_faulty = |cell: &&[u8]| text_order::fault(cell, true).is_some();
        let is_wordy = |cell: &&[u8]| !is_faulty(cell) && cell.iter().any(u8::is_ascii_alphabetic);
        let is_suspect = values.clone().next().is_none()
            || (values.clone().any(|cell| is_faulty(&cell))
                && 2 * values.clone().filter(is_wordy).count() < values.count());
        Ok(Self {
            name,
            index,
            contents,
            allows_text,
            is_suspect,
            has_text: false,
            point: point.or(settled.map(|points| points[0])),
            ambiguity: None,
            must_settle_point: false,
            currency: None,
            date_style: DateStyle::default(),
            infers_point: point.is_none(),
            inferred_thousands: Tally::default(),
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
        if self.point.is_none() && self.may_have_numbers() && may_have_point() {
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
            // Among other text, `NA` may be Namibia. So it is passed on, and loses to any number or
            // date.
            return Ok(Value::Marker(written));
        }
        let is_first = self.contents == Contents::Unknown;
        if self.contents == Contents::Numbers || (is_first && !is_ip_address(cell)) {
            match parse_displayed(cell, point) {
                Ok((_, Some(currency))) if *self.currency.get_or_insert(currency) != currency => {
                    return Err(self.error("is in another currency than an earlier value", input));
                }
                Err(ParseError::NotANumber) if is_first => {}
                number => {
                    if self.infers_point && may_mark_thousands(cell, point) {
                        self.inferred_thousands.add(input.row.line);
                    }
                    return self.accept(number.map(|(number, _)| number), input);
                }
            }
        }
        let is_date = match self.date_style.agrees_with(cell) {
            Some(false) => {
                return Err(
                    self.error("has another format or time zone than an earlier date", input)
                );
            }
            agrees => agrees.is_some(),
        };
        if is_first {
            self.contents = if is_date { Contents::Dates } else { Contents::Text };
        }
        if is_date {
            return Ok(Value::Text(cell));
        }
        self.has_text = true;
        let is_strict = self.is_suspect || self.contents == Contents::Dates;
        match text_order::fault(cell, is_strict) {
            Some(why) => Err(self.error(why, input)),
            None => Ok(Value::Text(written)),
        }
    }

    fn may_have_numbers(&self) -> bool {
        matches!(self.contents, Contents::Unknown | Contents::Numbers)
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
                // A lone point is a decimal point, except between semicolons or before a euro sign,
                // which are what spreadsheets save where a point marks thousands.
                let is_doubtful = cell.contains(&b',')
                    || input.delimiter() == b';'
                    || cell.ends_with("€".as_bytes());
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
        let is_text = self.contents == Contents::Text;
        let outcome = if is_text { "compared as text too" } else { "skipped as a missing value" };
        self.missing.report(format_args!("the like of NA in {name:?} is {outcome}"), notes);
        let guess =
            format_args!("a mark in {name:?} separates thousands, to judge by other values");
        self.inferred_thousands.report(guess, notes);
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
