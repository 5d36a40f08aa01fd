//! Seven of the group-by queries of H2O.ai's db-benchmark, on input in Arrow's layouts.

mod column_api;
mod input;
mod row_api;
mod table;

use std::{
    fmt::Debug,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use clap::{Parser, ValueEnum, builder::RangedU64ValueParser};

use self::{
    input::{IDS, Input, Variant},
    table::{Column, Table},
};
use crate::timing::keep_best;

/// The most rows in one push, and the most groups in one batch of the result.
const BATCH_ROWS: usize = 8192;

#[derive(Parser)]
pub struct Args {
    /// The cases to run [default: all]
    cases: Vec<Case>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    variants: Vec<Variant>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    apis: Vec<Api>,
    #[arg(long, value_delimiter = ',', default_value = "4GiB,4MiB")]
    limits: Vec<ByteSize>,
    /// The numbers of threads, which share the limit
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = at_least_one())]
    threads: Vec<usize>,
    /// As in db-benchmark, id3 and id6 have one value for every 100 rows
    #[arg(long, default_value_t = 10_000_000, value_parser = at_least_one())]
    rows: usize,
    #[arg(long, default_value_t = 3, value_parser = at_least_one())]
    runs: usize,
    /// Run once more, and write each answer to DIR/VARIANT-CASE-API-THREADS-LIMIT
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Write each input to DIR/VARIANT, or to DIR/sorted-COLUMN
    #[arg(long, value_name = "DIR")]
    dump_input: Option<PathBuf>,
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// sum(v1) by id1
    Q1,
    /// sum(v1) by id1, id2
    Q2,
    /// sum(v1), avg(v3) by id3
    Q3,
    /// avg(v1), avg(v2), avg(v3) by id4
    Q4,
    /// sum(v1), sum(v2), sum(v3) by id6
    Q5,
    /// max(v1) - min(v2) by id3
    Q7,
    /// sum(v3), count(*) by all six ids
    Q10,
}

impl Case {
    fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Q1 => &["id1"],
            Self::Q2 => &["id1", "id2"],
            Self::Q3 | Self::Q7 => &["id3"],
            Self::Q4 => &["id4"],
            Self::Q5 => &["id6"],
            Self::Q10 => &IDS,
        }
    }

    /// Makes a table for the answer: the keys, and then the aggregates as `a0`, `a1` and so on.
    ///
    /// Every aggregate is stored as a float, which is exact for these integers. q7 has two, since
    /// the operator evaluates no expressions; whoever checks the answer subtracts them.
    fn empty_answer(self, input: &Table) -> Table {
        let aggregates = match self {
            Self::Q1 | Self::Q2 => 1,
            Self::Q3 | Self::Q7 | Self::Q10 => 2,
            Self::Q4 | Self::Q5 => 3,
        };
        let keys = self.keys().iter().map(|&key| (key.into(), input.column(key).empty_like()));
        Table::new(keys.chain((0..aggregates).map(|nth| (format!("a{nth}"), Column::float()))))
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Api {
    /// Keys and aggregates chosen at run time, over batches of columns
    Column,
    /// Types fixed at compile time. Runs only on the random variant, with one thread
    Row,
}

/// One way to run a case.
#[derive(Clone, Copy)]
struct Setting {
    api: Api,
    threads: usize,
    limit: usize,
}

impl Setting {
    fn applies_to(self, variant: Variant) -> bool {
        match self.api {
            Api::Column => true,
            Api::Row => variant == Variant::Random && self.threads == 1,
        }
    }

    /// Runs `case`. The groups are added to `answer` if there is one, and otherwise discarded.
    fn run(self, case: Case, input: &Table, answer: Option<&mut Table>) -> Outcome {
        let outcome = match self.api {
            Api::Column => column_api::run(case, input, self, answer),
            Api::Row => row_api::run(case, input, self.limit, answer),
        };
        assert!(outcome.peak <= self.limit);
        outcome
    }
}

/// What one run reports besides its time.
#[derive(Default)]
struct Outcome {
    longest_push: Duration,
    longest_next: Duration,
    /// The peak of the account above the operators.
    peak: usize,
    spilled_bytes: u64,
    depth: usize,
}

/// Cuts `rows` into the ranges that are pushed.
fn batches(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(BATCH_ROWS).map(move |from| from..rows.end.min(from + BATCH_ROWS))
}

fn name_of(choice: impl Debug) -> String {
    format!("{choice:?}").to_lowercase()
}

fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

fn settings(args: &Args, variant: Variant) -> Vec<Setting> {
    let mut settings = Vec::new();
    for &api in or_all(&args.apis) {
        for &threads in &args.threads {
            let limits = args.limits.iter().map(|limit| limit.as_u64() as usize);
            settings.extend(limits.map(|limit| Setting { api, threads, limit }));
        }
    }
    settings.retain(|setting| setting.applies_to(variant));
    settings
}

/// Prints the line for one setting: its best time, and a summary of what its runs reported.
fn print_line(labels: &[String], seconds: f64, runs: &[Outcome]) {
    // The scheduler can stretch any one call, so this takes the run with the shortest such call.
    let milliseconds = |longest: fn(&Outcome) -> Duration| {
        runs.iter().map(longest).min().unwrap_or_default().as_secs_f64() * 1e3
    };
    println!(
        "{}\t{seconds:.6}\t{:.2}\t{:.2}\t{}\t{}\t{}",
        labels.join("\t"),
        milliseconds(|run| run.longest_push),
        milliseconds(|run| run.longest_next),
        runs.iter().map(|run| run.peak).max().unwrap_or(0),
        runs.iter().map(|run| run.spilled_bytes).max().unwrap_or(0),
        runs.iter().map(|run| run.depth).max().unwrap_or(0),
    );
}

fn dump(table: &Table, dir: &Path) {
    table.dump(dir).unwrap_or_else(|error| panic!("cannot write {}: {error}", dir.display()));
}

fn measure(case: Case, variant: Variant, input: &Table, args: &Args) {
    let settings = settings(args, variant);
    let mut results: Vec<_> = settings.iter().map(|_| (f64::MAX, Vec::new())).collect();
    for _ in 0..args.runs {
        for (setting, (seconds, runs)) in settings.iter().zip(&mut results) {
            runs.push(keep_best(seconds, || setting.run(case, input, None)));
        }
    }

    for (setting, (seconds, runs)) in settings.into_iter().zip(results) {
        let Setting { api, threads, limit } = setting;
        let labels =
            [name_of(variant), name_of(case), name_of(api), threads.to_string(), limit.to_string()];
        print_line(&labels, seconds, &runs);
        if let Some(dir) = &args.dump {
            let mut answer = case.empty_answer(input);
            setting.run(case, input, Some(&mut answer));
            dump(&answer, &dir.join(labels.join("-")));
        }
    }
}

pub fn run(args: &Args) {
    println!("variant\tcase\tapi\tthreads\tlimit\tseconds\tpush_ms\tnext_ms\tpeak\tspilled\tdepth");
    for &variant in or_all(&args.variants) {
        if settings(args, variant).is_empty() && args.dump_input.is_none() {
            eprintln!("skipping {}: no chosen API runs on it", name_of(variant));
            continue;
        }
        // Cases that read the same table run together, so that each table is generated once.
        let input_of = |case: &Case| Input::new(variant, case.keys()[0]);
        let mut cases = or_all(&args.cases).to_vec();
        while let Some(input) = cases.first().map(input_of) {
            let table = input.generate(args.rows);
            if let Some(dir) = &args.dump_input {
                dump(&table, &dir.join(input.name()));
            }
            for case in cases.extract_if(.., |case| input_of(case) == input) {
                measure(case, variant, &table, args);
            }
        }
    }
}
