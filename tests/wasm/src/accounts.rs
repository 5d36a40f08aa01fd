//! Waiting for room and metering, with no clock and no other thread.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use memctx::{Account, Limit, Metered, Reason};

/// Polls futures by hand, and counts how often they wake it.
#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Task {
    fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Option<F::Output> {
        match Pin::new(future).poll(&mut Context::from_waker(&Waker::from(self.clone()))) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    fn wakes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

#[unsafe(no_mangle)]
extern "C" fn a_blocking_wait_succeeds_or_times_out_at_once() {
    let server = Account::new("server", Limit::hard(100));
    let _earlier = server.reserve_timeout(80, Duration::MAX).unwrap();

    let refusal = server.reserve_timeout(50, Duration::MAX).unwrap_err();
    assert_eq!((refusal.reason(), refusal.requested()), (Reason::Timeout, 50));
    let refusal = server.admit_timeout("query", Limit::NONE, 50, Duration::MAX).unwrap_err();
    assert_eq!(refusal.reason(), Reason::Timeout);
    assert_eq!((server.used(), server.report().entries()[0].waiters.len()), (80, 0));
}

#[unsafe(no_mangle)]
extern "C" fn a_waiting_reservation_asks_for_a_spill_and_is_served() {
    let (server, task) = (Account::new("server", Limit::hard(100)), Arc::<Task>::default());
    let sort = server.child("sort", Limit::NONE);
    let (flag, runs) = (sort.spill_flag(), sort.reserve(80).unwrap());

    let mut request = server.reserve_async(50);
    assert!(task.poll(&mut request).is_none() && flag.is_requested());
    let report = server.report();
    let [waiter] = &report.entries()[0].waiters[..] else { panic!("{report}") };
    assert_eq!((waiter.bytes, waiter.waited), (50, Duration::ZERO));

    drop(runs);
    assert_eq!(task.wakes(), 1);
    let _rows = task.poll(&mut request).unwrap().unwrap();
    assert_eq!(server.used(), 50);
}

#[unsafe(no_mangle)]
extern "C" fn a_query_is_admitted_when_another_ends() {
    let (server, task) = (Account::new("server", Limit::hard(100)), Arc::<Task>::default());
    let first = task.poll(&mut server.admit("first", Limit::NONE, 60)).unwrap().unwrap();
    let mut admission = server.admit("second", Limit::NONE, 70);
    assert!(task.poll(&mut admission).is_none());

    drop(first);
    let second = task.poll(&mut admission).unwrap().unwrap();
    assert_eq!((task.wakes(), second.floor(), server.used()), (1, 70, 70));
}

#[unsafe(no_mangle)]
extern "C" fn metered_bytes_are_charged_and_released() {
    assert!(Metered::is_installed());
    let query = Account::new("query", Limit::hard(1000));
    let text = query.metering(|| "x".repeat(1500));
    assert_eq!(query.used(), 1500);
    assert!(query.check().is_err());

    drop(text);
    assert_eq!(query.used(), 0);
}

#[unsafe(no_mangle)]
extern "C" fn the_end_of_any_scope_serves_a_request_that_waits_for_metered_bytes() {
    let (query, task) = (Account::new("query", Limit::hard(1000)), Arc::<Task>::default());
    let text = query.metering(|| "x".repeat(800));
    let mut request = query.reserve_async(500);
    assert!(task.poll(&mut request).is_none());

    drop(text);
    Account::new("other", Limit::NONE).metering(|| ());
    assert_eq!((task.wakes(), query.used()), (1, 500));
}

#[cfg(feature = "optional")]
#[unsafe(no_mangle)]
extern "C" fn a_fraction_of_memory_is_an_error() {
    assert!(Limit::fraction_of_memory(0.5).is_err());
}
