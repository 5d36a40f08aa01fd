//! What `Metered` adds to the allocator under it.

use std::{hint::black_box, time::Instant};

use memctx::{Account, Metered};
use mimalloc::MiMalloc;

use crate::{
    allocation::by_name,
    common::{
        contenders::{Contender, Malloc, nested_account},
        workloads::{self, Timer},
    },
    process::{self, Fastest, duration, table_header},
};

/// Enough for each contender to get a quiet turn on a shared machine.
const ROUNDS: usize = 60;
const METERED: Malloc<Metered<MiMalloc>> = Malloc(Metered::new(MiMalloc));

pub fn report(_: &[String]) {
    table_header(&["Workload", "mimalloc", "`Metered`, in a scope", "`Metered`, outside any"]);
    for workload in ["rows", "churn"] {
        let mut commands = ["plain", "inside", "outside"]
            .map(|how| process::command(&["metering", how, workload]));
        let times = process::best_of(ROUNDS, &mut commands);
        let [inside, outside] = [1, 2]
            .map(|how| format!("{} ({:.2})", duration(times[how][0]), times[how][0] / times[0][0]));
        println!("| {workload} | {} | {inside} | {outside} |", duration(times[0][0]));
    }

    table_header(&["Operation", "Time"]);
    let cases = [
        ("A scope that allocates nothing", "empty scope"),
        ("A scope that allocates or frees one chunk", "scope"),
        ("A free outside the scopes of its account", "late free"),
    ];
    let mut commands = cases.map(|(_, case)| process::command(&["metering", case]));
    for ((label, _), times) in cases.iter().zip(process::best_of(ROUNDS, &mut commands)) {
        println!("| {label} | {} |", duration(times[0]));
    }
}

pub fn child(args: &[String]) -> Vec<f64> {
    const REPEATS: usize = 10_000;
    let (account, mut timer) = (nested_account(), Fastest::default());
    let workload = || by_name(&args[1]);
    match &*args[0] {
        "plain" => workload().run(&Malloc(MiMalloc), &mut timer),
        "outside" => workload().run(&METERED, &mut timer),
        "inside" => {
            account.metering(|| workload().run(&METERED, &mut timer));
            assert!(account.peak() > 0 && account.used() == 0, "the workload was not metered");
        }
        "empty scope" => {
            timer.time(REPEATS, || (0..REPEATS).for_each(|_| account.metering(|| black_box(()))));
        }
        "scope" => timer.time(2 * REPEATS, || {
            let arena = METERED.arena();
            for _ in 0..REPEATS {
                let chunk = account.metering(|| workloads::take(&arena, 64));
                account.metering(|| workloads::free(&arena, chunk));
            }
        }),
        _ => return vec![(0..20).map(|_| late_free(&account, REPEATS)).fold(f64::MAX, f64::min)],
    }
    vec![timer.nanos]
}

/// The nanoseconds for each of `count` chunks that were allocated in a scope and are freed after
/// it.
fn late_free(account: &Account, count: usize) -> f64 {
    let arena = METERED.arena();
    let chunks =
        account.metering(|| Vec::from_iter((0..count).map(|_| workloads::take(&arena, 64))));
    let start = Instant::now();
    chunks.into_iter().for_each(|chunk| workloads::free(&arena, chunk));
    start.elapsed().as_nanos() as f64 / count as f64
}
