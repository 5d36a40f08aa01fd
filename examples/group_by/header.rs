//! Finding the delimiter and the header in a sample from the start of a file.

use std::cmp::Reverse;

use super::{
    decimal::Decimal,
    names::Names,
    records::{Record, Records},
};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The most rows of the sample that are read. Each delimiter costs a reading of its own.
const SAMPLE_ROWS: usize = 1000;

/// How many rows are searched for the header. Titles and comments above it are rarely longer.
const SEARCHED_ROWS: usize = 50;

/// One way to read the sample.
pub struct Layout {
    pub delimiter: u8,
    /// Whether a space follows each delimiter.
    pub is_padded: bool,
    /// The lines before the header, and how many of them are not blank.
    pub lines_above: u64,
    pub titles: usize,
    /// Whether a later row could as well be the header.
    pub has_rival: bool,
    /// The header, and then the sample's other rows.
    pub rows: Vec<Record>,
}

/// Chooses the delimiter, unless it is given, and the header, unless it must be the first row.
pub fn find_layout(
    sample: &[u8],
    delimiter: Option<u8>,
    may_have_titles: bool,
    names: &Names<'_>,
) -> Result<Layout, String> {
    let delimiter = delimiter.or(sep_line(sample));
    let first_line = sample.split(|byte| b"\r\n".contains(byte)).find(|line| !line.is_empty());
    let is_control =
        |&byte: &u8| byte < b' ' && !byte.is_ascii_whitespace() && Some(byte) != delimiter;
    if first_line.is_some_and(|line| line.iter().any(is_control)) {
        return Err("this is not a text file; decompress it, or save it as CSV. \
                    UTF-16 with no byte order mark needs --encoding utf-16le"
            .into());
    }

    let mut ranked = Vec::new();
    for &delimiter in delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref) {
        let layout = read_with(delimiter, sample, may_have_titles, names);
        let header = layout.rows.first().cloned().unwrap_or_default();
        // With no name to look for, the evidence is how many rows are as wide as the header.
        let agreeing = layout.rows.iter().filter(|row| row.len() == header.len()).count();
        let agreeing = if names.is_empty() { agreeing } else { 0 };
        let fit = (names.missing_from(&header), header.len() < 2, Reverse(agreeing), layout.titles);
        ranked.push((fit, Reverse(header.len()), layout));
    }
    ranked.sort_by_key(|&(fit, width, _)| (fit, width));
    match &ranked[..] {
        [(fit @ (0, false, ..), _, first), (same, _, second), ..]
            if fit == same && !names.is_empty() =>
        {
            Err(format!(
                "the delimiter is ambiguous: it may be {:?} or {:?}; choose one with --delimiter",
                char::from(first.delimiter),
                char::from(second.delimiter),
            ))
        }
        _ => Ok(ranked.swap_remove(0).2),
    }
}

/// The delimiter that Excel's first line, such as `sep=;`, names.
fn sep_line(sample: &[u8]) -> Option<u8> {
    let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = *sample else { return None };
    Some(delimiter)
}

fn read_with(delimiter: u8, sample: &[u8], may_have_titles: bool, names: &Names<'_>) -> Layout {
    let read_rows = |skips_padding| {
        let mut records = Records::new(sample, delimiter, usize::MAX);
        records.skips_padding = skips_padding;
        records.skip_lines(sep_line(sample).is_some().into()).expect("the sample is in memory");
        let (mut rows, mut row) = (Vec::new(), Record::default());
        // A title may have stray quotes. Those below the header are reported when the file is read.
        while rows.len() < SAMPLE_ROWS {
            match records.read(&mut row) {
                Ok(false) => break,
                Ok(true) if row.extent() == 0 => {}
                _ => rows.push(row.clone()),
            }
        }
        rows
    };
    let mut rows = read_rows(true);
    let (titles, has_rival) = if may_have_titles { find_header(&rows, names) } else { (0, false) };
    let lines_above = rows.get(titles).map_or(0, |header| header.line - 1);

    let as_written = read_rows(false).into_iter().skip_while(|row| row.line <= lines_above);
    let as_written: Vec<_> = as_written.collect();
    let is_padded = as_written.first().is_some_and(|header| {
        header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(b" "))
    });
    rows = if is_padded { rows.split_off(titles) } else { as_written };
    Layout { delimiter, is_padded, lines_above, titles, has_rival, rows }
}

/// The index of the header: a row that has the names, with nothing but titles above it. Also
/// returns whether a later row could as well be the header.
fn find_header(rows: &[Record], names: &Names<'_>) -> (usize, bool) {
    let rows = &rows[..rows.len().min(SEARCHED_ROWS)];
    let has_number = |row: &Record| row.filled().any(|cell| Decimal::parse(cell, b'.').is_ok());
    // A title is a comment, has fewer cells than the header, or is set apart by a blank line.
    let follows_titles = |&index: &usize| {
        let (above, row) = (&rows[..index], &rows[index]);
        let is_title = |title: &Record| {
            // A header may leave its first column unnamed, so a title is narrower than a row of
            // numbers.
            let is_shorter = title.filled().count() < row.filled().count()
                && (title.extent() < row.extent() || !has_number(row));
            is_shorter || title.filled().next().is_some_and(|cell| cell.starts_with(b"#"))
        };
        above.iter().all(is_title) || (above[index - 1].line + 1 < row.line && !has_number(row))
    };
    let widest = rows.iter().map(Record::extent).max().unwrap_or(0);
    // A title or a comment can have the names in it, so those are the last choice.
    let looks_like_title = |row: &Record| {
        (row.extent() == 1 && widest > 1)
            || row.iter().next().is_some_and(|cell| cell.starts_with(b"# "))
    };
    let looks_like_header = |row: &Record| row.extent() == widest && !has_number(row);
    let mut candidates: Vec<_> = (0..rows.len()).filter(follows_titles).collect();
    candidates.sort_by_cached_key(|&index| {
        let row = &rows[index];
        let is_unlikely = names.is_empty() && row.len() < widest;
        (names.missing_from(row), looks_like_title(row), is_unlikely)
    });
    let [best, ref others @ ..] = candidates[..] else { return (0, false) };
    let is_rival = |&index: &usize| index > best && looks_like_header(&rows[index]);
    (best, names.is_empty() && others.iter().any(is_rival))
}
