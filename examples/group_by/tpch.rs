//! The heart of TPC-H query 18: `sum(l_quantity)` by `l_orderkey`.

use std::io::Write;

use memctx::aggregate::{Aggregator, Stats, Sum};
use tpchgen::{distribution::Distributions, generators::LineItemGenerator, text::TextPool};

use super::{Result, note};

const SHOWN: usize = 10;

pub fn run(limit: usize, mut out: impl Write) -> Result<Stats> {
    let mut sums = Aggregator::<i64, _>::new(Sum::<i64>::new(), limit)?;

    note(format_args!("sum(l_quantity) by l_orderkey over TPC-H lineitem, scale factor 1"));
    // The default pool of text takes 300 MB, and only the comments, unused here, depend on it.
    let distributions = Distributions::static_default();
    let text = TextPool::new(64 << 10, distributions);
    let lineitem =
        LineItemGenerator::new_with_distributions_and_text_pool(1.0, 1, 1, distributions, &text);
    sums.push_batch(lineitem.iter().map(|item| (item.l_orderkey, item.l_quantity)))?;

    let mut groups = sums.finish();
    let mut largest = Vec::new();
    while let Some((order, quantity)) = groups.next_group()? {
        let row = (-quantity, order);
        largest.insert(largest.partition_point(|kept| *kept < row), row);
        largest.truncate(SHOWN);
    }

    note(format_args!("the {SHOWN} largest orders:"));
    writeln!(out, "l_orderkey,sum(l_quantity)")?;
    for (negated, order) in largest {
        writeln!(out, "{order},{}", -negated)?;
    }
    Ok(groups.stats())
}
