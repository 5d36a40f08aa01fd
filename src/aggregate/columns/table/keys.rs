//! A batch of keys to group numbers.
//!
//! There are three ways to find a key's group, and each batch takes the quickest that its data
//! allows: through an array for small integers and dictionary codes, packed in two words if every
//! key is short, or else written out in a buffer. All three end in the same index, so they can follow
//! each other freely.

use super::{
    direct::{Direct, UNKNOWN},
    encoder::{Encoder, PaddedKey, WRITTEN_KEYS},
    short_keys::{self, ShortKey},
};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        codec::{Bytes, Encode},
        columns::{Column, Type, data::encoding::EncodedRow},
        policy::{BATCH, UNCACHED_GROUPS},
        table::{Full, Index, KeyHasher, Packed},
    },
    hint::with_wide_instructions,
};

pub(super) type KeyIndex<const W: usize> = Index<Bytes<W>, (), Shared>;

/// What is known of the rows before they are looked up.
#[derive(Clone, Copy, Default)]
pub(super) struct Hints {
    /// Whether each row is to get a group of its own.
    pub(super) append: bool,
    /// Whether most rows of the last batch had the key of the row before.
    pub(super) has_runs: bool,
    /// Names the caller's batch, within which a dictionary stays the same, and counts its rows.
    pub(super) batch: (u64, usize),
}

/// How many rows got a group, and why the next did not.
pub(super) type Taken = Result<(), (usize, Full)>;

pub(super) struct Keys<const W: usize> {
    pub(super) index: KeyIndex<W>,
    pub(super) encoder: Encoder,
    direct: Direct,
}

impl<const W: usize> Keys<W> {
    pub(super) fn new(context: &Shared, hasher: KeyHasher) -> Self {
        Self {
            index: Index::new(context.clone(), hasher),
            direct: Direct::new(context),
            encoder: Encoder::new(context),
        }
    }

    pub(super) fn overhead(&self) -> usize {
        self.index.overhead() + self.direct.bytes() + self.encoder.bytes()
    }

    pub(super) fn reserve(&mut self, capacity: usize, spare: usize) -> Result<(), OutOfMemory> {
        self.index.reserve(capacity, spare)
    }

    pub(super) fn clear(&mut self) {
        self.index.clear();
        self.direct.clear();
    }

    /// Fills `groups`, which is as long as the key `columns`, and adds the keys that are new.
    pub(super) fn look_up(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        hints: Hints,
        groups: &mut [u32],
    ) -> Taken {
        let key = |row| EncodedRow { columns, types, row, canonical: true };
        let column = match columns {
            [column] if !hints.append => column,
            [] if !hints.append => {
                groups.fill(self.one(key(0)).map_err(|full| (0, full))?);
                return Ok(());
            }
            _ => return self.by_hash(columns, types, hints, groups),
        };
        let before = self.index.len();
        let unknown = self.direct.translate(column, hints.batch, groups);
        if unknown == Some(0) {
            return Ok(());
        }
        if unknown.is_some_and(|unknown| unknown <= groups.len() / 4) {
            for (row, group) in
                groups.iter_mut().enumerate().filter(|(_, group)| **group == UNKNOWN)
            {
                *group = self.one(key(row)).map_err(|full| (row, full))?;
                self.direct.learn(&column.slice(row..row + 1), &[*group]);
            }
        } else {
            self.by_hash(columns, types, hints, groups)?;
            if unknown.is_some() {
                self.direct.learn(column, groups);
            }
        }
        // An array pays only if keys come back.
        if !hints.has_runs && self.index.len() - before < groups.len() - groups.len() / 16 {
            self.direct.plan(column, self.index.len(), |group| self.index.get(group).0);
        }
        Ok(())
    }

    /// Finds or adds the group of one key.
    #[inline(never)]
    fn one(&mut self, key: impl Encode) -> Result<u32, Full> {
        let key = Packed::new(self.encoder.write_one(key)?);
        Ok(self.index.group(key, self.index.hasher.hash::<Bytes<W>>(key), || Ok(()))? as u32)
    }

    fn by_hash(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        hints: Hints,
        groups: &mut [u32],
    ) -> Taken {
        let (rows, index) = (groups.len(), &mut self.index);
        if W == 2
            && let Some(keys) = self.encoder.pack(columns, types, &mut None, rows)
        {
            return resolve_short(index, hints, keys, groups);
        }
        let mut done = 0;
        while done < rows {
            let mut keys = [PaddedKey::default(); WRITTEN_KEYS];
            let keys = (self.encoder.write(columns, types, done..rows, &mut keys))
                .map_err(|refusal| (done, refusal.into()))?;
            resolve_padded(index, hints, keys, &mut groups[done..])
                .map_err(|(taken, full)| (done + taken, full))?;
            done += keys.len();
        }
        Ok(())
    }
}

/// Finds or adds the group of each of `keys`.
#[inline(never)]
fn resolve_short<const W: usize>(
    index: &mut KeyIndex<W>,
    hints: Hints,
    keys: &[ShortKey],
    groups: &mut [u32],
) -> Taken {
    if hints.append || hints.has_runs {
        return resolve_in_turn(index, hints.append, keys, short_keys::probe, groups);
    }
    if index.len() >= UNCACHED_GROUPS {
        return resolve_ahead::<W, BATCH, _>(index, keys, short_keys::probe, groups);
    }
    let mut row = 0;
    loop {
        row += find_known(index, &keys[row..], &mut groups[row..]);
        // A new key is often one of many, so the next few are not expected to be known either.
        let some = row..keys.len().min(row + 8);
        if some.is_empty() {
            return Ok(());
        }
        resolve_in_turn(index, false, &keys[some.clone()], short_keys::probe, &mut groups[row..])
            .map_err(|(taken, full)| (row + taken, full))?;
        row = some.end;
    }
}

/// Finds groups up to the first key that has none, and returns how many. The loop cannot change the
/// index, and so keeps all that it needs in registers.
#[inline(never)]
fn find_known<const W: usize>(index: &KeyIndex<W>, keys: &[ShortKey], groups: &mut [u32]) -> usize {
    with_wide_instructions(
        #[inline(always)]
        || {
            let (finder, hasher) = (index.finder(), index.hasher.clone());
            for (row, (group, key)) in groups.iter_mut().zip(keys).enumerate() {
                let key = short_keys::probe(key);
                let Ok(found) = finder.find(key, hasher.hash::<Bytes<W>>(key)) else { return row };
                *group = found as u32;
            }
            keys.len()
        },
    )
}

/// As [`resolve_short`], for up to [`WRITTEN_KEYS`] of any length.
#[inline(never)]
pub(super) fn resolve_padded<'k, const W: usize>(
    index: &mut KeyIndex<W>,
    hints: Hints,
    keys: &[PaddedKey<'k>],
    groups: &mut [u32],
) -> Taken {
    let probe = |&(bytes, len): &PaddedKey<'k>| Packed::prefix(bytes, len);
    match hints.append || hints.has_runs {
        true => resolve_in_turn(index, hints.append, keys, probe, groups),
        false => resolve_ahead::<W, WRITTEN_KEYS, _>(index, keys, probe, groups),
    }
}

/// Gives each key a new group if it should `append` them. Otherwise hashes only those that differ
/// from the key before.
#[inline(never)]
fn resolve_in_turn<'k, const W: usize, K>(
    index: &mut KeyIndex<W>,
    append: bool,
    keys: &[K],
    probe: impl Fn(&K) -> Packed<'k, W>,
    groups: &mut [u32],
) -> Taken {
    let (mut last, mut last_key) = (0, None);
    for (row, (group, key)) in groups.iter_mut().zip(keys).enumerate() {
        let key = probe(key);
        if append {
            last = index.append(key, ()).map_err(|full| (row, full))?;
        } else if last_key.is_none_or(|last_key| key != last_key) {
            let hash = index.hasher.hash::<Bytes<W>>(key);
            last = index.group(key, hash, || Ok(())).map_err(|full| (row, full))?;
            last_key = Some(key);
        }
        *group = last as u32;
    }
    Ok(())
}

/// Works on three of up to `N` keys at a time, so that their cache misses overlap: it prefetches the
/// slot of one, and the entry of an earlier one, and compares the key of one still earlier.
#[inline(always)]
fn resolve_ahead<'k, const W: usize, const N: usize, K>(
    index: &mut KeyIndex<W>,
    keys: &[K],
    probe: impl Fn(&K) -> Packed<'k, W>,
    groups: &mut [u32],
) -> Taken {
    /// How many rows lie between one stage and the next.
    const AHEAD: usize = 24;
    let (rows, hasher) = (keys.len(), index.hasher.clone());
    let (hashes, groups) = (&mut [0; N][..rows], &mut groups[..rows]);
    for (hash, key) in hashes.iter_mut().zip(keys) {
        *hash = hasher.hash::<Bytes<W>>(probe(key));
    }
    let mut finder = index.finder();
    hashes.iter().take(2 * AHEAD).for_each(|&hash| finder.prefetch_slot(hash));
    for (group, &hash) in groups.iter_mut().zip(&*hashes).take(AHEAD) {
        *group = finder.guess(hash);
    }
    for (row, key) in keys.iter().enumerate() {
        if let Some(&hash) = hashes.get(row + 2 * AHEAD) {
            finder.prefetch_slot(hash);
        }
        if let Some(&hash) = hashes.get(row + AHEAD) {
            groups[row + AHEAD] = finder.guess(hash);
        }
        let key = probe(key);
        if !finder.has_key(groups[row] as usize, key) {
            let group = index.group(key, hashes[row], || Ok(())).map_err(|full| (row, full))?;
            (groups[row], finder) = (group as u32, index.finder());
        }
    }
    Ok(())
}
