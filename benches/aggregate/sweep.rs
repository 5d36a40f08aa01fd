//! The row API beside a hashbrown map, summing over more and more random integer keys.

use std::hint::black_box;

use bytesize::ByteSize;
use clap::{Parser, builder::RangedU64ValueParser};
use hashbrown::HashMap;
use memctx::{
    Account, Limit,
    aggregate::{Aggregator, Stats, Sum},
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::timing::keep_best;

#[derive(Parser)]
pub struct Args {
    /// The numbers of keys that the rows are drawn from
    #[arg(long, value_delimiter = ',', default_value = "4,10,100,1000,10000,100000,1000000")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    keys: Vec<usize>,
    #[arg(long, default_value_t = 10_000_000)]
    rows: usize,
    #[arg(long, default_value = "4GiB")]
    limit: ByteSize,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

struct Input {
    keys: Vec<u64>,
    values: Vec<i64>,
}

impl Input {
    fn generate(rows: usize, distinct_keys: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(1);
        let choices: Vec<u64> = (0..distinct_keys).map(|_| rng.random()).collect();
        Self {
            keys: (0..rows).map(|_| choices[rng.random_range(0..distinct_keys)]).collect(),
            values: (0..rows).map(|_| rng.random_range(1..=100)).collect(),
        }
    }

    fn rows(&self) -> impl Iterator<Item = (u64, i64)> {
        self.keys.iter().copied().zip(self.values.iter().copied())
    }
}

#[inline(never)]
fn with_memctx(input: &Input, limit: usize, mut visit: impl FnMut(u64, i64)) -> Stats {
    let server = Account::new("server", Limit::hard(2 * limit));
    let builder = Aggregator::<u64, _>::builder(Sum::<i64>::new()).parent(&server).limit(limit);
    let mut aggregator = builder.build().expect("the limit is at least the minimum");
    aggregator.push_batch(input.rows()).expect("the rows are accepted");
    let mut groups = aggregator.finish();
    while groups.next_batch(8192, &mut visit).expect("the groups fit") {}
    assert!(server.peak() <= limit);
    groups.stats()
}

#[inline(never)]
fn with_map(input: &Input, mut visit: impl FnMut(u64, i64)) {
    let mut map = HashMap::<u64, i64>::new();
    input.rows().for_each(|(key, value)| *map.entry(key).or_default() += value);
    map.into_iter().for_each(|(key, sum)| visit(key, sum));
}

fn discard(key: u64, sum: i64) {
    black_box((key, sum));
}

fn measure(keys: usize, args: &Args) {
    let (input, limit) = (Input::generate(args.rows, keys), args.limit.as_u64() as usize);
    let (mut time, mut map_time) = (f64::MAX, f64::MAX);
    for _ in 0..args.runs {
        keep_best(&mut time, || with_memctx(&input, limit, discard));
        keep_best(&mut map_time, || with_map(&input, discard));
    }

    let (mut answer, mut expected) = (Vec::new(), Vec::new());
    let stats = with_memctx(&input, limit, |key, sum| answer.push((key, sum)));
    with_map(&input, |key, sum| expected.push((key, sum)));
    answer.sort_unstable();
    expected.sort_unstable();
    assert!(answer == expected, "the sums over {keys} keys differ from the map's");

    let (peak, spilled_bytes, depth) = (stats.peak(), stats.spilled_bytes(), stats.depth());
    let ratio = time / map_time;
    println!("{keys}\t{time:.6}\t{map_time:.6}\t{ratio:.2}\t{peak}\t{spilled_bytes}\t{depth}");
}

pub fn run(args: &Args) {
    println!("keys\tmemctx\thashbrown\tratio\tpeak\tspilled\tdepth");
    args.keys.iter().for_each(|&keys| measure(keys, args));
}
