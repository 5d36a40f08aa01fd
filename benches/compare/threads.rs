//! How much speed is kept when threads share the pool and an account.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use memctx::{Account, AllocSet, Limit};

use crate::{
    allocation,
    common::{
        contenders::{Ours, nested_account},
        workloads::Timer,
    },
    process::{self, duration, table_header, verdict},
};

const RUN: Duration = Duration::from_millis(400);
const CASES: [(&str, &str); 3] = [
    ("query", "one shared root"),
    ("lifecycle", "separate accounts"),
    ("lifecycle", "floors under one shared root"),
];

pub fn report(_: &[String]) {
    table_header(&[
        "Workload",
        "Under",
        "One thread",
        "Each of two keeps",
        "32 keep, of two's total",
        "Target 80%",
    ]);
    for (workload, accounts) in CASES {
        let mut commands =
            ["1", "2", "32"].map(|n| process::command(&["threads", workload, accounts, n]));
        let best = process::best_of(5, &mut commands);
        let (one, two, many) = (best[0][0], best[1][0], best[2][0]);
        let (each, total) = (100.0 * one / (2.0 * two), 100.0 * two / many);
        let (one, verdict) = (duration(one), verdict(each.min(total) >= 80.0));
        println!("| {workload} | {accounts} | {one} | {each:.0}% | {total:.0}% | {verdict} |");
    }
}

/// Repeats a batch for [`RUN`], once all the threads are warm.
struct Together<'a> {
    barrier: &'a Barrier,
    outcome: Option<(usize, Instant, Instant)>,
}

impl Timer for Together<'_> {
    fn time(&mut self, operations: usize, mut batch: impl FnMut()) {
        self.barrier.wait();
        (0..3).for_each(|_| batch());
        self.barrier.wait();
        let (start, mut done) = (Instant::now(), 0);
        while start.elapsed() < RUN {
            batch();
            done += operations;
        }
        self.outcome = Some((done, start, Instant::now()));
    }
}

/// Nanoseconds of wall time for each operation of all the threads together.
pub fn child(args: &[String]) -> Vec<f64> {
    let (workload, threads) = (allocation::by_name(&args[0]), args[2].parse().unwrap());
    let (root, barrier) =
        (Account::new("server", Limit::hard(usize::MAX / 2)), Barrier::new(threads));
    let work = || {
        let account = match &*args[1] {
            "one shared root" => root.child("query", Limit::hard(1 << 30)),
            "separate accounts" => nested_account(),
            _ => allocation::floored(&root),
        };
        let mut timer = Together { barrier: &barrier, outcome: None };
        workload.run(&Ours::under(Some(&account), AllocSet::new()), &mut timer);
        timer.outcome.unwrap()
    };
    let (done, start, end) = thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join().unwrap());
        outcomes.reduce(|a, b| (a.0 + b.0, a.1.min(b.1), a.2.max(b.2))).unwrap()
    });
    vec![(end - start).as_nanos() as f64 / done as f64]
}
