//! An operator's side of a request to spill.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use super::spiller::Spiller;
use crate::{
    Account, meter,
    sync::{
        Ordering::{Relaxed, SeqCst},
        lock,
    },
};

/// An operator's declaration that it can spill, and the flag that asks it to.
///
/// When an account refuses a request, makes one wait, or is charged past a limit, it asks the
/// spillable holders at or below it that could free the most, until that covers the excess. Bytes
/// that a floor would keep charged do not count as bytes that a holder could free. A holder that
/// holds nothing is never asked, and no memory is set aside for it. A holder that frees nothing, or
/// does not answer, is passed over for the next.
///
/// Each holder spills on its own thread. A busy one looks at [`is_requested`](Self::is_requested)
/// once a batch, and an idle one awaits [`requested`](Self::requested). Dropping the flag withdraws
/// the declaration.
///
/// ```
/// use memctx::{Account, Limit};
///
/// let query = Account::new("query", Limit::hard(100).with_soft(80));
/// let (sort, join) = (query.child("sort", Limit::NONE), query.child("join", Limit::NONE));
/// let (sort_flag, join_flag) = (sort.spill_flag(), join.spill_flag());
///
/// let runs = sort.reserve(70)?;
/// let table = join.reserve(20)?;
/// assert!(sort_flag.is_requested() && !join_flag.is_requested());
///
/// drop(runs); // written to disk
/// sort_flag.clear();
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[must_use = "dropping a `SpillFlag` withdraws it"]
pub struct SpillFlag {
    holder: Arc<Spiller>,
    account: Account,
}

impl Account {
    /// Declares that what this account holds can be spilled on request.
    ///
    /// Declare it on an operator's own account and not also on one above or below that, or the same
    /// bytes count twice towards what has been asked for.
    pub fn spill_flag(&self) -> SpillFlag {
        let holder = meter::pause(|| Spiller::join(self.node()));
        let flag = SpillFlag { holder, account: self.clone() };
        self.node().serve_waiters();
        flag
    }
}

impl SpillFlag {
    /// Whether the operator has been asked to spill. This is one load.
    #[inline]
    pub fn is_requested(&self) -> bool {
        self.holder.requested.load(Relaxed)
    }

    /// Waits until the operator is asked to spill, and is ready at once if it has been.
    ///
    /// The flag stays raised until it is [cleared](Self::clear). The future needs no particular
    /// runtime, and can be dropped at any time.
    ///
    /// ```
    /// use memctx::{Account, Limit};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), memctx::OutOfMemory> {
    /// let server = Account::new("server", Limit::hard(100));
    /// let cache = server.child("cache", Limit::NONE);
    /// let (flag, entries) = (cache.spill_flag(), cache.reserve(90)?);
    /// tokio::spawn(async move {
    ///     flag.requested().await;
    ///     drop(entries);
    ///     flag.clear();
    /// });
    /// let rows = server.reserve_async(50).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn requested(&self) -> impl Future<Output = ()> + Send + Unpin + '_ {
        Requested { flag: self, slot: None }
    }

    /// Lowers the flag. Call it after every spill, whatever prompted it, and also when asked with
    /// nothing to spill, so that others are asked instead.
    ///
    /// A holder that was asked and freed nothing is asked last from then on. It regains its place
    /// when it grows, or when it calls this with the flag already lowered, as after a spill of its
    /// own accord.
    #[inline]
    pub fn clear(&self) {
        if self.is_requested() || self.holder.unyielding_at.load(Relaxed) > 0 {
            self.answer();
        }
    }

    /// Lowers the flag, and records whether the holder freed anything since it was asked.
    #[cold]
    fn answer(&self) {
        // Metered memory that the spill freed may still be in this thread's unreported batch.
        meter::settle();
        let (holder, used) = (&self.holder, self.account.used());
        let is_unyielding = self.is_requested() && used >= holder.used_when_asked.load(SeqCst);
        holder.unyielding_at.store(if is_unyielding { used } else { 0 }, SeqCst);
        holder.requested.store(false, SeqCst);
        self.rank_again(true);
    }

    /// Says that spilling would leave the account with `bytes`, as when a join probes a table that
    /// it must keep. The operator is then asked only for what it holds beyond that. The default is
    /// 0.
    ///
    /// If the account has several flags, each declares its own part, and the parts add up.
    pub fn set_unspillable(&self, bytes: usize) {
        if bytes == self.holder.unspillable.load(Relaxed) {
            return;
        }
        if bytes < self.holder.declare_unspillable(bytes) {
            // The holder can now free more, so forget that it freed nothing last time.
            self.holder.unyielding_at.store(0, SeqCst);
            self.account.node().rank_again_if_shared();
        }
        self.rank_again(false);
    }

    /// Marks the holder for measuring again, and asks other holders if a waiter now needs them.
    fn rank_again(&self, has_answered: bool) {
        self.holder.invalidate_from(Some(self.account.node()), has_answered);
        self.account.node().serve_waiters();
    }
}

impl Drop for SpillFlag {
    fn drop(&mut self) {
        if self.holder.unspillable.load(Relaxed) > 0 {
            self.holder.declare_unspillable(0);
            self.account.node().rank_again_if_shared();
        }
        self.holder.leave();
        self.account.node().serve_waiters();
    }
}

impl fmt::Debug for SpillFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillFlag")
            .field("account", &self.account.name())
            .field("requested", &self.is_requested())
            .finish()
    }
}

/// The future of [`SpillFlag::requested`].
struct Requested<'a> {
    flag: &'a SpillFlag,
    /// This future's slot among the holder's wakers.
    slot: Option<usize>,
}

impl Future for Requested<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let flag = self.flag;
        if !flag.holder.listens() {
            flag.holder.listens.store(true, SeqCst);
            flag.rank_again(false);
        }
        // Cloning and dropping a waker are user code, so both happen outside the lock.
        let mut waker = Some(cx.waker().clone());
        let mut wakers = lock(&flag.holder.wakers);
        // `Spiller::raise` sets the flag before it collects the wakers. So a request is either seen
        // here or wakes the task.
        if flag.is_requested() {
            return Poll::Ready(());
        }
        let slot = *self.slot.get_or_insert_with(|| wakers.insert(None));
        std::mem::swap(&mut wakers[slot], &mut waker);
        Poll::Pending
    }
}

impl Drop for Requested<'_> {
    fn drop(&mut self) {
        let waker = self.slot.map(|slot| lock(&self.flag.holder.wakers).remove(slot));
        drop(waker);
    }
}
