//! Benchmarks of `memctx::aggregate`, in suites that are chosen on the command line.
//!
//! Each suite prints a header and lines of tab-separated values, which
//! `scripts/compare_aggregation.py` reads. A run takes tenths of a second and its memory matters,
//! so a figure is the best of a few runs, the contenders alternating, and Criterion is not used.

mod db_benchmark;
mod sweep;
mod timing;
mod tpch;

use clap::{Parser, Subcommand};

/// Benchmarks of the aggregation. With no suite named, runs each with its defaults.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    suite: Option<Suite>,
    /// Passed by `cargo bench`, and not by `cargo test`
    #[arg(long, hide = true, global = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Suite {
    /// Four aggregations of TPC-H lineitem at several memory limits, beside a hashbrown map
    Tpch(tpch::Args),
    /// Seven of the group-by queries of H2O.ai's db-benchmark
    DbBenchmark(db_benchmark::Args),
    /// A sum over few to many integer keys, beside a hashbrown map
    Sweep(sweep::Args),
}

fn defaults<A: Parser>() -> A {
    A::parse_from(["aggregate"])
}

fn main() {
    // `cargo test --all-targets` runs this too, unoptimised.
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }
    match Args::parse().suite {
        Some(Suite::Tpch(args)) => tpch::run(&args),
        Some(Suite::DbBenchmark(args)) => db_benchmark::run(&args),
        Some(Suite::Sweep(args)) => sweep::run(&args),
        None => {
            tpch::run(&defaults());
            println!();
            db_benchmark::run(&defaults());
            println!();
            sweep::run(&defaults());
        }
    }
}
