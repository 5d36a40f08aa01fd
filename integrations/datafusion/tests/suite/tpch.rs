//! TPC-H's `lineitem` table, at scale factor 0.03: about 180,000 rows.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::datasource::MemTable;
use tpchgen::distribution::Distributions;
use tpchgen::generators::{LineItem, LineItemGenerator};
use tpchgen::text::TextPool;

pub const BATCH_ROWS: usize = 1024;

static BATCHES: LazyLock<Vec<RecordBatch>> = LazyLock::new(|| {
    let distributions = Distributions::static_default();
    // The default pool of comment text is 300 MB.
    let text = TextPool::new(1 << 20, distributions);
    let generator =
        LineItemGenerator::new_with_distributions_and_text_pool(0.03, 1, 1, distributions, &text);
    let rows: Vec<_> = generator.iter().collect();
    rows.chunks(BATCH_ROWS).map(batch).collect()
});

fn batch(rows: &[LineItem<'_>]) -> RecordBatch {
    let integers = |field: fn(&LineItem<'_>) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(rows.iter().map(field)))
    };
    let comments = StringArray::from_iter_values(rows.iter().map(|row| row.l_comment));
    RecordBatch::try_from_iter([
        ("l_orderkey", integers(|row| row.l_orderkey)),
        ("l_partkey", integers(|row| row.l_partkey)),
        ("l_linenumber", integers(|row| row.l_linenumber.into())),
        ("l_quantity", integers(|row| row.l_quantity)),
        ("l_extendedprice", integers(|row| row.l_extendedprice.0)),
        ("l_comment", Arc::new(comments)),
    ])
    .unwrap()
}

/// The columns that the tests read, with prices in cents.
pub fn lineitem() -> Arc<MemTable> {
    Arc::new(MemTable::try_new(BATCHES[0].schema(), vec![BATCHES.clone()]).unwrap())
}
