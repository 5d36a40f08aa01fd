//! Choosing cached memory to give back to the system, one unit at a time.
//!
//! A purge has three steps, so that no lock is held during its system calls. [`Area::start_purge`]
//! *withholds* the chosen granules by marking them as taken. The caller then unlocks the shard and
//! purges them. Last, [`Area::finish_purge`] frees them as clean.

use std::ops::Range;

use super::{
    Area, Backing,
    bits::{self, BitmapWord, WORD_BITS},
};
use crate::pool::{
    policy::{self, Millis, NEVER},
    size::{MIN_BLOCK, UNIT},
};

/// Which cached memory to purge.
#[derive(Clone, Copy)]
pub(in crate::pool) struct PurgeSelection {
    /// Only memory that was freed before this time is chosen.
    pub(in crate::pool) freed_before: Millis,
    /// Choosing stops once it has this many bytes.
    pub(in crate::pool) enough: usize,
}

/// How the chosen memory becomes clean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum PurgeMethod {
    /// The memory's pages are dropped, which returns them to the system.
    Drop,
    /// The unit may be a huge page, so the huge page is split first. Then the chosen pages are
    /// dropped, and so are the unit's clean pages, which may be resident too.
    Split,
    /// The memory is zeroed and stays resident, since it lies in a huge page that is too full to be
    /// worth splitting. The ledger still counts it as returned.
    Zero,
}

/// A purge in progress: the granules of one unit that are withheld from other threads meanwhile.
pub(in crate::pool) struct Purge {
    pub(in crate::pool) method: PurgeMethod,
    /// The addresses of the whole unit.
    pub(in crate::pool) unit: Range<usize>,
    /// The bytes that were cached.
    pub(in crate::pool) bytes: usize,
    /// The base-2 logarithm of a granule's size.
    shift: u32,
    /// `free` marks the withheld granules, and `cached` marks those of them that have to be purged.
    withheld: [BitmapWord; UNIT / MIN_BLOCK / WORD_BITS],
}

impl Purge {
    /// The ranges to purge. A range includes clean granules where that saves a system call, or
    /// completes one of the system's pages.
    pub(in crate::pool) fn ranges(&self, page_size: usize) -> impl Iterator<Item = Range<usize>> {
        let per_page = page_size >> self.shift;
        let withheld =
            bits::extents(&self.withheld, 0..self.unit.len() >> self.shift, |word| word.free);
        withheld.filter_map(move |extent| {
            let mut cached = bits::extents(&self.withheld, extent.clone(), |word| word.cached);
            let first = cached.next()?;
            let end = cached.last().map_or(first.end, |last| last.end);
            let start = extent.start.max(first.start - first.start % per_page);
            let end = extent.end.min(end.next_multiple_of(per_page));
            Some(self.unit.start + (start << self.shift)..self.unit.start + (end << self.shift))
        })
    }
}

impl Area {
    /// Whether the area may have cached memory that was freed before `time`.
    pub(in crate::pool) fn may_have_older(&self, time: Millis) -> bool {
        self.cached > 0 && self.oldest < time
    }

    /// Picks the unit that is first in the order of purging, and withholds its selected granules
    /// along with its clean ones. `None` if no cached memory matches `selection`.
    ///
    /// The clean granules are withheld because they may be resident too, and so that one system
    /// call can span them. Ages are kept for each bitmap word, so a granule counts as freed when
    /// any granule of its word last was.
    pub(in crate::pool) fn start_purge(&mut self, selection: PurgeSelection) -> Option<Purge> {
        let is_selected =
            |word: &BitmapWord| word.cached != 0 && word.freed_at < selection.freed_before;
        let time = |unit: usize| {
            let words = self.words[self.words_of_unit(unit)].iter();
            let freed_at =
                words.filter(|word| is_selected(word)).map(|word| word.freed_at).max()?;
            Some((policy::purge_time(freed_at, self.is_spare(unit)), unit))
        };
        // Blocks are carved from the start of an area, so among equals the last unit goes first.
        let with_cached = (0..self.units.len()).rev().filter(|&unit| self.units[unit].cached > 0);
        let Some((_, unit)) = with_cached.filter_map(time).min_by_key(|&(time, _)| time) else {
            // Make `oldest` exact, so that `may_have_older` stops pointing at this area.
            let cached = self.words.iter().filter(|word| word.cached != 0);
            self.oldest = cached.map(|word| word.freed_at).min().unwrap_or(NEVER);
            return None;
        };

        let (words, free_before) = (self.words_of_unit(unit), usize::from(self.units[unit].free));
        let enough = selection.enough.div_ceil(1 << self.shift);
        let (mut withheld, mut withheld_count, mut chosen_count) =
            ([BitmapWord::default(); _], 0, 0);
        for (word, withheld) in self.words[words].iter_mut().zip(&mut withheld).rev() {
            let mut chosen = if is_selected(word) { word.cached } else { 0 };
            // Leave out the lowest granules until no more than `enough` are chosen.
            while chosen.count_ones() as usize > enough - chosen_count {
                chosen &= chosen - 1;
            }
            *withheld = BitmapWord {
                free: chosen | (word.free & !word.cached),
                cached: chosen,
                freed_at: 0,
            };
            word.free &= !withheld.free;
            word.cached &= !chosen;
            withheld_count += withheld.free.count_ones() as usize;
            chosen_count += chosen.count_ones() as usize;
        }
        self.update_counts(unit, -(withheld_count as isize), -(chosen_count as isize));

        let (granules, backing) = (self.granules_of_unit(unit), self.units[unit].backing);
        let (method, backing_after) = match backing {
            // The whole huge page is dropped, and its advice stays in force for the next use.
            Backing::Huge if withheld_count == granules.len() => (PurgeMethod::Drop, Backing::Huge),
            Backing::Huge
                if granules.len() == self.granules_per_unit()
                    && !policy::is_worth_splitting(free_before << self.shift) =>
            {
                (PurgeMethod::Zero, Backing::Huge)
            }
            // Part of the unit stays in use or cached, and the unit may be a huge page.
            Backing::Huge | Backing::Unknown if withheld_count < granules.len() => {
                (PurgeMethod::Split, Backing::Nothing)
            }
            _ => (PurgeMethod::Drop, Backing::Nothing),
        };
        self.units[unit].backing = backing_after;
        if backing != Backing::Nothing && method != PurgeMethod::Zero {
            // The clean granules may be resident too, so purge every withheld granule.
            withheld.iter_mut().for_each(|word| word.cached = word.free);
        }
        let (unit, bytes) = (self.addresses(granules), chosen_count << self.shift);
        Some(Purge { method, unit, bytes, shift: self.shift, withheld })
    }

    /// Frees the granules that `purge` withheld, which are now clean.
    pub(in crate::pool) fn finish_purge(&mut self, purge: &Purge) {
        let unit = (purge.unit.start - self.base) / UNIT;
        let (words, mut count) = (self.words_of_unit(unit), 0);
        for (word, withheld) in self.words[words].iter_mut().zip(&purge.withheld) {
            word.free |= withheld.free;
            count += withheld.free.count_ones() as isize;
        }
        self.first_free = self.first_free.min(unit * self.granules_per_unit());
        self.update_counts(unit, count, 0);
    }
}
