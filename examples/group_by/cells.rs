//! Reading the cells of a column as numbers or text, without guessing where that could go wrong.

use super::{
    Result,
    decimal::{Decimal, ParseError},
    input::{Input, quoted},
    note,
};

pub struct CellReader<'a> {
    name: &'a str,
    index: usize,
    /// The decimal point, once it is known.
    point: Option<u8>,
    /// The error for the end of the input, if every point so far may have marked thousands.
    doubt: Option<Box<dyn std::error::Error>>,
    /// Whether the values are numbers, once that is known.
    numeric: Option<bool>,
}

impl<'a> CellReader<'a> {
    pub fn new(
        input: &Input,
        name: &'a str,
        numbers_only: bool,
        point: Option<u8>,
    ) -> Result<Self> {
        let point = point.or((input.delimiter == b',').then_some(b'.'));
        Ok(Self {
            name,
            index: input.column(name)?,
            point,
            doubt: None,
            numeric: numbers_only.then_some(true),
        })
    }

    /// Call this after the last row.
    pub fn finish(&mut self) -> Result<()> {
        self.doubt.take().map_or(Ok(()), Err)
    }

    pub fn has_numbers(&self) -> bool {
        self.numeric == Some(true)
    }

    pub fn text<'r>(&self, input: &'r Input) -> Option<&'r [u8]> {
        Some(&input.row[self.index]).filter(|cell| !cell.is_empty())
    }

    /// The cell as a number, or as text if the column may hold text and has held no number.
    pub fn value<'r>(&mut self, input: &'r Input) -> Result<(Option<Decimal>, Option<&'r [u8]>)> {
        let cell = &input.row[self.index];
        let digits = cell.trim_ascii();
        if digits.is_empty() {
            return Ok((None, None));
        }
        if self.point.is_none() || self.doubt.is_some() {
            self.learn_point(digits, input);
        }
        let point = self.point.unwrap_or(b'.');
        let other_point = if point == b'.' { b',' } else { b'.' };
        let why = match (Decimal::parse(digits, point), self.numeric) {
            (Ok(number), None | Some(true)) => {
                self.numeric = Some(true);
                return Ok((Some(number), None));
            }
            (Ok(_), Some(false)) => "is a number, but an earlier value is not a number",
            (Err(ParseError::TooManyDigits), _) => "overflows: a number may have 38 digits",
            (Err(_), _) if Decimal::parse(digits, other_point).is_ok() => match point {
                b'.' => "is not a number; if its comma is a decimal point, pass --decimal-comma",
                _ => "is not a number in a column with decimal commas",
            },
            (Err(_), Some(true)) => "is not a number",
            (Err(_), _) if is_formatted_number(digits) => {
                "is not a number as it stands: remove its unit or thousands separators"
            }
            (Err(_), _) => {
                if self.numeric.replace(false).is_none() {
                    note(format_args!(
                        "{} is not a number, so {:?} is compared as text",
                        quoted(cell),
                        self.name
                    ));
                }
                return Ok((None, Some(cell)));
            }
        };
        Err(self.error(cell, why, input))
    }

    fn learn_point(&mut self, digits: &[u8], input: &Input) {
        let Some(at) = digits.iter().rposition(|byte| b".,".contains(byte)) else { return };
        if !may_mark_thousands(&digits[..at], &digits[at + 1..]) {
            self.point.get_or_insert(digits[at]);
            self.doubt = None;
        } else if digits[at] == b'.'
            && self.point.replace(b'.').is_none()
            && input.delimiter == b';'
        {
            // Semicolons are what spreadsheets save where a point marks thousands.
            let why =
                "is ambiguous: pass --decimal-point, or remove the points that mark thousands";
            self.doubt = Some(self.error(digits, why, input));
        }
    }

    fn error(&self, cell: &[u8], why: &str, input: &Input) -> Box<dyn std::error::Error> {
        input.error(format!("{} in column {:?} {why}", quoted(cell), self.name))
    }
}

/// Whether a mark between these may separate thousands, as in `1,234` but not in `0,125` or `1,5`.
fn may_mark_thousands(before: &[u8], after: &[u8]) -> bool {
    let sign = before.iter().take_while(|byte| !byte.is_ascii_alphanumeric()).count();
    let before = &before[sign..];
    matches!((before, after), ([b'1'..=b'9', ..], [_, _, _]))
        && before.len() <= 3
        && before.iter().chain(after).all(u8::is_ascii_digit)
}

/// Whether this is the like of `1,234.50`, `$9` or `12%`, which would be out of order as text.
fn is_formatted_number(cell: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(cell) else { return false };
    let is_format = |c| ",$€£¥%".contains(c);
    text.chars()
        .all(|c| c.is_ascii_digit() || c.is_whitespace() || is_format(c) || ".+-()".contains(c))
        && text.contains(is_format)
        && text.contains(|c: char| c.is_ascii_digit())
}
