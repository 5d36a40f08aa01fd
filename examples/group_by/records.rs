//! Splitting text into the records and cells of CSV.
//!
//! The `csv` crate makes the best of any quotes, so one stray quote would silently turn the
//! following rows into a cell. This reader refuses a quote that does not close where a cell ends.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    mem,
    ops::{Index, Range},
};

use memchr::{memchr, memchr_iter, memchr2};

/// The size of each read. It makes the cost of a system call negligible.
const BUFFER_BYTES: usize = 64 << 10;

/// Lines shorter than this have a way of their own, which copies this many bytes with no call.
const SHORT_LINE: usize = 64;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One line of the file, or several if a quoted cell has line breaks.
#[derive(Clone, Default)]
pub struct Record {
    text: Vec<u8>,
    cells: Vec<Range<usize>>,
    /// The line on which the record starts, counted from 1.
    pub line: u64,
    /// The fewest cells that any of its lines would have as a row of its own, if it has several.
    pub cells_in_each_line: Option<usize>,
}

impl Record {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &[u8]> + ExactSizeIterator {
        self.cells.iter().map(|cell| &self.text[cell.clone()])
    }

    /// The first byte of the first cell, unless it is white space. Most rows can be
    /// told from special ones by this alone.
    #[inline]
    pub fn initial(&self) -> Option<u8> {
        self.iter().next()?.first().filter(|&&byte| byte > b' ').copied()
    }

    /// The cells that have more than white space.
    pub fn filled(&self) -> impl Iterator<Item = &[u8]> {
        self.iter().map(<[u8]>::trim_ascii).filter(|cell| !cell.is_empty())
    }

    /// The number of cells up to the last one that is filled.
    pub fn extent(&self) -> usize {
        self.iter().rposition(|cell| !cell.trim_ascii().is_empty()).map_or(0, |last| last + 1)
    }
}

impl Index<usize> for Record {
    type Output = [u8];

    fn index(&self, cell: usize) -> &[u8] {
        &self.text[self.cells[cell].clone()]
    }
}

pub struct Records<'a> {
    source: BufReader<Box<dyn Read + 'a>>,
    pub delimiter: u8,
    /// Whether the spaces that start a cell belong to the delimiter, as in `a, b, c`.
    pub skips_padding: bool,
    /// The number of lines that have been read.
    pub lines: u64,
    longest_record: usize,
    last_line_was_short: bool,
}

impl<'a> Records<'a> {
    /// A record of more than `longest_record` bytes is refused, since it is held outside the limit.
    pub fn new(source: impl Read + 'a, delimiter: u8, longest_record: usize) -> Self {
        let source = BufReader::with_capacity(BUFFER_BYTES, Box::new(source) as _);
        Self {
            source,
            delimiter,
            skips_padding: false,
            lines: 0,
            longest_record,
            last_line_was_short: false,
        }
    }

    /// Copies up to `bytes` of the coming text, which is still read afterwards.
    pub fn peek(&mut self, bytes: usize) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        self.source.by_ref().take(bytes as u64).read_to_end(&mut text)?;
        let unread = Cursor::new([&text, self.source.buffer()].concat());
        self.source.consume(self.source.buffer().len());
        let rest = mem::replace(self.source.get_mut(), Box::new(io::empty()));
        *self.source.get_mut() = Box::new(unread.chain(rest));
        Ok(text)
    }

    /// Passes over lines, whatever quotes they have.
    pub fn skip_lines(&mut self, mut lines: u64) -> io::Result<()> {
        while lines > 0 && self.append_line(&mut Vec::new())?.is_some() {
            lines -= 1;
        }
        Ok(())
    }

    /// Reads the next record, and returns false at the end. A blank line has no cells.
    pub fn read(&mut self, record: &mut Record) -> io::Result<bool> {
        record.text.clear();
        record.cells.clear();
        (record.line, record.cells_in_each_line) = (self.lines + 1, None);
        if self.last_line_was_short && self.read_short_line(record).is_some() {
            return Ok(true);
        }
        record.cells.clear();
        let Some(mut end) = self.append_line(&mut record.text)? else { return Ok(false) };
        self.last_line_was_short = end < SHORT_LINE - 1;
        // Files that were joined end to end have a byte order mark at each join.
        let mut at =
            if record.text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        if at == end {
            return Ok(true);
        }
        while at <= end {
            if self.skips_padding && !record.cells.is_empty() {
                at += self.padding(&record.text[at..end]);
            }
            let rest = &record.text[at..end];
            if rest.first() == Some(&b'"') {
                at = self.read_quoted(record, at + 1, &mut end)?;
            } else {
                let len = rest.iter().position(|&byte| byte == self.delimiter);
                let start = at;
                at += len.unwrap_or(rest.len());
                record.cells.push(start..at);
            }
            at += 1;
        }
        Ok(true)
    }

    /// Reads a short line with nothing unusual in it, or else returns `None` and consumes nothing.
    /// For such a line, one pass costs less than the calls that find its end and copy it.
    fn read_short_line(&mut self, record: &mut Record) -> Option<()> {
        let window = self.source.buffer().first_chunk::<SHORT_LINE>()?;
        if self.skips_padding || window[0] < b' ' || window.starts_with(BYTE_ORDER_MARK) {
            return None;
        }
        let mut at = 0;
        let len = loop {
            let is_quoted = *window.get(at)? == b'"';
            let closer = if is_quoted { b'"' } else { self.delimiter };
            let start = at + usize::from(is_quoted);
            at = start + window[start..].iter().position(|&byte| byte == closer || byte < b' ')?;
            record.cells.push(start..at);
            if is_quoted {
                at += (window[at] == b'"').then_some(1)?;
            }
            match window[at..] {
                [b'\n', ..] => break at + 1,
                [b'\r', b'\n', ..] => break at + 2,
                [byte, ..] if byte == self.delimiter => at += 1,
                _ => return None,
            }
        };
        record.text.extend_from_slice(window);
        self.source.consume(len);
        self.lines += 1;
        Some(())
    }

    /// Adds the quoted cell whose text begins at `start`, and returns where its delimiter is.
    /// `end` is the end of the record's last line, and moves on if the cell has more lines.
    fn read_quoted(
        &mut self,
        record: &mut Record,
        start: usize,
        end: &mut usize,
    ) -> io::Result<usize> {
        let Record { text, cells, cells_in_each_line, .. } = record;
        let (opening_line, delimiter) = (self.lines, self.delimiter);
        let cells_in = |line: &[u8]| memchr_iter(delimiter, line).count() + 1;
        // The text moves down from `read` to `written` as doubled quotes become single ones.
        let (mut read, mut written) = (start, start);
        loop {
            let quote = memchr(b'"', &text[read..]).map(|offset| read + offset);
            let stop = quote.unwrap_or(text.len());
            if written < read {
                text.copy_within(read..stop, written);
            }
            written += stop - read;
            if quote.is_none() {
                let fewest = cells_in_each_line.get_or_insert_with(|| cells_in(text));
                let unclosed = || io::Error::other("a quote is opened and never closed");
                (read, *end) = (stop, self.append_line(text)?.ok_or_else(unclosed)?);
                if read < *end {
                    *fewest = cells_in(&text[read..]).min(*fewest);
                }
            } else if text.get(stop + 1) == Some(&b'"') {
                text[written] = b'"';
                (read, written) = (stop + 2, written + 1);
            } else {
                let next = stop + 1 + self.padding(&text[stop + 1..*end]);
                if next < *end && text[next] != delimiter {
                    return Err(self.misplaced_quote(opening_line, &text[start..written]));
                }
                cells.push(start..written);
                return Ok(next);
            }
        }
    }

    fn misplaced_quote(&self, opening_line: u64, cell: &[u8]) -> io::Error {
        let fault = if cell.ends_with(b"\\") {
            "a quote is escaped with a backslash".into()
        } else if opening_line < self.lines {
            format!("a quote is left open until the middle of a cell on line {}", self.lines)
        } else {
            "a cell goes on after its closing quote".into()
        };
        io::Error::other(format!("{fault}; quote the whole cell, and double each quote inside it"))
    }

    fn padding(&self, text: &[u8]) -> usize {
        text.iter().take_while(|&&byte| byte == b' ' && byte != self.delimiter).count()
    }

    /// Appends a line with its LF, CRLF or CR. Returns where that line break starts in `text`, or
    /// `None` at the end of the input.
    fn append_line(&mut self, text: &mut Vec<u8>) -> io::Result<Option<usize>> {
        let start = text.len();
        let line_break = loop {
            let buffer = self.source.fill_buf()?;
            let found = memchr2(b'\n', b'\r', buffer);
            let len = found.map_or(buffer.len(), |at| at + 1);
            if text.len() + len > self.longest_record {
                return Err(io::Error::other(format!(
                    "the row has more than {} bytes, too large for the memory limit; \
                     is a quote left open?",
                    self.longest_record
                )));
            }
            text.extend_from_slice(&buffer[..len]);
            self.source.consume(len);
            match found {
                Some(_) => break text.len() - 1,
                None if len > 0 => {}
                None if text.len() > start => break text.len(),
                None => return Ok(None),
            }
        };
        if text.get(line_break) == Some(&b'\r') && self.source.fill_buf()?.starts_with(b"\n") {
            text.push(b'\n');
            self.source.consume(1);
        }
        self.lines += 1;
        Ok(Some(line_break))
    }
}
