//! Whom an allocation is charged to, and when a total is exact.

use std::{
    future::poll_fn,
    hint::black_box,
    panic::{catch_unwind, resume_unwind},
    pin::pin,
    task::{Context, Poll, Waker},
};

use memctx::{Account, Limit, Metered, unmetered};

use super::{LAG, bytes, eventually, unlimited};
use crate::support::{Host, KIB, MIB};

#[test]
fn it_is_seen_to_be_installed_and_asking_charges_nothing() {
    let query = unlimited("query");
    assert!(Metered::is_installed() && query.metering(Metered::is_installed));
    assert_eq!(query.peak(), 0);
}

#[test]
fn the_innermost_scope_is_charged() {
    let (outer, inner) = (unlimited("outer"), unlimited("inner"));
    let held = outer.metering(|| {
        let before = bytes(1);
        let within = inner.metering(|| (bytes(20), outer.metering(|| bytes(300))));
        assert_eq!(unmetered(Account::current), None);
        assert_eq!(Account::current().as_ref(), Some(&outer));
        (before, within, unmetered(|| bytes(4000)), bytes(50_000))
    });
    let _after = bytes(7);
    assert_eq!((outer.used(), inner.used()), (50_301, 20));
    drop(held);
    assert_eq!((outer.used(), inner.used()), (0, 0));
}

#[test]
fn a_panic_ends_the_scope_and_restores_the_outer_one() {
    let (outer, inner) = (unlimited("outer"), unlimited("inner"));
    let _held = outer.metering(|| {
        let fail = || inner.metering(|| resume_unwind(Box::new((bytes(500), bytes(9)).0)));
        let payload = catch_unwind(fail).unwrap_err();
        assert_eq!(inner.used(), 500 + size_of::<Vec<u8>>());
        drop(payload);
        bytes(70)
    });
    assert_eq!((outer.used(), inner.used(), Account::current()), (70, 0, None));
}

#[test]
fn freeing_older_memory_does_not_hide_new() {
    let (earlier, query) = (unlimited("earlier"), unlimited("query"));
    let older = (bytes(MIB), earlier.metering(|| bytes(100)));
    let _new = query.metering(|| {
        drop(older);
        assert_eq!(earlier.used(), 0, "only the scope's own account lags");
        bytes(1000)
    });
    assert_eq!(query.used(), 1000);
}

#[test]
fn a_resize_stays_with_the_owner() {
    let (owner, other) = (unlimited("owner"), unlimited("other"));
    let mut rows = owner.metering(|| bytes(10));
    other.metering(|| rows.reserve_exact(MIB - 10));
    assert_eq!((owner.used(), other.peak()), (MIB, 0));
    rows.shrink_to(100);
    assert_eq!((owner.used(), &rows), (100, &bytes(10)));
}

#[test]
fn a_buffer_with_no_owner_gets_one_when_it_grows() {
    let query = unlimited("query");
    let mut buffer = Vec::<u8>::with_capacity(100);
    query.metering(|| black_box(&mut buffer).shrink_to(50));
    assert_eq!(query.used(), 0);
    query.metering(|| black_box(&mut buffer).reserve_exact(MIB));
    assert_eq!(query.used(), MIB);
}

#[test]
fn a_scope_batches_within_the_stated_lag_and_ends_exact() {
    let query = unlimited("query");
    let mut rows = Vec::with_capacity(10_000);
    let (mut changes, mut last) = (0, 0);
    let mut observe = |held: usize| {
        assert!(query.used().abs_diff(held) <= LAG);
        changes += usize::from(std::mem::replace(&mut last, query.used()) != query.used());
    };
    query.metering(|| {
        for count in 1..=10_000 {
            rows.push(bytes(100));
            observe(100 * count);
        }
        for count in (3..10_000).rev() {
            rows.pop();
            observe(100 * count);
        }
    });
    assert!(changes <= 2 * 1_000_000 / LAG, "the total was written {changes} times");
    assert_eq!(query.used(), 300);
}

#[test]
fn memory_outlives_its_account_and_keeps_no_floor() {
    let host = Host::with_limit(usize::MAX);
    let server = Account::drawing_on("server", Limit::NONE, host.clone());
    let tenant = server.child("tenant", Limit::NONE);
    let query = tenant.guaranteed_child("query", Limit::NONE, MIB).unwrap();
    let mut rows = query.metering(|| bytes(KIB));
    drop((query, tenant));
    assert_eq!(server.used(), KIB);
    assert_eq!(server.largest_holders(1)[0].path(), "server/tenant/query");

    rows.reserve_exact(KIB);
    assert_eq!(server.used(), 2 * KIB);
    drop(server);
    eventually(|| host.drawn() == 2 * KIB);
    drop(rows);
    eventually(|| std::sync::Arc::strong_count(&host) == 1);
    assert_eq!(host.drawn(), 0);
}

#[test]
fn an_account_that_has_ended_leaves_the_report_with_its_memory() {
    let server = unlimited("server");
    let rows = server.child("query", Limit::NONE).metering(|| bytes(100));
    let expected =
        "server: 100 B, own 0 B, peak 100 B\n  query: 100 B, allocated 100 B, peak 100 B\n";
    assert_eq!(server.report().to_string(), expected);
    drop(rows);
    assert_eq!(server.report().entries().len(), 1);
}

#[test]
fn each_poll_is_a_scope() {
    let query = unlimited("query");
    let mut rows = Vec::with_capacity(2);
    let grow = poll_fn(move |_| {
        rows.push(bytes(100));
        if rows.len() < 2 { Poll::Pending } else { Poll::Ready(std::mem::take(&mut rows)) }
    });
    let (mut future, cx) = (pin!(query.metered(grow)), &mut Context::from_waker(Waker::noop()));
    assert!(future.as_mut().poll(cx).is_pending());
    let _between = bytes(7);
    assert_eq!(query.used(), 100);
    let rows = future.poll(cx);
    assert_eq!((rows.is_ready(), query.used()), (true, 200));
}

#[test]
fn a_cancelled_future_is_dropped_in_a_scope() {
    struct InScope;
    impl Drop for InScope {
        fn drop(&mut self) {
            assert_eq!(Account::current().unwrap().name(), "query");
        }
    }
    let query = unlimited("query");
    let mut future = Box::pin(query.metered(async {
        let _held = (bytes(100), InScope);
        std::future::pending::<()>().await;
    }));
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    assert_eq!(query.used(), 100);
    drop(future);
    assert_eq!(query.used(), 0);
}
