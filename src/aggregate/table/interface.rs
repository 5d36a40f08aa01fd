//! The traits through which the engine uses a table, and what a table reports back.

use crate::{
    OutOfMemory,
    aggregate::{
        Error,
        keys::KeyHasher,
        memory::Memory,
        partitions::{PartitionWriter, Records},
        policy::{self, Growth, Revisits},
    },
    hint::with_wide_instructions,
};

/// A table of groups, which are numbered from zero in the order that their keys arrived.
pub trait GroupTable: TableSizing + Sized {
    /// What to compute. The engine owns it, and lends it to each call.
    type Spec;

    /// Makes a table with room for no groups.
    fn new(spec: &Self::Spec, memory: &Memory, hasher: KeyHasher) -> Result<Self, OutOfMemory>;

    /// What a table with this spec can do.
    fn capabilities(spec: &Self::Spec) -> Capabilities;

    /// Merges records until none is left or the table is full. `records` is advanced past what was
    /// merged.
    fn merge(&mut self, spec: &Self::Spec, records: &mut Records<'_>) -> Result<(), Full>;

    /// Copies up to `most` records to their partitions, and returns how many.
    fn route(&self, records: &mut Records<'_>, out: &mut PartitionWriter<'_>, most: usize)
    -> usize;

    /// Writes some groups as records. Each group is saved at most once. The ranges are consecutive
    /// from group zero, unless the table [`can_pass`](Capabilities::can_pass): such a table may be
    /// flushed in the middle of its output.
    fn save(
        &mut self,
        spec: &Self::Spec,
        groups: std::ops::Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) -> Result<(), Error>;

    /// Removes every group and returns true, if the table is worth using again. Otherwise returns
    /// false, and the caller drops it.
    fn recycle(&mut self, spec: &Self::Spec) -> bool;
}

/// What the engine's decisions need to know of a kind of table.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// Whether rows can bypass the table, which the code also calls *passing* it. That is so if a
    /// row can go to partitions for less than a saved state costs.
    pub can_pass: bool,
    /// Whether the table can be closed: it keeps taking the rows of its own keys while the others
    /// bypass it.
    pub can_close: bool,
    /// The fewest bytes in which any hash map could hold a group. A group's record may be shorter.
    pub least_group_size: usize,
}

/// The part of a table's interface that measures and grows it. It is usable as a trait object.
pub trait TableSizing {
    /// The number of groups.
    fn len(&self) -> usize;

    /// How many groups there is room for.
    fn capacity(&self) -> usize;

    /// The bytes that the table's contexts hold.
    fn held(&self) -> usize;

    /// The part of [`held`](Self::held) that is slots, or room for groups to come.
    fn overhead(&self) -> usize;

    fn tally(&mut self) -> &mut Tally;

    /// Makes room for `capacity` groups. Up to `spare` bytes may go to slots, for a lower load
    /// factor.
    fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory>;
}

/// When memory is short, a table grows by only `1 / this`. Smaller steps would copy it too often.
const FALLBACK_GROWTH_DIVISOR: usize = 4;

impl dyn TableSizing + '_ {
    /// The bytes that a group takes on average.
    pub fn group_size(&self) -> usize {
        self.held().saturating_sub(self.overhead()).checked_div(self.len()).unwrap_or(0)
    }

    /// An estimate of how many keys the input has, if there is enough evidence for one.
    pub fn keys(&mut self) -> Option<usize> {
        let (groups, tally) = (self.len(), self.tally());
        policy::keys(tally.earlier, tally.returns, groups)
    }

    /// Makes room for more groups of `group_size` bytes. Returns false if `growth` does not permit
    /// that. If the memory is refused and the caller `accepts_less`, it retries with smaller
    /// capacities.
    pub fn enlarge(
        &mut self,
        group_size: usize,
        growth: Growth,
        accepts_less: bool,
    ) -> Result<bool, OutOfMemory> {
        let groups = self.len();
        let least = (groups + groups / FALLBACK_GROWTH_DIVISOR + 1).min(policy::MAX_GROUPS);
        match policy::capacity(groups, group_size, growth) {
            Some((capacity, spare)) if !accepts_less => self.reserve(capacity, spare)?,
            Some((capacity, spare)) => {
                let least = least.min(capacity);
                (self.reserve(capacity, spare))
                    .or_else(|_| self.reserve(least.max(capacity / 2), 0))
                    .or_else(|_| self.reserve(least, 0))?;
            }
            // The average size of so few groups is unreliable, so try anyway and let the account
            // refuse.
            None if groups < policy::MIN_GROUPS => self.reserve(least, 0)?,
            None => return Ok(false),
        }
        self.tally().start_stretch();
        Ok(true)
    }
}

/// Rows on their way into a table of type `T`.
pub trait TableSource<T: GroupTable> {
    /// Whether all have been taken.
    fn is_empty(&self) -> bool;

    /// Adds rows to `table` until none is left or the table is full.
    fn add(&mut self, spec: &T::Spec, table: &mut T) -> Result<(), Full>;

    /// Sends up to `most` rows past the table, and returns how many it consumed. Rows whose keys
    /// `table` has go to it, and the others straight to partitions. The table is empty unless it
    /// [`can_close`](Capabilities::can_close).
    fn pass(
        &mut self,
        spec: &T::Spec,
        table: &mut T,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> Result<usize, Full>;
}

/// Why a table accepts no more input.
pub enum Full {
    /// It has as many groups as it has room for.
    Groups,
    /// Too many of its keys have one hash.
    Crowded,
    /// A new group was refused memory.
    Refused(OutOfMemory),
    /// A state was refused the memory to grow, for a further row or for a piece of a record.
    Outgrown(OutOfMemory),
    /// An error that making room cannot cure.
    Failed(Box<Error>),
}

impl From<OutOfMemory> for Full {
    fn from(refusal: OutOfMemory) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Full {
    fn from(error: Error) -> Self {
        Self::Failed(Box::new(error))
    }
}

/// What a table has measured since it was empty.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// The rows and records that it took.
    pub rows: u64,
    /// How often lookups found an old group in the current *stretch*, which is the time since the
    /// table last grew.
    pub returns: Revisits,
    /// The same for the stretch before.
    earlier: Revisits,
    /// Whether most of the latest rows had the key of the row before.
    pub has_streaks: bool,
    /// How many of the newest groups have no rows yet, because memory for those was refused.
    pub empty_groups: usize,
    /// Whether any of the latest rows had a new key.
    pub is_growing: bool,
}

impl Tally {
    /// Starts a new stretch of lookups and forgets all but the last, so that a change in the input
    /// shows in the estimate.
    fn start_stretch(&mut self) {
        self.earlier = std::mem::take(&mut self.returns);
    }
}

/// Counts the rows whose group differs from that of the row before and satisfies `counts`.
#[inline(always)]
pub fn count_changes(groups: &[u32], counts: impl Fn(u32) -> bool) -> usize {
    let pairs = groups.iter().zip(groups.get(1..).unwrap_or_default());
    let changes = with_wide_instructions(
        #[inline(always)]
        || pairs.map(|(before, &group)| u32::from((*before != group) & counts(group))).sum::<u32>(),
    );
    changes as usize
}
