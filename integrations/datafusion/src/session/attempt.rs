//! One try at running a query, and how the running queries settle who gives way.
//!
//! A query that would fail for memory which other queries hold first waits a little for them to
//! spill. Then the youngest query that can be repeated gives way, which may be the same one. A
//! query that cannot be repeated takes precedence over all that can.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use datafusion::execution::TaskContext;
use futures::future::AbortHandle;
use memctx::{Account, OutOfMemory, unmetered};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::metering;
use crate::patience::{Patience, TICK};
use crate::{limits, lock};

/// One list serves the whole process, since sessions that share an account know nothing of each
/// other.
static RUNNING: Mutex<Vec<Arc<Attempt>>> = Mutex::new(Vec::new());

/// Whether any query is running under `account`, other than those whose results are not being read.
pub(super) fn any_under(account: &Account) -> bool {
    let is_active =
        |it: &Attempt| !it.is_paused.load(Relaxed) && limits::is_under(&it.account, account);
    lock(&RUNNING).iter().any(|attempt| is_active(attempt))
}

/// While a query runs, only `Repeatable` changes. So it is never both stopped and giving out rows.
#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Repeatable,
    /// It has given out rows, or it writes.
    Committed,
    /// It has been stopped for another query, or has ended.
    Stopped,
}

#[derive(Debug)]
pub(crate) struct Attempt {
    /// Queries are numbered as they arrive, and keep their number when they are repeated.
    number: u64,
    account: Account,
    has_disk: bool,
    partitions: usize,
    state: Mutex<State>,
    abort: AbortHandle,
    /// Whether it has been refused memory that others held.
    was_crowded: AtomicBool,
    is_paused: AtomicBool,
}

/// Keeps an attempt on the list of running ones.
#[derive(Debug)]
pub(super) struct Running(pub(super) Arc<Attempt>);

impl Running {
    pub(super) fn start(
        number: u64,
        account: Account,
        can_repeat: bool,
        context: &TaskContext,
        abort: AbortHandle,
    ) -> Self {
        let state = Mutex::new(if can_repeat { State::Repeatable } else { State::Committed });
        let (was_crowded, is_paused) = Default::default();
        let has_disk = context.runtime_env().disk_manager.tmp_files_enabled();
        let partitions = context.session_config().target_partitions().max(1);
        let attempt = Arc::new(Attempt {
            number,
            account,
            has_disk,
            partitions,
            state,
            abort,
            was_crowded,
            is_paused,
        });
        unmetered(|| lock(&RUNNING).push(Arc::clone(&attempt)));
        Self(attempt)
    }
}

impl Drop for Running {
    /// The floor is given up at once, since the query's other tasks may hold its account a while
    /// longer.
    fn drop(&mut self) {
        lock(&RUNNING).retain(|attempt| !Arc::ptr_eq(attempt, &self.0));
        *lock(&self.0.state) = State::Stopped;
        // Lowering a floor cannot fail.
        let _ = self.0.account.set_floor(0);
    }
}

impl Attempt {
    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    /// The account under which DataFusion's operators declare what they hold.
    pub(crate) fn declarations(&self) -> Account {
        if *metering::IS_ON { self.account.declarations() } else { self.account.clone() }
    }

    pub(crate) fn has_disk(&self) -> bool {
        self.has_disk
    }

    /// Whether the query holds over half of what it could have now. Its operators then spill, which
    /// leaves room for their merges and for the operators that cannot.
    pub(crate) fn is_half_full(&self) -> bool {
        self.account.used() > self.account.available()
    }

    /// The most for one partition of a sort to merge its files with. Left to itself, the first to
    /// start takes all that there is, and the others fail.
    pub(crate) fn merge_share(&self) -> usize {
        self.account.used().saturating_add(self.account.available()) / (2 * self.partitions)
    }

    /// Fails if metered memory has taken the query past its floor and past a limit.
    pub(crate) fn check_metered(&self) -> Result<(), OutOfMemory> {
        let is_past_floor = *metering::IS_ON && self.account.used() > self.account.floor();
        if is_past_floor { self.account.check() } else { Ok(()) }
    }

    pub(super) fn can_repeat(&self) -> bool {
        *lock(&self.state) != State::Committed
    }

    /// Must be called before each batch is given out. False if the attempt has been stopped.
    pub(super) fn commit(&self) -> bool {
        self.settle(State::Committed) == State::Committed
    }

    /// Gives up the unused part of the floor until `resumed` is ready. The query's reader has
    /// stopped reading, and may be waiting for a query that has yet to be admitted.
    pub(super) async fn pause_until<T>(&self, resumed: impl Future<Output = T>) -> T {
        let floor = self.account.floor();
        let _ = self.account.set_floor(0);
        self.is_paused.store(true, Relaxed);
        let outcome = resumed.await;
        self.is_paused.store(false, Relaxed);
        // If others have taken the room, the query goes on without a floor.
        let _ = self.account.set_floor(floor);
        outcome
    }

    fn stop(&self) {
        if self.settle(State::Stopped) == State::Stopped {
            self.abort.abort();
        }
    }

    fn settle(&self, to: State) -> State {
        let mut state = lock(&self.state);
        if *state == State::Repeatable {
            *state = to;
        }
        *state
    }

    /// Whether a failure for memory may be the neighbours' doing.
    pub(super) fn was_crowded(&self) -> bool {
        self.was_crowded.load(Relaxed)
    }

    pub(crate) fn note_refusal(&self, refusal: &OutOfMemory) {
        let own = self.account.used().max(self.account.floor());
        self.was_crowded.fetch_or(refusal.used() > Some(own), Relaxed);
    }

    pub(crate) fn note_shortage(&self) {
        self.was_crowded.fetch_or(self.room_if_alone() > self.account.available(), Relaxed);
    }

    fn room_if_alone(&self) -> usize {
        limits::tightest(&self.account).unwrap_or(usize::MAX).saturating_sub(self.account.used())
    }

    /// Gets room for `bytes` from other queries. False if they hold none, or if this query is to
    /// give way.
    ///
    /// DataFusion's pools cannot await, so this blocks its thread, and the runtime moves the other
    /// tasks to a new one. A runtime with only one thread cannot, and there the caller always gives
    /// way.
    pub(crate) fn make_room(&self, bytes: usize, patience: &mut Patience) -> bool {
        let can_block = Handle::try_current()
            .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
        can_block
            && bytes <= self.room_if_alone()
            && tokio::task::block_in_place(|| self.wait_for_room(bytes, patience))
    }

    /// As [`make_room`](Self::make_room), for an operator that can pause and try again. False if
    /// the query is to give way.
    pub(crate) fn make_room_for_aggregation(&self, bytes: usize, patience: &mut Patience) -> bool {
        let bytes = bytes.min(self.room_if_alone());
        if self.account.available() >= bytes {
            return true;
        }
        self.note_shortage();
        self.make_room(bytes, patience) || !self.can_repeat()
    }

    fn wait_for_room(&self, bytes: usize, patience: &mut Patience) -> bool {
        // An operator that is growing will ask again, so the query first tries for half as much
        // again.
        let mut wanted = bytes.max(self.account.used() / 2).min(self.room_if_alone());

        while patience.allows(TICK) {
            let room = self.account.reserve_timeout(wanted, TICK);
            if *lock(&self.state) == State::Stopped {
                break;
            }
            if room.is_ok() {
                self.keep_as_floor();
                return true;
            }
            match self.youngest_rival() {
                Some(rival) => rival.stop(),
                None if wanted > bytes => wanted = bytes,
                None if self.can_repeat() => break,
                None => {}
            }
            if bytes > self.room_if_alone() {
                break;
            }
        }
        false
    }

    /// Raises the floor to what is used, so that the room stays with the query and is not given to
    /// a waiter.
    fn keep_as_floor(&self) {
        // The bytes are charged already, so this can fail only if the query has just released some.
        let _ = self.account.set_floor(self.account.used().max(self.account.floor()));
        if *lock(&self.state) == State::Stopped {
            let _ = self.account.set_floor(0);
        }
    }

    /// The query that should be stopped for this one, if any.
    fn youngest_rival(&self) -> Option<Arc<Self>> {
        let fullest = limits::fullest(&self.account);
        let older = if self.can_repeat() { self.number } else { 0 };
        let running = lock(&RUNNING);
        let rivals = running.iter().filter(|rival| {
            rival.number > older
                && *lock(&rival.state) == State::Repeatable
                && limits::is_under(&rival.account, fullest)
        });
        rivals.max_by_key(|rival| rival.number).cloned()
    }
}
