//! A hash table that keeps its entries in one dense array, and returns an error for every refused
//! allocation.
//!
//! hashbrown would serve for lookups, but dense entries have four advantages. They give each group
//! a number, they are flushed and output in one sequential scan, they can be reserved to any
//! length, and the slots can be dropped and rebuilt from them when the table grows.

use allocator_api2::{alloc::Allocator, vec::Vec};

use super::Full;
use crate::{
    OutOfMemory,
    aggregate::{
        codec::BytesCodec,
        keys::{KeyCodec, KeyHasher, StringStore},
        memory::filled,
        policy,
    },
    hint::{prefetch, with_wide_instructions},
};

/// How many lookups are prefetched together. More would overlap more cache misses, but their lines
/// must stay in the level 1 cache until they are used.
pub const PREFETCH: usize = 128;
/// The longest probe sequence. A longer one means that many keys have the same hash, which would
/// make the work quadratic, so the table reports that it is crowded.
const MAX_PROBES: usize = 8 << 10;

/// A map from keys of the codec `C` to states of type `S`. A group's number is the index of its
/// entry.
pub struct Index<C: KeyCodec, S, A: Allocator> {
    /// The slots for linear probing: none, or a power of two of them. A free slot is zero. In any
    /// other, the low bits (as many as index a slot) hold the entry's index plus one, and the high
    /// bits are a [`tag`].
    slots: Vec<u32, A>,
    entries: Vec<(C::Stored, S), A>,
    strings: StringStore<A>,
    /// How many entries there may be. It is zero while there are no slots.
    capacity: usize,
    /// Whether the entries were added by [`append`](Self::append), in which case every slot is
    /// free.
    appended: bool,
    pub hasher: KeyHasher,
}

/// The bits of `hash` that a slot keeps above `mask`, to rule out most other keys without reading
/// their entries. The top byte is left out: it chooses the partition, and so varies little within
/// one.
#[inline(always)]
fn tag(hash: u64, mask: usize) -> u32 {
    (hash >> 24) as u32 & !(mask as u32)
}

impl<C: KeyCodec, S, A: Allocator + Clone> Index<C, S, A> {
    pub fn new(alloc: A, hasher: KeyHasher) -> Self {
        Self {
            slots: Vec::new_in(alloc.clone()),
            entries: Vec::new_in(alloc.clone()),
            strings: StringStore::new(alloc),
            capacity: 0,
            appended: false,
            hasher,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes of the slots, and of the entries that are not in use.
    pub fn overhead(&self) -> usize {
        let unused = self.entries.capacity() - self.entries.len();
        size_of_val(&*self.slots) + unused * size_of::<(C::Stored, S)>()
    }

    #[inline(always)]
    pub fn get(&self, group: usize) -> (C::Raw<'_>, &S) {
        let (key, state) = &self.entries[group];
        (C::load(key, &self.strings), state)
    }

    #[inline(always)]
    pub fn state_mut(&mut self, group: usize) -> &mut S {
        &mut self.entries[group].1
    }

    #[inline(always)]
    pub fn hash_of(&self, group: usize) -> u64 {
        self.hasher.hash::<C>(C::reload(&self.entries[group].0, &self.strings))
    }

    /// A read-only view for lookups.
    #[inline(always)]
    pub fn finder(&self) -> Finder<'_, C, S, A> {
        // A table without slots gets one free slot, so that lookups need not check for that case.
        let slots = if self.slots.is_empty() { &[0] } else { &self.slots[..] };
        Finder { slots, entries: &self.entries, strings: &self.strings }
    }

    /// Adds a key that [`Finder::find`] has just missed, and returns its group.
    #[inline(always)]
    pub fn insert(
        &mut self,
        key: C::Probe<'_>,
        Vacancy { hash, distance }: Vacancy,
        init: impl FnOnce() -> Result<S, OutOfMemory>,
    ) -> Result<usize, Full> {
        debug_assert!(!self.appended, "appended keys cannot be looked up");
        if distance > MAX_PROBES {
            return Err(Full::Crowded);
        }
        let group = self.push(key, init)?;
        let mask = self.slots.len() - 1;
        self.slots[(hash as usize).wrapping_add(distance) & mask] =
            tag(hash, mask) | (group as u32 + 1);
        Ok(group)
    }

    /// Finds the group of `key`, or adds one with the state that `init` makes.
    #[inline(always)]
    pub fn group(
        &mut self,
        key: C::Probe<'_>,
        hash: u64,
        init: impl FnOnce() -> Result<S, OutOfMemory>,
    ) -> Result<usize, Full> {
        match self.finder().find(key, hash) {
            Ok(group) => Ok(group),
            Err(vacancy) => self.insert(key, vacancy, init),
        }
    }

    /// Adds a group without looking for its key. Until the table is cleared, none may be looked up.
    #[inline(always)]
    pub fn append(&mut self, key: C::Probe<'_>, state: S) -> Result<usize, Full> {
        debug_assert!(self.appended || self.entries.is_empty());
        let group = self.push(key, || Ok(state))?;
        self.appended = true;
        Ok(group)
    }

    #[inline(always)]
    fn push(
        &mut self,
        key: C::Probe<'_>,
        init: impl FnOnce() -> Result<S, OutOfMemory>,
    ) -> Result<usize, Full> {
        let group = self.entries.len();
        if group >= self.capacity {
            return Err(Full::Groups);
        }
        let state = init()?;
        self.entries.push((C::store(key, &mut self.strings)?, state));
        Ok(group)
    }

    /// Makes room for `capacity` groups, using up to `spare` bytes for slots. After a refusal the
    /// table may have no slots. It then finds no key and accepts none, but keeps its entries.
    pub fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory> {
        let alloc = self.entries.allocator().clone();
        self.entries.try_reserve_exact(capacity - self.entries.len())?;
        let (wanted, needed) = (policy::slots(capacity, spare), policy::slots(capacity, 0));
        if self.slots.len() < wanted {
            // The slots can be rebuilt from the entries, so free the old ones first to lower the
            // peak.
            (self.slots, self.capacity) = (Vec::new_in(alloc.clone()), 0);
            self.slots = filled(0, wanted, alloc.clone()).or_else(|_| filled(0, needed, alloc))?;
            if !self.appended {
                self.link_all();
            }
        }
        self.capacity = capacity;
        Ok(())
    }

    /// Puts each entry in the first free slot for its hash.
    fn link_all(&mut self) {
        let (mask, mut hashes) = (self.slots.len() - 1, [0; PREFETCH]);
        for first in (0..self.len()).step_by(PREFETCH) {
            let groups = first..self.len().min(first + PREFETCH);
            for (hash, group) in hashes.iter_mut().zip(groups.clone()) {
                *hash = self.hash_of(group);
                self.finder().prefetch_slot(*hash);
            }
            for (&hash, group) in hashes.iter().zip(groups) {
                let mut probe = hash as usize & mask;
                while self.slots[probe] != 0 {
                    probe = (probe + 1) & mask;
                }
                self.slots[probe] = tag(hash, mask) | (group as u32 + 1);
            }
        }
    }

    /// Removes every entry, and keeps the room for them.
    pub fn clear(&mut self) {
        if !self.appended && !self.entries.is_empty() {
            self.slots.fill(0);
        }
        self.appended = false;
        self.entries.clear();
        self.strings.clear();
    }
}

impl<const W: usize, S, A: Allocator> Index<BytesCodec<W>, S, A> {
    /// The bytes from the start of a group's key on, and how many of them are the key.
    #[inline(always)]
    pub fn padded_key(&self, group: usize) -> (&[u8], usize) {
        BytesCodec::padded(&self.entries[group].0, &self.strings)
    }
}

/// A read-only view of an index. A loop can keep a copy in registers.
pub struct Finder<'i, C: KeyCodec, S, A: Allocator> {
    slots: &'i [u32],
    entries: &'i [(C::Stored, S)],
    strings: &'i StringStore<A>,
}

impl<C: KeyCodec, S, A: Allocator> Finder<'_, C, S, A> {
    /// Whether `group` exists and has `key`.
    #[inline(always)]
    pub fn has_key(&self, group: usize, key: C::Probe<'_>) -> bool {
        self.entries.get(group).is_some_and(|entry| C::matches(&entry.0, key, self.strings))
    }

    #[inline(always)]
    pub fn prefetch_slot(&self, hash: u64) {
        let mask = self.slots.len().wrapping_sub(1);
        prefetch(self.slots.as_ptr().wrapping_add(hash as usize & mask));
    }

    /// Guesses the group of a key from its `hash` and the first four slots, without reading an
    /// entry. If the key is in the table, the guess is nearly always right. Otherwise it is another
    /// group, or a number past the last.
    #[inline(always)]
    fn guess(&self, hash: u64) -> u32 {
        let mask = self.slots.len().wrapping_sub(1);
        let (home, tag) = (hash as usize & mask, tag(hash, mask));
        // XOR clears the tag only in a slot that has the same tag, and subtracting one wraps a zero
        // round to the maximum. So the minimum picks the matching slot, with no branch on what is
        // read.
        match self.slots[home..].first_chunk::<4>() {
            Some(near) => {
                let [a, b, c, d] = [near[0] ^ tag, near[1] ^ tag, near[2] ^ tag, near[3] ^ tag];
                let least = |a: u32, b: u32| a.wrapping_sub(1).min(b.wrapping_sub(1));
                least(a, b).min(least(c, d))
            }
            None => self.first_guess(hash),
        }
    }

    /// Makes a [`guess`](Self::guess) for each hash, and prefetches that group's entry.
    #[inline(never)]
    pub fn guess_all(&self, hashes: &[u64], groups: &mut [u32]) {
        let finder = Finder { ..*self };
        with_wide_instructions(
            #[inline(always)]
            move || {
                for (group, &hash) in groups.iter_mut().zip(hashes) {
                    *group = finder.guess(hash);
                    let at = finder.entries.len().min(*group as usize);
                    let entry = finder.entries.as_ptr().wrapping_add(at);
                    prefetch(entry);
                    // An entry of such a size may span two cache lines, so prefetch its last byte
                    // too.
                    if !size_of::<(C::Stored, S)>().is_power_of_two() {
                        prefetch(entry.wrapping_add(1).wrapping_byte_sub(1));
                    }
                }
            },
        );
    }

    /// Whether the first four slots for `hash` prove that no key has it: one is free, and none has
    /// its tag. Unlike a search, this takes no branch for each slot.
    #[inline(always)]
    pub fn surely_lacks(&self, hash: u64) -> bool {
        let mask = self.slots.len().wrapping_sub(1);
        let Some(&[a, b, c, d]) = self.slots[hash as usize & mask..].first_chunk() else {
            return false;
        };
        (a.min(b).min(c.min(d)) == 0) & (self.guess(hash) as usize >= self.entries.len())
    }

    /// The group in the first slot for `hash`, or `u32::MAX` if that slot is free. In a sparse
    /// table, a key that is present is nearly always there.
    #[inline(always)]
    pub fn first_guess(&self, hash: u64) -> u32 {
        let mask = self.slots.len().wrapping_sub(1);
        (self.slots[hash as usize & mask] & mask as u32).wrapping_sub(1)
    }

    /// The group of `key`, or else the free slot where it belongs.
    #[inline(always)]
    pub fn find(&self, key: C::Probe<'_>, hash: u64) -> Result<usize, Vacancy> {
        let mask = self.slots.len().wrapping_sub(1);
        let (home, tag) = (hash as usize, tag(hash, mask));
        let mut probe = home;
        while let Some(&slot @ 1..) = self.slots.get(probe & mask) {
            // If the tags are equal, XOR leaves the entry's index plus one. If not, it leaves a
            // number past the last entry, which `has_key` rejects.
            let group = ((slot ^ tag) as usize).wrapping_sub(1);
            if self.has_key(group, key) {
                return Ok(group);
            }
            probe = probe.wrapping_add(1);
        }
        Err(Vacancy { hash, distance: probe.wrapping_sub(home) })
    }
}

impl<const W: usize, S, A: Allocator> Finder<'_, BytesCodec<W>, S, A> {
    /// As [`has_key`](Self::has_key) for a short key, but without a branch on the result. Use it
    /// where the answer is hard to predict.
    #[inline(always)]
    pub fn has_words(&self, group: usize, words: [u64; W]) -> bool {
        let Some(last) = self.entries.len().checked_sub(1) else { return false };
        let stored = self.entries[group.min(last)].0.map(u64::from_le_bytes);
        let differences = (0..W).fold(0, |bits, at| bits | stored[at] ^ words[at]);
        differences | group.saturating_sub(last) as u64 == 0
    }
}

/// The free slot at which a search ended, as a distance from the first slot for the hash.
#[derive(Clone, Copy)]
pub struct Vacancy {
    hash: u64,
    distance: usize,
}

#[cfg(test)]
mod tests {
    use allocator_api2::alloc::Global;

    use super::*;
    use crate::aggregate::codec::Inline;

    /// The mean distance of an entry from its first slot.
    fn displacement(keys: &[u64], hasher: &KeyHasher) -> f64 {
        let mut index = Index::<Inline<u64>, (), _>::new(Global, hasher.clone());
        index.reserve(keys.len(), 16 * keys.len()).unwrap();
        let distances = keys.iter().map(|&key| {
            let vacancy = index.finder().find(key, hasher.hash::<Inline<u64>>(key)).unwrap_err();
            assert!(index.insert(key, vacancy, || Ok(())).is_ok());
            vacancy.distance
        });
        distances.sum::<usize>() as f64 / keys.len() as f64
    }

    #[test]
    fn no_key_that_is_there_surely_lacks_and_most_others_do() {
        for len in [0, 1, 2, 16, 4096] {
            let hasher = KeyHasher::new(len, 0);
            let hash = |key| hasher.hash::<Inline<u64>>(key);
            let mut index = Index::<Inline<u64>, (), _>::new(Global, hasher.clone());
            index.reserve(len as usize, 0).unwrap();
            assert!((0..len).all(|key| index.group(key, hash(key), || Ok(())).is_ok()));
            let lacking = |key: &u64| index.finder().surely_lacks(hash(*key));
            assert_eq!((0..len).filter(lacking).count(), 0);
            assert!(len < 4096 || (len..2 * len).filter(lacking).count() > 3000);
        }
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
            keys.retain(|&key| hasher.hash::<Inline<u64>>(key) >> 62 == 0);
        }
    }
}
