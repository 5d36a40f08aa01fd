//! How much speed is kept when threads share the pool and an account.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use memctx::{Account, AllocSet, Limit, Root};
use mimalloc::MiMalloc;

use crate::{
    allocation,
    common::{
        contenders::{Malloc, Ours, nested_account},
        workloads::Timer,
    },
    process::{self, duration, table_header},
};

const RUN: Duration = Duration::from_millis(200);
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
    ]);
    let best = |rounds, threads: &[&str]| {
        let commands = CASES.iter().flat_map(|&(workload, accounts)| {
            threads.iter().map(move |n| process::command(&["threads", workload, accounts, n]))
        });
        process::best_of(rounds, &mut commands.collect::<Vec<_>>()).concat()
    };
    // The crowd goes last, since it churns a gigabyte, which slows whatever runs next.
    let (few, many) = (best(12, &["1", "2"]), best(4, &["32"]));
    for (index, (workload, accounts)) in CASES.into_iter().enumerate() {
        let (one, two, many) = (few[2 * index], few[2 * index + 1], many[index]);
        let (each, total) = (100.0 * one / (2.0 * two), 100.0 * two / many);
        let one = duration(one);
        println!("| {workload} | {accounts} | {one} | {each:.0}% | {total:.0}% |");
    }
}

/// The cost of a `Shared`, beside allocators that take no lock.
pub fn report_shared(_: &[String]) {
    table_header(&["Workload", "Allocator", "One thread", "Two threads, together"]);
    for workload in ["small", "churn"] {
        let names = ["one `Shared`", "a `Shared` each", "a context each", "mimalloc"];
        let command = |name| ["1", "2"].map(|n| process::command(&["threads", workload, name, n]));
        let times = process::best_of(7, names.map(command).as_flattened_mut()).concat();
        for (name, times) in names.into_iter().zip(times.chunks(2)) {
            println!("| {workload} | {name} | {} | {} |", duration(times[0]), duration(times[1]));
        }
    }
}

/// Repeats a batch, and counts its operations, until told to stop.
struct Counting<'a> {
    /// Threads that are past their warm-up.
    warm: &'a AtomicUsize,
    done: &'a AtomicUsize,
    stop: &'a AtomicBool,
}

impl Timer for Counting<'_> {
    fn time(&mut self, operations: usize, mut batch: impl FnMut()) {
        (0..5).for_each(|_| batch());
        self.warm.fetch_add(1, Relaxed);
        while !self.stop.load(Relaxed) {
            batch();
            self.done.fetch_add(operations, Relaxed);
        }
    }
}

/// Nanoseconds of wall time for each operation of all the threads together, while all are running.
pub fn child(args: &[String]) -> Vec<f64> {
    let (workload, threads) = (allocation::by_name(&args[0]), args[2].parse().unwrap());
    let root = Account::new("server", Limit::hard(usize::MAX / 2));
    let (warm, done, stop) = (&AtomicUsize::new(0), &AtomicUsize::new(0), &AtomicBool::new(false));
    let new_shared = || {
        let account = root.child("query", Limit::hard(1 << 30));
        Root::builder("shared", AllocSet::new()).account(&account).build().unwrap().into_shared()
    };
    let shared = (args[1] == "one `Shared`").then(new_shared);
    let work = || {
        let timer = &mut Counting { warm, done, stop };
        let account = match &*args[1] {
            "mimalloc" => return workload.run(&Malloc(MiMalloc), timer),
            "one `Shared`" | "a `Shared` each" => {
                return workload.run(&shared.clone().unwrap_or_else(new_shared), timer);
            }
            "separate accounts" => nested_account(),
            "floors under one shared root" => allocation::floored(&root),
            "leases under one shared root" => allocation::leased(&root),
            _ => root.child("query", Limit::hard(1 << 30)),
        };
        workload.run(&Ours::under(Some(&account), AllocSet::new()), timer);
    };
    thread::scope(|scope| {
        (0..threads).for_each(|_| drop(scope.spawn(work)));
        while warm.load(Relaxed) < threads {
            thread::sleep(RUN / 4);
        }
        let (before, start) = (done.load(Relaxed), Instant::now());
        thread::sleep(RUN);
        let nanos = start.elapsed().as_nanos() as f64 / (done.load(Relaxed) - before) as f64;
        stop.store(true, Relaxed);
        vec![nanos]
    })
}
