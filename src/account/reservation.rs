//! Charges for memory that was allocated elsewhere.

use std::ptr;

use super::{Account, Mode, OutOfMemory, node::Node};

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
        Reservation { account: self.clone(), size: 0 }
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
        self.account.charge_as(&self.account.0.name, bytes, mode, None)?;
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
    /// Ancestors that both accounts share are not touched, unless a floor lies between them and
    /// either account. In that case they need room for both charges for a moment.
    ///
    /// # Errors
    ///
    /// If `target` or an ancestor of it refuses. The reservation is then as it was.
    pub fn move_to(&mut self, target: &Account) -> Result<(), OutOfMemory> {
        let stop = unaffected_ancestor(&self.account.0, &target.0);
        let is_stop = |account: &Account| stop.is_some_and(|stop| ptr::eq(stop, &*account.0));
        if !is_stop(target) {
            target.charge_as(&target.0.name, self.size, Mode::Strict, stop)?;
        }
        if !is_stop(&self.account) {
            self.account.0.release(self.size, stop);
        }
        self.account = target.clone();
        Ok(())
    }
}

/// The nearest account at or above both whose total a move between them leaves as it is.
fn unaffected_ancestor<'a>(mut a: &'a Node, mut b: &'a Node) -> Option<&'a Node> {
    let (mut a_depth, mut b_depth) = (a.chain().count(), b.chain().count());
    while !ptr::eq(a, b) {
        let (deeper, depth) =
            if a_depth >= b_depth { (&mut a, &mut a_depth) } else { (&mut b, &mut b_depth) };
        if deeper.floor > 0 {
            return None;
        }
        *deeper = deeper.above()?;
        *depth -= 1;
    }
    Some(a)
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.account.release(self.size);
    }
}
