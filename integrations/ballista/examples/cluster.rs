//! Starts a scheduler and two executors on this machine, runs a query over TPC-H's `lineitem` that
//! needs many times their memory, prints the result, and stops them all.

#[path = "../src/bin/memctx-executor.rs"]
mod executor;
#[path = "../tests/local/mod.rs"]
mod local;

use std::env;
use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::Instant;

use bytesize::ByteSize;
use clap::Parser;
use tempfile::TempDir;

use local::data::{self, GROUP_ROWS, tpch};
use local::{Cluster, stock};

/// Set in the copies of this program that serve as executors.
const IS_EXECUTOR: &str = "MEMCTX_IS_EXECUTOR";

/// Nearly every row is a group of its own.
const QUERY: &str = "SELECT l_partkey, l_comment, count(*) AS items, sum(l_extendedprice) AS revenue \
                     FROM lineitem GROUP BY l_partkey, l_comment ORDER BY revenue DESC LIMIT 5";

/// Runs a query over TPC-H's lineitem on a scheduler and two executors.
#[derive(Parser)]
struct Options {
    /// TPC-H's scale factor. At 1, the table has six million rows.
    #[arg(long, default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// The memory limit of each executor.
    #[arg(long, default_value = "32MiB")]
    memory_limit: ByteSize,
    #[arg(default_value = QUERY)]
    query: String,
}

fn scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=1000.0).contains(scale));
    scale.ok_or("give a number from 0.001 to 1000")
}

fn main() -> ExitCode {
    stock::serve_if_asked();
    if env::var_os(IS_EXECUTOR).is_some() {
        return executor::main();
    }
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

#[tokio::main]
async fn run(options: Options) -> Result<(), Box<dyn Error>> {
    if options.memory_limit.as_u64() < executor::SMALLEST_LIMIT {
        Err("--memory-limit must be at least 1MiB")?;
    }
    println!("Starting a scheduler, and two executors with {} each", options.memory_limit);
    let mut cluster = Cluster::start("").await;
    let limit = format!("--memory-limit {}", options.memory_limit.as_u64());
    for _ in 0..2 {
        let mut executor = Command::new(env::current_exe()?);
        executor.env(IS_EXECUTOR, "1");
        cluster.add(executor, &limit).await;
    }

    println!("Generating lineitem at scale factor {}", options.scale);
    let (tables, mut bytes) = (TempDir::new()?, 0);
    let batches = tpch::generate("lineitem", options.scale, GROUP_ROWS)
        .inspect(|batch| bytes += batch.get_array_memory_size() as u64);
    data::write(tables.path(), "lineitem", batches, 8);
    println!("It is {} in Arrow's format\n\n{}", ByteSize(bytes), options.query);

    let client = cluster.client(tables.path(), &[]).await;
    let start = Instant::now();
    client.sql(&options.query).await?.show().await?;
    println!("It took {:.1?}", start.elapsed());

    for executor in &cluster.executors {
        print!("\n{}", executor.process.get("/memory").await);
    }
    Ok(())
}
