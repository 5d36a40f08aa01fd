//! The time of each workload, for us and for every peer that can run it.

use std::{alloc::System, hint::black_box, path::Path, process::Command, time::Instant};

use memctx::{Account, AllocSet, Bump, Generation, Limit, Pool, Slab};
use mimalloc::MiMalloc;

use crate::{
    chart,
    common::{
        contenders::{BumpScope, Bumpalo, Contender, Malloc, Ours, nested_account},
        workloads::{self, Order, Workload},
    },
    process::{self, Fastest, duration, table_header},
};

const ROUNDS: usize = 7;
const MALLOCS: &[&str] = &["mimalloc", "jemalloc", "glibc", "glibc tuned"];
const MIMALLOC: &[&str] = &["mimalloc"];
const POOL_PEERS: &[&str] =
    &["AllocSet, caching off", "mimalloc", "jemalloc", "glibc", "glibc tuned", "bumpalo"];

/// Our kind, and the peers whose fastest it is compared with.
type Match = (&'static str, &'static [&'static str]);

/// A workload, its matches, and other contenders to show.
const CASES: [(&str, &[Match], &[&str]); 12] = [
    ("rows", &[("Bump", &["bump-scope", "bumpalo"]), ("AllocSet", MIMALLOC)], &["glibc"]),
    ("churn", &[("AllocSet", MIMALLOC)], &["jemalloc", "glibc"]),
    ("small", &[("AllocSet", MIMALLOC)], &["glibc"]),
    ("oversized", &[("AllocSet", MALLOCS)], &[]),
    ("fifo", &[("Slab", MIMALLOC)], &["glibc"]),
    ("lifo", &[("Slab", MIMALLOC)], &["glibc"]),
    ("random", &[("Slab", MIMALLOC)], &["glibc"]),
    ("queue", &[("Generation", MIMALLOC)], &["glibc"]),
    (
        "lifecycle",
        &[("AllocSet", &["bumpalo"])],
        &["AllocSet, within a floor", "AllocSet, no account", "bump-scope"],
    ),
    ("query", &[("AllocSet", MIMALLOC)], POOL_PEERS),
    ("bitmap", &[("AllocSet", MALLOCS)], POOL_PEERS),
    ("cold", &[("Slab", MIMALLOC)], &["jemalloc", "glibc"]),
];

fn jemalloc() -> Option<String> {
    let debian = format!("/usr/lib/{}-linux-gnu/libjemalloc.so.2", std::env::consts::ARCH);
    std::env::var("JEMALLOC").ok().or(Some(debian)).filter(|path| Path::new(path).exists())
}

fn command(workload: &str, contender: &str) -> Command {
    let mut command = process::command(&["allocation", workload, contender]);
    match contender {
        "jemalloc" => command.env("LD_PRELOAD", jemalloc().unwrap()),
        "glibc tuned" => command
            .env("MALLOC_TOP_PAD_", (64 << 20).to_string())
            .env("MALLOC_MMAP_THRESHOLD_", (1 << 20).to_string())
            .env("MALLOC_TRIM_THRESHOLD_", (1 << 20).to_string()),
        _ => &mut command,
    };
    command
}

pub fn report(filter: &[String]) {
    if jemalloc().is_none() {
        eprintln!("jemalloc is left out: install libjemalloc2, or set JEMALLOC to the library");
    }
    let (mut bars, mut details) = (Vec::new(), Vec::new());
    table_header(&["Workload", "Kind", "Time", "Peer", "Peer's time", "Ratio"]);
    for (workload, matches, others) in CASES {
        if !filter.is_empty() && !filter.iter().any(|wanted| wanted == workload) {
            continue;
        }
        let mut names: Vec<&str> = Vec::new();
        let (ours, peers) =
            (matches.iter().map(|pair| &pair.0), matches.iter().flat_map(|pair| pair.1));
        for &name in ours.chain(peers).chain(others) {
            if !names.contains(&name) && (name != "jemalloc" || jemalloc().is_some()) {
                names.push(name);
            }
        }
        let mut commands: Vec<Command> = names.iter().map(|name| command(workload, name)).collect();
        let results: Vec<_> =
            names.into_iter().zip(process::best_of(ROUNDS, &mut commands)).collect();
        let fastest = |among: &[&str]| {
            let times = results.iter().filter(|r| among.contains(&r.0)).map(|r| (r.0, r.1[0]));
            times.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
        };
        for &(kind, peers) in matches {
            let ((_, time), (peer, peer_time)) = (fastest(&[kind]), fastest(peers));
            let (ratio, time, peer_time) = (time / peer_time, duration(time), duration(peer_time));
            println!("| {workload} | `{kind}` | {time} | {peer} | {peer_time} | {ratio:.2} |");
            bars.push(chart::Bar { label: format!("{workload}: {kind} / {peer}"), ratio });
        }
        details.extend(results.iter().map(|(name, figures)| {
            let (time, faults, rss) = (duration(figures[0]), figures[1], figures[2]);
            let digits = if faults > 0.0 && faults < 1.0 { 3 } else { 0 };
            format!("| {workload} | {name} | {time} | {faults:.digits$} | {rss:.0} MiB |")
        }));
    }
    table_header(&["Workload", "Contender", "Time", "Faults per operation", "Peak RSS"]);
    println!("{}", details.join("\n"));
    if filter.is_empty() {
        chart::draw(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/allocation.svg"), &bars).unwrap();
    }
}

/// An account that is guaranteed more than the lifecycle workload needs.
pub fn floored(root: &Account) -> Account {
    root.guaranteed_child("query", Limit::hard(1 << 30), 1 << 20).unwrap()
}

/// An account with a lease, which it has to take before it is of any use.
pub fn leased(root: &Account) -> Account {
    let account = root.child("query", Limit::hard(1 << 30));
    account.set_lease(1 << 20);
    account
}

pub fn child(args: &[String]) -> Vec<f64> {
    let workload = &*args[0];
    let timer = match &*args[1] {
        "AllocSet" => run(workload, Ours::new(AllocSet::new())),
        "AllocSet, caching off" => {
            Pool::global().set_cache_cap(0);
            run(workload, Ours::new(AllocSet::new()))
        }
        "AllocSet, within a floor" => {
            run(workload, Ours::under(Some(&floored(&nested_account())), AllocSet::new()))
        }
        "AllocSet, leased" => {
            run(workload, Ours::under(Some(&leased(&nested_account())), AllocSet::new()))
        }
        "AllocSet, no account" => run(workload, Ours::under(None, AllocSet::new())),
        "Bump" => run(workload, Ours::new(Bump::new())),
        "Slab" => {
            let slot = workloads::layout(if workload == "cold" { 512 } else { 64 });
            run(workload, Ours::new(Slab::new(slot)))
        }
        "Generation" => run(workload, Ours::new(Generation::new())),
        "bumpalo" => run(workload, Bumpalo),
        "bump-scope" => run(workload, BumpScope),
        "mimalloc" => run(workload, Malloc(MiMalloc)),
        _ => run(workload, Malloc(System)),
    };
    vec![timer.nanos, timer.faults, process::peak_rss_mib()]
}

pub fn by_name(workload: &str) -> Workload {
    match workload {
        "rows" => Workload::Rows,
        "churn" => Workload::Churn,
        "small" => Workload::Small,
        "oversized" => Workload::Oversized,
        "fifo" => Workload::Refill(Order::Fifo),
        "lifo" => Workload::Refill(Order::Lifo),
        "random" => Workload::Refill(Order::Random),
        "queue" => Workload::Queue,
        "lifecycle" => Workload::Lifecycle,
        "query" => Workload::Query,
        "bitmap" => Workload::Bitmap,
        _ => panic!("no workload {workload:?}"),
    }
}

fn run(workload: &str, contender: impl Contender) -> Fastest {
    if workload == "cold" {
        return cold(&contender);
    }
    let mut timer = Fastest::default();
    by_name(workload).run(&contender, &mut timer);
    timer
}

/// One of 1,000,000 chunks of 512 bytes, in a process that has done nothing else.
fn cold(contender: &impl Contender) -> Fastest {
    const CHUNKS: usize = 1_000_000;
    let (faults, start) = (process::faults(), Instant::now());
    let arena = contender.arena();
    for _ in 0..CHUNKS {
        black_box(workloads::take(&arena, 512));
    }
    Fastest {
        nanos: start.elapsed().as_nanos() as f64 / CHUNKS as f64,
        faults: (process::faults() - faults) / CHUNKS as f64,
    }
}
