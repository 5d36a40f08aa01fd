//! The loops that find the groups of encoded keys in the index.
//!
//! Most keys of a batch already have a group. So a first pass only reads the index and verifies a
//! guess for each key, with its state in registers and its cache misses overlapped. A second pass
//! takes the few that are left in turn, and adds those that are new.

use super::{
    encoder::BUFFERED_KEYS,
    short_keys::{self, PaddedKey, ShortKey},
};
use crate::{
    Shared,
    aggregate::{
        codec::Bytes,
        columns::words::streak_len,
        policy::{BATCH, UNCACHED_GROUPS},
        table::{Full, Index, Packed},
    },
};

pub(super) type KeyIndex<const W: usize> = Index<Bytes<W>, (), Shared>;

/// What is known of the rows before they are looked up.
#[derive(Clone, Copy, Default)]
pub(super) struct LookupHints {
    /// Whether each row is to get a group of its own.
    pub(super) append: bool,
    /// Whether most rows of the last batch had the key of the row before.
    pub(super) has_streaks: bool,
    /// Names the caller's batch, within which a dictionary stays the same, and counts its rows.
    pub(super) batch: (u64, usize),
}

/// How many rows got a group, and why the next did not.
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
        let group = index.group(key, index.hasher.hash::<Bytes<W>>(key), || Ok(()));
        groups[row] = group.map_err(|full| (row, full))? as u32;
    }
    Ok(())
}

/// Fills in the groups of nearly all the keys that have one, and returns the rows of the others.
#[inline(never)]
pub(super) fn find_existing<'r, const W: usize>(
    index: &KeyIndex<W>,
    keys: &[ShortKey],
    groups: &mut [u32],
    rest: &'r mut [u16; BATCH],
) -> &'r [u16] {
    let (finder, hasher, groups) =
        (index.finder(), index.hasher.clone(), &mut groups[..keys.len()]);
    let hash = |key| hasher.hash::<Bytes<W>>(short_keys::probe(key));
    let mut len = 0;
    if index.len() >= UNCACHED_GROUPS {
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
        *hash = index.hasher.hash::<Bytes<W>>(probe(key));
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

/// Gives each key a new group if it should `append` them. Otherwise looks up only the first of each
/// run. `streak_len` says how many keys are the same as the first.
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
                index.group(key, index.hasher.hash::<Bytes<W>>(key), || Ok(())),
                streak_len(&keys[row..]),
            )
        };
        groups[row..row + len].fill(group.map_err(|full| (row, full))? as u32);
        row += len;
    }
    Ok(())
}
