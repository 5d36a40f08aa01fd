//! Running the example on a file that is given as bytes.

use std::{error::Error, io::Write};

use clap::Parser;

use crate::example::{Args, run};

/// Runs on `csv` as standard input, and returns the notes. Options are separated by spaces, and
/// `␣` stands for a space within one.
pub fn run_on(csv: &[u8], options: &str, out: impl Write) -> Result<Vec<String>, Box<dyn Error>> {
    let options = options.split_whitespace().map(|option| option.replace('␣', " "));
    let args = Args::try_parse_from(["group_by".into(), "-".into()].into_iter().chain(options))?;
    let mut notes = Vec::new();
    run(&args, csv, out, &mut notes)?;
    Ok(notes)
}

/// The header and then the sorted lines of the output, and the notes.
#[track_caller]
pub fn lines_and_notes(csv: impl AsRef<[u8]>, options: &str) -> (Vec<String>, Vec<String>) {
    let mut out = Vec::new();
    let notes = run_on(csv.as_ref(), options, &mut out).unwrap();
    // Bytes that are not UTF-8 are escaped.
    let chunks = out.utf8_chunks();
    let text: String = chunks
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect();
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines[1..].sort();
    (lines, notes)
}

#[track_caller]
pub fn lines(csv: impl AsRef<[u8]>, options: &str) -> Vec<String> {
    lines_and_notes(csv, options).0
}

/// Asserts the rows of the result, and that the notes have all of `words`. With no words there
/// must be no note.
#[track_caller]
pub fn assert_gives(csv: impl AsRef<[u8]>, options: &str, rows: &[&str], words: &[&str]) {
    let (lines, notes) = lines_and_notes(csv, options);
    assert_eq!(lines[1..], *rows);
    assert_eq!(notes.is_empty(), words.is_empty(), "{notes:?}");
    assert!(words.iter().all(|word| notes.concat().contains(word)), "{notes:?}");
}

/// Asserts that the error has all of `words`, and that no result was printed.
#[track_caller]
pub fn assert_fails(csv: impl AsRef<[u8]>, options: &str, words: &[&str]) {
    let mut out = Vec::new();
    let message = run_on(csv.as_ref(), options, &mut out).unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    assert!(out.is_empty(), "{message}, after {} bytes of result", out.len());
}
