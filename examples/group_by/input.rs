//! The rows of a CSV file as people save one: below any titles, and without repeated headers.

use std::{
    collections::VecDeque,
    fmt::Display,
    fs::File,
    io::{self, Read},
    iter::zip,
    mem,
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memchr::memmem;

use super::{
    args::{Args, Error, Result},
    doubts::Doubts,
    header::find_layout,
    messages::{Notes, Tally, encoding_advice, quoted_list},
    names::{Names, columns_called},
    records::{Record, Records},
};

/// How much of the start of a file is searched for its header and its decimal points.
const SAMPLE_BYTES: usize = 64 << 10;

pub struct Input<'a> {
    /// What errors call the file.
    name: String,
    records: Records<'a>,
    pub header: Record,
    /// The first byte of the header's first name.
    header_initial: Option<u8>,
    /// The first rows, which [`next_row`](Self::next_row) still gives.
    pub sample: Vec<Record>,
    pub row: Box<Record>,
    /// The row before `row`, which at the end is the last one. The two are swapped for each
    /// row, so they are boxed.
    previous: Box<Record>,
    /// The cells in each row. It is the first row's, which may differ from the header's by
    /// trailing delimiters.
    width: Option<usize>,
    /// The line of the row that set `width`.
    first_line: u64,
    /// The last rows read, which are held back in case they are the footer.
    held_back: VecDeque<Record>,
    footer_rows: usize,
    titles: usize,
    has_rival_header: bool,
    /// Whether `--encoding` decodes the text, which turns bytes that it does not know into U+FFFD.
    is_decoded: bool,
    empty_rows: Tally,
    repeated_headers: Tally,
    doubts: Doubts,
}

impl<'a> Input<'a> {
    /// Opens the file, or `stdin` for `-`, and reads up to the end of its header.
    pub fn open(
        path: &Path,
        stdin: impl Read + 'a,
        args: &Args,
        names: &Names<'_>,
        longest_row: usize,
    ) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let failed = |why: &dyn Display| format!("{name}: {why}");
        let bytes: Box<dyn Read + 'a> = match is_stdin {
            true => Box::new(stdin),
            false => Box::new(open_with_progress(path).map_err(|error| failed(&error))?),
        };
        let encoding = args.encoding.filter(|&encoding| encoding != encoding_rs::UTF_8);
        // A byte order mark wins over `--encoding`. With neither, the bytes stay as they are.
        let text = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);

        let mut records = Records::new(text, b',', longest_row);
        records.skip_lines(args.skip_lines.unwrap_or(0)).map_err(|error| failed(&error))?;
        let sample = records.peek(SAMPLE_BYTES).map_err(|error| failed(&error))?;
        let mut layout = find_layout(&sample, args.delimiter, args.skip_lines.is_none(), names)
            .map_err(|why| failed(&why))?;
        (records.delimiter, records.skips_padding) = (layout.delimiter, layout.is_padded);
        records.skip_lines(layout.lines_above).map_err(|error| failed(&error))?;
        // The sample may end in the middle of a row, and may reach the footer.
        let whole_rows =
            layout.rows.len().saturating_sub(usize::from(sample.len() == SAMPLE_BYTES));
        layout.rows.truncate(whole_rows.saturating_sub(args.skip_footer));

        let mut header = Record::default();
        let located = |line, error| format!("{name}, line {line}: {error}");
        while records.read(&mut header).map_err(|error| located(header.line, error))?
            && header.extent() == 0
        {}
        if header.extent() == 0 && !names.is_empty() {
            return Err(failed(&"the file is empty: it needs a header row").into());
        }
        let header_initial = header.filled().next().map(|name| name[0]);
        Ok(Self {
            name,
            records,
            header_initial,
            header,
            sample: layout.rows.into_iter().skip(1).collect(),
            row: Box::default(),
            previous: Box::default(),
            width: None,
            first_line: 0,
            held_back: VecDeque::new(),
            footer_rows: args.skip_footer,
            titles: layout.titles,
            has_rival_header: layout.has_rival,
            is_decoded: encoding.is_some(),
            empty_rows: Tally::default(),
            repeated_headers: Tally::default(),
            doubts: Doubts::default(),
        })
    }

    pub fn delimiter(&self) -> u8 {
        self.records.delimiter
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        let why = match columns_called(name, &self.header)[..] {
            [column] => return Ok(column),
            [] => format!(
                "no column {name:?} in the header, which has {}{}",
                quoted_list(self.header.iter()),
                encoding_advice(self.header.iter())
            ),
            _ => format!("column {name:?} is ambiguous: the header has it more than once"),
        };
        Err(self.error(self.header.line, why))
    }

    /// Reads the next row of data into `self.row`, and returns false at the end.
    #[inline]
    pub fn next_row(&mut self) -> Result<bool> {
        mem::swap(&mut self.row, &mut self.previous);
        loop {
            match self.records.read(&mut self.row) {
                Ok(true) if self.skips_row() => continue,
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => return Err(self.error(self.row.line, error)),
            }
            if self.footer_rows > 0 {
                self.held_back.push_back(mem::take(&mut *self.row));
                if self.held_back.len() <= self.footer_rows {
                    continue;
                }
                *self.row = self.held_back.pop_front().expect("a row was just added");
            }
            if self.width != Some(self.row.len()) || self.row.len() > self.header.len() {
                self.check_width()?;
            }
            if self.is_decoded
                && self.row.iter().any(|cell| memmem::find(cell, "\u{fffd}".as_bytes()).is_some())
            {
                return Err(self.error(
                    self.row.line,
                    "the text is not in the encoding that --encoding names",
                ));
            }
            self.doubts.examine(&self.row);
            return Ok(true);
        }
    }

    /// Whether the row is empty or repeats the header.
    fn skips_row(&mut self) -> bool {
        let Self { row, header, .. } = self;
        if row.initial().is_some_and(|initial| self.header_initial != Some(initial)) {
            return false;
        }
        // With one column, a value that is white space or the column's name is still a value.
        let has_one_column = header.len() == 1;
        if row.len() == 0 || (!has_one_column && row.filled().next().is_none()) {
            // A blank line can only be a row if the rows need no delimiter.
            if has_one_column || row.len() > 1 {
                self.empty_rows.add(row.line);
            }
            return true;
        }
        let is_same = |(a, b): (&[u8], &[u8])| a.trim_ascii() == b.trim_ascii();
        let is_header =
            zip(row.iter(), header.iter()).all(is_same) && row.extent() == header.extent();
        if is_header {
            self.repeated_headers.add(row.line);
        }
        is_header && !has_one_column
    }

    #[cold]
    fn check_width(&mut self) -> Result<()> {
        let (found, named) = (self.row.len(), self.header.len());
        if self.width.is_none() {
            self.first_line = self.row.line;
        }
        // Cells beyond the header's must be empty, and only cells with no name may be left out.
        let fits = found == named
            || (found > named && self.row.extent() <= named && named > 1)
            || (found < named && found >= self.header.extent());
        if fits && *self.width.get_or_insert(found) == found {
            return Ok(());
        }
        let expected = match self.width.filter(|&width| width != named) {
            Some(width) => {
                format!("line {} has {width} and the header has {named}", self.first_line)
            }
            None => format!("the header has {named}"),
        };
        let advice = if found < named {
            "if it is a footer, pass --skip-footer"
        } else {
            "quote any cell that has the delimiter, or pass --skip-lines if the header is lower"
        };
        Err(self
            .error(self.row.line, format!("the row has {found} fields, but {expected}; {advice}")))
    }

    /// Tells what was skipped or doubtful. Call this after the last row.
    pub fn finish(&mut self, notes: &mut Notes) {
        let Self { header, titles, .. } = self;
        if *titles > 0 || self.has_rival_header {
            notes.push(format!(
                "line {} is taken as the header, with {titles} rows skipped above it; \
                 --skip-lines chooses another. It has {}",
                header.line,
                quoted_list(header.iter())
            ));
        }
        if self.width > Some(header.len()) {
            notes.push(format!(
                "from line {} on, the rows end in empty cells that the header lacks; \
                 if it lacks an earlier name instead, the columns are out of place",
                self.first_line
            ));
        }
        let mut footer = Tally::default();
        self.held_back.iter().for_each(|row| footer.add(row.line));
        footer.report("left out as the footer", notes);
        self.empty_rows.report("every cell is empty, so the line is skipped", notes);
        let outcome = if self.header.len() == 1 { "counted as a value" } else { "skipped" };
        self.repeated_headers.report(format_args!("a repeat of the header is {outcome}"), notes);
        self.doubts.report(&self.previous, notes);
    }

    /// An error that names the file and the line.
    pub fn error(&self, line: u64, why: impl Display) -> Error {
        format!("{}, line {line}: {why}", self.name).into()
    }
}

/// The bar draws itself only on a terminal.
fn open_with_progress(path: &Path) -> io::Result<impl Read + use<>> {
    let file = File::open(path)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::new(file.metadata()?.len()).with_style(style.map_err(io::Error::other)?);
    Ok(bar.with_finish(ProgressFinish::AndClear).wrap_read(file))
}
