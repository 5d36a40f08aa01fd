//! A soft limit makes DataFusion's own operators spill, and fails none of them.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use datafusion::prelude::{SQLOptions, SessionContext, col};
use futures::TryStreamExt;
use memctx::{Account, Limit};

use crate::support::{BATCH_ROWS, lineitem, nodes, plan, run, state};
use crate::{MIB, pool_over, spiller, tpch};

/// A batch of `rows` numbers in the column `k`.
fn batch(rows: usize, number: impl Fn(usize) -> Option<i64>) -> RecordBatch {
    let numbers: ArrayRef = Arc::new(Int64Array::from(Vec::from_iter((0..rows).map(number))));
    RecordBatch::try_from_iter_with_nullable([("k", numbers, true)]).unwrap()
}

fn session_on(account: &Account, partitions: usize) -> SessionContext {
    let runtime =
        RuntimeEnvBuilder::new().with_memory_pool(pool_over(account)).build_arc().unwrap();
    let session =
        SessionContext::new_with_state(state(partitions).with_runtime_env(runtime).build());
    session.register_table("lineitem", lineitem()).unwrap();
    session
}

/// When its input has ended, the sort joins its batches. Only one has NULLs, so it then needs a
/// little more for the bitmap of all. The soft limit is passed just before that.
#[tokio::test]
async fn a_sort_is_not_refused_once_its_input_has_ended() {
    let server = Account::new("server", Limit::soft(100 * MIB));
    let session = session_on(&server, 1);
    let mut batches = Vec::from_iter(
        (0..200).map(|at| batch(BATCH_ROWS, |row| (at + row > 0).then_some(row as i64))),
    );
    batches.push(batch(1, |_| Some(0)));
    session.register_table("t", tpch::table(&batches, 1)).unwrap();

    let drop_the_last_batch = Arc::new(move |arguments: &[ColumnarValue]| {
        let rows = arguments[0].to_array(1)?.len();
        if rows == 1 {
            server.set_limit(Limit::soft(1));
        }
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from(vec![rows > 1; rows]))))
    });
    let (from, to) = (vec![DataType::Int64], DataType::Boolean);
    session.register_udf(create_udf("kept", from, to, Volatility::Volatile, drop_the_last_batch));

    let sorted = run(&session, "SELECT k FROM t WHERE kept(k) ORDER BY k").await.unwrap();
    assert_eq!((sorted.rows(), sorted.metric("SortExec", "spill_count")), (200 * BATCH_ROWS, 0));
}

#[test]
fn a_sort_is_refused_only_for_its_input_and_while_it_holds_its_workspace() {
    let pool = pool_over(&Account::new("query", Limit::soft(MIB)));
    let mut sort = spiller("ExternalSorter[0]").register(&pool);
    let workspace = MemoryConsumer::new("ExternalSorterMerge[0]").register(&pool);
    workspace.try_grow(MIB).unwrap();
    sort.try_grow(2 * MIB).unwrap();
    assert!(sort.try_grow(64).is_err());
    sort.free();

    sort.try_grow(2 * MIB).unwrap();
    sort.take().try_grow(64).unwrap();
    sort.try_grow(2 * MIB).unwrap();
    workspace.free();
    sort.try_grow(64).unwrap();
}

#[tokio::test]
async fn an_aggregation_of_sorted_keys_is_not_refused() {
    let session = session_on(&Account::new("query", Limit::soft(MIB)), 4);
    let table = tpch::table(&vec![batch(1, |_| Some(7)); 8], 4);
    let sorted =
        Arc::into_inner(table).unwrap().with_sort_order(vec![vec![col("k").sort(true, false)]]);
    session.register_table("t", Arc::new(sorted)).unwrap();

    for setting in ["optimizer.prefer_existing_sort = true", "execution.batch_size = 1"] {
        session.sql(&format!("SET datafusion.{setting}")).await.unwrap();
    }
    let found =
        run(&session, "SELECT k, array_agg(lpad(CAST(k AS VARCHAR), 600000)) FROM t GROUP BY k")
            .await
            .unwrap();
    assert_eq!(nodes(&found.plan, "AggregateExec")[0].maintains_input_order(), [true]);
    assert_eq!(found.rows(), 1);
}

#[tokio::test]
async fn a_soft_limit_keeps_applying_to_a_repartition() {
    let query = Account::new("query", Limit::soft(2 * MIB));
    let session = session_on(&query, 1);
    let scan = plan(&session, "SELECT * FROM lineitem").await.unwrap();
    let repartition = RepartitionExec::try_new(scan, Partitioning::RoundRobinBatch(2)).unwrap();

    // While the first partition is read, all of the second is buffered.
    let mut rows = 0;
    for batches in
        [0, 1].map(|partition| repartition.execute(partition, session.task_ctx()).unwrap())
    {
        rows += batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await.unwrap();
    }
    assert!(rows > 170_000 && query.peak() < 3 * MIB, "{rows}, {}", query.peak());
}

#[test]
fn a_soft_limit_keeps_applying_to_a_merge_join() {
    let join =
        spiller("SMJStream[0]").register(&pool_over(&Account::new("query", Limit::soft(8 * MIB))));
    let granted = (0..20).filter(|_| join.try_grow(MIB).is_ok()).count();
    assert_eq!(granted, 9);
}

#[tokio::test]
async fn setting_the_memory_limit_replaces_the_pool_unless_statements_are_forbidden() {
    let session = session_on(&Account::new("query", Limit::NONE), 1);
    let (set, forbidding) = (
        "SET datafusion.runtime.memory_limit = '1M'",
        SQLOptions::new().with_allow_statements(false),
    );
    assert!(session.sql_with_options(set, forbidding).await.is_err());
    assert_eq!(session.runtime_env().memory_pool.name(), "memctx");
    session.sql(set).await.unwrap();
    assert_ne!(session.runtime_env().memory_pool.name(), "memctx");
}

#[test]
fn in_datafusion_55_only_one_thread_at_a_time_spills_for_a_repartition() {
    let output = spiller("RepartitionExec[0]")
        .register(&pool_over(&Account::new("query", Limit::hard(MIB))));
    let another_is_refused = || {
        std::thread::scope(|scope| {
            scope.spawn(|| output.try_grow(2 * MIB).is_err()).join().unwrap()
        })
    };
    assert!(output.try_grow(2 * MIB).is_err());
    assert_eq!(another_is_refused(), !datafusion::DATAFUSION_VERSION.starts_with("55."));
    output.try_grow(0).unwrap();
    assert!(another_is_refused());
}
