//! How keys are hashed, compared and kept in a table.
//!
//! A key has three forms: *raw* as the caller or a record gives it, a *probe* for hashing and
//! comparing, and *stored* in a table's entry. For a fixed-width key, all three are the value
//! itself. A short string is [`Packed`] into a few words. A long one is copied to the table's
//! [`StringStore`], in [`strings`], and its entry says where.
//!
//! The items are `pub` only because sealed traits name them.

mod strings;

use std::hash::{Hash, Hasher};

use allocator_api2::alloc::Allocator;
use foldhash::{SharedSeed, quality::FoldHasher};

pub(super) use self::strings::{StringPlace, StringStore};
use crate::{
    OutOfMemory,
    aggregate::{
        Fixed,
        codec::{BytesCodec, Codec, Inline},
    },
};

/// The hash function of one level. Each level has its own, so keys that shared a partition are
/// spread afresh in the next table and the next partitions.
#[derive(Clone)]
pub struct KeyHasher {
    shared: SharedSeed,
    seed: u64,
}

impl KeyHasher {
    pub fn new(seed: u64, depth: usize) -> Self {
        let mut mixer = FoldHasher::with_seed(seed, SharedSeed::global_fixed());
        mixer.write_usize(depth);
        let seed = mixer.finish();
        Self { shared: SharedSeed::from_u64(seed), seed }
    }

    #[inline(always)]
    pub fn hash<C: KeyCodec>(&self, key: C::Probe<'_>) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared);
        C::hash(key, &mut hasher);
        hasher.finish()
    }
}

/// A codec whose values can be the keys of a table.
pub trait KeyCodec: Codec {
    /// A key in the form that is quickest to look up.
    type Probe<'a>: Copy + PartialEq;
    /// What a table's entry keeps of its key. The rest is in the table's [`StringStore`].
    type Stored: Copy + Send;

    fn probe<'a>(key: Self::Raw<'a>) -> Self::Probe<'a>;
    fn hash(key: Self::Probe<'_>, hasher: &mut impl Hasher);
    fn matches<A: Allocator>(
        stored: &Self::Stored,
        key: Self::Probe<'_>,
        strings: &StringStore<A>,
    ) -> bool;
    fn store<A: Allocator + Clone>(
        key: Self::Probe<'_>,
        strings: &mut StringStore<A>,
    ) -> Result<Self::Stored, OutOfMemory>;
    fn load<'a, A: Allocator>(
        stored: &'a Self::Stored,
        strings: &'a StringStore<A>,
    ) -> Self::Raw<'a>;
    /// The probe of a stored key. It equals the probe of what [`load`](Self::load) gives, but is
    /// quicker to get.
    fn reload<'a, A: Allocator>(
        stored: &'a Self::Stored,
        strings: &'a StringStore<A>,
    ) -> Self::Probe<'a>;
}

impl<T: Fixed + Hash + Eq> KeyCodec for Inline<T> {
    type Probe<'a> = T;
    type Stored = T;

    #[inline(always)]
    fn probe<'a>(key: Self::Raw<'a>) -> Self::Probe<'a> {
        key.0
    }

    #[inline(always)]
    fn hash(key: T, hasher: &mut impl Hasher) {
        key.hash(hasher);
    }

    #[inline(always)]
    fn matches<A: Allocator>(stored: &T, key: T, _: &StringStore<A>) -> bool {
        *stored == key
    }

    #[inline(always)]
    fn store<A: Allocator + Clone>(key: T, _: &mut StringStore<A>) -> Result<T, OutOfMemory> {
        Ok(key)
    }

    #[inline(always)]
    fn load<'a, A: Allocator>(stored: &'a T, _: &'a StringStore<A>) -> Self {
        Inline(*stored)
    }

    #[inline(always)]
    fn reload<'a, A: Allocator>(stored: &'a T, _: &'a StringStore<A>) -> T {
        *stored
    }
}

/// The last byte of a key that is too long to pack. The length of a packed key never has its top
/// bit set, so that bit tells the two apart.
const LONG: u8 = 0xff;

/// A byte string in `W` words: its bytes, then zeroes, and its length in the last byte. Such keys
/// are compared word by word, without following a pointer. For a longer string, the words hold only
/// the mark [`LONG`], and the bytes are in `long`.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a, const W: usize> {
    words: [u64; W],
    long: &'a [u8],
}

impl<const W: usize> PartialEq for Packed<'_, W> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (0..W).all(|at| self.words[at] == other.words[at])
            && (!self.is_long() || self.long == other.long)
    }
}

impl<'a, const W: usize> Packed<'a, W> {
    /// The most bytes that are packed.
    pub const SHORT: usize = 8 * W - 1;

    /// For each length, the mask that keeps that many bytes of the words. There are 32, enough for
    /// keys of four words, the widest in use. Indexing with `len % 32` spares a bounds check.
    const MASKS: [[u64; W]; 32] = {
        let (mut masks, mut len) = ([[0; W]; 32], 0);
        while len < Self::SHORT {
            len += 1;
            masks[len] = masks[len - 1];
            masks[len][(len - 1) / 8] |= 0xff << ((len - 1) % 8 * 8);
        }
        masks
    };

    /// Packs the first `len` bytes of `words`, which are at most [`SHORT`](Self::SHORT).
    #[inline(always)]
    fn short(words: [u64; W], len: usize) -> Self {
        debug_assert!(len <= Self::SHORT);
        let mut words: [u64; W] = std::array::from_fn(|at| words[at] & Self::MASKS[len % 32][at]);
        words[W - 1] |= (len as u64) << 56;
        Self { words, long: &[] }
    }

    /// Words that are packed already.
    #[inline(always)]
    pub fn from_words(mut words: [u64; W]) -> Self {
        debug_assert!(words[W - 1] >> 56 <= Self::SHORT as u64);
        // The bit is clear already. Clearing it tells the compiler that the key is not long.
        words[W - 1] &= u64::MAX >> 1;
        Self { words, long: &[] }
    }

    #[inline(always)]
    fn long(bytes: &'a [u8]) -> Self {
        let mut words = [0; W];
        words[W - 1] = u64::from(LONG) << 56;
        Self { words, long: bytes }
    }

    /// Packs the first `len` of `bytes`. If `bytes` has at least `W` words, a short key is loaded
    /// whole and masked, with no branch on its exact length.
    #[inline(always)]
    pub fn prefix(bytes: &'a [u8], len: usize) -> Self {
        match bytes.as_chunks::<8>().0.first_chunk::<W>() {
            Some(words) if len <= Self::SHORT => Self::short(words.map(u64::from_le_bytes), len),
            _ if len > Self::SHORT => Self::long(&bytes[..len]),
            _ => Self { words: Self::pack_unpadded(&bytes[..len]), long: &[] },
        }
    }

    #[inline(never)]
    fn pack_unpadded(bytes: &'a [u8]) -> [u64; W] {
        Self::new(bytes).words
    }

    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        let len = bytes.len();
        if len > Self::SHORT {
            return Self::long(bytes);
        }
        // Loads that overlap cover any length without a loop over the bytes.
        let mut words = [0; W];
        if let Some(last) = bytes.last_chunk::<8>() {
            // The bytes after the last whole word are the top `len % 8` bytes of `last`. The shift
            // is split in two because it totals 64 bits when there are none.
            let tail = u64::from_le_bytes(*last) >> 8 >> (56 - len % 8 * 8);
            words = std::array::from_fn(|at| match bytes.as_chunks::<8>().0.get(at) {
                Some(word) => u64::from_le_bytes(*word),
                None if at == len / 8 => tail,
                None => 0,
            });
        } else if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
            let [first, last] = [first, last].map(|half| u64::from(u32::from_le_bytes(*half)));
            words[0] = first | last << (8 * (len - 4));
        } else if len > 0 {
            let byte = |at: usize| u64::from(bytes[at]) << (8 * at);
            words[0] = byte(0) | byte(len / 2) | byte(len - 1);
        }
        words[W - 1] |= (len as u64) << 56;
        Self { words, long: &[] }
    }

    #[inline(always)]
    pub fn words(self) -> [u64; W] {
        self.words
    }

    #[inline(always)]
    fn is_long(&self) -> bool {
        self.words[W - 1] >> 63 == 1
    }
}

impl<const W: usize> BytesCodec<W> {
    /// The bytes from the start of a stored key on, and how many of them are the key.
    #[inline(always)]
    pub(super) fn padded<'a, A: Allocator>(
        stored: &'a [[u8; 8]; W],
        strings: &'a StringStore<A>,
    ) -> (&'a [u8], usize) {
        if stored[W - 1][7] != LONG {
            return (stored.as_flattened(), stored[W - 1][7].into());
        }
        // The shifts clear the top byte, which holds the mark.
        let place: StringPlace = u64::from_le_bytes(stored[W - 1]) << 8 >> 8;
        (strings.at(place), u64::from_le_bytes(stored[0]) as usize)
    }
}

impl<const W: usize> KeyCodec for BytesCodec<W> {
    type Probe<'a> = Packed<'a, W>;
    /// The packed words. For a long key, the first word is its length, and the last has its
    /// [`StringPlace`] below the mark.
    type Stored = [[u8; 8]; W];

    #[inline(always)]
    fn probe<'a>(key: Self::Raw<'a>) -> Self::Probe<'a> {
        Packed::new(key)
    }

    #[inline(always)]
    fn hash(key: Packed<'_, W>, hasher: &mut impl Hasher) {
        if key.is_long() {
            hasher.write(key.long);
        } else {
            key.words.iter().for_each(|&word| hasher.write_u64(word));
        }
    }

    #[inline(always)]
    fn matches<A: Allocator>(
        stored: &Self::Stored,
        key: Packed<'_, W>,
        strings: &StringStore<A>,
    ) -> bool {
        if key.is_long() {
            return stored[W - 1][7] == LONG && Self::load(stored, strings) == key.long;
        }
        (0..W).all(|at| u64::from_le_bytes(stored[at]) == key.words[at])
    }

    #[inline(always)]
    fn store<A: Allocator + Clone>(
        mut key: Packed<'_, W>,
        strings: &mut StringStore<A>,
    ) -> Result<Self::Stored, OutOfMemory> {
        if key.is_long() {
            const { assert!(W >= 2) };
            let place = strings.allocate(key.long.len())?;
            strings.at_mut(place)[..key.long.len()].copy_from_slice(key.long);
            key.words[0] = key.long.len() as u64;
            key.words[W - 1] |= place;
        }
        Ok(key.words.map(u64::to_le_bytes))
    }

    #[inline(always)]
    fn load<'a, A: Allocator>(stored: &'a Self::Stored, strings: &'a StringStore<A>) -> &'a [u8] {
        let (bytes, len) = Self::padded(stored, strings);
        &bytes[..len]
    }

    #[inline(always)]
    fn reload<'a, A: Allocator>(
        stored: &'a Self::Stored,
        strings: &'a StringStore<A>,
    ) -> Packed<'a, W> {
        match stored[W - 1][7] {
            LONG => Packed::long(Self::load(stored, strings)),
            _ => Packed::from_words(stored.map(u64::from_le_bytes)),
        }
    }
}

#[cfg(test)]
mod tests {
    use allocator_api2::alloc::Global;

    use super::*;

    fn packs_every_length<const W: usize>() {
        let (text, mut strings): (Vec<u8>, _) = ((201..=255).collect(), StringStore::new(Global));
        for len in 0..40 {
            let key = Packed::<W>::new(&text[..len]);
            assert_eq!(key.words, Packed::<W>::prefix(&text, len).words, "{len} in {W} words");
            let stored = BytesCodec::<W>::store(key, &mut strings).unwrap();
            assert_eq!(BytesCodec::<W>::load(&stored, &strings), &text[..len]);
            assert!(BytesCodec::<W>::matches(&stored, key, &strings));
            let padded = [&text[..len], &[0]].concat();
            assert!(!BytesCodec::<W>::matches(&stored, Packed::new(&padded), &strings));
        }
    }

    #[test]
    fn a_key_of_any_length_is_stored_as_it_is_and_differs_from_itself_with_a_zero_added() {
        packs_every_length::<2>();
        packs_every_length::<3>();
        packs_every_length::<4>();
    }
}
