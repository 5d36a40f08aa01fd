//! Four aggregations of TPC-H `lineitem` at several memory limits, beside an unbounded hashbrown
//! map.

use std::{
    fs::File,
    hash::{BuildHasher, Hash},
    hint::black_box,
    path::PathBuf,
};

use bytesize::ByteSize;
use clap::{Parser, ValueEnum};
use hashbrown::HashMap;
use memctx::{
    Account, Limit,
    aggregate::{Aggregate, Aggregator, Concat, Count, Key, Stats, Sum},
};
use tpchgen::generators::LineItemGenerator;

use crate::timing::keep_best;

#[derive(Parser)]
pub struct Args {
    /// The cases to run [default: all]
    cases: Vec<Case>,
    /// TPC-H's scale factor
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    #[arg(long, value_delimiter = ',', default_value = "1MiB,4MiB,16MiB,4GiB")]
    limits: Vec<ByteSize>,
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// Leave out the hashbrown map, and with it the check of the answers
    #[arg(long)]
    no_map: bool,
    /// Also write each result to CASE-LIMIT.csv in this directory
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// sum(l_quantity) by l_orderkey
    Orders,
    /// sum(l_quantity) by l_partkey, l_suppkey
    Partsupp,
    /// count(*) by l_comment
    Comments,
    /// string_agg(l_comment, ',') by l_suppkey
    Lists,
}

/// The columns, laid out as in Arrow.
#[derive(Default)]
struct Lineitem {
    orderkey: Vec<i64>,
    partkey: Vec<i64>,
    suppkey: Vec<i64>,
    quantity: Vec<i64>,
    comment_offsets: Vec<u32>,
    comment_bytes: Vec<u8>,
}

impl Lineitem {
    fn generate(scale: f64) -> Self {
        let mut table = Self { comment_offsets: vec![0], ..Self::default() };
        for item in LineItemGenerator::new(scale, 1, 1).iter() {
            table.orderkey.push(item.l_orderkey);
            table.partkey.push(item.l_partkey);
            table.suppkey.push(item.l_suppkey);
            table.quantity.push(item.l_quantity);
            table.comment_bytes.extend_from_slice(item.l_comment.as_bytes());
            table
                .comment_offsets
                .push(table.comment_bytes.len().try_into().expect("under 4 GiB of text"));
        }
        table
    }

    fn comments(&self) -> impl Iterator<Item = &[u8]> {
        self.comment_offsets
            .windows(2)
            .map(|ends| &self.comment_bytes[ends[0] as usize..ends[1] as usize])
    }
}

/// One field of a result.
#[derive(Clone, Copy, Hash)]
enum Field<'a> {
    Number(i64),
    Text(&'a [u8]),
}
use Field::{Number, Text};

/// Takes the rows of a result.
trait Consumer {
    fn row(&mut self, fields: &[Field<'_>]);
}

/// For timing: only makes sure that each row is computed.
struct Discard;

impl Consumer for Discard {
    #[inline(always)]
    fn row(&mut self, fields: &[Field<'_>]) {
        for field in fields {
            match *field {
                Number(number) => drop(black_box(number)),
                Text(text) => drop(black_box(text)),
            }
        }
    }
}

/// For checking: a hash of the rows that does not depend on their order, and perhaps a copy.
struct Digest(u64, Option<csv::Writer<File>>);

impl Consumer for Digest {
    fn row(&mut self, fields: &[Field<'_>]) {
        self.0 = self.0.wrapping_add(foldhash::quality::FixedState::default().hash_one(fields));
        if let Some(file) = &mut self.1 {
            let fields = fields.iter().map(|field| match field {
                Number(number) => number.to_string().into_bytes(),
                Text(text) => text.to_vec(),
            });
            file.write_record(fields).expect("the dump can be written");
        }
    }
}

#[inline(never)]
fn aggregate<'a, K: Key + ?Sized, G: Aggregate>(
    function: G,
    limit: usize,
    rows: impl Iterator<Item = (K::Ref<'a>, G::Input<'a>)>,
    mut visit: impl for<'s> FnMut(K::Ref<'s>, G::Output<'s>),
) -> Stats {
    let server = Account::new("server", Limit::hard(2 * limit));
    let builder = Aggregator::<K, G>::builder(function).parent(&server).limit(limit);
    let mut aggregator = builder.build().expect("the limit is at least the minimum");
    aggregator.push_batch(rows).expect("the rows are accepted");
    let mut groups = aggregator.finish();
    while groups.next_batch(8192, &mut visit).expect("the groups fit") {}
    assert!(server.peak() <= limit);
    groups.stats()
}

fn with_memctx(case: Case, table: &Lineitem, limit: usize, out: &mut impl Consumer) -> Stats {
    let quantities = table.quantity.iter().copied();
    match case {
        Case::Orders => {
            let rows = table.orderkey.iter().copied().zip(quantities);
            aggregate::<i64, _>(Sum::<i64>::new(), limit, rows, |key, sum| {
                out.row(&[Number(key), Number(sum)])
            })
        }
        Case::Partsupp => {
            let rows =
                table.partkey.iter().copied().zip(table.suppkey.iter().copied()).zip(quantities);
            aggregate::<(i64, i64), _>(Sum::<i64>::new(), limit, rows, |(part, supplier), sum| {
                out.row(&[Number(part), Number(supplier), Number(sum)]);
            })
        }
        Case::Comments => {
            let rows = table.comments().map(|comment| (comment, ()));
            aggregate::<[u8], _>(Count, limit, rows, |key, count| {
                out.row(&[Text(key), Number(count as i64)])
            })
        }
        Case::Lists => {
            let rows = table.suppkey.iter().copied().zip(table.comments());
            aggregate::<i64, _>(Concat::new(","), limit, rows, |key, list| {
                out.row(&[Number(key), Text(list)])
            })
        }
    }
}

#[inline(never)]
fn fold<K: Hash + Eq, V, S: Default>(
    rows: impl Iterator<Item = (K, V)>,
    update: impl Fn(&mut S, V),
    mut visit: impl FnMut(K, S),
) {
    let mut map = HashMap::<K, S>::new();
    rows.for_each(|(key, value)| update(map.entry(key).or_default(), value));
    map.into_iter().for_each(|(key, state)| visit(key, state));
}

/// The map borrows its keys from the input, where an operator has to copy them.
fn with_map(case: Case, table: &Lineitem, out: &mut impl Consumer) {
    let (quantities, add) = (table.quantity.iter().copied(), |sum: &mut i64, value| *sum += value);
    match case {
        Case::Orders => {
            let rows = table.orderkey.iter().copied().zip(quantities);
            fold(rows, add, |key, sum| out.row(&[Number(key), Number(sum)]));
        }
        Case::Partsupp => {
            let rows =
                table.partkey.iter().copied().zip(table.suppkey.iter().copied()).zip(quantities);
            fold(rows, add, |(part, supplier), sum| {
                out.row(&[Number(part), Number(supplier), Number(sum)])
            });
        }
        Case::Comments => {
            fold(table.comments().map(|comment| (comment, 1)), add, |key, count| {
                out.row(&[Text(key), Number(count)])
            });
        }
        Case::Lists => {
            let append = |list: &mut Vec<u8>, comment| {
                list.push(b',');
                list.extend_from_slice(comment);
            };
            let rows = table.suppkey.iter().copied().zip(table.comments());
            fold(rows, append, |key, list| out.row(&[Number(key), Text(&list[1..])]));
        }
    }
}

fn measure(case: Case, table: &Lineitem, args: &Args) {
    let name = format!("{case:?}").to_lowercase();
    let limits: Vec<_> = args.limits.iter().map(|limit| limit.as_u64() as usize).collect();
    let (mut map_time, mut times) = (f64::MAX, vec![f64::MAX; limits.len()]);
    for _ in 0..args.runs {
        for (time, &limit) in times.iter_mut().zip(&limits) {
            keep_best(time, || _ = with_memctx(case, table, limit, &mut Discard));
        }
        if !args.no_map {
            keep_best(&mut map_time, || with_map(case, table, &mut Discard));
        }
    }

    let mut expected = Digest(0, None);
    if !args.no_map {
        with_map(case, table, &mut expected);
        println!("{name}\thashbrown\t-\t{map_time:.4}\t-\t-\t-");
    }
    for (time, limit) in times.into_iter().zip(limits) {
        let path = args.dump.as_ref().map(|dir| dir.join(format!("{name}-{limit}.csv")));
        let mut digest = Digest(
            0,
            path.map(|path| csv::Writer::from_path(path).expect("the dump can be created")),
        );
        let stats = with_memctx(case, table, limit, &mut digest);
        let (peak, spilled_bytes, depth) = (stats.peak(), stats.spilled_bytes(), stats.depth());
        assert!(
            args.no_map || digest.0 == expected.0,
            "{name} in {limit} bytes differs from the map"
        );
        println!("{name}\tmemctx\t{limit}\t{time:.4}\t{peak}\t{spilled_bytes}\t{depth}");
    }
}

pub fn run(args: &Args) {
    let table = Lineitem::generate(args.scale);
    println!("case\tengine\tlimit\tseconds\tpeak\tspilled\tdepth");
    let cases = if args.cases.is_empty() { Case::value_variants() } else { &args.cases };
    cases.iter().for_each(|&case| measure(case, &table, args));
}
