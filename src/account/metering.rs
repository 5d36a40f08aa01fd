//! Charging accounts for what the global allocator gives out.
//!
//! An account that meters has a *declarations* child. That child is the *ledger* of the account's
//! meter: the meter reports allocations and frees to it, and it keeps their sum in `allocated`. The
//! sum raises the child's cover (see `floor`) as a floor does, except that it cannot be refused.
//!
//! An operator may also *declare* memory that the meter counts, by reserving it in that child. A
//! declaration raises the child's total, and reaches the parent only where it passes the cover. So
//! the account is charged the greater of what it has allocated and what has been declared, and no
//! byte counts twice. If nothing is declared, the account is charged just what it has allocated.
//!
//! # Invariants
//!
//! 1. After `allocated` rises, the parent is charged for the part that the cover lacks. After it
//!    falls, and after such a charge, any surplus is released. A thread that lowers the cover then
//!    reads `allocated`, as in invariant 2 of `floor`. So the cover is exact when no operation is
//!    in flight.
//! 2. A report from the meter changes the cover by at most the bytes reported. So a thread that
//!    stalls while it reports a small allocation cannot make another thread's large one count
//!    twice.
//! 3. Inside the global allocator, a charge or a release defers whatever needs a lock or user code:
//!    sounding the alarm, serving waiters, and calling the host. `catch_up` does all three later.

use std::sync::Weak;

use super::{
    Account, Limit, Mode,
    floor::MAX_SPARE_STEPS,
    node::{AccountNode, declarations_of},
};
use crate::{
    meter::{self, Meter, MeterLedger},
    name::Name,
    sync::{Ordering::SeqCst, store_load_fence},
};

/// The value of `allocated` once metering has been stopped. It is so far below zero that all the
/// memory which can exist at one time can neither make it positive nor wrap it. The allocator
/// therefore needs no separate flag to test.
const STOPPED: i64 = i64::MIN / 2;

impl Account {
    /// Charges this account for what `work` allocates on this thread, if
    /// [`Metered`](crate::Metered) is the global allocator.
    ///
    /// Each allocation stays charged here until it is freed, wherever it is resized or freed, and
    /// even after the last clone of the account is dropped. One that has no account gets this one
    /// if `work` grows it. Scopes nest, and the innermost is charged.
    ///
    /// Nothing is refused. Past a limit, holders are asked to spill and [`check`](Self::check)
    /// fails, so call that where the work can stop, or read through a
    /// [`checked_reader`](Self::checked_reader).
    ///
    /// Totals lag by at most 32 KiB for each thread that is in a scope. They are exact once the
    /// scopes have ended, also by a panic.
    ///
    /// ```
    /// use std::alloc::System;
    /// use memctx::{Account, Limit, Metered, OutOfMemory};
    ///
    /// #[global_allocator]
    /// static HEAP: Metered<System> = Metered::new(System);
    ///
    /// let query = Account::new("query", Limit::hard(1 << 20));
    /// let lines = query.metering(|| {
    ///     let mut lines = Vec::new();
    ///     for batch in 0..1000 {
    ///         lines.extend((0..100).map(|row| format!("row {row} of batch {batch}")));
    ///         query.check()?;
    ///     }
    ///     Ok::<_, OutOfMemory>(lines)
    /// });
    /// assert_eq!(lines.unwrap_err().refused_by(), Some("query"));
    /// assert_eq!(query.used(), 0);
    /// ```
    #[inline]
    pub fn metering<R>(&self, work: impl FnOnce() -> R) -> R {
        self.meter().scope(work)
    }

    /// Makes each poll of `future`, and its drop, a [`metering`](Self::metering) scope, on
    /// whichever thread it runs.
    ///
    /// The result needs no particular runtime, and is `Send` or `Unpin` if `future` is. A task that
    /// `future` spawns is not charged unless it is wrapped too; see [`current`](Self::current).
    ///
    /// ```
    /// use std::alloc::System;
    /// use memctx::{Account, Limit, Metered};
    ///
    /// #[global_allocator]
    /// static HEAP: Metered<System> = Metered::new(System);
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let query = Account::new("query", Limit::NONE);
    /// let rows = tokio::spawn(query.metered(async { vec![0u64; 1000] })).await.unwrap();
    /// assert_eq!(query.used(), 8000);
    /// # }
    /// ```
    pub fn metered<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        meter::meter_each_poll(future.into_future(), self.clone(), Self::meter)
    }

    /// The account of this thread's innermost [`metering`](Self::metering) scope, to hand on to a
    /// task or a thread. There is none outside any scope, and inside
    /// [`unmetered`](crate::unmetered).
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// let query = Account::new("query", Limit::NONE);
    /// assert_eq!(Account::current(), None);
    /// assert_eq!(query.metering(Account::current), Some(query));
    /// ```
    pub fn current() -> Option<Self> {
        meter::with_current_ledger(|ledger| declarations_of(ledger).above()?.account())?
    }

    /// The child for memory that is both declared and metered, and should count only once.
    ///
    /// This account is charged the greater of the child's total and the bytes that its own
    /// [`metering`](Self::metering) scopes have allocated. All its other charges, such as contexts,
    /// add to that, and so does what a descendant meters. Each operator can have its own account
    /// below the child.
    ///
    /// Keep contexts out from under the child. Their blocks are not metered, so there they would
    /// hide as many metered bytes. A limit on the child bounds only what is declared.
    ///
    /// A declaration that fits within what is allocated adds nothing, and so this account does not
    /// refuse it even when overdrawn. [`check`](Self::check) still fails.
    ///
    /// ```
    /// use std::alloc::System;
    /// use memctx::{Account, Limit, Metered};
    ///
    /// #[global_allocator]
    /// static HEAP: Metered<System> = Metered::new(System);
    ///
    /// let query = Account::new("query", Limit::NONE);
    /// let estimate = query.declarations().reserve(3000)?;
    /// let mut rows = query.metering(|| vec![0u8; 2000]);
    /// assert_eq!(query.used(), 3000);
    ///
    /// rows.reserve_exact(3000);
    /// assert_eq!(query.used(), 5000);
    /// let report = query.report();
    /// assert_eq!((report.entries()[0].declared, report.entries()[0].allocated), (3000, 5000));
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    pub fn declarations(&self) -> Self {
        declarations_of(self.meter().ledger()).reopen(self)
    }

    /// Stops charging this account for metered memory, for good, and releases what it is charged
    /// for that now. The memory itself is untouched, as are the account's other charges and its
    /// descendants.
    ///
    /// Work that has ended can leave memory behind for others, such as an entry in a library's
    /// cache or a thread's scratch buffer. Call this when the work has dropped all that was its
    /// own, so that such memory does not keep the account in its server's reports and totals.
    ///
    /// ```
    /// use std::{alloc::System, sync::OnceLock};
    /// use memctx::{Account, Limit, Metered};
    ///
    /// #[global_allocator]
    /// static HEAP: Metered<System> = Metered::new(System);
    /// static TABLE: OnceLock<Vec<u8>> = OnceLock::new();
    ///
    /// let server = Account::new("server", Limit::NONE);
    /// let query = server.child("query", Limit::NONE);
    /// query.metering(|| TABLE.get_or_init(|| vec![0; 1000]));
    /// assert_eq!(server.used(), 1000);
    ///
    /// query.stop_metering();
    /// assert_eq!(server.used(), 0);
    /// ```
    pub fn stop_metering(&self) {
        let declarations = declarations_of(self.meter().ledger());
        meter::pause(|| {
            declarations.allocated.swap(STOPPED.cast_unsigned(), SeqCst);
            store_load_fence();
            declarations.release_surplus(usize::MAX);
        });
    }

    #[inline]
    fn meter(&self) -> &Meter {
        self.0.meter.get_or_init(|| {
            let mut child =
                AccountNode::new(Name::Static("declarations"), Limit::NONE).with_floor(0);
            child.is_declarations = true;
            meter::pause(|| Meter::new(child.join(Some(self.node()), Weak::new())))
        })
    }

    /// Brings the totals up to date with what this thread has allocated, and does the work that was
    /// deferred inside the allocator for those totals and for this account. The caller must be at a
    /// safe point.
    #[inline]
    pub(super) fn settle_metering(&self) {
        meter::settle();
        if let Some(meter) = self.0.meter.get() {
            meter.catch_up();
        }
    }
}

impl AccountNode {
    /// The bytes that the parent's meter has counted, if this is its declarations child.
    #[inline(always)]
    pub(super) fn allocated(&self) -> usize {
        if !self.is_declarations {
            return 0;
        }
        // The count is negative while a free has been reported and its allocation has not, and once
        // it is `STOPPED`.
        self.allocated.load(SeqCst).cast_signed().max(0) as usize
    }

    /// Charges the parent for up to `most` allocated bytes that the cover lacks, and adds them to
    /// the cover. Returns how many bytes that was.
    fn pay_for_allocated(&self, most: usize) -> usize {
        // The cover is read before `allocated`. In the other order another thread could allocate
        // and pay in between, and its payment would be mistaken for this one.
        let cover = self.cover.load(SeqCst);
        let due = self.allocated().saturating_sub(cover).min(most);
        // An overdraft fails only if a total would overflow, and the bytes then go uncharged.
        if due == 0 || self.charge_above(due, Mode::Overdraft).is_err() {
            return 0;
        }
        self.deposit(due);
        due
    }

    /// Removes up to `most` bytes of surplus from the cover, and releases them from the ancestors.
    fn release_surplus(&self, most: usize) {
        let mut taken = 0;
        loop {
            let cover = self.cover.load(SeqCst);
            let target = self
                .cover_for(self.used(), MAX_SPARE_STEPS)
                .max(cover.saturating_sub(most - taken));
            if target >= cover {
                break;
            }
            taken += self.withdraw(cover, target, || self.cover_for(self.used(), 0));
        }
        self.refund(taken, None);
    }
}

impl MeterLedger for AccountNode {
    /// Records that `bytes` were allocated, or freed if negative, and adjusts the cover by at most
    /// that much (invariants 1 and 2).
    fn add(&self, bytes: i64) {
        self.allocated.fetch_add(bytes.cast_unsigned(), SeqCst);
        store_load_fence();
        let size = bytes.unsigned_abs() as usize;
        // A payment can turn out to be too much, if bytes were freed while it was made.
        self.release_surplus(if bytes > 0 { self.pay_for_allocated(size) } else { size });
    }

    /// Does the work that was deferred inside the global allocator (invariant 3).
    fn catch_up(&self) {
        for node in self.chain() {
            node.late_alarm.run(|| node.sound_alarm(node.used()));
        }
        if let Some(host) = &self.top().host {
            host.catch_up();
        }
        self.serve_waiters();
    }
}
