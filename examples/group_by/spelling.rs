//! Numbers as spreadsheets display them, such as `1,250.50`, `1 250,50 €` and `($9)`.

use super::decimal::{Decimal, ParseError};

pub const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];

/// What separates thousands, besides whichever of `.` and `,` is not the decimal point.
const SEPARATORS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// What R, spreadsheets and databases write in place of a value.
const MISSING: [&[u8]; 5] = [b"NA", b"N/A", b"#N/A", b"NULL", b"\\N"];

pub fn is_missing(cell: &[u8]) -> bool {
    MISSING.iter().any(|marker| cell.eq_ignore_ascii_case(marker))
}

/// Reads a number that may have thousands separators, a currency sign, and brackets or a trailing
/// minus for a loss. Returns the sign of the currency too.
pub fn parse_displayed(cell: &[u8], point: u8) -> Result<(Decimal, Option<char>), ParseError> {
    let text = str::from_utf8(cell).map_err(|_| ParseError::NotANumber)?.trim();
    let (text, outer_currency) = strip_currency(text);
    let loss = text.strip_prefix('(').and_then(|text| text.strip_suffix(')'));
    let loss = loss.or(text.strip_suffix('-')).or(text.strip_prefix(['-', '\u{2212}']));
    let (text, inner_currency) = strip_currency(loss.or(text.strip_prefix('+')).unwrap_or(text));

    let (whole, fraction) = text.split_at(text.find(char::from(point)).unwrap_or(text.len()));
    let other_mark = if point == b'.' { ',' } else { '.' };
    let whole = match whole.chars().find(|c| *c == other_mark || SEPARATORS.contains(c)) {
        Some(separator) if is_grouped(whole, separator) => whole.replace(separator, ""),
        _ => whole.into(),
    };
    // The sign is always written, so that a second one in the text is refused.
    let plain = format!("{}{whole}{fraction}", if loss.is_some() { '-' } else { '+' });
    Ok((Decimal::parse(plain.as_bytes(), point)?, outer_currency.or(inner_currency)))
}

fn strip_currency(text: &str) -> (&str, Option<char>) {
    match text.strip_prefix(CURRENCIES).or(text.strip_suffix(CURRENCIES)) {
        Some(rest) => (rest.trim(), text.chars().find(|c| CURRENCIES.contains(c))),
        None => (text, None),
    }
}

/// Whether the digits are in threes, as in `1,234,567`, or in India's groups, as in `12,34,567`.
fn is_grouped(whole: &str, separator: char) -> bool {
    let groups: Vec<_> = whole.split(separator).collect();
    let [first, middle @ .., last] = &groups[..] else { return false };
    let starts_with = |size| (1..=size).contains(&first.len()) && !first.starts_with('0');
    let fits = |size| starts_with(size) && middle.iter().all(|group| group.len() == size);
    let has_only_digits =
        groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
    has_only_digits && last.len() == 3 && (fits(3) || fits(2))
}

/// The decimal points with which `cell` is a number. There are two for `1,250`, and none are
/// returned for a number that has neither mark.
pub fn possible_points(cell: &[u8]) -> Vec<u8> {
    if !cell.iter().any(|byte| b".,".contains(byte)) {
        return Vec::new();
    }
    b".,".iter().copied().filter(|&point| parse_displayed(cell, point).is_ok()).collect()
}

/// Whether `cell` is like `1,250`, with one mark that is not `point` and could have been.
pub fn may_mark_thousands(cell: &[u8], point: u8) -> bool {
    !cell.contains(&point) && possible_points(cell).len() == 2
}
