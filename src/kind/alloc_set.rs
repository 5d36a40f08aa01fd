//! `AllocSet`: a free list for each size class, over a bump region.
//!
//! The table of lists takes room in the context's blocks, so it grows with the context:
//!
//! | The context has taken | Its table | Is built |
//! |---|---|---|
//! | Under 4 KiB | *Short*: some of the [`COMMON_LISTS`] | At a free, if the span has room |
//! | More | The [`NARROW_LISTS`] | In room set aside from a new block, once anything is freed |
//! | More | All the lists | At the first request for a wide chunk |
//!
//! A short table only borrows the end of the span. It is given up before a new block is taken, so
//! it never makes a context hold more.

use std::{alloc::Layout, ops::Range};

use super::{
    BlockAttempt, BlockStore, GRAIN, Kind, KindState, Sealed, Visit,
    class::{COMMON_LISTS, LISTS, MAX_ALIGN, MAX_CHUNK, NARROW_LISTS, SizeClass},
    free_lists::{FreeLists, table_size},
    is_within,
    runway::Runway,
    span::room_for,
};
use crate::account::Denial;

const NARROW_TABLE: usize = table_size(NARROW_LISTS);
/// A context that has taken this much has too many chunks to search, and so needs a table for them.
const TABLE_FROM: usize = 4 << 10;
const SHORT_TABLE_DIVISOR: usize = 2;

/// The general-purpose kind: chunks of any size, freed in any order.
///
/// A chunk of up to 16 KiB is rounded up to its size class, by at most an eighth or 7 bytes, and
/// has no header. One that is aligned beyond 16 is first rounded up to its alignment. Once freed a
/// chunk is reused for its class, and its block stays held until a reset. A larger chunk, or one
/// aligned beyond 128, has a block of its own, which freeing it returns.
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
    lists: FreeLists,
    runway: Runway,
}

impl AllocSetState {
    /// Frees a chunk whose list is not in the table, and builds a table if one is due.
    ///
    /// # Safety
    ///
    /// `chunk` is free, is on no list, and has the class of `list`.
    #[cold]
    #[inline(never)]
    unsafe fn put_unlisted(&self, chunk: usize, list: usize) {
        // A short table takes up to half of the span, so that it seldom has to be built again. Its
        // lists are an even number, which keeps the span's end aligned on any target.
        let span = &self.runway.span;
        let affordable = COMMON_LISTS.min(span.room().len() / SHORT_TABLE_DIVISOR / table_size(1));
        let lists = affordable.max(list + 1).next_multiple_of(2);
        // SAFETY: the caller's promise. Either table gets room that nothing else has, and the list
        // of this chunk shows that it is longer than the present one.
        unsafe {
            if let Some(room) = self.lists.reserved_room() {
                self.lists.build_table(room, NARROW_LISTS);
            } else if lists <= COMMON_LISTS && span.room().len() >= table_size(lists) {
                self.give_up_short_table();
                if let Some(room) = span.cut_from_end(table_size(lists), GRAIN) {
                    self.lists.build_table(room, lists);
                }
            }
            self.lists.push(chunk, list);
        }
    }

    /// Joins a short table to the span again, if it lies at the span's end.
    #[inline]
    fn give_up_short_table(&self) -> bool {
        let room = self.runway.span.room();
        let regained = self.lists.remove_short_table_at(room.end);
        regained.map(|bytes| self.runway.span.replace(room.start..room.end + bytes)).is_some()
    }

    #[inline]
    fn wants_narrow_table(&self) -> bool {
        self.runway.taken() >= TABLE_FROM && !self.lists.has_narrow_table_or_room()
    }

    /// Sets room aside for the narrow table, if it is time to and `spare` bytes would be left. A
    /// context that has freed anything gets the table at once.
    #[inline]
    fn reserve_narrow_table(&self, spare: usize) {
        if self.wants_narrow_table()
            && self.runway.span.room().len() >= NARROW_TABLE + spare
            && let Some(room) = self.runway.span.cut_from_end(NARROW_TABLE, GRAIN)
        {
            // SAFETY: the room has just left the span, and lists that are not in use have no table.
            unsafe {
                match self.lists.is_in_use() {
                    true => self.lists.build_table(room, NARROW_LISTS),
                    false => self.lists.set_reserved_room(Some(room)),
                }
            }
        }
    }

    /// Whether a chunk of `class` must not be made until the table has the wide lists.
    #[inline(always)]
    fn needs_wide_table(&self, class: SizeClass) -> bool {
        class.is_wide() && self.lists.table_len() < LISTS && self.runway.taken() >= TABLE_FROM
    }

    #[cold]
    fn build_wide_table<'s>(
        &self,
        store: &'s BlockStore,
        attempt: &BlockAttempt,
    ) -> Result<(), Denial<'s>> {
        while self.lists.table_len() < LISTS {
            // SAFETY: each table is longer than the last, and gets room that nothing else has. The
            // span has moved on from `rest`.
            unsafe {
                if let Some(room) = self.lists.reserved_room() {
                    self.lists.build_table(room, NARROW_LISTS);
                } else if let Some(room) = self.runway.span.cut_from_end(table_size(LISTS), GRAIN) {
                    self.lists.build_table(room, LISTS);
                } else {
                    let rest = self.runway.extend(store, table_size(LISTS), attempt)?;
                    self.salvage(rest);
                }
            }
        }
        Ok(())
    }

    /// Puts what is left of a span or a chunk on a free list.
    ///
    /// # Safety
    ///
    /// `room` is free, in a held block, and known to nothing else.
    unsafe fn salvage(&self, room: Range<usize>) {
        if let Some(class) = SizeClass::within(room.len()) {
            // SAFETY: the caller's promise, and the class fits.
            unsafe { self.put_on_list(room.start, class.list) };
        }
    }

    /// # Safety
    ///
    /// As for [`Self::put_unlisted`].
    #[inline(always)]
    unsafe fn put_on_list(&self, chunk: usize, list: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.lists.try_push(chunk, list) {
                self.put_unlisted(chunk, list);
            }
        }
    }

    /// Follows a move of the span to where it has `room` bytes, which left `rest` of the old one.
    ///
    /// # Safety
    ///
    /// As for [`Self::salvage`].
    unsafe fn settle_span(&self, room: usize, rest: Range<usize>) {
        self.reserve_narrow_table(room);
        // A context that has freed nothing is spared a table, at the cost of this remnant.
        if self.lists.table_len() > 0 {
            // SAFETY: the caller's promise.
            unsafe { self.salvage(rest) };
        }
    }
}

// SAFETY: a chunk is cut from the span or taken from a list, and goes on a list only when free.
unsafe impl KindState for AllocSetState {
    type Settings = AllocSet;
    const NAME: &'static str = "AllocSet";
    const PUT_RELEASES: bool = false;

    #[inline]
    fn new(_: AllocSet, store: &BlockStore) -> Self {
        Self { lists: FreeLists::default(), runway: Runway::new(store) }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, MAX_CHUNK, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn try_allocate(&self, layout: Layout) -> Option<usize> {
        let class = SizeClass::of(layout);
        match self.lists.pop(class.list) {
            None if !self.needs_wide_table(class) => self.runway.span.cut(class.size, class.align),
            chunk => chunk,
        }
    }

    #[inline(always)]
    fn search(&self, layout: Layout) -> Option<usize> {
        let wanted = SizeClass::of(layout).list;
        self.lists.take_waiting(|list| list == wanted).map(|(chunk, _)| chunk)
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s BlockStore,
        layout: Layout,
        attempt: &BlockAttempt,
    ) -> Result<usize, Denial<'s>> {
        let class = SizeClass::of(layout);
        if self.needs_wide_table(class) {
            self.build_wide_table(store, attempt)?;
        }
        let room = room_for(class.size, class.align);
        loop {
            if let Some(chunk) = self.runway.span.cut(class.size, class.align) {
                return Ok(chunk);
            }
            if self.give_up_short_table() {
                continue;
            }
            let table = if self.wants_narrow_table() { NARROW_TABLE } else { 0 };
            let rest = self.runway.extend(store, room + table, attempt)?;
            // SAFETY: the span has moved on from it.
            unsafe { self.settle_span(room, rest) };
        }
    }

    fn cut_up_free_chunk(&self, layout: Layout) -> bool {
        let class = SizeClass::of(layout);
        // The span must serve all that `refill` wants, or the same chunk would be cut up for ever.
        let table = if self.needs_wide_table(class) { table_size(LISTS) } else { 0 };
        let room = room_for(class.size, class.align) + table;
        let Some(chunk) = self.lists.take_at_least(room) else { return false };
        // SAFETY: the span moves on from what it had left.
        unsafe { self.settle_span(room, self.runway.span.replace(chunk)) };
        true
    }

    #[inline(always)]
    unsafe fn put(&self, _: &BlockStore, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise; the chunk was taken or resized for this list.
        unsafe { self.put_on_list(chunk, SizeClass::of(layout).list) }
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let (old, new) = (SizeClass::of(old), SizeClass::of(new));
        if old.list == new.list {
            return true;
        }
        // A free chunk of the new class is used first. Otherwise a loop that allocates, resizes and
        // frees would fill that class's list without ever drawing on it.
        if self.lists.has(new.list) || self.needs_wide_table(new) || chunk & (new.align - 1) != 0 {
            return false;
        }
        if self.runway.span.resize_last(chunk, old.size, new.size) {
            return true;
        }
        // A shrink cannot be refused, so it stays in place and needs no block. Only one to a class
        // of a larger alignment has had to move, above.
        if new.size <= old.size {
            // SAFETY: the chunk no longer includes its tail.
            unsafe { self.salvage(chunk + new.size..chunk + old.size) };
        }
        new.size <= old.size
    }

    fn shed(&self, store: &BlockStore) {
        // A table shows that the context has been used. Room that is set aside for one does not.
        if self.lists.table_len() > 0 {
            return;
        }
        let room = self.runway.span.room();
        if self.lists.reserved_room() == Some(room.end) {
            self.runway.span.replace(room.start..room.end + NARROW_TABLE);
        }
        if self.runway.is_untouched() {
            // SAFETY: there is no table. The span is all of the block, so no chunk in it waits.
            unsafe {
                self.lists.set_reserved_room(None);
                self.runway.shed(store);
            }
        } else {
            self.runway.span.replace(room);
        }
    }

    #[inline]
    unsafe fn reset(&self, store: &BlockStore, owed: usize) {
        self.lists.clear();
        // SAFETY: the caller's promise.
        unsafe { self.runway.reset(store, owed) };
        self.reserve_narrow_table(0);
    }

    fn visit_free(&self, _: &BlockStore, visit: Visit<'_>) -> usize {
        visit(self.runway.span.room().start, self.runway.span.room().len());
        self.lists.visit(visit)
    }
}
