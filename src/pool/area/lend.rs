//! Lending a unit of a region to a shard, and taking it back.
//!
//! The shard tracks the unit in an area of its own, and meanwhile the region shows the whole unit
//! as taken. The bitmaps are copied each way, and converted if the shard divides the unit into
//! pieces.

use super::{
    Area, Granule,
    bits::{self, BitmapWord},
};
use crate::pool::size::{MIN_BLOCK, PAGE, UNIT};

const PIECES_PER_PAGE: usize = PAGE / MIN_BLOCK;

impl Area {
    /// The address of the wholly free unit with the most cached memory, and the last such unit if
    /// there is a tie. Large blocks are carved from a region's start, so lending the unit right
    /// after a large block would leave the rest of that block's last huge page unused.
    pub(in crate::pool) fn unit_to_lend(&self) -> Option<usize> {
        let free = self
            .units
            .iter()
            .enumerate()
            .filter(|(_, unit)| usize::from(unit.free) == self.granules_per_unit());
        Some(self.base + free.max_by_key(|(_, unit)| unit.cached)?.0 * UNIT)
    }

    /// Marks the wholly free unit at `addr` as taken, and makes the new area `to` describe it.
    pub(in crate::pool) fn lend(&mut self, addr: usize, to: &mut Area) {
        let unit = (addr - self.base) / UNIT;
        let pages = &self.words[self.words_of_unit(unit)];
        to.base = addr;
        to.units[0].backing = self.units[unit].backing;
        match to.granule {
            Granule::Page => to.fill_unit(0, pages.iter().copied()),
            Granule::Piece => {
                let pieces = pages.iter().flat_map(|word| {
                    word.cached
                        .to_le_bytes()
                        .map(|byte| BitmapWord { cached: bits::widen(byte), ..*word })
                });
                to.fill_unit(0, pieces);
            }
        }
        self.mark_taken(addr..addr + UNIT);
    }

    /// The bytes that this lent unit will have cached once it is taken back. A region tracks whole
    /// pages, so a page counts as cached if any piece of it is.
    pub(in crate::pool) fn cached_bytes_as_pages(&self) -> usize {
        match self.granule {
            Granule::Page => self.cached_bytes(),
            Granule::Piece => {
                let pages = |word: &BitmapWord| bits::narrow(word.cached).count_ones() as usize;
                self.words.iter().map(pages).sum::<usize>() * PAGE
            }
        }
    }

    /// Undoes [`Self::lend`], for a unit that is wholly free.
    pub(in crate::pool) fn take_back(&mut self, from: &Area) {
        debug_assert!(from.is_wholly_free());
        let unit = (from.base - self.base) / UNIT;
        self.units[unit].backing = from.units[0].backing;
        match from.granule {
            Granule::Page => self.fill_unit(unit, from.words.iter().copied()),
            Granule::Piece => {
                let pages = from.words.chunks(PIECES_PER_PAGE).map(|pieces| BitmapWord {
                    free: u64::MAX,
                    cached: u64::from_le_bytes(std::array::from_fn(|i| {
                        bits::narrow(pieces[i].cached)
                    })),
                    freed_at: pieces.iter().map(|word| word.freed_at).max().unwrap_or(0),
                });
                self.fill_unit(unit, pages);
            }
        }
    }

    /// Sets the bitmaps of a unit that was wholly taken to `words`, which are wholly free.
    fn fill_unit(&mut self, unit: usize, words: impl Iterator<Item = BitmapWord>) {
        let mut cached = 0;
        for (index, word) in self.words_of_unit(unit).zip(words) {
            self.words[index] = word;
            if word.cached != 0 {
                cached += word.cached.count_ones() as isize;
                self.oldest = self.oldest.min(word.freed_at);
                self.newest = self.newest.max(word.freed_at);
            }
        }
        self.first_free = self.first_free.min(unit * self.granules_per_unit());
        self.update_counts(unit, self.granules_per_unit() as isize, cached);
    }
}
