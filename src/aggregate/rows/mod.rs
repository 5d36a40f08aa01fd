//! The row API's table, whose key and state types are fixed at compile time.
//!
//! [`RowTable`] is an [`Index`] in a context of its own. This file merges records into it and saves
//! its groups as records. [`source`] has the loops that add the caller's rows.

mod source;

use std::{marker::PhantomData, ops::Range};

use allocator_api2::alloc::{Allocator, Global};

pub(super) use self::source::RowSource;
use super::{
    Aggregate, Error,
    keys::{KeyCodec, KeyHasher},
    memory::Memory,
    partitions::{PartitionWriter, Records},
    policy::UNCACHED_GROUPS,
    table::{Capabilities, Full, GroupTable, Index, PREFETCH, TableSizing, Tally},
};
use crate::{Family, OutOfMemory, Owned};

/// From this capacity, merging prefetches slots. That parses and hashes each record twice, so it is
/// kept for tables well beyond the cache.
const PREFETCHED_CAPACITY: usize = 2 * UNCACHED_GROUPS;

/// Names the type of the index for [`Owned`], which supplies the allocator.
struct Indexes<C, G>(PhantomData<(C, G)>);

impl<C: KeyCodec, G: Aggregate> Family for Indexes<C, G> {
    type Of<'a, A: Allocator + Copy + 'a> = Index<C, G::State<A>, A>;
}

/// Each key is stored beside its state, in the context that the states allocate from.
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

impl<C: KeyCodec, G: Aggregate> TableSizing for RowTable<C, G> {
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

impl<C: KeyCodec, G: Aggregate> GroupTable for RowTable<C, G> {
    type Spec = G;

    fn new(_: &G, memory: &Memory, hasher: KeyHasher) -> Result<Self, OutOfMemory> {
        let index = Owned::new(memory.root("groups")?, |arena| Index::new(arena, hasher));
        Ok(Self { index, tally: Tally::default() })
    }

    fn capabilities(aggregate: &G) -> Capabilities {
        Capabilities { can_pass: aggregate.has_save_input(), can_close: false, least_group_size: 0 }
    }

    fn merge(&mut self, aggregate: &G, records: &mut Records<'_>) -> Result<(), Full> {
        // Work on local copies, which the compiler can keep in registers.
        let (mut left, mut merged) = (*records, 0);
        let result = self.index.with_mut(|arena, index| {
            let prefetches = index.capacity() >= PREFETCHED_CAPACITY;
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
                    left.note_piece_merged();
                    record.advance();
                }
                left.skip_record(&record);
                merged += 1;
            }
            Ok(())
        });
        *records = left;
        self.tally.rows += merged;
        result
    }

    fn route(
        &self,
        records: &mut Records<'_>,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> usize {
        self.index.with(|_, index| out.route::<C>(records, &index.hasher, most))
    }

    fn save(
        &mut self,
        aggregate: &G,
        groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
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
        // States that own memory would leave free chunks in the context, in sizes that the next
        // states may not want. A new context is better.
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
        records.skip_record(&record);
        count += 1;
    }
    count
}
