//! The groups being aggregated, with the context that their states allocate from.

use std::marker::PhantomData;

use allocator_api2::alloc::Allocator;

use super::{
    disk::Disk,
    index::{Full, Index, KeyHasher, MIN_GROUPS, Sizing},
    partitioner::Partitioner,
    record::Item,
};
use crate::{
    Account, AllocSet, Family, OutOfMemory, Owned, Root,
    aggregate::{Aggregate, Error, codec::KeyCodec},
};

const MANY_GROUPS: usize = 64;

struct Indexes<C, G>(PhantomData<(C, G)>);

impl<C: KeyCodec, G: Aggregate> Family for Indexes<C, G> {
    type Of<'a, A: Allocator + Copy + 'a> = Index<C, G::State<A>, A>;
}

/// A state as it is with a one-word allocator.
type SampleState<G> = <G as Aggregate>::State<&'static allocator_api2::alloc::Global>;

/// An item that the table could not take.
pub(super) struct Rejected<I> {
    pub(super) item: I,
    pub(super) why: Full,
    /// Whether its own group was the only one there.
    pub(super) alone: bool,
}

pub(super) struct Table<C: KeyCodec, G: Aggregate> {
    index: Owned<Indexes<C, G>>,
    /// How many items were added since the table was empty.
    pub(super) items: usize,
}

impl<C: KeyCodec, G: Aggregate> Table<C, G> {
    /// Whether states seem to own memory, and so may grow.
    pub(super) const STATES_GROW: bool = std::mem::needs_drop::<SampleState<G>>();
    /// What a group takes of the entries and, at most, of the slots that it needs.
    pub(super) const GROUP_SIZE: usize = size_of::<(C::Stored, SampleState<G>)>() + 16;

    pub(super) fn new(account: &Account) -> Result<Self, OutOfMemory> {
        let root = Root::builder("groups", AllocSet::new()).account(account).build()?;
        Ok(Self { index: Owned::new(root, |arena| Index::new(arena)), items: 0 })
    }

    pub(super) fn len(&self) -> usize {
        self.index.with(|_, index| index.len())
    }

    pub(super) fn held(&self) -> usize {
        self.index.context().held()
    }

    /// Whether it has reserved room for no more than a few groups.
    pub(super) fn is_minimal(&self) -> bool {
        self.index.with(|_, index| index.capacity() <= MIN_GROUPS)
    }

    /// Whether a rejected item can be offered again without clearing the table.
    pub(super) fn can_resume(&self) -> bool {
        self.index.with(|_, index| index.is_searchable())
    }

    /// Brings what these items will need into the cache.
    #[inline]
    pub(super) fn preload<'a>(&self, hasher: &KeyHasher, items: &[impl Item<'a, C, G>]) {
        self.index
            .with(|_, index| index.preload(items.iter().map(|item| hasher.hash::<C>(item.key()))));
    }

    /// Adds `first` and then `rest`, until one is rejected.
    #[inline(never)]
    pub(super) fn fill<'a, I: Item<'a, C, G>>(
        &mut self,
        aggregate: &G,
        (hasher, sizing): (&KeyHasher, &Sizing),
        first: I,
        rest: &mut impl Iterator<Item = I>,
    ) -> Option<Rejected<I>> {
        let mut added = 0;
        let rejected = self.index.with_mut(|arena, index| {
            // Comparing with the previous key pays where equal keys come together. Among few
            // groups they also do so by chance, and the branch could not be predicted.
            let follow_runs = index.len() >= MANY_GROUPS;
            let mut item = first;
            loop {
                let key = item.key();
                let state = match index.state(key, hasher, sizing, || aggregate.init(arena)) {
                    Ok(state) => state,
                    Err(why) => return Some(Rejected { item, why, alone: index.len() == 0 }),
                };
                loop {
                    if let Err(refusal) = item.apply(aggregate, state) {
                        return Some(Rejected {
                            item,
                            why: refusal.into(),
                            alone: index.len() == 1,
                        });
                    }
                    added += 1;
                    item = rest.next()?;
                    if !(I::COMES_IN_RUNS && follow_runs && C::equal(item.key(), key)) {
                        break;
                    }
                }
            }
        });
        self.items += added;
        rejected
    }

    /// Writes every group to `out`, and leaves the table as it is.
    pub(super) fn save(
        &self,
        aggregate: &G,
        hasher: &KeyHasher,
        out: &mut Partitioner,
        disk: &mut Disk,
    ) -> Result<(), Error> {
        self.index.with(|_, index| {
            for (key, state) in (0..index.len()).map(|i| index.get(i)) {
                out.write(disk, C::framed(key), hasher.hash::<C>(key), |out| {
                    aggregate.save(state, out)
                });
            }
        });
        out.check()
    }

    #[inline(always)]
    pub(super) fn group<'s>(
        &'s self,
        aggregate: &'s G,
        at: usize,
    ) -> Result<(C::Raw<'s>, G::Output<'s>), Error> {
        self.index.with(|_, index| {
            let (key, state) = index.get(at);
            Ok((key, aggregate.output(state)?))
        })
    }

    pub(super) fn clear(&mut self) {
        self.index.with_mut(|_, index| index.clear());
        self.items = 0;
    }
}
