//! The tables that the tests query, and the checks that several of them make.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::Result;
use datafusion::prelude::SessionContext;
use tokio::time::timeout;

use crate::local::data::{self, tpch};
use crate::local::{Cluster, Executor, eventually};

/// The memory limit of each executor.
pub const LIMIT: u64 = 16 << 20;

/// The table `events` has this many rows, and takes about 100 MB.
const EVENTS: i64 = 400_000;
const BATCH_ROWS: i64 = 2000;

/// Each `label` is in two rows that are far apart, so that only the last stage can combine them.
pub const GROUP_BY_LABEL: &str = "SELECT sum(rows), count(*), sum(total * first), max(label) FROM (\
    SELECT label, count(*) AS rows, sum(amount) AS total, min(id) AS first FROM events GROUP BY label)";

pub static TABLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tables");
    let _ = fs::remove_dir_all(&folder);
    let starts = (0..EVENTS).step_by(BATCH_ROWS as usize);
    data::write(&folder, "events", starts.map(|start| events(start..start + BATCH_ROWS)), 25);
    for table in tpch::TABLES {
        data::write(&folder, table, tpch::generate(table, 0.005, BATCH_ROWS as usize), 4);
    }
    folder
});

fn events(ids: Range<i64>) -> RecordBatch {
    let padding = "-".repeat(230);
    let label = |id| format!("{}{padding}", id * 7919 % (EVENTS / 2));
    let columns: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
        ("amount", Arc::new(Int64Array::from_iter_values(ids.clone().map(|id| id % 97)))),
        ("label", Arc::new(StringArray::from_iter_values(ids.map(label)))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

/// Our executor, logging the plan of each task with its metrics.
pub fn ours() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memctx-executor"));
    command.env("RUST_LOG", "info,ballista_executor::execution_engine=debug,memctx_ballista=debug");
    command
}

/// A scheduler with these options, and so many of our executors with those.
pub async fn cluster(scheduler: &str, executors: usize, options: &str) -> Cluster {
    let mut cluster = Cluster::start(scheduler).await;
    for _ in 0..executors {
        cluster.add(ours(), &format!("--memory-limit {LIMIT} {options}")).await;
    }
    cluster
}

/// A client whose batches suit the small limit. An unoptimised build would spend most of its time
/// compressing.
pub async fn client(cluster: &Cluster, partitions: &str, more: &[(&str, &str)]) -> SessionContext {
    let settings = [
        ("datafusion.execution.target_partitions", partitions),
        ("datafusion.execution.batch_size", "1024"),
        ("ballista.shuffle.sort_based.batch_size", "1024"),
        ("ballista.shuffle.compression.codec", "none"),
    ];
    cluster.client(&TABLES, &[&settings, more].concat()).await
}

/// The rows of a result as text, in their order.
pub async fn rows(session: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    let batches = timeout(Duration::from_secs(300), session.sql(sql).await?.collect());
    for batch in batches.await.expect("the job has hung")? {
        rows.extend((0..batch.num_rows()).map(|row| {
            let cells = batch.columns().iter().map(|it| array_value_to_string(it, row).unwrap());
            Vec::from_iter(cells).join("|")
        }));
    }
    Ok(rows)
}

/// What DataFusion answers in this process, with no limit.
pub async fn answer(sql: &str) -> Vec<String> {
    let session = SessionContext::new();
    data::register(&session, &TABLES).await;
    rows(&session, sql).await.unwrap()
}

/// Whether an aggregation of ours has written to disk in a task that has ended.
pub fn has_spilled(executor: &Executor) -> bool {
    let log = executor.process.log();
    let mut nodes = log.lines().filter(|line| line.contains("MemctxAggregateExec"));
    nodes.any(|node| node.contains("spill_count=") && !node.contains("spill_count=0,"))
}

/// How often `text` is in the executors' logs.
pub fn mentions(cluster: &Cluster, text: &str) -> usize {
    cluster.executors.iter().map(|it| it.process.log().matches(text).count()).sum()
}

pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The files of the work directory that are not the output of a stage.
pub fn named_spill_files(executor: &Executor) -> Vec<PathBuf> {
    let mut files = files_under(&executor.work_dir);
    files.retain(|file| !file.file_name().unwrap().to_string_lossy().starts_with("data"));
    files
}

/// The files of the work directory that the executor has open and that have no name.
pub fn unnamed_spill_files(executor: &Executor) -> Vec<PathBuf> {
    let files = executor.process.open_files().into_iter();
    files.filter(|file| file.starts_with(&executor.work_dir) && !file.exists()).collect()
}

/// Waits until the executor holds nothing of any job, and checks that it never passed its limit.
pub async fn assert_clean(executor: &Executor) {
    eventually(async || {
        let accounts = executor.accounts().await;
        let files = [named_spill_files(executor), unnamed_spill_files(executor)].concat();
        match (accounts[0]["total"].as_u64(), accounts.len(), &files[..]) {
            (Some(0), 2, []) => Ok(()),
            _ => Err(format!("{}{files:?}", executor.process.get("/memory").await)),
        }
    })
    .await;
    let peak = executor.peak().await;
    assert!(peak <= LIMIT, "the peak is {peak} bytes");
}

pub async fn assert_all_clean(cluster: &Cluster) {
    for executor in &cluster.executors {
        assert_clean(executor).await;
    }
}
