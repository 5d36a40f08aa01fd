//! DataFusion's own operators, run from SQL on an account.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::{
    SortColumn, concat_batches, lexsort_to_indices, take_record_batch,
};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;
use memctx::{Account, Limit};
use tokio::runtime::Builder;

use crate::support::{self, BATCH_ROWS, JOIN, Ran, exhausted, lineitem};
use crate::{MIB, pool_over};

/// The order is total, so there is one right answer.
const SORT: &str = "SELECT * FROM lineitem ORDER BY l_extendedprice, l_orderkey, l_linenumber";

/// Nearly every row is a group.
const GROUP_BY: &str = "SELECT l_orderkey, l_partkey, count(*), sum(l_quantity), \
    max(l_extendedprice) FROM lineitem GROUP BY l_orderkey, l_partkey";

static SORTED: LazyLock<RecordBatch> = LazyLock::new(|| unlimited(SORT));
static GROUPS: LazyLock<RecordBatch> = LazyLock::new(|| by_key(&unlimited(GROUP_BY)));

fn session(runtime: RuntimeEnvBuilder, partitions: usize) -> SessionContext {
    let config = SessionConfig::new()
        .with_target_partitions(partitions)
        .with_batch_size(BATCH_ROWS)
        // The default sets 10 MiB aside for each sort, more than the limits here.
        .with_sort_spill_reservation_bytes(MIB / 2);
    let session = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    session.register_table("lineitem", lineitem()).unwrap();
    session
}

fn session_on(account: &Account, partitions: usize) -> SessionContext {
    session(RuntimeEnvBuilder::new().with_memory_pool(pool_over(account)), partitions)
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().build().unwrap().block_on(future)
}

struct Answer {
    rows: RecordBatch,
    spills: usize,
}

async fn run(session: &SessionContext, sql: &str) -> Result<Answer> {
    let Ran { plan, batches } = support::run(session, sql).await?;
    Ok(Answer { rows: concat_batches(&plan.schema(), &batches)?, spills: spills(&plan) })
}

fn spills(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.metrics().and_then(|metrics| metrics.spill_count());
    own.unwrap_or(0) + plan.children().into_iter().map(spills).sum::<usize>()
}

/// The answer on DataFusion's default pool, which has no limit.
fn unlimited(sql: &str) -> RecordBatch {
    let answer = block_on(run(&session(RuntimeEnvBuilder::new(), 1), sql)).unwrap();
    assert_eq!(answer.spills, 0);
    assert!(answer.rows.num_rows() > 170_000);
    answer.rows
}

/// Puts groups in order here, since an `ORDER BY` could be what spilled.
fn by_key(groups: &RecordBatch) -> RecordBatch {
    let keys =
        [0, 1].map(|key| SortColumn { values: Arc::clone(groups.column(key)), options: None });
    take_record_batch(groups, &lexsort_to_indices(&keys, None).unwrap()).unwrap()
}

/// Runs a query that must spill under `limit`, and gives its rows and the account's peak.
fn spilled(sql: &str, limit: Limit, partitions: usize) -> (RecordBatch, usize) {
    let query = Account::new("query", limit);
    let answer = block_on(run(&session_on(&query, partitions), sql)).unwrap();
    assert!(answer.spills > 1, "{} spills", answer.spills);
    assert_eq!(query.used(), 0);
    (answer.rows, query.peak())
}

#[test]
fn a_large_sort_spills_at_a_hard_limit_and_gives_the_same_answer() {
    let (rows, _) = spilled(SORT, Limit::hard(4 * MIB), 1);
    assert!(rows == *SORTED);
}

#[test]
fn a_group_by_with_many_groups_spills_at_a_hard_limit_and_gives_the_same_answer() {
    let (rows, peak) = spilled(GROUP_BY, Limit::hard(4 * MIB), 1);
    assert!(by_key(&rows) == *GROUPS);
    assert!(peak <= 4 * MIB);
}

#[test]
fn the_partitions_of_a_sort_spill_at_a_soft_limit() {
    let (rows, _) = spilled(SORT, Limit::soft(8 * MIB), 4);
    assert!(rows == *SORTED);
}

#[test]
fn the_partitions_of_a_group_by_spill_at_a_soft_limit() {
    let (rows, _) = spilled(GROUP_BY, Limit::soft(4 * MIB), 4);
    assert!(by_key(&rows) == *GROUPS);
}

#[test]
fn of_two_queries_the_one_that_cannot_fit_fails_naming_the_holders_and_the_other_finishes() {
    let server = Account::new("server", Limit::hard(8 * MIB));
    let sorting = server.child("sorting", Limit::hard(4 * MIB));
    let joining = server.child("joining", Limit::NONE);

    // The sort is stopped after its first batch, holding the memory for its merge, while the join
    // runs. That makes the two overlap in the same way every time.
    let (rows, error) = block_on(async {
        let sort = session_on(&sorting, 1).sql(SORT).await.unwrap();
        let mut sort = sort.execute_stream().await.unwrap();
        let mut batches = vec![sort.try_next().await.unwrap().unwrap()];

        let error = run(&session_on(&joining, 1), JOIN).await.err().unwrap();
        assert_eq!(joining.used(), 0);
        assert!(sorting.used() > 0);

        batches.extend(sort.try_collect::<Vec<_>>().await.unwrap());
        (concat_batches(&batches[0].schema(), &batches).unwrap(), error)
    });

    let message = exhausted(&error);
    let (refusal, holders) = message.split_once("Largest holders:").unwrap();
    assert!(refusal.contains("server"), "{message}");
    for (query, operator) in [("joining", "HashJoinInput"), ("sorting", "ExternalSorter")] {
        let names_both = |line: &str| line.contains(query) && line.contains(operator);
        assert!(holders.lines().any(names_both), "{message}");
    }
    assert!(rows == *SORTED);
    assert_eq!(server.used(), 0);
}

#[test]
fn two_queries_racing_on_two_threads_end_the_same_way() {
    let server = Account::new("server", Limit::hard(8 * MIB));
    // Without a floor, the join could take the room that the sort frees when it spills.
    let sorting = server.guaranteed_child("sorting", Limit::hard(4 * MIB), 4 * MIB).unwrap();
    let joining = server.child("joining", Limit::NONE);

    let [sort, join] = std::thread::scope(|scope| {
        [(sorting, SORT), (joining, JOIN)]
            .map(|(account, sql)| (session_on(&account, 1), sql))
            .map(|(session, sql)| scope.spawn(move || block_on(run(&session, sql))))
            .map(|query| query.join().unwrap())
    });

    let error = join.err().unwrap().to_string();
    assert!(error.contains("Largest holders:"), "{error}");
    assert!(sort.unwrap().rows == *SORTED);
    assert_eq!(server.used(), 0);
}

#[test]
fn a_cancelled_query_releases_everything() {
    let query = Account::new("query", Limit::hard(4 * MIB));
    block_on(async {
        let groups = session_on(&query, 1).sql(GROUP_BY).await.unwrap();
        let mut groups = groups.execute_stream().await.unwrap();
        groups.try_next().await.unwrap().unwrap();
        assert!(query.report().to_string().contains("AggregateStream[0]"));
        assert!(query.used() > 0);
    });
    assert_eq!(query.used(), 0);
}
