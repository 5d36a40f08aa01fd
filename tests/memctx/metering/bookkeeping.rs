//! The crate's own memory is never metered.

use std::{
    sync::Mutex,
    task::{Context, Waker},
    time::Duration,
};

use memctx::{Account, AllocSet, Budget, Bump, Limit, Pool, Root};

use super::{bytes, unlimited};
use crate::{
    support::{KIB, MIB, alone},
    task::waker,
};

fn allocated(account: &Account) -> usize {
    account.report().entries()[0].allocated
}

#[test]
fn blocks_from_any_pool_are_charged_once() {
    // The global pool must be first used inside the scope.
    alone(|| {
        for pool in [|| Pool::global().clone(), Pool::new, Pool::over_global_allocator] {
            let query = unlimited("query");
            let (pool, root) = query.metering(|| {
                let pool = pool();
                let builder = Root::builder("rows", AllocSet::new()).account(&query).pool(&pool);
                let root = builder.build().unwrap();
                for size in [100, 10 * KIB, 300 * KIB, 3 * MIB] {
                    root.alloc_slice_copy(&bytes(size));
                    root.child("scratch", Bump::new()).unwrap().alloc_slice_copy(&bytes(size));
                }
                (pool, root.into_shared())
            });
            assert_eq!((query.used(), allocated(&query)), (root.held(), 0));
            query.metering(|| drop(root));
            assert_eq!(query.used(), 0, "what {pool:?} caches belongs to nobody");
        }
    });
}

#[test]
fn accounts_flags_leases_and_waiters_cost_a_scope_nothing() {
    let (server, scope) = (Account::new("server", Limit::hard(MIB)), unlimited("scope"));
    let (name, cx) = (String::from("query"), &mut Context::from_waker(Waker::noop()));
    let _held = scope.metering(|| {
        let query = server.guaranteed_child(name, Limit::NONE, KIB).unwrap();
        drop(server.child("gone", Limit::NONE));
        query.set_lease(KIB);
        let rows = query.reserve(10 * KIB).unwrap();
        let (flag, fault) = (query.spill_flag(), query.fail_nth_request(100));
        let mut waiter = server.reserve_async(MIB);
        assert!(std::pin::Pin::new(&mut waiter).poll(cx).is_pending());
        server.reserve_timeout(MIB, Duration::ZERO).unwrap_err();
        let hosted = Account::drawing_on("hosted", Limit::NONE, Logging::default());
        (hosted.reserve(1), query.metering(|| query.declarations()), rows, flag, fault, waiter)
    });
    assert_eq!(scope.used(), 0);
}

/// A budget that allocates.
#[derive(Default)]
struct Logging(Mutex<Vec<usize>>);

impl Budget for Logging {
    fn try_grow(&self, bytes: usize) -> bool {
        self.force_grow(bytes);
        true
    }

    fn force_grow(&self, bytes: usize) {
        self.0.lock().unwrap().push(bytes);
    }

    fn shrink(&self, _: usize) {}
}

#[test]
fn what_a_waker_allocates_is_not_charged() {
    let query = Account::new("query", Limit::hard(100));
    let (held, mut waiter) = (query.reserve(100).unwrap(), query.reserve_async(1));
    static RUN_QUEUE: Mutex<Vec<u64>> = Mutex::new(Vec::new());
    let waker = waker(|| RUN_QUEUE.lock().unwrap().push(1));
    assert!(std::pin::Pin::new(&mut waiter).poll(&mut Context::from_waker(&waker)).is_pending());
    query.metering(|| drop(held));
    assert_eq!((RUN_QUEUE.lock().unwrap().len(), allocated(&query)), (1, 0));
}

#[cfg(feature = "aggregate")]
mod accumulators {
    use std::ops::Range;

    use memctx::aggregate::{
        Error,
        columns::{Accumulator, Array, Column, Custom, Function, GroupBy, Rows, Type},
    };

    use super::*;

    /// A function that keeps a kibibyte for each group.
    struct Bulky(Vec<[u8; KIB]>);

    impl Custom for Bulky {
        fn state_types(&self) -> Vec<Type> {
            vec![Type::I64]
        }

        fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
            Ok(Box::new(Self(Vec::new())))
        }
    }

    impl Accumulator for Bulky {
        fn grow(&mut self, groups: usize) -> Result<(), Error> {
            self.0.resize(groups, [0; KIB]);
            Ok(())
        }

        fn update(&mut self, _: &Rows<'_>) -> Result<(), Error> {
            Ok(())
        }

        fn merge(&mut self, _: &Rows<'_>) -> Result<(), Error> {
            Ok(())
        }

        fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
            Ok(vec![self.output(groups)?])
        }

        fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
            Ok(vec![0i64; groups.len()].into())
        }

        fn size(&self) -> usize {
            self.0.capacity() * KIB
        }
    }

    #[test]
    fn an_accumulator_that_reports_its_size_is_charged_once() {
        let (query, keys) = (unlimited("query"), Vec::from_iter(0..1000i64));
        let _operator = query.metering(|| {
            let bulky = Function::custom(Bulky(Vec::new()), [0]);
            let group_by = GroupBy::new([Type::I64]).key(0).aggregate(bulky);
            let mut operator = group_by.builder().parent(&query).build().unwrap();
            operator.push(&[Column::new(&keys)]).unwrap();
            operator
        });
        assert!(query.used() > 1000 * KIB && allocated(&query) < 32 * KIB, "{}", query.report());
    }
}
