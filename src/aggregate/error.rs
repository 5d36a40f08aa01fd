//! Why an aggregation stopped.

use std::{fmt, io};

use super::{columns::Invalid, policy::LIMIT_PER_RECORD};
use crate::OutOfMemory;

/// Why an aggregation stopped.
///
/// Every error but [`Error::Invalid`] and [`Error::Shortage`] is final: later calls on the same
/// operator return [`Error::Failed`], so a partial result is never mistaken for a complete one.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The limit is below [`MIN_LIMIT`](super::MIN_LIMIT).
    #[non_exhaustive]
    LimitTooSmall {
        /// The limit that was asked for, in bytes.
        limit: usize,
        /// The smallest limit that works, in bytes.
        minimum: usize,
    },
    /// One row cannot be held or spilled within the limit. A row of up to a quarter of the limit
    /// always can. Counting distinct values takes half of the operator's memory. The bound is then
    /// an eighth for a limit of 1 MiB or more, and 20 KiB at the smallest limit.
    ///
    /// The same bound holds for what a user's aggregate saves of a group in one piece.
    #[non_exhaustive]
    RowTooLarge {
        /// The bytes that the row needs, at least.
        size: usize,
        /// The bytes that the operator could use at the time.
        limit: usize,
    },
    /// The state of one group does not fit within the limit, even alone.
    #[non_exhaustive]
    GroupTooLarge {
        /// The bytes that the operator would have held had the group grown once more.
        size: usize,
        /// The bytes that the operator could use at the time.
        limit: usize,
    },
    /// Partitioning does not separate the keys, because their `Hash` gives too many the same value.
    Collisions,
    /// A result does not fit its type.
    Overflow,
    /// Memory was refused that spilling cannot do without, such as the floor.
    OutOfMemory(OutOfMemory),
    /// Spilling more would pass the [disk quota](super::Builder::disk_quota).
    #[non_exhaustive]
    DiskQuota {
        /// The quota, in bytes.
        quota: u64,
    },
    /// A spill file could not be created, written or read.
    Io(io::Error),
    /// A spill file does not hold what was written to it.
    Corrupt,
    /// An error from a user's [`Aggregate`](super::Aggregate) or
    /// [`Accumulator`](super::columns::Accumulator).
    Custom(Box<dyn std::error::Error + Send + Sync>),
    /// An earlier call failed or panicked.
    Failed,
    /// A query or a batch of columns was refused, and nothing was changed.
    Invalid(Invalid),
    /// Others under the same parent hold memory that the operator cannot do without. They have been
    /// asked to spill. Nothing is lost, and the operator can go on once they have.
    Shortage(Shortage),
}

/// What an operator lacks, in an [`Error::Shortage`].
///
/// If the shortage stopped a push, call `wait_for_memory` or `wait_for_memory_timeout`, and then
/// push the rows that were not taken. Until that call an `Aggregator` refuses every push with the
/// same error, and if it is finished without another push its result is [`Error::Failed`]. So a
/// caller that overlooks the error never mistakes a partial result for a complete one.
///
/// ```
/// use memctx::aggregate::{Error, columns::{Aggregator, Column}};
///
/// async fn push(operator: &mut Aggregator, keys: Column<'_>) -> Result<(), Error> {
///     let mut from = 0;
///     loop {
///         match operator.push(&[keys.slice(from..keys.len())]) {
///             Err(Error::Shortage(shortage)) => from += shortage.rows_taken(),
///             outcome => return outcome,
///         }
///         operator.wait_for_memory().await?;
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Shortage {
    pub(super) bytes: usize,
    pub(super) rows_taken: usize,
    /// What the operator was charged at the time.
    pub(super) used: usize,
    /// How much more it could have been charged at the time.
    pub(super) available: usize,
    /// Whether a host's [`Budget`](crate::Budget) refused, and not a limit.
    pub(super) by_host_budget: bool,
}

impl Shortage {
    /// About how many more bytes the operator needs.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many rows were added, counted from the start of the call. Push all the others again, and
    /// skip none: the operator may have their keys and their distinct values already.
    #[must_use]
    pub fn rows_taken(&self) -> usize {
        self.rows_taken
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LimitTooSmall { limit, minimum } => write!(
                f,
                "a memory limit of {limit} bytes is below the minimum of {minimum} bytes ({} KiB)",
                minimum >> 10
            ),
            Self::RowTooLarge { size, limit } => write!(
                f,
                "one row needs at least {size} bytes, too large for the memory limit of {limit} bytes: \
                 a row, or the saved state of a group, may take a quarter of that, which is {} bytes",
                limit / LIMIT_PER_RECORD
            ),
            Self::GroupTooLarge { size, limit } => write!(
                f,
                "one group needs at least {size} bytes, too large for the memory limit of {limit} bytes"
            ),
            Self::Collisions => f.write_str("too many different keys have the same hash"),
            Self::Overflow => f.write_str("overflow: an aggregate's result does not fit its type"),
            Self::OutOfMemory(error) => error.fmt(f),
            Self::DiskQuota { quota } => {
                write!(f, "spilling would pass the disk quota of {quota} bytes")
            }
            Self::Io(error) => write!(f, "cannot use the spill file: {error}"),
            Self::Corrupt => f.write_str("the spill file was truncated or altered"),
            Self::Custom(error) => error.fmt(f),
            Self::Failed => f.write_str("the aggregation already failed"),
            Self::Invalid(invalid) => invalid.fmt(f),
            Self::Shortage(Shortage { bytes, .. }) => write!(
                f,
                "the aggregation needs about {bytes} more bytes, which others under its budget hold"
            ),
        }
    }
}

impl std::error::Error for Error {
    /// A wrapped error is already in the message, so the chain goes on from its cause.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io(error) => error.source(),
            Self::Custom(error) => error.source(),
            _ => None,
        }
    }
}

impl From<OutOfMemory> for Error {
    fn from(error: OutOfMemory) -> Self {
        Self::OutOfMemory(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::Invalid(invalid)
    }
}
