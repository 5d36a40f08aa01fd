//! The aggregates and their output, also after spills.

use std::{collections::BTreeMap, fmt::Write as _, io};

use tpchgen::{distribution::Distributions, generators::LineItemGenerator, text::TextPool};

use crate::{
    example::is_closed_pipe,
    support::{assert_fails, assert_gives, lines, run_on},
};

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

/// Rows for `keys` groups in each of several rounds, so that every group is spilled between its
/// rows.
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
fn with_no_key_the_file_is_one_group() {
    assert_eq!(lines("k,v\na,1\nb,2\n", "--agg count"), ["count", "2"]);
    assert_gives("k;v\na,b;1\nc;2\n", "", &["2"], &[]);
    assert_gives(
        "k,v\na,1\nb,2\n",
        "--agg sum:v --agg distinct:k --agg list:k",
        &["3,2,\"a,b\""],
        &[],
    );
    assert_gives("k,v\n", "--agg count --agg sum:v --agg max:v --agg distinct:k", &["0,,,0"], &[]);
    assert_gives("", "--agg count", &["0"], &[]);
    assert_gives(rounds("k,v", 3000, &["1"]), "--agg count", &["3000"], &[]);
}

#[test]
fn formulas_stay_as_written_unless_they_are_escaped() {
    let csv = "k,v\n=2*3,3\n=2*3,4\n=\"01\",1\n";
    assert_gives(csv, "--by k", &["\"=\"\"01\"\"\",1", "=2*3,2"], &[]);
    assert_gives(csv, "--by k --escape-formulas", &["\"'=\"\"01\"\"\",1", "'=2*3,2"], &[]);

    let options = "--by @k --agg list:t --agg max:t --agg sum:v --escape-formulas";
    let expected = ["'@k,list(t),max(t),sum(v)", "' +a,'-b,'-b,-1", "-5,'@c,'@c,-2"];
    assert_eq!(lines("@k,t,v\n +a,-b,-1\n-5,@c,-2\n", options), expected);
}
