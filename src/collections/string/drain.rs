//! Iterating over the characters that are being removed from a string.
#![forbid(unsafe_code)]

use std::{
    fmt,
    iter::FusedIterator,
    ops::{Range, RangeBounds},
};

use allocator_api2::alloc::Allocator;

use super::String;

/// The characters that [`String::drain`] removes. Leaking it leaves the string unchanged.
pub struct Drain<'a, A: Allocator> {
    string: &'a mut String<A>,
    /// The bytes to remove, which start and end on character boundaries.
    range: Range<usize>,
    /// The part of `range` that has not been yielded.
    unread: Range<usize>,
}

impl<A: Allocator> String<A> {
    /// Iterates over the characters in `range`, and removes them all when the iterator is dropped.
    ///
    /// ```
    /// let cx = memctx::Root::new("input", memctx::AllocSet::new());
    /// let mut input = memctx::collections::String::from_str_in("π=3.14", &cx);
    /// assert!(input.drain(..3).eq(['π', '=']));
    /// assert_eq!(input, "3.14");
    /// ```
    ///
    /// # Panics
    ///
    /// If `range` is not a valid slice of the text.
    #[track_caller]
    pub fn drain(&mut self, range: impl RangeBounds<usize>) -> Drain<'_, A> {
        let range = self.checked_range(range);
        Drain { string: self, unread: range.clone(), range }
    }
}

impl<A: Allocator> Drain<'_, A> {
    /// The characters that have not been yielded.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.string[self.unread.clone()]
    }
}

impl<A: Allocator> Iterator for Drain<'_, A> {
    type Item = char;

    #[inline]
    fn next(&mut self) -> Option<char> {
        let first = self.as_str().chars().next()?;
        self.unread.start += first.len_utf8();
        Some(first)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.as_str().chars().size_hint()
    }
}

impl<A: Allocator> DoubleEndedIterator for Drain<'_, A> {
    #[inline]
    fn next_back(&mut self) -> Option<char> {
        let last = self.as_str().chars().next_back()?;
        self.unread.end -= last.len_utf8();
        Some(last)
    }
}

impl<A: Allocator> FusedIterator for Drain<'_, A> {}

impl<A: Allocator> Drop for Drain<'_, A> {
    fn drop(&mut self) {
        self.string.bytes.drain(self.range.clone());
    }
}

impl<A: Allocator> fmt::Debug for Drain<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Drain").field(&self.as_str()).finish()
    }
}
