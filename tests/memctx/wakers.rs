//! Wakers are user code, and are called from inside charges and releases.

use std::{
    cell::OnceCell,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Waker},
};

use memctx::{
    Account, AllocSet, Kind, Limit, Root,
    allocator_api2::{boxed::Box as BoxIn, vec::Vec as VecIn},
};

use crate::{
    support::{KIB, MIB, for_each_kind, limited, scaled, waiters},
    task::{Task, at_once, waker},
};

fn is_pending(future: &mut (impl Future + Unpin), waker: &Waker) -> bool {
    Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending()
}

#[test]
fn a_panic_in_a_waker_goes_no_further_and_costs_nobody_a_wake_up() {
    let server = Account::new("server", Limit::hard(100));
    let (flag, held) = (server.spill_flag(), server.reserve(100).unwrap());
    let listeners = [(); 2].map(|()| Task::with_waker(flag.requested(), || panic!("in a waker")));
    let tasks = [(); 2].map(|()| Task::with_waker(server.reserve_async(50), || panic!("again")));
    listeners.into_iter().for_each(Task::finish);
    drop(held);
    assert!(tasks.map(Task::finish).iter().all(Result::is_ok));
    assert_eq!(server.used(), 0);
}

#[test]
fn only_the_waker_of_the_latest_poll_is_woken_and_none_is_kept() {
    let server = Account::new("server", Limit::hard(100));
    let (flag, held) = (server.spill_flag(), server.reserve(100).unwrap());
    let counts = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let wakers = counts.clone().map(|count| waker(move || _ = count.fetch_add(1, SeqCst)));
    let (mut requested, mut request) = (flag.requested(), server.reserve_async(50));
    assert!(wakers.iter().all(|waker| is_pending(&mut requested, waker)));
    assert!(wakers.iter().all(|waker| is_pending(&mut request, waker)));
    drop((held, wakers));
    assert_eq!(counts.map(|count| Arc::into_inner(count).unwrap().into_inner()), [0, 2]);
}

/// Takes every lock that an account has.
fn use_in_every_way(account: &Account) {
    let child = account.child("from a waker", Limit::NONE);
    child.set_lease(1);
    drop((child.spill_flag(), Task::start(child.reserve_async(1)), child.reserve(1)));
    account.request_spill(1);
    account.report();
}

#[test]
fn a_waker_can_use_the_same_accounts() {
    let server = Account::new("server", Limit::hard(100));
    let (flag, held) = (server.spill_flag(), server.reserve(100).unwrap());
    let (first, second) = (server.clone(), server.clone());
    let listener = Task::with_waker(flag.requested(), move || use_in_every_way(&first));
    let request = Task::with_waker(server.reserve_async(50), move || use_in_every_way(&second));
    listener.finish();
    drop(held);
    drop(request.finish().unwrap());
    assert_eq!((server.used(), waiters(&server)), (0, 0));
}

#[test]
fn dropping_a_waker_can_use_the_same_accounts() {
    struct OnDrop(Account);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            use_in_every_way(&self.0);
        }
    }
    let server = Account::new("server", Limit::hard(100));
    let (idle, _held) = (server.child("idle", Limit::NONE), server.reserve(100).unwrap());
    let flag = idle.spill_flag();
    let last_clone = || {
        let on_drop = OnDrop(server.clone());
        waker(move || _ = &on_drop)
    };
    let (mut requested, mut request) = (flag.requested(), server.reserve_async(50));
    for _ in 0..2 {
        assert!(is_pending(&mut requested, &last_clone()));
        assert!(is_pending(&mut request, &last_clone()));
    }
    drop((requested, request));
    assert_eq!(waiters(&server), 0);
}

for_each_kind!(a_waker_can_use_the_shared_context_that_woke_it);

fn a_waker_can_use_the_shared_context_that_woke_it(kind: impl Kind) {
    let (account, root) = limited(kind, Limit::hard(16 * MIB).with_soft(4 * MIB));
    let (shared, flag) = (root.into_shared(), account.spill_flag());
    let allocate = || {
        let shared = shared.clone();
        move || drop(VecIn::<u8, _>::with_capacity_in(100, shared.clone()))
    };
    let listener = Task::with_waker(flag.requested(), allocate());
    let rows = VecIn::<u8, _>::with_capacity_in(10 * MIB, shared.clone());
    listener.finish();
    let mut request = Task::with_waker(account.reserve_async(10 * MIB), allocate());
    assert!(!request.is_done());
    drop(rows);
    assert!(request.finish().is_ok());

    // Some kinds return a block when its last small chunk is freed.
    let chunks: Vec<_> = (0..8192).map(|_| BoxIn::new_in([0u64; 8], shared.clone())).collect();
    let short_by_one = account.available() + 1;
    let mut request = Task::with_waker(account.reserve_async(short_by_one), allocate());
    assert!(!request.is_done());
    let held = shared.held();
    drop(chunks);
    assert_eq!(request.is_done(), shared.held() < held);
}

#[test]
fn a_waker_can_allocate_in_the_context_that_woke_it() {
    thread_local! {
        static CONTEXT: OnceCell<Root> = const { OnceCell::new() };
    }
    let allocate = || CONTEXT.with(|cx| _ = cx.get().unwrap().alloc([7u8; 20 * KIB]));
    let (account, root) = limited(AllocSet::new(), Limit::hard(16 * MIB).with_soft(4 * MIB));
    let flag = account.spill_flag();
    CONTEXT.with(|cx| {
        let cx = cx.get_or_init(|| root);
        let listener = Task::with_waker(flag.requested(), allocate);
        let mut rows = VecIn::with_capacity_in(10 * MIB, &**cx);
        rows.extend_from_slice(&[1u8; 100]);
        listener.finish();
        let mut request = Task::with_waker(account.reserve_async(10 * MIB), allocate);
        assert!(!request.is_done());
        rows.shrink_to(MIB);
        assert!(request.finish().is_ok() && rows[..] == [1; 100]);
        #[cfg(feature = "checks")]
        cx.verify();
    });
}

/// An executor that has shut down drops each task that is woken. That serves the next waiter.
#[test]
fn thousands_of_wakers_that_each_drop_their_future_need_no_deep_stack() {
    let server = Account::new("server", Limit::hard(1));
    let held = server.reserve(1).unwrap();
    for _ in 0..scaled(10_000) {
        let slot = Arc::new(Mutex::new(None));
        let (mut request, theirs) = (server.reserve_async(1), slot.clone());
        assert!(is_pending(&mut request, &waker(move || drop(theirs.lock().unwrap().take()))));
        *slot.lock().unwrap() = Some(request);
    }
    drop(held);
    assert!(waiters(&server) == 0 && at_once(server.reserve_async(1)).is_ok());
}
