//! The command line.

use std::{path::PathBuf, str::FromStr};

use bytesize::ByteSize;
use clap::{Parser, ValueEnum};
use encoding_rs::Encoding;

pub type Error = Box<dyn std::error::Error>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The most rows in a batch of input or output. That is enough to make the cost of a call
/// negligible, and few enough that the batch stays in the processor's cache.
pub const BATCH_ROWS: usize = 1024;

/// Groups the rows of a CSV file within a memory limit, and prints the result as CSV.
///
/// With no file, sums l_quantity by l_orderkey over TPC-H's lineitem at scale factor 1.
#[derive(Parser)]
#[command(name = "group_by")]
pub struct Args {
    /// A CSV file with a row that names the columns, or - for standard input
    pub file: Option<PathBuf>,

    /// The columns to group by [default: the whole file is one group]
    #[arg(long, value_name = "COL[,COL]", requires = "file")]
    pub by: Vec<String>,

    /// count, or one of sum: min: max: avg: list: distinct: and a column. May be repeated
    #[arg(long, value_name = "AGGREGATE", default_value = "count", requires = "file")]
    pub agg: Vec<Spec>,

    /// The hard limit on the aggregation's memory
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = parse_size)]
    pub memory: ByteSize,

    /// What separates the fields [default: whichever of , ; tab | the header uses]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter, requires = "file")]
    pub delimiter: Option<u8>,

    /// The encoding of a file that has no byte order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding, requires = "file")]
    pub encoding: Option<&'static Encoding>,

    /// The number of lines above the header [default: any titles are skipped]
    #[arg(long, value_name = "LINES", requires = "file")]
    pub skip_lines: Option<u64>,

    /// Leave out this many rows at the end, such as a total
    #[arg(long, value_name = "ROWS", default_value_t = 0, requires = "file")]
    pub skip_footer: usize,

    /// Read a comma in a number as its decimal point, even in 1,234
    #[arg(long, requires = "file")]
    pub decimal_comma: bool,

    /// Read a point in a number as its decimal point, and a comma as marking thousands
    #[arg(long, requires = "file", conflicts_with = "decimal_comma")]
    pub decimal_point: bool,

    /// Have min and max compare cells by their bytes, whatever they look like
    #[arg(long, requires = "file")]
    pub compare_as_text: bool,

    /// Put ' before any text in the result that a spreadsheet would run as a formula
    #[arg(long, requires = "file")]
    pub escape_formulas: bool,
}

fn parse_size(text: &str) -> Result<ByteSize, &'static str> {
    text.parse().map_err(|_| "expected a size, such as 512KiB, 4MiB or 1.5GB")
}

fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => Err("expected one ASCII character, or `tab`"),
    }
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected an encoding, such as windows-1252, utf-16le or shift_jis")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    Count,
    Sum,
    Avg,
    Min,
    Max,
    List,
    Distinct,
}

/// One `--agg`.
#[derive(Clone)]
pub struct Spec {
    pub kind: Kind,
    pub column: Option<String>,
    /// What the result's header calls it.
    pub title: String,
}

impl FromStr for Spec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, column) =
            text.split_once(':').map_or((text, None), |(name, column)| (name, Some(column)));
        let kind = Kind::from_str(name, true)
            .ok()
            .filter(|&kind| (kind == Kind::Count) == column.is_none())
            .ok_or(
                "expected count, sum:COL, min:COL, max:COL, avg:COL, list:COL or distinct:COL",
            )?;
        let title = column.map_or(name.into(), |column| format!("{name}({column})"));
        Ok(Self { kind, column: column.map(String::from), title })
    }
}
