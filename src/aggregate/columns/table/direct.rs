//! An array from small integers to groups, in front of the index.
//!
//! It only remembers what the index has said, so a number outside its range is merely slower. The
//! numbers are either the keys themselves, or the codes of one batch's dictionary.

use allocator_api2::vec::Vec;

use crate::{
    Shared,
    aggregate::{
        Fixed,
        columns::{
            Column, Type,
            data::{Data, Mask, Number, with_number},
        },
        policy::{self, BATCH},
        table::filled,
    },
    hint::with_wide_instructions,
};

/// In place of a group that is not remembered.
pub(super) const UNKNOWN: u32 = u32::MAX;

pub(super) struct Direct {
    /// The group of each number from `first` on, and then one that is always [`UNKNOWN`].
    groups: Vec<u32, Shared>,
    first: u64,
    null: u32,
    /// The batch whose codes the numbers are, if they are not keys.
    dictionary: Option<u64>,
    /// How many groups there were when a range of keys was last looked for.
    planned: usize,
}

/// The integers that stand for the values of `column`, with its own validity, if it has any.
fn numbers_of<'a>(column: &Column<'a>) -> Option<Column<'a>> {
    match column.data {
        Data::Dictionary(codes, _) => Some(column.with_data(Data::Numbers(codes))),
        Data::Numbers(_) => Some(*column),
        _ => None,
    }
    .filter(|numbers| !numbers.data_type().is_float() && numbers.data_type().width() <= Some(8))
}

impl Direct {
    pub(super) fn new(context: &Shared) -> Self {
        let groups = Vec::new_in(context.clone());
        Self { groups, first: 0, null: UNKNOWN, dictionary: None, planned: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.groups)
    }

    /// How many numbers it covers.
    fn range(&self) -> usize {
        self.groups.len().saturating_sub(1)
    }

    pub(super) fn clear(&mut self) {
        if self.planned > 0 || !self.groups.is_empty() || self.null != UNKNOWN {
            *self = Self::new(self.groups.allocator());
        }
    }

    /// Drops the array. Another is not planned until the groups have grown by half.
    pub(super) fn abandon(&mut self) {
        self.start(0, 0);
    }

    /// Forgets all, and covers `len` numbers if the groups can well spare the memory.
    fn start(&mut self, first: u64, len: usize) {
        let context = self.groups.allocator().clone();
        self.groups = Vec::new_in(context.clone());
        let room = context.account().map_or(usize::MAX, |account| account.available());
        if (1..=room / (2 * size_of::<u32>())).contains(&len)
            && let Ok(groups) = filled(UNKNOWN, len + 1, context)
        {
            (self.groups, self.first) = (groups, first);
        }
    }

    /// Fills `groups`, and returns how many are [`UNKNOWN`]; or does not apply to `column`.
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
                self.start(0, if values.len() <= rows / 2 { values.len() } else { 0 });
                (self.dictionary, self.planned) = (Some(batch), 0);
            }
            Data::Numbers(_) if self.dictionary.take().is_some() => self.start(0, 0),
            _ => {}
        }
        if self.groups.is_empty() {
            return None;
        }
        let places = &mut [0; BATCH][..groups.len()];
        numbers.widen_shifted(0, self.first.wrapping_neg(), places);
        // The last entry stands for every number outside the range.
        let (known, last) = (&self.groups[..], self.groups.len() as u64 - 1);
        let look_up = |place: u64| known[place.min(last) as usize];
        let ((blocks, rest), (places, last_places)) =
            (groups.as_chunks_mut::<8>(), places.as_chunks::<8>());
        for (block, places) in blocks.iter_mut().zip(places) {
            (0..8).for_each(|nth| block[nth] = look_up(places[nth]));
        }
        rest.iter_mut().zip(last_places).for_each(|(group, &place)| *group = look_up(place));
        let mut nulls = Mask::NONE;
        numbers.mask_nulls(&mut nulls);
        nulls.for_each_left_out(|row| groups[row] = self.null);
        Some(with_wide_instructions(
            #[inline(always)]
            || groups.iter().map(|&group| u32::from(group == UNKNOWN)).sum::<u32>() as usize,
        ))
    }

    /// Remembers the groups of rows that [`translate`](Self::translate) applied to.
    pub(super) fn learn(&mut self, column: &Column<'_>, groups: &[u32]) {
        let numbers = numbers_of(column).expect("the column was translated");
        let (places, mut nulls) = (&mut [0; BATCH][..groups.len()], Mask::NONE);
        numbers.widen_shifted(0, self.first.wrapping_neg(), places);
        numbers.mask_nulls(&mut nulls);
        nulls.for_each_left_out(|row| (places[row], self.null) = (u64::MAX, groups[row]));
        let range = self.range();
        for (&group, &place) in groups.iter().zip(&*places) {
            self.groups[place.min(range as u64) as usize] = group;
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
        let Some(number) = number else { return self.null = group };
        let at = usize::try_from((number as u64).wrapping_sub(self.first));
        if let Some(at) = at.ok().filter(|&at| at < self.range()) {
            self.groups[at] = group;
        }
    }

    /// Covers the range of the keys so far, if they are integers, lie close, and have grown in number.
    pub(super) fn plan<'k>(
        &mut self,
        column: &Column<'_>,
        groups: usize,
        key: impl Fn(usize) -> &'k [u8],
    ) {
        if groups <= self.planned + self.planned / 2
            || !matches!(column.data, Data::Numbers(_))
            || numbers_of(column).is_none()
        {
            return;
        }
        self.planned = groups;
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
        // The keys so far are a sample, and the ends of their range may not be in it.
        let margin = (most - least) / 16 + 16;
        self.start((least - margin) as u64, (most - least + 2 * margin) as usize);
        (0..groups).for_each(|group| self.remember(decode(key(group)), group as u32));
    }
}
