//! The table itself: keys and states together, behind the traits that the engine calls.

use std::{ops::Range, sync::Arc};

use super::{
    keys::{AnyKeys, Keys, with_keys},
    states::GroupStates,
};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Error,
        codec::BytesCodec,
        columns::{
            Batch,
            data::encoding,
            plan::{Output, Plan},
        },
        keys::{KeyHasher, Packed},
        memory::Memory,
        partitions::{PartitionWriter, Records},
        table::{Capabilities, Full, GroupTable, TableSizing, Tally},
    },
};

/// The groups of a query over columns. A group's number indexes both its key and its states.
pub(in super::super) struct ColumnTable {
    pub(super) keys: AnyKeys,
    pub(super) states: GroupStates,
    pub(super) tally: Tally,
}

impl ColumnTable {
    fn context(&self) -> &Shared {
        self.states.words.allocator()
    }

    pub(in super::super) fn clear(&mut self) {
        with_keys!(&mut self.keys, keys => keys.clear());
        self.states.words.clear();
        self.states.stores.iter_mut().for_each(|store| store.clear());
        self.states.accumulators.clear();
        self.tally = Tally::default();
    }

    /// Makes a batch from the start of `groups`. It has as many groups as fit in about `bytes`, and
    /// always at least one.
    pub(in super::super) fn output(
        &mut self,
        plan: &Plan,
        mut groups: Range<usize>,
        bytes: usize,
    ) -> Result<Batch, Error> {
        let len = self.len();
        let GroupStates { words, width, stores, accumulators, .. } = &mut self.states;
        accumulators.grow(plan, len)?;
        let (fixed, mut size) =
            (size_of::<u64>() * plan.layout.full_width() + accumulators.group_size(), 0);
        let mut keys = Vec::with_capacity(groups.len().min(bytes / fixed.max(1) + 1));
        with_keys!(&self.keys, any => for group in groups.clone() {
            let key = any.index.get(group).0;
            size += fixed + key.len() + stores.iter().map(|store| store.size(group)).sum::<usize>();
            if size > bytes && !keys.is_empty() {
                break;
            }
            keys.push(key);
        });
        groups.end = groups.start + keys.len();

        let decode = |data_type| encoding::decode_each(data_type, &mut keys);
        let mut columns: Vec<_> = plan.key_types.iter().map(decode).collect();
        let mut words = &words[groups.start * *width..groups.end * *width];
        let (full, mut widened) = (plan.layout.full_width(), Vec::new());
        // Readers expect rows of the full width, so narrow rows are copied and padded with zeroes.
        if *width < full {
            widened.resize(groups.len() * full, 0);
            for at in 0..*width {
                let targets = widened[at..].iter_mut().step_by(full);
                targets.zip(words[at..].iter().step_by(*width)).for_each(|(to, from)| *to = *from);
            }
            words = &widened;
        }
        for output in &plan.outputs {
            match *output {
                Output::Words(ref read) => columns.push(read(words, full)?),
                Output::Store(at) => columns.push(stores[at].output(groups.clone())),
                Output::Custom(at) => {
                    columns.extend(accumulators.output(plan, at, groups.clone())?)
                }
            }
        }
        Ok(Batch { columns, len: groups.len() })
    }
}

impl TableSizing for ColumnTable {
    #[inline]
    fn len(&self) -> usize {
        with_keys!(&self.keys, keys => keys.index.len())
    }

    fn capacity(&self) -> usize {
        with_keys!(&self.keys, keys => keys.index.capacity())
    }

    fn held(&self) -> usize {
        self.context().held() + self.states.accumulators.held()
    }

    fn overhead(&self) -> usize {
        let GroupStates { words, stores, unpacked, .. } = &self.states;
        with_keys!(&self.keys, keys => keys.overhead())
            + size_of::<u64>() * (words.capacity() - words.len() + unpacked.len())
            + stores.iter().map(|store| store.overhead()).sum::<usize>()
    }

    #[inline]
    fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    /// The keys are reserved last, because their capacity is what admits new groups. If an earlier
    /// step is refused, no group can then be added without room for its states.
    fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory> {
        self.states.reserve_words(capacity, self.states.width)?;
        self.states.stores.iter_mut().try_for_each(|store| store.reserve_groups(capacity))?;
        with_keys!(&mut self.keys, keys => keys.reserve(capacity, spare))?;
        self.states.capacity = capacity;
        Ok(())
    }
}

impl GroupTable for ColumnTable {
    type Spec = Arc<Plan>;

    fn new(plan: &Arc<Plan>, memory: &Memory, hasher: KeyHasher) -> Result<Self, OutOfMemory> {
        let context = memory.root("groups")?.into_shared();
        let states = GroupStates::new(plan, &context, &memory.account, &hasher)?;
        let is_wide = |size| Packed::<2>::SHORT < size && size <= Packed::<4>::SHORT;
        let keys = match plan.key_size().is_some_and(is_wide) {
            true => AnyKeys::Wide(Keys::new(&context, hasher)),
            false => AnyKeys::Narrow(Keys::new(&context, hasher)),
        };
        Ok(Self { keys, states, tally: Tally::default() })
    }

    fn capabilities(plan: &Arc<Plan>) -> Capabilities {
        Capabilities {
            // A custom function's state for one row may be of any size.
            can_pass: plan.customs.is_empty(),
            // Only short keys are looked up on their way past a table. Keys with strings have no
            // fixed size, and may be short. If one turns out to be long, the closed table reports
            // that it is full and is flushed.
            can_close: plan.has_only_words()
                && plan.key_size().is_none_or(|size| size <= Packed::<2>::SHORT),
            least_group_size: plan.least_group_size,
        }
    }

    fn merge(&mut self, plan: &Arc<Plan>, records: &mut Records<'_>) -> Result<(), Full> {
        let Self { keys, states, tally } = self;
        with_keys!(keys, keys => {
            if plan.has_only_words() {
                states.merge_words(plan, &mut keys.index, records, tally)?;
            }
            states.merge(plan, &mut keys.index, records, tally)
        })
    }

    fn route(
        &self,
        records: &mut Records<'_>,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> usize {
        match &self.keys {
            AnyKeys::Narrow(keys) => out.route::<BytesCodec<2>>(records, &keys.index.hasher, most),
            AnyKeys::Wide(keys) => out.route::<BytesCodec<4>>(records, &keys.index.hasher, most),
        }
    }

    fn save(
        &mut self,
        plan: &Arc<Plan>,
        groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) -> Result<(), Error> {
        with_keys!(&self.keys, keys => self.states.save(plan, &keys.index, groups, out))
    }

    /// A table with accumulators is not reused. Clearing it frees the accumulators but keeps the
    /// room for keys and words. That room could fill a smaller allowance, and leave the next
    /// accumulators enough for only a few groups.
    fn recycle(&mut self, plan: &Arc<Plan>) -> bool {
        self.clear();
        plan.customs.is_empty()
    }
}
