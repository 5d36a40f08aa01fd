//! `AllocSet`: a free list for each size class, over a bump region.
//!
//! The table of lists is larger than a small context, so it is built at the first free after the
//! context has grown enough to set room aside for it. Until then, freed chunks wait on one list.
//!
//! # Invariants
//!
//! 1. `table` is the address of [`NO_LISTS`], which is never written, or of [`LISTS`] words in a
//!    held block. Each is 0 or a free chunk of that list, whose first word is the next.
//! 2. A chunk on list `n` is as long as class `n % CLASSES`, and 16-aligned if `n >= CLASSES`.
//! 3. `waiting` is 0 or a free chunk. Its first word is the next; its second is its list, unless
//!    it is too short for that, in which case the first word also carries the list in its low bits.
//! 4. `table_room` is 0 or room for the table, in a held block, that nothing else uses.

use std::{alloc::Layout, cell::Cell, hint, ops::Range};

use super::{
    Attempt, GRAIN, Kind, Sealed, State, Store, Visit,
    class::{self, CLASSES, MAX_CHUNK},
    is_within,
    runway::Runway,
    span::room_for,
};
use crate::{account::Denial, raw, sanitizer};

/// hashbrown's alignment. Its chunks have lists of their own, so that others need no padding.
const MAX_ALIGN: usize = 16;
const LISTS: usize = 2 * CLASSES;
const WORD: usize = size_of::<usize>();
const TABLE: usize = LISTS * WORD;
/// A context sets room aside for the table once it has taken this much.
const TABLE_FROM: usize = 4 << 10;

static NO_LISTS: [usize; LISTS] = [0; LISTS];

/// The general-purpose kind: chunks of any size, freed in any order.
///
/// A chunk of up to 16 KiB is rounded up to its size class, by at most an eighth or 7 bytes, and
/// has no header. Once freed it is reused for that class, and its block stays held until a reset.
/// A larger chunk, or one aligned beyond 16, has a block of its own, which freeing it returns.
///
/// ```
/// use memctx::{AllocSet, Root};
///
/// let cx = Root::new("words", AllocSet::new());
/// let mut counts = hashbrown::HashMap::new_in(&cx);
/// for word in "to be or not to be".split(' ') {
///     *counts.entry(word).or_insert(0) += 1;
/// }
/// assert_eq!(counts["be"], 2);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AllocSet {}

impl AllocSet {
    /// The settings of an `AllocSet` context.
    pub const fn new() -> Self {
        Self {}
    }
}

impl Kind for AllocSet {}

impl Sealed for AllocSet {
    type __State = AllocSetState;
}

#[repr(C)]
#[allow(missing_debug_implementations)]
pub struct AllocSetState {
    table: Cell<usize>,
    runway: Runway,
    waiting: Cell<usize>,
    table_room: Cell<usize>,
}

#[inline(always)]
fn no_lists() -> usize {
    NO_LISTS.as_ptr().expose_provenance()
}

/// The list, and the rounded size, for a layout that suits.
#[inline(always)]
fn classify(layout: Layout) -> (usize, usize) {
    let class = class::of(layout.size());
    // SAFETY: `class::of` returns only classes, as its test shows for every size.
    unsafe { hint::assert_unchecked(class < CLASSES) };
    (if layout.align() <= GRAIN { class } else { class + CLASSES }, class::size(class))
}

fn chunk_size(list: usize) -> usize {
    class::size(list % CLASSES)
}

impl AllocSetState {
    #[inline(always)]
    fn has_table(&self) -> bool {
        self.table.get() != no_lists()
    }

    /// `list` is below [`LISTS`].
    #[inline(always)]
    fn head(&self, list: usize) -> usize {
        debug_assert!(list < LISTS);
        // SAFETY: invariant 1.
        unsafe { raw::pointer(self.table.get() + list * WORD).read() }
    }

    /// # Safety
    ///
    /// The table exists, and `chunk` keeps invariants 1 and 2 for `list`.
    #[inline(always)]
    unsafe fn set_head(&self, list: usize, chunk: usize) {
        // SAFETY: invariant 1 and the caller's promise.
        unsafe { raw::pointer(self.table.get() + list * WORD).write(chunk) }
    }

    #[inline(always)]
    fn pop(&self, list: usize) -> Option<usize> {
        let chunk = Some(self.head(list)).filter(|&chunk| chunk != 0)?;
        // SAFETY: invariant 1: only a real table has a chunk on a list.
        unsafe { self.set_head(list, raw::read_word(chunk)) };
        Some(chunk)
    }

    /// # Safety
    ///
    /// `chunk` is free, on no list, and fits `list` as invariant 2 says.
    #[inline(always)]
    unsafe fn push(&self, chunk: usize, list: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.has_table() {
                raw::write_word(chunk, self.head(list));
                self.set_head(list, chunk);
            } else {
                self.push_without_table(chunk, list);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::push`].
    #[cold]
    unsafe fn push_without_table(&self, chunk: usize, list: usize) {
        let next = self.waiting.replace(chunk);
        // SAFETY: the caller's promise. A chunk beyond the first class holds two words.
        unsafe {
            if list.is_multiple_of(CLASSES) {
                raw::write_word(chunk, next | (1 + list / CLASSES));
            } else {
                raw::write_word(chunk, next);
                raw::write_word(chunk + WORD, list);
            }
        }
        self.build_table();
    }

    /// The list of a waiting chunk, and the chunk after it.
    ///
    /// # Safety
    ///
    /// `chunk` is waiting.
    unsafe fn read_waiting(chunk: usize) -> (usize, usize) {
        // SAFETY: invariant 3.
        unsafe {
            let word = raw::read_word(chunk);
            match word % GRAIN {
                0 => (raw::read_word(chunk + WORD), word),
                tag => ((tag - 1) * CLASSES, word - tag),
            }
        }
    }

    /// Builds the table, if there is room for it and a chunk waits, and moves the waiting to it.
    fn build_table(&self) {
        let table = self.table_room.get();
        if table == 0 || self.waiting.get() == 0 {
            return;
        }
        sanitizer::unpoison(table, TABLE);
        // SAFETY: invariant 4.
        unsafe { raw::pointer::<u8>(table).write_bytes(0, TABLE) };
        self.table.set(table);
        let mut chunk = self.waiting.take();
        while chunk != 0 {
            // SAFETY: the chunk was waiting, so it is free and fits its list.
            unsafe {
                let (list, next) = Self::read_waiting(chunk);
                self.push(chunk, list);
                chunk = next;
            }
        }
    }

    /// The first waiting chunk of `list`, between the chunk before it, or 0, and the chunk after it.
    /// Few wait, as the context is small.
    fn find_waiting(&self, list: usize) -> Option<[usize; 3]> {
        let (mut before, mut chunk) = (0, self.waiting.get());
        while chunk != 0 {
            // SAFETY: invariant 3.
            let (found, next) = unsafe { Self::read_waiting(chunk) };
            if found == list {
                return Some([before, chunk, next]);
            }
            (before, chunk) = (chunk, next);
        }
        None
    }

    fn take_waiting(&self, list: usize) -> Option<usize> {
        let [before, chunk, next] = self.find_waiting(list)?;
        match before {
            0 => self.waiting.set(next),
            // SAFETY: invariant 3, which this keeps.
            _ => unsafe { raw::write_word(before, next | (raw::read_word(before) % GRAIN)) },
        }
        Some(chunk)
    }

    /// Sets room aside for the table, if it is time to and `spare` bytes would be left.
    #[inline]
    fn reserve_table(&self, spare: usize) {
        if self.runway.taken() >= TABLE_FROM && self.table_room.get() == 0 {
            let room = self.runway.span.room();
            if room.len() >= TABLE + spare {
                self.table_room.set(room.end - TABLE);
                self.runway.span.replace(room.start..room.end - TABLE);
                self.build_table();
            }
        }
    }

    /// Puts what is left of a span on a free list.
    ///
    /// # Safety
    ///
    /// `room` is free, in a held block, and known to nothing else.
    unsafe fn salvage(&self, room: Range<usize>) {
        if let Some(class) = class::within(room.len()) {
            // SAFETY: the caller's promise, and the class fits.
            unsafe { self.push(room.start, class) };
        }
    }

    /// Follows a move of the span to where it has `room` bytes, which left `rest` of the old one.
    ///
    /// # Safety
    ///
    /// As for [`Self::salvage`].
    unsafe fn settle_span(&self, room: usize, rest: Range<usize>) {
        self.reserve_table(room);
        // A context that has freed nothing is spared the table, at the cost of this remnant.
        if self.has_table() {
            // SAFETY: the caller's promise.
            unsafe { self.salvage(rest) };
        }
    }
}

// SAFETY: a chunk is cut from the span or popped from a list, and goes on a list only when free.
unsafe impl State for AllocSetState {
    type Settings = AllocSet;
    const NAME: &'static str = "AllocSet";
    const PUT_RELEASES: bool = false;

    #[inline]
    fn new(_: AllocSet, store: &Store) -> Self {
        Self {
            table: Cell::new(no_lists()),
            runway: Runway::new(store),
            waiting: Cell::new(0),
            table_room: Cell::new(0),
        }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, MAX_CHUNK, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn take(&self, layout: Layout) -> Option<usize> {
        let (list, size) = classify(layout);
        self.pop(list).or_else(|| self.runway.span.take(size, layout.align()))
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s Store,
        layout: Layout,
        attempt: &Attempt,
    ) -> Result<usize, Denial<'s>> {
        let (list, size) = classify(layout);
        if let Some(chunk) = self.take_waiting(list) {
            return Ok(chunk);
        }
        let room = room_for(size, layout.align());
        loop {
            if let Some(chunk) = self.runway.span.take(size, layout.align()) {
                return Ok(chunk);
            }
            let wants_table = self.table_room.get() == 0 && self.runway.taken() >= TABLE_FROM;
            let rest =
                self.runway.extend(store, room + usize::from(wants_table) * TABLE, attempt)?;
            // SAFETY: the span has moved on from it.
            unsafe { self.settle_span(room, rest) };
        }
    }

    fn cut_up_free_chunk(&self, layout: Layout) -> bool {
        let room = room_for(classify(layout).1, layout.align());
        let mut large_enough = (0..LISTS).rev().filter(|&list| chunk_size(list) >= room);
        let chunk =
            large_enough.find_map(|list| self.pop(list).map(|at| at..at + chunk_size(list)));
        let Some(chunk) = chunk else { return false };
        // SAFETY: the span moves on from what it had left.
        unsafe { self.settle_span(room, self.runway.span.replace(chunk)) };
        true
    }

    #[inline(always)]
    unsafe fn put(&self, _: &Store, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise; the chunk was taken or resized for this list.
        unsafe { self.push(chunk, classify(layout).0) }
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let ((old_list, old_size), (new_list, new_size)) = (classify(old), classify(new));
        if old_list == new_list {
            return true;
        }
        // A free chunk of the new class is used first. Otherwise a loop that allocates, resizes and
        // frees would fill that class's list without ever drawing on it.
        if self.head(new_list) != 0 || self.find_waiting(new_list).is_some() {
            return false;
        }
        if self.runway.span.resize_last(chunk, old_size, new_size) {
            return true;
        }
        // A shrink cannot be refused, so it must not need a block.
        if new_size <= old_size {
            // SAFETY: the chunk no longer includes its tail.
            unsafe { self.salvage(chunk + new_size..chunk + old_size) };
        }
        new_size <= old_size
    }

    fn shed(&self, store: &Store) {
        // With no table, no span was ever made of a free chunk, and the table's room is unused.
        if self.has_table() {
            return;
        }
        let (room, table) = (self.runway.span.room(), self.table_room.get());
        if table == room.end {
            self.runway.span.replace(room.start..room.end + TABLE * usize::from(table != 0));
        }
        if self.runway.is_untouched() {
            self.table_room.set(0);
            // SAFETY: no chunk was ever cut from the block, so none in it is waiting.
            unsafe { self.runway.shed(store) };
        } else {
            self.runway.span.replace(room);
        }
    }

    #[inline]
    unsafe fn reset(&self, store: &Store, owed: usize) {
        self.table.set(no_lists());
        self.waiting.set(0);
        self.table_room.set(0);
        // SAFETY: the caller's promise.
        unsafe { self.runway.reset(store, owed) };
        self.reserve_table(0);
    }

    fn visit_free(&self, _: &Store, visit: Visit<'_>) -> usize {
        visit(self.runway.span.room().start, self.runway.span.room().len());
        for list in 0..LISTS {
            let mut chunk = self.head(list);
            while chunk != 0 {
                visit(chunk, chunk_size(list));
                // SAFETY: invariant 1.
                chunk = unsafe { raw::read_word(chunk) };
            }
        }
        let (mut chunk, mut beyond_links) = (self.waiting.get(), 0);
        while chunk != 0 {
            visit(chunk, GRAIN);
            // SAFETY: invariant 3.
            let (list, next) = unsafe { Self::read_waiting(chunk) };
            beyond_links += chunk_size(list) - GRAIN;
            chunk = next;
        }
        beyond_links
    }
}
