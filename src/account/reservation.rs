//! Charges for memory that was allocated elsewhere.

use super::{Account, Mode, OutOfMemory, transfer::transfer};

/// Bytes charged to an account for memory allocated elsewhere, and released when this is dropped.
///
/// ```
/// use memctx::{Account, Limit};
///
/// let query = Account::new("query", Limit::hard(1000));
/// let (scan, join) = (query.child("scan", Limit::NONE), query.child("join", Limit::NONE));
///
/// let mut batches = scan.reserve(600)?;
/// batches.try_grow(400)?;
///
/// // Handing a batch on needs no spare room in the account that both share.
/// let mut batch = batches.split(300);
/// batch.move_to(&join)?;
/// assert_eq!((scan.used(), join.used(), query.used()), (700, 300, 1000));
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a `Reservation` releases it"]
pub struct Reservation {
    account: Account,
    size: usize,
}

impl Account {
    /// Charges `bytes` of memory allocated elsewhere.
    ///
    /// # Errors
    ///
    /// If this account or an ancestor refuses.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, OutOfMemory> {
        let mut reservation = self.reservation();
        reservation.try_grow(bytes)?;
        Ok(reservation)
    }

    /// An empty reservation, to grow later.
    pub fn reservation(&self) -> Reservation {
        self.paid_reservation(0)
    }

    /// A reservation of bytes that this account has just been charged.
    pub(super) fn paid_reservation(&self, size: usize) -> Reservation {
        Reservation { account: self.clone(), size }
    }
}

impl Reservation {
    /// Bytes reserved.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The account that is charged.
    #[inline]
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// Reserves `bytes` more.
    ///
    /// # Errors
    ///
    /// If the account or an ancestor refuses. The reservation is then as it was.
    #[inline]
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        self.grow(bytes, Mode::Strict)
    }

    /// Reserves `bytes` more even past a hard limit, for memory that already exists.
    ///
    /// # Panics
    ///
    /// If a total would pass `usize::MAX`.
    #[inline]
    #[track_caller]
    pub fn force_grow(&mut self, bytes: usize) {
        if let Err(error) = self.grow(bytes, Mode::Overdraft) {
            panic!("{error}");
        }
    }

    #[inline]
    fn grow(&mut self, bytes: usize, mode: Mode) -> Result<(), OutOfMemory> {
        self.account.charge_as(&self.account.node().name, bytes, mode)?;
        self.size += bytes;
        Ok(())
    }

    /// Releases `bytes`.
    ///
    /// # Panics
    ///
    /// If that is more than its size.
    #[inline]
    #[track_caller]
    pub fn shrink(&mut self, bytes: usize) {
        self.subtract(bytes);
        self.account.release(bytes);
    }

    /// Moves `bytes` into a new reservation on the same account.
    ///
    /// # Panics
    ///
    /// If that is more than its size.
    #[track_caller]
    pub fn split(&mut self, bytes: usize) -> Self {
        self.subtract(bytes);
        Self { account: self.account.clone(), size: bytes }
    }

    #[inline]
    #[track_caller]
    fn subtract(&mut self, bytes: usize) {
        let size = self.size;
        assert!(bytes <= size, "cannot take {bytes} bytes from a reservation of {size}");
        self.size -= bytes;
    }

    /// Moves the charge to `target`.
    ///
    /// Ancestors that both accounts share need no room for it. Their totals change only where a
    /// floor takes up a part of the charge on one side and not on the other.
    ///
    /// # Errors
    ///
    /// If `target` or an ancestor of it refuses. The reservation is then as it was.
    pub fn move_to(&mut self, target: &Account) -> Result<(), OutOfMemory> {
        if self.size > 0 {
            transfer(self.account.node(), target.node(), self.size).map_err(|denial| {
                OutOfMemory::new(target.node().name.clone(), denial.announce(self.size))
            })?;
        }
        self.account = target.clone();
        Ok(())
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.account.release(self.size);
    }
}
