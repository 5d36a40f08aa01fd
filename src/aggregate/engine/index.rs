//! A hash table that keeps its entries in a row and reports every refusal.
//!
//! hashbrown would serve for lookups, but dense entries are flushed and output as one sequential
//! scan, can be reserved to any length, and survive the index being dropped to make room for a
//! larger one.

use std::hash::Hasher;

use allocator_api2::{alloc::Allocator, vec::Vec};
use foldhash::{SharedSeed, quality::FoldHasher};

use super::pages::filled;
use crate::{OutOfMemory, aggregate::codec::KeyCodec, hint::prefetch};

/// The most groups in one table, so that an entry's number fits a slot.
pub(super) const MAX_GROUPS: usize = 1 << 30;
/// The capacity at which a table starts, unless it is told to expect more.
pub(super) const MIN_GROUPS: usize = 16;
/// The index may be half full, but each collision costs a mispredicted branch. So where memory
/// allows it is kept a quarter full, and up to this many slots, which stay in the cache, a 32nd.
const CACHED_SLOTS: usize = 64 << 10;
/// How many lookups are prepared together.
pub(super) const PRELOAD: usize = 64;
/// A search that goes further has met keys with one hash, and would make the work quadratic.
const MAX_PROBES: usize = 8 << 10;

/// The hash function of one level. Each level has its own, so keys that shared a partition are
/// spread afresh in the next table and the next partitions.
#[derive(Clone)]
pub(super) struct KeyHasher {
    shared: SharedSeed,
    seed: u64,
}

impl KeyHasher {
    pub(super) fn new(seed: u64, depth: usize) -> Self {
        let mut mixer = FoldHasher::with_seed(seed, SharedSeed::global_fixed());
        mixer.write_usize(depth);
        let seed = mixer.finish();
        Self { shared: SharedSeed::from_u64(seed), seed }
    }

    #[inline(always)]
    pub(super) fn hash<C: KeyCodec>(&self, key: C::Raw<'_>) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared);
        C::hash(key, &mut hasher);
        hasher.finish()
    }
}

/// Why a table takes no more.
pub(super) enum Full {
    /// It has as many groups as it may.
    Groups,
    Refused(OutOfMemory),
}

impl From<OutOfMemory> for Full {
    fn from(refusal: OutOfMemory) -> Self {
        Self::Refused(refusal)
    }
}

/// How far a table grows.
#[derive(Clone, Copy)]
pub(super) struct Sizing {
    /// The capacity to try first.
    pub(super) expected: usize,
    pub(super) most: usize,
    /// The most bytes for an index that has more slots than it needs.
    pub(super) sparse_bytes: usize,
}

pub(super) struct Index<C: KeyCodec, S, A: Allocator> {
    /// None, or a power of two of them, probed linearly. A slot is zero if it is free. Else its low
    /// bits, as many as index a slot, hold its entry's index plus one, and the rest are hash bits.
    slots: Vec<u32, A>,
    entries: Vec<(C::Stored, S), A>,
    heap: Vec<u8, A>,
    /// How many entries there may be before the table must grow.
    room: usize,
}

#[inline(always)]
fn tag(hash: u64, mask: usize) -> u32 {
    (hash >> 32) as u32 & !(mask as u32)
}

impl<C: KeyCodec, S, A: Allocator + Copy> Index<C, S, A> {
    pub(super) fn new(alloc: A) -> Self {
        Self {
            slots: Vec::new_in(alloc),
            entries: Vec::new_in(alloc),
            heap: Vec::new_in(alloc),
            room: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> (C::Raw<'_>, &S) {
        let (key, state) = &self.entries[index];
        (C::load(*key, &self.heap), state)
    }

    /// Prefetches the first slot for each of at most [`PRELOAD`] hashes, and then the entries that
    /// those point to. No branch depends on what is read, so the cache misses overlap, as those of
    /// lookups do not.
    #[inline]
    pub(super) fn preload(&self, hashes: impl Iterator<Item = u64>) {
        let Some(mask) = self.slots.len().checked_sub(1) else { return };
        let mut homes = [0; PRELOAD];
        for (home, hash) in homes.iter_mut().zip(hashes) {
            *home = hash as usize & mask;
            prefetch(&self.slots[*home]);
        }
        for home in homes {
            // An entry's number is where it ends.
            let end = self.entries.as_ptr().wrapping_add(self.slots[home] as usize & mask);
            prefetch(end.wrapping_sub(1));
            prefetch(end.wrapping_byte_sub(1));
        }
    }

    /// Finds the state of `key`, or adds the one that `init` makes.
    #[inline(always)]
    pub(super) fn state(
        &mut self,
        key: C::Raw<'_>,
        hasher: &KeyHasher,
        sizing: &Sizing,
        init: impl FnOnce() -> Result<S, OutOfMemory>,
    ) -> Result<&mut S, Full> {
        let hash = hasher.hash::<C>(key);
        let mask = self.slots.len().saturating_sub(1);
        let (home, tag) = (hash as usize, tag(hash, mask));
        let mut probe = home;
        while let Some(&slot @ 1..) = self.slots.get(probe & mask) {
            // With equal tags, the bits that differ are the entry's number.
            let number = (slot ^ tag) as usize;
            if number <= mask && C::equal(self.get(number - 1).0, key) {
                return Ok(&mut self.entries[number - 1].1);
            }
            probe = probe.wrapping_add(1);
            if probe.wrapping_sub(home) > MAX_PROBES {
                return Err(Full::Groups);
            }
        }

        let index = self.entries.len();
        let grown = index >= self.room;
        if grown {
            self.grow(hasher, sizing)?;
        }
        let state = init()?;
        self.entries.push((C::store(key, &mut self.heap)?, state));
        if grown {
            link(&mut self.slots, hash, index);
        } else {
            self.slots[probe & mask] = tag | (index as u32 + 1);
        }
        Ok(&mut self.entries[index].1)
    }

    /// Makes room for more entries. After a refusal, the table may be left with no slots, and can
    /// then only be read by index or cleared.
    #[cold]
    #[inline(never)]
    fn grow(&mut self, hasher: &KeyHasher, sizing: &Sizing) -> Result<(), Full> {
        let len = self.entries.len();
        if len >= sizing.most {
            return Err(Full::Groups);
        }
        let doubled = (2 * len).max(MIN_GROUPS).min(sizing.most);
        let expected = if len < sizing.expected { sizing.expected.max(doubled) } else { doubled };
        self.resize(expected.min(sizing.most), sizing.sparse_bytes, hasher)
            .or_else(|_| self.resize(doubled.min(len + len / 4 + 1), 0, hasher))
            .map_err(Full::Refused)
    }

    fn resize(
        &mut self,
        capacity: usize,
        sparse_bytes: usize,
        hasher: &KeyHasher,
    ) -> Result<(), OutOfMemory> {
        let alloc = *self.entries.allocator();
        self.entries.try_reserve_exact(capacity - self.entries.len())?;
        let dense = (2 * capacity).next_power_of_two();
        let affordable = 1 << (sparse_bytes / size_of::<u32>()).clamp(1, 2 * MAX_GROUPS).ilog2();
        let wanted = dense
            .saturating_mul(16)
            .min(CACHED_SLOTS)
            .max(dense.saturating_mul(2))
            .min(affordable)
            .max(dense);
        if self.slots.len() < wanted {
            // The entries are enough to rebuild the slots, so the old ones can go first.
            (self.slots, self.room) = (Vec::new_in(alloc), 0);
            self.slots = filled(0, wanted, alloc).or_else(|_| filled(0, dense, alloc))?;
            for (index, (key, _)) in self.entries.iter().enumerate() {
                link(&mut self.slots, hasher.hash::<C>(C::load(*key, &self.heap)), index);
            }
        }
        self.room = capacity;
        Ok(())
    }

    /// Whether keys can be looked up.
    pub(super) fn is_searchable(&self) -> bool {
        self.entries.is_empty() || !self.slots.is_empty()
    }

    /// Removes every entry, and keeps the table's own memory.
    pub(super) fn clear(&mut self) {
        self.slots.fill(0);
        self.entries.clear();
        self.heap.clear();
    }
}

/// Puts an entry in the first free slot for its hash.
#[inline]
fn link(slots: &mut [u32], hash: u64, index: usize) {
    let mask = slots.len() - 1;
    let mut probe = hash as usize & mask;
    while slots[probe] != 0 {
        probe = (probe + 1) & mask;
    }
    slots[probe] = tag(hash, mask) | (index as u32 + 1);
}

#[cfg(test)]
mod tests {
    use allocator_api2::alloc::Global;

    use super::*;
    use crate::aggregate::codec::Inline;

    /// The mean distance of an entry from its first slot.
    fn displacement(keys: &[u64], hasher: &KeyHasher) -> f64 {
        let mut index = Index::<Inline<u64>, (), _>::new(Global);
        let sizing =
            Sizing { expected: keys.len(), most: MAX_GROUPS, sparse_bytes: 16 * keys.len() };
        for &key in keys {
            assert!(index.state(Inline(key), hasher, &sizing, || Ok(())).is_ok());
        }
        let mask = index.slots.len() - 1;
        let used = index.slots.iter().enumerate().filter(|&(_, &slot)| slot != 0);
        let distances = used.map(|(at, &slot)| {
            let (key, ()) = index.get((slot as usize & mask) - 1);
            at.wrapping_sub(hasher.hash::<Inline<u64>>(key) as usize) & mask
        });
        distances.sum::<usize>() as f64 / keys.len() as f64
    }

    #[test]
    fn probes_are_as_short_four_levels_down_as_at_the_top() {
        const KEYS: usize = 2048;
        let mut keys: std::vec::Vec<u64> = (0..600_000).map(|i| i << 32).collect();
        for depth in 0..=4 {
            let hasher = KeyHasher::new(7, depth);
            // Random hashes give 1/6 in a table that is a quarter full.
            let mean = displacement(&keys[..KEYS], &hasher);
            assert!(mean < 0.25, "{mean} at depth {depth}");
            keys.retain(|&key| hasher.hash::<Inline<u64>>(Inline(key)) >> 56 & 3 == 0);
        }
    }
}
