//! Comparing two results whose rows may be in any order.

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::Float64Type;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::support::Ran;

/// The values that must be equal as text, and then the floats, which are summed in no fixed order.
type Row = (Vec<String>, Vec<Option<f64>>);

/// The first `keys` columns are compared exactly, and so are all that are not floats.
pub fn assert_same(found: &Ran, expected: &Ran, keys: usize, what: &str) {
    assert_eq!(found.plan.schema(), expected.plan.schema(), "{what}");
    assert!(found.batches.iter().all(|batch| batch.schema() == found.plan.schema()), "{what}");
    let [found, expected] = [found, expected].map(|ran| {
        let mut rows = Vec::from_iter(ran.batches.iter().flat_map(|batch| rows(batch, keys)));
        rows.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        rows
    });
    for (found, expected) in found.iter().zip(&expected) {
        let floats_agree = found.1.iter().zip(&expected.1).all(|pair| match pair {
            (Some(a), Some(b)) if a.is_finite() => (a - b).abs() <= 1e-9 * a.abs().max(1.0),
            (Some(a), Some(b)) => a == b || (a.is_nan() && b.is_nan()),
            (a, b) => a == b,
        });
        assert!(found.0 == expected.0 && floats_agree, "{what}\n{found:?}\n{expected:?}");
    }
    assert_eq!(found.len(), expected.len(), "{what}");
}

fn rows(batch: &RecordBatch, keys: usize) -> Vec<Row> {
    let mut rows = vec![Row::default(); batch.num_rows()];
    for (at, column) in batch.columns().iter().enumerate() {
        if let Some(floats) = column.as_primitive_opt::<Float64Type>().filter(|_| at >= keys) {
            rows.iter_mut().zip(floats).for_each(|(row, float)| row.1.push(float));
        } else if let Some(lists) = column.as_list_opt::<i32>().filter(|_| at >= keys) {
            // The items of a list come in the order in which the partitions happened to run.
            let items = texts(lists.values());
            for (at, (row, ends)) in rows.iter_mut().zip(lists.offsets().windows(2)).enumerate() {
                let mut items = Vec::from_iter(&items[ends[0] as usize..ends[1] as usize]);
                items.sort();
                row.0.push(format!("{:?}", lists.is_valid(at).then_some(items)));
            }
        } else {
            rows.iter_mut().zip(texts(column)).for_each(|(row, text)| row.0.push(text));
        }
    }
    rows
}

fn texts(array: &dyn Array) -> Vec<String> {
    let formatter =
        ArrayFormatter::try_new(array, &FormatOptions::new().with_null("NULL")).unwrap();
    (0..array.len()).map(|row| formatter.value(row).to_string()).collect()
}
