//! The states of all the groups of a table: their rows of words, stores and accumulators.

use std::sync::atomic::Ordering::Relaxed;

use allocator_api2::vec::Vec;

use super::{
    accumulators::Accumulators, lists::Lists, picks::Picks, piece_tag::PieceTag, store::StateStore,
};
use crate::{
    Account, OutOfMemory, Shared,
    aggregate::{
        columns::{
            data::BatchSlice,
            plan::{Plan, StoreKind},
            words,
        },
        keys::KeyHasher,
        memory::filled,
        policy::BATCH,
    },
};

/// How many words of saved rows are unpacked before they are merged, unless one row has more. A
/// larger buffer spreads the setup of each merge loop over more rows, and takes memory from groups.
const UNPACKED_WORDS: usize = 512;
/// A table reserves one extra row of words for this many groups, for input rows that pass it when
/// it is full. A smaller number lets more rows pass in one call, and leaves less memory for groups.
const GROUPS_PER_PASSING_ROW: usize = 32;

/// Everything that a table keeps for its groups, except their keys.
pub(super) struct GroupStates {
    /// A row of words for each group, followed by a scratch row that belongs to no group.
    pub(super) words: Vec<u64, Shared>,
    /// The number of words in a row: the layout's narrow width or its full width.
    pub(super) width: usize,
    /// How many groups there is room for.
    pub(super) capacity: usize,
    pub(super) stores: std::vec::Vec<Box<dyn StateStore>>,
    pub(super) accumulators: Accumulators,
    /// A buffer for rows of words that have been read from records and not yet merged.
    pub(super) unpacked: Vec<u64, Shared>,
    /// A buffer for one packed row of words on its way into a record.
    pub(super) packed: Vec<u8, Shared>,
}

/// How many extra rows of words a table with room for `capacity` groups keeps for passing rows.
pub(super) fn passing_rows(capacity: usize) -> usize {
    (capacity / GROUPS_PER_PASSING_ROW).min(BATCH)
}

fn new_store(kind: &StoreKind, context: &Shared, hasher: &KeyHasher) -> Box<dyn StateStore> {
    match kind {
        StoreKind::One(pick) => Box::new(Picks::new(*pick, context)),
        _ => Box::new(Lists::new(kind.clone(), context, hasher)),
    }
}

impl GroupStates {
    pub(super) fn new(
        plan: &Plan,
        context: &Shared,
        account: &Account,
        hasher: &KeyHasher,
    ) -> Result<Self, OutOfMemory> {
        let width = plan.layout.full_width();
        Ok(Self {
            words: Vec::new_in(context.clone()),
            width: if plan.was_widened.load(Relaxed) { width } else { plan.layout.narrow_width() },
            capacity: 0,
            stores: plan
                .stores
                .iter()
                .map(|store| new_store(&store.kind, context, hasher))
                .collect(),
            accumulators: Accumulators::new(account),
            unpacked: filled(0, UNPACKED_WORDS.max(width), context.clone())?,
            packed: filled(0, words::packed_size(width), context.clone())?,
        })
    }

    /// Adds empty built-in states, within the capacity, until there are `groups`.
    #[inline]
    pub(super) fn grow(&mut self, groups: usize) {
        self.words.resize((groups + 1) * self.width, 0);
        self.stores.iter_mut().for_each(|store| store.grow(groups));
    }

    /// Reserves rows of `width` words: one for each of `capacity` groups, the scratch row, and some
    /// for input rows that pass a full table.
    pub(super) fn reserve_words(
        &mut self,
        capacity: usize,
        width: usize,
    ) -> Result<(), OutOfMemory> {
        let rows = capacity + 1 + passing_rows(capacity);
        Ok(self.words.try_reserve_exact(rows.saturating_mul(width) - self.words.len())?)
    }

    pub(super) fn is_narrow(&self, plan: &Plan) -> bool {
        self.width < plan.layout.full_width()
    }

    /// The tag with which this table's rows of words are saved.
    pub(super) fn tag(&self, plan: &Plan) -> PieceTag {
        PieceTag::of_words(self.width > plan.layout.narrow_width())
    }

    /// Widens the rows of words if they are narrow and `slice` has a left-out row to count.
    #[inline]
    pub(super) fn widen_for(
        &mut self,
        plan: &Plan,
        slice: &BatchSlice<'_, '_>,
    ) -> Result<(), OutOfMemory> {
        if self.is_narrow(plan) && plan.layout.needs_full_width(slice) {
            self.widen(plan)?;
        }
        Ok(())
    }

    /// Widens the narrow rows to their full width, in place. The last row is moved first, so that
    /// no row is overwritten before it has moved.
    #[cold]
    pub(super) fn widen(&mut self, plan: &Plan) -> Result<(), OutOfMemory> {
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
