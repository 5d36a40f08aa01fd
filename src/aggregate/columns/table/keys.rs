//! A batch of keys to group numbers.
//!
//! There are three ways to find a key's group, and each batch takes the quickest that its data
//! allows: through an array for small integers and dictionary codes, packed in two words if every
//! key is short, or else written out in a buffer. All three end in the same index, so they can follow
//! each other freely.

use super::{
    direct::{Direct, UNKNOWN},
    encoder::{Encoder, PaddedKey, WRITTEN_KEYS},
    resolve::{resolve_padded, resolve_short},
};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        codec::{Bytes, Encode},
        columns::{Column, Type, data::encoding::EncodedRow},
        table::{Full, Index, KeyHasher, Packed},
    },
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
                self.direct.learn_row(column, row, *group);
            }
        } else {
            self.by_hash(columns, types, hints, groups)?;
            match unknown {
                // Sorted keys have left the array's range behind them.
                Some(_) if hints.has_runs && self.index.len() > before => self.direct.abandon(),
                Some(_) => self.direct.learn(column, groups),
                None => {}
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
