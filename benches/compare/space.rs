//! Bytes held against bytes requested, and resident memory against both.

use std::{
    thread,
    time::{Duration, Instant},
};

use memctx::{AllocSet, Bump, Context, Generation, Kind, Pool, Root, Slab};

use crate::{
    common::{contenders::nested_account, workloads::layout},
    process::{self, rss_mib, table_header},
};

const MIB: f64 = (1 << 20) as f64;

fn root<K: Kind>(kind: K) -> Root<K> {
    Root::builder("space", kind).account(&nested_account()).build().unwrap()
}

/// Allocates `total` bytes in chunks of `size`, and writes all of each.
fn fill(cx: &Context<impl Kind>, size: u32, total: usize) {
    for _ in 0..total.div_ceil(size as usize) {
        // SAFETY: the chunk is that long.
        unsafe { cx.alloc_layout(layout(size)).write_bytes(1, size as usize) };
    }
}

/// The worst ratio of bytes held to 16 MiB of requests, each counted as a multiple of `rounding`.
fn worst_overhead(kind: impl Kind, max_size: u32, rounding: u32) -> f64 {
    // One byte past a class boundary is the worst for it, so try every size that may be one, with
    // and without a block's header.
    let steps =
        std::iter::successors(Some(32u32), |size| Some(size + (1 << size.ilog2() >> 4).max(8)));
    let sizes =
        steps.take_while(|&size| size <= max_size).flat_map(|s| [s, s + 1, s.saturating_sub(63)]);
    let overhead = |size: u32| {
        let (cx, count) = (root(kind), (16usize << 20).div_ceil(size as usize));
        (0..count).for_each(|_| _ = cx.alloc_layout(layout(size)));
        cx.held() as f64 / (count * size.next_multiple_of(rounding) as usize) as f64
    };
    sizes.filter(|size| (33..=max_size).contains(size)).map(overhead).fold(0.0, f64::max)
}

fn smallest_child(kind: impl Kind) -> f64 {
    let parent = root(AllocSet::new());
    let child = parent.child("group", kind).unwrap();
    child.alloc([0u64; 4]);
    child.held() as f64
}

pub fn report(_: &[String]) {
    table_header(&["Case", "Measured"]);
    let row = |case: &str, value: f64, digits: usize, unit: &str| {
        println!("| {case} | {value:.digits$}{unit} |")
    };
    row("A child `AllocSet` with one 32 B chunk", smallest_child(AllocSet::new()), 0, " B");
    row("A child `Bump` with one 32 B chunk", smallest_child(Bump::new()), 0, " B");
    let worst = worst_overhead(AllocSet::new(), 1 << 20, 1);
    row("Held / requested, worst size from 33 B to 1 MiB: `AllocSet`", worst, 3, "");
    let worst = worst_overhead(Bump::new(), 1 << 10, 8);
    row("The same to 1 KiB, beyond rounding to 8: `Bump`", worst, 3, "");
    let worst = worst_overhead(Generation::new(), 1 << 10, 8);
    row("The same: `Generation`", worst, 3, "");
    let (ours, bumpalo) = (root(Bump::new()), bumpalo::Bump::new());
    for token in (0..1_000_000).map(|index| &"abc"[index % 3..]) {
        assert_eq!(ours.alloc_str(token), bumpalo.alloc_str(token));
    }
    row("1,000,000 strings of 1 to 3 B in a `Bump`", ours.held() as f64, 0, " B");
    row("The same in bumpalo", bumpalo.allocated_bytes_including_metadata() as f64, 0, " B");
    drop((ours, bumpalo));
    let slab = root(Slab::new(layout(512)));
    fill(&slab, 512, 512_000_000);
    row("1,000,000 chunks of 512 B in a `Slab`", slab.held() as f64, 0, " B");
    drop(slab);
    Pool::global().trim();

    let ask = |case| process::ask(&mut process::command(&["space", case]));
    row("Growth of RSS beyond 1.1 x (held + cached), at its worst", ask("growth")[0], 1, " MiB");
    row("RSS gained after a 200 MiB spike and 10 s of 1 MiB queries", ask("decay")[0], 1, " MiB");
    row("The same spike, and `trim()`", ask("trim")[0], 1, " MiB");
    row("2,000 short-lived threads with a 1 MiB query each", ask("threads")[0], 1, " MiB");
}

/// About `bytes` in small chunks, medium chunks and small contexts.
fn query(bytes: usize) -> Root {
    let cx = root(AllocSet::new());
    fill(&cx, 100, bytes / 2);
    fill(&cx, 27_312, bytes / 4);
    (0..bytes / 4 / 512).for_each(|_| _ = cx.child("group", Bump::new()).unwrap().keep());
    cx
}

/// MiB of RSS gained.
pub fn child(args: &[String]) -> Vec<f64> {
    let start = rss_mib();
    match &*args[0] {
        "growth" => return vec![worst_growth(start)],
        "threads" => (0..2000).for_each(|_| thread::spawn(|| drop(query(1 << 20))).join().unwrap()),
        "trim" => {
            drop(query(200 << 20));
            Pool::global().trim();
        }
        _ => {
            drop(query(200 << 20));
            let spike = Instant::now();
            while spike.elapsed() < Duration::from_secs(10) {
                drop(query(1 << 20));
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
    vec![rss_mib() - start]
}

/// Grows contexts of every kind, dropping some on the way.
fn worst_growth(start: f64) -> f64 {
    let (parent, mut worst) = (root(AllocSet::new()), f64::MIN);
    let slab = parent.child("slab", Slab::new(layout(200))).unwrap();
    let changes = parent.child("changes", Generation::new()).unwrap();
    for step in 1..=120 {
        let bytes = step * (24 << 10);
        fill(&slab, 200, bytes / 2);
        fill(&changes, 333, bytes / 2);
        fill(&parent, bytes as u32, bytes);
        drop(query(bytes));
        let stats = Pool::global().stats();
        worst = worst.max(rss_mib() - start - 1.1 * (stats.in_use() + stats.cached()) as f64 / MIB);
    }
    worst
}
