//! `GROUP BY` within a memory limit, over a CSV file or generated TPC-H data.
//!
//! ```text
//! cargo run --release --example group_by
//! cargo run --release --example group_by -- sales.csv --by shop,day --agg count --agg sum:price
//! ```
//!
//! To see how memctx is used, read `tpch.rs`, and then `query.rs` and `sum.rs`, which has a custom
//! aggregate function. The other files read and write CSV:
//!
//! | Files | Job |
//! |---|---|
//! | `records`, `header`, `names` | Split the text into cells, and find the header |
//! | `input`, `doubts` | Give the rows of data, and tell of those that are skipped or doubtful |
//! | `cells`, `spelling`, `decimal`, `text_order` | Read a cell as a number, a date or text |
//! | `output` | Write the result |

mod args;
mod cells;
mod decimal;
mod doubts;
mod header;
mod input;
mod messages;
mod names;
mod output;
mod query;
mod records;
mod spelling;
mod strings;
mod sum;
mod text_order;
mod tpch;

use std::{
    io::{self, Read, Write},
    process::ExitCode,
    time::Instant,
};

use bytesize::ByteSize;
use clap::Parser;
use memctx::{Pool, aggregate::Stats};

pub(crate) use args::Args;
use args::Result;
use messages::{Notes, tell};

/// The pool may cache this many bytes, and one in [`POOL_DIVISOR`] of the limit. That is enough to
/// reuse the blocks of one spill for the next, and little beside the limit.
const POOL_BASE: usize = 1 << 20;
const POOL_DIVISOR: u64 = 32;

pub(crate) fn run(
    args: &Args,
    stdin: impl Read,
    out: impl Write,
    notes: &mut Notes,
) -> Result<Stats> {
    let limit = usize::try_from(args.memory.as_u64())?;
    match &args.file {
        Some(path) => query::run(path, stdin, args, limit, out, notes),
        None => tpch::run(limit, out),
    }
}

fn summarise(stats: Stats, limit: ByteSize, start: Instant) {
    tell(format_args!(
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
    Pool::global().set_cache_cap(POOL_BASE + (args.memory.as_u64() / POOL_DIVISOR) as usize);
    let start = Instant::now();
    let mut notes = Notes::new();
    let result = run(&args, io::stdin().lock(), io::stdout().lock(), &mut notes);
    notes.iter().for_each(|text| tell(format_args!("note: {text}")));
    match result {
        Ok(stats) => summarise(stats, args.memory, start),
        Err(error) if is_closed_pipe(&*error) => {}
        Err(error) => {
            tell(format_args!("error: {error}"));
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
