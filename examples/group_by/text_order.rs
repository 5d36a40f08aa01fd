//! Recognising text whose order by bytes is not the order that its reader expects.

/// No date or quantity is longer than this, so longer text needs no look.
const LONGEST_VALUE: usize = 48;

/// The most letters in a word that is taken for a unit in a column that also has other text.
const SHORT_UNIT: usize = 3;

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

/// Whether the cell starts like `2025-01-05`, with every field at its full width, so that it sorts
/// by its bytes.
pub fn is_sortable_date(cell: &[u8]) -> bool {
    let Some((date, time)) = cell.split_at_checked(10) else { return false };
    let [y1, y2, y3, y4, b'-' | b'/' | b'.', m1, m2, b'-' | b'/' | b'.', d1, d2] = *date else {
        return false;
    };
    let has_short_hour = matches!(time, [_, _, b':', ..]);
    [y1, y2, y3, y4, m1, m2, d1, d2].iter().all(u8::is_ascii_digit)
        && !has_short_hour
        && !has_am_or_pm(time)
}

/// What sortable dates must share to be compared: the separator, and the offset from UTC, such as
/// `+02:00`, which is empty for UTC itself.
pub fn date_style(date: &[u8]) -> (u8, &[u8]) {
    let time = &date[10..];
    let offset = &time[time.iter().position(|byte| b"+-".contains(byte)).unwrap_or(time.len())..];
    (date[4], if offset.iter().all(|byte| b"+-0:".contains(byte)) { b"" } else { offset })
}

fn has_am_or_pm(text: &[u8]) -> bool {
    matches!(text, [.., b'0'..=b'9' | b' ', b'a' | b'A' | b'p' | b'P', b'm' | b'M'])
}

/// Why `cell` would be out of order as text, if it would. `is_strict` is for a column that has had
/// no text so far. In one that has, `12 Monkeys` and `May 4` are likely to be text like the rest.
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
    let shape = text.bytes().take_while(|byte| !b" T".contains(byte));
    let shape: Vec<_> = shape.map(|byte| if byte.is_ascii_digit() { b'9' } else { byte }).collect();
    let is_numeric_date = b"/-.".iter().any(|separator| {
        let fields = || shape.split(move |byte| byte == separator);
        fields().all(|field| field.iter().all(|&byte| byte == b'9'))
            && matches!(
                Vec::from_iter(fields().map(<[u8]>::len))[..],
                [1 | 2, 1 | 2, 2 | 4] | [4, 1 | 2, 1 | 2] | [1 | 2, 4]
            )
    });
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
    is_numeric_date || is_time || (words().any(is_month) && words().count() <= 3)
}

/// Whether this is the like of `9 kg`, `12%`, `USD 9` or `1,23.5`.
fn is_quantity(text: &str, is_strict: bool) -> bool {
    let is_format = |c| ",$€£¥₹%°".contains(c);
    let is_numeric =
        |c: char| c.is_ascii_digit() || c.is_whitespace() || is_format(c) || ".+-()".contains(c);
    if let Some((code, amount)) = text.split_at_checked(3)
        && CURRENCY_CODES.contains(&code)
    {
        return amount.chars().all(is_numeric);
    }
    let (amount, unit) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let is_unit = unit.chars().all(|c| c.is_alphabetic() || "/²³".contains(c))
        && (is_strict || amount.ends_with(char::is_whitespace) && unit.len() <= SHORT_UNIT);
    if unit.is_empty() { amount.contains(is_format) } else { is_unit }
}
