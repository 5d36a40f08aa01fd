//! TPC-H's tables and queries, for the tests and the benchmarks. Both come from `tpchgen`.

use std::fmt::{Display, Write};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::csv::ReaderBuilder;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::datasource::MemTable;
use tpchgen::csv;
use tpchgen::distribution::Distributions;
use tpchgen::generators::*;
use tpchgen::text::TextPool;

/// The default pool of comment text is 300 MB.
static TEXT: LazyLock<TextPool> =
    LazyLock::new(|| TextPool::new(4 << 20, Distributions::static_default()));

/// The values that the specification gives for checking the answers.
const PARAMETERS: [&str; 22] = [
    "90",
    "15|BRASS|EUROPE",
    "BUILDING|1995-03-15",
    "1993-07-01",
    "ASIA|1994-01-01",
    "1994-01-01|0.06|24",
    "FRANCE|GERMANY",
    "BRAZIL|AMERICA|ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY|0.0001",
    "MAIL|SHIP|1994-01-01",
    "special|requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9",
    "Brand#23|MED BOX",
    "300",
    "Brand#12|Brand#23|Brand#34|1|10|20",
    "forest|1994-01-01|CANADA",
    "SAUDI ARABIA",
    "13|31|23|29|30|18|17",
];

/// The query with this number, from 1 to 22, as one statement.
pub fn query(number: usize) -> String {
    let mut sql = tpchgen::q_and_a::queries::query(number as i32).unwrap().replace("(3)", "");
    // The last comes first, since ":1" is the start of ":10".
    for (at, value) in Vec::from_iter(PARAMETERS[number - 1].split('|')).iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", at + 1), value);
    }
    match Vec::from_iter(sql.replace(":s", "").split(';'))[..] {
        [view, select, _drop, _] => {
            let (name, body) = view.split_once(" as").unwrap();
            format!("{} as ({body}) {select}", name.replace("create view", "with"))
        }
        _ => sql,
    }
}

pub const TABLES: [&str; 8] =
    ["region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem"];

/// The rows of one table, in batches of `batch_rows`.
pub fn batches(table: &str, scale: f64, batch_rows: usize) -> Vec<RecordBatch> {
    generate(table, scale, batch_rows).collect()
}

/// As [`batches`], one at a time.
pub fn generate(
    table: &str,
    scale: f64,
    batch_rows: usize,
) -> Box<dyn Iterator<Item = RecordBatch>> {
    let (distributions, text) = (Distributions::static_default(), &*TEXT);
    macro_rules! rows {
        ($csv:ident, $generator:ident $(, $scale:expr)?) => {{
            let generator =
                $generator::new_with_distributions_and_text_pool($($scale, 1, 1,)? distributions, text);
            parse(csv::$csv::header(), generator.iter(), batch_rows)
        }};
    }
    match table {
        "region" => rows!(RegionCsv, RegionGenerator),
        "nation" => rows!(NationCsv, NationGenerator),
        "supplier" => rows!(SupplierCsv, SupplierGenerator, scale),
        "customer" => rows!(CustomerCsv, CustomerGenerator, scale),
        "part" => rows!(PartCsv, PartGenerator, scale),
        "orders" => rows!(OrderCsv, OrderGenerator, scale),
        "lineitem" => rows!(LineItemCsv, LineItemGenerator, scale),
        _ => {
            let generator = PartSuppGenerator::new_with_text_pool(scale, 1, 1, text);
            parse(csv::PartSuppCsv::header(), generator.iter(), batch_rows)
        }
    }
}

/// Deals `batches` out to the partitions of a table.
pub fn table(batches: &[RecordBatch], partitions: usize) -> Arc<MemTable> {
    let partition = |first| batches.iter().skip(first).step_by(partitions).cloned().collect();
    Arc::new(
        MemTable::try_new(batches[0].schema(), (0..partitions).map(partition).collect()).unwrap(),
    )
}

fn parse(
    header: &str,
    mut rows: impl Iterator<Item = impl Display> + 'static,
    batch_rows: usize,
) -> Box<dyn Iterator<Item = RecordBatch>> {
    let fields = header.split(',').map(|name| Field::new(name, data_type(name), false));
    let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
    let next_batch = move || {
        let mut text = String::new();
        for row in rows.by_ref().take(batch_rows) {
            write!(text, "{row}").unwrap();
            // A row ends with a delimiter.
            text.replace_range(text.len() - 1.., "\n");
        }
        let reader = ReaderBuilder::new(Arc::clone(&schema)).with_delimiter(b'|');
        reader.with_batch_size(batch_rows).build(text.as_bytes()).unwrap().next()
    };
    Box::new(std::iter::from_fn(next_batch).map(Result::unwrap))
}

fn data_type(column: &str) -> DataType {
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| column.ends_with(ending));
    if ends_with(&["key"]) {
        DataType::Int64
    } else if ends_with(&["size", "qty", "linenumber", "shippriority"]) {
        DataType::Int32
    } else if ends_with(&["price", "acctbal", "cost", "quantity", "discount", "tax"]) {
        DataType::Decimal128(15, 2)
    } else if ends_with(&["date"]) {
        DataType::Date32
    } else {
        DataType::Utf8
    }
}
