//! A context whose charge can move to another account, which pages need when operators are
//! combined.
//!
//! A context's account is fixed. So the context gets a root account of its own, which draws on a
//! reservation in the paying account, and it is the reservation that moves.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Account, Budget, Limit, OutOfMemory, Reservation, Shared, aggregate::memory::Memory};

/// The reservation that the context's account draws on, and the refusal from its last attempt to
/// grow.
struct PagesPayer(Mutex<(Reservation, Option<OutOfMemory>)>);

impl PagesPayer {
    fn lock(&self) -> MutexGuard<'_, (Reservation, Option<OutOfMemory>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Budget for PagesPayer {
    fn try_grow(&self, bytes: usize) -> bool {
        let (reservation, refusal) = &mut *self.lock();
        *refusal = reservation.try_grow(bytes).err();
        refusal.is_none()
    }

    fn force_grow(&self, bytes: usize) {
        self.lock().0.force_grow(bytes);
    }

    fn shrink(&self, bytes: usize) {
        self.lock().0.shrink(bytes);
    }
}

/// The handle through which the charge for a context is moved.
pub(super) struct MovableCharge(Arc<PagesPayer>);

impl MovableCharge {
    /// Makes a context that is charged to `memory` at first.
    pub(super) fn with_context(memory: &Memory) -> Result<(Self, Shared), OutOfMemory> {
        let charge = Self(Arc::new(PagesPayer(Mutex::new((memory.account.reservation(), None)))));
        let account = Account::drawing_on("pages", Limit::NONE, charge.0.clone());
        match memory.with_account(account).root("pages") {
            Ok(root) => Ok((charge, root.into_shared())),
            Err(refusal) => Err(charge.cause_of(refusal)),
        }
    }

    /// Returns the paying account's refusal, if that caused the context's `refusal`. The context
    /// itself learns only that its budget said no.
    pub(super) fn cause_of(&self, refusal: OutOfMemory) -> OutOfMemory {
        self.0.lock().1.take().unwrap_or(refusal)
    }

    /// Tries to move the charge to `account`, and returns whether `account` now pays. It is never
    /// asked for more than it has available, because a refusal would make its ancestors ask others
    /// to spill.
    pub(super) fn move_to(&self, account: &Account) -> bool {
        let reservation = &mut self.0.lock().0;
        reservation.account() == account
            || (reservation.size() <= account.available() && reservation.move_to(account).is_ok())
    }
}
