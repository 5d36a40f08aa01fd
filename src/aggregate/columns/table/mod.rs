//! The table for columns. A batch first gets all its group numbers, and then the aggregates take
//! their columns in tight loops.

mod accumulators;
mod direct;
mod encoder;
mod input;
mod keys;
mod lists;
mod picks;
mod records;
mod resolve;
mod ropes;
mod short_keys;
mod store;
mod word_records;

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use allocator_api2::vec::Vec;

use self::{accumulators::Accumulators, keys::Keys, store::Store};
pub(super) use self::{input::Input, store::Keeps};
use super::{
    Batch,
    data::encoding,
    plan::{Output, Plan},
    words::{self, Slice},
};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Error,
        codec::Bytes,
        partitions::{Records, Writer},
        policy::BATCH,
        table::{Full, KeyHasher, Memory, Packed, Room, Table, Tally, Traits, filled},
    },
};

/// How many words of saved rows are unpacked before they are merged, unless one row has more.
const UNPACKED_WORDS: usize = 512;

/// Keys are packed in two words, or in four if they have a fixed size that needs and fits those.
enum AnyKeys {
    Narrow(Keys<2>),
    Wide(Keys<4>),
}

macro_rules! with_keys {
    ($any:expr, $keys:ident => $body:expr) => {
        match $any {
            AnyKeys::Narrow($keys) => $body,
            AnyKeys::Wide($keys) => $body,
        }
    };
}
use with_keys;

pub(super) struct ColumnTable {
    keys: AnyKeys,
    states: States,
    tally: Tally,
}

/// All that a table keeps of its groups but their keys.
struct States {
    /// A row for each group, and one more that belongs to none.
    words: Vec<u64, Shared>,
    /// The layout's narrow width or its full one.
    width: usize,
    /// How many groups there is room for.
    capacity: usize,
    stores: std::vec::Vec<Box<dyn Store>>,
    accumulators: Accumulators,
    /// Room for rows of words on their way from and to records.
    unpacked: Vec<u64, Shared>,
    packed: Vec<u8, Shared>,
}

fn passing_rows(capacity: usize) -> usize {
    (capacity / 32).min(BATCH)
}

impl States {
    /// Adds empty built-in states, within the capacity, until there are `groups`.
    #[inline]
    fn grow(&mut self, groups: usize) {
        self.words.resize((groups + 1) * self.width, 0);
        self.stores.iter_mut().for_each(|store| store.grow(groups));
    }

    /// Makes room for rows of `width` words: one for each of `capacity` groups, the one that belongs
    /// to none, and some for rows that pass a full table.
    fn reserve_words(&mut self, capacity: usize, width: usize) -> Result<(), OutOfMemory> {
        let rows = capacity + 1 + passing_rows(capacity);
        Ok(self.words.try_reserve_exact(rows.saturating_mul(width) - self.words.len())?)
    }

    fn is_narrow(&self, plan: &Plan) -> bool {
        self.width < plan.layout.full_width()
    }

    /// Makes sure that the rows are wide enough to take `batch`.
    #[inline]
    fn widen_for(&mut self, plan: &Plan, batch: &Slice<'_, '_>) -> Result<(), OutOfMemory> {
        if self.is_narrow(plan) && plan.layout.needs_full_width(batch) {
            self.widen(plan)?;
        }
        Ok(())
    }

    /// Gives the rows, which are narrow, their full width.
    #[cold]
    fn widen(&mut self, plan: &Plan) -> Result<(), OutOfMemory> {
        let (narrow, full) = (self.width, plan.layout.full_width());
        plan.was_widened.store(true, Relaxed);
        self.reserve_words(self.capacity, full)?;
        let rows = self.words.len() / narrow;
        self.words.resize(rows * full, 0);
        for row in (0..rows).rev() {
            self.words.copy_within(row * narrow..(row + 1) * narrow, row * full);
            self.words[row * full + narrow..(row + 1) * full].fill(0);
        }
        self.width = full;
        Ok(())
    }
}

impl ColumnTable {
    fn context(&self) -> &Shared {
        self.states.words.allocator()
    }

    pub(super) fn clear(&mut self) {
        with_keys!(&mut self.keys, keys => keys.clear());
        self.states.words.clear();
        self.states.stores.iter_mut().for_each(|store| store.clear());
        self.states.accumulators.clear();
        self.tally = Tally::default();
    }

    /// Makes a batch of the first of `groups`, and of as many more as about `bytes` have room for.
    pub(super) fn output(
        &mut self,
        plan: &Plan,
        mut groups: Range<usize>,
        bytes: usize,
    ) -> Result<Batch, Error> {
        let len = self.len();
        let States { words, width, stores, accumulators, .. } = &mut self.states;
        accumulators.grow(plan, len)?;
        let (fixed, mut size) =
            (size_of::<u64>() * plan.layout.full_width() + accumulators.group_size(), 0);
        let mut keys = std::vec::Vec::with_capacity(groups.len().min(bytes / fixed.max(1) + 1));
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
        let mut columns: std::vec::Vec<_> = plan.key_types.iter().map(decode).collect();
        let mut words = &words[groups.start * *width..groups.end * *width];
        let (full, mut widened) = (plan.layout.full_width(), std::vec::Vec::new());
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

impl Room for ColumnTable {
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
        let States { words, stores, unpacked, .. } = &self.states;
        with_keys!(&self.keys, keys => keys.overhead())
            + size_of::<u64>() * (words.capacity() - words.len() + unpacked.len())
            + stores.iter().map(|store| store.overhead()).sum::<usize>()
    }

    #[inline]
    fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    /// The keys come last, since it is their capacity that lets groups in.
    fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory> {
        self.states.reserve_words(capacity, self.states.width)?;
        self.states.stores.iter_mut().try_for_each(|store| store.reserve_groups(capacity))?;
        with_keys!(&mut self.keys, keys => keys.reserve(capacity, spare))?;
        self.states.capacity = capacity;
        Ok(())
    }
}

impl Table for ColumnTable {
    type Spec = Arc<Plan>;

    fn new(plan: &Arc<Plan>, memory: &Memory, hasher: KeyHasher) -> Result<Self, OutOfMemory> {
        let (context, width) = (memory.root("groups")?.into_shared(), plan.layout.full_width());
        let states = States {
            words: Vec::new_in(context.clone()),
            width: if plan.was_widened.load(Relaxed) { width } else { plan.layout.narrow_width() },
            capacity: 0,
            stores: plan.stores.iter().map(|store| store.keeps.store(&context, &hasher)).collect(),
            accumulators: Accumulators::new(&memory.account),
            unpacked: filled(0, UNPACKED_WORDS.max(width), context.clone())?,
            packed: filled(0, words::packed_size(width), context.clone())?,
        };
        let is_wide = |size| Packed::<2>::SHORT < size && size <= Packed::<4>::SHORT;
        let keys = match plan.key_size().is_some_and(is_wide) {
            true => AnyKeys::Wide(Keys::new(&context, hasher)),
            false => AnyKeys::Narrow(Keys::new(&context, hasher)),
        };
        Ok(Self { keys, states, tally: Tally::default() })
    }

    fn traits(plan: &Arc<Plan>) -> Traits {
        Traits {
            // A custom function's state for one row may be of any size.
            can_pass: plan.customs.is_empty(),
            // Only short keys are looked up on their way past a table.
            can_close: plan.has_only_words() && plan.key_size() <= Some(Packed::<2>::SHORT),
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

    fn route(&self, records: &mut Records<'_>, out: &mut Writer<'_>, most: usize) -> usize {
        match &self.keys {
            AnyKeys::Narrow(keys) => out.route::<Bytes<2>>(records, &keys.index.hasher, most),
            AnyKeys::Wide(keys) => out.route::<Bytes<4>>(records, &keys.index.hasher, most),
        }
    }

    fn save(
        &mut self,
        plan: &Arc<Plan>,
        groups: Range<usize>,
        out: &mut Writer<'_>,
    ) -> Result<(), Error> {
        with_keys!(&self.keys, keys => self.states.save(plan, &keys.index, groups, out))
    }

    /// A table with accumulators is not kept. Clearing frees them, so its empty keys and words could
    /// fill a smaller allowance and leave the next accumulators room for only a few groups.
    fn recycle(&mut self, plan: &Arc<Plan>) -> bool {
        self.clear();
        plan.customs.is_empty()
    }
}
