//! The free chunks of an `AllocSet`, on a list for each class.
//!
//! A *table* is an array of the heads of the first `table_len` lists. A table of all the lists is
//! larger than a small context, so there may be a short table, or none. A chunk whose list is not
//! in the table *waits* on one list that all such chunks share. The waiting list is searched
//! linearly, but only a small context has one.
//!
//! # Invariants
//!
//! 1. `table` is the address of `table_len` words in a held block. Each word is 0 or the address of
//!    a free chunk of that list. A free chunk's first word is the next chunk, or 0.
//! 2. A chunk of a list has the size and alignment of that list's [`SizeClass`].
//! 3. `waiting` is 0 or a free chunk whose list is not in the table. The chunk's first word is the
//!    next waiting chunk, and its second word is the number of its list. A chunk of only [`GRAIN`]
//!    bytes may have no second word. The low bits of its first word then say which of the two
//!    [`SHORTEST_LISTS`] it belongs to.
//! 4. While `table_len` is 0, `table` is 0 or *reserved room*: unused room for a table of the
//!    narrow lists.

use std::{cell::Cell, ops::Range};

use super::{
    GRAIN, Visit,
    class::{COMMON_LISTS, LISTS, NARROW_LISTS, SHORTEST_LISTS, SizeClass},
};
use crate::raw;

const WORD: usize = size_of::<usize>();

/// The bytes of a table with the heads of `lists` lists.
pub(super) const fn table_size(lists: usize) -> usize {
    lists * WORD
}

#[derive(Default)]
#[repr(C)]
pub(super) struct FreeLists {
    table: Cell<usize>,
    table_len: Cell<usize>,
    waiting: Cell<usize>,
}

impl FreeLists {
    /// How many lists are in the table.
    #[inline(always)]
    pub(super) fn table_len(&self) -> usize {
        self.table_len.get()
    }

    /// The head of `list`, if it is in the table.
    #[inline(always)]
    fn head(&self, list: usize) -> Option<&Cell<usize>> {
        // SAFETY: `list` is in the table, so its head is a word of a held block (invariant 1). No
        // caller keeps the reference across a change of the table.
        (list < self.table_len())
            .then(|| unsafe { raw::pointer(self.table.get() + list * WORD).as_ref() })
    }

    /// Pops a chunk from `list`, if the list is in the table and is not empty.
    #[inline(always)]
    pub(super) fn pop(&self, list: usize) -> Option<usize> {
        let head = self.head(list).filter(|head| head.get() != 0)?;
        // SAFETY: a head that is not 0 is a free chunk, whose first word is a link (invariant 1).
        Some(head.replace(unsafe { raw::read_word(head.get()) }))
    }

    /// Adds a chunk to `list`. If that is not in the table, this does nothing and returns `false`.
    ///
    /// # Safety
    ///
    /// `chunk` is free, is on no list, and keeps invariant 2.
    #[inline(always)]
    pub(super) unsafe fn try_push(&self, chunk: usize, list: usize) -> bool {
        debug_assert!(chunk.is_multiple_of(GRAIN), "invariant 3 of `kind`");
        // SAFETY: the caller guarantees that `chunk` is free. By invariant 3 of `kind` it can hold
        // a link.
        self.head(list).map(|head| unsafe { raw::write_word(chunk, head.replace(chunk)) }).is_some()
    }

    /// Adds a chunk to `list`, or to the waiting list if `list` is not in the table.
    ///
    /// # Safety
    ///
    /// As for [`Self::try_push`].
    #[inline]
    pub(super) unsafe fn push(&self, chunk: usize, list: usize) {
        // SAFETY: the caller guarantees that `chunk` is free, on no list and of this class. By
        // invariant 2 it has two words, unless its list is one of the shortest.
        unsafe {
            if self.try_push(chunk, list) {
                return;
            }
            let next = self.waiting.replace(chunk);
            match SHORTEST_LISTS.iter().position(|&shortest| shortest == list) {
                Some(index) => raw::write_word(chunk, next | (1 + index)),
                None => {
                    raw::write_word(chunk, next);
                    raw::write_word(chunk + WORD, list);
                }
            }
        }
    }

    /// The list of a waiting chunk, and the chunk after it.
    ///
    /// # Safety
    ///
    /// `chunk` is waiting.
    #[inline]
    unsafe fn read_waiting(chunk: usize) -> (usize, usize) {
        // SAFETY: the caller guarantees that `chunk` is waiting, so by invariant 3 its first word
        // is set, and so is its second if the first has no tag.
        unsafe {
            let word = raw::read_word(chunk);
            match word % GRAIN {
                0 => (raw::read_word(chunk + WORD), word),
                tag => (SHORTEST_LISTS[usize::from(tag > 1)], word - tag),
            }
        }
    }

    /// Finds the first waiting chunk whose list is `wanted`. Returns the chunk before it or 0, the
    /// chunk itself, the chunk after it or 0, and its list.
    #[inline]
    fn find_waiting(&self, wanted: impl Fn(usize) -> bool) -> Option<[usize; 4]> {
        let (mut before, mut chunk) = (0, self.waiting.get());
        while chunk != 0 {
            // SAFETY: `chunk` was reached from `waiting`, so it is waiting (invariant 3).
            let (list, next) = unsafe { Self::read_waiting(chunk) };
            if wanted(list) {
                return Some([before, chunk, next, list]);
            }
            (before, chunk) = (chunk, next);
        }
        None
    }

    /// Takes a waiting chunk of a `wanted` list, and returns it with its list.
    #[inline]
    pub(super) fn take_waiting(&self, wanted: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
        let [before, chunk, next, list] = self.find_waiting(wanted)?;
        match before {
            0 => self.waiting.set(next),
            // SAFETY: `before` is waiting, so its first word is a link (invariant 3). The write
            // keeps the tag in its low bits.
            _ => unsafe { raw::write_word(before, next | (raw::read_word(before) % GRAIN)) },
        }
        Some((chunk, list))
    }

    /// Removes a free chunk of at least `bytes`, and returns its whole range of addresses.
    pub(super) fn take_at_least(&self, bytes: usize) -> Option<Range<usize>> {
        let is_enough = |list| SizeClass::of_list(list).size >= bytes;
        let mut lists = (0..self.table_len()).rev().filter(|&list| is_enough(list));
        let listed = lists.find_map(|list| Some((self.pop(list)?, list)));
        let (chunk, list) = listed.or_else(|| self.take_waiting(is_enough))?;
        Some(chunk..chunk + SizeClass::of_list(list).size)
    }

    /// Whether `list` has a chunk, in the table or waiting.
    #[inline]
    pub(super) fn has(&self, list: usize) -> bool {
        match self.head(list) {
            Some(head) => head.get() != 0,
            None => self.find_waiting(|found| found == list).is_some(),
        }
    }

    /// Whether there is a table, or a chunk that waits.
    pub(super) fn is_in_use(&self) -> bool {
        self.table_len() > 0 || self.waiting.get() != 0
    }

    /// Whether the narrow lists are in the table, or there is room for them.
    #[inline]
    pub(super) fn has_narrow_table_or_room(&self) -> bool {
        self.table_len() >= NARROW_LISTS || self.reserved_room().is_some()
    }

    /// The room that is set aside for a table of the narrow lists.
    #[inline]
    pub(super) fn reserved_room(&self) -> Option<usize> {
        Some(self.table.get()).filter(|&room| room != 0 && self.table_len() == 0)
    }

    /// Reserves room for a table of the narrow lists. `None` forgets the reserved room.
    ///
    /// # Safety
    ///
    /// There is no table, and `room` keeps invariant 4.
    #[inline]
    pub(super) unsafe fn set_reserved_room(&self, room: Option<usize>) {
        debug_assert_eq!(self.table_len(), 0);
        self.table.set(room.unwrap_or(0));
    }

    /// Builds a table of `lists` lists at `table`. The chunks of the old table and the waiting ones
    /// move to it, and the old table's memory becomes a free chunk.
    ///
    /// # Safety
    ///
    /// `lists` is more than the present table has. `table` is room for that many heads in a held
    /// block, and nothing else uses that room.
    #[inline]
    pub(super) unsafe fn build_table(&self, table: usize, lists: usize) {
        debug_assert!(self.table_len() < lists && lists <= LISTS && table.is_multiple_of(GRAIN));
        let (old, old_lists) = (self.table.replace(table), self.table_len.replace(lists));
        // SAFETY: the caller guarantees that the new table's room is unshared, and longer than the
        // old table. The old table is held (invariant 1) and now unused, and the chunks that move
        // are free (invariant 3).
        unsafe {
            let heads = raw::pointer::<usize>(table);
            heads.write_bytes(0, lists);
            if let Some(class) = SizeClass::within(table_size(old_lists)) {
                heads.copy_from_nonoverlapping(raw::pointer(old), old_lists);
                self.push(old, class.list);
            }
            let mut chunk = self.waiting.take();
            while chunk != 0 {
                let (list, next) = Self::read_waiting(chunk);
                self.push(chunk, list);
                chunk = next;
            }
        }
    }

    /// Removes the table if it starts at `addr` and has only common lists, and returns its size in
    /// bytes. Its chunks move to the waiting list.
    pub(super) fn remove_short_table_at(&self, addr: usize) -> Option<usize> {
        let lists = self.table_len();
        if self.table.get() != addr || !(1..=COMMON_LISTS).contains(&lists) {
            return None;
        }
        for list in (0..lists).rev() {
            let mut chunk = self.head(list).map_or(0, Cell::get);
            self.table_len.set(list);
            while chunk != 0 {
                // SAFETY: by invariant 1 the chunk is free, and its list has just left the table.
                unsafe {
                    let next = raw::read_word(chunk);
                    self.push(chunk, list);
                    chunk = next;
                }
            }
        }
        self.table.set(0);
        Some(table_size(lists))
    }

    /// Forgets every chunk, and the table.
    #[inline]
    pub(super) fn clear(&self) {
        [&self.table, &self.table_len, &self.waiting].into_iter().for_each(|word| word.set(0));
    }

    /// As [`KindState::visit_free`](super::KindState::visit_free).
    pub(super) fn visit(&self, visit: Visit<'_>) -> usize {
        for list in 0..self.table_len() {
            let mut chunk = self.head(list).map_or(0, Cell::get);
            while chunk != 0 {
                visit(chunk, SizeClass::of_list(list).size);
                // SAFETY: `chunk` is on a list of the table, so its first word is a link (invariant
                // 1).
                chunk = unsafe { raw::read_word(chunk) };
            }
        }
        let (mut chunk, mut beyond_links) = (self.waiting.get(), 0);
        while chunk != 0 {
            // A waiting chunk's size is unknown until its words are read, and `visit` must come
            // first. So only its first grain is visited, and the rest is returned as a sum.
            visit(chunk, GRAIN);
            // SAFETY: `chunk` was reached from `waiting`, so it is waiting (invariant 3).
            let (list, next) = unsafe { Self::read_waiting(chunk) };
            beyond_links += SizeClass::of_list(list).size - GRAIN;
            chunk = next;
        }
        beyond_links
    }
}
