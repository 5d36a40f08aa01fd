//! The requests that wait in one tree, and the order in which they are served.
//!
//! Each account has a *line* of requests. A request stands in the line of the lowest account that
//! it cannot get past, either because that account has no room or because an earlier request stands
//! there. So a query that waits at its own limit delays no other query. A release looks only at the
//! front of a line, so its cost does not grow with the length of the line.
//!
//! To *judge* a request is to work out, with loads alone, whether it fits, must fail, or belongs in
//! some line.
//!
//! # Invariants
//!
//! 1. A request in a line is counted in `waiting` of every account from its own up to that of the
//!    line. The request is judged again after it has joined a line, so either that judgement sees a
//!    concurrent release or the release sees the count (invariant 4 of `charge`).
//! 2. A request that is being charged keeps its place, so no other request overtakes it meanwhile.
//!    The thread that charges it looks at the lines again afterwards.
//! 3. No user code runs in this file. Wakers are only moved, never called, cloned or dropped.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    task::Waker,
    time::Duration,
};

use crate::{
    account::{Limit, Mode, Reason, Refusal, node::AccountNode},
    clock::Instant,
    name::Name,
    report::Waiter,
    sync::{Ordering::SeqCst, store_load_fence},
    wake::Wakers,
};

/// How long a waiter relies on the holders that it has asked, before it asks again. A busy holder
/// answers within a batch, and then writes for some tens of milliseconds. A shorter time would make
/// more holders spill needlessly, and a longer one would leave a waiter stuck behind a holder that
/// does not answer. Under loom it never runs out, since a model must not depend on the clock.
pub(crate) const PATIENCE: Duration =
    if cfg!(memctx_loom) { Duration::MAX } else { Duration::from_millis(100) };

/// Numbers the requests in the order of their arrival.
pub(super) type Ticket = u64;
/// `Ok` means that the request's account has been charged.
pub(super) type Outcome = Result<(), Refusal>;

/// What a waiting request asks for.
#[derive(Clone)]
pub(super) struct RequestSpec {
    pub(super) name: Name,
    pub(super) bytes: usize,
    /// The limit of the account that is to be admitted, if the bytes are its floor.
    pub(super) admission: Option<Limit>,
}

impl RequestSpec {
    fn class(&self) -> RequestClass {
        if self.admission.is_some() { RequestClass::Admission } else { RequestClass::Reservation }
    }
}

/// The kind of a request, as seen by the account in whose line it stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RequestClass {
    /// A request for the floor of a new account.
    Admission,
    Reservation,
    /// Any request that comes through an account with a floor. It does not wait behind admissions,
    /// since its query may have to finish before there is room for another.
    UnderFloor,
}

const CLASSES: [RequestClass; 3] =
    [RequestClass::Admission, RequestClass::Reservation, RequestClass::UnderFloor];

enum RequestState {
    Waiting,
    /// A thread is charging the request's account.
    Charging,
    /// A thread is charging the request's account, and the request has been withdrawn meanwhile.
    Abandoned,
    /// The request has left its line, and its future has not collected the outcome yet.
    Done(Outcome),
}

struct QueuedRequest {
    account: Arc<AccountNode>,
    spec: RequestSpec,
    since: Instant,
    /// When holders were last reminded of this request.
    reminded: Instant,
    line: Option<(Arc<AccountNode>, RequestClass)>,
    state: RequestState,
    waker: Option<Waker>,
}

enum Verdict<'a> {
    Fits,
    Fails(Refusal),
    /// The request belongs in this account's line. The number is how many bytes the account lacks
    /// for it, or 0 if an earlier request is in the way.
    Waits(&'a AccountNode, RequestClass, usize),
}

/// What the thread that serves a line is to do next.
pub(super) enum ServeTask {
    /// Charge the account, and then call [`Queue::charged`].
    Charge(Ticket, Arc<AccountNode>, usize),
    /// A request of this account has failed or has moved to another line, so look at each line on
    /// its chain.
    Revisit(Arc<AccountNode>),
    /// No request in the line can be served. Ask holders to free the `excess` bytes that this
    /// request lacks.
    Ask { account: Arc<AccountNode>, bytes: usize, excess: usize, is_overdue: bool },
}

#[derive(Default)]
pub(in crate::account) struct Queue {
    next_ticket: Ticket,
    requests: BTreeMap<Ticket, QueuedRequest>,
    /// Every line, as `(account address, class, ticket)`, so that each class is in order of
    /// arrival.
    lines: BTreeSet<(usize, RequestClass, Ticket)>,
    /// An `(account address, request size, ticket)` for each account that a request has passed on
    /// the way up to its line. A request that comes to fit in the cover of such an account no
    /// longer needs the account of the line, and is served out of turn.
    passing: BTreeSet<(usize, usize, Ticket)>,
    /// An `(account address, request size, ticket)` for every account on the chain of each request
    /// that is in a line. It finds the requests that a new limit or floor affects.
    under: BTreeSet<(usize, usize, Ticket)>,
}

impl Queue {
    /// Adds a request, in the line of its own account until it has been judged.
    pub(super) fn push(&mut self, account: &AccountNode, spec: RequestSpec) -> Ticket {
        let (ticket, now) = (self.next_ticket, Instant::now());
        self.next_ticket += 1;
        let (account, state) = (account.shared(), RequestState::Waiting);
        let line = Some((account.clone(), spec.class()));
        let request = QueuedRequest {
            account,
            spec,
            since: now,
            reminded: now,
            line: None,
            state,
            waker: None,
        };
        self.requests.insert(ticket, request);
        self.move_to(ticket, line);
        ticket
    }

    /// If the request has an outcome, removes the request and returns the outcome. Otherwise swaps
    /// the request's waker with `waker`.
    pub(super) fn poll(&mut self, ticket: Ticket, waker: &mut Option<Waker>) -> Option<Outcome> {
        let request = self.request(ticket);
        if !matches!(request.state, RequestState::Done(_)) {
            std::mem::swap(&mut request.waker, waker);
            return None;
        }
        match self.requests.remove(&ticket)?.state {
            RequestState::Done(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Ends a request, and returns its outcome and its waker. A request with no outcome yet is
    /// refused for `reason`, if one is given.
    pub(super) fn withdraw(
        &mut self,
        ticket: Ticket,
        reason: Option<Reason>,
    ) -> (Option<Outcome>, Option<Waker>) {
        let mut waker = None;
        if let Some(outcome) = self.poll(ticket, &mut waker) {
            return (Some(outcome), waker);
        }
        let request = self.request(ticket);
        let outcome = reason.zip(request.line.as_ref()).map(|(reason, (line, _))| {
            Err(line.deny(reason, line.used(), request.spec.bytes).record(request.spec.bytes))
        });
        if let RequestState::Charging = request.state {
            request.state = RequestState::Abandoned;
        } else {
            self.remove(ticket);
        }
        (outcome, waker)
    }

    /// Records the outcome of a [`ServeTask::Charge`]. `None` means that a racing thread took the
    /// room, so the request goes on waiting. Returns `false` if the request was abandoned, in which
    /// case the caller must release whatever it charged.
    pub(super) fn charged(
        &mut self,
        ticket: Ticket,
        outcome: Option<Outcome>,
        wakers: &mut Wakers,
    ) -> bool {
        let request = self.request(ticket);
        match (&request.state, outcome) {
            (RequestState::Abandoned, _) => {
                self.remove(ticket);
                return false;
            }
            (_, Some(outcome)) => self.finish(ticket, outcome, wakers),
            (_, None) => request.state = RequestState::Waiting,
        }
        true
    }

    /// The next thing to do for the requests in the line of `account`, or for those that now fit in
    /// its cover.
    pub(super) fn next_task(
        &mut self,
        account: &AccountNode,
        wakers: &mut Wakers,
    ) -> Option<ServeTask> {
        let address = account.address();
        let unspent = account.cover.load(SeqCst).saturating_sub(account.used());
        // Only the smallest request that fits in the cover is considered. If it is being charged,
        // the others are left to that thread (invariant 2). A charge can itself serve waiters, so
        // moving on to the next request here would nest one call for each.
        let within_cover = (self.passing.range((address, 0, 0)..=(address, unspent, Ticket::MAX)))
            .map(|&(.., ticket)| ticket)
            .next();
        let mut firsts = CLASSES.map(|class| self.first(account, class));
        firsts.sort_unstable();

        let mut neediest = None;
        for ticket in firsts.into_iter().chain([within_cover]).flatten() {
            match self.advance(ticket, wakers) {
                Ok(task) => return Some(task),
                Err(excess) if firsts.contains(&Some(ticket)) => {
                    neediest = neediest.max(Some((excess, ticket)));
                }
                Err(_) => {}
            }
        }
        let (excess, ticket) = neediest.filter(|&(excess, _)| excess > 0)?;
        let request = self.request(ticket);
        let is_overdue = request.reminded.elapsed() >= PATIENCE;
        if is_overdue {
            request.reminded = Instant::now();
        }
        let (account, bytes) = (request.account.clone(), request.spec.bytes);
        Some(ServeTask::Ask { account, bytes, excess, is_overdue })
    }

    /// Judges a request, and acts on the verdict. If the request stays where it is, the error is
    /// how many bytes it lacks there. That is 0 if it is behind an earlier request, is being
    /// charged, or has ended, since spilling is no help then.
    pub(super) fn advance(
        &mut self,
        ticket: Ticket,
        wakers: &mut Wakers,
    ) -> Result<ServeTask, usize> {
        let waiting = |request: &&QueuedRequest| matches!(request.state, RequestState::Waiting);
        let request = self.requests.get(&ticket).filter(waiting).ok_or(0usize)?;
        let (account, bytes) = (request.account.clone(), request.spec.bytes);
        let place = request.line.as_ref().map(|(line, class)| (line.address(), *class));
        match self.judge(ticket, &account) {
            Verdict::Fits => {
                self.request(ticket).state = RequestState::Charging;
                return Ok(ServeTask::Charge(ticket, account, bytes));
            }
            Verdict::Fails(refusal) => self.finish(ticket, Err(refusal), wakers),
            Verdict::Waits(line, class, excess) if place == Some((line.address(), class)) => {
                return Err(excess);
            }
            Verdict::Waits(line, class, _) => self.move_to(ticket, Some((line.shared(), class))),
        }
        Ok(ServeTask::Revisit(account))
    }

    /// Plans the request's charge with loads alone.
    fn judge<'a>(&self, ticket: Ticket, account: &'a AccountNode) -> Verdict<'a> {
        let spec = &self.requests[&ticket].spec;
        let (mut amount, mut class) = (spec.bytes, spec.class());
        for node in account.chain() {
            let (total, is_behind) = (node.total(), self.is_behind(ticket, class, node));
            if is_behind || node.admits(total, amount, Mode::Strict).is_none() {
                let hard = node.hard.load(SeqCst);
                let excess = total.used.saturating_add(amount).saturating_sub(hard);
                return match account.could_ever_fit(spec.bytes) {
                    Err(denial) => Verdict::Fails(denial.record(spec.bytes)),
                    Ok(()) if is_behind => Verdict::Waits(node, class, 0),
                    Ok(()) if excess > 0 => Verdict::Waits(node, class, excess),
                    // Either the limit has just been raised or the total would overflow. Attempting
                    // the charge shows which.
                    Ok(()) => Verdict::Fits,
                };
            }
            amount = node.beyond_cover(total, amount);
            if amount == 0 {
                break;
            }
            if node.floor.load(SeqCst) > 0 {
                class = RequestClass::UnderFloor;
            }
        }
        Verdict::Fits
    }

    /// Whether an earlier request in the line of `account` must be served before this one.
    fn is_behind(&self, ticket: Ticket, class: RequestClass, account: &AccountNode) -> bool {
        let [admission, reservation, under_floor] =
            CLASSES.map(|class| self.first(account, class).unwrap_or(Ticket::MAX));
        match class {
            // Skip a reservation that stands behind an admission, since waiting for it would mean
            // waiting for the admission.
            RequestClass::UnderFloor => under_floor < ticket || reservation < ticket.min(admission),
            _ => admission.min(reservation).min(under_floor) < ticket,
        }
    }

    /// The requests for more than `bytes` at or below `account`, oldest first.
    pub(super) fn tickets_under(&self, account: &AccountNode, bytes: usize) -> Vec<Ticket> {
        let address = account.address();
        let larger = (address, bytes, Ticket::MAX)..=(address, usize::MAX, Ticket::MAX);
        let mut tickets: Vec<_> = self.under.range(larger).map(|&(.., ticket)| ticket).collect();
        tickets.sort_unstable();
        tickets
    }

    /// Each request that still waits, with the address of its account, oldest first.
    pub(super) fn waiters(&self) -> impl Iterator<Item = (usize, Waiter)> {
        let now = Instant::now();
        self.requests.values().filter_map(move |request| {
            let waiter = Waiter {
                name: str::to_owned(&request.spec.name),
                bytes: request.spec.bytes,
                is_admission: request.spec.admission.is_some(),
                waits_at: str::to_owned(&request.line.as_ref()?.0.name),
                waited: now.saturating_duration_since(request.since),
            };
            Some((request.account.address(), waiter))
        })
    }

    fn request(&mut self, ticket: Ticket) -> &mut QueuedRequest {
        self.requests.get_mut(&ticket).expect("a ticket is used until its request ends")
    }

    fn first(&self, account: &AccountNode, class: RequestClass) -> Option<Ticket> {
        let address = account.address();
        let mut line = self.lines.range((address, class, 0)..=(address, class, Ticket::MAX));
        line.next().map(|&(.., ticket)| ticket)
    }

    fn finish(&mut self, ticket: Ticket, outcome: Outcome, wakers: &mut Wakers) {
        self.move_to(ticket, None);
        let request = self.request(ticket);
        request.state = RequestState::Done(outcome);
        wakers.extend(request.waker.take());
    }

    fn remove(&mut self, ticket: Ticket) {
        self.move_to(ticket, None);
        self.requests.remove(&ticket);
    }

    /// Takes a request out of its line, and puts it in `line` if there is one (invariant 1).
    fn move_to(&mut self, ticket: Ticket, line: Option<(Arc<AccountNode>, RequestClass)>) {
        let request = self.requests.get_mut(&ticket).expect("it is in the queue");
        let old = std::mem::replace(&mut request.line, line);
        let bytes = request.spec.bytes;
        let path =
            |line: &AccountNode| request.account.chain().take(request.account.depth - line.depth);
        // Raise the new counts before lowering the old ones, so that an account on both paths never
        // appears to have no waiter.
        if let Some((line, _)) = &request.line {
            for node in path(line).chain([&**line]) {
                node.waiting.fetch_add(1, SeqCst);
            }
        }
        if let Some((line, class)) = &old {
            self.lines.remove(&(line.address(), *class, ticket));
            line.waiting.fetch_sub(1, SeqCst);
            for node in path(line) {
                self.passing.remove(&(node.address(), bytes, ticket));
                node.waiting.fetch_sub(1, SeqCst);
            }
        }
        if let Some((line, class)) = &request.line {
            self.lines.insert((line.address(), *class, ticket));
            self.passing.extend(path(line).map(|node| (node.address(), bytes, ticket)));
        }
        let keys = request.account.chain().map(|node| (node.address(), bytes, ticket));
        match (&old, &request.line) {
            (None, Some(_)) => self.under.extend(keys),
            (Some(_), None) => keys.for_each(|key| _ = self.under.remove(&key)),
            _ => {}
        }
        store_load_fence();
    }
}
