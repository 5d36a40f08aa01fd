//! The `group_by` example, from its command line to its output.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    io::{self, Write},
};

use clap::Parser;
use tpchgen::{distribution::Distributions, generators::LineItemGenerator, text::TextPool};

use crate::group_by::{Args, is_closed_pipe, run};

fn run_on(csv: &[u8], options: &str, out: impl Write) -> Result<(), Box<dyn std::error::Error>> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(csv)?;
    let path = file.path().to_str().expect("the temporary directory has a UTF-8 name");
    run(&Args::try_parse_from(["group_by", path].into_iter().chain(options.split(' ')))?, out)
        .map(drop)
}

/// The header and then the sorted lines of the output, with bytes outside ASCII escaped.
fn lines(csv: impl AsRef<[u8]>, options: &str) -> Vec<String> {
    let mut out = Vec::new();
    run_on(csv.as_ref(), options, &mut out).unwrap();
    let escaped = out.escape_ascii().to_string().replace("\\\"", "\"");
    let mut lines: Vec<_> = escaped.split_terminator("\\n").map(String::from).collect();
    lines[1..].sort();
    lines
}

#[track_caller]
fn assert_fails(csv: impl AsRef<[u8]>, options: &str, words: &[&str]) {
    let message = run_on(csv.as_ref(), options, io::sink()).unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn every_aggregate_at_once_with_empty_cells_skipped() {
    let csv = "k,v\na,10\nb,\na,9.50\na,\na,10\nc,-1\n";
    let options = "--by k --agg list:v --agg count --agg sum:v --agg min:v --agg max:v --agg avg:v --agg distinct:v";
    let expected = [
        "k,list(v),count,sum(v),min(v),max(v),avg(v),distinct(v)",
        "a,\"10,9.50,10\",4,29.50,9.50,10,9.833333333333333333,2",
        "b,,1,,,,,0",
        "c,-1,1,-1,-1,-1,-1,1",
    ];
    assert_eq!(lines(csv, options), expected);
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
    assert_fails("k,v\na,1\na,n/a\n", "--by k --agg max:v", &["line 3", "n/a", "not a number"]);
    assert_fails("k,v\na,n/a\na,1\n", "--by k --agg max:v", &["line 3", "not a number"]);
}

#[test]
fn keys_are_kept_as_written_and_apart() {
    let csv = b"a,b,v\nab,c,1\na,bc,1\n01,,1\n1,,1\n,1,1\n 1,,1\n\"x,\"\"y\",\xff,1\n\"ab\",c,1\n";
    let expected =
        ["a,b,count", " 1,,1", "\"x,\"\"y\",\\xff,1", ",1,1", "01,,1", "1,,1", "a,bc,1", "ab,c,2"];
    assert_eq!(lines(csv, "--by a,b --agg count"), expected);
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    for csv in [
        "\u{feff}k,v\na,1\nb,2\na,3\n",
        "\u{feff}\"k\",\"v\"\r\n\"a\",\"1\"\r\nb,2\r\na,3",
        "k,v\ra,1\rb,2\ra,3\r",
        "k;v;note\na;1;x,y\nb;2;\na;3;\n",
        "k\tv\na\t1\nb\t2\na\t3\n",
        "\n,\nk,v\n\na,1\n  \nb,2\n,\na,3\n\n",
        "sep=;\r\nk;v\r\na;1\r\nb;2\r\na;3\r\n",
        " K , V\na,1\nb,2\na,3\n",
    ] {
        assert_eq!(lines(csv, "--by k --agg sum:v"), ["k,sum(v)", "a,4", "b,2"], "{csv:?}");
    }
    assert_eq!(lines("k;v\na;2\na;1,5\na;\u{2212}1,125\n", "--by k --agg sum:v")[1], "a,2.375");
    assert_eq!(lines("k;v\na;1,250\n", "--by k --agg sum:v --decimal-comma")[1], "a,1.250");
    assert_eq!(lines("k,v\n", "--by k --agg sum:v"), ["k,sum(v)"]);
}

#[test]
fn ambiguous_files_are_refused_with_the_cause() {
    assert_fails("k;v\na;1,234\n", "--by k --agg sum:v", &["line 2", "1,234", "--decimal-comma"]);
    assert_fails("k;v\na;1.234\na;0,5\n", "--by k --agg sum:v", &["line 3", "--decimal-comma"]);
    assert_fails("k;v\na;0,5\na;1.234\n", "--by k --agg sum:v", &["line 3", "decimal commas"]);
    assert_fails("k,v,v\na,1,2\n", "--by k --agg sum:v", &["\"v\"", "ambiguous"]);
    assert_fails("k,x;k\n1,2;3\n", "--by k", &["ambiguous", "--delimiter"]);
    assert_eq!(lines("k,x;k\n1,2;3\n", "--by k --delimiter ;")[1], "3,1");
    assert_fails(b"\xff\xfek\0\n\0", "--by k", &["UTF-16"]);
}

#[test]
fn errors_name_the_problem_and_its_line() {
    assert_fails("", "--by k", &["empty"]);
    assert_fails("k,v\n", "--by k --agg sum:price", &["line 1", "\"price\"", "\"k\", \"v\""]);
    assert_fails("k,v\na,1\nb\n", "--by k", &["line 3", "1 fields", "has 2"]);
    assert_fails("k,v\na,1\nb,\"2\nc,3\n", "--by k", &["line 3", "quote"]);
    for end in ["\n", "\r\n", "\r"] {
        let csv = ["k,v", "\"two", "lines\",1", "", "", "a,12x", ""].join(end);
        assert_fails(csv, "--by k --agg sum:v", &["line 6", "\"12x\"", "\"v\"", "not a number"]);
    }
    for value in ["-", ".", "1e", "1.2.3", "NaN", "0x10"] {
        assert_fails(
            format!("k,v\na,{value}\n"),
            "--by k --agg avg:v",
            &["line 2", "not a number"],
        );
    }
    assert_fails("k\na\n", "--by k --memory 1KiB", &["1024", "minimum", "256 KiB"]);
    assert_fails("k\na\n", "--by k --memory lots", &["lots", "such as 512KiB"]);
    assert_fails("k\na\n", "--by k --agg median:k", &["median", "distinct:COL"]);
    assert_fails(format!("k\na\n{}\n", "x".repeat(3 << 20)), "--by k", &["line 3", "too large"]);
    let missing = run(&Args::parse_from(["group_by", "absent.csv", "--by", "k"]), io::sink());
    assert!(missing.unwrap_err().to_string().contains("absent.csv"));
}

#[test]
fn a_closed_pipe_is_told_from_other_errors() {
    for rows in [1, 100_000] {
        let csv: String = (0..=rows).map(|row| format!("{row}\n")).collect();
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert!(is_closed_pipe(&*run_on(csv.as_bytes(), "--by 0", writer).unwrap_err()));
        assert!(!is_closed_pipe(&*run_on(csv.as_bytes(), "--by 0", &mut [0; 2][..]).unwrap_err()));
    }
}

#[test]
fn lineitem_at_the_smallest_limit_matches_an_unbounded_map() {
    let distributions = Distributions::static_default();
    let text = TextPool::new(1 << 20, distributions);
    let lineitem =
        LineItemGenerator::new_with_distributions_and_text_pool(0.01, 1, 1, distributions, &text);
    let mut csv = String::from("l_orderkey,l_comment,l_quantity\n");
    let mut models = [("l_orderkey", BTreeMap::new()), ("l_comment", BTreeMap::new())];
    for item in lineitem.iter() {
        let keys = [item.l_orderkey.to_string(), item.l_comment.replace(',', "")];
        writeln!(csv, "{},{},{}", keys[0], keys[1], item.l_quantity).unwrap();
        for ((_, model), key) in models.iter_mut().zip(keys) {
            *model.entry(key).or_insert(0) += item.l_quantity;
        }
    }
    for (column, model) in models {
        let mut expected: Vec<_> = model.iter().map(|(key, sum)| format!("{key},{sum}")).collect();
        expected.sort();
        assert!(
            lines(&csv, &format!("--by {column} --agg sum:l_quantity --memory 256KiB"))[1..]
                == expected
        );
    }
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
fn numbers_that_cannot_be_read_are_not_compared_as_text() {
    for value in ["9,000.50", "9.000,50", "9\u{a0}000,50", "$9", "9 €", "9%"] {
        assert_fails(
            format!("k,v\na,\"{value}\"\n"),
            "--by k --agg max:v",
            &["line 2", "thousands"],
        );
    }
    assert_fails("k,v\na,9e99999\n", "--by k --agg max:v", &["line 2", "overflow"]);
    assert_eq!(lines("k,v\na,10.0.0.1\n", "--by k --agg max:v")[1], "a,10.0.0.1");
}

#[cfg(target_os = "linux")]
#[test]
fn errors_name_the_right_line_of_a_pipe() {
    use std::os::fd::AsRawFd;

    for end in ["\n", "\r\n"] {
        for row in ["b,x", "\"b\nc\",x", "b,\"open"] {
            let (reader, mut writer) = io::pipe().unwrap();
            writer.write_all(["k,v", "a,1", "", row, "d,1", ""].join(end).as_bytes()).unwrap();
            drop(writer);
            let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
            let args = Args::parse_from(["group_by", &path, "--by", "k", "--agg", "sum:v"]);
            let message = run(&args, io::sink()).unwrap_err().to_string();
            assert!(message.contains("line 4:"), "{message}");
        }
    }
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

/// Rows for `keys` groups in each of several rounds, so that every group is spilled between its rows.
fn rounds(header: &str, keys: usize, cells: &[&str]) -> String {
    let rows = cells.iter().flat_map(|cells| (0..keys).map(move |key| format!("{key},{cells}\n")));
    format!("{header}\n{}", String::from_iter(rows))
}

#[test]
fn every_aggregate_survives_spills_with_its_order_and_its_empty_cells() {
    // The first round is empty, so the type of a column is learnt only after many batches.
    let csv = rounds("k,j,v,t,e", 5000, &[",,,", ",1.0,b,", ",-2,,", ",1,a,", ",-2.00,b,"]);
    let options = "--by k,j --memory 256KiB --agg min:v --agg min:t --agg avg:e --agg max:v --agg count \
                   --agg max:t --agg avg:v --agg max:e --agg sum:v --agg distinct:t --agg list:v";
    let results = "-2,a,,1.0,5,b,-0.50,,-2.00,2,\"1.0,-2,1,-2.00\"";
    let mut expected: Vec<_> = (0..5000).map(|key| format!("{key},,{results}")).collect();
    expected.sort();
    assert!(lines(csv, options)[1..] == expected);
}

#[test]
fn an_overflow_survives_spills() {
    let nines = "9".repeat(38);
    let csv = rounds(&format!("k,v\nbig,{nines}\nbig,{nines}"), 20_000, &["1"]) + "big,-1\n";
    assert_fails(csv, "--by k --agg sum:v --memory 256KiB", &["overflow", "\"big\""]);
}

#[test]
fn a_row_too_large_for_the_limit_is_named_by_its_line_however_late_it_is_refused() {
    // The shorter row fits in a table, and is refused only when the rows after it cause a spill.
    for length in [70 << 10, 300 << 10] {
        let csv = rounds(&format!("k,v\na,1\n{},2", "x".repeat(length)), 50_000, &["1"]);
        for aggregate in ["count", "sum:v", "distinct:v"] {
            let options = format!("--by k --agg {aggregate} --memory 256KiB");
            assert_fails(&csv, &options, &["line 3:", "one row needs"]);
        }
    }
}

#[test]
fn min_and_max_order_numbers_by_value_and_keep_the_first_of_equal_ones() {
    let (least, greatest) = (i128::MIN.to_string(), i128::MAX.to_string());
    let tiny = format!("0.{}1", "0".repeat(199));
    let (zero, minus_tiny) = (format!("0.{}", "0".repeat(200)), format!("-{tiny}"));
    // These are in ascending order, and the numbers within one string are equal.
    let ascending = format!(
        "{least},-100 -100.0,-10.01,-10,-9.99,-1.25,-1.2 -1.20,-1,-0.05,{minus_tiny},0 0.00 {zero},\
         {tiny},0.05,1 1.000,1.2,1.25,9.99,10,10.01,100 100.0,{greatest}"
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
