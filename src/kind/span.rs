//! A bump region: unused room in a block. Chunks are cut from its front, or in a `Bump` from either
//! end.
#![forbid(unsafe_code)]

use std::{cell::Cell, ops::Range};

use super::GRAIN;

/// The room from `next` to `end`. `next` is a multiple of [`GRAIN`], and `next <= end`.
#[derive(Default)]
pub(super) struct Span {
    next: Cell<usize>,
    end: Cell<usize>,
}

impl Span {
    #[inline]
    pub(super) fn new(room: Range<usize>) -> Self {
        Self { next: Cell::new(room.start), end: Cell::new(room.end) }
    }

    #[inline(always)]
    pub(super) fn room(&self) -> Range<usize> {
        self.next.get()..self.end.get()
    }

    /// Moves to new room, and returns what was left of the old.
    #[inline]
    pub(super) fn replace(&self, room: Range<usize>) -> Range<usize> {
        self.next.replace(room.start)..self.end.replace(room.end)
    }

    /// Cuts `size` bytes from the front. `size` must be a multiple of [`GRAIN`], and `size + align`
    /// at most the pool's `HEADROOM`.
    #[inline(always)]
    pub(super) fn cut(&self, size: usize, align: usize) -> Option<usize> {
        let next = self.next.get();
        let padding = if align <= GRAIN { 0 } else { next.wrapping_neg() & (align - 1) };
        // This cannot overflow, because every block ends at least `HEADROOM` bytes below the top of
        // the address space.
        let after = next + padding + size;
        if after > self.end.get() {
            return None;
        }
        self.next.set(after);
        Some(next + padding)
    }

    /// Like [`Self::cut`], for any size and alignment that make a `Layout`.
    #[inline(always)]
    pub(super) fn cut_any(&self, size: usize, align: usize) -> Option<usize> {
        let Range { start, end } = self.room();
        let padding = if align <= GRAIN { 0 } else { start.wrapping_neg() & (align - 1) };
        (padding + size <= end - start).then(|| {
            self.next.set(start + padding + size);
            start + padding
        })
    }

    /// Cuts exactly `size` bytes from the end. `size` and `align` must make a valid `Layout`, and
    /// `align` must be at most [`GRAIN`].
    #[inline(always)]
    pub(super) fn cut_from_end(&self, size: usize, align: usize) -> Option<usize> {
        debug_assert!(align <= GRAIN);
        // Rounding down cannot pass `next`, which is aligned. Neither `size` nor the room is above
        // `isize::MAX`, so the sign of the difference tells whether the chunk fits.
        let chunk = self.end.get().wrapping_sub(size) & !(align - 1);
        if chunk.wrapping_sub(self.next.get()).cast_signed() < 0 {
            return None;
        }
        self.end.set(chunk);
        Some(chunk)
    }

    /// Regains a chunk's room, if the chunk was the last to be cut from the end.
    #[inline(always)]
    pub(super) fn put_at_end(&self, chunk: usize, size: usize) {
        if chunk == self.end.get() {
            self.end.set(chunk + size);
        }
    }

    /// Resizes the last chunk that was cut from the front. Returns `false` if `chunk` is not that
    /// chunk, or if the new size does not fit.
    #[inline(always)]
    pub(super) fn resize_last(&self, chunk: usize, old: usize, new: usize) -> bool {
        let possible = chunk + old == self.next.get() && new <= self.end.get() - chunk;
        if possible {
            self.next.set(chunk + new);
        }
        possible
    }
}

/// The room that is sure to hold `size` bytes at `align`.
pub(super) fn room_for(size: usize, align: usize) -> usize {
    size + align.saturating_sub(GRAIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_counts_against_the_room() {
        let span = Span::new(8..48);
        assert_eq!(span.cut(40, 16), None);
        assert_eq!(span.cut(32, 16), Some(16));
        assert_eq!(span.cut(8, 1), None);
    }

    #[test]
    fn the_two_ends_meet_with_no_gap() {
        let span = Span::new(8..32);
        assert_eq!((span.cut_from_end(3, 1), span.cut_from_end(4, 4)), (Some(29), Some(24)));
        assert_eq!((span.cut_from_end(1, 1), span.cut(16, 8)), (Some(23), None));
        assert_eq!((span.cut(8, 8), span.cut_from_end(8, 1)), (Some(8), None));
        assert_eq!(span.cut_from_end(7, 1), Some(16));
    }

    #[test]
    fn only_the_last_chunk_resizes() {
        let span = Span::new(64..128);
        let (first, last) = (span.cut(16, 8).unwrap(), span.cut(16, 8).unwrap());
        assert!(!span.resize_last(first, 16, 24));
        assert!(!span.resize_last(last, 16, 56));
        assert!(span.resize_last(last, 16, 48));
        assert!(span.room().is_empty());
    }
}
