//! `GROUP BY` within a memory limit, over a CSV file or generated TPC-H data.
//!
//! ```text
//! cargo run --release --example group_by
//! cargo run --release --example group_by -- sales.csv --by shop,day --agg count --agg sum:price
//! ```

mod cells;
mod decimal;
mod input;
mod query;
mod strings;
mod sum;
mod tpch;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use bytesize::ByteSize;
use clap::Parser;
use memctx::{Pool, aggregate::Stats};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// The most rows in a batch of input or output. That is enough to make the cost of a call
/// negligible, and few enough that the batch stays in the processor's cache.
const BATCH_ROWS: usize = 1024;

/// Groups the rows of a CSV file within a memory limit, and prints the result as CSV.
///
/// With no file, sums l_quantity by l_orderkey over TPC-H's lineitem at scale factor 1.
#[derive(Parser)]
pub(crate) struct Args {
    /// A CSV file whose first row names the columns
    #[arg(requires = "by")]
    file: Option<PathBuf>,

    /// The columns to group by
    #[arg(long, value_name = "COL[,COL]", value_delimiter = ',', requires = "file")]
    by: Vec<String>,

    /// count, or one of sum: min: max: avg: list: distinct: and a column. May be repeated
    #[arg(long, value_name = "AGGREGATE", default_value = "count", requires = "file")]
    agg: Vec<query::Spec>,

    /// The hard limit on the aggregation's memory
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = parse_size)]
    memory: ByteSize,

    /// What separates the fields [default: whichever of , ; tab | the header uses]
    #[arg(long, value_name = "CHAR", value_parser = input::parse_delimiter, requires = "file")]
    delimiter: Option<u8>,

    /// Read a comma in a number as its decimal point, even in 1,234
    #[arg(long, requires = "file")]
    decimal_comma: bool,

    /// Read a point in a number as its decimal point, even in 1.234 between semicolons
    #[arg(long, requires = "file", conflicts_with = "decimal_comma")]
    decimal_point: bool,
}

fn parse_size(text: &str) -> Result<ByteSize, &'static str> {
    text.parse().map_err(|_| "expected a size, such as 512KiB, 4MiB or 1.5GB")
}

pub(crate) fn run(args: &Args, out: impl Write) -> Result<Stats> {
    let limit = usize::try_from(args.memory.as_u64())?;
    match &args.file {
        Some(path) => query::run(path, args, limit, out),
        None => tpch::run(limit, out),
    }
}

fn summarise(stats: Stats, limit: ByteSize, start: Instant) {
    note(format_args!(
        "{} rows, {} groups\npeak memory: {} of a limit of {limit} ({} of {} bytes)\n\
         spilled: {} in {} spills\ntime: {:.2} s",
        stats.rows(),
        stats.groups(),
        ByteSize(stats.peak() as u64),
        stats.peak(),
        limit.as_u64(),
        ByteSize(stats.spilled_bytes()),
        stats.spills(),
        start.elapsed().as_secs_f64(),
    ));
}

/// Like `eprintln!`, but does not panic if nobody is reading.
fn note(message: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{message}");
}

pub(crate) fn is_closed_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    let error = match error.downcast_ref::<csv::Error>().map(csv::Error::kind) {
        Some(csv::ErrorKind::Io(error)) => Some(error),
        _ => error.downcast_ref::<io::Error>(),
    };
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let args = Args::parse();
    // Blocks that the pool keeps for reuse are charged to nobody, but the process still has them.
    Pool::global().set_cache_cap((1 << 20) + (args.memory.as_u64() / 32) as usize);
    let start = Instant::now();
    match run(&args, io::stdout().lock()) {
        Ok(stats) => summarise(stats, args.memory, start),
        Err(error) if is_closed_pipe(&*error) => {}
        Err(error) => {
            note(format_args!("error: {error}"));
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
