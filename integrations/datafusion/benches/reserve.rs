//! The time for one `try_grow` and one `shrink`, through each pool.
//!
//! Every thread has a spillable consumer of its own in the one pool, as a query's partitions do.

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use datafusion::execution::memory_pool::{
    FairSpillPool, MemoryConsumer, MemoryPool, TrackConsumersPool,
};
use memctx::{Account, Limit};
use memctx_datafusion::DataFusionPool;

const QUERY_LIMIT: usize = 1 << 30;
const BATCH_BYTES: usize = 64 << 10;

fn pools() -> [Arc<dyn MemoryPool>; 2] {
    let server = Account::new("server", Limit::hard(8 * QUERY_LIMIT));
    let query = server.child("query", Limit::hard(QUERY_LIMIT));
    let named = NonZeroUsize::new(5).unwrap();
    [
        Arc::new(DataFusionPool::new(query)),
        Arc::new(TrackConsumersPool::new(FairSpillPool::new(QUERY_LIMIT), named)),
    ]
}

/// How long the slowest of `threads` takes to reserve and release `rounds` times.
fn reserve_and_release(pool: &Arc<dyn MemoryPool>, threads: usize, rounds: u64) -> Duration {
    let ready = Barrier::new(threads);
    let partition = || {
        let reservation = MemoryConsumer::new("sort").with_can_spill(true).register(pool);
        ready.wait();
        let start = Instant::now();
        for _ in 0..rounds {
            reservation.try_grow(black_box(BATCH_BYTES)).unwrap();
            reservation.shrink(black_box(BATCH_BYTES));
        }
        start.elapsed()
    };
    thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(partition)).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

fn reserve(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reserve and release");
    group.warm_up_time(Duration::from_secs(1));
    group.measurement_time(Duration::from_secs(3));
    for threads in [1, 2] {
        for pool in pools() {
            group.bench_function(BenchmarkId::new(pool.name(), threads), |bencher| {
                bencher.iter_custom(|rounds| reserve_and_release(&pool, threads, rounds));
            });
        }
    }
    group.finish();
}

criterion_group!(benches, reserve);
criterion_main!(benches);
