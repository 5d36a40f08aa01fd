//! From the key columns of a slice to group numbers.
//!
//! There are three ways to find a key's group, and each slice takes the quickest that its data
//! allows:
//!
//! 1. A single column of small integers or dictionary codes goes through a [`DirectMap`].
//! 2. If every key is short, each is packed in two words and hashed.
//! 3. Otherwise the keys are written to a buffer and hashed as padded keys.
//!
//! All three get their group numbers from the same index, so each slice can take a different way.

use super::{
    direct::{DirectMap, UNKNOWN},
    encoder::{BUFFERED_KEYS, KeyEncoder},
    resolve::{KeyIndex, LookupHints, LookupResult, resolve_padded, resolve_short},
    short_keys::PaddedKey,
};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        codec::{BytesCodec, Encode},
        columns::{Column, Type, data::encoding::EncodedRow},
        keys::{KeyHasher, Packed},
        table::{Full, Index},
    },
};

/// If the direct map misses at most one row in this many, the missed keys are looked up one at a
/// time. With more misses it is quicker to hash the whole slice, which costs less for each key.
const FEW_UNKNOWN_DIVISOR: usize = 4;
/// A direct map is considered only if more than one row in this many had a key that was already
/// known. A larger number builds the map sooner, and more often in vain.
const MIN_REPEATS_DIVISOR: usize = 16;

/// A table's keys. The index keeps a key inline in two words, or in four if all keys have a fixed
/// size that is too large for two words and fits in four.
pub(super) enum AnyKeys {
    Narrow(Keys<2>),
    Wide(Keys<4>),
}

/// Evaluates `$body` with `$keys` bound to the [`Keys`] of either width.
macro_rules! with_keys {
    ($any:expr, $keys:ident => $body:expr) => {
        match $any {
            AnyKeys::Narrow($keys) => $body,
            AnyKeys::Wide($keys) => $body,
        }
    };
}
pub(super) use with_keys;

/// The index of a table's keys, and the two helpers that prepare and avoid lookups in it.
pub(super) struct Keys<const W: usize> {
    pub(super) index: KeyIndex<W>,
    pub(super) encoder: KeyEncoder,
    direct: DirectMap,
}

impl<const W: usize> Keys<W> {
    pub(super) fn new(context: &Shared, hasher: KeyHasher) -> Self {
        Self {
            index: Index::new(context.clone(), hasher),
            direct: DirectMap::new(context),
            encoder: KeyEncoder::new(context),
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

    /// Writes the group of each row of the key `columns` to `groups`, and adds the keys that are
    /// new.
    pub(super) fn look_up(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        hints: LookupHints,
        groups: &mut [u32],
    ) -> LookupResult {
        let key = |row| EncodedRow { columns, types, row, canonical: true };
        let column = match columns {
            [column] if !hints.append => column,
            [] if !hints.append => {
                groups.fill(self.look_up_one(key(0)).map_err(|full| (0, full))?);
                return Ok(());
            }
            _ => return self.look_up_by_hash(columns, types, hints, groups),
        };
        let before = self.index.len();
        let unknown = self.direct.translate(column, hints.batch, groups);
        if unknown == Some(0) {
            return Ok(());
        }
        if unknown.is_some_and(|unknown| unknown <= groups.len() / FEW_UNKNOWN_DIVISOR) {
            for (row, group) in
                groups.iter_mut().enumerate().filter(|(_, group)| **group == UNKNOWN)
            {
                *group = self.look_up_one(key(row)).map_err(|full| (row, full))?;
                self.direct.learn_row(column, row, *group);
            }
        } else {
            self.look_up_by_hash(columns, types, hints, groups)?;
            match unknown {
                // The input seems sorted and has moved past the map's range, so it will not return.
                Some(_) if hints.has_streaks && self.index.len() > before => self.direct.abandon(),
                Some(_) => self.direct.learn(column, groups),
                None => {}
            }
        }
        // A direct map is worth building only if keys repeat, other than in streaks.
        if !hints.has_streaks
            && self.index.len() - before < groups.len() - groups.len() / MIN_REPEATS_DIVISOR
        {
            self.direct.cover_key_range(column, self.index.len(), |group| self.index.get(group).0);
        }
        Ok(())
    }

    /// Finds or adds the group of one key.
    #[inline(never)]
    fn look_up_one(&mut self, key: impl Encode) -> Result<u32, Full> {
        let key = Packed::new(self.encoder.write_one(key)?);
        Ok(self.index.group(key, self.index.hasher.hash::<BytesCodec<W>>(key), || Ok(()))? as u32)
    }

    /// As [`look_up`](Self::look_up), without the direct map.
    fn look_up_by_hash(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        hints: LookupHints,
        groups: &mut [u32],
    ) -> LookupResult {
        let (rows, index) = (groups.len(), &mut self.index);
        if W == 2
            && let Some(keys) = self.encoder.pack(columns, types, &mut None, rows)
        {
            return resolve_short(index, hints, keys, groups);
        }
        let mut done = 0;
        while done < rows {
            let mut keys = [PaddedKey::default(); BUFFERED_KEYS];
            let keys = (self.encoder.write(columns, types, done..rows, &mut keys))
                .map_err(|refusal| (done, refusal.into()))?;
            resolve_padded(index, hints, keys, &mut groups[done..])
                .map_err(|(taken, full)| (done + taken, full))?;
            done += keys.len();
        }
        Ok(())
    }
}
