//! A byte string for each group, which grows at its end and never moves.

use allocator_api2::vec::Vec;

use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Fixed,
        codec::{Encode, Inline},
        table::{Heap, Place},
    },
};

/// What starts each segment of a string: where the next is, or zero, and how many bytes it can hold.
type Header = (Place, u64);
/// No segment is longer, unless one addition is.
const MAX_SEGMENT: usize = 4 << 10;

/// All of a string's segments are full up to `tail`. One more may follow that, reserved and empty.
#[derive(Clone, Copy, Default)]
struct Rope {
    /// Zero until something, even of no bytes, has been appended.
    head: Place,
    tail: Place,
    /// The bytes in the tail, and in all.
    filled: usize,
    len: usize,
}

pub(super) struct Ropes {
    ropes: Vec<Rope, Shared>,
    heap: Heap<Shared>,
}

impl Ropes {
    pub(super) fn new(context: &Shared) -> Self {
        Self { ropes: Vec::new_in(context.clone()), heap: Heap::new(context.clone()) }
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
        self.heap.clear();
    }

    #[inline]
    fn header(&self, segment: Place) -> (Place, usize) {
        let (next, capacity) = Header::decode(&self.heap.at(segment)[..Header::SIZE]);
        (next, capacity as usize)
    }

    fn set_header(&mut self, segment: Place, next: Place, capacity: usize) {
        Inline::<Header>((next, capacity as u64))
            .copy_to(&mut self.heap.at_mut(segment)[..Header::SIZE]);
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
        let room = missing.max((rope.len / 2).min(MAX_SEGMENT));
        let segment = self.heap.allocate(Header::SIZE + room)?;
        self.set_header(segment, 0, room);
        match rope.tail {
            0 => self.ropes[group].tail = segment,
            tail => self.set_header(tail, segment, capacity),
        }
        Ok(())
    }

    /// Appends bytes for which there is room.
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
            self.heap.at_mut(rope.tail)[Header::SIZE + rope.filled..][..now.len()]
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

    /// Calls `visit` with the string in parts of a few KiB at most, and at least once if there is one.
    pub(super) fn for_each_part(&self, group: usize, mut visit: impl FnMut(&[u8])) {
        let Rope { head: mut segment, mut len, .. } = self.ropes[group];
        if segment != 0 && len == 0 {
            visit(&[]);
        }
        while len > 0 {
            let (next, capacity) = self.header(segment);
            let bytes = &self.heap.at(segment)[Header::SIZE..][..capacity.min(len)];
            bytes.chunks(MAX_SEGMENT).for_each(&mut visit);
            (segment, len) = (next, len - bytes.len());
        }
    }
}
