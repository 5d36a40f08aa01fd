//! Sessions in a process whose global allocator is `Metered`, which needs a test binary of its own.

use std::alloc::System;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;
use memctx::{Account, Limit, Metered};

#[global_allocator]
static HEAP: Metered<System> = Metered::new(System);

const MIB: usize = 1 << 20;

/// Gives the result and the peak of the query's account, once all that the query held is released.
async fn run(limit: usize, sql: &str) -> Result<(Vec<RecordBatch>, usize)> {
    let server = Account::new("server", Limit::hard(limit));
    let config = SessionConfig::new().with_target_partitions(2).with_batch_size(1024);
    let state = SessionStateBuilder::new_with_default_features().with_config(config);
    let session = memctx_datafusion::session_from(&server, state);
    let plan = session.sql(sql).await?.create_physical_plan().await?;
    let batches = datafusion::physical_plan::collect(plan.clone(), session.task_ctx()).await;
    let peak = plan.metrics().unwrap().sum(|it| it.value().name() == "peak_mem_used").unwrap();

    drop((plan, session));
    // A few bytes stay charged for what the query was the first to initialise.
    let released = async {
        while server.used() > 64 << 10 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), released).await.expect("all is released");
    Ok((batches?, peak.as_usize()))
}

/// A window over a whole partition declares nothing, and each runs in a task that DataFusion
/// spawns.
const WINDOW: &str =
    "SELECT max(n + value) FROM (SELECT value, count(*) OVER () AS n FROM range(ROWS))";

#[tokio::test(flavor = "multi_thread")]
async fn a_query_is_charged_for_what_its_spawned_tasks_allocate_without_declaring_it() {
    let (_, peak) = run(256 * MIB, &WINDOW.replace("ROWS", "1000000")).await.unwrap();
    assert!(peak > 16_000_000, "{peak}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_is_stopped_when_such_memory_passes_the_limit() {
    let error = run(4 * MIB, &WINDOW.replace("ROWS", "200000000")).await.unwrap_err().to_string();
    assert!(error.contains("Resources exhausted") && error.contains("Largest holders"), "{error}");
}

#[tokio::test]
async fn memory_that_is_declared_and_allocated_counts_once() {
    let server = Account::new("server", Limit::NONE);
    let sorted = memctx_datafusion::session(&server)
        .sql("SELECT * FROM range(200000) ORDER BY value % 9")
        .await;
    let mut batches = sorted.unwrap().execute_stream().await.unwrap();
    batches.try_next().await.unwrap();

    // On this runtime the query does not run while the report is taken.
    let report = server.report();
    let query = &report.entries()[1];
    assert!(query.declared > MIB && query.allocated > MIB, "{report}");
    assert_eq!(query.total, query.declared.max(query.allocated), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_result_that_is_larger_than_the_limit_belongs_to_the_caller() {
    let sql = "SELECT arrow_cast(CAST(value * 1000000007 AS VARCHAR), 'Utf8View'), count(*) \
        FROM range(600000) GROUP BY 1";
    let (batches, _) = run(16 * MIB, sql).await.unwrap();
    assert_eq!(batches.iter().map(RecordBatch::num_rows).sum::<usize>(), 600_000);
    assert!(batches.iter().map(RecordBatch::get_array_memory_size).sum::<usize>() > 20 * MIB);
}

#[tokio::test]
async fn a_query_is_charged_for_what_it_reads_from_a_parquet_file() {
    let folder = tempfile::tempdir().unwrap();
    let (server, path) = (Account::new("server", Limit::NONE), folder.path().join("t.parquet"));
    let session = memctx_datafusion::session(&server);
    let copy = format!("COPY (SELECT * FROM range(400000)) TO '{}'", path.display());
    session.sql(&copy).await.unwrap().collect().await.unwrap();
    session.sql("SET datafusion.execution.target_partitions = 1").await.unwrap();

    let rows = session.read_parquet(path.to_str().unwrap(), Default::default()).await.unwrap();
    let mut batches = rows.execute_stream().await.unwrap();
    batches.try_next().await.unwrap();
    let report = server.report();
    let reads = report.entries().iter().filter(|entry| entry.name == "file reads");
    let read: usize = reads.map(|entry| entry.peak.unwrap()).sum();
    assert!(read as u64 > path.metadata().unwrap().len() / 10 * 9, "{report}");
}
