//! Reading the cells of a column as numbers or text, without guessing where that could go wrong.

use super::{
    Result,
    decimal::{Decimal, ParseError},
    input::{Input, quoted},
    note,
};

pub struct Column<'a> {
    name: &'a str,
    index: usize,
    /// The decimal point, once it is known.
    point: Option<u8>,
    /// Whether the values are numbers, once that is known.
    numeric: Option<bool>,
}

impl<'a> Column<'a> {
    pub fn new(
        input: &Input,
        name: &'a str,
        numbers_only: bool,
        decimal_comma: bool,
    ) -> Result<Self> {
        let point = if decimal_comma { Some(b',') } else { input.has_commas().then_some(b'.') };
        Ok(Self { name, index: input.column(name)?, point, numeric: numbers_only.then_some(true) })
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
        self.point = self.point.or_else(|| evident_point(digits));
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
        Err(input.error(format!("{} in column {:?} {why}", quoted(cell), self.name)))
    }
}

/// The decimal point that a number shows. A comma before three digits may mark thousands instead.
fn evident_point(digits: &[u8]) -> Option<u8> {
    let at = digits.iter().rposition(|byte| b".,".contains(byte))?;
    Some(digits[at]).filter(|&mark| mark == b'.' || digits.len() - at != 4)
}
