//! `AggregateRule` and its operator: which nodes it takes, and how it behaves as one of
//! DataFusion's.

use std::sync::Arc;
use std::task::Poll;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Accumulator, Volatility, create_udaf};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt};
use memctx::{Account, Limit};
use memctx_datafusion::AggregateRule;

use crate::answers::assert_same;
use crate::support::{Ran, exhausted, lineitem, nodes, plan, run, run_plan, stock, with_rule};
use crate::{MIB, pool_over};

const OURS: &str = "MemctxAggregateExec";

/// Nearly every row is a group.
const MANY_GROUPS: &str =
    "SELECT l_comment, l_partkey, sum(l_quantity) FROM lineitem GROUP BY 1, 2";

fn with_lineitem(session: SessionContext) -> SessionContext {
    session.register_table("lineitem", lineitem()).unwrap();
    session
}

fn limited(bytes: usize) -> RuntimeEnvBuilder {
    RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0)
}

fn on(account: &Account) -> SessionContext {
    with_lineitem(with_rule(RuntimeEnvBuilder::new().with_memory_pool(pool_over(account)), 1))
}

/// Runs `sql` with the rule and without, and checks that the answers agree.
async fn agreeing(ours: SessionContext, stock: SessionContext, sql: &str) -> Ran {
    let (found, expected) = (run(&ours, sql).await.unwrap(), run(&stock, sql).await.unwrap());
    assert_same(&found, &expected, 1, sql);
    found
}

/// Puts a `PartialReduce` above the partial aggregation, and gives our operator the stages whose
/// bit is set in `ours`, counting from the first.
fn mixed(plan: Arc<dyn ExecutionPlan>, ours: u8) -> Arc<dyn ExecutionPlan> {
    let replace = |node: Arc<dyn ExecutionPlan>, stage: u8| {
        if ours >> stage & 1 == 0 {
            return node;
        }
        // The rule would also replace the stages below, so they are put back afterwards.
        let input = Arc::clone(node.children()[0]);
        let replaced = AggregateRule::new().optimize(node, &Default::default()).unwrap();
        #[expect(deprecated)]
        replaced.with_new_children(vec![input]).unwrap()
    };
    let mixed = plan.transform_up(|node| {
        let Some(stage) = node.downcast_ref::<AggregateExec>() else {
            return Ok(Transformed::no(node));
        };
        if *stage.mode() != AggregateMode::Partial {
            return Ok(Transformed::yes(replace(node, 2)));
        }
        let reduce = AggregateExec::try_new(
            AggregateMode::PartialReduce,
            stage.group_expr().as_final(),
            stage.aggr_expr().to_vec(),
            vec![None; stage.aggr_expr().len()],
            replace(Arc::clone(&node), 0),
            stage.input_schema(),
        )?;
        Ok(Transformed::yes(replace(Arc::new(reduce), 1)))
    });
    mixed.unwrap().data
}

#[tokio::test]
async fn its_states_and_the_stock_operators_feed_each_other_in_every_order() {
    let sql = "SELECT k, count(v), sum(v), avg(v), avg(CAST(v + 1 AS DECIMAL(9, 2))), min(t), stddev(v), \
        count(DISTINCT v), count(DISTINCT t), array_agg(v) FILTER (WHERE v > 5), median(v), \
        length(string_agg(t, '-')) FROM (SELECT value % 70 AS k, v, CAST(v AS VARCHAR) AS t FROM \
        (SELECT value, CASE WHEN value % 7 > 0 THEN value % 11 END AS v FROM range(5000))) GROUP BY k";
    let session = stock(3);
    let expected = run(&session, sql).await.unwrap();
    for ours in 1..8 {
        let found =
            run_plan(&session, mixed(plan(&session, sql).await.unwrap(), ours)).await.unwrap();
        assert_eq!(nodes(&found.plan, OURS).len(), ours.count_ones() as usize);
        assert_same(&found, &expected, 1, &format!("stages {ours:03b}"));
    }
}

#[tokio::test]
async fn it_takes_each_mode_that_the_planner_makes() {
    let twice = "SELECT k, max(n) FROM (SELECT value % 9 AS k, sum(value) AS n FROM range(9000) GROUP BY 1) GROUP BY 1";
    for (partitions, repartitions, mode) in [
        (1, true, "Single"),
        (2, true, "SinglePartitioned"),
        (2, true, "FinalPartitioned"),
        (2, false, "Final"),
    ] {
        let ours = with_rule(limited(8 * MIB), partitions);
        let setting = format!("SET datafusion.optimizer.repartition_aggregations = {repartitions}");
        ours.sql(&setting).await.unwrap();
        let explained =
            ours.sql(&format!("EXPLAIN {twice}")).await.unwrap().to_string().await.unwrap();
        assert!(explained.contains(&format!("{OURS}: mode={mode},")), "{explained}");
        agreeing(ours, stock(partitions), twice).await;
    }
}

#[tokio::test]
async fn it_leaves_alone_what_it_cannot_better() {
    let session = with_lineitem(with_rule(RuntimeEnvBuilder::new(), 1));
    for sql in [
        "SELECT sum(l_quantity) FROM lineitem",
        "SELECT value, count(*) FROM range(100) GROUP BY 1",
        "SELECT l_partkey, max(l_orderkey) AS m FROM lineitem GROUP BY 1 ORDER BY m DESC LIMIT 3",
        "SELECT DISTINCT l_partkey FROM lineitem LIMIT 3",
    ] {
        let plan = plan(&session, sql).await.unwrap();
        assert_eq!([OURS, "AggregateExec"].map(|name| nodes(&plan, name).len()), [0, 1], "{sql}");
    }
}

/// The greatest value, which fails for a negative one.
#[derive(Debug, Default)]
struct Greatest(i64);

impl Accumulator for Greatest {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in values[0].as_primitive::<Int64Type>().iter().flatten() {
            if value < 0 {
                return plan_err!("a negative value");
            }
            self.0 = self.0.max(value);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

#[tokio::test]
async fn a_users_aggregate_spills_keeps_its_errors_and_may_have_the_name_of_a_built_in_one() {
    let sessions = [with_rule(limited(2 * MIB), 2), stock(2)];
    for session in &sessions {
        let (of, start) = (
            DataType::Int64,
            Arc::new(|_: datafusion::logical_expr::function::AccumulatorArgs| {
                Ok(Box::new(Greatest::default()) as _)
            }),
        );
        let states = Arc::new(vec![of.clone()]);
        session.register_udaf(create_udaf(
            "min",
            vec![of.clone()],
            of.into(),
            Volatility::Immutable,
            start,
            states,
        ));
    }
    let [ours, stock] = sessions;
    let error =
        run(&ours, "SELECT min(5 - value) FROM range(9) GROUP BY value % 2").await.unwrap_err();
    assert!(matches!(error.find_root(), DataFusionError::Plan(why) if why == "a negative value"));

    let sql = "SELECT value % 40000, min(value) FROM range(80000) GROUP BY 1";
    assert!(agreeing(ours, stock, sql).await.metric(OURS, "spill_count") > 0);
}

#[tokio::test]
async fn overflow_nans_and_empty_input_come_out_as_in_datafusion() {
    for sql in [
        "SELECT value % 2, sum(9223372036854775807 - value) FROM range(9) GROUP BY 1",
        "SELECT k, count(*), sum(k), median(k) FROM (SELECT value % 3 AS k FROM range(9) WHERE value % 2 = 2) \
            GROUP BY GROUPING SETS ((k), (), ())",
        "SELECT value % 2, min(x), max(x), min(CAST(x + 1 AS REAL)), max(-1.5 - value) FROM (SELECT value, \
            CASE value WHEN 2 THEN nan WHEN 3 THEN -nan ELSE value - 5.5 END AS x FROM \
            (SELECT value, CAST('NaN' AS DOUBLE) AS nan FROM range(9))) GROUP BY 1",
        "SELECT CASE value % 3 WHEN 0 THEN nan WHEN 1 THEN -nan ELSE 0.0 * (value - 4) END, count(*) \
            FROM (SELECT value, CAST('NaN' AS DOUBLE) AS nan FROM range(10)) GROUP BY 1",
        "SELECT arrow_cast(value % 100, 'Dictionary(Int8, Int64)'), count(*) FROM range(5000) GROUP BY 1",
    ] {
        // In DataFusion 55, the least of values with a NaN among them depends on their order.
        if sql.contains("min(x)") && datafusion::DATAFUSION_VERSION.starts_with("55.") {
            continue;
        }
        for partitions in [1, 3] {
            let found =
                agreeing(with_rule(limited(2 * MIB), partitions), stock(partitions), sql).await;
            assert!(found.rows() >= 2 && !nodes(&found.plan, OURS).is_empty(), "{sql}");
        }
    }
    let sql = format!(
        "SELECT avg(CAST('{}' AS DECIMAL(76, 0))) FROM range(4) GROUP BY value % 2",
        "9".repeat(75)
    );
    let (ours, stock) = (with_rule(limited(2 * MIB), 1), stock(1));
    let (found, expected) =
        (run(&ours, &sql).await.unwrap_err(), run(&stock, &sql).await.unwrap_err());
    assert_eq!(found.find_root().to_string(), expected.find_root().to_string());
}

#[tokio::test]
async fn an_argument_is_not_computed_for_rows_that_its_filter_leaves_out() {
    let sql = "SELECT sum(12 / value) FILTER (WHERE value > 0) FROM range(5) GROUP BY value / 9";
    let found = run(&with_rule(limited(2 * MIB), 1), sql).await.unwrap();
    assert_eq!(found.batches[0].column(0).as_primitive::<Int64Type>().values(), &[25]);
}

#[tokio::test]
async fn a_key_may_be_larger_than_the_operators_usual_share() {
    let keys = (0..12).map(|row| (row % 3).to_string().repeat(MIB));
    let keys: ArrayRef = Arc::new(datafusion::arrow::array::StringArray::from_iter_values(keys));
    let batch = RecordBatch::try_from_iter([("k", keys)]).unwrap();
    let sessions = [with_rule(limited(16 * MIB), 4), stock(4)];
    for session in &sessions {
        session.register_table("t", crate::tpch::table(&vec![batch.clone(); 4], 4)).unwrap();
    }
    let [ours, stock] = sessions;
    assert_eq!(agreeing(ours, stock, "SELECT k, count(*) FROM t GROUP BY k").await.rows(), 3);
}

#[tokio::test]
async fn explain_analyze_shows_the_usual_metrics() {
    let session = with_lineitem(with_rule(limited(2 * MIB), 1));
    let explained = session.sql(&format!("EXPLAIN ANALYZE {MANY_GROUPS}")).await.unwrap();
    let explained = explained.to_string().await.unwrap();
    let line = explained.lines().find(|line| line.contains(OURS)).unwrap();
    for metric in
        ["output_rows", "elapsed_compute", "spill_count", "spilled_bytes", "peak_mem_used"]
    {
        let value = line.split_once(&format!("{metric}=")).expect(line).1;
        assert!(value.starts_with(|digit| ('1'..='9').contains(&digit)), "{metric} in {line}");
    }
}

#[tokio::test]
async fn it_keeps_to_the_disk_managers_limit_and_leaves_nothing_behind() {
    let session =
        with_lineitem(with_rule(limited(2 * MIB).with_max_temp_directory_size(MIB as u64), 1));
    let error = run(&session, MANY_GROUPS).await.unwrap_err().to_string();
    assert!(error.contains("max_temp_directory_size"), "{error}");
    let runtime = session.runtime_env();
    assert_eq!((runtime.memory_pool.reserved(), runtime.disk_manager.used_disk_space()), (0, 0));
}

#[tokio::test]
async fn with_no_disk_it_finishes_what_fits() {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let session = |bytes| {
        with_lineitem(with_rule(limited(bytes).with_disk_manager_builder(no_disk.clone()), 1))
    };
    let found = agreeing(session(32 * MIB), with_lineitem(stock(1)), MANY_GROUPS).await;
    assert_eq!(found.metric(OURS, "output_rows"), found.rows());
    exhausted(&run(&session(2 * MIB), MANY_GROUPS).await.unwrap_err());
}

#[tokio::test]
async fn it_yields_to_the_runtime_and_frees_everything_when_cancelled() {
    let query = Account::new("query", Limit::hard(2 * MIB));
    let session = on(&query);
    let mut batches = session.sql(MANY_GROUPS).await.unwrap().execute_stream().await.unwrap();
    let disk = Arc::clone(&session.runtime_env().disk_manager);
    while disk.used_disk_space() == 0 {
        assert!(matches!(futures::poll!(batches.next()), Poll::Pending));
        tokio::task::yield_now().await;
    }
    assert!(query.used() > 0);
    drop(batches);
    assert_eq!((query.used(), disk.spilling_progress().active_files_count), (0, 0));
    assert!(query.peak() <= 2 * MIB);
}

#[tokio::test]
async fn a_paused_aggregation_is_spilled_for_an_operator_that_cannot_spill() {
    let query = Account::new("query", Limit::hard(32 * MIB));
    let mut batches = on(&query).sql(MANY_GROUPS).await.unwrap().execute_stream().await.unwrap();
    let first = batches.try_next().await.unwrap().unwrap().num_rows();
    assert!(query.used() > 4 * MIB);

    let join = MemoryConsumer::new("join").register(&pool_over(&query));
    join.try_grow(30 * MIB).unwrap();
    let rows =
        batches.try_fold(first, async |rows, batch| Ok(rows + batch.num_rows())).await.unwrap();
    assert_eq!(rows, run(&with_lineitem(stock(1)), MANY_GROUPS).await.unwrap().rows());
}

#[tokio::test]
async fn it_waits_for_memory_that_others_hold_and_names_them_if_they_keep_it() {
    let query = Account::new("query", Limit::hard(2 * MIB));
    let (session, sql) = (on(&query), "SELECT value % 9, count(*) FROM range(99) GROUP BY 1");
    let held = query.child("neighbour", Limit::NONE).reserve(2 * MIB).unwrap();
    assert!(exhausted(&run(&session, sql).await.unwrap_err()).contains("neighbour: 2 MiB"));

    let refusals = query.refusals();
    let release = async {
        crate::support::eventually("it is refused", || query.refusals() > refusals).await;
        drop(held);
    };
    assert_eq!(tokio::join!(run(&session, sql), release).0.unwrap().rows(), 9);
}

#[tokio::test]
async fn a_group_that_cannot_fit_is_an_error_for_lack_of_memory() {
    let sql = "SELECT array_agg(l_comment) FROM lineitem GROUP BY l_partkey < 0";
    let error = run(&on(&Account::new("query", Limit::hard(2 * MIB))), sql).await.unwrap_err();
    assert!(exhausted(&error).contains("one group"), "{error}");
}

#[tokio::test]
async fn rows_that_are_not_reduced_bypass_the_first_stage_and_then_are_tried_again() {
    // The first 100,000 rows each have a key of their own, and the rest share a few.
    let sql = "SELECT k % 100, count(*), sum(n), sum(total), min(least), sum(mean) FROM (SELECT k, count(v) AS n, \
        sum(v) FILTER (WHERE v > 2) AS total, min(v * 0.5) AS least, avg(v) AS mean FROM (SELECT CASE WHEN value < 100000 \
        THEN value * 1009 ELSE value % 5 END AS k, nullif(value % 7, 0) AS v FROM range(1000000)) GROUP BY k) GROUP BY 1";
    let found = agreeing(with_rule(limited(2 * MIB), 2), stock(2), sql).await;
    let first_stage = nodes(&found.plan, OURS).pop().unwrap().metrics().unwrap();
    assert!((100_000..700_000).contains(&first_stage.output_rows().unwrap()));
}
