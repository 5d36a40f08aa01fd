//! [`Aggregator`], the row API's operator while it accepts rows.

use std::{fmt, time::Duration};

use smallvec::SmallVec;

use super::{
    Aggregate, Builder, Error, Groups, Key, Stats,
    codec::{Codec, Raw},
    distinct::GATHERED,
    operator::{Engines, Operator},
    policy::BATCH,
    rows::{RowSource, RowTable},
    table::{PREFETCH, Tables},
};
use crate::Account;

/// The size of the stack buffer for the distinct pieces of a single row. It is small because each
/// push zeroes it. A longer piece needs an allocation.
const ROW_OF_PAIRS: usize = 512;

/// Groups rows by a key of type `K` and computes `G` for each group, within a memory limit.
///
/// Push the rows, then [`finish`](Self::finish) and pull the groups. The operator starts no thread,
/// and is `Send` if `G`'s states are. Dropping it at any point releases its memory and its files.
///
/// ```
/// use memctx::aggregate::{Aggregator, Count, Max};
///
/// let mut cities = Aggregator::<str, _>::new((Count, Max::<f64>::new()), 4 << 20)?;
/// cities.push("Oslo", ((), 3.5))?;
/// cities.push_batch([("Oslo", ((), 7.0)), ("Oslo", ((), -1.0))])?;
///
/// let mut groups = cities.finish();
/// assert_eq!(groups.next_group()?, Some(("Oslo", (3, 7.0))));
/// assert_eq!(groups.next_group()?, None);
/// # Ok::<(), memctx::aggregate::Error>(())
/// ```
pub struct Aggregator<K: Key + ?Sized, G: Aggregate>(pub(super) Operator<RowTable<K::Codec, G>>);

impl<K: Key + ?Sized, G: Aggregate> Aggregator<K, G> {
    /// Makes an operator that holds at most `limit` bytes, and spills to the temporary directory.
    ///
    /// # Errors
    ///
    /// [`Error::LimitTooSmall`] if `limit` is below [`MIN_LIMIT`](super::MIN_LIMIT).
    pub fn new(aggregate: G, limit: usize) -> Result<Self, Error> {
        Self::builder(aggregate).limit(limit).build()
    }

    /// Returns a builder, for an operator with other settings.
    pub fn builder(aggregate: G) -> Builder<K, G> {
        Builder::new(aggregate)
    }

    /// Adds one row.
    ///
    /// # Errors
    ///
    /// If the row is too large for the limit, or spilling fails, which ends the aggregation.
    ///
    /// A row that lacks memory only because neighbours hold it goes straight to disk. That requires
    /// an aggregate with [`save_input`](Aggregate::save_input) and no distinct count, and a row of
    /// at most a quarter of the limit. Otherwise the error is a [`Shortage`](super::Shortage),
    /// which is not final.
    #[inline]
    pub fn push(&mut self, key: K::Ref<'_>, input: G::Input<'_>) -> Result<(), Error> {
        self.0.take_rows(|engines, flag, stats| {
            engines.erased().poll(flag)?;
            Self::feed_slice::<ROW_OF_PAIRS>(engines, &[(K::to_raw(key), input)], stats)
        })
    }

    /// Feeds the distinct pieces of `rows` to the second engine, in batches of `PAIRS` bytes, and
    /// then the rows to the main engine. The second engine removes repeats, so it does no harm if a
    /// row is pushed again after a shortage.
    #[inline]
    fn feed_slice<const PAIRS: usize>(
        engines: &mut Engines<Tables<RowTable<K::Codec, G>>>,
        rows: &[(Raw<'_, K::Codec>, G::Input<'_>)],
        stats: &mut Stats,
    ) -> Result<(), Error> {
        if let Some(distinct) = &mut engines.distinct {
            let (aggregate, mut pairs) = (engines.main.spec(), distinct.pairs::<PAIRS>());
            for &(key, input) in rows {
                aggregate.save_distinct(input, &mut pairs.of(K::Codec::framed(key)));
            }
            pairs.finish()?;
        }
        let mut source = RowSource::new(rows.iter().copied());
        engines.main.feed(&mut source).inspect_err(|_| stats.rows += source.taken() as u64)?;
        stats.rows += rows.len() as u64;
        Ok(())
    }

    /// Adds rows, faster than one [`push`](Self::push) each.
    ///
    /// # Errors
    ///
    /// As for `push`. After a [`Shortage`](super::Shortage), wait, and push again from the first
    /// row that was not taken. The iterator may have been advanced past it.
    pub fn push_batch<'k, 'r>(
        &mut self,
        rows: impl IntoIterator<Item = (K::Ref<'k>, G::Input<'r>)>,
    ) -> Result<(), Error> {
        let mut rows = rows.into_iter().map(|(key, input)| (K::to_raw(key), input));
        self.0.take_rows(|engines, flag, stats| {
            // With a distinct count, both engines must see each row, so the rows are copied to a
            // slice.
            while engines.main.spec().has_save_distinct() {
                engines.erased().poll(flag)?;
                let batch = SmallVec::<[_; PREFETCH]>::from_iter(rows.by_ref().take(PREFETCH));
                Self::feed_slice::<GATHERED>(engines, &batch, stats)?;
                if batch.len() < PREFETCH {
                    return Ok(());
                }
            }
            let mut rows = RowSource::new(rows);
            loop {
                engines.erased().poll(flag)?;
                engines.main.feed(&mut rows).inspect_err(|_| stats.rows += rows.taken() as u64)?;
                let taken = rows.next_batch();
                stats.rows += taken as u64;
                if taken < BATCH {
                    return Ok(());
                }
            }
        })
    }

    /// Adds all that `other` has aggregated, as if its rows came after those pushed here so far.
    ///
    /// This is how the work of several threads is joined. Both operators must have been given equal
    /// aggregates; their other settings may differ. The partitions of `other` only change owner, so
    /// the call is short however much they hold. But once about 64 large operators have been
    /// joined, each further one is read within its call, to limit the number of open files. With
    /// different [seeds](Builder::seed), the groups take one more pass to finish.
    ///
    /// ```
    /// use memctx::aggregate::{Aggregator, Count, Error};
    /// use memctx::{Account, Limit};
    ///
    /// let shared = Account::new("query", Limit::hard(4 << 20));
    /// let mut parts = Vec::new();
    /// for _ in 0..4 {
    ///     parts.push(Aggregator::<u32, _>::builder(Count).parent(&shared).build()?);
    /// }
    /// let threads = parts.into_iter().map(|mut part| {
    ///     std::thread::spawn(move || part.push_batch((0..1000).map(|_| (7, ()))).map(|()| part))
    /// });
    /// let mut parts = threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap());
    /// let mut all = parts.next().unwrap()?;
    /// for part in parts {
    ///     all.combine(part?)?;
    /// }
    /// assert_eq!(all.finish().next_group()?, Some((7, 4000)));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push), and [`Error::Failed`] if `other` had failed.
    ///
    /// # Panics
    ///
    /// May panic if the two aggregates differ, as vectors of different lengths do.
    pub fn combine(&mut self, other: Self) -> Result<(), Error> {
        self.0.combine(other.0)
    }

    /// Writes all that the operator holds to its file, and releases its memory down to the floor.
    ///
    /// While rows are being pushed, the operator spills by itself when an account above it is short
    /// of memory. Call this for one that is idle, when a
    /// [spill is requested](Self::spill_requested).
    ///
    /// # Errors
    ///
    /// If spilling fails, which ends the aggregation.
    pub fn spill(&mut self) -> Result<(), Error> {
        self.0.spill()
    }

    /// Whether an account above has asked the operator to spill, and it has not yet done so.
    #[must_use]
    pub fn is_spill_requested(&self) -> bool {
        self.0.holder.flag.is_requested()
    }

    /// Waits until an account above asks the operator to spill. A task that is idle awaits this
    /// beside its other work, and then calls [`spill`](Self::spill).
    pub fn spill_requested(&self) -> impl Future<Output = ()> + Send + Unpin + '_ {
        self.0.holder.flag.requested()
    }

    /// Waits for the memory that the last call lacked, and keeps it for the next. It is ready at
    /// once unless that call was stopped by a [`Shortage`](crate::aggregate::Shortage).
    ///
    /// **The wait has no end if the neighbours cannot spill and never finish**, as when they wait
    /// for this operator. Put your runtime's timeout around it unless you know that they will.
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if a host's [`Budget`](crate::Budget) refuses, which cannot be waited
    /// for.
    pub async fn wait_for_memory(&mut self) -> Result<(), Error> {
        self.0.wait_for_memory().await
    }

    /// As [`wait_for_memory`](Self::wait_for_memory), but blocks the thread, for at most `timeout`.
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if the memory is still lacking. Rows may be pushed again all the same.
    pub fn wait_for_memory_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        self.0.wait_for_memory_timeout(timeout)
    }

    /// Ends the input. The remaining work is done as the groups are pulled.
    #[must_use]
    pub fn finish(self) -> Groups<K, G> {
        Groups(self.0.end_input())
    }

    /// What the operator has done so far.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// The account to which all the operator's memory is charged.
    #[must_use]
    pub fn account(&self) -> &Account {
        &self.0.holder.account
    }
}

impl<K: Key + ?Sized, G: Aggregate> Builder<K, G> {
    /// Makes the operator. No file is created until it spills.
    ///
    /// # Errors
    ///
    /// [`Error::LimitTooSmall`], or [`Error::OutOfMemory`] if the parent refuses the floor.
    pub fn build(self) -> Result<Aggregator<K, G>, Error> {
        let (aggregate, setup) = self.open()?;
        let counts_distinct = aggregate.has_save_distinct();
        Operator::new(aggregate, setup, counts_distinct).map(Aggregator)
    }
}

impl<K: Key + ?Sized, G: Aggregate> fmt::Debug for Aggregator<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("Aggregator", f)
    }
}
