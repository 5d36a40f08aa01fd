//! What one DataFusion consumer holds, and when it is refused so that it spills.

use datafusion_execution::memory_pool::MemoryConsumer;
use memctx::{Account, Limit, OutOfMemory, Reservation, SpillFlag};

use crate::limits;

/// A consumer that holds less is not made to spill on request. Otherwise, while others kept an
/// account past its soft limit, it would write a file for every batch.
const SMALLEST_SPILL: usize = 1 << 20;

/// The sum of one [`MemoryConsumer`]'s reservations, charged to an account of its own.
pub(crate) struct Consumer {
    id: usize,
    charged: Reservation,
    /// Present if the consumer can spill.
    spill: Option<SpillFlag>,
    /// It has been refused and has released nothing since, so it is already spilling if it can.
    refused: bool,
}

/// Why a consumer may not grow.
pub(crate) enum Refusal {
    /// Boxed, to keep the result of a charge that succeeds in registers.
    OutOfMemory(Box<OutOfMemory>),
    AskedToSpill,
}

impl Consumer {
    #[cold]
    pub(crate) fn new(parent: &Account, consumer: &MemoryConsumer) -> Self {
        let account = parent.child(consumer.name().to_owned(), Limit::NONE);
        Self {
            id: consumer.id(),
            charged: account.reservation(),
            spill: consumer.can_spill().then(|| account.spill_flag()),
            refused: false,
        }
    }

    #[inline]
    pub(crate) fn is(&self, consumer: &MemoryConsumer) -> bool {
        self.id == consumer.id()
    }

    /// Charges `bytes` for one of the consumer's reservations, which now has `reserved`.
    #[inline]
    pub(crate) fn try_grow(&mut self, reserved: usize, bytes: usize) -> Result<(), Refusal> {
        if bytes == 0 {
            return Ok(());
        }
        let result = if self.should_spill(reserved) {
            Err(Refusal::AskedToSpill)
        } else {
            self.charged.try_grow(bytes).map_err(|error| Refusal::OutOfMemory(error.into()))
        };
        self.refused |= result.is_err();
        result
    }

    pub(crate) fn force_grow(&mut self, bytes: usize) {
        self.charged.force_grow(bytes);
    }

    /// Releases `bytes`. DataFusion does not say when a spill is over, so any release answers a
    /// request to spill.
    #[inline]
    pub(crate) fn shrink(&mut self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        self.charged.shrink(bytes);
        self.refused = false;
        if let Some(flag) = self.spill.as_ref().filter(|flag| flag.is_requested()) {
            flag.clear();
        }
    }

    /// Whether to pass on a request to spill, as the refusal that DataFusion's operators spill on.
    ///
    /// The same refusal fails the query if the operator has nothing to spill, is spilling already,
    /// or is merging what it spilled. An operator that is still buffering its input keeps all its
    /// memory in the reservation that it grows, whereas one that merges has split it over several.
    ///
    /// The flag alone would not keep a soft limit: while the largest holder is still writing, the
    /// others are not asked, and grow into the room that is meant for those yet to start.
    #[inline]
    fn should_spill(&self, reserved: usize) -> bool {
        let Some(flag) = &self.spill else { return false };
        reserved >= SMALLEST_SPILL
            && reserved == self.charged.size()
            && !self.refused
            && (flag.is_requested() || limits::past_soft(self.charged.account()))
    }
}
