//! The table for rows whose types are fixed at compile time, and the way such rows are fed to it.

use std::{marker::PhantomData, ops::Range};

use allocator_api2::alloc::{Allocator, Global};
use smallvec::SmallVec;

use super::{
    Aggregate, Error,
    codec::Raw,
    partitions::{Records, Writer},
    policy::{MANY_GROUPS, UNCACHED_GROUPS},
    table::{
        Full, Index, KeyCodec, KeyHasher, Memory, PREFETCH, Room, Source, Table, Tally, Traits,
    },
};
use crate::{Family, OutOfMemory, Owned};

struct Indexes<C, G>(PhantomData<(C, G)>);

impl<C: KeyCodec, G: Aggregate> Family for Indexes<C, G> {
    type Of<'a, A: Allocator + Copy + 'a> = Index<C, G::State<A>, A>;
}

/// Each key lies beside its state, in the context that the states allocate from.
pub(super) struct RowTable<C: KeyCodec, G: Aggregate> {
    index: Owned<Indexes<C, G>>,
    tally: Tally,
}

impl<C: KeyCodec, G: Aggregate> RowTable<C, G> {
    #[inline(always)]
    pub(super) fn key(&self, group: usize) -> C::Raw<'_> {
        self.index.with(|_, index| index.get(group).0)
    }

    #[inline(always)]
    pub(super) fn group<'s>(
        &'s self,
        aggregate: &'s G,
        group: usize,
    ) -> Result<(C::Raw<'s>, G::Output<'s>), Error> {
        self.index.with(|_, index| {
            let (key, state) = index.get(group);
            Ok((key, aggregate.output(state)?))
        })
    }
}

impl<C: KeyCodec, G: Aggregate> Room for RowTable<C, G> {
    fn len(&self) -> usize {
        self.index.with(|_, index| index.len())
    }

    fn capacity(&self) -> usize {
        self.index.with(|_, index| index.capacity())
    }

    fn held(&self) -> usize {
        self.index.context().held()
    }

    fn overhead(&self) -> usize {
        self.index.with(|_, index| index.overhead())
    }

    #[inline]
    fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory> {
        self.index.with_mut(|_, index| index.reserve(capacity, spare))
    }
}

impl<C: KeyCodec, G: Aggregate> Table for RowTable<C, G> {
    type Spec = G;

    fn new(_: &G, memory: &Memory, hasher: KeyHasher) -> Result<Self, OutOfMemory> {
        let index = Owned::new(memory.root("groups")?, |arena| Index::new(arena, hasher));
        Ok(Self { index, tally: Tally::default() })
    }

    fn traits(aggregate: &G) -> Traits {
        Traits { can_pass: aggregate.has_save_input(), can_close: false, least_group_size: 0 }
    }

    fn merge(&mut self, aggregate: &G, records: &mut Records<'_>) -> Result<(), Full> {
        // Copies in locals stay in registers.
        let (mut left, mut merged) = (*records, 0);
        let result = self.index.with_mut(|arena, index| {
            let prefetches = index.capacity() >= UNCACHED_GROUPS / 2;
            let mut prefetched = 0;
            while let Some(mut record) = left.first::<C>() {
                if prefetches && merged >= prefetched {
                    prefetched = merged + prefetch_slots(index, left);
                }
                let key = C::probe(record.key);
                let group =
                    index.group(key, index.hasher.hash::<C>(key), || aggregate.init(arena))?;
                let state = index.state_mut(group);
                while let Some(piece) = record.piece {
                    aggregate.reserve_merge(state, piece).map_err(Full::Outgrown)?;
                    aggregate.merge(state, piece);
                    left.take_piece();
                    record.advance();
                }
                left.take(&record);
                merged += 1;
            }
            Ok(())
        });
        *records = left;
        self.tally.rows += merged;
        result
    }

    fn route(&self, records: &mut Records<'_>, out: &mut Writer<'_>, most: usize) -> usize {
        self.index.with(|_, index| out.route::<C>(records, &index.hasher, most))
    }

    fn save(
        &mut self,
        aggregate: &G,
        groups: Range<usize>,
        out: &mut Writer<'_>,
    ) -> Result<(), Error> {
        self.index.with(|_, index| {
            for group in groups {
                let (key, state) = index.get(group);
                out.write(C::framed(key), index.hash_of(group), |out| aggregate.save(state, out));
            }
        });
        Ok(())
    }

    fn recycle(&mut self, _: &G) -> bool {
        // The chunks that states freed would stay held, in sizes that the next ones may not want.
        if std::mem::needs_drop::<G::State<&Global>>() {
            return false;
        }
        self.index.with_mut(|_, index| index.clear());
        self.tally = Tally::default();
        true
    }
}

/// Prefetches the slots of the first few of `records`, and returns how many that was.
#[inline(never)]
fn prefetch_slots<C: KeyCodec, S, A: Allocator + Clone>(
    index: &Index<C, S, A>,
    mut records: Records<'_>,
) -> u64 {
    let mut count = 0;
    while count < PREFETCH as u64
        && let Some(record) = records.first::<C>()
    {
        index.finder().prefetch_slot(index.hasher.hash::<C>(C::probe(record.key)));
        records.take(&record);
        count += 1;
    }
    count
}

type Row<'k, 'r, C, G> = (Raw<'k, C>, <G as Aggregate>::Input<'r>);

/// Rows from an iterator of keys and inputs.
pub(super) struct Rows<I: Iterator> {
    /// Those that were taken from the iterator and not yet added, from `next` on.
    held: SmallVec<[I::Item; PREFETCH]>,
    next: usize,
    rest: I,
    ended: bool,
    taken: usize,
}

impl<I: Iterator> Rows<I> {
    /// `rows` must be fused.
    #[inline]
    pub(super) fn new(rows: I) -> Self {
        Self { held: SmallVec::new(), next: 0, rest: rows, ended: false, taken: 0 }
    }

    /// How many rows the engine has taken.
    #[inline]
    pub(super) fn taken(&self) -> usize {
        self.taken
    }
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
    /// If it `COUNTS` for the tally, it first tries the group that is its `guess`.
    #[inline(always)]
    fn add<const COUNTS: bool>(
        &mut self,
        key: C::Probe<'_>,
        guess: usize,
        hash: impl FnOnce(&KeyHasher) -> u64,
        input: G::Input<'_>,
    ) -> Result<(), Full> {
        let mut group = guess;
        if !COUNTS || !self.index.finder().has_key(group, key) {
            let hash = hash(&self.index.hasher);
            group = self.index.group(key, hash, || self.aggregate.init(self.alloc))?;
        }
        if COUNTS {
            let repeats = group == self.last_group;
            self.repeats += usize::from(repeats);
            self.hits += usize::from(!repeats & (group < self.old));
            self.last_group = group;
        }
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
    fn add_each<'k, 'r, const COUNTS: bool>(
        &mut self,
        rows: impl Iterator<Item = Row<'k, 'r, C, G>>,
    ) -> Option<(Row<'k, 'r, C, G>, Full)> {
        for row in rows {
            let key = C::probe(row.0);
            let hash = |hasher: &KeyHasher| hasher.hash::<C>(key);
            if let Err(full) = self.add::<COUNTS>(key, self.last_group, hash, row.1) {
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
            if let Err(full) = adder.add::<true>(C::probe(row.0), guess as usize, |_| hash, row.1) {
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
        self.ended && self.next == self.held.len()
    }

    #[inline(never)]
    fn add(&mut self, aggregate: &G, table: &mut RowTable<C, G>) -> Result<(), Full> {
        let tally = &mut table.tally;
        table.index.with_mut(|alloc, index| {
            let groups = index.len();
            // Nothing is to be decided about a table that has stopped growing.
            let counts = groups >= MANY_GROUPS && (tally.is_growing || tally.has_runs);
            let old = if counts { groups / 2 } else { 0 };
            let (last_group, rows, repeats, hits) = (groups.wrapping_sub(1), 0, 0, 0);
            let mut adder =
                Adder::<C, G, _> { index, aggregate, alloc, old, last_group, rows, repeats, hits };
            let result = loop {
                if self.next < self.held.len()
                    && let Err(full) = adder.add_prefetched(&self.held, &mut self.next)
                {
                    break Err(full);
                }
                if self.ended {
                    break Ok(());
                }
                self.held.clear();
                self.next = 0;
                if groups >= UNCACHED_GROUPS
                    && !tally.has_runs
                    && self.rest.size_hint().1 != Some(1)
                {
                    self.held.extend(self.rest.by_ref().take(PREFETCH));
                    self.ended = self.held.len() < PREFETCH;
                    continue;
                }
                let rejected = match old {
                    0 => adder.add_each::<false>(&mut self.rest),
                    _ => adder.add_each::<true>(&mut self.rest),
                };
                let Some((row, full)) = rejected else {
                    self.ended = true;
                    break Ok(());
                };
                self.held.push(row);
                break Err(full);
            };
            self.taken += adder.rows;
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
                self.ended = true;
                self.taken += passed;
                return Ok(passed);
            };
            let hash = hasher.hash::<C>(C::probe(key));
            out.write(C::framed(key), hash, |out| aggregate.save_input(input, out));
        }
        self.taken += most;
        Ok(most)
    }
}
