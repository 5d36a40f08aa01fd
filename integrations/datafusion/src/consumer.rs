//! What one DataFusion consumer holds, and when it is refused so that it spills.

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use memctx::{Account, Limit, Reservation, SpillFlag};

use crate::limits;
use crate::refusal::Refusal;
use crate::session::Attempt;
use crate::spilling::Spilling;

/// A consumer that holds less is not made to spill on request. Otherwise, while others kept an
/// account past its soft limit, it would write a file for every batch.
const SMALLEST_SPILL: usize = 1 << 20;

/// The sum of one [`MemoryConsumer`]'s reservations, charged to an account of its own.
pub(crate) struct Consumer {
    id: usize,
    charged: Reservation,
    spilling: Spilling,
    /// Present if the consumer can spill.
    flag: Option<SpillFlag>,
    /// It has been refused and has released nothing since, so it is already spilling if it can.
    refused: bool,
}

impl Consumer {
    #[cold]
    pub(crate) fn new(parent: &Account, consumer: &MemoryConsumer) -> Self {
        let account = parent.child(consumer.name().to_owned(), Limit::NONE);
        let spilling = Spilling::of(consumer);
        let can_spill = !matches!(spilling, Spilling::Never | Spilling::SortWorkspace { .. });
        Self {
            id: consumer.id(),
            charged: account.reservation(),
            spilling,
            flag: can_spill.then(|| account.spill_flag()),
            refused: false,
        }
    }

    #[inline]
    pub(crate) fn is(&self, consumer: &MemoryConsumer) -> bool {
        self.id == consumer.id()
    }

    /// Charges `bytes` for one of the consumer's reservations. The `attempt` is that of a session.
    #[inline]
    pub(crate) fn try_grow(
        &mut self,
        reservation: &MemoryReservation,
        bytes: usize,
        attempt: Option<&Attempt>,
    ) -> Result<(), Refusal> {
        if bytes == 0 {
            return Ok(());
        }
        let held = self.charged.size();
        let can_spill = self.spilling.would_spill(reservation, held, self.refused);
        let is_optional = self.spilling.is_widening_a_merge(held);
        let is_asked = match (can_spill, attempt) {
            _ if held < SMALLEST_SPILL => false,
            (true, _) => self.is_asked(attempt),
            (false, Some(attempt)) => {
                is_optional && held.saturating_add(bytes) > attempt.merge_share()
            }
            (false, None) => false,
        };
        let result = if is_asked {
            Err(Refusal::AskedToSpill)
        } else {
            // What a consumer declares is not refused if metering has charged it already. A small
            // one is spared this check, as it is not the cause and would only fail.
            let is_large = held.saturating_add(bytes) >= SMALLEST_SPILL;
            (attempt.filter(|_| is_large).map_or(Ok(()), Attempt::check_metered))
                .and_then(|()| self.charged.try_grow(bytes))
                .map_err(|error| Refusal::OutOfMemory {
                    error: error.into(),
                    is_fatal: !can_spill && !is_optional,
                })
        };
        if result.is_err() && can_spill && !self.spilling.begin_spill() {
            self.force_grow(bytes);
            return Ok(());
        }
        self.refused |= result.is_err();
        self.spilling.note(self.charged.size());
        result
    }

    pub(crate) fn force_grow(&mut self, bytes: usize) {
        self.charged.force_grow(bytes);
        self.spilling.note(self.charged.size());
    }

    /// Releases `bytes`. DataFusion does not say when a spill is over, so any release answers a
    /// request to spill.
    #[inline]
    pub(crate) fn shrink(&mut self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        self.charged.shrink(bytes);
        self.spilling.note(self.charged.size());
        self.refused = false;
        if let Some(flag) = self.flag.as_ref().filter(|flag| flag.is_requested()) {
            flag.clear();
        }
    }

    /// The flag alone would not keep a soft limit: while the largest holder is still writing, the
    /// others are not asked, and grow into the room that is meant for those yet to start.
    #[inline]
    fn is_asked(&self, attempt: Option<&Attempt>) -> bool {
        let is_asked = || {
            self.flag.as_ref().is_some_and(SpillFlag::is_requested)
                || limits::past_soft(self.charged.account())
        };
        attempt.map_or_else(is_asked, |it| it.has_disk() && (it.is_half_full() || is_asked()))
    }
}
