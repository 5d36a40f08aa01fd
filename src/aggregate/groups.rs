//! [`Groups`], the row API's operator after the last row.

use std::fmt;

use super::{Aggregate, Error, Key, Stats, Value, operator::Operator, rows::RowTable};
use crate::Account;

/// A key and its result, both borrowed from the operator.
type Group<'s, K, G> = (<K as Value>::Ref<'s>, <G as Aggregate>::Output<'s>);

/// The result of an [`Aggregator`](super::Aggregator): each key once, in no particular order.
///
/// Groups are computed as they are pulled, and memory is released on the way. The result is
/// complete only once a call has reported the end; an error may come after some groups.
pub struct Groups<K: Key + ?Sized, G: Aggregate>(pub(super) Operator<RowTable<K::Codec, G>>);

impl<K: Key + ?Sized, G: Aggregate> Groups<K, G> {
    /// Gives the next group, or `None` after the last.
    ///
    /// One call may have to aggregate a whole partition, and to wait up to five seconds at a time
    /// for neighbours to spill. Where that is too long to block, use
    /// [`next_batch`](Self::next_batch).
    ///
    /// # Errors
    ///
    /// If a group is too large for the limit, its result overflows, or the spill file fails. These
    /// end the aggregation. [`Error::Shortage`] does not: it means that neighbours hold the memory
    /// for the next group and have not freed it in five seconds, or that a host's
    /// [`Budget`](crate::Budget) refuses it.
    #[inline]
    pub fn next_group(&mut self) -> Result<Option<Group<'_, K, G>>, Error> {
        if !self.0.advance_until_ready()? {
            return Ok(None);
        }
        let Operator { engines, stats, failed, .. } = &mut self.0;
        let ready = engines.as_mut().and_then(|engines| engines.main.take_groups(1));
        let (spec, table, groups) = ready.expect("groups are ready");
        // If the aggregate's `output` fails or panics, the operator stays failed.
        *failed = true;
        let (key, output) = table.group(spec, groups.start)?;
        *failed = false;
        stats.groups += 1;
        Ok(Some((K::from_raw(key), output)))
    }

    /// Calls `visit` with up to `most` groups, and returns whether to call again.
    ///
    /// The work is bounded however large the input was: a call reads at most 1 MiB of partitions,
    /// and writes a few MiB at most. So it may return `true` having visited no group, which is the
    /// moment for an async task to yield. It also does so while neighbours are being asked for
    /// memory, which [`wait_for_memory`](Self::wait_for_memory) can wait for. A call that finds
    /// itself short of memory first spills all that the operator holds.
    ///
    /// ```
    /// use memctx::aggregate::{Aggregator, Count};
    ///
    /// let mut counts = Aggregator::<u64, _>::new(Count, 1 << 20)?;
    /// counts.push_batch((0..100_000).map(|i| (i / 2, ())))?;
    ///
    /// let (mut groups, mut rows) = (counts.finish(), 0);
    /// while groups.next_batch(1024, |_key, count| rows += count)? {}
    /// assert_eq!(rows, 100_000);
    /// # Ok::<(), memctx::aggregate::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`next_group`](Self::next_group).
    ///
    /// # Panics
    ///
    /// If `most` is zero.
    pub fn next_batch(
        &mut self,
        most: usize,
        mut visit: impl for<'s> FnMut(K::Ref<'s>, G::Output<'s>),
    ) -> Result<bool, Error> {
        assert!(most > 0, "a batch needs room for a group");
        let mut room = most;
        self.0.next_batch(|engine, stats| {
            let (aggregate, table, groups) = engine.take_groups(room).expect("groups are ready");
            for group in groups.clone() {
                let (key, output) = table.group(aggregate, group)?;
                visit(K::from_raw(key), output);
            }
            room -= groups.len();
            stats.groups += groups.len() as u64;
            Ok(room > 0)
        })
    }

    /// Divides the groups among up to `parts` results, for as many threads to finish.
    ///
    /// Each group comes from exactly one part, so all the parts must be pulled to their end. The
    /// parts take partitions from one queue and share the account. Each may use an equal share of
    /// the account, in which the largest group must fit. There are fewer parts if memory is short,
    /// and only one if a single table held every group. Repeated values of a distinct count are
    /// removed first, within this call.
    ///
    /// # Errors
    ///
    /// As for [`next_group`](Self::next_group).
    ///
    /// # Panics
    ///
    /// If `parts` is zero.
    pub fn split(self, parts: usize) -> Result<Vec<Self>, Error>
    where
        G: Clone,
    {
        Ok(self.0.split(parts)?.into_iter().map(Self).collect())
    }

    /// Writes the partitions that are still in memory to the file, and releases their memory.
    ///
    /// The groups of the partition that is being given out stay in memory. While groups are being
    /// pulled, the operator spills by itself. Call this for one whose consumer has paused, when a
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

impl<K: Key + ?Sized, G: Aggregate> fmt::Debug for Groups<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.debug("Groups", f)
    }
}
