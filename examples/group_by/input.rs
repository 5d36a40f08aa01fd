//! Reading a CSV file as people save one, and saying where it is wrong.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufReader, Cursor, Read},
    path::{Path, PathBuf},
};

use csv::ByteRecord;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Result, note};

const DELIMITERS: [u8; 4] = *b",;\t|";
const BUFFER: usize = 64 << 10;

pub fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => Err("expected one ASCII character, or `tab`"),
    }
}

pub struct Input {
    path: PathBuf,
    reader: csv::Reader<Source>,
    pub delimiter: u8,
    header: ByteRecord,
    pub row: ByteRecord,
    empty_rows: u64,
    /// Whether the first line ends with CRLF.
    has_crlf: bool,
}

impl Input {
    /// Opens a file that should have these `columns`, and no row longer than `longest_row` bytes.
    pub fn open(
        path: &Path,
        delimiter: Option<u8>,
        columns: &[&str],
        longest_row: usize,
    ) -> Result<Self> {
        let failed = |why: &dyn Display| format!("{}: {why}", path.display());
        let mut file = File::open(path).map_err(|error| failed(&error))?;
        let mut start = Vec::new();
        file.by_ref()
            .take(BUFFER as u64)
            .read_to_end(&mut start)
            .map_err(|error| failed(&error))?;
        if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") {
            return Err(failed(&"the file is in UTF-16; save it as UTF-8").into());
        }
        let has_crlf =
            start.split(|&byte| byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r"));
        let delimiter = match delimiter.or(take_sep_line(&mut start)) {
            Some(delimiter) => delimiter,
            None => guess_delimiter(&start, columns).map_err(|why| failed(&why))?,
        };

        // The bar draws itself only on a terminal.
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
        let file =
            bar.with_finish(ProgressFinish::AndClear).wrap_read(Cursor::new(start).chain(file));
        let bytes = Box::new(file.chain(&b"\n"[..]));
        let source = Source { bytes, in_row: 0, longest_row, ended: false };
        let (header, row) = Default::default();
        let mut input = Self {
            path: path.into(),
            reader: reader(delimiter, source),
            delimiter,
            header,
            row,
            empty_rows: 0,
            has_crlf,
        };
        if !input.next_row()? {
            return Err(failed(&"the file is empty: it needs a header row").into());
        }
        input.header = input.row.clone();
        Ok(input)
    }

    /// Finds a column. Call this before the first [`next_row`](Self::next_row).
    pub fn column(&self, name: &str) -> Result<usize> {
        match matching(&self.header, name)[..] {
            [column] => Ok(column),
            [] => {
                let names: Vec<_> = self.header.iter().map(quoted).collect();
                Err(self.error(format!(
                    "no column {name:?} in the header (the first row), which has {}",
                    names.join(", ")
                )))
            }
            _ => Err(self
                .error(format!("column {name:?} is ambiguous: the header has it more than once"))),
        }
    }

    /// Reads the next row that is not blank into `self.row`. False at the end.
    pub fn next_row(&mut self) -> Result<bool> {
        loop {
            self.reader.get_mut().in_row = 0;
            if !self.reader.read_byte_record(&mut self.row).map_err(|error| self.error(error))? {
                if self.empty_rows > 0 {
                    note(format_args!(
                        "skipped {} rows in which every cell is empty",
                        self.empty_rows
                    ));
                }
                return Ok(false);
            }
            // The source ends with a line break, which only an open quote reads past.
            if self.reader.get_ref().ended {
                return Err(self.error("a quote is opened and never closed"));
            }
            let (found, expected) = (self.row.len(), self.header.len());
            if expected != 1 && self.row.as_slice().trim_ascii_start().is_empty() {
                self.empty_rows += 1;
            } else if found == expected || expected == 0 {
                return Ok(true);
            } else {
                return Err(self
                    .error(format!("the row has {found} fields, but the header has {expected}")));
            }
        }
    }

    /// An error that names the file and the line on which the current row starts.
    pub fn error(&self, why: impl Display) -> Box<dyn std::error::Error> {
        self.place().error(why)
    }

    /// Where the current row starts.
    pub fn place(&self) -> Place {
        let position = self.row.position().cloned().unwrap_or_else(csv::Position::new);
        // A pipe cannot be read again, so count back from the end of the row.
        let breaks = self.row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let last = u64::from(!self.has_crlf && !self.reader.get_ref().ended);
        let line = self.reader.position().line().saturating_sub(breaks + last).max(position.line());
        Place { path: self.path.clone(), byte: position.byte(), line_in_pipe: line }
    }
}

/// Where a row starts, for an error that is found after later rows were read.
pub struct Place {
    path: PathBuf,
    byte: u64,
    line_in_pipe: u64,
}

impl Place {
    pub fn error(&self, why: impl Display) -> Box<dyn std::error::Error> {
        let line = line_after(&self.path, self.byte).unwrap_or(self.line_in_pipe);
        format!("{}, line {line}: {why}", self.path.display()).into()
    }
}

/// A cell as an error message shows it.
pub fn quoted(cell: &[u8]) -> String {
    let shown = &cell[..cell.len().min(80)];
    format!("{:?}{}", String::from_utf8_lossy(shown), if shown == cell { "" } else { "..." })
}

fn reader<R: Read>(delimiter: u8, source: R) -> csv::Reader<R> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(BUFFER)
        .from_reader(source)
}

/// The columns called exactly `name` or, if there is none, so called but for case and padding.
fn matching(header: &ByteRecord, name: &str) -> Vec<usize> {
    let fold = |name: &[u8]| String::from_utf8_lossy(name).trim().to_lowercase();
    let find = |is_match: &dyn Fn(&[u8]) -> bool| {
        (0..header.len()).filter(|&i| is_match(&header[i])).collect()
    };
    let exact: Vec<_> = find(&|cell| cell == name.as_bytes());
    if exact.is_empty() { find(&|cell| fold(cell) == fold(name.as_bytes())) } else { exact }
}

/// The delimiter that Excel's first line `sep=;` names. The line is made blank.
fn take_sep_line(start: &mut [u8]) -> Option<u8> {
    let mark = if start.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = start[mark..] else { return None };
    start[mark..mark + 5].fill(b'\r');
    Some(delimiter)
}

/// The delimiter that gives a header with all of `columns`, or else the one that comes nearest.
fn guess_delimiter(start: &[u8], columns: &[&str]) -> Result<u8, String> {
    let mut guesses = DELIMITERS.map(|delimiter| {
        let mut rows = reader(delimiter, start).into_byte_records().flatten();
        let is_blank = |byte: &u8| byte.is_ascii_whitespace() || DELIMITERS.contains(byte);
        let header = rows.find(|row| !row.as_slice().iter().all(is_blank)).unwrap_or_default();
        let found = columns.iter().filter(|name| !matching(&header, name).is_empty()).count();
        (found, header.len(), delimiter)
    });
    guesses.sort_by_key(|&(found, fields, _)| std::cmp::Reverse((found, fields)));
    match guesses {
        [(_, _, first), (found, 2.., second), ..] if found == columns.len() => Err(format!(
            "the delimiter is ambiguous: it may be {:?} or {:?}; choose one with --delimiter",
            char::from(first),
            char::from(second),
        )),
        [(_, _, best), ..] => Ok(best),
    }
}

/// The line of the first text from `offset` on. The reader's own count is from before the blank
/// lines that it skips, and before the second half of a CRLF, so this reads the file again.
fn line_after(path: &Path, offset: u64) -> Option<u64> {
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let (mut line, mut previous) = (1, 0);
    for (at, byte) in (0..).zip(BufReader::new(file).bytes()) {
        let byte = byte.ok()?;
        if at >= offset && !matches!(byte, b'\r' | b'\n') {
            break;
        }
        line += u64::from(byte == b'\r' || (byte == b'\n' && previous != b'\r'));
        previous = byte;
    }
    Some(line)
}

/// The file's bytes. Stops at a row so long that holding it would defeat the memory limit.
struct Source {
    bytes: Box<dyn Read>,
    in_row: usize,
    longest_row: usize,
    ended: bool,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.in_row > self.longest_row {
            return Err(io::Error::other(format!(
                "the row has more than {} bytes, too large for the memory limit; is a quote left open?",
                self.longest_row
            )));
        }
        let read = self.bytes.read(buffer)?;
        self.in_row += read;
        self.ended = read == 0;
        Ok(read)
    }
}
