//! The pool under a server's loads: many threads on few cores, changing sizes, and a spike.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use memctx::{AllocSet, Slab};
use mimalloc::MiMalloc;

use crate::{
    common::{
        contenders::{Contender, Malloc, Ours},
        workloads::{self, Chunk},
    },
    process::{self, duration, table_header},
};

const MIB: usize = 1 << 20;
const CONTENDERS: [&str; 2] = ["memctx", "mimalloc"];
const PHASE: usize = 200 * MIB;
const PHASE_KIB: [u32; 7] = [4, 16, 64, 128, 256, 512, 1024];
/// What a chunk leaves of its block for the block's header.
const BLOCK_HEADER: u32 = 64;

pub fn report(filter: &[String]) {
    let is_wanted = |name: &str| filter.is_empty() || filter.iter().any(|wanted| wanted == name);
    if is_wanted("phases") {
        table_header(&[
            "phases",
            "Contender",
            "Faults in the first",
            "Most in a later one",
            "Peak RSS",
        ]);
        for (label, shortfall) in [("Blocks", BLOCK_HEADER), ("Chunks", 0)] {
            for contender in CONTENDERS {
                let args = ["pool", contender, "phases", &shortfall.to_string()];
                let [first, later, rss] = process::ask(&mut process::command(&args))[..] else {
                    unreachable!()
                };
                println!(
                    "| {label} of these sizes | {contender} | {first} | {later} | {rss:.0} MiB |"
                );
            }
        }
    }
    if is_wanted("pause") {
        table_header(&["pause", "The longest allocation or free", "RSS at the end"]);
        let mut commands =
            CONTENDERS.map(|contender| process::command(&["pool", contender, "pause"]));
        for (contender, figures) in CONTENDERS.iter().zip(process::best_of(3, &mut commands)) {
            println!("| {contender} | {} | {:.0} MiB |", duration(figures[0]), figures[1]);
        }
    }
    // The crowd goes last, since it churns a gigabyte, which slows whatever runs next.
    if is_wanted("crowd") {
        table_header(&["crowd", "2 threads", "32 threads", "32 keep, of two's total"]);
        let commands = ["one shared root", "mimalloc"].map(|under| {
            ["2", "32"].map(|threads| process::command(&["threads", "query", under, threads]))
        });
        let times =
            process::best_of(5, commands.into_iter().flatten().collect::<Vec<_>>().as_mut());
        for (contender, times) in CONTENDERS.iter().zip(times.chunks(2)) {
            let (two, many) = (times[0][0], times[1][0]);
            let kept = 100.0 * two / many;
            println!("| {contender} | {} | {} | {kept:.0}% |", duration(two), duration(many));
        }
    }
}

pub fn child(args: &[String]) -> Vec<f64> {
    match (&*args[0], &*args[1]) {
        // A chunk that does not fit a slab's slot has a block of its own, even at 4 KiB.
        ("memctx", "phases") => {
            phases(&Ours::new(Slab::new(workloads::layout(8))), args[2].parse().unwrap())
        }
        (_, "phases") => phases(&Malloc(MiMalloc), args[2].parse().unwrap()),
        ("memctx", _) => pause(&Ours::new(AllocSet::new())),
        _ => pause(&Malloc(MiMalloc)),
    }
}

/// Holds `total` bytes in chunks of `size`, writes all of them, and frees them.
fn hold(contender: &impl Contender, chunks: &mut Vec<Chunk>, size: u32, total: usize) {
    let arena = contender.arena();
    chunks.extend((0..total / size as usize).map(|_| workloads::take(&arena, size)));
    // SAFETY: each chunk is that long.
    chunks.iter().for_each(|&(chunk, size)| unsafe { chunk.write_bytes(1, size as usize) });
    chunks.drain(..).for_each(|chunk| workloads::free(&arena, chunk));
}

/// Holds 200 MiB in each of seven sizes in turn. Each chunk is `shortfall` less than that size.
fn phases(contender: &impl Contender, shortfall: u32) -> Vec<f64> {
    // The list is touched beforehand, so that its faults count for no phase.
    let mut chunks = black_box(vec![(std::ptr::NonNull::dangling(), 1); PHASE / 4000]);
    chunks.clear();
    let sizes = PHASE_KIB.map(|kib| (kib << 10) - shortfall);
    let faults = sizes.map(|size| {
        // A chunk of whole pages takes one more for its block's header, which counts towards the
        // 200 MiB.
        let count = PHASE / (size + BLOCK_HEADER).next_multiple_of(4096) as usize;
        let before = process::faults();
        hold(contender, &mut chunks, size, count * size as usize);
        process::faults() - before
    });
    vec![faults[0], faults[1..].iter().copied().fold(0.0, f64::max), process::peak_rss_mib()]
}

/// After a spike of 256 MiB, times each allocation and free of small queries for eight seconds.
fn pause(contender: &impl Contender) -> Vec<f64> {
    const SIZE: u32 = 27_312;
    let mut chunks = Vec::new();
    hold(contender, &mut chunks, SIZE, 256 * MIB);
    let (spike, mut longest) = (Instant::now(), Duration::ZERO);
    while spike.elapsed() < Duration::from_secs(8) {
        let arena = timed(&mut longest, || contender.arena());
        (0..32).for_each(|_| timed(&mut longest, || chunks.push(workloads::take(&arena, SIZE))));
        chunks.drain(..).for_each(|chunk| timed(&mut longest, || workloads::free(&arena, chunk)));
        timed(&mut longest, || drop(arena));
        thread::sleep(Duration::from_millis(10));
    }
    vec![longest.as_nanos() as f64, process::rss_mib()]
}

fn timed<T>(longest: &mut Duration, operation: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = operation();
    *longest = start.elapsed().max(*longest);
    result
}
