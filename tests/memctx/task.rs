//! Polling a future by hand. The loom models use this too.
#![allow(dead_code)] // Each of the two test crates uses only a part.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

/// A future that is polled again only after it has been woken, so a lost wake-up leaves it waiting.
pub struct Task<F: Future> {
    future: F,
    output: Option<F::Output>,
    wakes: Arc<AtomicUsize>,
    /// How many times it had been woken when it was last polled.
    wakes_seen: usize,
    waker: Waker,
}

impl<F: Future + Unpin> Task<F> {
    /// Polls `future` for the first time.
    pub fn start(future: F) -> Self {
        Self::with_waker(future, || {})
    }

    /// The same, for a future that must not be ready yet.
    #[track_caller]
    pub fn waiting(future: F) -> Self {
        let task = Self::start(future);
        assert!(task.output.is_none(), "it did not wait");
        task
    }

    /// As `start`, with a waker that also calls `on_wake`.
    pub fn with_waker(future: F, on_wake: impl Fn() + Send + Sync + 'static) -> Self {
        let wakes = Arc::new(AtomicUsize::new(0));
        let count = wakes.clone();
        let waker = waker(move || {
            count.fetch_add(1, SeqCst);
            on_wake();
        });
        let mut task = Self { future, output: None, wakes, wakes_seen: 0, waker };
        task.poll();
        task
    }

    pub fn wakes(&self) -> usize {
        self.wakes.load(SeqCst)
    }

    /// Polls the future if it has been woken, and tells whether it has ended.
    pub fn is_done(&mut self) -> bool {
        if self.output.is_none() && self.wakes() > self.wakes_seen {
            self.poll();
        }
        self.output.is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> F::Output {
        assert!(self.is_done(), "it still waits");
        self.output.unwrap()
    }

    fn poll(&mut self) {
        self.wakes_seen = self.wakes();
        let cx = &mut Context::from_waker(&self.waker);
        if let Poll::Ready(output) = Pin::new(&mut self.future).poll(cx) {
            self.output = Some(output);
        }
    }
}

/// The output of a future that must not wait.
#[track_caller]
pub fn at_once<F: Future + Unpin>(future: F) -> F::Output {
    Task::start(future).output.expect("it waits")
}

pub fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Calls<F>(F);

    impl<F: Fn()> Wake for Calls<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    Arc::new(Calls(on_wake)).into()
}
