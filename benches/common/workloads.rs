//! The workloads. Each sets itself up, and hands a [`Timer`] the batch of operations to repeat.
//! Every chunk is written to.

use std::{
    alloc::Layout, collections::VecDeque, hint::black_box, ops::RangeInclusive, ptr::NonNull,
};

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use super::contenders::{Arena, Contender};

pub trait Timer {
    /// Times `batch`, which does `operations` operations, as often as it sees fit.
    fn time(&mut self, operations: usize, batch: impl FnMut());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Fifo,
    Lifo,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Rows,
    Churn,
    Small,
    Oversized,
    Refill(Order),
    Queue,
    Lifecycle,
    Query,
    Bitmap,
}

impl Workload {
    pub fn run(self, contender: &impl Contender, timer: &mut impl Timer) {
        match self {
            Self::Rows => rows(contender, timer),
            Self::Churn => churn(contender, timer),
            Self::Small => small(contender, timer),
            Self::Oversized => oversized(contender, timer),
            Self::Refill(order) => refill(contender, timer, order),
            Self::Queue => queue(contender, timer),
            Self::Lifecycle => lifecycle(contender, timer),
            Self::Query => query(contender, timer),
            Self::Bitmap => bitmap(contender, timer),
        }
    }
}

pub type Chunk = (NonNull<u8>, u32);

#[inline(always)]
pub fn layout(size: u32) -> Layout {
    // SAFETY: 8 is a power of two, and no workload's size is near `isize::MAX`.
    unsafe { Layout::from_size_align_unchecked(size as usize, 8) }
}

pub fn rng() -> SmallRng {
    SmallRng::seed_from_u64(1)
}

fn sizes(count: usize, range: RangeInclusive<u32>) -> Vec<u32> {
    let mut rng = rng();
    (0..count).map(|_| rng.random_range(range.clone())).collect()
}

/// Allocates at least 8 bytes and writes the first word.
#[inline(always)]
pub fn take(arena: &impl Arena, size: u32) -> Chunk {
    let chunk = arena.alloc(layout(size));
    // SAFETY: the chunk holds an aligned word.
    unsafe { chunk.cast::<u64>().write_volatile(1) };
    (chunk, size)
}

/// Workloads pass each chunk from [`take`] here at most once, with its own arena.
#[inline(always)]
pub fn free(arena: &impl Arena, (chunk, size): Chunk) {
    // SAFETY: as above.
    unsafe { arena.free(chunk, layout(size)) }
}

#[inline(always)]
fn touch_pages((chunk, size): Chunk) {
    for offset in (0..size as usize).step_by(4096) {
        // SAFETY: the offset is within the chunk.
        unsafe { chunk.add(offset).write_volatile(1) };
    }
}

/// The chunks that an allocator with no reset has to free one by one.
struct ToFree(Vec<Chunk>);

impl ToFree {
    #[inline(always)]
    fn note<A: Arena>(&mut self, _: &A, chunk: Chunk) {
        if !A::FREES_IN_BULK {
            self.0.push(chunk);
        }
    }

    #[inline(always)]
    fn free<A: Arena>(&mut self, arena: &A) {
        if !A::FREES_IN_BULK {
            self.0.drain(..).for_each(|chunk| free(arena, chunk));
        }
    }
}

/// One of 1,000 chunks of 8 to 128 bytes, and then a reset.
#[inline(never)]
fn rows(contender: &impl Contender, timer: &mut impl Timer) {
    let (sizes, mut arena) = (sizes(1000, 8..=128), contender.arena());
    let mut chunks = ToFree(Vec::with_capacity(sizes.len()));
    timer.time(100 * sizes.len(), || {
        for _ in 0..100 {
            let arena = black_box(&mut arena);
            sizes.iter().for_each(|&size| chunks.note(arena, take(arena, size)));
            chunks.free(arena);
            arena.reset();
        }
    });
}

/// Of 10,000 live chunks of 16 to 512 bytes, replace a random one.
#[inline(never)]
fn churn(contender: &impl Contender, timer: &mut impl Timer) {
    let (arena, mut rng) = (contender.arena(), rng());
    let mut live: Vec<Chunk> = sizes(10_000, 16..=512).iter().map(|&s| take(&arena, s)).collect();
    let steps: Vec<(u16, u16)> =
        (0..200_000).map(|_| (rng.random_range(0..10_000), rng.random_range(16..=512))).collect();
    timer.time(steps.len(), || {
        for &(victim, size) in &steps {
            let victim = &mut live[usize::from(victim)];
            free(&arena, *victim);
            *victim = take(&arena, size.into());
        }
    });
    live.into_iter().for_each(|chunk| free(&arena, chunk));
}

/// One of ten chunks of 16 to 88 bytes, which are allocated and then all freed.
#[inline(never)]
fn small(contender: &impl Contender, timer: &mut impl Timer) {
    let (arena, sizes) = (contender.arena(), [16, 24, 32, 40, 48, 56, 64, 72, 80, 88]);
    let mut live = [(NonNull::dangling(), 0); 10];
    timer.time(10_000 * sizes.len(), || {
        for _ in 0..10_000 {
            let (arena, sizes) = black_box((&arena, &sizes));
            live.iter_mut().zip(sizes).for_each(|(chunk, &size)| *chunk = take(arena, size));
            black_box(&live).iter().for_each(|&chunk| free(arena, chunk));
        }
    });
}

/// Allocate and free 32 KiB.
#[inline(never)]
fn oversized(contender: &impl Contender, timer: &mut impl Timer) {
    let arena = contender.arena();
    timer.time(100_000, || {
        for _ in 0..100_000 {
            free(&arena, black_box(take(&arena, black_box(32 << 10))));
        }
    });
}

/// Of 100,000 live chunks of 64 bytes, free 10,000 in some order and refill.
#[inline(never)]
fn refill(contender: &impl Contender, timer: &mut impl Timer, order: Order) {
    const LIVE: usize = 100_000;
    const TURNOVER: usize = 10_000;
    let (arena, mut rng) = (contender.arena(), rng());
    let mut live: Vec<NonNull<u8>> = (0..LIVE).map(|_| take(&arena, 64).0).collect();
    let mut all: Vec<u32> = (0..LIVE as u32).collect();
    // For each round, the places to free and the places to refill, in order.
    let rounds: Vec<(Vec<u32>, Vec<u32>)> = (0..20)
        .map(|round| match order {
            Order::Fifo => all[round * TURNOVER % LIVE..][..TURNOVER].to_vec(),
            Order::Lifo => all[LIVE - TURNOVER..].to_vec(),
            Order::Random => all.partial_shuffle(&mut rng, TURNOVER).0.to_vec(),
        })
        .map(|places| match order {
            Order::Lifo => (places.iter().rev().copied().collect(), places),
            _ => (places.clone(), places),
        })
        .collect();
    timer.time(rounds.len() * TURNOVER, || {
        for (to_free, to_refill) in &rounds {
            to_free.iter().for_each(|&place| free(&arena, (live[place as usize], 64)));
            to_refill.iter().for_each(|&place| live[place as usize] = take(&arena, 64).0);
        }
    });
    live.into_iter().for_each(|chunk| free(&arena, (chunk, 64)));
}

/// Of 20,000 live records of 32 to 1,024 bytes, free the oldest and fill a new one.
#[inline(never)]
fn queue(contender: &impl Contender, timer: &mut impl Timer) {
    let (arena, sizes) = (contender.arena(), sizes(100_003, 32..=1024));
    let fill = |size: u32| {
        let chunk = arena.alloc(layout(size));
        // SAFETY: the chunk is that long.
        unsafe { chunk.write_bytes(1, size as usize) };
        (chunk, size)
    };
    let mut live: VecDeque<Chunk> = sizes[..20_000].iter().map(|&size| fill(size)).collect();
    timer.time(sizes.len(), || {
        for &size in &sizes {
            free(&arena, live.pop_front().unwrap());
            live.push_back(fill(size));
        }
    });
    live.into_iter().for_each(|chunk| free(&arena, chunk));
}

/// Create a context, allocate 64 bytes, and drop it.
#[inline(never)]
fn lifecycle(contender: &impl Contender, timer: &mut impl Timer) {
    let mut chunks = ToFree(Vec::with_capacity(1));
    timer.time(100_000, || {
        for _ in 0..100_000 {
            let arena = contender.arena();
            chunks.note(&arena, black_box(take(&arena, 64)));
            chunks.free(&arena);
        }
    });
}

/// In a new context, 1,000 times: 27,312 bytes with each page touched, and 20 small chunks.
#[inline(never)]
fn query(contender: &impl Contender, timer: &mut impl Timer) {
    let sizes = sizes(20_000, 16..=512);
    let mut chunks = ToFree(Vec::with_capacity(21_000));
    timer.time(10, || {
        for _ in 0..10 {
            let arena = contender.arena();
            for small in sizes.chunks(20) {
                let state = take(&arena, black_box(27_312));
                touch_pages(state);
                chunks.note(&arena, state);
                small.iter().for_each(|&size| chunks.note(&arena, take(&arena, size)));
            }
            chunks.free(&arena);
        }
    });
}

/// In a new context, a zeroed table doubles from 12 KiB to 1.5 MiB, with each page touched.
#[inline(never)]
fn bitmap(contender: &impl Contender, timer: &mut impl Timer) {
    timer.time(20, || {
        for _ in 0..20 {
            let arena = contender.arena();
            let mut table = None;
            for size in (0..8).map(|doublings| black_box(12 << 10 << doublings)) {
                let larger = (arena.alloc_zeroed(layout(size)), size);
                touch_pages(black_box(larger));
                table.replace(larger).into_iter().for_each(|old| free(&arena, old));
            }
            table.into_iter().for_each(|last| free(&arena, last));
        }
    });
}
