//! The `sql` example, run as a program.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{lineitem, stock};

/// Returns standard output, or `Err` for a failure, and standard error.
fn sql(folder: &Path, arguments: &[&str]) -> (Result<String, ()>, String) {
    // `cargo test` builds the examples beside the folder of this test's own program.
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/sql");
    let output = Command::new(program).current_dir(folder).args(arguments).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.success().then_some(out).ok_or(()), errors)
}

#[tokio::test]
async fn it_joins_parquet_with_csv_within_the_limit_and_reports_who_held_what() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lineitem.parquet");
    let rows = stock(1).read_table(lineitem()).unwrap();
    rows.write_parquet(path.to_str().unwrap(), Default::default(), None).await.unwrap();
    fs::write(folder.path().join("n.csv"), "number,name\n1,one\n7,\"se,ven\"\n").unwrap();

    let query = "SELECT name, rows FROM names JOIN (SELECT l_linenumber, count(*) AS rows FROM \
        (SELECT DISTINCT l_orderkey, l_linenumber FROM lineitem) GROUP BY 1) ON number = l_linenumber ORDER BY 1";
    let arguments = ["--memory", "4MiB", "--report", query, "lineitem.parquet", "names=n.csv"];
    let (output, report) = sql(folder.path(), &arguments);
    assert!(output.expect(&report).starts_with("name,rows\none,45000\n\"se,ven\",6"));
    assert!(report.contains("hard limit 4 MiB") && report.contains("Aggregate["), "{report}");

    let query = "SELECT count(a.l_comment || b.l_comment) FROM lineitem a JOIN lineitem b USING (l_orderkey)";
    let (output, errors) = sql(folder.path(), &["--memory", "2MiB", query, "lineitem.parquet"]);
    assert!(output.is_err() && errors.contains("HashJoinInput"), "{errors}");
}

#[test]
fn it_reads_files_as_they_are_saved_or_says_what_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let sum_of = |name: &str, text: &str, more: &[&str]| {
        fs::write(folder.path().join(name), text).unwrap();
        sql(folder.path(), &[&["SELECT sum(a) AS a FROM t", &format!("t={name}")], more].concat())
    };
    let late_fraction = format!("a,b\n{}3.5,x\n", "0,x\n".repeat(2000));
    for (name, text, more) in [
        ("mark.csv", "\u{feff}a,b\r\n1.5,\"two\r\nlines\"\r\n2,x", &[][..]),
        ("copy [1].CSV", &late_fraction, &[]),
        ("tabs.tsv", "a\tb\n3.5\tx\n", &[]),
        ("semicolons.csv", "b; a \nx;3.5\n", &[]),
        ("colons.csv", "a:b\n3.5:x\n", &["--delimiter", ":"]),
    ] {
        assert_eq!(sum_of(name, text, more), (Ok("a\n3.5\n".to_owned()), String::new()), "{name}");
    }
    assert!(sum_of("notes.txt", "a\n1\n", &[]).1.contains("must end in"));
    assert!(sql(folder.path(), &["SELECT 1", "absent.csv"]).1.contains("absent.csv: "));
}
