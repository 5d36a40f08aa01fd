//! A cluster answers as DataFusion does in one process, within its limits.

use futures::future::try_join_all;

use crate::local::data::tpch;
use crate::local::{Cluster, stock};
use crate::support::*;

#[tokio::test]
async fn a_group_by_of_many_times_the_limit_spills_and_stays_within_it() {
    let cluster = cluster("", 2, "--vcores 1").await;
    let client = client(&cluster, "2", &[]).await;
    assert_eq!(rows(&client, GROUP_BY_LABEL).await.unwrap(), answer(GROUP_BY_LABEL).await);

    assert!(cluster.executors.iter().any(has_spilled));
    // The metrics of our operator reach the scheduler, under the node that it planned.
    assert!(cluster.spilled(cluster.last_job().await).await.by_aggregations > LIMIT);
    // Each block of the shuffle is larger than the limit.
    assert!(mentions(&cluster, "LargeBlocksExec") > 0);
    assert_all_clean(&cluster).await;
}

#[tokio::test]
async fn large_blocks_keep_their_types_and_their_rows() {
    let cluster = cluster("", 2, "--vcores 1").await;
    let client = client(&cluster, "2", &[]).await;
    let typed = "SELECT max(kind), max(tag), count(*), sum(pair.c1) FROM (\
                 SELECT DISTINCT id, arrow_cast(amount::text, 'Dictionary(Int32, Utf8)') AS kind, \
                 arrow_cast(left(label, 30), 'Utf8View') AS tag, struct(id, amount) AS pair \
                 FROM events WHERE id % 8 = 0)";
    assert_eq!(rows(&client, typed).await.unwrap(), answer(typed).await);
    let streamed = mentions(&cluster, "transport=batches");
    assert!(streamed > 0);

    // A block with no columns is large only if it has very many batches. The call of `random` keeps
    // the scheduler from counting its rows without having it read.
    client.sql("SET datafusion.execution.batch_size = 8").await.unwrap();
    let without_columns = "SELECT sum((random() < 1)::int) FROM (SELECT 1 FROM events WHERE amount < 30 LIMIT 100000)";
    assert_eq!(rows(&client, without_columns).await.unwrap(), ["100000"]);
    assert!(mentions(&cluster, "transport=batches") > streamed);
}

#[tokio::test]
async fn with_more_room_large_blocks_come_as_raw_bytes() {
    let mut cluster = Cluster::start("").await;
    for _ in 0..2 {
        cluster.add(ours(), "--vcores 1 --memory-limit 350MiB").await;
    }
    let client = client(&cluster, "2", &[]).await;
    assert_eq!(rows(&client, GROUP_BY_LABEL).await.unwrap(), answer(GROUP_BY_LABEL).await);
    assert!(mentions(&cluster, "transport=raw") > 0);
}

#[tokio::test]
async fn a_sort_of_more_than_the_limit_comes_in_order() {
    let cluster = cluster("", 2, "--vcores 1").await;
    let sql = "SELECT id, label FROM events WHERE id % 2 = 0 ORDER BY amount, id DESC";
    assert!(rows(&client(&cluster, "2", &[]).await, sql).await.unwrap() == answer(sql).await);
    assert!(cluster.spilled(cluster.last_job().await).await.by_other_operators > LIMIT);
    assert_all_clean(&cluster).await;
}

#[tokio::test]
async fn tpch_is_answered_by_both_planners() {
    let cluster = cluster("", 2, "--vcores 2").await;
    let adaptive = client(&cluster, "3", &[]).await;
    let fixed = client(&cluster, "3", &[("ballista.planner.adaptive.enabled", "false")]).await;
    for number in 1..=22 {
        let (sql, client) = (tpch::query(number), if number % 3 == 0 { &fixed } else { &adaptive });
        assert_eq!(rows(client, &sql).await.unwrap(), answer(&sql).await, "query {number}");
    }
    assert_all_clean(&cluster).await;
}

/// Ballista looks for the nodes of this plan by their types, under the node that tethers it.
#[tokio::test]
async fn a_window_that_is_split_by_range_is_answered() {
    let cluster = cluster("", 2, "--vcores 2").await;
    let client =
        client(&cluster, "4", &[("ballista.planner.parallel_window.enabled", "true")]).await;
    for frame in ["RANGE BETWEEN 5 PRECEDING AND CURRENT ROW", "ROWS UNBOUNDED PRECEDING"] {
        let sql = format!(
            "SELECT o_orderkey, sum(o_custkey) OVER (ORDER BY o_orderkey {frame}) \
             FROM orders ORDER BY 1"
        );
        assert!(rows(&client, &sql).await.unwrap() == answer(&sql).await, "{frame}");
    }
    assert!(mentions(&cluster, "RuntimeStatsExec") > 0);
    assert_all_clean(&cluster).await;
}

#[tokio::test]
async fn our_executor_and_a_stock_one_merge_each_other_s_states() {
    let mut cluster = cluster("", 1, "--vcores 1").await;
    let mut stock = stock::executor();
    stock.env("RUST_LOG", "info,ballista_executor::execution_engine=debug");
    cluster.add(stock, "--vcores 1").await;

    // Some of these run on the engine's own functions, and the others on DataFusion's accumulators.
    let sql = "SELECT l_partkey, count(*), sum(l_quantity), avg(l_extendedprice), min(l_comment), \
               max(l_shipdate), count(DISTINCT l_suppkey), round(stddev(l_linenumber), 6), \
               median(l_orderkey), bit_xor(l_orderkey), array_agg(l_orderkey ORDER BY l_orderkey) \
               FROM lineitem GROUP BY 1 ORDER BY 1";
    assert_eq!(rows(&client(&cluster, "4", &[]).await, sql).await.unwrap(), answer(sql).await);

    let [ours, stock] = [0, 1].map(|at| cluster.executors[at].process.log());
    for mode in ["Partial", "FinalPartitioned"] {
        assert!(ours.contains(&format!("MemctxAggregateExec: mode={mode},")), "{mode}");
        assert!(stock.contains(&format!(" AggregateExec: mode={mode},")), "{mode}");
    }
    assert_clean(&cluster.executors[0]).await;
}

#[tokio::test]
async fn tasks_that_do_not_fit_together_wait_or_are_run_again() {
    crowd_one_executor("push-staged").await;
    crowd_one_executor("pull-staged").await;
}

async fn crowd_one_executor(policy: &str) {
    let options = format!("--vcores 4 --task-scheduling-policy {policy}");
    let cluster = cluster(&format!("--scheduler-policy {policy}"), 1, &options).await;
    let client = client(&cluster, "1", &[]).await;
    // A hash join cannot spill, and the table of this one takes over half of what jobs may have.
    let sql = "SELECT count(*), max(a.label), max(b.amount) FROM events b \
               JOIN (SELECT id, label FROM events WHERE id < 26000) a ON a.id = b.id % 30000";

    let mut has_waited = false;
    let watch = async {
        loop {
            has_waited |= cluster.executors[0].process.get("/memory").await.contains("wait");
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let results = tokio::select! {
        results = try_join_all([sql; 4].map(|sql| rows(&client, sql))) => results.unwrap(),
        never = watch => never,
    };
    assert_eq!(results, vec![answer(sql).await; 4]);
    assert!(has_waited);
    assert!(mentions(&cluster, "gives way") > 0);
    assert_all_clean(&cluster).await;
    // Each job has one task and one file. Those of the tasks that gave way have been removed.
    assert_eq!(files_under(&cluster.executors[0].work_dir).len(), 4);
}

#[tokio::test]
async fn a_job_writes_its_result_once() {
    let cluster = cluster("", 2, "--vcores 2").await;
    let folder = tempfile::tempdir().unwrap();
    let sql = "SELECT l_partkey, count(*) AS n FROM lineitem GROUP BY 1";
    let copy = format!("COPY ({sql}) TO '{}/' STORED AS PARQUET", folder.path().display());
    let client = client(&cluster, "4", &[]).await;
    rows(&client, &copy).await.unwrap();

    let written = format!(
        "CREATE EXTERNAL TABLE written STORED AS PARQUET LOCATION '{}/'",
        folder.path().display()
    );
    client.sql(&written).await.unwrap();
    let read_back = rows(&client, "SELECT * FROM written ORDER BY 1").await.unwrap();
    assert_eq!(read_back, answer(&format!("{sql} ORDER BY 1")).await);
    assert_all_clean(&cluster).await;
}
