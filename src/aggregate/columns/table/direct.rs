//! The direct map: an array from small integers to groups, which is a cache in front of the index.
//!
//! The map only remembers answers that the index has given, so a number outside its range is slower
//! to look up but never wrong. The numbers are either the keys themselves, or the codes of one
//! batch's dictionary.

use allocator_api2::vec::Vec;

use crate::{
    Shared,
    aggregate::{
        Fixed,
        columns::{
            Column, Type,
            data::{Data, Primitive, RowMask, with_number},
        },
        memory::filled,
        policy::{self, BATCH},
    },
    hint::with_wide_instructions,
};

/// Stands in for the group of a number that the map does not know.
pub(super) const UNKNOWN: u32 = u32::MAX;

/// The array may take the account's available memory divided by this. The rest is left for groups,
/// which matter more than the speed of a lookup.
const MEMORY_DIVISOR: usize = 2;
/// A dictionary gets an array if its batch has at least this many rows for each of its values. Each
/// code is looked up in the index once anyway, so only its repeats repay the array.
const MIN_ROWS_PER_CODE: usize = 2;
/// The keys are scanned for their range again once their number has grown by itself divided by
/// this. Geometric steps keep the scans' total cost linear, and smaller steps follow the range
/// sooner.
const RESCAN_DIVISOR: usize = 2;
/// The array extends past each end of the keys' range by the range divided by this, plus
/// [`MIN_MARGIN`]. A wider margin catches more of the keys to come, and takes more memory and
/// cache.
const MARGIN_DIVISOR: i128 = 16;
/// The margin of even the narrowest range. The exact value is arbitrary.
const MIN_MARGIN: i128 = 16;
/// How many lookups share one iteration of the loop. More save loop overhead, and make more code.
const UNROLL: usize = 8;

pub(super) struct DirectMap {
    /// The group of each number from `first` on. One more entry follows, which is always
    /// [`UNKNOWN`] and stands for every number out of range. The vector is empty while the map is
    /// not in use.
    groups: Vec<u32, Shared>,
    first: u64,
    /// The group of the NULL key, or [`UNKNOWN`].
    null_group: u32,
    /// If the numbers are dictionary codes, the number of the batch that they belong to.
    dictionary: Option<u64>,
    /// How many groups there were when the keys were last scanned for their range.
    groups_at_last_scan: usize,
}

/// The integers by which `column` can be mapped: its dictionary codes or its own values, with the
/// column's validity. Returns `None` unless they are integers of at most 64 bits.
fn numbers_of<'a>(column: &Column<'a>) -> Option<Column<'a>> {
    match column.data {
        Data::Dictionary(codes, _) => Some(column.with_data(Data::Numbers(codes))),
        Data::Numbers(_) => Some(*column),
        _ => None,
    }
    .filter(|numbers| !numbers.data_type().is_float() && numbers.data_type().width() <= Some(8))
}

impl DirectMap {
    pub(super) fn new(context: &Shared) -> Self {
        let groups = Vec::new_in(context.clone());
        Self { groups, first: 0, null_group: UNKNOWN, dictionary: None, groups_at_last_scan: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.groups)
    }

    /// How many numbers the array covers.
    fn range(&self) -> usize {
        self.groups.len().saturating_sub(1)
    }

    pub(super) fn clear(&mut self) {
        if self.groups_at_last_scan > 0 || !self.groups.is_empty() || self.null_group != UNKNOWN {
            *self = Self::new(self.groups.allocator());
        }
    }

    /// Drops the array. No other is made for a range of keys until the number of groups has grown
    /// by half since the last scan.
    pub(super) fn abandon(&mut self) {
        self.reset(0, 0);
    }

    /// Replaces the array with an empty one for `len` numbers from `first` on. There is then no
    /// array if `len` is zero, or if it would take too much of the memory that is left for groups.
    fn reset(&mut self, first: u64, len: usize) {
        let context = self.groups.allocator().clone();
        self.groups = Vec::new_in(context.clone());
        let room = context.account().map_or(usize::MAX, |account| account.available());
        if (1..=room / (MEMORY_DIVISOR * size_of::<u32>())).contains(&len)
            && let Ok(groups) = filled(UNKNOWN, len + 1, context)
        {
            (self.groups, self.first) = (groups, first);
        }
    }

    /// Writes the remembered group of each row to `groups`, and returns how many are [`UNKNOWN`].
    /// Returns `None` if there is no array, or if `column` cannot be mapped.
    pub(super) fn translate(
        &mut self,
        column: &Column<'_>,
        (batch, rows): (u64, usize),
        groups: &mut [u32],
    ) -> Option<usize> {
        let numbers = numbers_of(column)?;
        match column.data {
            Data::Dictionary(_, values) if self.dictionary != Some(batch) => {
                // Codes that seldom repeat would not repay the array.
                self.reset(
                    0,
                    if values.len() <= rows / MIN_ROWS_PER_CODE { values.len() } else { 0 },
                );
                (self.dictionary, self.groups_at_last_scan) = (Some(batch), 0);
            }
            Data::Numbers(_) if self.dictionary.take().is_some() => self.reset(0, 0),
            _ => {}
        }
        if self.groups.is_empty() {
            return None;
        }
        let offsets = &mut [0; BATCH][..groups.len()];
        numbers.widen_shifted(0, self.first.wrapping_neg(), offsets);
        // The last entry stands for every number outside the range.
        let (known, last) = (&self.groups[..], self.groups.len() as u64 - 1);
        let look_up = |offset: u64| known[offset.min(last) as usize];
        let ((steps, rest), (offsets, last_offsets)) =
            (groups.as_chunks_mut::<UNROLL>(), offsets.as_chunks::<UNROLL>());
        for (step, offsets) in steps.iter_mut().zip(offsets) {
            (0..UNROLL).for_each(|nth| step[nth] = look_up(offsets[nth]));
        }
        rest.iter_mut().zip(last_offsets).for_each(|(group, &offset)| *group = look_up(offset));
        let mut nulls = RowMask::NONE;
        numbers.mask_nulls(&mut nulls);
        nulls.for_each_left_out(|row| groups[row] = self.null_group);
        Some(with_wide_instructions(
            #[inline(always)]
            || groups.iter().map(|&group| u32::from(group == UNKNOWN)).sum::<u32>() as usize,
        ))
    }

    /// Remembers the groups of rows that [`translate`](Self::translate) applied to.
    pub(super) fn learn(&mut self, column: &Column<'_>, groups: &[u32]) {
        let numbers = numbers_of(column).expect("the column was translated");
        let (offsets, mut nulls) = (&mut [0; BATCH][..groups.len()], RowMask::NONE);
        numbers.widen_shifted(0, self.first.wrapping_neg(), offsets);
        numbers.mask_nulls(&mut nulls);
        nulls.for_each_left_out(|row| (offsets[row], self.null_group) = (u64::MAX, groups[row]));
        let range = self.range();
        for (&group, &offset) in groups.iter().zip(&*offsets) {
            self.groups[offset.min(range as u64) as usize] = group;
        }
        self.groups[range] = UNKNOWN;
    }

    /// As [`learn`](Self::learn), for one row.
    pub(super) fn learn_row(&mut self, column: &Column<'_>, row: usize, group: u32) {
        let (numbers, mut word) = (numbers_of(column).expect("it was translated"), [0]);
        numbers.slice(row..row + 1).widen(&mut word);
        self.remember((!numbers.is_null(row)).then_some(word[0].into()), group);
    }

    #[inline]
    fn remember(&mut self, number: Option<i128>, group: u32) {
        let Some(number) = number else { return self.null_group = group };
        let at = usize::try_from((number as u64).wrapping_sub(self.first));
        if let Some(at) = at.ok().filter(|&at| at < self.range()) {
            self.groups[at] = group;
        }
    }

    /// Builds an array over the range of the keys so far, if they are integers that lie close
    /// together and the array does not cover them yet. Does nothing until the number of `groups`
    /// has grown enough since the last scan. `key` gives a group's encoded key.
    pub(super) fn cover_key_range<'k>(
        &mut self,
        column: &Column<'_>,
        groups: usize,
        key: impl Fn(usize) -> &'k [u8],
    ) {
        if groups <= self.groups_at_last_scan + self.groups_at_last_scan / RESCAN_DIVISOR
            || !matches!(column.data, Data::Numbers(_))
            || numbers_of(column).is_none()
        {
            return;
        }
        self.groups_at_last_scan = groups;
        let decode: fn(&[u8]) -> Option<i128> = with_number!(
            column.data_type(),
            T => |key| Option::<T>::decode(key).map(T::integer),
            _ => unreachable!("they are integers")
        );
        let widest = policy::direct_range(groups) as i128;
        let range = (0..groups).filter_map(|group| decode(key(group))).try_fold(
            (i128::MAX, i128::MIN),
            |(least, most), number| {
                Some((least.min(number), most.max(number)))
                    .filter(|(least, most)| most - least < widest)
            },
        );
        let Some((least, most)) = range.filter(|(least, most)| least <= most) else { return };
        let covered = (least as u64).wrapping_sub(self.first) as i128 + (most - least);
        if self.dictionary.take().is_none() && covered < self.range() as i128 {
            return;
        }
        // The keys so far are only a sample, so later keys may lie a little outside their range.
        let margin = (most - least) / MARGIN_DIVISOR + MIN_MARGIN;
        self.reset((least - margin) as u64, (most - least + 2 * margin) as usize);
        (0..groups).for_each(|group| self.remember(decode(key(group)), group as u32));
    }
}
