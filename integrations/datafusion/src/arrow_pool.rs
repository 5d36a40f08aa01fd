//! An account as Arrow's memory pool.

use arrow_buffer::{MemoryPool, MemoryReservation};
use memctx::{Account, Reservation};

use crate::limits;

/// An [`Account`] as Arrow's [`MemoryPool`]: a claimed buffer is charged until it is freed.
///
/// Arrow claims memory that it has already allocated and has no way to hear a refusal, so a claim
/// is charged even past a hard limit. Call [`Account::check`] after claiming a batch.
///
/// Claim a buffer after it has been frozen into a [`Buffer`](arrow_buffer::Buffer). A claimed
/// [`MutableBuffer`](arrow_buffer::MutableBuffer) reports its length when it is cleared or
/// truncated, and not when it is filled again, so it can hold much more than it is charged.
///
/// The pool's capacity is the smallest hard limit of the account and its ancestors. What is
/// available also allows for the ancestors' other children, and is negative past a limit.
///
/// ```
/// use arrow_buffer::Buffer;
/// use memctx::{Account, Limit};
/// use memctx_datafusion::ArrowPool;
///
/// let account = Account::new("batches", Limit::hard(1000));
/// let buffer = Buffer::from_vec(vec![0_u8; 4096]);
/// buffer.claim(&ArrowPool::new(account.clone()));
/// assert_eq!(account.used(), 4096);
/// assert!(account.check().is_err());
///
/// drop(buffer);
/// assert_eq!(account.used(), 0);
/// ```
#[derive(Clone, Debug)]
pub struct ArrowPool {
    account: Account,
}

impl ArrowPool {
    /// A pool that charges `account`.
    pub fn new(account: Account) -> Self {
        Self { account }
    }

    /// The account that this pool charges.
    pub fn account(&self) -> &Account {
        &self.account
    }
}

impl MemoryPool for ArrowPool {
    fn reserve(&self, size: usize) -> Box<dyn MemoryReservation> {
        let mut reservation = self.account.reservation();
        reservation.force_grow(size);
        Box::new(Claim(reservation))
    }

    fn available(&self) -> isize {
        let signed = |bytes| isize::try_from(bytes).unwrap_or(isize::MAX);
        match self.account.available() {
            0 => -signed(limits::excess(&self.account)),
            room => signed(room),
        }
    }

    fn used(&self) -> usize {
        self.account.used()
    }

    fn capacity(&self) -> usize {
        limits::tightest(&self.account).unwrap_or(usize::MAX)
    }
}

/// The charge for one buffer, which Arrow keeps beside the buffer's memory.
#[derive(Debug)]
struct Claim(Reservation);

impl MemoryReservation for Claim {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn resize(&mut self, new_size: usize) {
        let size = self.0.size();
        if new_size > size {
            self.0.force_grow(new_size - size);
        } else {
            self.0.shrink(size - new_size);
        }
    }
}
