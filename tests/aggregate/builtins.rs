//! What each built-in aggregate computes.

use memctx::aggregate::{
    Aggregate, Aggregator, Average, Concat, Count, CountDistinct, Error, First, Groups, Last, List,
    Max, Min, Optional, Sum,
};

use crate::support::{MIB, TestStorage, expect_each_key, seeded};

/// Shows the result for one group, having checked that a spill after any row leaves it the same.
fn show<G: Aggregate + Clone>(
    aggregate: G,
    inputs: &[G::Input<'_>],
    show: impl Fn(G::Output<'_>) -> String,
) -> Result<String, String> {
    let run = |spill_after| -> Result<String, Error> {
        let mut operator =
            seeded::<(), _>(aggregate.clone(), MIB).storage(TestStorage::default()).build()?;
        for (row, &input) in inputs.iter().enumerate() {
            operator.push((), input)?;
            if row == spill_after {
                operator.spill()?;
            }
        }
        Ok(show(operator.finish().next_group()?.expect("there is one group").1))
    };
    let results: Vec<_> =
        (0..=inputs.len()).map(|row| run(row).map_err(|error| format!("{error:?}"))).collect();
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results[0].clone()
}

macro_rules! assert_gives {
    ($aggregate:expr, $inputs:expr, $expected:expr) => {
        assert_eq!(
            show($aggregate, &$inputs, |output| format!("{output:?}")),
            Ok(format!("{:?}", $expected))
        );
    };
}

#[test]
fn a_sum_overflows_only_if_its_final_value_does() {
    assert_gives!(Sum::<i64>::new(), [i64::MAX, i64::MAX, i64::MIN, -5], i64::MAX - 6);
    assert_gives!(Sum::<i32>::new(), [i32::MIN, -1, 1], i32::MIN);
    assert_gives!(Sum::<u128>::new(), [u128::MAX - 1, 1], u128::MAX);
    let overflow = Err("Overflow".to_owned());
    assert_eq!(show(Sum::<i64>::new(), &[i64::MAX, 1], |sum| sum.to_string()), overflow);
    assert_eq!(show(Sum::<i128>::new(), &[i128::MIN, -1, 0], |sum| sum.to_string()), overflow);
    assert_eq!(show(Sum::<u32>::new(), &[u32::MAX; 3], |sum| sum.to_string()), overflow);
    assert_eq!(show(vec![Sum::<u64>::new()], &[&[u64::MAX], &[1]], |_| String::new()), overflow);
}

#[test]
fn an_overflow_is_not_followed_by_an_end_that_looks_whole() -> Result<(), Error> {
    let mut sums = Aggregator::<u8, _>::new(Sum::<u32>::new(), MIB)?;
    sums.push_batch([(1, u32::MAX), (1, 1)])?;
    let mut groups = sums.finish();
    assert!(matches!(groups.next_group(), Err(Error::Overflow)));
    assert!(matches!(groups.next_group(), Err(Error::Failed)));
    Ok(())
}

#[test]
fn floats_sum_and_averages_do_not_overflow() {
    assert_gives!(Sum::<f32>::new(), [0.5, 0.25, -2.0], -1.25);
    assert_gives!(Average::<i64>::new(), [i64::MAX; 4], i64::MAX as f64);
    assert_gives!(Average::<i32>::new(), [-1, -2, -6, 3], -1.5);
}

#[test]
fn min_and_max_put_nan_above_everything() {
    let floats = [f64::NAN, 2.0, -1.0, f64::NAN, 7.0];
    assert_gives!(Min::<f64>::new(), floats, -1.0);
    assert_gives!(Max::<f64>::new(), floats, f64::NAN);
    assert_gives!(Min::<str>::new(), ["b", "", "a"], "");
    assert_gives!(Max::<str>::new(), ["b", "é", "ba"], "é");
}

#[test]
fn empty_values_are_values() {
    assert_gives!(First::<str>::new(), ["", "a"], "");
    assert_gives!(Last::<str>::new(), ["a", ""], "");
    assert_gives!(List::<str>::new(), ["", "a", ""], ["", "a", ""]);
    assert_gives!(Concat::new(", "), ["", "a", ""].map(str::as_bytes), b", a, ");
    assert_gives!(CountDistinct::<str>::new(), ["", "a", "", "a", "b"], 3);
    assert_gives!(Optional::new(Concat::new("")), [Some(&b""[..]), None], Some(b""));
}

#[test]
fn optional_skips_missing_inputs() {
    assert_gives!(Optional::new(Count), [None, Some(()), None, Some(())], Some(2));
    assert_gives!(Optional::new(First::<u8>::new()), [None, Some(4), Some(5)], Some(4));
    assert_gives!(Optional::new(CountDistinct::<u8>::new()), [None, None], None::<u64>);
    assert_gives!(
        List::<Option<(bool, [u8; 2])>>::new(),
        [None, Some((true, [1, 2]))],
        [None, Some((true, [1, 2]))]
    );
}

#[test]
fn a_long_vector_keeps_its_members_apart() {
    let (same, different): (Vec<u32>, Vec<u32>) = (vec![0; 300], (0..300).map(|i| i % 2).collect());
    let result = show(vec![CountDistinct::<u32>::new(); 300], &[&same, &different], |counts| {
        format!("{:?}", counts.collect::<Vec<_>>())
    });
    assert_eq!(result, Ok(format!("{:?}", [1, 2].repeat(150))));
}

#[test]
fn rows_that_skip_the_table_give_the_same_results() -> Result<(), Error> {
    const KEYS: u64 = 30_000;
    let sums = (Sum::<i64>::new(), Average::<u64>::new(), Sum::<f64>::new());
    let picks = (First::<u64>::new(), Last::<u64>::new(), Optional::new(Max::<u64>::new()));
    let mut operator = seeded::<u64, _>((Count, sums, picks), MIB).build()?;
    operator.push_batch((0..3 * KEYS).map(|row| {
        let sums = (-(row as i64) << (row % 2 * 32), row, row as f64);
        (row % KEYS, ((), sums, (row, row, (row < 2 * KEYS).then_some(row))))
    }))?;
    expect_each_key(&mut operator.finish(), KEYS, |key, output| {
        let middle = key + KEYS;
        let sums = ((-3 * middle as i64) << (key % 2 * 32), middle as f64, 3.0 * middle as f64);
        assert_eq!(output, (3, sums, (key, key + 2 * KEYS, Some(middle))));
    })
}

#[test]
fn no_rows_give_no_groups() -> Result<(), Error> {
    let mut operator = Aggregator::<str, _>::new(CountDistinct::<u8>::new(), MIB)?;
    operator.spill()?;
    operator.combine(Aggregator::new(CountDistinct::new(), MIB)?)?;
    let mut groups = operator.finish();
    assert_eq!((groups.next_group()?.is_none(), groups.next_batch(1, |_, _| {})?), (true, false));
    Ok(())
}

type All = (Count, Sum<i64>, Min<str>, List<[u8]>, Vec<Optional<Concat>>, CountDistinct<u8>);
// `Any` stands for `'static`.
static_assertions::assert_impl_all!(Aggregator<str, All>: Send, std::any::Any, std::fmt::Debug);
static_assertions::assert_impl_all!(Groups<(u32, i64), All>: Send, std::any::Any, std::fmt::Debug);
static_assertions::assert_impl_all!(Error: Send, Sync, std::error::Error);

#[test]
fn a_bound_on_number_leaves_the_usual_names_free() {
    fn twice<T: memctx::aggregate::Number + std::ops::Add<Output = T>>(value: T) -> T {
        T::add(value, value)
    }
    assert_eq!(twice(21), 42);
}
