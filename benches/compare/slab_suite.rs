//! The slab benchmark that PostgreSQL's developers use, in a new process and after other work.
//!
//! It allocates 1,000,000 chunks, and then 100 times frees 10,000 in some order and allocates
//! 15,000 ("increase") or 5,000 ("decrease"). "cycle" empties and refills 1,000 chunks 10,000
//! times.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use memctx::{AllocSet, Slab};
use mimalloc::MiMalloc;
use rand::Rng;

use crate::{
    common::{
        contenders::{Contender, Malloc, Ours, nested_account},
        workloads::{self, Workload},
    },
    process::{self, Fastest, table_header},
};

pub fn report(filter: &[String]) {
    let sizes =
        if filter.is_empty() { &["32", "128", "512"].map(String::from)[..] } else { filter };
    table_header(&[
        "Case",
        "Chunk",
        "Contender",
        "Peak",
        "New process: allocate / free, faults",
        "Repeated",
        "Repeated after other work",
    ]);
    for pattern in ["increase", "decrease", "cycle"] {
        for (order, size) in
            ["fifo", "lifo", "random"].iter().flat_map(|o| sizes.iter().map(move |s| (o, s)))
        {
            for contender in ["Slab 8 KiB", "Slab 32 KiB", "mimalloc"] {
                let case =
                    |history| process::command(&["slab", pattern, order, size, contender, history]);
                let alone = process::ask(&mut case("alone"));
                let after = process::ask(&mut case("after other work"));
                let cell = |run: &[f64]| format!("{:.1} / {:.1} ms, {:.0}", run[0], run[1], run[2]);
                let (first, again, later) =
                    (cell(&alone[1..]), cell(&alone[4..]), cell(&after[4..]));
                let peak = alone[0];
                println!(
                    "| {pattern}, {order} | {size} B | {contender} | {peak:.1} MiB | {first} | {again} | {later} |"
                );
            }
        }
    }
}

/// The peak in MiB (our account's, or the peer's growth in RSS), and then for a first and a
/// repeated run the milliseconds allocating and freeing, and the faults.
pub fn child(args: &[String]) -> Vec<f64> {
    let size = args[2].parse().unwrap();
    let mut suite = Suite::new(&args[0], &args[1], size);
    let has_history = args[4] != "alone";
    let other_work =
        [Workload::Query, Workload::Churn, Workload::Bitmap].into_iter().filter(|_| has_history);
    let rss = process::rss_mib();
    let (peak, runs) = match args[3].split(' ').nth(1) {
        Some(kib) => {
            other_work
                .for_each(|work| work.run(&Ours::new(AllocSet::new()), &mut Fastest::default()));
            let slab =
                Slab::new(workloads::layout(size)).block_size(kib.parse::<usize>().unwrap() << 10);
            let account = nested_account();
            let runs = suite.first_and_repeated(&Ours::under(Some(&account), slab));
            (account.peak() as f64 / f64::from(1 << 20), runs)
        }
        None => {
            other_work.for_each(|work| work.run(&Malloc(MiMalloc), &mut Fastest::default()));
            let runs = suite.first_and_repeated(&Malloc(MiMalloc));
            (process::peak_rss_mib() - rss, runs)
        }
    };
    [&[peak][..], runs.as_flattened()].concat()
}

struct Suite {
    size: u32,
    order: String,
    initial: usize,
    rounds: usize,
    frees: usize,
    refills: usize,
    live: VecDeque<workloads::Chunk>,
}

impl Suite {
    fn new(pattern: &str, order: &str, size: u32) -> Self {
        let (initial, rounds, frees, refills) = match pattern {
            "increase" => (1_000_000, 100, 10_000, 15_000),
            "decrease" => (1_000_000, 100, 10_000, 5_000),
            _ => (1000, 10_000, 1000, 1000),
        };
        // The list is faulted in now, so that its faults are not put down to the allocator.
        let mut live = VecDeque::from(vec![(std::ptr::NonNull::dangling(), 1); initial * 8 / 5]);
        live.clear();
        Self { size, order: order.to_owned(), initial, rounds, frees, refills, live }
    }

    fn first_and_repeated(&mut self, contender: &impl Contender) -> [[f64; 3]; 2] {
        let first = self.run(contender);
        let repeats = [self.run(contender), self.run(contender)];
        [first, repeats.into_iter().min_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1]))).unwrap()]
    }

    fn run(&mut self, contender: &impl Contender) -> [f64; 3] {
        let (arena, mut rng, faults) = (contender.arena(), workloads::rng(), process::faults());
        let (mut allocating, mut freeing) = (Duration::ZERO, Duration::ZERO);
        let mut victims = Vec::with_capacity(self.frees);
        for round in 0..=self.rounds {
            let live = &mut self.live;
            let frees = if round == 0 { 0 } else { self.frees };
            match &*self.order {
                "fifo" => victims.extend(live.drain(..frees)),
                "lifo" => victims.extend(live.drain(live.len() - frees..).rev()),
                _ => victims.extend(
                    (0..frees).flat_map(|_| live.swap_remove_back(rng.random_range(0..live.len()))),
                ),
            }
            let start = Instant::now();
            victims.drain(..).for_each(|chunk| workloads::free(&arena, chunk));
            let freed = Instant::now();
            let refills = if round == 0 { self.initial } else { self.refills };
            live.extend((0..refills).map(|_| workloads::take(&arena, self.size)));
            freeing += freed - start;
            allocating += freed.elapsed();
        }
        let faults = process::faults() - faults;
        self.live.drain(..).for_each(|chunk| workloads::free(&arena, chunk));
        [allocating.as_secs_f64() * 1e3, freeing.as_secs_f64() * 1e3, faults]
    }
}
