//! Adding rows from an iterator to a table.
//!
//! There are three loops, and each batch goes to the one that suits the table and the recent rows:
//! [`add_to_known`] for a small table that gets no new keys, [`add_prefetched`] for a table that
//! has outgrown the cache, and [`add_streaks`] otherwise. A *streak* is consecutive rows with the
//! same key.

use allocator_api2::alloc::Allocator;
use smallvec::SmallVec;

use super::RowTable;
use crate::aggregate::{
    Aggregate,
    codec::Raw,
    keys::KeyCodec,
    partitions::PartitionWriter,
    policy::{BATCH, MANY_GROUPS, UNCACHED_GROUPS},
    table::{Full, Index, PREFETCH, TableSource, count_changes},
};

type Row<'k, 'r, C, G> = (Raw<'k, C>, <G as Aggregate>::Input<'r>);

/// Rows from an iterator of keys and inputs. The engine is given a [`BATCH`] of them at a time.
pub struct RowSource<I: Iterator> {
    /// Rows that were read from the iterator. Those from `next` on have not been added yet.
    held: SmallVec<[I::Item; PREFETCH]>,
    next: usize,
    rest: BatchIter<I>,
}

/// A limited number of the items of an iterator. Unlike `Take`, its limit can be renewed.
struct BatchIter<I> {
    items: I,
    /// How many more items the batch may yield.
    left: usize,
    /// How many items the batch fell short by, because the iterator ended.
    missing: usize,
}

impl<I: Iterator> Iterator for BatchIter<I> {
    type Item = I::Item;

    #[inline(always)]
    fn next(&mut self) -> Option<I::Item> {
        self.left = self.left.checked_sub(1)?;
        let item = self.items.next();
        if item.is_none() {
            self.missing = std::mem::take(&mut self.left) + 1;
        }
        item
    }
}

impl<I: Iterator> RowSource<I> {
    #[inline]
    pub fn new(items: I) -> Self {
        Self { held: SmallVec::new(), next: 0, rest: BatchIter { items, left: BATCH, missing: 0 } }
    }

    /// How many rows of the present batch have been added.
    pub fn taken(&self) -> usize {
        BATCH - self.rest.left - self.rest.missing - (self.held.len() - self.next)
    }

    /// Starts the next batch, and returns how many rows the finished one had. If that is less than
    /// a [`BATCH`], there are no more rows.
    #[inline]
    pub fn next_batch(&mut self) -> usize {
        debug_assert!(self.rest.left == 0 && self.next == self.held.len());
        self.rest.left = if self.rest.missing == 0 { BATCH } else { 0 };
        BATCH - self.rest.missing
    }
}

/// Adds rows until one needs a new group or is refused memory, and returns that row.
///
/// This is the whole of the work once a small table has stopped growing. Nothing in the loop
/// changes the index itself, so all that it needs stays in registers.
#[inline(never)]
fn add_to_known<'k, 'r, C: KeyCodec, G: Aggregate, A: Allocator + Copy>(
    index: &mut Index<C, G::State<A>, A>,
    aggregate: &G,
    rows: &mut impl Iterator<Item = Row<'k, 'r, C, G>>,
) -> Option<Row<'k, 'r, C, G>> {
    for row in rows {
        let (key, finder) = (C::probe(row.0), index.finder());
        let hash = index.hasher.hash::<C>(key);
        let mut group = finder.first_guess(hash) as usize;
        if !finder.has_key(group, key) {
            std::hint::cold_path();
            let Ok(found) = finder.find(key, hash) else { return Some(row) };
            group = found;
        }
        let state = index.state_mut(group);
        if aggregate.reserve(state, row.1).is_err() {
            return Some(row);
        }
        aggregate.update(state, row.1);
    }
    None
}

/// What one call counts for the table's tally.
#[derive(Clone, Copy)]
struct Counts {
    /// The groups before this one are the older half.
    old: usize,
    rows: usize,
    /// The rows whose key differed from that of the row before.
    changes: usize,
    /// How many of those rows found a group in the older half.
    hits: usize,
}

/// Adds `input` to a state. `is_newest` says whether the state is that of the newest group, whose
/// refusal counts as that of a new group and not of a growing one.
#[inline(always)]
fn update<G: Aggregate, A: Allocator + Copy>(
    aggregate: &G,
    state: &mut G::State<A>,
    input: G::Input<'_>,
    is_newest: bool,
) -> Result<(), Full> {
    if let Err(refusal) = aggregate.reserve(state, input) {
        return Err(if is_newest { Full::Refused(refusal) } else { Full::Outgrown(refusal) });
    }
    aggregate.update(state, input);
    Ok(())
}

/// Adds `row` and then `rest`, with one lookup for each streak. If the table fills, returns the row
/// that was not added, and the reason.
#[inline(never)]
fn add_streaks<'k, 'r, C: KeyCodec, G: Aggregate, A: Allocator + Copy>(
    index: &mut Index<C, G::State<A>, A>,
    (aggregate, alloc): (&G, A),
    mut row: Row<'k, 'r, C, G>,
    rest: &mut impl Iterator<Item = Row<'k, 'r, C, G>>,
    counts: &mut Counts,
) -> Option<(Row<'k, 'r, C, G>, Full)> {
    let mut key = C::probe(row.0);
    loop {
        let group = match index.group(key, index.hasher.hash::<C>(key), || aggregate.init(alloc)) {
            Ok(group) => group,
            Err(full) => return Some((row, full)),
        };
        counts.changes += 1;
        counts.hits += usize::from(group < counts.old);
        let (is_newest, streak_key) = (group + 1 == index.len(), key);
        let state = index.state_mut(group);
        loop {
            if let Err(full) = update(aggregate, state, row.1, is_newest) {
                return Some((row, full));
            }
            counts.rows += 1;
            row = rest.next()?;
            key = C::probe(row.0);
            if key != streak_key {
                break;
            }
        }
    }
}

/// Adds up to [`PREFETCH`] rows in three passes, so that their cache misses overlap: prefetch the
/// slots, prefetch the entries, and update the states.
#[inline(never)]
fn add_prefetched<C: KeyCodec, G: Aggregate, A: Allocator + Copy>(
    index: &mut Index<C, G::State<A>, A>,
    (aggregate, alloc): (&G, A),
    rows: &[Row<'_, '_, C, G>],
    counts: &mut Counts,
) -> Result<(), Full> {
    let (mut hashes, mut guesses) = ([0; PREFETCH], [0; PREFETCH]);
    for (hash, row) in hashes.iter_mut().zip(rows) {
        *hash = index.hasher.hash::<C>(C::probe(row.0));
        index.finder().prefetch_slot(*hash);
    }
    index.finder().guess_all(&hashes[..rows.len()], &mut guesses);
    // The rows are counted afterwards, since updating a count in memory would slow each iteration.
    let (mut result, mut taken) = (Ok(()), 0);
    for ((&hash, group), row) in hashes.iter().zip(&mut guesses).zip(rows) {
        let key = C::probe(row.0);
        if !index.finder().has_key(*group as usize, key) {
            match index.group(key, hash, || aggregate.init(alloc)) {
                Ok(found) => *group = found as u32,
                Err(full) => {
                    result = Err(full);
                    break;
                }
            }
        }
        let is_newest = *group as usize + 1 == index.len();
        if let Err(full) = update(aggregate, index.state_mut(*group as usize), row.1, is_newest) {
            result = Err(full);
            break;
        }
        taken += 1;
    }
    let (groups, old) = (&guesses[..taken], counts.old as u32);
    counts.rows += taken;
    counts.changes += count_changes(groups, |_| true);
    counts.hits += count_changes(groups, |group| group < old);
    result
}

impl<'k, 'r, C, G, I> TableSource<RowTable<C, G>> for RowSource<I>
where
    C: KeyCodec,
    G: Aggregate,
    I: Iterator<Item = (C::Raw<'k>, G::Input<'r>)>,
{
    #[inline]
    fn is_empty(&self) -> bool {
        self.rest.left == 0 && self.next == self.held.len()
    }

    #[inline(never)]
    fn add(&mut self, aggregate: &G, table: &mut RowTable<C, G>) -> Result<(), Full> {
        let tally = &mut table.tally;
        table.index.with_mut(|alloc, index| {
            let (groups, mut first) = (index.len(), None);
            // A table that has stopped growing needs no estimate of its keys, so only its rows are
            // counted.
            if groups < UNCACHED_GROUPS && !tally.is_growing && self.next == self.held.len() {
                let before = self.rest.left + self.rest.missing;
                first = add_to_known::<C, G, _>(index, aggregate, &mut self.rest);
                let taken = before - self.rest.left - self.rest.missing;
                tally.rows += (taken - usize::from(first.is_some())) as u64;
                if first.is_none() {
                    return Ok(());
                }
            }
            let old = if groups >= MANY_GROUPS { groups / 2 } else { 0 };
            let mut counts = Counts { old, rows: 0, changes: 0, hits: 0 };
            let result = loop {
                if self.next < self.held.len() {
                    let (rows, before) = (&self.held[self.next..], counts.rows);
                    let result =
                        add_prefetched::<C, G, _>(index, (aggregate, alloc), rows, &mut counts);
                    self.next += counts.rows - before;
                    if result.is_err() {
                        break result;
                    }
                }
                let Some(row) = first.take().or_else(|| self.rest.next()) else { break Ok(()) };
                self.held.clear();
                self.next = 0;
                // A last row, such as that of a single push, has no other cache misses to overlap
                // with, so it is not prefetched.
                let is_last = self.rest.items.size_hint().1 == Some(0);
                if groups >= UNCACHED_GROUPS && !tally.has_streaks && !is_last {
                    self.held.push(row);
                    self.held.extend(self.rest.by_ref().take(PREFETCH - 1));
                    continue;
                }
                let rest = &mut self.rest;
                let rejected =
                    add_streaks::<C, G, _>(index, (aggregate, alloc), row, rest, &mut counts);
                let Some((row, full)) = rejected else { break Ok(()) };
                self.held.push(row);
                break Err(full);
            };
            tally.rows += counts.rows as u64;
            tally.returns.add(counts.changes, old, counts.hits);
            tally.has_streaks = counts.changes < counts.rows / 2;
            tally.is_growing = index.len() > groups;
            result
        })
    }

    #[inline(never)]
    fn pass(
        &mut self,
        aggregate: &G,
        table: &mut RowTable<C, G>,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> Result<usize, Full> {
        let hasher = table.index.with(|_, index| index.hasher.clone());
        for passed in 0..most {
            let held = self.held.get(self.next).copied();
            self.next += usize::from(held.is_some());
            let Some((key, input)) = held.or_else(|| self.rest.next()) else {
                return Ok(passed);
            };
            let hash = hasher.hash::<C>(C::probe(key));
            out.write(C::framed(key), hash, |out| aggregate.save_input(input, out));
        }
        Ok(most)
    }
}
