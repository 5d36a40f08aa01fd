//! One table, written in many dialects, gives one result.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::support::run_on;

const CASES: u64 = 400;
const KEYS: [&str; 9] =
    ["Elm", "Åby", "Kent, UK", "a;b|c", "3\" box", "\"Big\" oak", "two\nlines", "NA", "007"];

/// A key, and an amount in cents unless it is missing.
type Row = (&'static str, Option<i64>);

#[derive(Debug)]
struct Dialect {
    delimiter: &'static str,
    line_break: &'static str,
    quotes_all: bool,
    point: char,
    thousands: &'static str,
    missing: &'static str,
    titles: &'static [&'static str],
    trailing_delimiter: bool,
    repeats_header: bool,
    has_blank_lines: bool,
    has_total: bool,
    ends_with_line_break: bool,
    encoding: &'static str,
}

impl Dialect {
    fn random(rng: &mut SmallRng) -> Self {
        let marks = [('.', ""), ('.', ","), ('.', "'"), (',', ""), (',', "."), (',', "\u{a0}")];
        let (point, thousands) = *marks.choose(rng).unwrap();
        let titles: [&[&str]; 4] = [&[], &[""], &["Takings", "Printed today", ""], &["# a, b; c"]];
        Self {
            delimiter: [",", ";", "\t", "|", ", "].choose(rng).unwrap(),
            line_break: ["\n", "\r\n", "\r"].choose(rng).unwrap(),
            quotes_all: rng.random(),
            point,
            thousands,
            missing: ["", "NA", "N/A", "#N/A", "NULL", "\\N"].choose(rng).unwrap(),
            titles: titles.choose(rng).unwrap(),
            trailing_delimiter: rng.random(),
            repeats_header: rng.random(),
            has_blank_lines: rng.random(),
            has_total: rng.random(),
            ends_with_line_break: rng.random(),
            encoding: ["utf-8", "marked utf-8", "utf-16le", "utf-16be", "windows-1252"]
                .choose(rng)
                .unwrap(),
        }
    }

    fn amount(&self, cents: i64) -> String {
        let mut whole = (cents.abs() / 100).to_string();
        for at in (1..whole.len()).rev().skip(2).step_by(3) {
            whole.insert_str(at, self.thousands);
        }
        format!("{}{whole}{}{:02}", if cents < 0 { "-" } else { "" }, self.point, cents.abs() % 100)
    }

    fn line(&self, cells: [&str; 3]) -> String {
        let cells = cells.map(|cell| {
            let is_special = cell.contains(['"', '\n']) || cell.contains(&self.delimiter[..1]);
            if self.quotes_all || is_special {
                format!("\"{}\"", cell.replace('"', "\"\""))
            } else {
                cell.into()
            }
        });
        cells.join(self.delimiter) + if self.trailing_delimiter { self.delimiter } else { "" }
    }

    /// The file, and the options that it needs.
    fn write(&self, table: &[Row]) -> (Vec<u8>, String) {
        let header = self.line(["id", "place, county", "amount"]);
        let mut lines: Vec<_> = self.titles.iter().map(|title| title.to_string()).collect();
        lines.push(header.clone());
        for (id, (key, cents)) in table.iter().enumerate() {
            let amount = cents.map_or(self.missing.into(), |cents| self.amount(cents));
            lines.push(self.line([&id.to_string(), key, &amount]));
            lines.extend((self.repeats_header && id % 7 == 3).then(|| header.clone()));
            lines.extend((self.has_blank_lines && id % 5 == 0).then(String::new));
        }
        lines.extend(self.has_total.then(|| self.line(["Total", "", "1"])));
        lines.extend(self.ends_with_line_break.then(String::new));

        let text = lines.join(self.line_break);
        let marked = format!("\u{feff}{text}");
        let mut options = format!("--skip-footer {}", u8::from(self.has_total));
        let bytes = match self.encoding {
            "utf-8" => text.into(),
            "marked utf-8" => marked.into(),
            "utf-16le" => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "utf-16be" => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => {
                options += " --encoding windows-1252";
                encoding_rs::WINDOWS_1252.encode(&text).0.into()
            }
        };
        (bytes, options)
    }
}

/// The count, the sum and the maximum for each key.
fn expected(table: &[Row]) -> BTreeMap<String, [String; 3]> {
    let show = |cents: Option<i64>| {
        cents.map_or(String::new(), |cents| format!("{:.2}", cents as f64 / 100.0))
    };
    let groups = table.iter().map(|&(key, _)| {
        let rows = || table.iter().filter(move |row| row.0 == key);
        let amounts = || rows().filter_map(|row| row.1);
        (
            key.into(),
            [
                rows().count().to_string(),
                show(amounts().reduce(|a, b| a + b)),
                show(amounts().max()),
            ],
        )
    });
    groups.collect()
}

#[test]
fn a_table_gives_the_same_result_in_every_dialect() {
    for seed in 0..CASES {
        // Twenty dialects share each table.
        let rng = &mut SmallRng::seed_from_u64(seed / 20);
        let table: Vec<Row> = (0..rng.random_range(1..40))
            .map(|_| {
                let bound = 10i64.pow(rng.random_range(1..12));
                (
                    *KEYS.choose(rng).unwrap(),
                    rng.random_bool(0.8).then(|| rng.random_range(-bound..bound)),
                )
            })
            .collect();
        let dialect = Dialect::random(&mut SmallRng::seed_from_u64(seed));
        let (file, options) = dialect.write(&table);

        let options =
            format!("--by place,␣county --agg count --agg sum:amount --agg max:amount {options}");
        let mut out = Vec::new();
        run_on(&file, &options, &mut out)
            .unwrap_or_else(|error| panic!("seed {seed}, {dialect:?}: {error}"));
        let rows = csv::Reader::from_reader(&out[..]).into_records().map(Result::unwrap);
        let found: BTreeMap<_, _> = rows
            .map(|row| (row[0].to_owned(), [1, 2, 3].map(|cell| row[cell].to_owned())))
            .collect();
        assert_eq!(found, expected(&table), "seed {seed}, {dialect:?}");
    }
}
