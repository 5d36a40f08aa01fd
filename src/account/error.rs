//! What a caller learns when a request fails.

use std::{cell::Cell, error::Error, fmt, io, sync::Arc};

use allocator_api2::collections::{TryReserveError, TryReserveErrorKind};

use super::{Account, Reason, Refusal, node::AccountNode};
use crate::{
    name::Name,
    report::{ByteSize, Holder},
};

/// A request for memory failed. Nothing was charged, and what was allocated before is intact.
///
/// Creating this error allocates nothing. `?` converts a collection's `TryReserveError` to it,
/// recovering the details from this thread's last refusal, so convert before the next `.await`.
///
/// ```
/// use memctx::{Account, AllocSet, Limit, OutOfMemory, Reason, Root, allocator_api2::vec::Vec};
///
/// let query = Account::new("query", Limit::hard(1 << 20));
/// let sort = Root::builder("sort", AllocSet::new()).account(&query).build()?;
///
/// let mut rows: Vec<u8, _> = Vec::new_in(&sort);
/// let error = OutOfMemory::from(rows.try_reserve(2 << 20).unwrap_err());
/// assert_eq!(error.reason(), Reason::Limit);
/// assert_eq!((error.requester(), error.refused_by()), ("sort", Some("query")));
/// assert_eq!(error.largest_holders(1)[0].path(), "query");
/// # Ok::<(), OutOfMemory>(())
/// ```
#[derive(Clone)]
pub struct OutOfMemory {
    requester: Name,
    refusal: Refusal,
}

thread_local! {
    /// This thread's last refusal. The `Allocator` trait's error carries no details, so they are
    /// kept here until the collection's error is converted.
    static LAST_REFUSAL: Cell<Option<OutOfMemory>> = const { Cell::new(None) };
}

impl OutOfMemory {
    #[inline]
    pub(crate) fn new(requester: Name, refusal: Refusal) -> Self {
        Self { requester, refusal }
    }

    /// Why the request failed.
    pub fn reason(&self) -> Reason {
        self.refusal.reason
    }

    /// The name of the context or account that asked.
    pub fn requester(&self) -> &str {
        &self.requester
    }

    /// Bytes asked for: 0 if the error is from a `check`, and `usize::MAX` if they overflowed.
    pub fn requested(&self) -> usize {
        self.refusal.requested
    }

    /// The name of the account that refused, if one did.
    pub fn refused_by(&self) -> Option<&str> {
        self.refusal.account.as_ref().map(|(_, name)| &**name)
    }

    /// The account that refused, if one did and it still exists.
    pub fn account(&self) -> Option<Account> {
        self.refuser()?.account()
    }

    fn refuser(&self) -> Option<Arc<AccountNode>> {
        self.refusal.account.as_ref()?.0.upgrade()
    }

    /// The refusing account's total at the time of the refusal.
    pub fn used(&self) -> Option<usize> {
        self.refusal.account.as_ref().map(|_| self.refusal.used)
    }

    /// The refusing account's hard limit at the time of the refusal, if it had one.
    pub fn limit(&self) -> Option<usize> {
        Some(self.refusal.limit).filter(|&limit| limit < usize::MAX)
    }

    /// The `count` largest holders under the account that refused, as they stand now.
    ///
    /// Call it before the failed work releases its memory.
    pub fn largest_holders(&self, count: usize) -> Vec<Holder> {
        self.refuser().map_or_else(Vec::new, |node| node.report().largest_holders(count))
    }

    /// Stores this error as the thread's last refusal, for [`Self::from_last_refusal`] to find.
    pub(crate) fn remember(self) {
        // This fails only while the thread's locals are being destroyed. The details are then lost.
        let _ = LAST_REFUSAL.try_with(|last| last.set(Some(self)));
    }

    /// Removes and returns this thread's last refusal, if it was for `size` bytes or `size` is
    /// unknown. Otherwise returns an error with [`Reason::Unknown`].
    #[cold]
    pub(crate) fn from_last_refusal(size: Option<usize>) -> Self {
        let last = LAST_REFUSAL.try_with(Cell::take).ok().flatten();
        last.filter(|last| size.is_none_or(|size| size == last.requested()))
            .unwrap_or_else(|| Self::of_collection(Reason::Unknown, size.unwrap_or(0)))
    }

    #[cold]
    pub(crate) fn overflow() -> Self {
        Self::of_collection(Reason::Overflow, usize::MAX)
    }

    fn of_collection(reason: Reason, size: usize) -> Self {
        Self::new(Name::Static("a collection"), Refusal::new(reason).of(size, size))
    }
}

/// Unwraps the result of a `try_` method for its plain form, which panics with the error's message.
#[inline(always)]
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T, OutOfMemory>) -> T {
    #[cold]
    #[track_caller]
    fn fail(error: OutOfMemory) -> ! {
        panic!("{error}")
    }
    match result {
        Ok(value) => value,
        Err(error) => fail(error),
    }
}

/// Displays a size as an exact number of bytes and, from 1 KiB, also in a readable unit.
struct ExactSize(usize);

impl fmt::Display for ExactSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes @ ..1024 => write!(f, "{bytes} bytes"),
            bytes => write!(f, "{bytes} bytes ({})", ByteSize(bytes)),
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Refusal { reason, requested, charge, used, limit, .. } = self.refusal;
        let (requester, account) = (self.requester(), self.refused_by().unwrap_or_default());
        f.write_str("out of memory: ")?;
        match (reason, requested) {
            (Reason::Overflow, _) => {
                return write!(f, "{requester:?} asked for more bytes than can be represented");
            }
            (Reason::Limit, 0) => write!(f, "{requester:?} is overdrawn: ")?,
            (_, 0) => write!(f, "{requester:?} asked for memory, but ")?,
            _ if charge > requested => {
                let requested = ExactSize(requested);
                write!(
                    f,
                    "{requester:?} asked for {requested}, which takes {charge} in blocks, but "
                )?;
            }
            _ => write!(f, "{requester:?} asked for {}, but ", ExactSize(requested))?,
        }
        match reason {
            Reason::Limit => {
                write!(
                    f,
                    "account {account:?} uses {used} of its hard limit of {}",
                    ExactSize(limit)
                )
            }
            Reason::Timeout => write!(
                f,
                "its time ran out waiting at account {account:?}, which uses {used} of its hard limit of {}",
                ExactSize(limit)
            ),
            Reason::Budget => write!(f, "the budget that account {account:?} draws on refused"),
            Reason::PoolLimit => f.write_str("the pool is at its limit"),
            Reason::Injected => write!(f, "a failure was injected under account {account:?}"),
            Reason::Unknown => f.write_str("its allocator refused"),
            Reason::System | Reason::Overflow => f.write_str("the system refused"),
        }
    }
}

impl fmt::Debug for OutOfMemory {
    /// Includes the whole message, since `unwrap` and `main` print this form.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutOfMemory({:?}, {self})", self.reason())
    }
}

impl Error for OutOfMemory {}

impl From<OutOfMemory> for io::Error {
    fn from(error: OutOfMemory) -> Self {
        Self::new(io::ErrorKind::OutOfMemory, error)
    }
}

impl From<TryReserveError> for OutOfMemory {
    #[cold]
    fn from(error: TryReserveError) -> Self {
        match error.kind() {
            TryReserveErrorKind::CapacityOverflow => Self::overflow(),
            TryReserveErrorKind::AllocError { layout, .. } => {
                Self::from_last_refusal(Some(layout.size()))
            }
        }
    }
}

#[cfg(feature = "allocator-api2-04")]
impl From<allocator_api2_04::collections::TryReserveError> for OutOfMemory {
    #[cold]
    fn from(error: allocator_api2_04::collections::TryReserveError) -> Self {
        use allocator_api2_04::collections::TryReserveErrorKind as Kind;
        match error.kind() {
            Kind::CapacityOverflow => Self::overflow(),
            Kind::AllocError { layout, .. } => Self::from_last_refusal(Some(layout.size())),
        }
    }
}

#[cfg(feature = "hashbrown-017")]
impl From<hashbrown::TryReserveError> for OutOfMemory {
    #[cold]
    fn from(error: hashbrown::TryReserveError) -> Self {
        match error {
            hashbrown::TryReserveError::CapacityOverflow => Self::overflow(),
            hashbrown::TryReserveError::AllocError { layout } => {
                Self::from_last_refusal(Some(layout.size()))
            }
        }
    }
}

#[cfg(feature = "core-allocator")]
impl From<std::collections::TryReserveError> for OutOfMemory {
    #[cold]
    fn from(error: std::collections::TryReserveError) -> Self {
        // The standard library does not expose the kind of its error, so compare the error with one
        // that is known to be a capacity overflow.
        if Vec::<u8>::new().try_reserve(usize::MAX) == Err(error) {
            Self::overflow()
        } else {
            Self::from_last_refusal(None)
        }
    }
}
