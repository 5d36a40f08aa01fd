//! `AllocSet`: a free list for each size class, over a bump region.
//!
//! An allocation pops the free list of its size class, or else is cut from the span. A free pushes
//! the chunk on that list. `class` defines the classes, and which of them are *narrow* or *wide*.
//!
//! The heads of the lists are in a *table*. The table takes room in the context's blocks, so it
//! starts small and grows with the context:
//!
//! | Blocks taken | Lists in the table | When the table is built |
//! |---|---|---|
//! | Under 4 KiB | *Short*: some of the [`COMMON_LISTS`] | At a free, if the span has room |
//! | More | The [`NARROW_LISTS`] | In room set aside from a new block, once anything is freed |
//! | More | All the lists | At the first request for a wide chunk |
//!
//! A short table only borrows the end of the span. That room goes back to the span before a new
//! block is taken, so a short table never makes a context hold more.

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
/// Once a context has taken this many bytes of blocks, every class that it uses gets a place in the
/// table. A lower value spends room on a table in smaller contexts. A higher one lengthens the
/// linear search of the chunks whose list is not in the table.
const TABLE_FROM: usize = 4 << 10;
/// A short table takes the span's length divided by this, or more if the chunk being freed needs a
/// later list. A longer table is rebuilt less often, but the span runs out sooner.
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
        // The number of lists is even, which keeps the span's end a multiple of `GRAIN` on 32-bit
        // targets too.
        let span = &self.runway.span;
        let affordable = COMMON_LISTS.min(span.room().len() / SHORT_TABLE_DIVISOR / table_size(1));
        let lists = affordable.max(list + 1).next_multiple_of(2);
        // SAFETY: the caller guarantees that `chunk` is free, on no list and of this class. Each
        // new table gets room that was reserved for it or has just left the span. It is longer than
        // the present table, since it includes `list` or the present one is empty.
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

    /// Gives the room of a short table back to the span, if the table lies at the span's end.
    /// Returns whether it did.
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

    /// Reserves room for the narrow table, if the table is due and the span would still have
    /// `keep_free` bytes. If the context has freed anything, the table is built at once.
    #[inline]
    fn reserve_narrow_table(&self, keep_free: usize) {
        if self.wants_narrow_table()
            && self.runway.span.room().len() >= NARROW_TABLE + keep_free
            && let Some(room) = self.runway.span.cut_from_end(NARROW_TABLE, GRAIN)
        {
            // SAFETY: the room has just left the span, so nothing else uses it.
            // `wants_narrow_table` showed that any present table is shorter, and lists that are not
            // in use have no table.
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

    /// Grows the table to all the lists, taking a block if the span is too short. Room that is
    /// reserved for the narrow table is first made into that table, so that it later becomes a free
    /// chunk.
    #[cold]
    fn build_wide_table<'s>(
        &self,
        store: &'s BlockStore,
        attempt: &BlockAttempt,
    ) -> Result<(), Denial<'s>> {
        while self.lists.table_len() < LISTS {
            // SAFETY: each table is longer than the last, and gets room that was reserved for it or
            // has just left the span. `rest` is no longer part of the span, so nothing else refers
            // to it.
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

    /// Frees a remnant of a span or of a chunk, as a chunk of the largest class that fits in it.
    ///
    /// # Safety
    ///
    /// `room` is free, in a held block, and known to nothing else.
    unsafe fn salvage(&self, room: Range<usize>) {
        if let Some(class) = SizeClass::within(room.len()) {
            // SAFETY: the caller guarantees that `room` is free and unshared. The class fits in it,
            // and needs only the alignment that invariant 3 of `kind` gives.
            unsafe { self.put_on_list(room.start, class.list) };
        }
    }

    /// # Safety
    ///
    /// As for [`Self::put_unlisted`].
    #[inline(always)]
    unsafe fn put_on_list(&self, chunk: usize, list: usize) {
        // SAFETY: the caller guarantees that `chunk` is free, on no list and of this class.
        unsafe {
            if !self.lists.try_push(chunk, list) {
                self.put_unlisted(chunk, list);
            }
        }
    }

    /// Finishes moving the span to new room. Reserves the narrow table if that leaves `room` bytes
    /// for the pending request, and salvages `rest`, the remnant of the old span.
    ///
    /// # Safety
    ///
    /// `rest` is free, in a held block, and known to nothing else.
    unsafe fn settle_span(&self, room: usize, rest: Range<usize>) {
        self.reserve_narrow_table(room);
        // Salvaging could build a table. A context that has no table yet loses the remnant instead.
        if self.lists.table_len() > 0 {
            // SAFETY: the caller guarantees that `rest` is free, held and unshared.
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
            // SAFETY: `rest` has just left the span, so it is free and nothing else refers to it.
            unsafe { self.settle_span(room, rest) };
        }
    }

    fn cut_up_free_chunk(&self, layout: Layout) -> bool {
        let class = SizeClass::of(layout);
        // The new span must serve the table as well as the chunk. Otherwise `refill` would fail
        // again, and the same free chunk would be cut up for ever.
        let table = if self.needs_wide_table(class) { table_size(LISTS) } else { 0 };
        let room = room_for(class.size, class.align) + table;
        let Some(chunk) = self.lists.take_at_least(room) else { return false };
        // SAFETY: `replace` returns the old span's room, which is free and now unshared.
        unsafe { self.settle_span(room, self.runway.span.replace(chunk)) };
        true
    }

    #[inline(always)]
    unsafe fn put(&self, _: &BlockStore, chunk: usize, layout: Layout) {
        // SAFETY: the caller guarantees that `chunk` is not used again and has `layout`. By
        // invariant 1 of `kind`, it was allocated or resized for this class.
        unsafe { self.put_on_list(chunk, SizeClass::of(layout).list) }
    }

    #[inline]
    unsafe fn resize(&self, chunk: usize, old: Layout, new: Layout) -> bool {
        let (old, new) = (SizeClass::of(old), SizeClass::of(new));
        if old.list == new.list {
            return true;
        }
        // If the new class has a free chunk, the caller must move to that one. Otherwise a loop
        // that allocates, resizes and frees would fill that class's list and never draw on it.
        if self.lists.has(new.list) || self.needs_wide_table(new) || chunk & (new.align - 1) != 0 {
            return false;
        }
        if self.runway.span.resize_last(chunk, old.size, new.size) {
            return true;
        }
        // A shrink must not be refused, so it stays in place, where it needs no block. The checks
        // above make it move only to use a free chunk, or for the sake of the new class's
        // alignment.
        if new.size <= old.size {
            // SAFETY: the caller guarantees that `chunk` is live, so its block is held. The tail
            // has just stopped being part of the chunk.
            unsafe { self.salvage(chunk + new.size..chunk + old.size) };
        }
        new.size <= old.size
    }

    fn shed(&self, store: &BlockStore) {
        // Only a block that is wholly unused can go. A table shows that the block has been used.
        // Room that is merely reserved for a table does not, so it rejoins the span for the test.
        if self.lists.table_len() > 0 {
            return;
        }
        let room = self.runway.span.room();
        if self.lists.reserved_room() == Some(room.end) {
            self.runway.span.replace(room.start..room.end + NARROW_TABLE);
        }
        if self.runway.is_untouched() {
            // SAFETY: there is no table, as tested above. The span is the whole block, so no
            // waiting chunk lies in the block.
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
        // SAFETY: the caller guarantees that no chunk is used again and that nothing else allocates
        // meanwhile. The lists have just forgotten their chunks.
        unsafe { self.runway.reset(store, owed) };
        self.reserve_narrow_table(0);
    }

    fn visit_free(&self, _: &BlockStore, visit: Visit<'_>) -> usize {
        visit(self.runway.span.room().start, self.runway.span.room().len());
        self.lists.visit(visit)
    }
}
