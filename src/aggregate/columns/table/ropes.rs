//! Ropes: a byte string for each group, kept as a linked list of segments in an arena. A string
//! grows at its end, and its bytes never move.

use allocator_api2::vec::Vec;

use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Fixed,
        codec::{Encode, Inline},
        keys::{StringPlace, StringStore},
    },
};

/// The start of each segment: the place of the next segment, or zero if there is none, and this
/// segment's capacity in bytes.
type SegmentHeader = (StringPlace, u64);
/// The most bytes in a segment, unless one reservation needs more, and in a part given out for
/// saving. A larger bound means fewer headers, but more unused room at the end of a long string.
const MAX_SEGMENT: usize = 4 << 10;
/// A new segment has room for the string's length so far divided by this. A smaller divisor makes
/// fewer segments, and leaves more room unused.
const GROWTH_DIVISOR: usize = 2;

/// One group's string. Every segment before `tail` is full. `tail` may be followed by one more
/// segment, which is reserved and still empty.
#[derive(Clone, Copy, Default)]
struct Rope {
    /// The first segment. It is zero until the first append, even one of no bytes, which tells a
    /// group with no value from a group with an empty string.
    head: StringPlace,
    tail: StringPlace,
    /// How many bytes of the tail segment are used.
    filled: usize,
    /// The length of the whole string.
    len: usize,
}

pub(super) struct Ropes {
    ropes: Vec<Rope, Shared>,
    arena: StringStore<Shared>,
}

impl Ropes {
    pub(super) fn new(context: &Shared) -> Self {
        Self { ropes: Vec::new_in(context.clone()), arena: StringStore::new(context.clone()) }
    }

    pub(super) fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory> {
        Ok(self.ropes.try_reserve_exact(capacity - self.ropes.len())?)
    }

    pub(super) fn grow(&mut self, groups: usize) {
        self.ropes.resize(groups, Rope::default());
    }

    pub(super) fn overhead(&self) -> usize {
        (self.ropes.capacity() - self.ropes.len()) * size_of::<Rope>()
    }

    pub(super) fn clear(&mut self) {
        self.ropes.clear();
        self.arena.clear();
    }

    #[inline]
    fn header(&self, segment: StringPlace) -> (StringPlace, usize) {
        let (next, capacity) =
            SegmentHeader::decode(&self.arena.at(segment)[..SegmentHeader::SIZE]);
        (next, capacity as usize)
    }

    fn set_header(&mut self, segment: StringPlace, next: StringPlace, capacity: usize) {
        Inline::<SegmentHeader>((next, capacity as u64))
            .copy_to(&mut self.arena.at_mut(segment)[..SegmentHeader::SIZE]);
    }

    /// Makes room to append `size` bytes.
    #[inline]
    pub(super) fn reserve(&mut self, group: usize, size: usize) -> Result<(), OutOfMemory> {
        let rope = self.ropes[group];
        let (next, capacity) = if rope.tail == 0 { (0, 0) } else { self.header(rope.tail) };
        let missing = size.saturating_sub(capacity - rope.filled);
        if rope.tail != 0 && (missing == 0 || (next != 0 && self.header(next).1 >= missing)) {
            return Ok(());
        }
        let room = missing.max((rope.len / GROWTH_DIVISOR).min(MAX_SEGMENT));
        let segment = self.arena.allocate(SegmentHeader::SIZE + room)?;
        self.set_header(segment, 0, room);
        match rope.tail {
            0 => self.ropes[group].tail = segment,
            tail => self.set_header(tail, segment, capacity),
        }
        Ok(())
    }

    /// Appends bytes for which [`reserve`](Self::reserve) has made room.
    #[inline]
    pub(super) fn append(&mut self, group: usize, mut bytes: &[u8]) {
        let mut rope = self.ropes[group];
        if rope.head == 0 {
            rope.head = rope.tail;
        }
        rope.len += bytes.len();
        loop {
            let (next, capacity) = self.header(rope.tail);
            let now;
            (now, bytes) = bytes.split_at(bytes.len().min(capacity - rope.filled));
            self.arena.at_mut(rope.tail)[SegmentHeader::SIZE + rope.filled..][..now.len()]
                .copy_from_slice(now);
            rope.filled += now.len();
            if bytes.is_empty() {
                break;
            }
            (rope.tail, rope.filled) = (next, 0);
        }
        self.ropes[group] = rope;
    }

    /// The length of a group's string, if it has one.
    pub(super) fn len(&self, group: usize) -> Option<usize> {
        let rope = self.ropes[group];
        (rope.head != 0).then_some(rope.len)
    }

    /// Calls `visit` with each part of a group's string, in order. A part has at most
    /// [`MAX_SEGMENT`] bytes. An empty string has one empty part, and a group with no string has
    /// none.
    pub(super) fn for_each_part(&self, group: usize, mut visit: impl FnMut(&[u8])) {
        let Rope { head: mut segment, mut len, .. } = self.ropes[group];
        if segment != 0 && len == 0 {
            visit(&[]);
        }
        while len > 0 {
            let (next, capacity) = self.header(segment);
            let bytes = &self.arena.at(segment)[SegmentHeader::SIZE..][..capacity.min(len)];
            bytes.chunks(MAX_SEGMENT).for_each(&mut visit);
            (segment, len) = (next, len - bytes.len());
        }
    }
}
