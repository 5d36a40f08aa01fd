//! Recognising text whose order by bytes is not the order that its reader expects.

use super::spelling::CURRENCIES;

/// No date or quantity is longer than this, so longer text needs no look.
const LONGEST_VALUE: usize = 48;

const CURRENCY_CODES: [&str; 8] = ["USD", "EUR", "GBP", "CHF", "JPY", "CNY", "INR", "CAD"];

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// How a column writes its dates. They sort by their bytes only if all are written alike.
#[derive(Default)]
pub struct DateStyle {
    separator: Option<u8>,
    /// The byte before the time, the length of a time that ends in `Z`, and the time zone.
    time: Option<(u8, usize, Vec<u8>)>,
}

impl DateStyle {
    /// Whether `cell` is written like the earlier dates, or `None` if it is not a date like
    /// `2025-01-05` or `2025-01-05 09:30:00+01`, with every field at its full width.
    pub fn agrees_with(&mut self, cell: &[u8]) -> Option<bool> {
        let (date, rest) = cell.split_first_chunk()?;
        let [y1, y2, y3, y4, separator @ (b'-' | b'/' | b'.'), m1, m2, again, d1, d2] = *date
        else {
            return None;
        };
        if again != separator || ![y1, y2, y3, y4, m1, m2, d1, d2].iter().all(u8::is_ascii_digit) {
            return None;
        }
        let time_agrees = match *rest {
            [] => true,
            [before @ (b' ' | b'T'), b'0'..=b'2', b'0'..=b'9', b':', ..] => {
                let is_clock = |byte: &&u8| byte.is_ascii_digit() || b":.".contains(byte);
                let len = rest[1..].iter().take_while(is_clock).count();
                let zone = rest[1 + len..].trim_ascii();
                if matches!(zone, [b'a' | b'A' | b'p' | b'P', b'm' | b'M' | b'.', ..]) {
                    return None;
                }
                // `Z` sorts after digits, so it would put `:00Z` after `:00.5Z`.
                let len = if zone == b"Z" { len } else { 0 };
                let first = self.time.get_or_insert_with(|| (before, len, zone.into()));
                (first.0, first.1, &first.2[..]) == (before, len, zone)
            }
            _ => return None,
        };
        Some(time_agrees && *self.separator.get_or_insert(separator) == separator)
    }
}

fn has_am_or_pm(text: &[u8]) -> bool {
    matches!(text, [.., b'0'..=b'9' | b' ', b'a' | b'A' | b'p' | b'P', b'm' | b'M'])
}

/// Why `cell` would be out of order as text, if it would. `is_strict` is for a column of dates or
/// quantities. In another, `12 Monkeys` and `May 4` are likely to be text like the rest.
pub fn fault(cell: &[u8], is_strict: bool) -> Option<&'static str> {
    let may_be_value = is_strict || !cell[0].is_ascii_alphabetic();
    if !may_be_value || cell.len() > LONGEST_VALUE || !cell.iter().any(u8::is_ascii_digit) {
        return None;
    }
    let text = String::from_utf8_lossy(cell);
    if (is_strict || cell.contains(&b'/')) && is_date_or_time(&text) {
        Some("is a date or time that does not sort as text: write it like 2025-01-05 09:30")
    } else if is_quantity(&text, is_strict) {
        Some("is not a number as it stands: remove its unit, or correct its thousands separators")
    } else {
        None
    }
}

fn is_date_or_time(text: &str) -> bool {
    // `12/31/2024 9:30` has the shape `99/99/9999`.
    let shape = text.bytes().take_while(|byte| !b" T,".contains(byte));
    let shape: Vec<_> = shape.map(|byte| if byte.is_ascii_digit() { b'9' } else { byte }).collect();
    let is_numeric_date = b"/-.".iter().any(|separator| {
        let fields = || shape.split(move |byte| byte == separator);
        fields().all(|field| field.iter().all(|&byte| byte == b'9'))
            && matches!(
                Vec::from_iter(fields().map(<[u8]>::len))[..],
                [1 | 2, 1 | 2, 2 | 4] | [4, 1 | 2, 1 | 2] | [1 | 2, 4]
            )
    });
    // A full date that has the year first is out of order only through its time.
    let is_in_order = matches!(shape[..], [b'9', b'9', b'9', b'9', _, b'9', b'9', _, b'9', b'9'])
        && !text.contains(':');
    let is_time = shape.starts_with(b"9:99")
        || (shape.starts_with(b"99:99") && has_am_or_pm(text.as_bytes()));
    let is_month = |word: &str| {
        let starts = |month: &&str| {
            month.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
        };
        word.len() >= 3 && MONTHS.iter().any(starts)
    };
    // Beside the month there may be a weekday, and `AM` or a time zone.
    let words = || text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    let has_date_fields =
        text.split(|c: char| !c.is_ascii_digit()).all(|digits| matches!(digits.len(), 0..=2 | 4));
    let is_named_date = words().any(is_month) && words().count() <= 3 && has_date_fields;
    (is_numeric_date && !is_in_order) || is_time || is_named_date
}

/// Whether this is the like of `9 kg`, `12%`, `USD 9` or `1,23.5`.
fn is_quantity(text: &str, is_strict: bool) -> bool {
    let is_format = |c| ",%°".contains(c) || CURRENCIES.contains(&c);
    let is_numeric =
        |c: char| c.is_ascii_digit() || c.is_whitespace() || is_format(c) || ".+-()".contains(c);
    if let Some((code, amount)) = text.split_at_checked(3)
        && CURRENCY_CODES.contains(&code)
    {
        return amount.chars().all(is_numeric);
    }
    let (amount, unit) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let is_unit = unit.chars().all(|c| c.is_alphabetic() || "/²³".contains(c)) && is_strict;
    if unit.is_empty() { amount.contains(is_format) } else { is_unit }
}
