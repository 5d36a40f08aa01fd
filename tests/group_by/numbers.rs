//! Reading cells as numbers, dates and text.

use std::fmt::Write as _;

use crate::support::{assert_fails, assert_gives, lines};

const SUM: &str = "--agg sum:v";
const MAX: &str = "--agg max:v";

/// A file with these cells in the column `v`.
fn column(cells: &[&str]) -> String {
    format!("k,v\n{}", String::from_iter(cells.iter().map(|cell| format!("a,\"{cell}\"\n"))))
}

#[test]
fn sums_are_exact() {
    let csv = "k,v\na,0.1\na,0.2\nb,-0.005\nb,.0025\nc,9007199254740993\nc,1e-3\nc, +2. \nd,1.5\nd,-1.50\n\
               e,99999999999999999999999999999999999\ne,1.01\n";
    let expected = ["k,sum(v)", "a,0.3", "b,-0.0025", "c,9007199254740995.001", "d,0.00"];
    let large = "e,100000000000000000000000000000000000.01";
    assert_eq!(lines(csv, "--by k --agg sum:v"), [&expected[..], &[large]].concat());
    assert_eq!(lines("k,v\na,-1\na,-1\na,0\n", "--by k --agg avg:v")[1], "a,-0.6666666666666667");
}

#[test]
fn overflow_is_an_error() {
    let nines = "9".repeat(38);
    assert_fails(
        format!("k,v\nbig,{nines}\nbig,{nines}\n"),
        "--by k --agg sum:v",
        &["overflow", "sum(v)", "big"],
    );
    assert_fails(format!("k,v\na,1\na,{nines}9\n"), "--by k --agg sum:v", &["overflow", "line 3"]);
    assert_eq!(lines(format!("k,v\na,-{nines}\na,0.25\n"), "--by k --agg max:v")[1], "a,0.25");
}

#[test]
fn min_and_max_compare_text_but_not_with_numbers() {
    assert_eq!(lines("k,d\na,1996-03-13\na,1994-02-02\n", "--by k --agg min:d")[1], "a,1994-02-02");
    assert_fails("k,v\na,1\na,few\n", "--by k --agg max:v", &["line 3", "few", "not a number"]);
    assert_fails("k,v\na,few\na,1\n", "--by k --agg max:v", &["line 3", "not a number"]);
}

#[test]
fn a_mark_is_a_decimal_point_only_where_it_cannot_mark_thousands() {
    let (csv, sum) = ("k;v\na;999\na;1.234\n", "--by k --agg sum:v");
    assert_fails(csv, sum, &["line 3", "1.234", "ambiguous", "--decimal-point"]);
    assert_eq!(lines(csv, &format!("{sum} --decimal-point"))[1], "a,1000.234");
    assert_eq!(lines(format!("{csv}a;0.5\n"), sum)[1], "a,1000.734");
    assert_eq!(lines(csv.replace(';', "\t"), sum)[1], "a,1000.234");
    for (value, result) in [("-0,125", "a,-0.125"), ("1234,567", "a,1234.567"), ("1,5e3", "a,1500")]
    {
        assert_eq!(lines(format!("k;v\na;{value}\n"), sum)[1], result);
    }
    assert_eq!(lines("k;v\na;v1.234\n", "--by k --agg max:v")[1], "a,v1.234");
}

#[test]
fn numbers_of_every_width_come_back_as_written() {
    let edges = (0..127).flat_map(|bit| [1i128 << bit, (1 << bit) - 1, -(1 << bit), !(1 << bit)]);
    let numbers: Vec<_> = edges.chain([i128::MIN, i128::MAX]).collect();
    let csv: String = numbers.iter().enumerate().map(|(key, n)| format!("{key},{n}\n")).collect();
    let mut expected: Vec<_> = csv.lines().collect();
    expected.sort();
    assert_eq!(lines(format!("k,v\n{csv}"), "--by k --agg sum:v")[1..], expected);
}

#[test]
fn min_and_max_order_numbers_by_value_and_keep_the_first_of_equal_ones() {
    let (least, greatest) = (i128::MIN.to_string(), i128::MAX.to_string());
    let tiny = format!("0.{}1", "0".repeat(199));
    let (zero, minus_tiny) = (format!("0.{}", "0".repeat(200)), format!("-{tiny}"));
    // These are in ascending order, and the numbers within one string are equal.
    let ascending = format!(
        "-1.5e300,{least},-100 -100.0,-10.01,-10,-9.99,-1.25,-1.2 -1.20,-1,-0.05,{minus_tiny},-3e-250,0 0.00 {zero},\
         3.2e-250,{tiny},0.05,1 1.000,1.2,1.25,9.99,10,10.01,100 100.0,{greatest},1e300"
    );
    let ranked = ascending.split(',').enumerate();
    let numbers: Vec<_> =
        ranked.flat_map(|(rank, equal)| equal.split(' ').map(move |n| (rank, n))).collect();
    let (mut csv, mut expected) = (String::from("a,b,v\n"), Vec::new());
    for &(rank_a, a) in &numbers {
        for &(rank_b, b) in &numbers {
            writeln!(csv, "{a},{b},{a}\n{a},{b},{b}").unwrap();
            let (min, max) =
                (if rank_b < rank_a { b } else { a }, if rank_b > rank_a { b } else { a });
            expected.push(format!("{a},{b},{min},{max}"));
        }
    }
    expected.sort();
    assert_eq!(lines(csv, "--by a,b --agg min:v --agg max:v")[1..], expected);
}

#[test]
fn markers_are_missing_numbers_but_stay_text_as_keys() {
    for marker in ["NA", "N/A", "#N/A", "NULL", "\\N", "null"] {
        let csv = format!("k,v\na,{marker}\na,-6\na,2\n{marker},{marker}\n");
        let options = "--by k --agg sum:v --agg avg:v --agg min:v --agg max:v --agg count";
        let mut rows = ["a,-4,-2,-6,2,3", &format!("{marker},,,,,1")];
        rows.sort();
        assert_gives(csv, options, &rows, &["2 lines", "line 2", "missing"]);
    }
    assert_gives(column(&["NA", "2025-01-05", "NA"]), MAX, &["2025-01-05"], &["missing"]);
    let sparse = column(&[&["NA"; 2000][..], &["2025-01-05"]].concat());
    assert_gives(sparse, "--agg min:v --agg max:v", &["2025-01-05,2025-01-05"], &["missing"]);
    assert_gives(column(&["NA", "DE"]), MAX, &["NA"], &["as text"]);
}

#[test]
fn numbers_are_read_as_spreadsheets_display_them() {
    for [large, small] in [
        ["2,400.25", "7.50"],
        ["2.400,25", "7,50"],
        ["2 400,25", "7,5"],
        ["2\u{202f}400.25", "7.5"],
        ["2'400.25", "7.50"],
        ["$2,400.25", "$7.50"],
        ["2.400,25\u{a0}€", "7,50 €"],
    ] {
        assert_gives(column(&[large, small]), "--agg sum:v --agg max:v", &["2407.75,2400.25"], &[]);
    }
    assert_gives(column(&["1,234,567", "12,34,567", "1,000"]), SUM, &["2470134"], &["line 4"]);
    assert_gives(column(&["(1.5)", "2-", "-$4", "$(8)", "($16)"]), SUM, &["-31.5"], &[]);
    assert_fails(column(&["$1", "£1"]), SUM, &["line 3:", "currency"]);
    for value in ["1,23.5", "12,3456.7", "1,,000", "(-1)", "1 23", "$", "12%"] {
        assert_fails(column(&["0.5", value]), SUM, &["line 3:", "not a number"]);
    }
}

#[test]
fn a_value_that_can_be_read_in_two_ways_needs_another_value_or_an_option() {
    assert_fails(column(&["3", "2,400"]), SUM, &["line 3:", "ambiguous", "--decimal-point"]);
    assert_fails(column(&["1.500", "2,400"]), SUM, &["line 3:", "ambiguous"]);
    assert_fails(column(&["2.400 €", "9 €"]), SUM, &["line 2:", "ambiguous"]);
    assert_gives(column(&["2,400"]), "--agg sum:v --decimal-point", &["2400"], &[]);
    assert_gives(column(&["2,400"]), "--agg sum:v --decimal-comma", &["2.400"], &[]);
    assert_gives(column(&["2,400", "0.5"]), SUM, &["2400.5"], &["line 2", "thousands"]);
    assert_gives(column(&["2.400", "0,5"]), SUM, &["2400.5"], &["line 2", "thousands"]);

    // Beyond the sample, a value can confirm the first reading but cannot change it.
    let far_apart = |first, last| column(&[&[first][..], &["0"; 20_000], &[last]].concat());
    assert_gives(far_apart("2,400", "0.5"), SUM, &["2400.5"], &["line 2", "thousands"]);
    assert_fails(far_apart("2.400", "0,5"), SUM, &["line 2:", "--decimal-comma"]);
}

#[test]
fn a_sum_of_exported_floats_is_rounded_with_a_note() {
    let floats = column(&["0.7000000000000001", "2.220446049250313e-17", "98000000.25"]);
    assert_gives(floats, SUM, &["98000000.950000000000000122204460492503"], &["rounded"]);
    assert_gives(
        column(&["1e-250", "0.5"]),
        "--agg sum:v --agg avg:v",
        &["0.5,0.25"],
        &["rounded"],
    );
    assert_gives(column(&["1e300", "1", "2.5e300"]), SUM, &["3.5e300"], &["rounded"]);
    assert_gives(column(&["1e20", "5e-1", "1e3"]), SUM, &["100000000000000001000.5"], &[]);
    let thirds = format!("0.{}", "6".repeat(50));
    assert_gives(
        column(&[&thirds]),
        MAX,
        &[&format!("{}7", &thirds[..39])],
        &["line 2", "rounded"],
    );
}

#[test]
fn tiny_and_vast_numbers_keep_their_exponents() {
    let options = "--agg min:v --agg max:v";
    assert_gives(column(&["7.5e-280", "0.01"]), options, &["7.5e-280,0.01"], &[]);
    assert_gives(column(&["-1.7E+308", "5e-324"]), options, &["-1.7e308,5e-324"], &[]);
    assert_gives(
        column(&["1e-300", "2e-300"]),
        "--agg sum:v --agg avg:v",
        &["3e-300,1.5e-300"],
        &[],
    );
    assert_fails(column(&["9e99999"]), MAX, &["line 2:", "overflow"]);
}

#[test]
fn dates_and_quantities_are_not_put_in_a_wrong_order() {
    for [less, more] in [
        ["11/30/2023", "1/2/2024"],
        ["30.11.2023", "01.02.2024"],
        ["2023-9-30", "2023-10-1"],
        ["Nov 30, 2023", "Feb 1, 2024"],
        ["30-Nov-23", "01-Feb-24"],
        ["2023-11-30 9:15", "2023-11-30 10:00"],
        ["2023-11-30, 9:15", "2023-11-30, 10:00"],
        ["2023-11-30 10:00 a.m.", "2023-11-30 09:00 p.m."],
        ["9:15", "10:00"],
        ["11:00 AM", "01:00 PM"],
        ["8 km", "12 km"],
        ["8km", "12km"],
        ["8%", "12%"],
        ["USD 8", "USD 12"],
    ] {
        let csv = column(&[less, more]);
        assert_fails(&csv, MAX, &["line 2:", less, "--compare-as-text"]);
        assert_eq!(lines(&csv, "--agg max:v --compare-as-text")[1].trim_matches('"'), less);
    }
    assert_fails(column(&["-", "8km", "12km"]), MAX, &["line 3:", "unit"]);
    for pair in [
        ["2025-01-05T09:00", "2025-01-05 17:00"],
        ["2025-01-05T09:30:00Z", "2025-01-05T09:30:00.5Z"],
        ["2025-01-05 10:00 EST", "2025-01-05 09:00 PST"],
    ] {
        assert_fails(column(&pair), MAX, &["line 3:", "format or time zone"]);
    }
    assert_gives(column(&["2025-01-05", " 2025-03-05"]), MAX, &["2025-03-05"], &[]);
    let zones = column(&["2025-01-05T10:00+02:00", "2025-01-05T09:00Z"]);
    assert_fails(zones, MAX, &["line 3:", "time zone"]);
    assert_fails(column(&["2025/01/05", "2025-01-06"]), MAX, &["line 3:", "format"]);
    assert_fails(column(&["2025-01-05", "1/6/2025"]), MAX, &["line 3:", "date"]);
    assert_gives(column(&["2025-01-05 09:30", "2024-12-31"]), MAX, &["2025-01-05 09:30"], &[]);
}

#[test]
fn other_text_with_digits_is_compared_as_text() {
    for text in ["10.0.0.1", "192.168.100.200", "3fa85f64-5717", "12 Elm Tree Road", "09:30"] {
        assert_gives(column(&[text, "00a1"]), MAX, &[text], &["as text"]);
    }
    assert_gives(column(&["3M", "Acme"]), MAX, &["Acme"], &["as text"]);
    assert_gives(column(&["DEC-101", "DEC-102"]), MAX, &["DEC-102"], &["as text"]);
    assert_gives(
        column(&["2025-01-05-b.md", "2025-01-06-a.md"]),
        MAX,
        &["2025-01-06-a.md"],
        &["as text"],
    );
    assert_gives(column(&["Up", "Heat", "12 Monkeys", "May 4"]), MAX, &["Up"], &["as text"]);
}
