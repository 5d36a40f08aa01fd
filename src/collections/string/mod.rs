//! A growable string whose every allocation can be refused.
//!
//! This file has the type and its editing methods. Each method that allocates is written once, in
//! its `try_` form, and the plain form panics on the error. `drain` adds the draining iterator, and
//! `traits` the standard traits, including the `Deref` to `str` that supplies `len` and the other
//! read-only methods.
//!
//! # Invariants
//!
//! 1. A string's bytes are valid UTF-8 whenever code outside this module can reach them, which
//!    includes after a panic. An edit checks its positions and gets its memory before it moves a
//!    byte. A [`Drain`] changes nothing until it is dropped, so leaking one is harmless.
//! 2. While `retain` runs, the bytes before its [`Gap`] and the bytes after it are each valid
//!    UTF-8. The `Gap` borrows the vector exclusively and is never leaked, and dropping it restores
//!    invariant 1.
//! 3. A vector with a capacity above 0 owns one chunk from its allocator, which fits the layout of
//!    that many bytes. This is the contract of `Vec::from_raw_parts_in`.

mod drain;
mod traits;

use std::{
    alloc::Layout,
    error::Error,
    fmt,
    ops::{Bound, Range, RangeBounds},
    ptr::{self, NonNull},
    str::{self, Utf8Error},
};

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::{OutOfMemory, VecExt, account::or_panic};
pub use drain::Drain;

/// Growable UTF-8 text in a context, or in any other allocator.
///
/// No method aborts the process. Each one that allocates has a `try_` form, which returns the
/// refusal and leaves the string unchanged. The plain form panics with that error's message, and so
/// do `clone`, `extend` and `+=`. Positions and lengths are in bytes.
///
/// ```
/// use memctx::{Account, AllocSet, Limit, Root, collections::String};
///
/// let request = Account::new("request", Limit::hard(64 << 10));
/// let cx = Root::builder("parser", AllocSet::new()).account(&request).build()?;
///
/// let mut name = String::new_in(&cx);
/// name.push_str("caf");
/// name.try_push('é')?;
///
/// let error = name.try_push_str(&"e".repeat(100_000)).unwrap_err();
/// assert_eq!(error.refused_by(), Some("request"));
/// assert_eq!(name, "café");
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
///
/// At a limit `write!` returns [`fmt::Error`], and the string keeps the pieces that were written
/// before the refused one. [`Context::last_refusal`](crate::Context::last_refusal) has the details.
///
/// ```
/// use std::fmt::Write;
/// use memctx::{Bump, Root, collections::String};
///
/// let cx = Root::new("messages", Bump::new());
/// let mut message = String::new_in(&cx);
/// write!(message, "line {}, column {}", 3, 14)?;
/// assert_eq!(message, "line 3, column 14");
/// # Ok::<(), std::fmt::Error>(())
/// ```
pub struct String<A: Allocator> {
    bytes: Vec<u8, A>,
}

impl<A: Allocator> String<A> {
    /// An empty string. It allocates nothing until text is added.
    #[inline]
    pub const fn new_in(allocator: A) -> Self {
        Self { bytes: Vec::new_in(allocator) }
    }

    /// An empty string with room for `capacity` bytes.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline]
    #[track_caller]
    pub fn with_capacity_in(capacity: usize, allocator: A) -> Self {
        or_panic(Self::try_with_capacity_in(capacity, allocator))
    }

    /// Like [`with_capacity_in`](Self::with_capacity_in), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline(always)]
    pub fn try_with_capacity_in(capacity: usize, allocator: A) -> Result<Self, OutOfMemory> {
        if capacity == 0 {
            return Ok(Self::new_in(allocator));
        }
        // This calls the allocator directly. Calling `try_reserve` on an empty vector would put the
        // vector on the stack, and moving it from there just after its fields are written stalls
        // the processor for longer than the allocation takes.
        let layout = Layout::array::<u8>(capacity).map_err(|_| OutOfMemory::overflow())?;
        let chunk = allocator
            .allocate(layout)
            .map_err(|_| OutOfMemory::from_last_refusal(Some(capacity)))?;
        // SAFETY: The chunk has just been allocated from `allocator` for `capacity` bytes, as
        // invariant 3 requires. The length is 0, and empty text is UTF-8 (invariant 1).
        let bytes =
            unsafe { Vec::from_raw_parts_in(chunk.cast().as_ptr(), 0, capacity, allocator) };
        Ok(Self { bytes })
    }

    /// A copy of `text`, with no spare capacity.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline]
    #[track_caller]
    pub fn from_str_in(text: &str, allocator: A) -> Self {
        or_panic(Self::try_from_str_in(text, allocator))
    }

    /// Like [`from_str_in`](Self::from_str_in), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline(always)]
    pub fn try_from_str_in(text: &str, allocator: A) -> Result<Self, OutOfMemory> {
        let mut string = Self::try_with_capacity_in(text.len(), allocator)?;
        // SAFETY: The new string has capacity for the text, and does not overlap it. A copy of a
        // `str` is UTF-8, which keeps invariant 1.
        unsafe {
            string.bytes.as_mut_ptr().copy_from_nonoverlapping(text.as_ptr(), text.len());
            string.bytes.set_len(text.len());
        }
        Ok(string)
    }

    /// Checks `bytes` and makes them a string, without a copy.
    ///
    /// ```
    /// use memctx::collections::{String, Vec};
    /// use memctx::{Bump, Root, VecExt};
    ///
    /// let cx = Root::new("input", Bump::new());
    /// let mut bytes = Vec::new_in(&cx);
    /// bytes.try_extend_from_slice(b"caf\xC3")?;
    ///
    /// let error = String::from_utf8(bytes).unwrap_err();
    /// assert_eq!(error.utf8_error().valid_up_to(), 3);
    ///
    /// let mut bytes = error.into_bytes();
    /// bytes.try_push(0xA9)?;
    /// assert_eq!(String::from_utf8(bytes).unwrap(), "café");
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the bytes are not UTF-8. The error gives them back.
    #[inline]
    pub fn from_utf8(bytes: Vec<u8, A>) -> Result<Self, FromUtf8Error<A>> {
        match str::from_utf8(&bytes) {
            Ok(_) => Ok(Self { bytes }),
            Err(error) => Err(FromUtf8Error { bytes, error }),
        }
    }

    /// The text.
    #[inline]
    pub fn as_str(&self) -> &str {
        // SAFETY: The bytes are UTF-8 by invariant 1.
        unsafe { str::from_utf8_unchecked(&self.bytes) }
    }

    /// The text, for edits that keep its length.
    #[inline]
    pub fn as_mut_str(&mut self) -> &mut str {
        // SAFETY: The bytes are UTF-8 by invariant 1, and the holder of a `str` must keep them so.
        unsafe { str::from_utf8_unchecked_mut(&mut self.bytes) }
    }

    /// Returns the vector that holds the text, without a copy.
    #[inline]
    pub fn into_bytes(self) -> Vec<u8, A> {
        self.bytes
    }

    /// Leaves the text in the context until that is reset or dropped, and returns a borrow of it.
    ///
    /// The spare capacity stays allocated too, unless [`shrink_to_fit`](Self::shrink_to_fit) comes
    /// first. The allocator is never dropped, so over a [`Shared`](crate::Shared) this leaks the
    /// whole tree.
    ///
    /// ```
    /// use memctx::{Bump, Context, Root, collections::String};
    ///
    /// fn unquote<'a>(cx: &'a Context<Bump>, literal: &str) -> &'a str {
    ///     let mut text = String::from_str_in(literal, cx);
    ///     text.retain(|c| c != '"');
    ///     text.leak()
    /// }
    ///
    /// let cx = Root::new("parser", Bump::new());
    /// assert_eq!(unquote(&cx, "\"pear\""), "pear");
    /// ```
    #[inline]
    pub fn leak<'a>(self) -> &'a mut str
    where
        A: 'a,
    {
        // SAFETY: The bytes are UTF-8 by invariant 1.
        unsafe { str::from_utf8_unchecked_mut(self.bytes.leak()) }
    }

    /// The allocator that the text is in.
    #[inline]
    pub fn allocator(&self) -> &A {
        self.bytes.allocator()
    }

    /// The length that the string can reach without allocating.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Makes room for `additional` more bytes. A string that has to grow at least doubles.
    ///
    /// # Panics
    ///
    /// If the memory is refused, or the size overflows.
    #[inline]
    #[track_caller]
    pub fn reserve(&mut self, additional: usize) {
        or_panic(self.try_reserve(additional));
    }

    /// Like [`reserve`](Self::reserve), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused, or the size overflows.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), OutOfMemory> {
        Ok(self.bytes.try_reserve(additional)?)
    }

    /// Gives the spare capacity back to the allocator.
    ///
    /// # Panics
    ///
    /// If the text has to move and the memory is refused. No account's limit refuses a shrink, but
    /// the system or another kind of allocator can.
    #[track_caller]
    pub fn shrink_to_fit(&mut self) {
        or_panic(self.try_shrink_to_fit());
    }

    /// Like [`shrink_to_fit`](Self::shrink_to_fit), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    pub fn try_shrink_to_fit(&mut self) -> Result<(), OutOfMemory> {
        // The vector's own `shrink_to_fit` aborts on a refusal, so this calls the allocator itself.
        let (len, capacity) = (self.len(), self.capacity());
        if len == capacity {
            return Ok(());
        }
        // SAFETY: The capacity is above the length and so above 0. By invariant 3 the chunk is then
        // this allocator's and fits `old`, which makes both layouts valid. A failed shrink leaves
        // the chunk as it was.
        let shrunk = unsafe {
            let old = Layout::from_size_align_unchecked(capacity, 1);
            let new = Layout::from_size_align_unchecked(len, 1);
            let chunk = NonNull::new_unchecked(self.bytes.as_mut_ptr());
            self.allocator().shrink(chunk, old, new)
        };
        let chunk = shrunk.map_err(|_| OutOfMemory::from_last_refusal(Some(len)))?.cast().as_ptr();
        // SAFETY: The new chunk holds the same `len` bytes and fits their layout, which keeps
        // invariants 1 and 3. The old vector is taken apart and overwritten without being dropped,
        // and nothing in between can panic.
        unsafe {
            let (.., allocator) = ptr::read(&self.bytes).into_raw_parts_with_alloc();
            ptr::write(&mut self.bytes, Vec::from_raw_parts_in(chunk, len, len, allocator));
        }
        Ok(())
    }

    /// Appends a character.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline]
    #[track_caller]
    pub fn push(&mut self, character: char) {
        or_panic(self.try_push(character));
    }

    /// Like [`push`](Self::push), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline]
    pub fn try_push(&mut self, character: char) -> Result<(), OutOfMemory> {
        if character.is_ascii() {
            self.bytes.try_push(character as u8)
        } else {
            self.try_push_str(character.encode_utf8(&mut [0; 4]))
        }
    }

    /// Appends `text`.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline]
    #[track_caller]
    pub fn push_str(&mut self, text: &str) {
        or_panic(self.try_push_str(text));
    }

    /// Like [`push_str`](Self::push_str) and `+=`, but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline]
    pub fn try_push_str(&mut self, text: &str) -> Result<(), OutOfMemory> {
        self.bytes.try_extend_from_slice(text.as_bytes())
    }

    /// Like [`extend`](Extend::extend), but returns the error. The items are `char`s or `&str`s.
    ///
    /// # Errors
    ///
    /// If the memory is refused. The items appended so far are then removed again, though the
    /// string keeps any capacity that it gained for them.
    #[inline]
    pub fn try_extend(
        &mut self,
        items: impl IntoIterator<Item: private::Piece>,
    ) -> Result<(), OutOfMemory> {
        let len = self.len();
        let result = items.into_iter().try_for_each(|item| private::Piece::append_to(item, self));
        result.inspect_err(|_| self.bytes.truncate(len))
    }

    /// Puts a character in front of the one at `index`, or at the end if `index` is the length.
    ///
    /// # Panics
    ///
    /// If the memory is refused, or `index` is past the end or inside a character.
    #[inline]
    #[track_caller]
    pub fn insert(&mut self, index: usize, character: char) {
        or_panic(self.try_insert(index, character));
    }

    /// Like [`insert`](Self::insert), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    ///
    /// # Panics
    ///
    /// If `index` is past the end or inside a character.
    #[inline]
    #[track_caller]
    pub fn try_insert(&mut self, index: usize, character: char) -> Result<(), OutOfMemory> {
        self.try_insert_str(index, character.encode_utf8(&mut [0; 4]))
    }

    /// Puts `text` in front of the character at `index`, or at the end if `index` is the length.
    ///
    /// # Panics
    ///
    /// If the memory is refused, or `index` is past the end or inside a character.
    #[inline]
    #[track_caller]
    pub fn insert_str(&mut self, index: usize, text: &str) {
        or_panic(self.try_insert_str(index, text));
    }

    /// Like [`insert_str`](Self::insert_str), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    ///
    /// # Panics
    ///
    /// If `index` is past the end or inside a character.
    #[inline]
    #[track_caller]
    pub fn try_insert_str(&mut self, index: usize, text: &str) -> Result<(), OutOfMemory> {
        self.try_replace_range(index..index, text)
    }

    /// Puts `text`, of any length, in the place of `range`.
    ///
    /// ```
    /// let cx = memctx::Root::new("query", memctx::AllocSet::new());
    /// let mut query = memctx::collections::String::from_str_in("id = ? AND ok", &cx);
    /// query.replace_range(5..6, "1234");
    /// assert_eq!(query, "id = 1234 AND ok");
    /// ```
    ///
    /// # Panics
    ///
    /// If the memory is refused, or `range` is not a valid slice of the text.
    #[inline]
    #[track_caller]
    pub fn replace_range(&mut self, range: impl RangeBounds<usize>, text: &str) {
        or_panic(self.try_replace_range(range, text));
    }

    /// Like [`replace_range`](Self::replace_range), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    ///
    /// # Panics
    ///
    /// If `range` is not a valid slice of the text.
    #[track_caller]
    pub fn try_replace_range(
        &mut self,
        range: impl RangeBounds<usize>,
        text: &str,
    ) -> Result<(), OutOfMemory> {
        let (old, text) = (self.checked_range(range), text.as_bytes());
        let (tail, new_end) = (old.end..self.len(), old.start + text.len());
        // Lengthening the vector is the only step that can fail, so it comes first. The bytes that
        // it appends are placeholders, which the copies below overwrite.
        self.bytes.try_extend_from_slice(&text[..text.len().saturating_sub(old.len())])?;
        self.bytes.copy_within(tail.clone(), new_end);
        self.bytes[old.start..new_end].copy_from_slice(text);
        self.bytes.truncate(new_end + tail.len());
        Ok(())
    }

    /// Removes and returns the last character, if there is one.
    #[inline]
    pub fn pop(&mut self) -> Option<char> {
        let (index, last) = self.char_indices().next_back()?;
        self.bytes.truncate(index);
        Some(last)
    }

    /// Removes and returns the character that starts at `index`, and moves the later text into its
    /// place.
    ///
    /// # Panics
    ///
    /// If no character starts at `index`.
    #[track_caller]
    pub fn remove(&mut self, index: usize) -> char {
        let Some(removed) = self[index..].chars().next() else {
            panic!("byte {index} is the end of the string, so there is no character to remove")
        };
        self.bytes.drain(index..index + removed.len_utf8());
        removed
    }

    /// Cuts the text to at most `len` bytes, and keeps the capacity.
    ///
    /// # Panics
    ///
    /// If the cut would fall inside a character.
    #[inline]
    #[track_caller]
    pub fn truncate(&mut self, len: usize) {
        if len < self.len() {
            let kept = self.checked_range(..len);
            self.bytes.truncate(kept.end);
        }
    }

    /// Empties the string, and keeps the capacity.
    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Asks `keep` about each character in order, and removes those for which it returns `false`.
    ///
    /// If `keep` panics, the character that it was given and all later ones stay.
    pub fn retain(&mut self, mut keep: impl FnMut(char) -> bool) {
        let mut gap = Gap { bytes: &mut self.bytes, start: 0, end: 0 };
        while let Some(character) = gap.next_character() {
            let width = character.len_utf8();
            if keep(character) {
                if gap.start < gap.end {
                    character.encode_utf8(&mut gap.bytes[gap.start..]);
                }
                gap.start += width;
            }
            gap.end += width;
        }
    }

    /// Moves the text from `index` onwards to a new string in the same allocator.
    ///
    /// # Panics
    ///
    /// If the memory is refused, or `index` is past the end or inside a character.
    #[must_use = "`truncate` drops the tail without copying it"]
    #[track_caller]
    pub fn split_off(&mut self, index: usize) -> Self
    where
        A: Clone,
    {
        or_panic(self.try_split_off(index))
    }

    /// Like [`split_off`](Self::split_off), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    ///
    /// # Panics
    ///
    /// If `index` is past the end or inside a character.
    #[track_caller]
    pub fn try_split_off(&mut self, index: usize) -> Result<Self, OutOfMemory>
    where
        A: Clone,
    {
        let tail = Self::try_from_str_in(&self[index..], self.allocator().clone())?;
        self.bytes.truncate(index);
        Ok(tail)
    }

    /// Like [`clone`](Clone::clone), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    pub fn try_clone(&self) -> Result<Self, OutOfMemory>
    where
        A: Clone,
    {
        Self::try_from_str_in(self, self.allocator().clone())
    }

    /// Turns `range` into byte positions, and panics unless it is a valid slice of the text.
    #[inline]
    #[track_caller]
    fn checked_range(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        // Each bound is read once, since the caller's type could give another answer next time.
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = self[bounds].len();
        let start = match bounds.0 {
            Bound::Unbounded => 0,
            Bound::Included(start) => start,
            Bound::Excluded(before) => before + 1,
        };
        start..start + len
    }
}

mod private {
    use super::{Allocator, OutOfMemory, String};

    /// An item that [`String::try_extend`] accepts.
    pub trait Piece {
        fn append_to(self, string: &mut String<impl Allocator>) -> Result<(), OutOfMemory>;
    }

    impl Piece for char {
        #[inline]
        fn append_to(self, string: &mut String<impl Allocator>) -> Result<(), OutOfMemory> {
            string.try_push(self)
        }
    }

    impl Piece for &str {
        #[inline]
        fn append_to(self, string: &mut String<impl Allocator>) -> Result<(), OutOfMemory> {
            string.try_push_str(self)
        }
    }
}

/// The stale bytes `start..end`, between the characters that `retain` has kept and those that it
/// has yet to visit. Dropping the gap removes these bytes, even if `retain`'s closure panics.
struct Gap<'a, A: Allocator> {
    bytes: &'a mut Vec<u8, A>,
    start: usize,
    end: usize,
}

impl<A: Allocator> Gap<'_, A> {
    #[inline]
    fn next_character(&self) -> Option<char> {
        // SAFETY: The bytes after the gap are UTF-8 by invariant 2.
        unsafe { str::from_utf8_unchecked(&self.bytes[self.end..]) }.chars().next()
    }
}

impl<A: Allocator> Drop for Gap<'_, A> {
    fn drop(&mut self) {
        self.bytes.drain(self.start..self.end);
    }
}

/// The bytes given to [`String::from_utf8`] were not UTF-8.
pub struct FromUtf8Error<A: Allocator> {
    bytes: Vec<u8, A>,
    error: Utf8Error,
}

impl<A: Allocator> FromUtf8Error<A> {
    /// Where the first invalid sequence is. Unlike this error, the result borrows no context.
    pub fn utf8_error(&self) -> Utf8Error {
        self.error
    }

    /// Gives the vector back unchanged.
    pub fn into_bytes(self) -> Vec<u8, A> {
        self.bytes
    }
}

impl<A: Allocator> fmt::Display for FromUtf8Error<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<A: Allocator> fmt::Debug for FromUtf8Error<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromUtf8Error").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<A: Allocator> Error for FromUtf8Error<A> {}
