//! The loops that find the groups of encoded keys in the index.
//!
//! Most keys of a slice already have a group. So a first pass only reads the index: it guesses each
//! key's group from its hash, and compares the keys to verify the guess. As that pass changes
//! nothing, its variables stay in registers and its cache misses overlap. A second pass does a full
//! lookup for each of the few keys that are left, and adds those that are new.

use super::{
    encoder::BUFFERED_KEYS,
    short_keys::{self, PaddedKey, ShortKey},
};
use crate::{
    Shared,
    aggregate::{
        codec::BytesCodec,
        columns::words::streak_len,
        keys::Packed,
        policy::{BATCH, UNCACHED_GROUPS},
        table::{Full, Index},
    },
};

/// The index from encoded keys to group numbers. A key that fits is kept inline in `W` words.
pub(super) type KeyIndex<const W: usize> = Index<BytesCodec<W>, (), Shared>;

/// What is known of the rows before they are looked up.
#[derive(Clone, Copy, Default)]
pub(super) struct LookupHints {
    /// Whether each row is to get a group of its own.
    pub(super) append: bool,
    /// Whether most rows of the previous slice had the same key as the row before them.
    pub(super) has_streaks: bool,
    /// The number of the caller's batch, and how many rows it has. A column's dictionary stays the
    /// same within one batch.
    pub(super) batch: (u64, usize),
}

/// `Ok` if every row was taken. Otherwise, how many rows were, and why the next was not.
pub(super) type LookupResult = Result<(), (usize, Full)>;

/// Finds or adds the group of each of up to a [`BATCH`] of keys.
pub(super) fn resolve_short<const W: usize>(
    index: &mut KeyIndex<W>,
    hints: LookupHints,
    keys: &[ShortKey],
    groups: &mut [u32],
) -> LookupResult {
    if hints.append || hints.has_streaks {
        let streak_len = |keys: &[ShortKey]| streak_len(keys, short_keys::differences);
        return resolve_in_turn(index, hints.append, keys, (short_keys::probe, streak_len), groups);
    }
    for &row in find_existing(index, keys, groups, &mut [0; BATCH]) {
        let (row, key) = (usize::from(row), short_keys::probe(&keys[usize::from(row)]));
        let group = index.group(key, index.hasher.hash::<BytesCodec<W>>(key), || Ok(()));
        groups[row] = group.map_err(|full| (row, full))? as u32;
    }
    Ok(())
}

/// The first pass. Fills in the groups of nearly all the keys that are in the index. Returns the
/// rows of the other keys, which may be new or may just have been guessed wrongly.
#[inline(never)]
pub(super) fn find_existing<'r, const W: usize>(
    index: &KeyIndex<W>,
    keys: &[ShortKey],
    groups: &mut [u32],
    rest: &'r mut [u16; BATCH],
) -> &'r [u16] {
    let (finder, hasher, groups) =
        (index.finder(), index.hasher.clone(), &mut groups[..keys.len()]);
    let hash = |key| hasher.hash::<BytesCodec<W>>(short_keys::probe(key));
    let mut len = 0;
    if index.len() >= UNCACHED_GROUPS {
        // The index has outgrown the cache, so each step is done for all the keys and prefetches
        // what the next step reads.
        let hashes = &mut [0; BATCH][..keys.len()];
        for (slot, key) in hashes.iter_mut().zip(keys) {
            *slot = hash(key);
            finder.prefetch_slot(*slot);
        }
        finder.guess_all(hashes, groups);
        for (row, (&group, key)) in groups.iter().zip(keys).enumerate() {
            rest[len % BATCH] = row as u16;
            len += usize::from(!finder.has_words(group as usize, short_keys::probe(key).words()));
        }
    } else {
        for (row, (group, key)) in groups.iter_mut().zip(keys).enumerate() {
            *group = finder.first_guess(hash(key));
            if !finder.has_key(*group as usize, short_keys::probe(key)) {
                std::hint::cold_path();
                rest[len % BATCH] = row as u16;
                len += 1;
            }
        }
    }
    &rest[..len]
}

/// As [`resolve_short`], for up to [`BUFFERED_KEYS`] of any length.
#[inline(never)]
pub(super) fn resolve_padded<'k, const W: usize>(
    index: &mut KeyIndex<W>,
    hints: LookupHints,
    keys: &[PaddedKey<'k>],
    groups: &mut [u32],
) -> LookupResult {
    let probe = |&(bytes, len): &PaddedKey<'k>| Packed::prefix(bytes, len);
    if hints.append || hints.has_streaks {
        let streak_len = |keys: &[PaddedKey<'k>]| {
            let first: Packed<'_, W> = probe(&keys[0]);
            1 + keys[1..].iter().take_while(|key| probe(key) == first).count()
        };
        return resolve_in_turn(index, hints.append, keys, (probe, streak_len), groups);
    }
    let (finder, hashes) = (index.finder(), &mut [0; BUFFERED_KEYS][..keys.len()]);
    for (hash, key) in hashes.iter_mut().zip(keys) {
        *hash = index.hasher.hash::<BytesCodec<W>>(probe(key));
        finder.prefetch_slot(*hash);
    }
    finder.guess_all(hashes, groups);
    for (row, ((group, key), &hash)) in groups.iter_mut().zip(keys).zip(&*hashes).enumerate() {
        let key = probe(key);
        if !index.finder().has_key(*group as usize, key) {
            *group = index.group(key, hash, || Ok(())).map_err(|full| (row, full))? as u32;
        }
    }
    Ok(())
}

/// Handles the keys in order, with no first pass. With `append`, each key gets a new group.
/// Otherwise only the first key of each streak is looked up. `probe` converts a key to the index's
/// form, and `streak_len` says how many keys at the start of its argument equal the first.
#[inline(never)]
fn resolve_in_turn<'k, const W: usize, K>(
    index: &mut KeyIndex<W>,
    append: bool,
    keys: &'k [K],
    (probe, streak_len): (impl Fn(&'k K) -> Packed<'k, W>, impl Fn(&[K]) -> usize),
    groups: &mut [u32],
) -> LookupResult {
    let mut row = 0;
    while let Some(key) = keys.get(row).map(&probe) {
        let (group, len) = if append {
            (index.append(key, ()), 1)
        } else {
            (
                index.group(key, index.hasher.hash::<BytesCodec<W>>(key), || Ok(())),
                streak_len(&keys[row..]),
            )
        };
        groups[row..row + len].fill(group.map_err(|full| (row, full))? as u32);
        row += len;
    }
    Ok(())
}
