//! What sharing a budget costs: leases, and refusals among many spill flags.

use std::{
    hint::black_box,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use memctx::{Account, AllocSet, Budget, Limit, Reservation, SpillFlag};

use crate::{
    allocation::leased,
    common::{
        contenders::Ours,
        workloads::{Timer, Workload},
    },
    process::{self, duration, table_header},
};

const FLAGS: usize = 10_000;
const HELD_BY_EACH: usize = 1000;
/// Enough for every holder to be asked, and for most repeats to come after that.
const REPEATS: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Silent,
    Empty,
    Unyielding,
    Gone,
    Soft,
}

const CASES: [(Case, &str); 5] = [
    (Case::Silent, "A refusal, among holders that never answer"),
    (Case::Empty, "A refusal, among holders that hold nothing"),
    (Case::Unyielding, "A refusal, among holders that free nothing"),
    (Case::Gone, "A refusal, after all flags but one are gone"),
    (Case::Soft, "A holder's charge past a soft limit"),
];

pub fn report(_: &[String]) {
    let mut commands = [
        process::command(&["allocation", "lifecycle", "bumpalo"]),
        process::command(&["allocation", "lifecycle", "AllocSet, leased"]),
        process::command(&["threads", "lifecycle", "leases under one shared root", "1"]),
        process::command(&["threads", "lifecycle", "leases under one shared root", "2"]),
        process::command(&["threads", "lifecycle", "one shared root", "1"]),
        process::command(&["threads", "lifecycle", "one shared root", "2"]),
        // These share nothing, so they show what the machine itself loses with two threads.
        process::command(&["threads", "lifecycle", "separate accounts", "1"]),
        process::command(&["threads", "lifecycle", "separate accounts", "2"]),
    ];
    let times: Vec<f64> = process::best_of(24, &mut commands).iter().map(|all| all[0]).collect();
    let kept = |one: usize| 100.0 * times[one] / (2.0 * times[one + 1]);
    let [charges, at_root] = process::ask(&mut process::command(&["budgets", "root"]))[..] else {
        unreachable!("the child gives two counts");
    };
    table_header(&["lifecycle, under leased accounts of one root", ""]);
    let (time, peer) = (duration(times[1]), duration(times[0]));
    println!("| One thread | {time}, which is {:.2} of bumpalo's {peer} |", times[1] / times[0]);
    let [leased, shared, apart] = [2, 4, 6].map(kept);
    println!(
        "| Each of two keeps | {leased:.0}%; with no leases {shared:.0}%, and with no common root {apart:.0}% |"
    );
    println!("| Charges that reach the root | {at_root} of {charges} |");

    table_header(&["Among 10,000 spill flags", "The first", "A repeated one"]);
    let mut commands = CASES.map(|(_, request)| process::command(&["budgets", request]));
    for ((_, request), times) in CASES.iter().zip(process::best_of(7, &mut commands)) {
        println!("| {request} | {} | {} |", duration(times[1]), duration(times[0]));
    }
}

pub fn child(args: &[String]) -> Vec<f64> {
    match CASES.iter().find(|(_, name)| *name == args[0]) {
        Some(&(case, _)) => requests(case),
        None => charges_at_root(),
    }
}

/// The mean nanoseconds of a repeated request, and those of the first.
fn requests(case: Case) -> Vec<f64> {
    let (is_soft, held) = (case == Case::Soft, if case == Case::Empty { 0 } else { HELD_BY_EACH });
    let limit = if is_soft { Limit::soft } else { Limit::hard };
    let server = Account::new("server", limit(FLAGS * HELD_BY_EACH));
    let holder = |_| {
        let account = server.child("operator", Limit::NONE);
        (account.spill_flag(), account.reserve(held).unwrap())
    };
    let mut holders: Vec<(SpillFlag, Reservation)> = (0..FLAGS).map(holder).collect();
    if case == Case::Gone {
        holders.drain(..FLAGS - 1);
    }
    let _rest = server.reserve(FLAGS * HELD_BY_EACH - server.used()).unwrap();

    let request = |holders: &mut [(SpillFlag, Reservation)]| match is_soft {
        true => holders[0].1.try_grow(1).unwrap(),
        false => drop(black_box(server.reserve(1).unwrap_err())),
    };
    let first = nanos(|| request(&mut holders));
    if case == Case::Unyielding {
        // Each is asked, and lowers its flag with all that it held.
        server.request_spill(usize::MAX);
        holders.iter().for_each(|(flag, _)| flag.clear());
    }
    vec![nanos(|| (0..REPEATS).for_each(|_| request(&mut holders))) / REPEATS as f64, first]
}

fn nanos(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

/// A host that sees every charge which reaches the root.
#[derive(Default)]
struct Draws(AtomicUsize);

impl Budget for Draws {
    fn try_grow(&self, bytes: usize) -> bool {
        self.force_grow(bytes);
        true
    }

    fn force_grow(&self, _: usize) {
        self.0.fetch_add(1, Relaxed);
    }

    fn shrink(&self, _: usize) {}
}

/// Runs one batch, and counts its operations.
struct Once(usize);

impl Timer for Once {
    fn time(&mut self, operations: usize, mut batch: impl FnMut()) {
        batch();
        self.0 += operations;
    }
}

/// How many contexts a batch of the lifecycle workload charges for, and how many charges reach the
/// root.
fn charges_at_root() -> Vec<f64> {
    let (draws, mut timer) = (Arc::new(Draws::default()), Once(0));
    let root = Account::drawing_on("server", Limit::hard(usize::MAX / 2), draws.clone());
    Workload::Lifecycle.run(&Ours::under(Some(&leased(&root)), AllocSet::new()), &mut timer);
    vec![timer.0 as f64, draws.0.load(Relaxed) as f64]
}
