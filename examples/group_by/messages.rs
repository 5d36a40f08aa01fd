//! The parts that errors and notes share.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

/// The most bytes of a cell that a message shows.
const SHOWN_BYTES: usize = 80;

/// What the user should know about how the file was read. It is printed after the result.
pub type Notes = Vec<String>;

/// A cell as a message shows it.
pub fn quoted(cell: &[u8]) -> String {
    let shown = &cell[..cell.len().min(SHOWN_BYTES)];
    format!("{:?}{}", String::from_utf8_lossy(shown), if shown == cell { "" } else { "..." })
}

/// Several cells as a message shows them.
pub fn quoted_list<'a>(cells: impl Iterator<Item = &'a [u8]>) -> String {
    Vec::from_iter(cells.map(quoted)).join(", ")
}

/// Advice for the end of an error about these cells, if one of them is not UTF-8.
pub fn encoding_advice<'a>(cells: impl IntoIterator<Item = &'a [u8]>) -> &'static str {
    if cells.into_iter().all(|cell| str::from_utf8(cell).is_ok()) {
        return "";
    }
    "; the text is not UTF-8, so name its encoding, such as --encoding windows-1252"
}

/// The lines on which something happened, so that one note can tell of them all.
#[derive(Default)]
pub struct Tally {
    count: u64,
    first_line: u64,
}

impl Tally {
    pub fn add(&mut self, line: u64) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }

    pub fn report(&self, what: impl Display, notes: &mut Notes) {
        match *self {
            Self { count: 0, .. } => {}
            Self { count: 1, first_line } => {
                notes.push(format!("1 line (line {first_line}): {what}"))
            }
            Self { count, first_line } => {
                notes.push(format!("{count} lines (the first is line {first_line}): {what}"));
            }
        }
    }
}

/// Like `eprintln!`, but does not panic if nobody is reading.
pub fn tell(message: fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{message}");
}
