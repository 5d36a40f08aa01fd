//! An async task can hold the operator and collections across awaits, and be aborted at any of
//! them.

use memctx::{
    Account, AllocSet, Limit, Root, VecExt,
    aggregate::{Aggregator, Concat, Error, MIN_LIMIT},
    allocator_api2::vec::Vec,
};
use tokio::sync::mpsc;

use crate::support::{MIB, TestStorage};

/// Numbers a task's awaits, and parks the task for good at one of them.
struct Awaits {
    until_parking: usize,
    parked: mpsc::Sender<()>,
}

impl Awaits {
    async fn next(&mut self) {
        if self.until_parking == 0 {
            self.parked.send(()).await.unwrap();
            std::future::pending::<()>().await;
        }
        self.until_parking -= 1;
        tokio::task::yield_now().await;
    }
}

async fn query(account: Account, storage: TestStorage, mut awaits: Awaits) -> Result<usize, Error> {
    let memory = Root::builder("task", AllocSet::new()).account(&account).build()?.into_shared();
    let mut batches = Vec::new_in(memory.clone());
    let mut lengths = hashbrown::HashMap::new_in(memory.overdraft());
    let builder = Aggregator::<u32, _>::builder(Concat::new(",")).parent(&account);
    let mut lists = builder.limit(MIN_LIMIT).storage(storage).seed(1).build()?;
    for batch in 0..4 {
        awaits.next().await;
        batches.try_push(batch)?;
        lists.push_batch((0..5000).map(|key| (key, &b"some twenty bytes .."[..])))?;
    }
    let mut groups = lists.finish();
    while groups.next_batch(1000, |key, list| _ = lengths.insert(key, list.len()))? {
        awaits.next().await;
    }
    assert!(groups.stats().spills() > 0);
    Ok(lengths.values().filter(|&&length| length == 21 * batches.len() - 1).count())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_task_aborted_at_any_await_leaves_no_charge_and_no_file() {
    for until_parking in 0.. {
        let (root, storage) =
            (Account::new("server", Limit::hard(8 * MIB)), TestStorage::default());
        let (parked, mut has_parked) = mpsc::channel(1);
        let task =
            tokio::spawn(query(root.clone(), storage.clone(), Awaits { until_parking, parked }));
        if has_parked.recv().await.is_some() {
            assert!(root.used() > 0);
            task.abort();
        }
        let result = task.await;
        assert_eq!((root.used(), storage.files().open), (0, 0));
        match result {
            Err(error) => assert!(error.is_cancelled(), "{error}"),
            Ok(result) => return assert!(result.unwrap() == 5000 && until_parking > 6),
        }
    }
}
