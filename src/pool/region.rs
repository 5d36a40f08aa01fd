//! Which parts of one large mapping are taken. This is arithmetic only: it touches no block.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::{MIN_BLOCK, PAGE};

pub(super) const REGION: usize = 32 << 20;
const PAGES: usize = REGION / PAGE;
/// Blocks smaller than a page come in this many sizes. A split page holds one size.
const PIECE_SIZES: usize = (PAGE / MIN_BLOCK).ilog2() as usize;

/// A bit for each page.
struct Bitmap([u64; PAGES / 64]);

impl Bitmap {
    const CLEAR: Self = Self([0; PAGES / 64]);

    /// The first page in `pages` whose bit is `value`.
    fn find(&self, pages: Range<usize>, value: bool) -> Option<usize> {
        let flip = if value { 0 } else { u64::MAX };
        let mut from = pages.start;
        while from < pages.end {
            let matches = (self.0[from / 64] ^ flip) >> (from % 64);
            if matches != 0 {
                return Some(from + matches.trailing_zeros() as usize).filter(|&p| p < pages.end);
            }
            from = (from / 64 + 1) * 64;
        }
        None
    }

    fn set(&mut self, pages: Range<usize>, value: bool) {
        for page in pages {
            let word = &mut self.0[page / 64];
            *word = *word & !(1 << (page % 64)) | u64::from(value) << (page % 64);
        }
    }
}

/// All positions are byte offsets from the start of the region.
pub(super) struct Region {
    taken: Bitmap,
    taken_pages: usize,
    /// Every page before this one is taken.
    first_free: usize,
    /// A search for this many pages has failed since pages were last freed.
    no_run_of: usize,
    /// For each size of piece, the split pages with a piece free, and how many there are.
    partial: [(Bitmap, usize); PIECE_SIZES],
    /// For each split page, a bit for each piece that is taken.
    pieces: [u8; PAGES],
}

impl Region {
    pub(super) const EMPTY: Self = Self {
        taken: Bitmap::CLEAR,
        taken_pages: 0,
        first_free: 0,
        no_run_of: usize::MAX,
        partial: [const { (Bitmap::CLEAR, 0) }; PIECE_SIZES],
        pieces: [0; PAGES],
    };

    pub(super) fn is_empty(&self) -> bool {
        self.taken_pages == 0
    }

    /// Whether every page of `bytes` is free.
    pub(super) fn is_free(&self, bytes: Range<usize>) -> bool {
        self.taken.find(bytes.start / PAGE..bytes.end / PAGE, true).is_none()
    }

    /// The lowest free run of `len` bytes, a whole number of pages, at a multiple of `align`.
    pub(super) fn find_pages(&mut self, len: usize, align: usize) -> Option<usize> {
        let (count, step) = (len / PAGE, align.div_ceil(PAGE));
        if count >= self.no_run_of {
            return None;
        }
        self.first_free = self.taken.find(self.first_free..PAGES, false).unwrap_or(PAGES);
        let mut start = self.first_free.next_multiple_of(step);
        while start + count <= PAGES {
            let Some(blocker) = self.taken.find(start..start + count, true) else {
                return Some(start * PAGE);
            };
            start = self.taken.find(blocker..PAGES, false).unwrap_or(PAGES).next_multiple_of(step);
        }
        self.no_run_of = count;
        None
    }

    pub(super) fn take_pages(&mut self, offset: usize, len: usize) {
        self.taken.set(offset / PAGE..(offset + len) / PAGE, true);
        self.taken_pages += len / PAGE;
    }

    pub(super) fn free_pages(&mut self, offset: usize, len: usize) {
        self.taken.set(offset / PAGE..(offset + len) / PAGE, false);
        self.taken_pages -= len / PAGE;
        self.first_free = self.first_free.min(offset / PAGE);
        self.no_run_of = usize::MAX;
    }

    /// A page, already split into pieces of `len` bytes, that has one free.
    pub(super) fn find_split_page(&self, len: usize) -> Option<usize> {
        let (pages, count) = &self.partial[piece_size(len)];
        (*count > 0).then(|| pages.find(0..PAGES, true)).flatten().map(|page| page * PAGE)
    }

    /// Takes a piece of `len` bytes from a taken page that is new or from [`Self::find_split_page`].
    pub(super) fn take_piece(&mut self, page_offset: usize, len: usize) -> usize {
        let pieces = self.pieces[page_offset / PAGE];
        let piece = pieces.trailing_ones() as usize;
        self.set_pieces(page_offset / PAGE, len, pieces | 1 << piece);
        page_offset + piece * len
    }

    /// Frees a piece. `true` if it was its page's last, so that the caller can free the page.
    pub(super) fn free_piece(&mut self, offset: usize, len: usize) -> bool {
        let pieces = self.pieces[offset / PAGE] & !(1 << (offset % PAGE / len));
        self.set_pieces(offset / PAGE, len, pieces);
        pieces == 0
    }

    fn set_pieces(&mut self, page: usize, len: usize, pieces: u8) {
        let is_partial = |pieces: u8| (1..PAGE / len).contains(&(pieces.count_ones() as usize));
        let (pages, count) = &mut self.partial[piece_size(len)];
        *count -= usize::from(is_partial(self.pieces[page]));
        *count += usize::from(is_partial(pieces));
        pages.set(page..page + 1, is_partial(pieces));
        self.pieces[page] = pieces;
    }
}

fn piece_size(len: usize) -> usize {
    (len / MIN_BLOCK).ilog2() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(region: &mut Region, len: usize, align: usize) -> Option<usize> {
        region.find_pages(len, align).inspect(|&offset| region.take_pages(offset, len))
    }

    #[test]
    fn runs_are_aligned_and_the_holes_are_filled_later() {
        let mut region = Region::EMPTY;
        assert_eq!(take(&mut region, PAGE, 64), Some(0));
        assert_eq!(take(&mut region, 8 * PAGE, 8 * PAGE), Some(8 * PAGE));
        assert_eq!(take(&mut region, 100 * PAGE, 64), Some(16 * PAGE));
        assert_eq!(take(&mut region, 7 * PAGE, 64), Some(PAGE));
    }

    #[test]
    fn a_full_region_serves_again_from_neighbours_freed_separately() {
        let mut region = Region::EMPTY;
        assert_eq!(std::iter::from_fn(|| take(&mut region, 1 << 20, 64)).count(), 32);
        region.free_pages(5 << 20, 1 << 20);
        assert_eq!(take(&mut region, 2 << 20, 64), None);
        region.free_pages(4 << 20, 1 << 20);
        assert_eq!(take(&mut region, 2 << 20, 64), Some(4 << 20));
    }

    #[test]
    fn a_split_page_reuses_its_pieces_and_tells_when_the_last_goes() {
        let mut region = Region::EMPTY;
        let page = take(&mut region, PAGE, 64).unwrap();
        assert_eq!([(); 2].map(|()| region.take_piece(page, 2048)), [0, 2048]);
        assert_eq!(region.find_split_page(2048), None);
        assert!(!region.free_piece(0, 2048));
        assert_eq!((region.find_split_page(2048), region.find_split_page(512)), (Some(page), None));
        assert!(region.free_piece(2048, 2048));
        assert_eq!(region.find_split_page(2048), None);
    }
}
