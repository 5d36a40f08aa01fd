//! `AllocSet`: a free list for each size class, over a bump region.
//!
//! The table of lists takes room in the context's blocks, so it grows with the context:
//!
//! | The context has taken | Its table | Is built |
//! |---|---|---|
//! | Nothing beyond its home block | None | |
//! | Under 4 KiB | The [`COMMON_LISTS`] | At the first free of such a chunk, if the span has room |
//! | More | All the lists | At the first free, in room that was set aside for it |

use std::{alloc::Layout, ops::Range};

use super::{
    Attempt, GRAIN, Kind, Sealed, State, Store, Visit,
    class::{COMMON_LISTS, Class, LISTS, MAX_ALIGN, MAX_CHUNK},
    free_lists::{FreeLists, table_size},
    is_within,
    runway::Runway,
    span::room_for,
};
use crate::account::Denial;

const FULL_TABLE: usize = table_size(LISTS);
/// A context sets room aside for the full table once it has taken this much.
const FULL_TABLE_FROM: usize = 4 << 10;

/// The general-purpose kind: chunks of any size, freed in any order.
///
/// A chunk of up to 16 KiB is rounded up to its size class, by at most an eighth or 7 bytes, and
/// has no header. Once freed it is reused for that class, and its block stays held until a reset.
/// A larger chunk, or one aligned beyond 128, has a block of its own, which freeing it returns.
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
        let wants_short_table = list < COMMON_LISTS && self.runway.taken() > 0;
        // SAFETY: the caller's promise. Either table gets room that nothing else has, and the list
        // of this chunk shows that it is longer than the present one.
        unsafe {
            if let Some(room) = self.lists.room() {
                self.lists.build_table(room, LISTS);
            } else if wants_short_table
                && let Some(room) = self.runway.span.take_from_end(table_size(COMMON_LISTS), GRAIN)
            {
                self.lists.build_table(room, COMMON_LISTS);
            }
            self.lists.push(chunk, list);
        }
    }

    #[inline]
    fn wants_full_table(&self) -> bool {
        self.runway.taken() >= FULL_TABLE_FROM && !self.lists.has_full_table_or_room()
    }

    /// Sets room aside for the full table, if it is time to and `spare` bytes would be left. A
    /// context that has freed anything gets the table at once.
    #[inline]
    fn reserve_full_table(&self, spare: usize) {
        if self.wants_full_table()
            && self.runway.span.room().len() >= FULL_TABLE + spare
            && let Some(room) = self.runway.span.take_from_end(FULL_TABLE, GRAIN)
        {
            // SAFETY: the room has just left the span, and lists that are not in use have no table.
            unsafe {
                match self.lists.is_in_use() {
                    true => self.lists.build_table(room, LISTS),
                    false => self.lists.set_room(Some(room)),
                }
            }
        }
    }

    /// Puts what is left of a span or a chunk on a free list.
    ///
    /// # Safety
    ///
    /// `room` is free, in a held block, and known to nothing else.
    unsafe fn salvage(&self, room: Range<usize>) {
        if let Some(class) = Class::within(room.len()) {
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
        self.reserve_full_table(room);
        // A context that has freed nothing is spared a table, at the cost of this remnant.
        if self.lists.listed() > 0 {
            // SAFETY: the caller's promise.
            unsafe { self.salvage(rest) };
        }
    }
}

// SAFETY: a chunk is cut from the span or taken from a list, and goes on a list only when free.
unsafe impl State for AllocSetState {
    type Settings = AllocSet;
    const NAME: &'static str = "AllocSet";
    const PUT_RELEASES: bool = false;

    #[inline]
    fn new(_: AllocSet, store: &Store) -> Self {
        Self { lists: FreeLists::default(), runway: Runway::new(store) }
    }

    #[inline(always)]
    fn suits(&self, layout: Layout) -> bool {
        is_within(layout, MAX_CHUNK, MAX_ALIGN)
    }

    #[inline(always)]
    unsafe fn take(&self, layout: Layout) -> Option<usize> {
        let Class { list, size, align } = Class::of(layout);
        self.lists.pop(list).or_else(|| self.runway.span.take(size, align))
    }

    #[inline(always)]
    fn search(&self, layout: Layout) -> Option<usize> {
        self.lists.take_waiting(Class::of(layout).list)
    }

    unsafe fn refill<'s>(
        &self,
        store: &'s Store,
        layout: Layout,
        attempt: &Attempt,
    ) -> Result<usize, Denial<'s>> {
        let Class { size, align, .. } = Class::of(layout);
        let room = room_for(size, align);
        loop {
            if let Some(chunk) = self.runway.span.take(size, align) {
                return Ok(chunk);
            }
            let table = if self.wants_full_table() { FULL_TABLE } else { 0 };
            let rest = self.runway.extend(store, room + table, attempt)?;
            // SAFETY: the span has moved on from it.
            unsafe { self.settle_span(room, rest) };
        }
    }

    fn cut_up_free_chunk(&self, layout: Layout) -> bool {
        let Class { size, align, .. } = Class::of(layout);
        let room = room_for(size, align);
        let chunk = (0..self.lists.listed())
            .rev()
            .map(Class::of_list)
            .filter(|class| class.size >= room)
            .find_map(|class| self.lists.pop(class.list).map(|at| at..at + class.size));
        let Some(chunk) = chunk else { return false };
        // SAFETY: the span moves on from what it had left.
        unsafe { self.settle_span(room, self.runway.span.replace(chunk)) };
        true
    }

    #[inline(always)]
    unsafe fn put(&self, _: &Store, chunk: usize, layout: Layout) {
        // SAFETY: the caller's promise; the chunk was taken or resized for this list.
        unsafe { self.put_on_list(chunk, Class::of(layout).list) }
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let (old, new) = (Class::of(old), Class::of(new));
        if old.list == new.list {
            return true;
        }
        // A free chunk of the new class is used first. Otherwise a loop that allocates, resizes and
        // frees would fill that class's list without ever drawing on it.
        if self.lists.has(new.list) || chunk & (new.align - 1) != 0 {
            return false;
        }
        if self.runway.span.resize_last(chunk, old.size, new.size) {
            return true;
        }
        // A shrink cannot be refused, so it should not need a block.
        if new.size <= old.size {
            // SAFETY: the chunk no longer includes its tail.
            unsafe { self.salvage(chunk + new.size..chunk + old.size) };
        }
        new.size <= old.size
    }

    fn shed(&self, store: &Store) {
        // With no table, no span was ever made of a free chunk, and the table's room is unused.
        if self.lists.listed() > 0 {
            return;
        }
        let room = self.runway.span.room();
        if self.lists.room() == Some(room.end) {
            self.runway.span.replace(room.start..room.end + FULL_TABLE);
        }
        if self.runway.is_untouched() {
            // SAFETY: there is no table. No chunk was ever cut from the block, so none in it waits.
            unsafe {
                self.lists.set_room(None);
                self.runway.shed(store);
            }
        } else {
            self.runway.span.replace(room);
        }
    }

    #[inline]
    unsafe fn reset(&self, store: &Store, owed: usize) {
        self.lists.clear();
        // SAFETY: the caller's promise.
        unsafe { self.runway.reset(store, owed) };
        self.reserve_full_table(0);
    }

    fn visit_free(&self, _: &Store, visit: Visit<'_>) -> usize {
        visit(self.runway.span.room().start, self.runway.span.room().len());
        self.lists.visit(visit)
    }
}
