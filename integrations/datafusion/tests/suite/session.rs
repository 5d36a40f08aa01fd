//! Queries in a session: their admission, and who gives way when they starve each other.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use memctx::{Account, Limit};
use tokio::task::JoinHandle;

use crate::MIB;
use crate::scripted::{Script, Step::*};
use crate::support::{JOIN, Ran, eventually, exhausted, lineitem, nodes, run, state, stock};

const ROOT: &str = "MemctxQueryExec";

fn session_under(mib: usize) -> (Account, SessionContext) {
    let server = Account::new("server", Limit::hard(mib * MIB));
    let session = memctx_datafusion::session_from(&server, state(2));
    session.register_table("lineitem", lineitem()).unwrap();
    (server, session)
}

fn spawn(session: &SessionContext, sql: &str) -> JoinHandle<Result<Ran>> {
    let (session, sql) = (session.clone(), sql.to_owned());
    tokio::spawn(async move { run(&session, &sql).await })
}

/// Starts a query on a table that follows `script`, and waits until it has come to its first pause.
async fn start(server: &Account, script: &Script, sql: &str) -> JoinHandle<Result<Ran>> {
    let session = script.session(server);
    session.sql("CREATE TABLE log (n BIGINT)").await.unwrap();
    let query = spawn(&session, sql);
    eventually("the query pauses", || script.pauses() > 0).await;
    query
}

const READ: &str = "SELECT * FROM range(1)";

#[tokio::test(flavor = "multi_thread")]
async fn a_query_waits_to_be_admitted_and_leaves_the_queue_if_it_is_dropped() {
    let (server, session) = session_under(8);
    let held = server.reserve(8 * MIB).unwrap();
    let waiters = || server.report().to_string().matches("has waited").count();
    let [kept, dropped] =
        [(); 2].map(|()| spawn(&session, "SELECT DISTINCT l_linenumber FROM lineitem"));
    eventually("both wait", || waiters() == 2).await;
    dropped.abort();
    eventually("one waits", || waiters() == 1).await;

    drop(held);
    assert_eq!(kept.await.unwrap().unwrap().rows(), 7);
    eventually("all is released", || server.used() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_makes_do_with_what_is_free_if_the_rest_is_held_outside_any_query() {
    let (server, session) = session_under(8);
    let _cache = server.reserve(6 * MIB).unwrap();
    assert_eq!(
        run(&session, "SELECT DISTINCT l_linenumber FROM lineitem").await.unwrap().rows(),
        7
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_youngest_query_is_stopped_for_an_older_one_and_run_again_with_a_larger_floor() {
    let (server, _) = session_under(16);
    let scripts = [(2, 6), (2, 0), (8, 0)]
        .map(|(first, more)| Script::new([Grow(first), Pause, Grow(more), Row]));
    let mut queries = Vec::new();
    for script in &scripts {
        queries.push(start(&server, script, READ).await);
    }
    for (script, query) in scripts.iter().zip(queries) {
        script.resume();
        let ran = query.await.unwrap().unwrap();
        assert_eq!((ran.rows(), ran.metric(ROOT, "attempts")), (1, script.floors().len()));
    }
    assert_eq!(scripts.each_ref().map(|script| script.floors().len()), [1, 1, 2]);
    assert!(scripts[2].floors()[1] > 8 * MIB);
    assert!(server.peak() <= 16 * MIB);
}

async fn a_younger_query_gives_way_by_itself() {
    let (server, _) = session_under(16);
    let [older, younger] = [0, 6].map(|more| Script::new([Grow(7), Pause, Grow(more), Row]));
    let first = start(&server, &older, READ).await;
    let second = start(&server, &younger, READ).await;
    younger.resume();
    eventually("it is stopped", || younger.running() == 0).await;
    older.resume();
    assert_eq!(first.await.unwrap().unwrap().metric(ROOT, "attempts"), 1);
    let second = second.await.unwrap().unwrap();
    assert_eq!((second.rows(), second.metric(ROOT, "attempts")), (1, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_younger_query_gives_way_by_itself_on_several_threads() {
    a_younger_query_gives_way_by_itself().await;
}

#[tokio::test]
async fn a_younger_query_gives_way_by_itself_on_one_thread() {
    a_younger_query_gives_way_by_itself().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_query_gives_way_to_one_that_has_given_rows_reads_an_unknown_source_or_writes() {
    for (steps, sql, is_repeatable) in [
        (vec![Row, Pause, Grow(10), Row], READ, true),
        (vec![Pause, Grow(10), Row], READ, false),
        (vec![Pause, Grow(10), Row, Row], "INSERT INTO log SELECT * FROM range(1)", true),
    ] {
        let (server, _) = session_under(16);
        let (older, mut younger) = (Script::new([Grow(10), Pause, Row]), Script::new(steps));
        younger.is_repeatable = is_repeatable;
        let first = start(&server, &older, READ).await;
        let second = start(&server, &younger, sql).await;
        younger.resume();
        let second = second.await.unwrap().unwrap();
        older.resume();
        assert_eq!((second.metric(ROOT, "attempts"), younger.floors().len()), (1, 1));
        drop(second);
        assert_eq!(first.await.unwrap().unwrap().metric(ROOT, "attempts"), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_queries_that_have_given_out_rows_the_one_that_is_starved_fails() {
    let (server, _) = session_under(16);
    let [older, younger] =
        [(10, 0), (1, 9)].map(|(first, more)| Script::new([Grow(first), Row, Pause, Grow(more)]));
    let first = start(&server, &older, READ).await;
    let second = start(&server, &younger, READ).await;
    younger.resume();
    assert!(exhausted(&second.await.unwrap().unwrap_err()).contains("script: 10 MiB"));
    older.resume();
    assert_eq!(first.await.unwrap().unwrap().rows(), 1);
    assert_eq!([older.floors().len(), younger.floors().len()], [1, 1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_cannot_fit_alone_fails_at_its_first_attempt_and_names_the_holders() {
    let (server, session) = session_under(4);
    let plan = crate::support::plan(&session, JOIN).await.unwrap();
    let error = crate::support::run_plan(&session, Arc::clone(&plan)).await.unwrap_err();
    assert!(exhausted(&error).split_once("Largest holders:").unwrap().1.contains("HashJoinInput"));
    assert_eq!(Ran { plan, batches: Vec::new() }.metric(ROOT, "attempts"), 1);
    eventually("all is released", || server.used() == 0).await;

    session.sql("SET datafusion.optimizer.prefer_hash_join = false").await.unwrap();
    server.set_limit(Limit::hard(8 * MIB));
    assert_eq!(run(&session, JOIN).await.unwrap().rows(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_limit_setting_limits_each_query_and_keeps_the_accounts() {
    let (server, session) = session_under(64);
    session.sql("SET datafusion.runtime.memory_limit = '2M'").await.unwrap();
    assert!(exhausted(&run(&session, JOIN).await.unwrap_err()).contains("account \"query"));
    assert!((MIB..4 * MIB).contains(&server.peak()));
}

#[tokio::test(flavor = "multi_thread")]
async fn many_queries_at_once_all_give_their_answers() {
    let (server, session) = session_under(24);
    let stock = stock(2);
    stock.register_table("lineitem", lineitem()).unwrap();
    let queries = [
        JOIN,
        "SELECT l_extendedprice, l_comment FROM lineitem ORDER BY 1",
        "SELECT l_comment, count(*) FROM lineitem GROUP BY 1",
    ];
    let running =
        Vec::from_iter(queries.repeat(2).into_iter().map(|sql| (sql, spawn(&session, sql))));
    for (sql, query) in running {
        assert_eq!(query.await.unwrap().unwrap().rows(), run(&stock, sql).await.unwrap().rows());
    }
    eventually("all is released", || server.used() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn views_tables_and_explain_work_as_in_any_session() {
    let (_server, session) = session_under(8);
    let counts = "SELECT l_linenumber, count(*) FROM lineitem GROUP BY 1";
    session.sql(&format!("CREATE TABLE kept AS {counts}")).await.unwrap();
    let view = session.sql(counts).await.unwrap().into_view();
    let scan = view.scan(&session.state(), None, &[], None).await.unwrap();
    assert_eq!(crate::support::run_plan(&session, scan).await.unwrap().rows(), 7);
    session.register_table("v", view).unwrap();

    let both = run(&session, "SELECT * FROM kept UNION ALL SELECT * FROM v").await.unwrap();
    assert_eq!((both.rows(), nodes(&both.plan, ROOT).len()), (14, 1));
    let explained = session.sql(&format!("EXPLAIN ANALYZE {counts}")).await.unwrap();
    assert!(explained.to_string().await.unwrap().contains("output_rows=7,"));
}

#[tokio::test(flavor = "multi_thread")]
async fn results_that_are_not_being_read_do_not_keep_another_query_out() {
    let (_server, session) = session_under(16);
    let mut unread = Vec::new();
    for _ in 0..3 {
        let groups = session.sql("SELECT DISTINCT l_orderkey FROM lineitem").await.unwrap();
        let mut groups = groups.execute_stream().await.unwrap();
        unread.push((groups.try_next().await.unwrap().unwrap().num_rows(), groups));
    }
    for (first, groups) in unread {
        let rows = groups.try_fold(first, async |rows, batch| Ok(rows + batch.num_rows()));
        assert_eq!(rows.await.unwrap(), 45_000);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_partitions_of_a_sort_share_the_memory_for_merging_their_files() {
    let (_server, session) = session_under(6);
    let sorted =
        run(&session, "SELECT * FROM lineitem WHERE l_partkey > 0 ORDER BY l_extendedprice")
            .await
            .unwrap();
    assert!(sorted.rows() > 170_000 && sorted.metric("SortExec", "spill_count") > 8);
}
