//! Eight queries under one limit, at once and in turn, at scale factor 0.1.

use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use futures::future::join_all;

use crate::engines::{Engine, count_rows, tpch_tables};
use crate::{MIB, PARTITIONS, tpch};

const ROUNDS: usize = 6;

fn queries() -> Vec<String> {
    let own = [
        "SELECT * FROM lineitem ORDER BY l_extendedprice",
        "SELECT * FROM orders ORDER BY o_totalprice, o_orderkey",
        "SELECT o_comment, l_quantity FROM orders JOIN lineitem ON o_orderkey = l_orderkey",
        "SELECT l_comment, count(*) FROM lineitem GROUP BY 1",
        "SELECT l_partkey, l_suppkey, sum(l_quantity) FROM lineitem GROUP BY 1, 2 ORDER BY 3",
    ];
    own.map(String::from).into_iter().chain([3, 10, 13].map(tpch::query)).collect()
}

pub async fn run() {
    let (tables, queries) = (tpch_tables(0.1), queries());
    println!("\nEight queries in 32 MiB, {ROUNDS} rounds\n");
    println!(
        "| Engine | In turn: failed | Seconds | At once: failed | Seconds |\n|---|--:|--:|--:|--:|"
    );
    for engine in Engine::ALL {
        let session = engine.session(&tables, 32 * MIB, PARTITIONS);
        let (mut failed, mut times) = ([0; 2], [Duration::ZERO; 2]);
        for _ in 0..ROUNDS {
            for (way, at_once) in [1, queries.len()].into_iter().enumerate() {
                let start = Instant::now();
                for some in queries.chunks(at_once) {
                    failed[way] += failures(&session, some).await;
                }
                times[way] += start.elapsed();
            }
        }
        let [in_turn, at_once] = times.map(|time| time.as_secs_f64());
        println!("| {engine:?} | {} | {in_turn:.2} | {} | {at_once:.2} |", failed[0], failed[1]);
    }
}

/// Runs each query in a task of its own, and returns how many failed.
async fn failures(session: &SessionContext, queries: &[String]) -> usize {
    let tasks = queries.iter().map(|sql| {
        let (session, sql) = (session.clone(), sql.clone());
        tokio::spawn(async move { count_rows(&session, &sql).await })
    });
    join_all(tasks).await.into_iter().filter(|outcome| outcome.as_ref().unwrap().is_err()).count()
}
