//! Our executors beside stock ones under the same limits: time, peak RSS and bytes spilled.
//!
//! `cargo bench --bench stock -- [SCALE [LIMIT]...]`. Each run has a new cluster, and the two kinds
//! take turns. Every answer is checked against DataFusion in this process. RSS is read from Linux's
//! `/proc`.

#[path = "../tests/local/mod.rs"]
mod local;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use datafusion::prelude::SessionContext;
use tempfile::TempDir;

use local::data::{self, GROUP_ROWS, tpch};
use local::{Cluster, Executor, Spilled, stock};

/// The stock executor runs in this program, and has this allocator in its own binary too.
#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RUNS: usize = 3;

const QUERIES: [(&str, &str); 4] = [
    (
        "text keys",
        "SELECT l_partkey, l_comment, count(*), sum(l_extendedprice) AS revenue FROM lineitem \
         GROUP BY 1, 2 ORDER BY revenue DESC, 1, 2 LIMIT 5",
    ),
    (
        "integer keys",
        "SELECT l_orderkey, l_partkey, sum(l_quantity), avg(l_extendedprice) AS price \
         FROM lineitem GROUP BY 1, 2 ORDER BY price DESC, 1, 2 LIMIT 5",
    ),
    (
        "count distinct",
        "SELECT l_partkey, count(DISTINCT l_orderkey) AS orders, max(l_comment) FROM lineitem \
         GROUP BY 1 ORDER BY orders DESC, 1 LIMIT 5",
    ),
    (
        "four groups",
        "SELECT l_returnflag, l_linestatus, sum(l_quantity), avg(l_extendedprice), count(*) \
         FROM lineitem GROUP BY 1, 2 ORDER BY 1, 2",
    ),
];

struct Run {
    time: Duration,
    /// The larger of the two executors' figures, as is `charged`.
    rss: u64,
    charged: Option<u64>,
    spilled: Spilled,
}

fn main() {
    stock::serve_if_asked();
    let arguments = Vec::from_iter(env::args().skip(1).filter(|argument| argument != "--bench"));
    let scale = arguments.first().map_or(3.0, |it| it.parse().expect("SCALE is a number"));
    match arguments.get(1..) {
        None | Some([]) => compare(scale, &["64MiB".into(), "1GiB".into()]),
        Some(limits) => compare(scale, limits),
    }
}

#[tokio::main]
async fn compare(scale: f64, limits: &[String]) {
    let (tables, alone) = (TempDir::new().unwrap(), SessionContext::new());
    data::write(tables.path(), "lineitem", tpch::generate("lineitem", scale, GROUP_ROWS), 8);
    data::register(&alone, tables.path()).await;

    println!(
        "| Query | Limit | Executor | Time | Peak RSS | Peak charged | Spilled by operators | by shuffle |"
    );
    println!("|---|---|---|--:|--:|--:|--:|--:|");
    for (name, sql) in QUERIES {
        let answer = alone.sql(sql).await.unwrap().to_string().await.unwrap();
        for limit in limits {
            let (mut stock, mut ours) = (Vec::new(), Vec::new());
            for _ in 0..RUNS {
                stock.push(run(false, limit, tables.path(), sql, &answer).await);
                ours.push(run(true, limit, tables.path(), sql, &answer).await);
            }
            println!("| {name} | {limit} | stock | {} |", summary(stock));
            println!("| | | memctx | {} |", summary(ours));
        }
    }
}

/// `None` if the job failed.
async fn run(is_ours: bool, limit: &str, tables: &Path, sql: &str, answer: &str) -> Option<Run> {
    let mut cluster = Cluster::start("").await;
    for _ in 0..2 {
        let ours = Command::new(env!("CARGO_BIN_EXE_memctx-executor"));
        let command = if is_ours { ours } else { stock::executor() };
        cluster.add(command, &format!("--vcores 1 --memory-pool-size {limit}")).await;
    }
    let query = cluster.client(tables, &[]).await.sql(sql).await.unwrap();
    let start = Instant::now();
    let result = query.to_string().await.inspect_err(|error| eprintln!("{error}")).ok()?;
    let time = start.elapsed();
    assert_eq!(result, answer);

    let mut charged = None;
    for executor in cluster.executors.iter().filter(|_| is_ours) {
        charged = charged.max(Some(executor.peak().await));
    }
    let rss = cluster.executors.iter().map(peak_rss).max().unwrap();
    Some(Run { time, rss, charged, spilled: cluster.spilled(cluster.last_job().await).await })
}

fn peak_rss(executor: &Executor) -> u64 {
    let status = fs::read_to_string(executor.process.proc().join("status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// The median of each figure, as cells of the table.
fn summary(runs: Vec<Option<Run>>) -> String {
    let runs = Vec::from_iter(runs.into_iter().flatten());
    if runs.len() < RUNS {
        return format!("{} of {RUNS} fail | | | |", RUNS - runs.len());
    }
    let median = |figure: fn(&Run) -> Option<u64>| {
        let mut figures = Vec::from_iter(runs.iter().map(figure));
        figures.sort();
        figures[RUNS / 2]
    };
    let size = |figure| median(figure).map_or(String::new(), |it| format!("{} MiB", it >> 20));
    format!(
        "{:.1} s | {} | {} | {} | {}",
        median(|run| Some(run.time.as_millis() as u64)).unwrap() as f64 / 1000.0,
        size(|run| Some(run.rss)),
        size(|run| run.charged),
        size(|run| Some(run.spilled.by_aggregations + run.spilled.by_other_operators)),
        size(|run| Some(run.spilled.by_shuffle_writers)),
    )
}
