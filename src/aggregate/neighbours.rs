//! An operator's dealings with the others under its parent: asking them to spill, and waiting for
//! them.
//!
//! An operator keeps within what is available, so it is its own accounts that refuse. The ancestors
//! learn that it is short only from here.

use std::{iter, time::Duration};

use super::{Error, Shortage, policy};
use crate::{
    Account, OutOfMemory, Reason, Reservation, SpillFlag,
    account::{Occasion, PATIENCE},
    clock::{self, Instant},
};

/// How long a result waits for its neighbours to free anything, before it tells its caller. They
/// may be waiting for that very thread to call them.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The lowest hard limit of `account` and its ancestors: what it could hold if it were alone.
pub(super) fn lowest_limit(account: &Account) -> usize {
    let chain = iter::successors(Some(account), |account| account.parent());
    chain.filter_map(|account| account.limit().hard_bytes()).min().unwrap_or(usize::MAX)
}

/// How much more `account` could take if it were alone.
pub(super) fn room_if_alone(account: &Account) -> usize {
    lowest_limit(account).saturating_sub(account.used())
}

/// Asks the neighbours that hold far more than `operator` to make room, if it lacks any of `most`.
pub(super) fn ask_the_larger(operator: &Account, most: usize) {
    let (bytes, spared_up_to) = policy::request_to_neighbours(operator.used());
    operator.ask_for_room(bytes.min(most), spared_up_to, Occasion::Refusal);
}

/// The shortage behind a `refusal` that no spilling of the operator's own can answer, if its
/// neighbours could. It `was_cramped` if it had planned for less than it could have alone.
pub(super) fn shortage(
    operator: &Account,
    refusal: &OutOfMemory,
    was_cramped: bool,
) -> Option<Shortage> {
    let mut ancestors = iter::successors(operator.parent(), |account| account.parent());
    let by_ancestor = refusal.account().is_some_and(|by| ancestors.any(|account| *account == by));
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

/// The shortage if `operator` cannot have `bytes` more now, but could if it were alone.
pub(super) fn shortage_of(operator: &Account, bytes: usize) -> Option<Shortage> {
    let (used, available) = (operator.used(), operator.available());
    let is_short = available < bytes && bytes <= room_if_alone(operator);
    is_short.then_some(Shortage { bytes, rows_taken: 0, used, available, by_host_budget: false })
}

/// An operator's account and spill flag, and the memory that it waits for.
pub(super) struct OperatorAccount {
    pub(super) account: Account,
    pub(super) flag: SpillFlag,
    /// The floor that the operator was built with. The account's is higher for a while after a
    /// wait.
    floor: usize,
    /// Set from a shortage until the work that it stopped is done.
    wait: Option<Box<MemoryWait>>,
}

struct MemoryWait {
    /// `None` once the work has gone on.
    shortage: Option<Shortage>,
    /// Whether the work has been tried again. The operator's own spilling may have made the room.
    has_retried: bool,
    /// When the neighbours were asked, or the caller was last told.
    since: Instant,
    /// When they were last asked or reminded.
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
        // A second refusal would tell the accounts to pass over those whom the first has just
        // asked.
        let occasion = if self.shortage().is_some() { Occasion::Change } else { Occasion::Refusal };
        let (has_retried, since) = (self.is_waiting(), Instant::now());
        let wait = MemoryWait { shortage: Some(shortage), has_retried, since, reminded: since };
        self.wait = Some(Box::new(wait));
        // What an earlier wait has won was not enough, and to keep it could block a neighbour.
        self.restore_floor();
        // It must not be taken for a neighbour that will answer.
        self.flag.set_unspillable(kept);
        self.flag.clear();
        self.account.ask_for_room(self.lacking(shortage), 0, occasion);
    }

    /// Asks again for a [standing shortage](Self::standing_shortage). Those who were asked have
    /// some time to answer before others are, however often this is called.
    pub(super) fn remind(&mut self, shortage: Shortage) {
        let mut occasion = Occasion::Change;
        if let Some(wait) = self.wait.as_mut().filter(|wait| wait.reminded.elapsed() >= PATIENCE) {
            (wait.reminded, occasion) = (Instant::now(), Occasion::Reminder);
        }
        self.account.ask_for_room(self.lacking(shortage), 0, occasion);
    }

    /// The last shortage, unless the work has gone on since.
    fn shortage(&self) -> Option<Shortage> {
        self.wait.as_ref()?.shortage
    }

    /// Whether a result should go on waiting. Nothing shows when a host has room again.
    pub(super) fn should_keep_waiting(&self, shortage: Shortage) -> bool {
        // Where the clock stands still a wait would never end, so the result goes on only if its
        // work is worth trying again at once.
        let is_endless = clock::STANDS_STILL && self.standing_shortage().is_some();
        !shortage.by_host_budget
            && !is_endless
            && self.wait.as_ref().is_some_and(|wait| wait.since.elapsed() < LONGEST_WAIT)
    }

    /// The last shortage, if nothing has changed that would let the work get further.
    pub(super) fn standing_shortage(&self) -> Option<Shortage> {
        let shortage = self.wait.as_ref().filter(|wait| wait.has_retried)?.shortage?;
        let within_reach = self.account.used().saturating_add(self.account.available());
        let was_within_reach = shortage.used.saturating_add(shortage.available);
        (!shortage.by_host_budget && within_reach <= was_within_reach).then_some(shortage)
    }

    /// The error for the caller, whose next try may then wait as long again.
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

    /// Blocks the thread for a limited time, unless the work is worth trying again at once.
    pub(super) fn block(&mut self) -> Result<(), Error> {
        self.standing_shortage().map_or(Ok(()), |_| self.wait_timeout(LONGEST_WAIT))
    }

    /// What is lacking includes what the operator has released since, and will need again.
    fn lacking(&self, shortage: Shortage) -> usize {
        shortage.used.saturating_add(shortage.bytes).saturating_sub(self.account.used())
    }

    /// Turns the room that a wait has won into floor, where contexts can use it and nobody else
    /// can.
    fn keep_as_floor(
        &mut self,
        shortage: Shortage,
        room: Result<Reservation, OutOfMemory>,
    ) -> Result<(), Error> {
        match room {
            // The bytes are charged already, so this can fail only for a racing part of a split
            // result.
            Ok(_room) => drop(self.account.set_floor(self.account.used().max(self.floor))),
            // A limit has been lowered. The next try finds out whether the work still fits.
            Err(refusal) if refusal.reason() == Reason::Limit => {}
            Err(_) => return Err(self.report(shortage)),
        }
        self.note_progress();
        Ok(())
    }

    /// Notes that the work has gone on.
    pub(super) fn note_progress(&mut self) {
        if let Some(wait) = &mut self.wait {
            wait.shortage = None;
        }
    }

    /// Notes that the work which a shortage stopped, if any, is done, and gives up the floor for
    /// it.
    #[inline]
    pub(super) fn end_wait(&mut self) {
        if self.wait.take().is_some() {
            self.restore_floor();
        }
    }

    /// As [`Self::end_wait`], when rows have been taken, after which the operator can spill all
    /// that it holds.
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

// Old names, for `columns`.
pub(super) use OperatorAccount as Holder;
