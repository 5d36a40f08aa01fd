//! Rows from an iterator, on their way into a table.

use allocator_api2::alloc::Allocator;
use smallvec::SmallVec;

use super::RowTable;
use crate::aggregate::{
    Aggregate,
    codec::Raw,
    partitions::Writer,
    policy::{BATCH, MANY_GROUPS, UNCACHED_GROUPS},
    table::{Full, Index, KeyCodec, KeyHasher, PREFETCH, Source},
};

type Row<'k, 'r, C, G> = (Raw<'k, C>, <G as Aggregate>::Input<'r>);

/// Rows from an iterator of keys and inputs. The engine is given a [`BATCH`] of them at a time.
pub struct Rows<I: Iterator> {
    /// Those that were taken from the iterator and not yet added, from `next` on.
    held: SmallVec<[I::Item; PREFETCH]>,
    next: usize,
    rest: Batch<I>,
}

/// Some of the items of an iterator. Unlike `Take`, it can go on to more.
struct Batch<I> {
    items: I,
    /// How many more may be taken.
    left: usize,
    /// How many the batch fell short by, because the iterator ended.
    missing: usize,
}

impl<I: Iterator> Iterator for Batch<I> {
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

impl<I: Iterator> Rows<I> {
    #[inline]
    pub fn new(items: I) -> Self {
        Self { held: SmallVec::new(), next: 0, rest: Batch { items, left: BATCH, missing: 0 } }
    }

    /// Goes on from a batch that has been fed, and returns how many rows it had. If that is less than
    /// a [`BATCH`], there are no more.
    #[inline]
    pub fn next_batch(&mut self) -> usize {
        debug_assert!(self.rest.left == 0 && self.next == self.held.len());
        self.rest.left = if self.rest.missing == 0 { BATCH } else { 0 };
        BATCH - self.rest.missing
    }
}

/// Adds rows up to the first that needs a new group or is refused memory, and returns that one.
///
/// This is the whole of the work once a small table has stopped growing. Nothing in the loop changes
/// the index itself, so all that it needs stays in registers.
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

/// Adds rows to an index, and counts for its tally.
struct Adder<'t, C: KeyCodec, G: Aggregate, A: Allocator + Copy> {
    index: &'t mut Index<C, G::State<A>, A>,
    aggregate: &'t G,
    alloc: A,
    /// The groups before this one are the older half.
    old: usize,
    last_group: usize,
    rows: usize,
    /// The rows that had the key of the row before, and those that found an old group.
    repeats: usize,
    hits: usize,
}

impl<C: KeyCodec, G: Aggregate, A: Allocator + Copy> Adder<'_, C, G, A> {
    /// Adds a row, whose group is probably `guess`.
    #[inline(always)]
    fn add(
        &mut self,
        key: C::Probe<'_>,
        guess: usize,
        hash: impl FnOnce(&KeyHasher) -> u64,
        input: G::Input<'_>,
    ) -> Result<(), Full> {
        let mut group = guess;
        if !self.index.finder().has_key(group, key) {
            let hash = hash(&self.index.hasher);
            group = self.index.group(key, hash, || self.aggregate.init(self.alloc))?;
        }
        let repeats = group == self.last_group;
        self.repeats += usize::from(repeats);
        self.hits += usize::from(!repeats & (group < self.old));
        self.last_group = group;
        let is_newest = group + 1 == self.index.len();
        let state = self.index.state_mut(group);
        if let Err(refusal) = self.aggregate.reserve(state, input) {
            return Err(if is_newest { Full::Refused(refusal) } else { Full::Outgrown(refusal) });
        }
        self.aggregate.update(state, input);
        self.rows += 1;
        Ok(())
    }

    /// Adds rows as they come. Returns the one that was not taken, if any.
    #[inline(always)]
    fn add_each<'k, 'r>(
        &mut self,
        rows: impl Iterator<Item = Row<'k, 'r, C, G>>,
    ) -> Option<(Row<'k, 'r, C, G>, Full)> {
        for row in rows {
            let key = C::probe(row.0);
            let hash = |hasher: &KeyHasher| hasher.hash::<C>(key);
            if let Err(full) = self.add(key, self.last_group, hash, row.1) {
                return Some((row, full));
            }
        }
        None
    }

    /// Adds up to [`PREFETCH`] rows, from `next` on, once their entries are on the way to the cache.
    #[inline(never)]
    fn add_prefetched(
        &mut self,
        rows: &[(C::Raw<'_>, G::Input<'_>)],
        next: &mut usize,
    ) -> Result<(), Full> {
        let (rows, finder) = (&rows[*next..], self.index.finder());
        let (mut hashes, mut guesses) = ([0; PREFETCH], [0; PREFETCH]);
        for (hash, row) in hashes.iter_mut().zip(rows) {
            *hash = self.index.hasher.hash::<C>(C::probe(row.0));
            finder.prefetch_slot(*hash);
        }
        for (guess, &hash) in guesses.iter_mut().zip(&hashes[..rows.len()]) {
            *guess = finder.guess(hash);
        }
        // A copy in locals stays in registers.
        let mut adder = Adder { index: &mut *self.index, ..*self };
        let mut result = Ok(());
        for ((&hash, &guess), row) in hashes.iter().zip(&guesses).zip(rows) {
            if let Err(full) = adder.add(C::probe(row.0), guess as usize, |_| hash, row.1) {
                result = Err(full);
                break;
            }
        }
        let Adder { last_group, rows, repeats, hits, .. } = adder;
        *next += rows - self.rows;
        (self.last_group, self.rows, self.repeats, self.hits) = (last_group, rows, repeats, hits);
        result
    }
}

impl<'k, 'r, C, G, I> Source<RowTable<C, G>> for Rows<I>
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
            let groups = index.len();
            let mut first = None;
            // Nothing is to be decided about a table that has stopped growing, so nothing is counted.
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
            let (last_group, rows, repeats, hits) = (groups.wrapping_sub(1), 0, 0, 0);
            let mut adder =
                Adder::<C, G, _> { index, aggregate, alloc, old, last_group, rows, repeats, hits };
            let result = loop {
                if self.next < self.held.len()
                    && let Err(full) = adder.add_prefetched(&self.held, &mut self.next)
                {
                    break Err(full);
                }
                if self.rest.left == 0 && first.is_none() {
                    break Ok(());
                }
                self.held.clear();
                self.next = 0;
                let is_single = self.rest.items.size_hint().1 == Some(1);
                if groups >= UNCACHED_GROUPS && !tally.has_runs && !is_single {
                    self.held.extend(self.rest.by_ref().take(PREFETCH));
                    continue;
                }
                let rows = std::iter::from_fn(|| first.take().or_else(|| self.rest.next()));
                let Some((row, full)) = adder.add_each(rows) else { break Ok(()) };
                self.held.push(row);
                break Err(full);
            };
            tally.rows += adder.rows as u64;
            tally.returns.add(adder.rows - adder.repeats.min(adder.rows), old, adder.hits);
            tally.has_runs = adder.repeats > adder.rows / 2;
            tally.is_growing = adder.index.len() > groups;
            result
        })
    }

    #[inline(never)]
    fn pass(
        &mut self,
        aggregate: &G,
        table: &mut RowTable<C, G>,
        out: &mut Writer<'_>,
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
