//! Random `GROUP BY` queries, with the rule and without. `MEMCTX_SQL_SEEDS` sets how many.

use std::sync::Arc;

use datafusion::DATAFUSION_VERSION;
use datafusion::arrow::array::{
    ArrayRef, BooleanArray, FixedSizeBinaryArray, Int64Array, ListArray, RecordBatch, StringArray,
    StructArray,
};
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::{Field, Float64Type, Int64Type};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::col;
use memctx::{Account, Limit};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::answers::assert_same;
use crate::support::{eventually, nodes, run, state, stock, with_rule};
use crate::{MIB, pool_over, tpch};

/// Each column's name and type. A key is made from whole numbers, which text spells out.
const COLUMNS: &[(&str, &str)] = &[
    ("flag", "Boolean"),
    ("i8", "Int8"),
    ("i32", "Int32"),
    ("i64", "Int64"),
    ("u16", "UInt16"),
    ("u64", "UInt64"),
    ("f16", "Float16"),
    ("f32", "Float32"),
    ("f64", "Float64"),
    ("d32", "Decimal32(9, 2)"),
    ("d64", "Decimal64(12, 2)"),
    ("d128", "Decimal128(20, 3)"),
    ("d256", "Decimal256(50, 3)"),
    ("day", "Date32"),
    ("moment", "Timestamp(Microsecond, Some(\"+01:00\"))"),
    ("span", "Duration(Millisecond)"),
    ("txt", "Utf8"),
    ("large", "LargeUtf8"),
    ("txt_view", "Utf8View"),
    ("bytes", "Binary"),
    ("bytes_view", "BinaryView"),
    ("coded", "Dictionary(Int32, Utf8)"),
    ("coded_number", "Dictionary(UInt16, Int64)"),
];
const OTHER_KEYS: &[&str] = &["fixed", "pair", "items", "nothing", "i64 % 7", "f64 * 0"];

const NUMBERS: &[&str] =
    &["i8", "i32", "i64", "u16", "u64", "f32", "f64", "d32", "d64", "d128", "d256"];
const ORDERED: &[&str] = &[
    "flag", "i32", "u64", "f64", "d128", "d256", "day", "moment", "txt", "txt_view", "bytes",
    "coded",
];
const TEXT: &[&str] = &["txt", "large", "txt_view"];

/// Aggregates, in which `#` is one of the columns that follow.
const AGGREGATES: &[(&str, &[&str])] = &[
    ("count(*)", &[""]),
    ("count(#)", &["i32", "txt_view", "coded", "pair", "nothing"]),
    ("count(DISTINCT #)", &["flag", "i32", "f32", "d128", "txt", "txt_view", "coded", "fixed"]),
    ("sum(#)", NUMBERS),
    ("sum(#)", &["span", "i64 * 4611686018427387"]),
    ("sum(DISTINCT #)", &["i32", "d128"]),
    ("avg(#)", NUMBERS),
    ("avg(#)", &["span", "f64"]),
    ("min(#)", ORDERED),
    ("max(#)", ORDERED),
    ("bool_and(#)", &["flag"]),
    ("bool_or(#)", &["flag"]),
    ("var(#)", &["i32", "f64"]),
    ("var_pop(#)", &["f64"]),
    ("stddev(#)", &["f64"]),
    ("stddev_pop(#)", &["u16"]),
    ("array_agg(#)", &["i32", "flag", "txt", "txt_view", "coded", "pair"]),
    ("length(string_agg(#, '--'))", TEXT),
    ("string_agg(#, ',' ORDER BY id)", TEXT),
    ("first_value(# ORDER BY id)", &["i64", "txt_view", "items"]),
    ("median(#)", &["i64", "f64"]),
    ("bit_xor(#)", &["i32"]),
    ("covar_pop(i32, #)", &["f64"]),
    ("approx_distinct(#)", &["flag"]),
];

fn batch(random: &mut SmallRng, first: i64, rows: usize, keys: i64, nulls: f64) -> RecordBatch {
    let mut numbers = |most: i64| {
        let values =
            Int64Array::from_iter_values((0..rows).map(|_| random.random_range(0..most.min(keys))));
        let is_null = BooleanArray::from_iter((0..rows).map(|_| Some(random.random_bool(nulls))));
        Int64Array::from(nullif(&values, &is_null).unwrap().to_data())
    };
    let mut columns = Vec::new();
    for &(name, data_type) in COLUMNS {
        let source: ArrayRef = match name {
            "flag" => Arc::new(numbers(2)),
            "i8" | "f16" => Arc::new(numbers(200).unary::<_, Int64Type>(|number| number - 100)),
            "f32" | "f64" => {
                Arc::new(numbers(4000).unary::<_, Float64Type>(|it| (it - 2) as f64 / 4.0))
            }
            "day" => cast(&numbers(50_000), &"Int32".parse().unwrap()).unwrap(),
            "txt" | "large" | "txt_view" | "bytes" | "bytes_view" | "coded" => {
                let text = |number: i64| format!("{number}é").repeat(number as usize % 6);
                Arc::new(StringArray::from_iter(numbers(keys).iter().map(|it| it.map(text))))
            }
            _ => Arc::new(numbers(50_000)),
        };
        columns.push((name, cast(&source, &data_type.parse().unwrap()).unwrap()));
    }
    let fixed = numbers(keys);
    let fixed = fixed.iter().map(|number| number.map(i64::to_le_bytes));
    let fixed = FixedSizeBinaryArray::try_from_sparse_iter_with_size(fixed, 8).unwrap();
    let fields = [1, 21].map(|at| Arc::clone(&columns[at].1));
    let fields = ["a", "b"].into_iter().zip(fields).map(|(name, values)| {
        (Arc::new(Field::new(name, values.data_type().clone(), true)), values)
    });
    let lists = numbers(keys);
    let lists = lists.iter().map(|number| number.map(|it| (0..it % 3).map(move |_| Some(it))));
    columns.extend([
        ("id", Arc::new(Int64Array::from_iter_values(first..first + rows as i64)) as ArrayRef),
        ("fixed", Arc::new(fixed)),
        ("pair", Arc::new(StructArray::from(Vec::from_iter(fields)))),
        ("items", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))),
        ("nothing", Arc::new(datafusion::arrow::array::NullArray::new(rows))),
    ]);
    let columns = columns.into_iter().map(|(name, values)| (name, values, true));
    // Arrays that start part of the way into their buffers are the harder case.
    RecordBatch::try_from_iter_with_nullable(columns).unwrap().slice(3, rows - 3)
}

/// A query, and how many keys it has.
fn query(random: &mut SmallRng) -> (String, usize) {
    let all =
        Vec::from_iter(COLUMNS.iter().map(|column| column.0).chain(OTHER_KEYS.iter().copied()));
    let count = random.random_range(1..=3);
    let keys = Vec::from_iter(all.choose_multiple(random, count).copied()).join(", ");
    let mut select = keys.clone();
    for at in 0..random.random_range(0..=4) {
        let (aggregate, columns) = AGGREGATES.choose(random).unwrap();
        let aggregate = aggregate.replace('#', columns.choose(random).unwrap());
        let filters = ["", "", "", " FILTER (WHERE flag)", " FILTER (WHERE i8 > 90)"];
        let filter =
            if aggregate.starts_with("length") { "" } else { filters.choose(random).unwrap() };
        select += &format!(", {aggregate}{filter} AS a{at}");
    }
    let rows =
        ["true", "true", "true", "true", "i32 % 3 = 0", "id % 2 = 2"].choose(random).unwrap();
    let sets = ["", "", "", "", "", "ROLLUP", "CUBE"].choose(random).unwrap();
    let grouping = if sets.is_empty() { keys } else { format!("{sets} ({keys})") };
    (format!("SELECT {select} FROM t WHERE {rows} GROUP BY {grouping}"), count)
}

#[tokio::test(flavor = "multi_thread")]
async fn random_queries_give_the_answers_of_stock_datafusion() {
    let seeds = std::env::var("MEMCTX_SQL_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());

    let random = &mut SmallRng::seed_from_u64(0);
    let tables = [(5, 0.3), (300, 0.0), (1_000_000, 0.0), (1_000_000, 0.1)].map(|(keys, nulls)| {
        let batches = if keys < 1000 { 3 } else { 16 };
        Vec::from_iter((0..batches).map(|at| batch(random, at * 1000, 1000, keys, nulls)))
    });

    let (mut compared, mut spilled) = (0, 0);
    for seed in 0..seeds {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (sql, keys) = query(random);
        let partitions = *[1, 2, 4].choose(random).unwrap();
        let table = tpch::table(tables.choose(random).unwrap(), partitions);
        let table = Arc::new(
            Arc::into_inner(table)
                .unwrap()
                .with_sort_order(vec![vec![col("id").sort(true, false)]]),
        );
        let stock = stock(partitions);
        stock.register_table("t", table.clone()).unwrap();
        let expected = run(&stock, &sql).await;

        // DataFusion's sort, which an ordered aggregate may need, does not start under a small
        // limit.
        let sorts = expected.as_ref().is_ok_and(|ran| !nodes(&ran.plan, "SortExec").is_empty());
        let limit = if sorts { 1024 } else { *[2, 2, 3, 8, 1024].choose(random).unwrap() } * MIB;
        // Under its own pools, the repartition of DataFusion 55 can hang when it spills.
        let first_kind =
            if DATAFUSION_VERSION.starts_with("55.") && partitions > 1 { 2 } else { 0 };
        let (server, kind) =
            (Account::new("server", Limit::hard(limit)), random.random_range(first_kind..4));
        let what = format!("seed {seed}, pool {kind} of {limit}, {partitions} partitions: {sql}");
        let pool: Arc<dyn MemoryPool> = match kind {
            0 => Arc::new(GreedyMemoryPool::new(limit)),
            1 => Arc::new(FairSpillPool::new(limit)),
            _ => pool_over(&server),
        };
        let ours = match kind {
            3 => memctx_datafusion::session_from(&server, state(partitions)),
            _ => {
                with_rule(RuntimeEnvBuilder::new().with_memory_pool(Arc::clone(&pool)), partitions)
            }
        };
        ours.register_table("t", table).unwrap();

        let (found, expected) = match (run(&ours, &sql).await, expected) {
            (Ok(found), Ok(expected)) => (found, expected),
            (Err(found), Err(expected))
                if found.find_root().to_string() == expected.find_root().to_string() =>
            {
                continue;
            }
            // One group must fit in memory, and DataFusion takes much for each value of an ordered
            // list.
            (Err(error), Ok(_))
                if sql.contains("ORDER BY") && error.to_string().contains("one group") =>
            {
                continue;
            }
            (found, expected) => panic!("{what}\n{:?}\n{:?}", found.err(), expected.err()),
        };
        assert!(!nodes(&found.plan, "MemctxAggregateExec").is_empty(), "{what}");
        assert_same(&found, &expected, keys, &what);
        compared += 1;
        spilled += u64::from(found.metric("MemctxAggregateExec", "spill_count") > 0);
        eventually("all is released", || pool.reserved() == 0).await;
        assert_eq!(ours.runtime_env().disk_manager.used_disk_space(), 0, "{what}");
    }

    assert!(compared >= seeds * 9 / 10 && spilled >= seeds / 30, "{compared}, {spilled}");
}
