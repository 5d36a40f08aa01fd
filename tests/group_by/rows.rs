//! Finding the header, the rows and the cells of a file.

use std::io::{self, Write};

use clap::Parser;

use crate::{
    example::{Args, run},
    support::{assert_fails, assert_gives, lines},
};

const SUM: &str = "--by farm --agg sum:eggs";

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
    assert_fails("k;v\na;1.5\na;0,5\n", "--by k --agg sum:v", &["line 3", "--decimal-comma"]);
    assert_fails("k;v\na;0,5\na;1.5\n", "--by k --agg sum:v", &["line 3", "decimal commas"]);
    assert_fails("k,v,v\na,1,2\n", "--by k --agg sum:v", &["\"v\"", "ambiguous"]);
    assert_fails("k,x;k\n1,2;3\n", "--by k", &["ambiguous", "--delimiter"]);
    assert_eq!(lines("k,x;k\n1,2;3\n", "--by k --delimiter ;")[1], "3,1");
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
    let missing = run(
        &Args::parse_from(["group_by", "absent.csv", "--by", "k"]),
        io::empty(),
        io::sink(),
        &mut Vec::new(),
    );
    assert!(missing.unwrap_err().to_string().contains("absent.csv"));
}

#[test]
fn a_stray_quote_is_an_error_on_the_line_where_it_opens() {
    let later_quoted_cell = "farm,note,eggs\nElm,\"brown,1\nOak,white,2\nElm,\"big\",3\nOak,x,4\n";
    assert_fails(later_quoted_cell, "--by farm", &["line 2:", "left open", "line 4"]);
    let inches = "farm\tnote\teggs\nElm\t\"brown\t1\nOak\twhite\t2\nAsh\t3\" box\t3\n";
    assert_fails(inches, "--by farm", &["line 2:", "left open", "line 4"]);
    assert_gives("farm,note\nAsh,3\" box\n", "--by note", &["\"3\"\" box\",1"], &[]);
}

#[test]
fn two_stray_quotes_that_make_a_valid_cell_get_a_note() {
    let csv = "farm,note,eggs\nElm,\"brown,1\nOak,white,2\n\nAsh,3\",3\n";
    assert_gives(csv, SUM, &["Elm,3"], &["line 2", "quoted cell", "not counted"]);
    assert_gives("farm,note,eggs\nElm,\"two\nlines\",1\n", SUM, &["Elm,1"], &[]);
}

#[test]
fn text_after_a_closing_quote_is_an_error() {
    assert_fails("t,n\n\"Big\" sale,1\nBig sale,1\n", "--by t", &["line 2:", "closing quote"]);
    assert_gives("t,n\n\"Big\" ,1\nBig,1\n", "--by t", &["Big,2"], &[]);
}

#[test]
fn quotes_escaped_with_backslashes_are_an_error() {
    assert_fails("k,v\n\"a \\\"b\\\"\",1\n", "--by k", &["line 2:", "backslash"]);
    assert_gives("k,v\n\"C:\\\",1\n", "--by k", &["C:\\,1"], &[]);
}

#[test]
fn skipped_lines_are_counted_if_they_could_be_rows() {
    assert_gives("v\n7\n\n\n8\n", "--by v", &["7,1", "8,1"], &["2 lines", "line 3", "skipped"]);
    assert_gives("v\n\"\"\n", "--by v", &[",1"], &[]);
    assert_gives("farm,eggs\n,\nElm,1\n", SUM, &["Elm,1"], &["1 line", "line 2", "skipped"]);
    assert_gives("farm,eggs\n\nElm,1\n\n", SUM, &["Elm,1"], &[]);
}

#[test]
fn a_total_gets_a_note_and_can_be_left_out() {
    for label in ["Total", "Grand total:", "TOTAL (all)", "Summe", "All", "ELM TOTAL", ""] {
        let csv = format!("id,farm,eggs\n1,Elm,1\n2,,2\n3,Oak,4\n{label},,7\n");
        assert_gives(&csv, SUM, &[",9", "Elm,1", "Oak,4"], &["line 5", "--skip-footer"]);
        assert_gives(
            &csv,
            &format!("{SUM} --skip-footer 1"),
            &[",2", "Elm,1", "Oak,4"],
            &["line 5", "left out"],
        );
    }
    let subtotal = "farm,eggs\nElm,1\nElm Total,1\nTotality,2\n";
    assert_gives(subtotal, SUM, &["Elm Total,1", "Elm,1", "Totality,2"], &["1 line (line 3)"]);

    let ragged = "farm,eggs\nElm,1\n---\n(1 row)\n\n";
    assert_fails(ragged, SUM, &["line 3:", "--skip-footer"]);
    assert_gives(ragged, &format!("{SUM} --skip-footer 2"), &["Elm,1"], &["2 lines", "line 3"]);
    assert_gives(ragged, &format!("{SUM} --skip-footer 9"), &[], &["3 lines"]);
}

#[test]
fn a_repeated_header_is_skipped_with_a_note() {
    for again in ["farm,eggs", "\u{feff}\"farm\",\"eggs\"", "farm, eggs"] {
        let csv = format!("farm,eggs\nElm,1\nOak,2\n{again}\nElm,4\n");
        assert_gives(&csv, SUM, &["Elm,5", "Oak,2"], &["line 4", "header"]);
        assert_gives(&csv, "--by farm", &["Elm,2", "Oak,1"], &["line 4", "header"]);
    }
    assert_gives("word\na\nword\n", "--by word", &["a,1", "word,1"], &["line 3", "counted"]);
}

#[test]
fn titles_above_the_header_are_skipped_with_a_note() {
    for titles in [
        "Egg report,\nPrinted 2025-03-01,\n\n",
        "Farm\n\"Spring\" figures\n\n",
        "# eggs, by farm, in all\n# draft\n#\n",
        "Printed,2025-03-01\nBy,machine\n,\n",
    ] {
        let csv = format!("{titles}farm,eggs\nElm,1\nOak,2\nElm,4\n");
        assert_gives(&csv, SUM, &["Elm,5", "Oak,2"], &["line 4"]);
        assert_gives(&csv, "--by farm", &["Elm,2", "Oak,1"], &["line 4"]);
        assert_gives(&csv, "--agg count --skip-lines 3", &["3"], &[]);
        assert_fails(format!("{csv}Oak,x\n"), SUM, &["line 8:"]);
    }
    let csv = "Egg report,\n\nfarm,eggs\nElm,1\n";
    assert_gives(csv, "--agg count", &["1"], &["line 3"]);
    assert_fails(csv, "--by hens", &["line 3:", "\"farm\", \"eggs\""]);
    assert_fails(csv, "--by farm --skip-lines 0", &["line 1:", "no column"]);
}

#[test]
fn a_row_of_data_is_not_taken_for_the_header() {
    for csv in
        ["farm,hen\nElm,Ada\nOak,Bea\n", "farm,eggs\n\nElm,1\nOak,2\n", ",farm\n0,Elm\n1,Oak\n"]
    {
        assert_fails(csv, "--by Elm", &["line 1:", "no column"]);
        assert_gives(csv, "--agg count", &["2"], &[]);
    }
}

#[test]
fn a_column_with_a_comma_in_its_name_can_be_named() {
    let csv = "\"farm, county\",\"eggs, net\",year\n\"Elm, Kent\",1,24\n\"Elm, Kent\",2,24\n";
    assert_gives(csv, "--by farm,␣county", &["\"Elm, Kent\",2"], &[]);
    let both = lines(csv, "--by year,farm,␣county --agg sum:eggs,␣net");
    assert_eq!(both, ["year,\"farm, county\",\"sum(eggs, net)\"", "24,\"Elm, Kent\",3"]);
    assert_gives("a,b,\"a,b\"\n1,2,3\n", "--by a,b", &["1,2,1"], &[]);
}

#[test]
fn trailing_delimiters_are_allowed_only_if_every_row_has_them() {
    assert_gives("farm,eggs\nElm,1,\nElm,2,\n", SUM, &["Elm,3"], &["line 2", "out of place"]);
    assert_gives("farm,eggs,\nElm,1\nElm,2\n", SUM, &["Elm,3"], &[]);
    assert_fails("farm,eggs,note\nElm,1,\nOak, Kent,2,\n", "--by farm", &["line 3:", "4 fields"]);
}

#[test]
fn utf_16_is_read_by_its_byte_order_mark() {
    let text = "\u{feff}farm\teggs\r\nÅby\t1\r\nÅby\t2\r\n";
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_gives(Vec::from_iter(text.encode_utf16().flat_map(to_bytes)), SUM, &["Åby,3"], &[]);
    }
    let unmarked = Vec::from_iter(text.encode_utf16().skip(1).flat_map(u16::to_le_bytes));
    assert_fails(&unmarked, SUM, &["--encoding utf-16le"]);
    assert_gives(&unmarked, &format!("{SUM} --encoding utf-16le"), &["Åby,3"], &[]);
}

#[test]
fn another_encoding_is_suggested_and_then_read() {
    let csv = b"ferme,\x9cufs\nB\xe9ziers,1\nB\xe9ziers,1\n";
    assert_fails(csv, "--by œufs", &["line 1:", "--encoding windows-1252"]);
    assert_gives(csv, "--by œufs,ferme --encoding windows-1252", &["1,Béziers,2"], &[]);
    assert_fails(b"v\n1\xa0250\n", "--agg sum:v", &["line 2:", "--encoding windows-1252"]);
    assert_fails(csv, "--encoding klingon", &["klingon", "such as"]);
}

#[test]
fn a_file_that_is_not_text_is_refused() {
    let gzip = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\xe6\x02\0";
    let (parquet, xlsx) = (b"PAR1\x15\x04\x15\x10", b"PK\x03\x04\x14\0\x06\0");
    for bytes in [&gzip[..], parquet, xlsx] {
        assert_fails(bytes, "--by k", &["not a text file"]);
        assert_fails(bytes, "--agg count", &["not a text file"]);
    }
    assert_gives("k\x01v\na\x011\n", "--by k --delimiter \x01", &["a,1"], &[]);
}

#[test]
fn a_dash_is_standard_input_and_any_other_name_is_a_file() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"k\nfile\n").unwrap();
    for (name, expected) in
        [("-", "k,count\npipe,1\n"), (file.path().to_str().unwrap(), "k,count\nfile,1\n")]
    {
        let (args, mut out) = (Args::parse_from(["group_by", name, "--by", "k"]), Vec::new());
        run(&args, &b"k\npipe\n"[..], &mut out, &mut Vec::new()).unwrap();
        assert_eq!(out, expected.as_bytes());
    }
    assert_fails("k\na,b\n", "--by k", &["standard input, line 2:"]);
}

#[test]
fn lines_are_counted_across_reads_of_the_file() {
    // The padding moves a CRLF across the end of each buffer.
    for padding in 0..5 {
        let rows = "a,1\r\n".repeat(30_000);
        let csv = format!("k,v{}\r\n{rows}b,x\r\n", " ".repeat(padding));
        assert_fails(csv, "--by k --agg sum:v", &["line 30002:"]);
    }
}

#[test]
fn titles_are_told_from_the_header_with_no_name_to_go_by() {
    for csv in [
        "Egg report\nfarm,2023,2024\nElm,1,2\n",
        "Egg report,,\nfarm,2023,2024\nElm,1,2\n",
        "# made by x, v2\nfarm,eggs\nElm,1\n",
        "# draft\nfarm\nElm\n",
    ] {
        assert_gives(csv, "--agg count", &["1"], &["line 2", "\"farm\""]);
    }
    assert_gives(
        "Report,Eggs\n\nfarm,eggs\nElm,1\n",
        "--agg count",
        &["2"],
        &["line 1", "--skip-lines"],
    );
    assert_gives("farm,hen,\nElm,Ada,new\nOak,Bea,\n", "--agg count", &["2"], &["line 1"]);
    assert_gives("# has: id, farm\nid,farm\n1,Elm\n", "--by farm", &["Elm,1"], &["line 2"]);
}

#[test]
fn a_first_table_is_not_skipped_as_a_title() {
    assert_fails("farm,eggs\nElm,1\n\nfarm,eggs,hens\nOak,5,1\nAsh,6,1\n", SUM, &["line 4:"]);
}

#[test]
fn values_that_resemble_the_header_or_its_padding_are_kept() {
    assert_gives("x,y\nX,Y\n", "--by x", &["X,1"], &[]);
    assert_gives("k, v\n b, y\nb, y\n", "--by k,v", &[" b,y,1", "b,y,1"], &[]);
}

#[test]
fn bytes_that_the_named_encoding_lacks_are_an_error() {
    assert_fails(
        b"k,v\nA\xe9,1\nA\xe8,2\n",
        "--by k --encoding shift_jis",
        &["line 2:", "encoding"],
    );
}
