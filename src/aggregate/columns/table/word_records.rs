//! Records of groups that have nothing but a row of words, which are written and merged in batches.

use std::ops::Range;

use super::{
    States,
    encoder::{PaddedKey, WRITTEN_KEYS},
    keys::{Hints, KeyIndex, Keys, resolve_padded},
};
use crate::{
    aggregate::{
        codec::{Bytes, Codec, Varint},
        columns::{
            plan::{Plan, Tag},
            words::{Slice, pack, packed_size, unpack},
        },
        function::Put,
        partitions::{Header, Records, Writer, split_short},
        policy::BATCH,
        table::{Full, KeyHasher, Packed, Tally},
    },
    hint::with_wide_instructions,
};

/// A record is built in place if its key and its only piece are no longer than these, so that each
/// has a length of one byte.
const SHORT_KEY: usize = 64;
const SHORT_PIECE: usize = 62;

/// The numbers of the rows of a batch, for rows that each are a group of their own.
static OWN_GROUPS: [u32; BATCH] = {
    let (mut groups, mut row) = ([0; BATCH], 0);
    while row < BATCH {
        groups[row] = row as u32;
        row += 1;
    }
    groups
};

impl States {
    pub(super) fn save_words<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &KeyIndex<W>,
        groups: Range<usize>,
        out: &mut Writer<'_>,
    ) {
        let mut keys = [PaddedKey::default(); WRITTEN_KEYS];
        for first in groups.clone().step_by(WRITTEN_KEYS) {
            let keys = &mut keys[..WRITTEN_KEYS.min(groups.end - first)];
            keys.iter_mut().zip(first..).for_each(|(key, group)| *key = index.padded_key(group));
            self.write::<W>(plan, &index.hasher, keys, first, out);
        }
    }

    /// Writes each of the first rows of `batch` as a record, and returns how many. The table is
    /// empty, and only its rows of words are used.
    pub(super) fn pass_words<const W: usize>(
        &mut self,
        plan: &Plan,
        Keys { index, encoder, .. }: &mut Keys<W>,
        mut batch: Slice<'_, '_>,
        out: &mut Writer<'_>,
    ) -> Result<usize, Full> {
        if self.is_narrow(plan) && plan.layout.needs_full_width(&batch) {
            self.widen(plan)?;
        }
        let rows = batch.rows.len().min(self.capacity);
        if rows == 0 {
            return Err(Full::Groups);
        }
        batch.rows.end = batch.rows.start + rows;
        self.words.clear();
        self.grow(rows);
        plan.layout.update(&mut self.words, self.width, &batch, &OWN_GROUPS[..rows], false)?;

        let (columns, types, mut room) = (batch.select(&plan.keys), &plan.key_types, None);
        let packed = encoder.pack(&columns, types, &mut room, rows);
        let (mut done, mut refusal) = (0, None);
        while done < rows && refusal.is_none() {
            let mut keys = [PaddedKey::default(); WRITTEN_KEYS];
            let keys = match packed {
                Some(packed) => {
                    let pairs = keys.iter_mut().zip(&packed[done..]);
                    let len = pairs.map(|(key, packed)| *key = (packed, packed[15].into())).count();
                    Ok(&keys[..len])
                }
                None => encoder.write(&columns, types, done..rows, &mut keys),
            };
            let keys = keys.map_err(|error| refusal = Some(error)).unwrap_or_default();
            self.write::<W>(plan, &index.hasher, keys, done, out);
            done += keys.len();
        }
        self.words.clear();
        refusal.filter(|_| done == 0).map_or(Ok(done), |refusal| Err(refusal.into()))
    }

    /// Writes up to [`WRITTEN_KEYS`], each with its row of words from the row `first` on.
    #[inline(never)]
    fn write<const W: usize>(
        &mut self,
        plan: &Plan,
        hasher: &KeyHasher,
        keys: &[PaddedKey<'_>],
        first: usize,
        out: &mut Writer<'_>,
    ) {
        let mut hashes = [0; WRITTEN_KEYS];
        for (hash, &(bytes, len)) in hashes.iter_mut().zip(keys) {
            *hash = hasher.hash::<Bytes<W>>(Packed::prefix(bytes, len));
        }
        let (tag, words) = (self.tag(plan).number(), &self.words[first * self.width..]);
        write_records(keys, &hashes, (words, self.width, tag), &mut self.packed, out);
    }

    /// Merges records up to the first that is not short, or has not just a row of this table's width.
    pub(super) fn merge_words<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &mut KeyIndex<W>,
        records: &mut Records<'_>,
        tally: &mut Tally,
    ) -> Result<(), Full> {
        let (width, mut groups) = (self.width, [0; WRITTEN_KEYS]);
        let most = WRITTEN_KEYS.min(self.unpacked.len() / width.max(1));
        let mut keys = [PaddedKey::default(); WRITTEN_KEYS];
        while let (bytes, 0) = records.rest() {
            let (count, rest) =
                read_records(plan, bytes, &mut keys[..most], (&mut self.unpacked, width));
            let result = resolve_padded(index, Hints::default(), &keys[..count], &mut groups);
            let taken = result.as_ref().map_or_else(|&(taken, _)| taken, |()| count);
            self.grow(index.len());
            plan.layout.merge(&mut self.words, width, &groups[..taken], &self.unpacked)?;
            tally.rows += taken as u64;
            if let Err((_, full)) = result {
                // The record that was not taken starts with the byte before its key.
                *records = Records::new(&bytes[bytes.len() - keys[taken].0.len() - 1..]);
                return Err(full);
            }
            *records = Records::new(rest);
            if count < most {
                break;
            }
        }
        Ok(())
    }
}

/// Writes each key with a row of `width` words, in a piece that has `tag`. `packed` has room for one.
fn write_records(
    keys: &[PaddedKey<'_>],
    hashes: &[u64],
    (words, width, tag): (&[u64], usize, usize),
    packed: &mut [u8],
    out: &mut Writer<'_>,
) {
    #[inline(never)]
    fn write_any(
        key: &[u8],
        hash: u64,
        piece: (usize, &[u64]),
        to: &mut [u8],
        out: &mut Writer<'_>,
    ) {
        let len = pack(piece.1, to);
        out.write(<Bytes>::framed(key), hash, |out| out.put((Varint(piece.0), &to[..len])));
    }

    let longest_key = (packed_size(width) < SHORT_PIECE).then_some(SHORT_KEY);
    with_wide_instructions(
        #[inline(always)]
        || {
            for (row, (&(bytes, len), &hash)) in keys.iter().zip(hashes).enumerate() {
                let words = &words[row * width..][..width];
                let is_built = Some(len) <= longest_key
                    && out.try_build::<{ 2 + SHORT_KEY + SHORT_PIECE }>(
                        hash,
                        #[inline(always)]
                        |record| {
                            record[0] = len as u8;
                            match (bytes.first_chunk::<16>(), bytes.first_chunk::<SHORT_KEY>()) {
                                (Some(key), _) if len <= 16 => record[1..17].copy_from_slice(key),
                                (_, Some(key)) => record[1..=SHORT_KEY].copy_from_slice(key),
                                _ => record[1..=len].copy_from_slice(&bytes[..len]),
                            }
                            let piece = 1 + pack(words, &mut record[len + 3..]);
                            record[len + 1] = Header::of_piece(piece).encoded().0 as u8;
                            record[len + 2] = tag as u8;
                            len + 2 + piece
                        },
                    );
                if !is_built {
                    write_any(&bytes[..len], hash, (tag, words), packed, out);
                }
            }
        },
    );
}

/// Takes records from the front of `bytes`, into `keys` and into rows of `width` words. Returns how
/// many, and the bytes after them.
#[inline(never)]
fn read_records<'r>(
    plan: &Plan,
    mut bytes: &'r [u8],
    keys: &mut [PaddedKey<'r>],
    (rows, width): (&mut [u64], usize),
) -> (usize, &'r [u8]) {
    let narrow = plan.layout.narrow_width();
    if narrow < width {
        rows[..keys.len() * width].fill(0);
    }
    for (count, key) in keys.iter_mut().enumerate() {
        let Some((len, [tag, packed @ ..], rest)) = split_short(bytes) else {
            return (count, bytes);
        };
        let saved = match Tag::of((*tag).into()) {
            Tag::NarrowWords => narrow,
            Tag::FullWords if narrow < width => width,
            _ => return (count, bytes),
        };
        unpack(packed, &mut rows[count * width..][..saved]);
        (*key, bytes) = ((&bytes[1..], len), rest);
    }
    (keys.len(), bytes)
}
