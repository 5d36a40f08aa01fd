//! The CPU time of `GROUP BY` queries, with little memory and with plenty.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Float64Array, Int32Array, RecordBatch, StringArray, UInt32Array,
};
use datafusion::arrow::compute::{concat_batches, take_record_batch};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::engines::{Engine, Tables, Timing, time_each};
use crate::{BATCH_ROWS, MIB, PARTITIONS, tpch};

/// How many of the engines, which come first, are stock DataFusion.
const STOCK: usize = 2;

/// The keys and the aggregates of queries on `lineitem`.
const SPILLING: [(&str, &str); 5] = [
    ("l_partkey", "sum(l_quantity), count(*)"),
    ("l_partkey, l_suppkey", "sum(l_quantity)"),
    ("l_orderkey", "sum(l_extendedprice), max(l_shipdate)"),
    ("l_comment", "count(*)"),
    ("l_orderkey, l_linenumber", "avg(l_discount)"),
];

const DB_BENCHMARK: [(&str, &str, &str); 7] = [
    ("q1", "id1", "sum(v1)"),
    ("q2", "id1, id2", "sum(v1)"),
    ("q3", "id3", "sum(v1), avg(v3)"),
    ("q4", "id4", "avg(v1), avg(v2), avg(v3)"),
    ("q5", "id6", "sum(v1), sum(v2), sum(v3)"),
    ("q7", "id3", "max(v1) - min(v2)"),
    ("q10", "id1, id2, id3, id4, id5, id6", "sum(v3), count(*)"),
];

pub async fn spilling() {
    let tables = vec![(
        "t",
        tpch::table(&shuffled(&tpch::batches("lineitem", 1.0, BATCH_ROWS)), PARTITIONS),
    )];
    for mib in [16, 4] {
        print_header(&format!("`lineitem` in random order, in {mib} MiB"));
        for (keys, aggregates) in SPILLING {
            let sql = format!("SELECT {keys}, {aggregates} FROM t GROUP BY {keys}");
            print_row(keys, &compare(&tables, &sql, mib * MIB, PARTITIONS, 3).await);
        }
    }
}

pub async fn db_benchmark() {
    let mut random = SmallRng::seed_from_u64(1);
    let batches =
        Vec::from_iter((0..10_000_000 / BATCH_ROWS).map(|_| db_benchmark_batch(&mut random)));
    for partitions in [1, PARTITIONS] {
        print_header(&format!("db-benchmark with ample memory, on {partitions} partitions"));
        let (tables, mut products) = (vec![("t", tpch::table(&batches, partitions))], [1.0; 2]);
        for (name, keys, aggregates) in DB_BENCHMARK {
            let sql = format!("SELECT {keys}, {aggregates} FROM t GROUP BY {keys}");
            let timings = compare(&tables, &sql, 16 << 30, partitions, 5).await;
            print_row(name, &timings);
            products =
                [0, 1].map(|at| products[at] * ratio(&timings, STOCK + at).expect("all finish"));
        }
        let [rule, session] = products.map(|product| product.powf(1.0 / DB_BENCHMARK.len() as f64));
        println!("| Geometric mean | | | {rule:.2}x | {session:.2}x |");
    }
}

async fn compare(
    tables: &Tables,
    sql: &str,
    limit: usize,
    partitions: usize,
    rounds: usize,
) -> Vec<Timing> {
    time_each(&Engine::ALL.map(|engine| engine.session(tables, limit, partitions)), sql, rounds)
        .await
}

/// The time of the engine numbered `at`, over the better of the two stock ones.
fn ratio(timings: &[Timing], at: usize) -> Option<f64> {
    let stock = timings[..STOCK].iter().filter_map(|timing| timing.best).min()?;
    Some(timings[at].best?.div_duration_f64(stock))
}

fn print_header(title: &str) {
    println!(
        "\n{title}, CPU seconds\n\n| Query | Greedy | Fair | Rule | Session |\n|---|--:|--:|--:|--:|"
    );
}

fn print_row(name: &str, timings: &[Timing]) {
    print!("| {name} |");
    for (at, timing) in timings.iter().enumerate() {
        let Some(best) = timing.best else {
            print!(" fails |");
            continue;
        };
        print!(" {:.3}", best.as_secs_f64());
        ratio(timings, at).filter(|_| at >= STOCK).inspect(|ratio| print!(" ({ratio:.2}x)"));
        if timing.failures > 0 {
            print!(", {} failed", timing.failures);
        }
        print!(" |");
    }
    println!();
}

fn shuffled(batches: &[RecordBatch]) -> Vec<RecordBatch> {
    let all = concat_batches(&batches[0].schema(), batches).unwrap();
    let mut order = Vec::from_iter(0..all.num_rows() as u32);
    order.shuffle(&mut SmallRng::seed_from_u64(1));
    let batch = |rows: &[u32]| take_record_batch(&all, &UInt32Array::from(rows.to_vec())).unwrap();
    order.chunks(BATCH_ROWS).map(batch).collect()
}

fn db_benchmark_batch(random: &mut SmallRng) -> RecordBatch {
    let mut numbers =
        |most| Int32Array::from_iter_values((0..BATCH_ROWS).map(|_| random.random_range(1..=most)));
    let text = |numbers: Int32Array, digits: usize| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(
            numbers.values().iter().map(|id| format!("id{id:0digits$}")),
        ))
    };
    let floats: Float64Array = numbers(99_999_999).unary(|millionths| f64::from(millionths) / 1e6);
    RecordBatch::try_from_iter([
        ("id1", text(numbers(100), 3)),
        ("id2", text(numbers(100), 3)),
        ("id3", text(numbers(100_000), 10)),
        ("id4", Arc::new(numbers(100))),
        ("id5", Arc::new(numbers(100))),
        ("id6", Arc::new(numbers(100_000))),
        ("v1", Arc::new(numbers(5))),
        ("v2", Arc::new(numbers(15))),
        ("v3", Arc::new(floats)),
    ])
    .unwrap()
}
