//! Which of the 22 TPC-H queries fail under small limits, at scale factor 0.1.

use crate::engines::{Engine, time_each, tpch_tables};
use crate::{MIB, PARTITIONS, tpch};

const ROUNDS: usize = 10;

pub async fn run() {
    let tables = tpch_tables(0.1);
    println!("\nThe queries that fail, and in brackets how often if not in all {ROUNDS} runs\n");
    println!("| Limit | Greedy | Fair | Rule | Session |\n|---|---|---|---|---|");
    for mib in [4, 8, 16, 32] {
        let sessions = Engine::ALL.map(|engine| engine.session(&tables, mib * MIB, PARTITIONS));
        let mut failed = Engine::ALL.map(|_| Vec::new());
        for number in 1..=22 {
            let timings = time_each(&sessions, &tpch::query(number), ROUNDS).await;
            for (failed, timing) in failed.iter_mut().zip(timings) {
                match timing.failures {
                    0 => {}
                    ROUNDS => failed.push(number.to_string()),
                    some => failed.push(format!("{number} ({some})")),
                }
            }
        }
        println!("| {mib} MiB | {} |", failed.map(|numbers| numbers.join(", ")).join(" | "));
    }
}
