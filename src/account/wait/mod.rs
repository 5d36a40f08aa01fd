//! Requests that wait for room.
//!
//! `queue` keeps the requests in order and decides which is next, under one lock for the tree.
//! `serve` carries out those decisions with no lock held. This file has the public methods and
//! their future.
//!
//! There is no background thread. The thread that makes room charges the waiters' accounts and only
//! then wakes them, so no other request can take that room in between.

mod queue;
mod serve;

use std::{
    borrow::Cow,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

pub(crate) use queue::PATIENCE;
pub(super) use queue::Queue;

use super::{
    Account, Limit, Mode, OutOfMemory, Reason, Reservation, node::AccountNode, spill::Occasion,
};
use crate::{
    clock::{self, Instant},
    meter,
    name::Name,
};
use queue::{Outcome, RequestSpec, Ticket};

impl Account {
    /// As [`reserve`](Self::reserve), but waits for room, and meanwhile asks holders to spill.
    ///
    /// Requests that wait at the same limit are served in the order in which they were first
    /// polled, so small ones cannot starve a large one. One that fits within a floor does not wait
    /// for any account above that floor. Dropping the future gives up its place, and releases the
    /// bytes if it had been served. It needs no particular runtime.
    ///
    /// Requests that do not wait, such as `reserve` and a context's, still take what room there is.
    ///
    /// **Waiting while holding memory can deadlock.** The manual's page on budgets,
    /// `docs/budgets.md`, says how to avoid it.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), memctx::OutOfMemory> {
    /// let server = Account::new("server", Limit::hard(100));
    /// let earlier = server.reserve(80)?;
    /// tokio::spawn(async move { drop(earlier) });
    ///
    /// let rows = server.reserve_async(50).await?;
    /// assert_eq!(server.used(), 50);
    /// assert!(server.reserve_async(101).await.is_err());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// At once, if `bytes` is more than a hard limit, even one that is lowered during the wait.
    /// Also if a [`Budget`](super::Budget) refuses, since it cannot tell when it has room again.
    pub fn reserve_async(
        &self,
        bytes: usize,
    ) -> impl Future<Output = Result<Reservation, OutOfMemory>> + Send + Unpin + use<> {
        self.wait_to_reserve(bytes)
    }

    /// As [`reserve_async`](Self::reserve_async), but blocks the thread, for at most `timeout`.
    ///
    /// On `wasm32-unknown-unknown`, which has no clock and no other thread, every timeout is zero.
    ///
    /// # Errors
    ///
    /// As for `reserve_async`, and with [`Reason::Timeout`].
    pub fn reserve_timeout(
        &self,
        bytes: usize,
        timeout: Duration,
    ) -> Result<Reservation, OutOfMemory> {
        self.wait_to_reserve(bytes).block(timeout)
    }

    /// As [`guaranteed_child`](Self::guaranteed_child), but waits until the floor can be had.
    ///
    /// It waits as [`reserve_async`](Self::reserve_async) does, and in the same order, with one
    /// exception. A request from an account that has a floor already does not wait behind an
    /// admission, since that query may have to finish before there is room for another.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), memctx::OutOfMemory> {
    /// let server = Account::new("server", Limit::hard(40 << 20));
    /// let queries = (0..8).map(|n| {
    ///     let admission = server.admit(format!("query {n}"), Limit::NONE, 16 << 20);
    ///     tokio::spawn(async move {
    ///         let query = admission.await?; // two run at a time
    ///         let _rows = query.reserve(16 << 20)?; // within the floor, so never refused
    ///         tokio::task::yield_now().await;
    ///         Ok::<_, memctx::OutOfMemory>(())
    ///     })
    /// });
    /// for query in Vec::from_iter(queries) {
    ///     query.await.unwrap()?;
    /// }
    /// assert_eq!(server.peak(), 32 << 20);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for `reserve_async`, with `floor` for its bytes.
    pub fn admit<N: Into<Cow<'static, str>>>(
        &self,
        name: N,
        limit: Limit,
        floor: usize,
    ) -> impl Future<Output = Result<Self, OutOfMemory>> + Send + Unpin + use<N> {
        self.wait_to_admit(Name::new(name), limit, floor)
    }

    /// As [`admit`](Self::admit), but blocks the thread, for at most `timeout`.
    ///
    /// On `wasm32-unknown-unknown`, which has no clock and no other thread, every timeout is zero.
    ///
    /// # Errors
    ///
    /// As for `admit`, and with [`Reason::Timeout`].
    pub fn admit_timeout(
        &self,
        name: impl Into<Cow<'static, str>>,
        limit: Limit,
        floor: usize,
        timeout: Duration,
    ) -> Result<Self, OutOfMemory> {
        self.wait_to_admit(Name::new(name), limit, floor).block(timeout)
    }

    fn wait_to_reserve(&self, bytes: usize) -> WaitFuture<Reservation> {
        let spec = RequestSpec { name: self.node().name.clone(), bytes, admission: None };
        WaitFuture::new(self, spec, |account, spec| account.paid_reservation(spec.bytes))
    }

    fn wait_to_admit(&self, name: Name, limit: Limit, floor: usize) -> WaitFuture<Self> {
        WaitFuture::new(
            self,
            RequestSpec { name, bytes: floor, admission: Some(limit) },
            |account, spec| {
                account.child_with_paid_floor(
                    spec.name,
                    spec.admission.unwrap_or_default(),
                    spec.bytes,
                )
            },
        )
    }
}

/// The future of a request. It joins the queue when it is first polled.
struct WaitFuture<T> {
    /// `None` once the future has returned its result.
    request: Option<(Account, RequestSpec)>,
    ticket: Option<Ticket>,
    /// Builds the result, a reservation or a child account, once the account has been charged.
    claim: fn(&Account, RequestSpec) -> T,
}

impl<T> WaitFuture<T> {
    fn new(account: &Account, spec: RequestSpec, claim: fn(&Account, RequestSpec) -> T) -> Self {
        Self { request: Some((account.clone(), spec)), ticket: None, claim }
    }

    fn advance(&mut self, waker: &Waker) -> Poll<Result<T, OutOfMemory>> {
        let (account, spec) = self.request.as_ref().expect("a future is not polled after its end");
        let node = account.node();
        // Report this thread's metered frees first. No other thread can, and they may be the room
        // that the request needs.
        meter::settle_frees();
        let outcome = match self.ticket {
            Some(ticket) => node.poll_request(ticket, waker, Occasion::Reminder),
            None => node.try_without_waiting(spec.bytes).or_else(|| {
                let ticket = *self.ticket.insert(node.enqueue(spec.clone()));
                node.poll_request(ticket, waker, Occasion::NewWaiter)
            }),
        };
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(self.conclude(outcome)))
    }

    fn conclude(&mut self, outcome: Outcome) -> Result<T, OutOfMemory> {
        let (account, spec) = self.request.take().expect("it has not ended");
        match outcome {
            Ok(()) => Ok((self.claim)(&account, spec)),
            Err(refusal) => Err(OutOfMemory::new(spec.name, refusal)),
        }
    }

    fn block(mut self, timeout: Duration) -> Result<T, OutOfMemory> {
        // Where the platform has no clock, a timeout above zero would never expire.
        let timeout = if clock::STANDS_STILL { Duration::ZERO } else { timeout };
        let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        loop {
            if let Poll::Ready(result) = self.advance(&waker) {
                return result;
            }
            let left = timeout.saturating_sub(start.elapsed());
            if let (true, Some(ticket), Some((account, _))) =
                (left.is_zero(), self.ticket, &self.request)
            {
                let outcome = account.node().withdraw_request(ticket, Some(Reason::Timeout));
                return self.conclude(outcome.expect("a reason was given"));
            }
            // Wake periodically and poll again, so that a holder that does not answer is passed
            // over.
            thread::park_timeout(left.min(PATIENCE));
        }
    }
}

impl<T> Future for WaitFuture<T> {
    type Output = Result<T, OutOfMemory>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().advance(cx.waker())
    }
}

impl<T> Drop for WaitFuture<T> {
    fn drop(&mut self) {
        if let (Some(ticket), Some((account, spec))) = (self.ticket, &self.request)
            && let Some(Ok(())) = account.node().withdraw_request(ticket, None)
        {
            account.release(spec.bytes);
        }
    }
}

impl AccountNode {
    /// Tries the charge at once, unless a request already waits on this chain. Returns `None` if
    /// the request must join the queue.
    fn try_without_waiting(&self, bytes: usize) -> Option<Outcome> {
        if bytes == 0 {
            return Some(Ok(()));
        }
        if self.chain().any(Self::is_waited_on) {
            return None;
        }
        match self.charge(bytes, Mode::Strict, || Ok(())) {
            Err(denial) if denial.reason == Reason::Limit => None,
            outcome => Some(outcome.map_err(|denial| denial.announce(bytes))),
        }
    }
}

/// A waker that unparks a blocked thread.
struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
