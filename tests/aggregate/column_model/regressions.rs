//! Small cases of faults that the library has had, which do not depend on what a seed draws.

use memctx::aggregate::columns::{Bitmap, Column, Function, GroupBy, PartialAggregator, Type};

use super::{
    digest::{Digest, State},
    value::Value,
};

/// The output of a partition once started at a random group. `Digest` asserts the order.
#[test]
fn a_custom_function_gives_out_spilled_groups_in_order_from_zero() {
    let query = GroupBy::new([Type::U32]).key(0).aggregate(Function::custom(Digest, [0, 0]));
    let mut aggregator = query.builder().seed(1).build().unwrap();
    aggregator.push(&[Column::new(&Vec::from_iter(0..5000u32))]).unwrap();
    aggregator.spill().unwrap();

    let mut groups = aggregator.finish();
    while let Some(batch) = groups.next_batch(7).unwrap() {
        for row in 0..batch.len() {
            let [key, digest] = [0, 1].map(|at| Value::read(&batch.columns()[at].as_column(), row));
            assert_eq!(digest, Value::UInt(State::of_row(&key, &key).hash.into()));
        }
    }
    assert_eq!(groups.stats().groups(), 5000);
}

/// The array in front of the index remembers the group of NULL, and once did so into the next
/// table.
#[test]
fn null_keys_get_a_new_group_after_the_table_is_emptied() {
    fn counts(partial: &mut PartialAggregator, batches: &[Column<'_>]) -> Vec<(Value, Value)> {
        for &keys in batches {
            assert_eq!(partial.push(&[keys], 0).unwrap(), keys.len());
        }
        partial.flush();
        let batch = partial.next_batch(100).unwrap().unwrap();
        let [keys, counts] = [0, 1].map(|at| Value::read_all(&batch.columns()[at].as_column()));
        let mut counts: Vec<_> = keys.into_iter().zip(counts).collect();
        counts.sort();
        counts
    }
    let query = GroupBy::new([Type::U8]).key(0).aggregate(Function::count_rows());
    let mut partial = query.builder().build_partial().unwrap();
    let plain = Column::new(&[1u8, 1, 1, 1, 2, 2, 2, 2]);
    let first_is_null = plain.with_validity(Bitmap::new(&[0xfe], 0));

    // A dictionary that is larger than its batch makes the operator drop the array.
    counts(&mut partial, &[plain, first_is_null, Column::dictionary(&[0u8], &plain)]);
    let other = Column::new(&[1u8, 1, 1, 1, 2, 2, 3, 3]);
    let [one, two, three, six, seven] = [1, 2, 3, 6, 7].map(Value::UInt);
    assert_eq!(
        counts(&mut partial, &[other, first_is_null]),
        [(Value::Null, one.clone()), (one, seven), (two.clone(), six), (three, two)]
    );
}
