//! Why a consumer may not grow, and the error that says so.

use datafusion::common::{DataFusionError, human_readable_size};
use datafusion::execution::memory_pool::MemoryReservation;
use memctx::{Account, Holder, OutOfMemory};

/// How many of the largest holders a refusal names.
const HOLDERS_NAMED: usize = 5;

pub(crate) enum Refusal {
    /// A hard limit refused. The error is boxed, to keep the result of a charge that succeeds in
    /// registers.
    OutOfMemory {
        error: Box<OutOfMemory>,

        /// Whether the consumer may have no other way to go on.
        is_fatal: bool,
    },
    AskedToSpill,
}

impl Refusal {
    /// Operators match on this variant to spill, so it cannot be wrapped.
    #[cold]
    pub(crate) fn into_error(self, reservation: &MemoryReservation) -> DataFusionError {
        match self {
            Self::OutOfMemory { error, .. } => exhausted(&error),
            Self::AskedToSpill => DataFusionError::ResourcesExhausted(format!(
                "{} holds {} and is asked to spill: an account above it passed its soft limit or \
                 refused a request",
                reservation.consumer().name(),
                human_readable_size(reservation.size()),
            )),
        }
    }
}

pub(crate) fn exhausted(error: &OutOfMemory) -> DataFusionError {
    let holders = list(&error.largest_holders(HOLDERS_NAMED));
    DataFusionError::ResourcesExhausted(format!("{error}{holders}"))
}

/// Lines to end a message with.
pub(crate) fn holders_under(account: &Account) -> String {
    list(&account.largest_holders(HOLDERS_NAMED))
}

fn list(holders: &[Holder]) -> String {
    let lines: String = holders.iter().map(|holder| format!("\n  {holder}")).collect();
    if lines.is_empty() { lines } else { format!("\nLargest holders:{lines}") }
}
