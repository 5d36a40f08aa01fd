//! An arena for byte strings. They are packed into chunks that never move or grow, and are freed
//! all together.

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::{
    OutOfMemory,
    aggregate::{memory::filled, policy::MAX_PAGE},
};

/// The smallest shared chunk. It is small so that a table with few long keys holds little.
const MIN_CHUNK: usize = 512;
/// A longer string gets a chunk to itself, which bounds the unused end of a shared chunk.
const MAX_SHARING_STRING: usize = MAX_PAGE / 4;
/// A new chunk is about `1 / this` of those so far. Larger chunks mean fewer allocations but more
/// unused bytes.
const CHUNK_GROWTH_DIVISOR: usize = 4;

/// The bits of a [`StringPlace`] that hold the offset.
const OFFSET_BITS: u32 = 16;
const _: () = assert!(MAX_PAGE < 1 << OFFSET_BITS);

/// Where a string is: its chunk's index plus one, above an offset in that chunk. It is never zero,
/// and fits in seven bytes.
pub type StringPlace = u64;

/// The strings of one table. It does not record their lengths.
#[derive(Debug)]
pub struct StringStore<A: Allocator> {
    chunks: Vec<Vec<u8, A>, A>,
    /// Where the next string goes.
    next: StringPlace,
    /// How many bytes that string's chunk has left.
    left: usize,
    /// The total size of the chunks that hold several strings.
    shared: usize,
}

impl<A: Allocator> StringStore<A> {
    /// The bytes from `place` to the end of its chunk.
    #[inline(always)]
    pub fn at(&self, place: StringPlace) -> &[u8] {
        &self.chunks[(place >> OFFSET_BITS) as usize - 1][usize::from(place as u16)..]
    }

    #[inline(always)]
    pub fn at_mut(&mut self, place: StringPlace) -> &mut [u8] {
        &mut self.chunks[(place >> OFFSET_BITS) as usize - 1][usize::from(place as u16)..]
    }

    /// Copies `len` bytes from one string to another.
    pub fn copy(&mut self, from: StringPlace, to: StringPlace, len: usize) {
        let [from, to] =
            [from, to].map(|at| ((at >> OFFSET_BITS) as usize - 1, usize::from(at as u16)));
        match self.chunks.get_disjoint_mut([from.0, to.0]) {
            Ok([source, target]) => target[to.1..][..len].copy_from_slice(&source[from.1..][..len]),
            Err(_) => self.chunks[from.0].copy_within(from.1..from.1 + len, to.1),
        }
    }

    pub fn clear(&mut self) {
        self.chunks.clear();
        (self.left, self.shared) = (0, 0);
    }
}

impl<A: Allocator + Clone> StringStore<A> {
    pub fn new(alloc: A) -> Self {
        Self { chunks: Vec::new_in(alloc), next: 0, left: 0, shared: 0 }
    }

    /// Allocates a string of `size` zero bytes.
    #[inline(always)]
    pub fn allocate(&mut self, size: usize) -> Result<StringPlace, OutOfMemory> {
        // Testing for equality too makes an empty string start a chunk if there is none yet, so
        // that its place is valid.
        if size >= self.left {
            return self.allocate_in_new_chunk(size);
        }
        let place = self.next;
        self.next += size as u64;
        self.left -= size;
        Ok(place)
    }

    /// Starts a chunk whose size is in proportion to those so far, so that little is unused. A long
    /// string gets a chunk to itself.
    #[cold]
    fn allocate_in_new_chunk(&mut self, size: usize) -> Result<StringPlace, OutOfMemory> {
        let shares = size <= MAX_SHARING_STRING;
        let usual = (self.shared / CHUNK_GROWTH_DIVISOR)
            .max(2 * size.min(MAX_PAGE))
            .next_power_of_two()
            .clamp(MIN_CHUNK, MAX_PAGE);
        let len = if shares { usual } else { size };
        self.chunks.try_reserve(1)?;
        self.chunks.push(filled(0, len, self.chunks.allocator().clone())?);
        let place = (self.chunks.len() as u64) << OFFSET_BITS;
        if shares {
            (self.next, self.left) = (place + size as u64, len - size);
            self.shared += len;
        }
        Ok(place)
    }
}
