//! Rows that are valid CSV and are counted, but that the file's author may not have meant as data.

use super::{
    messages::{Notes, Tally},
    records::Record,
};

/// The first words of the labels that spreadsheets and reports give to a row of totals.
const TOTAL_WORDS: [&[u8]; 7] =
    [b"total", b"totals", b"grand total", b"subtotal", b"sum", b"summe", b"gesamt"];

/// How a spreadsheet ends the label of a subtotal.
const SUFFIX: &[u8] = b" Total";

#[derive(Default)]
pub struct Doubts {
    /// Quoted cells whose lines all look like rows, as they do between two stray quotes.
    swallowed_rows: Tally,
    totals: Tally,
    /// The line of the last row that `totals` counts.
    last_total: u64,
    /// The number of rows whose first cell is empty.
    unlabelled_rows: u64,
    rows: u64,
}

impl Doubts {
    #[inline]
    pub fn examine(&mut self, row: &Record) {
        self.rows += 1;
        if row.cells_in_each_line.is_some_and(|cells| cells >= row.len()) {
            self.swallowed_rows.add(row.line);
        }
        // Every row comes here, so three letters rule most out.
        let start =
            row[0].first_chunk::<3>().map(|start| start.map(|byte| byte.to_ascii_lowercase()));
        let may_be_label = start
            .is_some_and(|start| TOTAL_WORDS.iter().any(|word| word[..3] == start))
            || row.initial().is_none()
            || row[0].ends_with(SUFFIX);
        if !may_be_label {
            return;
        }
        if row.filled().next().is_some_and(is_total_label) {
            self.totals.add(row.line);
            self.last_total = row.line;
        } else if row[0].is_empty() {
            self.unlabelled_rows += 1;
        }
    }

    pub fn report(&mut self, last_row: &Record, notes: &mut Notes) {
        self.swallowed_rows.report(
            "a quoted cell runs over lines that each look like a row; \
             if its quotes are stray, those rows are not counted",
            notes,
        );
        // The last row gets a closer look. Its label may be in any cell, or it may have none where
        // most rows have one.
        let is_label = |cell: &[u8]| {
            is_total_label(cell) || cell == b"All" || cell.to_ascii_lowercase().ends_with(b" total")
        };
        let lacks_label =
            last_row.len() > 1 && last_row[0].is_empty() && 2 * self.unlabelled_rows <= self.rows;
        if last_row.line != self.last_total && (lacks_label || last_row.filled().any(is_label)) {
            self.totals.add(last_row.line);
        }
        self.totals.report(
            "the row looks like a total, but is counted; --skip-footer 1 leaves out the last row",
            notes,
        );
    }
}

/// Whether this is the like of `Total`, `Grand total:` or `Oslo Total`.
fn is_total_label(cell: &[u8]) -> bool {
    let starts_with = |word: &&[u8]| {
        cell.split_at_checked(word.len()).is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(word) && !rest.first().is_some_and(u8::is_ascii_alphabetic)
        })
    };
    TOTAL_WORDS.iter().any(starts_with) || cell.ends_with(SUFFIX)
}
