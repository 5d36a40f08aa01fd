//! Asking an operator's *neighbours*, the others under its parent account, to spill, and waiting
//! for them.
//!
//! An operator sets the limits of its own accounts to what is available, so it is those accounts
//! that refuse. The ancestor accounts never see such a refusal, and learn that the operator needs
//! memory only from this module.
//!
//! A *shortage* is a refusal that the operator cannot cure by spilling but its neighbours could.
//! The operator calls [`OperatorAccount::ask`], may wait, and retries. Memory that it waited for is
//! kept as floor until the stopped work is done.

use std::{iter, time::Duration};

use super::{Error, Shortage, policy};
use crate::{
    Account, OutOfMemory, Reason, Reservation, SpillFlag,
    account::{Occasion, PATIENCE},
    clock::{self, Instant},
};

/// How long a result waits for its neighbours to free memory before it reports the shortage. The
/// wait must end, because the neighbours may need this very thread in order to spill. A shorter
/// time would give up on neighbours that are only slow.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The lowest hard limit of `account` and its ancestors: what it could hold if it were alone.
pub(super) fn lowest_limit(account: &Account) -> usize {
    let chain = iter::successors(Some(account), |account| account.parent());
    chain.filter_map(|account| account.limit().hard_bytes()).min().unwrap_or(usize::MAX)
}

/// How many more bytes `account` could be charged if it had no neighbours.
pub(super) fn room_if_alone(account: &Account) -> usize {
    lowest_limit(account).saturating_sub(account.used())
}

/// Asks the neighbours that hold far more than `operator` to make room for up to `most` bytes.
/// Nobody is asked if that room is there already.
pub(super) fn ask_the_larger(operator: &Account, most: usize) {
    let (bytes, spared_up_to) = policy::request_to_neighbours(operator.used());
    operator.ask_for_room(bytes.min(most), spared_up_to, Occasion::Refusal);
}

/// Turns a `refusal` that the operator cannot cure by spilling into a shortage, or returns `None`
/// if its neighbours could not cure it either.
///
/// `was_cramped` says that the operator set its own limits lower than it would have without
/// neighbours. A refusal at those limits is then due to the neighbours too.
pub(super) fn shortage(
    operator: &Account,
    refusal: &OutOfMemory,
    was_cramped: bool,
) -> Option<Shortage> {
    let mut ancestors = iter::successors(operator.parent(), |account| account.parent());
    let by_ancestor = refusal.account().is_some_and(|by| ancestors.any(|account| *account == by));
    // An ancestor whose total exceeded this operator's charge was also charged for others.
    let others_held = by_ancestor && refusal.used() > Some(operator.used().max(operator.floor()));
    let by_host_budget = match refusal.reason() {
        Reason::Limit if was_cramped || others_held => false,
        Reason::Budget if others_held => true,
        _ => return None,
    };
    let room = room_if_alone(operator);
    let available = if by_host_budget { 0 } else { operator.available() };
    let bytes = policy::shortage(refusal.requested(), available).min(room);
    let shortage =
        Shortage { bytes, rows_taken: 0, used: operator.used(), available, by_host_budget };
    (refusal.requested() <= room).then_some(shortage)
}

/// Returns a shortage if `operator` cannot have `bytes` more now, but could without neighbours.
pub(super) fn shortage_of(operator: &Account, bytes: usize) -> Option<Shortage> {
    let (used, available) = (operator.used(), operator.available());
    let is_short = available < bytes && bytes <= room_if_alone(operator);
    is_short.then_some(Shortage { bytes, rows_taken: 0, used, available, by_host_budget: false })
}

/// An operator's account and spill flag, and the memory that it waits for.
pub(super) struct OperatorAccount {
    pub(super) account: Account,
    pub(super) flag: SpillFlag,
    /// The floor that the operator was built with. After a wait, the account's floor is higher
    /// until the stopped work is done.
    floor: usize,
    /// Set from a shortage until the work that it stopped is done.
    wait: Option<Box<MemoryWait>>,
}

/// The state of a wait for neighbours to free memory.
struct MemoryWait {
    /// What is lacking, or `None` once the work has made progress again.
    shortage: Option<Shortage>,
    /// Whether the work has been retried since the first shortage. One retry is always worth
    /// making, because the operator's own spilling may have made the room.
    has_retried: bool,
    /// When the neighbours were asked, or the shortage was last reported to the caller.
    since: Instant,
    /// When the neighbours were last asked or reminded.
    reminded: Instant,
}

impl OperatorAccount {
    pub(super) fn new(account: Account) -> Self {
        Self { flag: account.spill_flag(), floor: account.floor(), account, wait: None }
    }

    /// Whether a shortage has stopped work that is not yet done.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }

    /// Asks the neighbours for what is lacking. The operator has spilled all but the `kept` bytes.
    #[cold]
    pub(super) fn ask(&mut self, shortage: Shortage, kept: usize) {
        // A repeated request is reported as a change. As a second refusal, it would make the
        // accounts pass over the neighbours that the first request has just asked.
        let occasion = if self.shortage().is_some() { Occasion::Change } else { Occasion::Refusal };
        let (has_retried, since) = (self.is_waiting(), Instant::now());
        let wait = MemoryWait { shortage: Some(shortage), has_retried, since, reminded: since };
        self.wait = Some(Box::new(wait));
        // The floor gained by an earlier wait was not enough, and keeping it could block a
        // neighbour.
        self.restore_floor();
        // This operator has nothing left to spill, so the accounts must not expect it to answer a
        // request.
        self.flag.set_unspillable(kept);
        self.flag.clear();
        self.account.ask_for_room(self.lacking(shortage), 0, occasion);
    }

    /// Asks again for a [standing shortage](Self::standing_shortage). However often this is called,
    /// the neighbours that were asked get [`PATIENCE`] to answer before others are asked.
    pub(super) fn remind(&mut self, shortage: Shortage) {
        let mut occasion = Occasion::Change;
        if let Some(wait) = self.wait.as_mut().filter(|wait| wait.reminded.elapsed() >= PATIENCE) {
            (wait.reminded, occasion) = (Instant::now(), Occasion::Reminder);
        }
        self.account.ask_for_room(self.lacking(shortage), 0, occasion);
    }

    /// The last shortage, unless the work has made progress since.
    fn shortage(&self) -> Option<Shortage> {
        self.wait.as_ref()?.shortage
    }

    /// Whether a result should keep waiting. It never waits for a host's budget, which gives no
    /// signal when it has room again.
    pub(super) fn should_keep_waiting(&self, shortage: Shortage) -> bool {
        // On a target whose clock stands still, the wait would never time out. There the result
        // continues only if its work is worth retrying at once.
        let is_endless = clock::STANDS_STILL && self.standing_shortage().is_some();
        !shortage.by_host_budget
            && !is_endless
            && self.wait.as_ref().is_some_and(|wait| wait.since.elapsed() < LONGEST_WAIT)
    }

    /// The last shortage, if it is *standing*: the work has been retried, and no more memory has
    /// come within reach since, so another retry would fail in the same way.
    pub(super) fn standing_shortage(&self) -> Option<Shortage> {
        let shortage = self.wait.as_ref().filter(|wait| wait.has_retried)?.shortage?;
        let within_reach = self.account.used().saturating_add(self.account.available());
        let was_within_reach = shortage.used.saturating_add(shortage.available);
        (!shortage.by_host_budget && within_reach <= was_within_reach).then_some(shortage)
    }

    /// Makes the error for the caller, and restarts the timer so that the next call may wait as
    /// long again.
    pub(super) fn report(&mut self, shortage: Shortage) -> Error {
        if let Some(wait) = &mut self.wait {
            wait.since = Instant::now();
        }
        Error::Shortage(shortage)
    }

    /// Waits until the account has what was lacking.
    pub(super) async fn wait(&mut self) -> Result<(), Error> {
        let Some(shortage) = self.shortage() else { return Ok(()) };
        let room = self.account.reserve_async(self.lacking(shortage)).await;
        self.keep_as_floor(shortage, room)
    }

    /// As [`Self::wait`], but blocks the thread, for at most `timeout`.
    pub(super) fn wait_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        let Some(shortage) = self.shortage() else { return Ok(()) };
        self.keep_as_floor(shortage, self.account.reserve_timeout(self.lacking(shortage), timeout))
    }

    /// Blocks the thread for up to [`LONGEST_WAIT`], unless the work is worth retrying at once.
    pub(super) fn block(&mut self) -> Result<(), Error> {
        self.standing_shortage().map_or(Ok(()), |_| self.wait_timeout(LONGEST_WAIT))
    }

    /// The bytes to wait for. They include what the operator has released since the shortage, which
    /// it will need again.
    fn lacking(&self, shortage: Shortage) -> usize {
        shortage.used.saturating_add(shortage.bytes).saturating_sub(self.account.used())
    }

    /// Turns the reservation that a wait obtained into floor, which the operator's contexts can use
    /// and its neighbours cannot.
    fn keep_as_floor(
        &mut self,
        shortage: Shortage,
        room: Result<Reservation, OutOfMemory>,
    ) -> Result<(), Error> {
        match room {
            // The bytes are charged already, so this can fail only if another part of a split
            // result uses the account at the same time.
            Ok(_room) => drop(self.account.set_floor(self.account.used().max(self.floor))),
            // A limit has been lowered. The next try finds out whether the work still fits.
            Err(refusal) if refusal.reason() == Reason::Limit => {}
            Err(_) => return Err(self.report(shortage)),
        }
        self.note_progress();
        Ok(())
    }

    /// Notes that the stopped work has made progress.
    pub(super) fn note_progress(&mut self) {
        if let Some(wait) = &mut self.wait {
            wait.shortage = None;
        }
    }

    /// Notes that any work which a shortage stopped is done, and gives up the floor that was kept
    /// for it.
    #[inline]
    pub(super) fn end_wait(&mut self) {
        if self.wait.take().is_some() {
            self.restore_floor();
        }
    }

    /// As [`Self::end_wait`], for an operator that has accepted rows. It can spill all that it
    /// holds again, so nothing stays declared as unspillable.
    #[inline]
    pub(super) fn end_wait_for_rows(&mut self) {
        if self.is_waiting() {
            self.flag.set_unspillable(0);
            self.end_wait();
        }
    }

    #[cold]
    fn restore_floor(&self) {
        // Lowering a floor cannot fail.
        let _ = self.account.set_floor(self.floor);
    }
}
