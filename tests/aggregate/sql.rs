//! Results follow SQL's rules for NULL, empty input, floats and overflow.

use memctx::aggregate::{
    CountDistinct, Error,
    columns::{
        Array, Batch, Bitmap, Column, Function, GroupBy, Groups, Native, Scalar, Type, Values,
    },
};

use crate::{
    batches::{
        borrowed, computing, for_each_group, numbers, pull_states, push_partial, push_rows,
        sorted_lines,
    },
    median::Median,
    support::{MIB, TestStorage, reduced, seeded},
};

/// Aggregates one batch in each way that there is, with its rows divided at `middle`.
fn in_every_way(
    query: &GroupBy,
    columns: &[Column<'_>],
    middle: usize,
) -> [Result<Groups, Error>; 4] {
    let halves = [0..middle, middle..columns[0].len()]
        .map(|rows| Vec::from_iter(columns.iter().map(|column| column.slice(rows.clone()))));
    let build = |query: &GroupBy| query.builder().storage(TestStorage::default()).build();
    let in_one_operator = |spills| {
        let mut aggregator = build(query)?;
        aggregator.push(&halves[0])?;
        if spills {
            aggregator.spill()?;
        }
        aggregator.push(&halves[1])?;
        Ok(aggregator.finish())
    };
    let combined = || {
        let (mut first, mut second) = (build(query)?, build(query)?);
        first.push(&halves[0])?;
        second.push(&halves[1])?;
        first.combine(second)?;
        Ok(first.finish())
    };
    let in_two_stages = || {
        let mut last = build(&query.clone().merge_states())?;
        let mut merge = |states: &Batch| last.push(&borrowed(states.columns()));
        for half in &halves {
            let mut partial = query.builder().build_partial()?;
            push_partial(&mut partial, half, &mut merge)?;
            partial.flush();
            pull_states(&mut partial, &mut merge)?;
        }
        Ok(last.finish())
    };
    [in_one_operator(false), in_one_operator(true), combined(), in_two_stages()]
}

/// Asserts that the groups are the `expected` lines, or that the error's name is the only one.
///
/// That must hold wherever the input is divided by a spill, or between operators.
#[track_caller]
fn assert_gives(query: &GroupBy, columns: &[Column<'_>], expected: &[&str]) {
    let mut expected = expected.to_vec();
    expected.sort_unstable();
    for middle in 0..=columns[0].len() {
        for (way, groups) in in_every_way(query, columns, middle).into_iter().enumerate() {
            let lines = groups.and_then(sorted_lines);
            let lines = lines.unwrap_or_else(|error| vec![format!("{error:?}")]);
            assert_eq!(lines, expected, "in way {way}, divided at row {middle}");
        }
    }
}

/// As [`assert_gives`], for one function of one column, with no key.
#[track_caller]
fn assert_reduces<T: Native>(function: fn(usize) -> Function, values: &[T], expected: &str) {
    let column = Column::new(values);
    assert_gives(
        &GroupBy::new([column.data_type()]).aggregate(function(0)),
        &[column],
        &[expected],
    );
}

fn bits(bytes: &[u8]) -> Bitmap<'_> {
    Bitmap::new(bytes, 0)
}

/// Each function of the `u64`s in column 1 or the text in column 2, and its three results: for the
/// values NULL, 4, 1, NULL, 4, 7, NULL; for a single NULL; and for no rows.
fn functions_and_results() -> [(Function, [&'static str; 3]); 23] {
    let or_null = |function, result| (function, [result, "NULL", "NULL"]);
    [
        (Function::count_rows(), ["7", "1", "0"]),
        (Function::count(1), ["4", "0", "0"]),
        (Function::count(2), ["4", "0", "0"]),
        (Function::count_distinct(1), ["3", "0", "0"]),
        (Function::count_distinct(2), ["3", "0", "0"]),
        (Function::list(1), ["[NULL, 4, 1, NULL, 4, 7, NULL]", "[NULL]", "NULL"]),
        (Function::list(2), ["[NULL, '4', '1', NULL, '4', '7', NULL]", "[NULL]", "NULL"]),
        or_null(Function::sum(1), "16"),
        or_null(Function::wrapping_sum(1), "16"),
        or_null(Function::compensated_sum(1), "16.0"),
        or_null(Function::mean(1), "4.0"),
        or_null(Function::variance(1), "6.0"),
        or_null(Function::population_variance(1), "4.5"),
        or_null(Function::min(1), "1"),
        or_null(Function::max(1), "7"),
        or_null(Function::first(1), "4"),
        or_null(Function::last(1), "7"),
        or_null(Function::min(2), "'1'"),
        or_null(Function::max(2), "'7'"),
        or_null(Function::first(2), "'4'"),
        or_null(Function::last(2), "'7'"),
        or_null(Function::concat(2, "+"), "'4+1+4+7'"),
        or_null(Function::custom(Median::default(), [1]), "4"),
    ]
}

const TYPES: [Type; 4] = [Type::U8, Type::U64, Type::Bytes, Type::Bool];

/// Key 1 has the seven values, and key 2 the single NULL. The filter is false or NULL for key 3.
///
/// The values under the NULLs would change every result if they were read.
fn rows_with_nulls() -> [Column<'static>; 4] {
    let present = bits(&[0b0011_0110, 0b11]);
    [
        Column::new(&[1u8, 1, 1, 1, 1, 1, 1, 2, 3, 3]),
        Column::new(&[99u64, 4, 1, 0, 4, 7, 99, 99, 5, 5]).with_validity(present),
        Column::strs(&["9", "4", "1", "0", "4", "7", "9", "9", "5", "5"]).with_validity(present),
        Column::bools(bits(&[0xff, 0b10]), 10).with_validity(bits(&[0xff, 0b01])),
    ]
}

#[test]
fn nulls_are_skipped_except_by_lists_and_row_counts() {
    let columns = rows_with_nulls().map(|column| column.slice(0..8));
    for (function, [some, only_null, _]) in functions_and_results() {
        let query = GroupBy::new(TYPES).key(0).aggregate(function);
        assert_gives(&query, &columns, &[&format!("1, {some}"), &format!("2, {only_null}")]);
    }
}

#[test]
fn rows_whose_filter_is_false_or_null_make_a_group_with_no_input() {
    let (functions, results): (Vec<_>, Vec<_>) = functions_and_results().into_iter().unzip();
    let filtered = functions.into_iter().map(|function| function.filter(3));
    let query = computing(GroupBy::new(TYPES).key(0), filtered);
    let lines = [0, 1, 2].map(|at| {
        format!("{}, {}", at + 1, Vec::from_iter(results.iter().map(|all| all[at])).join(", "))
    });
    assert_gives(&query, &rows_with_nulls(), &lines.each_ref().map(String::as_str));
}

#[test]
fn no_rows_give_one_group_without_a_key_and_none_with_one() -> Result<(), Error> {
    let columns = rows_with_nulls().map(|column| column.slice(0..0));
    for (function, [_, _, empty]) in functions_and_results() {
        let query = GroupBy::new(TYPES).aggregate(function);
        assert_gives(&query, &columns, &[empty]);
        let parts = query.builder().build()?.finish().split(2)?;
        let lines: Result<Vec<_>, _> = parts.into_iter().map(sorted_lines).collect();
        assert_eq!(lines?.concat(), [empty]);
        assert_gives(&query.key(0), &columns, &[]);
    }
    Ok(())
}

#[test]
fn one_value_has_no_sample_variance() {
    assert_reduces(Function::variance, &[2.5], "NULL");
    assert_reduces(Function::population_variance, &[2.5], "0.0");
}

#[test]
fn an_empty_string_is_a_value() {
    let functions = [Function::count, Function::count_distinct, Function::min, Function::last];
    let query = computing(GroupBy::new([Type::Bytes]), functions.map(|function| function(0)));
    let column = Column::strs(&["", "", "a", ""]).with_validity(bits(&[0b1101]));
    assert_gives(&query.aggregate(Function::concat(0, ",")), &[column], &["3, 2, '', '', ',a,'"]);
}

#[test]
fn rows_can_be_counted_with_no_column_to_read() {
    let query = GroupBy::new([Type::Opaque]).aggregate(Function::count_rows());
    assert_gives(&query, &[Column::opaque(&(), 5)], &["5"]);
}

/// Counts the rows of each key, where every one of `columns` is a key.
fn count_by_all(columns: &[Column<'_>]) -> GroupBy {
    let query = GroupBy::new(columns.iter().map(Column::data_type));
    (0..columns.len()).fold(query, GroupBy::key).aggregate(Function::count_rows())
}

#[test]
fn a_null_key_is_not_an_empty_string() {
    let columns = [Column::strs(&["", "a", "", "a", ""]).with_validity(bits(&[0b11001]))];
    assert_gives(&count_by_all(&columns), &columns, &["'', 2", "'a', 1", "NULL, 2"]);
}

#[test]
fn two_text_keys_do_not_run_together() {
    let columns = [
        Column::strs(&["ab", "a", "abc", "", "ab", "", ""]).with_validity(bits(&[0b101_1111])),
        Column::strs(&["c", "bc", "", "abc", "c", "", ""]).with_validity(bits(&[0b011_1111])),
    ];
    let expected = [
        "'ab', 'c', 2",
        "'a', 'bc', 1",
        "'abc', '', 1",
        "'', 'abc', 1",
        "NULL, '', 1",
        "'', NULL, 1",
    ];
    assert_gives(&count_by_all(&columns), &columns, &expected);
}

#[test]
fn an_integer_and_a_text_make_one_key() {
    let columns = [
        Column::new(&[0i32, 0, 0, -1, 7, 0]).with_validity(bits(&[0b10_1101])),
        Column::strs(&["a", "a", "b", "a", "a", "a"]),
    ];
    let expected = ["0, 'a', 2", "NULL, 'a', 2", "0, 'b', 1", "-1, 'a', 1"];
    assert_gives(&count_by_all(&columns), &columns, &expected);
}

/// Two zeroes, two NaNs with different bits, and one other number.
const FLOATS: [f64; 5] = [0.0, -0.0, f64::NAN, f64::from_bits(0xfff8_0000_0000_0001), 2.5];

#[test]
fn floats_have_one_zero_and_one_nan() {
    let narrow = [0.0, -0.0, f32::NAN, f32::from_bits(0xffc0_0001), 2.5];
    assert_reduces(Function::count_distinct, &FLOATS, "3");
    assert_reduces(Function::count_distinct, &narrow, "3");
    for columns in [[Column::new(&FLOATS)], [Column::new(&narrow)]] {
        assert_gives(&count_by_all(&columns), &columns, &["0.0, 2", "NaN, 2", "2.5, 1"]);
    }
}

#[test]
fn floats_in_rows_have_one_zero_and_one_nan() -> Result<(), Error> {
    let mut counts = seeded::<u8, _>(CountDistinct::<f64>::new(), MIB).build()?;
    counts.push_batch(FLOATS.map(|value| (7, value)))?;
    assert_eq!(counts.finish().next_group()?, Some((7, 3)));
    Ok(())
}

#[test]
fn nan_is_the_greatest_float_whatever_its_sign() {
    assert_reduces(Function::max, &[f64::INFINITY, -f64::NAN, 1.0], "NaN");
    assert_reduces(Function::min, &[-f64::NAN, 1.0, f64::NAN], "1.0");
}

#[test]
fn a_compensated_sum_keeps_the_cents_of_a_large_total() -> Result<(), Error> {
    let rows = reduced(5_000_000, 10);
    let query = GroupBy::new([Type::F64]).aggregate(Function::compensated_sum(0));
    let mut sum = query.builder().build()?;
    sum.push(&[Column::new(&[40e9])])?;
    push_rows(&mut sum, 0..rows, |rows| [numbers(rows, |_| 19.99)])?;
    let (mut groups, exact) = (sum.finish(), 40e9 + (rows / 100 * 1999) as f64);
    for_each_group(&mut groups, |group| assert_eq!(group, [Scalar::Float(exact)]))?;
    assert_eq!(groups.stats().groups(), 1);
    Ok(())
}

#[test]
fn a_compensated_sum_survives_spills_and_infinities() {
    assert_reduces(Function::compensated_sum, &[1.0, 1e100, 1.0, -1e100], "2.0");
    assert_reduces(Function::compensated_sum, &[1.0, f64::INFINITY, 1.0], "inf");
    assert_reduces(Function::compensated_sum, &[f64::INFINITY, f64::NEG_INFINITY], "NaN");
}

#[test]
fn a_sum_that_does_not_fit_is_an_error() {
    assert_reduces(Function::sum, &[i64::MAX, 1], "Overflow");
    assert_reduces(Function::sum, &[i64::MIN, -1], "Overflow");
    assert_reduces(Function::sum, &[u64::MAX, 1], "Overflow");
    assert_reduces(Function::sum, &[i128::MAX, 1], "Overflow");
    assert_reduces(Function::sum, &[i128::MIN, -1], "Overflow");
    assert_reduces(Function::sum, &[u128::MAX, 1], "Overflow");
}

#[test]
fn a_sum_may_pass_its_type_on_the_way_to_a_result_that_fits() {
    assert_reduces(Function::sum, &[i8::MAX, i8::MAX], "254");
    assert_reduces(Function::sum, &[u32::MAX, u32::MAX], "8589934590");
    assert_reduces(Function::sum, &[i64::MAX, i64::MAX, i64::MIN, i64::MIN], "-2");
    assert_reduces(Function::sum, &[i128::MIN, i128::MIN, i128::MAX, i128::MAX], "-2");
    assert_reduces(Function::mean, &[i64::MAX; 3], "9.223372036854776e18");
    assert_reduces(Function::mean, &[u128::MAX; 2], "3.402823669209385e38");
}

#[test]
fn a_wrapping_sum_wraps_in_the_type_of_its_result() {
    assert_reduces(Function::wrapping_sum, &[i32::MAX, 1], "2147483648");
    assert_reduces(Function::wrapping_sum, &[i64::MAX, 1], "-9223372036854775808");
    assert_reduces(Function::wrapping_sum, &[u64::MAX, 3], "2");
    assert_reduces(Function::wrapping_sum, &[i128::MIN, i128::MIN, -1], "-1");
    assert_reduces(Function::wrapping_sum, &[u128::MAX, 3], "2");
}

#[test]
fn an_overflow_ends_the_aggregation() -> Result<(), Error> {
    let mut sum = GroupBy::new([Type::U64]).aggregate(Function::sum(0)).builder().build()?;
    sum.push(&[Column::new(&[u64::MAX, 1])])?;
    let mut groups = sum.finish();
    assert!(matches!(groups.next_batch(1), Err(Error::Overflow)));
    assert!(matches!(groups.next_batch(1), Err(Error::Failed)));
    assert_eq!(groups.account().used(), 0);
    Ok(())
}

#[test]
fn what_lies_under_a_null_partial_count_cannot_overflow() -> Result<(), Error> {
    let query = GroupBy::new([Type::U8]).aggregate(Function::count(0)).merge_states();
    let mut aggregator = query.builder().build()?;
    let counts = Array::new(Values::U64(vec![u64::MAX, u64::MAX, 3]), Some(vec![0b100]));
    aggregator.push(&[counts.as_column()])?;
    let mut arrays = aggregator.finish().next_batch(1)?.expect("there is a group").into_columns();
    assert!(matches!(arrays.remove(0).into_parts(), (Values::U64(counts), None) if counts == [3]));
    Ok(())
}
