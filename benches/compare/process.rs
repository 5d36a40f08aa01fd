//! Running a measurement in a fresh process, and reading this process's own figures.

use std::{
    env, fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::common::workloads::Timer;

/// The argument that makes this program one measurement.
pub const CHILD: &str = "--child";

pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(CHILD).args(args);
    command
}

/// Runs a child and returns the numbers that it [`answer`]s.
pub fn ask(command: &mut Command) -> Vec<f64> {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    let text = String::from_utf8(output.stdout).unwrap();
    text.split_whitespace().map(|number| number.parse().unwrap()).collect()
}

pub fn answer(numbers: &[f64]) {
    numbers.iter().for_each(|number| println!("{number}"));
}

/// Runs the commands in turn, `rounds` times over, and keeps for each the answer whose first
/// number is least. Taking turns spreads a slow spell of the machine over all of them.
pub fn best_of(rounds: usize, commands: &mut [Command]) -> Vec<Vec<f64>> {
    let mut best: Vec<Vec<f64>> = commands.iter_mut().map(ask).collect();
    for _ in 1..rounds {
        for (command, best) in commands.iter_mut().zip(&mut best) {
            let answer = ask(command);
            if answer[0] < best[0] {
                *best = answer;
            }
        }
    }
    best
}

pub fn faults() -> f64 {
    // SAFETY: zeroes are a valid `rusage`, which the call only writes to.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        (usage.ru_minflt + usage.ru_majflt) as f64
    }
}

fn status_mib(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

pub fn rss_mib() -> f64 {
    status_mib("VmRSS:")
}

pub fn peak_rss_mib() -> f64 {
    status_mib("VmHWM:")
}

/// After a warm-up, keeps the fastest batch's time and the mean of page faults, per operation.
#[derive(Default)]
pub struct Fastest {
    pub nanos: f64,
    pub faults: f64,
}

impl Timer for Fastest {
    fn time(&mut self, operations: usize, mut batch: impl FnMut()) {
        (0..3).for_each(|_| batch());
        let (faults_before, start) = (faults(), Instant::now());
        let (mut fastest, mut batches) = (Duration::MAX, 0);
        while batches < 2 || start.elapsed() < Duration::from_millis(50) {
            let start = Instant::now();
            batch();
            fastest = fastest.min(start.elapsed());
            batches += 1;
        }
        self.nanos = fastest.as_nanos() as f64 / operations as f64;
        self.faults = (faults() - faults_before) / (batches * operations) as f64;
    }
}

pub fn duration(nanos: f64) -> String {
    match nanos {
        ..10.0 => format!("{nanos:.2} ns"),
        ..1e3 => format!("{nanos:.1} ns"),
        ..1e4 => format!("{:.2} µs", nanos / 1e3),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.2} ms", nanos / 1e6),
    }
}

pub fn table_header(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
