//! The workloads under Criterion, in one process: for tracking a change. `compare` gives each
//! contender a fresh process, and is the one to quote.

mod common;

use std::alloc::{Layout, System};

use common::{
    contenders::{BumpScope, Bumpalo, Contender, Malloc, Ours},
    workloads::{Order, Timer, Workload},
};
use criterion::{
    BenchmarkGroup, Criterion, Throughput, criterion_group, criterion_main, measurement::WallTime,
};
use memctx::{AllocSet, Bump, Generation, Slab};
use mimalloc::MiMalloc;

struct Group<'a> {
    group: BenchmarkGroup<'a, WallTime>,
    workload: Workload,
    contender: &'static str,
}

impl Timer for Group<'_> {
    fn time(&mut self, operations: usize, mut batch: impl FnMut()) {
        self.group.throughput(Throughput::Elements(operations as u64));
        self.group.bench_function(self.contender, |bencher| bencher.iter(&mut batch));
    }
}

impl Group<'_> {
    fn add(&mut self, name: &'static str, contender: impl Contender) {
        self.contender = name;
        self.workload.run(&contender, self);
    }
}

fn workloads(criterion: &mut Criterion) {
    use Workload::*;
    let refills = [Order::Fifo, Order::Lifo, Order::Random].map(Refill);
    for workload in
        [Rows, Churn, Small, Oversized, Queue, Lifecycle, Query, Bitmap].into_iter().chain(refills)
    {
        let group = criterion.benchmark_group(format!("{workload:?}").to_lowercase());
        let mut group = Group { group, workload, contender: "" };
        group.add("AllocSet", Ours::new(AllocSet::new()));
        match workload {
            Rows | Lifecycle | Query | Bitmap => {
                group.add("Bump", Ours::new(Bump::new()));
                group.add("bumpalo", Bumpalo);
                group.add("bump-scope", BumpScope);
            }
            Refill(_) => group.add("Slab", Ours::new(Slab::new(Layout::new::<[u64; 8]>()))),
            Queue => group.add("Generation", Ours::new(Generation::new())),
            Churn | Small | Oversized => {}
        }
        group.add("mimalloc", Malloc(MiMalloc));
        group.add("system", Malloc(System));
    }
}

criterion_group!(benches, workloads);
criterion_main!(benches);
