//! The heart of TPC-H query 18: `sum(l_quantity)` by `l_orderkey`.

use std::io::Write;

use memctx::aggregate::{
    Stats,
    columns::{Column, Function, GroupBy, Type},
};
use tpchgen::{distribution::Distributions, generators::LineItemGenerator, text::TextPool};

use super::{
    args::{BATCH_ROWS, Result},
    messages::tell,
};

/// How many of the largest orders are printed.
const SHOWN: usize = 10;

pub fn run(limit: usize, mut out: impl Write) -> Result<Stats> {
    let query = GroupBy::new([Type::I64, Type::I64]).key(0).aggregate(Function::sum(1));
    let mut aggregator = query.builder().limit(limit).build()?;

    tell(format_args!("sum(l_quantity) by l_orderkey over TPC-H lineitem, scale factor 1"));
    // The default pool of text takes 300 MB, and only the comments, unused here, depend on it.
    let distributions = Distributions::static_default();
    let text = TextPool::new(64 << 10, distributions);
    let lineitem =
        LineItemGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, distributions, &text);
    let mut rows = lineitem.iter().map(|item| (item.l_orderkey, item.l_quantity)).peekable();
    while rows.peek().is_some() {
        let (orders, quantities): (Vec<_>, Vec<_>) = rows.by_ref().take(BATCH_ROWS).unzip();
        aggregator.push(&[Column::new(&orders), Column::new(&quantities)])?;
    }

    let mut groups = aggregator.finish();
    let mut largest = Vec::new();
    while let Some(batch) = groups.next_batch(BATCH_ROWS)? {
        let [orders, sums] = batch.columns() else { unreachable!("there is a key and a sum") };
        let [orders, sums] =
            [orders, sums].map(|array| array.as_column().as_slice::<i64>().expect("both are I64"));
        for (&order, &quantity) in orders.iter().zip(sums) {
            let row = (-quantity, order);
            largest.insert(largest.partition_point(|kept| *kept < row), row);
            largest.truncate(SHOWN);
        }
    }

    tell(format_args!("the {SHOWN} largest orders:"));
    writeln!(out, "l_orderkey,sum(l_quantity)")?;
    for (negated, order) in largest {
        writeln!(out, "{order},{}", -negated)?;
    }
    Ok(groups.stats())
}
