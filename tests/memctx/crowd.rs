//! Many tasks on several threads, which are admitted, wait, spill and are cancelled under one
//! limit.

use std::{
    future,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use memctx::{Account, Limit};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tokio::{runtime, select, task::yield_now};

use crate::support::{scaled, waiters};

const LIMIT: usize = 1000;
const TASKS: u64 = 64;
const QUERIES_PER_TASK: usize = 4;
/// No query has more than this floor, and none asks for more at a time.
const LARGEST: usize = 250;

#[derive(Default)]
struct Counts {
    finished: AtomicUsize,
    cancelled: AtomicUsize,
    spills: AtomicUsize,
}

/// A query cannot deadlock by holding and waiting. It answers its flag during every wait, and it
/// gives up its floor, which nobody can ask for, before it waits for more than that.
async fn query(server: &Account, mut rng: SmallRng, counts: &Counts) {
    let floor = rng.random_range(1..=LARGEST);
    let account = server.admit("query", Limit::NONE, floor).await.unwrap();
    if rng.random_ratio(1, 3) {
        account.set_lease(16);
    }
    let (flag, mut held) = (account.spill_flag(), Vec::new());
    held.push(account.reserve(floor).expect("it is within the floor"));
    yield_now().await;
    account.set_floor(0).unwrap();

    for _ in 0..rng.random_range(1..8) {
        let mut request = account.reserve_async(rng.random_range(1..=LARGEST));
        loop {
            select! {
                biased;
                () = flag.requested() => {
                    counts.spills.fetch_add(usize::from(!held.is_empty()), SeqCst);
                    held.clear();
                    flag.clear();
                }
                reservation = &mut request => break held.push(reservation.unwrap()),
            }
        }
        assert!(server.used() <= LIMIT);
        yield_now().await;
    }
}

/// Ends after so many turns of its task. A query with no such end relies on its wakers alone.
async fn cancellation(turns: Option<u32>) {
    let Some(turns) = turns else { return future::pending().await };
    for _ in 0..turns {
        yield_now().await;
    }
}

async fn client(server: Account, mut rng: SmallRng, counts: Arc<Counts>) {
    for _ in 0..QUERIES_PER_TASK {
        let turns = rng.random_ratio(1, 3).then(|| 1 << rng.random_range(0..8));
        let count = select! {
            biased;
            () = cancellation(turns) => &counts.cancelled,
            () = query(&server, SmallRng::from_rng(&mut rng), &counts) => &counts.finished,
        };
        count.fetch_add(1, SeqCst);
    }
}

#[test]
fn tasks_on_several_threads_all_end_within_one_small_limit() {
    let runtime = runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let (counts, seeds) = (Arc::new(Counts::default()), scaled(20).max(2) as u64);
    for seed in 0..seeds {
        println!("seed {seed}");
        let server = Account::new("server", Limit::hard(LIMIT));
        let rngs = (0..TASKS).map(|task| SmallRng::seed_from_u64(seed * TASKS + task));
        let tasks = rngs.map(|rng| runtime.spawn(client(server.clone(), rng, counts.clone())));
        for task in Vec::from_iter(tasks) {
            runtime.block_on(task).unwrap();
        }
        assert!(server.peak() <= LIMIT);
        assert_eq!((server.used(), server.refusals(), waiters(&server)), (0, 0, 0));
        assert_eq!(server.report().entries().len(), 1);
    }
    let [finished, cancelled, spills] =
        [&counts.finished, &counts.cancelled, &counts.spills].map(|count| count.load(SeqCst));
    assert_eq!(finished + cancelled, (seeds * TASKS) as usize * QUERIES_PER_TASK);
    assert!(finished > 0 && cancelled > 0 && spills > 0, "{finished}, {cancelled}, {spills}");
}
