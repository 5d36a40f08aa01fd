//! Instruction counts from callgrind, which do not swing with the machine's load.

use std::{alloc::Layout, env, hint::black_box, process::Command};

use memctx::{
    AllocSet, Bump, Context, Generation, Kind, Root, Slab, allocator_api2::alloc::Allocator,
};

use crate::{
    common::contenders::nested_account,
    process::{CHILD, table_header},
};

/// Instructions for each operation, as the difference between a run of `count` and of twice that.
fn per_operation(case: &str, count: usize) -> Option<f64> {
    let total = |count: usize| {
        let scratch = tempfile::NamedTempFile::new().unwrap();
        let output = Command::new("valgrind")
            .args([
                "--tool=callgrind",
                &format!("--callgrind-out-file={}", scratch.path().display()),
            ])
            .arg(env::current_exe().unwrap())
            .args([CHILD, "instructions", case, &count.to_string()])
            .output()
            .ok()?;
        assert!(output.status.success(), "{case} failed");
        let log = String::from_utf8(output.stderr).unwrap();
        log.lines().find_map(|line| line.split_once("Collected :")?.1.trim().parse::<f64>().ok())
    };
    Some((total(2 * count)? - total(count)?) / count as f64)
}

pub fn report(_: &[String]) {
    table_header(&["Operation", "Instructions, with the loop's own"]);
    let cases = [
        ("Allocate a `u32`: bumpalo", "u32 bumpalo", 100_000),
        ("bump-scope", "u32 bump-scope", 100_000),
        ("`Bump`", "u32 Bump", 100_000),
        ("`Generation`", "u32 Generation", 100_000),
        ("`Slab`", "u32 Slab", 100_000),
        ("`AllocSet`", "u32 AllocSet", 100_000),
        ("Reset an untouched `Bump`", "reset", 100_000),
        ("Allocate and free 32 KiB at depth 10, untracked", "chain 10 32768 untracked", 100_000),
        ("The same, with the top tracked", "chain 10 32768 tracked", 100_000),
        ("Allocate and free 1 MiB, tracked, at depth 1", "chain 1 1048576 tracked", 20_000),
        ("At depth 10", "chain 10 1048576 tracked", 20_000),
        ("At depth 1,000", "chain 1000 1048576 tracked", 20_000),
        ("Add a child and read the total, from 1,000 children", "children", 1000),
        ("From 100,000 children", "children", 100_000),
    ];
    for (label, case, count) in cases {
        let Some(instructions) = per_operation(case, count) else {
            return eprintln!("instruction counts need valgrind");
        };
        println!("| {label} | {instructions:.0} |");
    }
}

#[inline(never)]
fn repeat(count: usize, mut operation: impl FnMut()) {
    (0..count).for_each(|_| operation());
}

fn tracked<K: Kind>(kind: K) -> Root<K> {
    Root::builder("top", kind).account(&nested_account()).build().unwrap()
}

fn words(kind: impl Kind, count: usize) {
    let cx: &Context<_> = &tracked(kind);
    repeat(count, || _ = black_box(black_box(cx).alloc(7u32)));
}

pub fn child(args: &[String]) -> Vec<f64> {
    let count = args[1].parse().unwrap();
    match args[0].split(' ').collect::<Vec<_>>()[..] {
        ["u32", "bumpalo"] => {
            let bump = bumpalo::Bump::new();
            repeat(count, || _ = black_box(black_box(&bump).alloc(7u32)));
        }
        ["u32", "bump-scope"] => {
            let bump = <bump_scope::Bump>::new();
            repeat(count, || _ = black_box(black_box(&bump).alloc(7u32).into_mut()));
        }
        ["u32", "Bump"] => words(Bump::new(), count),
        ["u32", "Generation"] => words(Generation::new(), count),
        ["u32", "Slab"] => words(Slab::new(Layout::new::<u32>()), count),
        ["u32", _] => words(AllocSet::new(), count),
        ["reset"] => {
            let mut cx = tracked(Bump::new());
            repeat(count, || black_box(&mut cx).reset());
        }
        ["chain", depth, size, tracking] => {
            let top = match tracking {
                "tracked" => tracked(AllocSet::new()),
                _ => Root::new("top", AllocSet::new()),
            };
            let deepest = (1..depth.parse().unwrap())
                .fold(&*top, |cx, _| cx.child("link", AllocSet::new()).unwrap().keep());
            let layout = Layout::from_size_align(size.parse().unwrap(), 8).unwrap();
            repeat(count, || {
                let chunk = black_box(deepest.alloc_layout(layout));
                // SAFETY: the chunk was just allocated with this layout.
                unsafe { deepest.deallocate(chunk, layout) };
            });
        }
        _ => {
            let top = tracked(AllocSet::new());
            repeat(count, || {
                top.child("group", AllocSet::new()).unwrap().keep();
                black_box(top.account().unwrap().used());
            });
        }
    }
    Vec::new()
}
