//! The operator for columns, while it takes rows and while it gives out groups.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Batch, Column, GroupBy,
    data::{
        BatchSlice, check_rows, check_shape,
        encoding::{Encoded, EncodedRow},
    },
    plan::Plan,
    table::{ColumnInput, ColumnTable, PieceTag},
};
use crate::{
    Account,
    aggregate::{
        Builder, Error, Stats,
        codec::{BytesCodec, Codec, Encode, Varint},
        distinct::{Distinct, GATHERED},
        operator::Operator,
        partitions::{Records, key_only},
        policy::{self, BATCH},
    },
};

impl Builder<(), GroupBy> {
    /// Makes an operator for columns that gives results. No file is created until it spills.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the query names a column that it lacks or cannot use,
    /// [`Error::LimitTooSmall`], or [`Error::OutOfMemory`] if the parent refuses the floor.
    pub fn build(self) -> Result<Aggregator, Error> {
        let (query, mut setup) = self.open()?;
        let plan = Plan::new(&query, false)?;
        if !plan.customs.is_empty() {
            // An accumulator is promised that its groups are taken out in order from group zero, so
            // the engine must not start anywhere else in a table.
            setup.output_rotation = 0;
        }
        let counts_distinct = !plan.distincts.is_empty();
        let plan = Arc::new(plan);
        let operator = Operator::new(plan.clone(), setup, counts_distinct)?;
        Ok(Aggregator { operator, plan, batches: 0 })
    }
}

/// Computes a [`GroupBy`] over batches of columns, within a memory limit.
///
/// Push the batches, then [`finish`](Self::finish) and pull the groups. The operator is `Send`, and
/// starts no thread. Dropping it at any point releases its memory and its files.
pub struct Aggregator {
    operator: Operator<ColumnTable>,
    plan: Arc<Plan>,
    /// How many batches have been pushed. The table uses this number to notice a new batch, whose
    /// dictionaries may differ.
    batches: u64,
}

impl Aggregator {
    /// Adds a batch, which has a column for each of the query's types. The operator copies what it
    /// needs, and keeps no reference to the batch.
    ///
    /// The work is proportional to the size of the batch, except in a call that finds the table
    /// full and moves its groups to partitions. A table usually takes 1 MiB, and up to 48 MiB while
    /// it seems to have room for many of the keys. With a [`Custom`](super::Custom) function it may
    /// take most of the limit.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the batch is not well formed; none of it is then added, and the
    /// operator can go on. The operator can also go on after a
    /// [`Shortage`](crate::aggregate::Shortage), when a row needs memory that neighbours hold. Any
    /// other error ends the aggregation: a row is too large for the limit, spilling fails, or a
    /// custom function does.
    pub fn push(&mut self, columns: &[Column<'_>]) -> Result<(), Error> {
        let rows = check_shape(columns, &self.plan.types)?;
        columns.iter().enumerate().try_for_each(|(at, column)| check_rows(column, at))?;
        self.batches += 1;
        self.operator.take_rows(|engines, flag, stats| {
            for start in (0..rows).step_by(BATCH) {
                let slice = BatchSlice { columns, rows: start..rows.min(start + BATCH) };
                engines.erased().poll(flag)?;
                if let Some(distinct) = &mut engines.distinct {
                    add_distinct_pairs(&self.plan, &slice, distinct)?;
                }
                let mut input = ColumnInput::new(slice, self.batches);
                let outcome = engines.main.feed(&mut input);
                stats.rows += (input.left.rows.start - start) as u64;
                outcome?;
            }
            Ok(())
        })
    }

    /// Adds all that `other` has aggregated, as if its rows came after those pushed here so far.
    ///
    /// This is how the work of several threads is joined. The partitions of `other` are handed over
    /// without being read, so the call is short however much they hold. But once about 64 large
    /// operators have been joined, each further one is read during the call, to limit the number of
    /// open files. If the operators have different [seeds](Builder::seed), the groups take one more
    /// pass to finish.
    ///
    /// ```
    /// use memctx::aggregate::{Error, columns::{Column, Function, GroupBy, Type}};
    /// use memctx::{Account, Limit};
    /// use std::thread;
    ///
    /// let budget = Account::new("query", Limit::hard(4 << 20));
    /// let query = GroupBy::new([Type::U32]).key(0).aggregate(Function::count_rows());
    /// let keys: Vec<u32> = (0..400_000).collect();
    /// let count = |keys| {
    ///     let mut part = query.builder().parent(&budget).build()?;
    ///     part.push(&[Column::new(keys)]).map(|()| part)
    /// };
    /// let (mut all, other) = thread::scope(|scope| {
    ///     let other = scope.spawn(|| count(&keys[100_000..]));
    ///     Ok::<_, Error>((count(&keys[..300_000])?, other.join().unwrap()?))
    /// })?;
    /// all.combine(other)?;
    ///
    /// let threads = all.finish().split(2)?.into_iter().map(|mut part| {
    ///     thread::spawn(move || {
    ///         while part.next_batch(8192)?.is_some() {}
    ///         Ok::<_, Error>(part.stats().groups())
    ///     })
    /// });
    /// let groups = Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap());
    /// assert_eq!(groups.sum::<Result<u64, _>>()?, 400_000);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`push`](Self::push), and [`Error::Failed`] if `other` had failed.
    ///
    /// # Panics
    ///
    /// If the two were not built from equal queries. Custom functions count as equal if their
    /// [`saved_types`](super::Custom::saved_types) are.
    pub fn combine(&mut self, other: Self) -> Result<(), Error> {
        assert!(self.plan.query.equals(&other.plan.query), "only equal queries can be combined");
        self.operator.combine(other.operator)
    }

    /// Writes all that the operator holds to its file, and releases its memory down to the floor.
    ///
    /// While batches are being pushed, the operator spills by itself when an account above it is
    /// short of memory. Call this for an operator that is idle, when a [spill is
    /// requested](Self::spill_requested).
    ///
    /// # Errors
    ///
    /// If spilling fails, which ends the aggregation.
    pub fn spill(&mut self) -> Result<(), Error> {
        self.operator.spill()
    }

    /// Whether an account above has asked the operator to spill, and it has not yet done so.
    #[must_use]
    pub fn is_spill_requested(&self) -> bool {
        self.operator.holder.flag.is_requested()
    }

    /// Waits until an account above asks the operator to spill. An idle task awaits this alongside
    /// its other work, and then calls [`spill`](Self::spill).
    pub fn spill_requested(&self) -> impl Future<Output = ()> + Send + Unpin + '_ {
        self.operator.holder.flag.requested()
    }

    /// Waits for the memory that the last call lacked, and keeps it for the next call. The future
    /// is ready at once unless the last call was stopped by a
    /// [`Shortage`](crate::aggregate::Shortage).
    ///
    /// **The wait has no end if the neighbours cannot spill and never finish**, as when they wait
    /// for this operator. Put your runtime's timeout around it unless you know that they will free
    /// memory.
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if a host's [`Budget`](crate::Budget) refuses, which cannot be waited
    /// for.
    pub async fn wait_for_memory(&mut self) -> Result<(), Error> {
        self.operator.wait_for_memory().await
    }

    /// As [`wait_for_memory`](Self::wait_for_memory), but blocks the thread, for at most `timeout`.
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if the memory is still lacking. Rows may be pushed again all the same.
    pub fn wait_for_memory_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        self.operator.wait_for_memory_timeout(timeout)
    }

    /// Ends the input. The remaining work is done as the groups are pulled.
    #[must_use]
    pub fn finish(self) -> Groups {
        Groups {
            lacks_only_group: self.plan.keys.is_empty() && self.operator.stats.rows == 0,
            operator: self.operator.end_input(),
        }
    }

    /// What the operator has done so far.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.operator.stats()
    }

    /// The account to which all the operator's memory is charged.
    #[must_use]
    pub fn account(&self) -> &Account {
        &self.operator.holder.account
    }
}

/// Sends each pair of a key and a non-NULL value of a distinct count to the second engine. That
/// engine removes repeated pairs, and each pair that remains later adds one to its group's count.
fn add_distinct_pairs(
    plan: &Plan,
    slice: &BatchSlice<'_, '_>,
    distinct: &mut Distinct,
) -> Result<(), Error> {
    let (keys, mut pairs) = (slice.select(&plan.keys), distinct.pairs::<GATHERED>());
    for (at, count) in plan.distincts.iter().enumerate() {
        let (column, mask) = (slice.column(count.column), count.selection.mask(slice));
        for row in (0..column.len()).filter(|&row| mask.keeps(row)) {
            let key = EncodedRow { columns: &keys, types: &plan.key_types, row, canonical: true };
            let key = (Varint(key.size()), key);
            column.for_each_value(row, |column, row| {
                let value = Encoded { column, data_type: &count.value_type, row, canonical: true };
                if !column.is_null(row) {
                    pairs.add(key, (Varint(PieceTag::Distinct(at).number()), value));
                }
            });
        }
    }
    pairs.finish()
}

impl fmt::Debug for Aggregator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.operator.debug("Aggregator", f)
    }
}

/// The result of an [`Aggregator`]: each key once, in no particular order.
///
/// Groups are computed as they are pulled, and memory is released on the way. Drop it to stop. The
/// result is complete only once a call has reported the end; an error may come after some groups.
pub struct Groups {
    operator: Operator<ColumnTable>,
    /// Whether the query has no key and had no rows. Such a query still has one group, which is yet
    /// to be made while this is set.
    lacks_only_group: bool,
}

impl Groups {
    /// Gives up to `most` groups, or `None` after the last.
    ///
    /// The work is bounded however large the input was: a call reads at most 1 MiB of partitions,
    /// and writes a few MiB at most. So a batch may be empty, which is a good moment for an async
    /// task to yield. A batch is also empty while neighbours are being asked for memory, which
    /// [`wait_for_memory`](Self::wait_for_memory) can wait for. A call that finds itself short of
    /// memory first writes out all that the operator holds. A batch of several groups has at most
    /// about 1 MiB, or an eighth of the limit.
    ///
    /// # Errors
    ///
    /// If a group is too large for the limit, its result overflows, or the spill file or a custom
    /// function fails, which ends the aggregation. [`Error::Shortage`] does not end it. That error
    /// means that neighbours hold the memory for the next group, and have not freed it in five
    /// seconds, or that a host's [`Budget`](crate::Budget) refuses it.
    ///
    /// # Panics
    ///
    /// If `most` is zero.
    pub fn next_batch(&mut self, most: usize) -> Result<Option<Batch>, Error> {
        assert!(most > 0, "a batch needs room for a group");
        let is_ready = self.make_only_group()?;
        let limit = self.operator.holder.account.limit().hard_bytes().unwrap_or(usize::MAX);
        let mut batch = None;
        let more = !is_ready
            || self.operator.next_batch(|engine, stats| {
                let (plan, table, groups) = engine.take_groups(most).expect("groups are ready");
                let taken = batch
                    .insert(table.output(plan, groups.clone(), policy::output_bytes(limit))?)
                    .len();
                engine.put_back(groups.len() - taken);
                stats.groups += taken as u64;
                Ok(false)
            })?;
        if more && batch.is_none() {
            batch =
                Some(self.operator.run_guarded(|engines, _, _| engines.main.spec().empty_batch())?);
        }
        Ok(batch)
    }

    /// Makes the one group of a query with no key and no rows, if it is lacking, by merging a
    /// record with an empty key and no state. Returns false while neighbours hold the memory that
    /// this needs.
    fn make_only_group(&mut self) -> Result<bool, Error> {
        if !self.lacks_only_group {
            return Ok(true);
        }
        let (record, mut bytes) = (key_only(<BytesCodec>::framed(&[])), Vec::new());
        record.encode(&mut |part| bytes.extend_from_slice(part));
        self.lacks_only_group = !self.operator.run_when_there_is_room(|engines| {
            engines.main.erased().feed_records(&mut Records::new(&bytes))
        })?;
        Ok(!self.lacks_only_group)
    }

    /// Divides the groups among up to `parts` results, for as many threads to finish.
    ///
    /// Each group comes from exactly one part, so every part must be pulled to its end. The parts
    /// take partitions from one queue and share the account. Each may use an equal share of the
    /// account, and the largest group must fit in that share. There are fewer parts if memory is
    /// short, and only one if a single table held every group. Repeated values of a distinct count
    /// are removed first, within this call.
    ///
    /// # Errors
    ///
    /// As for [`next_batch`](Self::next_batch).
    ///
    /// # Panics
    ///
    /// If `parts` is zero.
    pub fn split(self, parts: usize) -> Result<Vec<Self>, Error> {
        if self.lacks_only_group {
            assert!(parts > 0, "the groups need at least one part");
            return Ok(vec![self]);
        }
        let parts = self.operator.split(parts)?.into_iter();
        Ok(parts.map(|operator| Self { operator, lacks_only_group: false }).collect())
    }

    /// Writes the partitions that are still in memory to the file, and releases their memory.
    ///
    /// The groups of the partition that is being given out stay in memory. While groups are being
    /// pulled, the operator spills by itself. Call this when the consumer has paused and a [spill
    /// is requested](Self::spill_requested).
    ///
    /// # Errors
    ///
    /// If spilling fails, which ends the aggregation.
    pub fn spill(&mut self) -> Result<(), Error> {
        self.operator.spill()
    }

    /// Whether an account above has asked the operator to spill, and it has not yet done so.
    #[must_use]
    pub fn is_spill_requested(&self) -> bool {
        self.operator.holder.flag.is_requested()
    }

    /// Waits until an account above asks the operator to spill. An idle task awaits this alongside
    /// its other work, and then calls [`spill`](Self::spill).
    pub fn spill_requested(&self) -> impl Future<Output = ()> + Send + Unpin + '_ {
        self.operator.holder.flag.requested()
    }

    /// Waits for the memory that the last call lacked, and keeps it for the next call. The future
    /// is ready at once unless the last call was stopped by a
    /// [`Shortage`](crate::aggregate::Shortage).
    ///
    /// **The wait has no end if the neighbours cannot spill and never finish**, as when they wait
    /// for this operator. Put your runtime's timeout around it unless you know that they will free
    /// memory.
    ///
    /// # Errors
    ///
    /// [`Error::Shortage`] if a host's [`Budget`](crate::Budget) refuses, which cannot be waited
    /// for.
    pub async fn wait_for_memory(&mut self) -> Result<(), Error> {
        self.operator.wait_for_memory().await
    }

    /// What the operator has done so far.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.operator.stats()
    }

    /// The account to which all the operator's memory is charged.
    #[must_use]
    pub fn account(&self) -> &Account {
        &self.operator.holder.account
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.operator.debug("Groups", f)
    }
}
