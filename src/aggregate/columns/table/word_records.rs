//! Quick paths for queries whose groups have only a row of words. Each record is then a key and one
//! piece, so many records can be written or merged in one tight loop.

use std::ops::Range;

use super::{
    encoder::BUFFERED_KEYS,
    keys::Keys,
    piece_tag::PieceTag,
    resolve::{KeyIndex, LookupHints, find_existing, resolve_padded, resolve_short},
    short_keys::{self, PaddedKey, ShortKey},
    states::{GroupStates, passing_rows},
};
use crate::{
    aggregate::{
        codec::{BytesCodec, Codec, Varint},
        columns::{
            data::BatchSlice,
            plan::Plan,
            words::{pack, packed_size, unpack},
        },
        function::Put,
        keys::{KeyHasher, Packed},
        partitions::{PartitionWriter, PieceHeader, Records, split_short},
        policy::BATCH,
        table::{Full, Tally},
    },
    hint::with_wide_instructions,
};

/// A record is built directly in its partition if its key is no longer than this. The key's length
/// then takes one byte. A larger bound covers more keys, but copies more padding.
const MAX_IN_PLACE_KEY: usize = 64;
/// The same bound for the record's only piece: the longest whose [`PieceHeader`] takes one byte.
const MAX_IN_PLACE_PIECE: usize = 62;

/// Evaluates `$body` with the constant `$WIDTH` equal to `$width` if that is 1 to 4, and otherwise
/// zero, which means that the width is known only at run time. A constant width lets the compiler
/// unroll the loops over a row, at the cost of a copy of the code for each width.
macro_rules! with_width {
    ($width:expr, $WIDTH:ident => $body:expr) => {
        with_width!(@arms $width, $WIDTH, $body, 1 2 3 4)
    };
    (@arms $width:expr, $WIDTH:ident, $body:expr, $($few:literal)*) => {
        match $width {
            $($few => {
                const $WIDTH: usize = $few;
                $body
            })*
            _ => {
                const $WIDTH: usize = 0;
                $body
            }
        }
    };
}

impl GroupStates {
    /// Writes each of `groups` to its partition as a record.
    pub(super) fn save_words<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &KeyIndex<W>,
        groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) {
        let mut keys = [PaddedKey::default(); BUFFERED_KEYS];
        for first in groups.clone().step_by(BUFFERED_KEYS) {
            let keys = &mut keys[..BUFFERED_KEYS.min(groups.end - first)];
            keys.iter_mut().zip(first..).for_each(|(key, group)| *key = index.padded_key(group));
            self.write_padded::<W>(plan, &index.hasher, keys, first, out);
        }
    }

    /// Takes rows from the start of `slice`, and returns how many. A row whose key is in the table
    /// is added to its group. Each other row passes the table: it gets a temporary row of words
    /// after those of the groups, which is then written as a record.
    pub(super) fn pass_words<const W: usize>(
        &mut self,
        plan: &Plan,
        Keys { index, encoder, .. }: &mut Keys<W>,
        mut slice: BatchSlice<'_, '_>,
        tally: &mut Tally,
        out: &mut PartitionWriter<'_>,
    ) -> Result<usize, Full> {
        self.widen_for(plan, &slice)?;
        let kept = index.len();
        let rows = slice.rows.len().min(self.capacity + passing_rows(self.capacity) - kept);
        slice.rows.end = slice.rows.start + rows;
        let (columns, types, mut room) = (slice.select(&plan.keys), &plan.key_types, None);
        let mut short = encoder.pack(&columns, types, &mut room, rows);

        let groups = &mut [0; BATCH][..rows];
        let passing = match &mut short {
            _ if rows == 0 => return Err(Full::Groups),
            // The table is empty, so every row passes it and needs no lookup.
            _ if kept == 0 => groups.iter_mut().zip(0..).map(|(group, row)| *group = row).count(),
            // The table is closed, and can look up only short keys. For any others it reports that
            // it is full, so that the engine flushes it.
            Some(keys) if W == 2 => separate_new_keys(index, keys, groups),
            _ => return Err(Full::Groups),
        };
        self.grow(kept + passing);
        plan.layout.update(&mut self.words, self.width, &slice, groups, false)?;
        tally.rows += (rows - passing) as u64;

        let mut written = Ok(rows);
        if let Some(keys) = short {
            self.write_short::<W>(plan, &index.hasher, &keys[..passing], kept, out);
        } else {
            let mut done = 0;
            while done < rows && written.is_ok() {
                let mut keys = [PaddedKey::default(); BUFFERED_KEYS];
                match encoder.write(&columns, types, done..rows, &mut keys) {
                    Ok(keys) => {
                        self.write_padded::<W>(plan, &index.hasher, keys, done, out);
                        done += keys.len();
                    }
                    Err(refusal) => written = Err((done, refusal)),
                }
            }
        }
        self.words.truncate(kept * self.width);
        self.grow(kept);
        written.or_else(|(done, refusal)| if done > 0 { Ok(done) } else { Err(refusal.into()) })
    }

    /// Writes a record for each of up to a [`BATCH`] of keys. Their rows of words are consecutive,
    /// and start at row `first`.
    #[inline(never)]
    fn write_short<const W: usize>(
        &mut self,
        plan: &Plan,
        hasher: &KeyHasher,
        keys: &[ShortKey],
        first: usize,
        out: &mut PartitionWriter<'_>,
    ) {
        let hashes = &mut [0; BATCH][..keys.len()];
        for (hash, key) in hashes.iter_mut().zip(keys) {
            *hash = hasher.hash::<BytesCodec<W>>(short_keys::probe(key));
        }
        let rows = (&self.words[first * self.width..], self.width, self.tag(plan).number());
        with_width!(self.width, WIDTH => {
            write_records::<_, WIDTH>(keys, short_keys::padded, hashes, rows, &mut self.packed, out);
        });
    }

    /// As [`write_short`](Self::write_short), for up to [`BUFFERED_KEYS`] of any length.
    #[inline(never)]
    fn write_padded<const W: usize>(
        &mut self,
        plan: &Plan,
        hasher: &KeyHasher,
        keys: &[PaddedKey<'_>],
        first: usize,
        out: &mut PartitionWriter<'_>,
    ) {
        let mut hashes = [0; BUFFERED_KEYS];
        for (hash, &(bytes, len)) in hashes.iter_mut().zip(keys) {
            *hash = hasher.hash::<BytesCodec<W>>(Packed::prefix(bytes, len));
        }
        let rows = (&self.words[first * self.width..], self.width, self.tag(plan).number());
        write_records::<_, 0>(keys, |&key| key, &hashes, rows, &mut self.packed, out);
    }

    /// Merges records, and stops at the first that the quick path cannot read: one with a long key
    /// or piece, with several pieces, or with anything but a row of words that fits this table's
    /// width.
    pub(super) fn merge_words<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &mut KeyIndex<W>,
        records: &mut Records<'_>,
        tally: &mut Tally,
    ) -> Result<(), Full> {
        let (width, mut groups) = (self.width, [0; BUFFERED_KEYS]);
        let most = BUFFERED_KEYS.min(self.unpacked.len() / width.max(1));
        let mut keys = [PaddedKey::default(); BUFFERED_KEYS];
        let mut short = [ShortKey::default(); BUFFERED_KEYS];
        while let (bytes, 0) = records.rest() {
            let (count, rest) = with_width!(width, WIDTH => {
                read_records::<WIDTH>(plan, bytes, &mut keys[..most], &mut self.unpacked, width)
            });
            let (keys, hints) = (&keys[..count], LookupHints::default());
            let result = match W == 2 && short_keys::from_padded(keys, &mut short) {
                true => resolve_short(index, hints, &short[..count], &mut groups),
                false => resolve_padded(index, hints, keys, &mut groups),
            };
            let taken = result.as_ref().map_or_else(|&(taken, _)| taken, |()| count);
            self.grow(index.len());
            plan.layout.merge(&mut self.words, width, &groups[..taken], &self.unpacked)?;
            tally.rows += taken as u64;
            if let Err((_, full)) = result {
                // Resume at the record that was not taken, which starts with its key's length byte.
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

/// Gives each key its group if it is in the index, and otherwise the next unused number after all
/// the groups. Moves the keys that are not in the index to the front, and returns their number.
fn separate_new_keys<const W: usize>(
    index: &KeyIndex<W>,
    keys: &mut [ShortKey],
    groups: &mut [u32],
) -> usize {
    let (finder, hasher, mut new) = (index.finder(), index.hasher.clone(), 0);
    for row in
        find_existing(index, keys, groups, &mut [0; BATCH]).iter().map(|&row| usize::from(row))
    {
        let key = short_keys::probe(&keys[row]);
        let hash = hasher.hash::<BytesCodec<W>>(key);
        let found = if finder.surely_lacks(hash) { None } else { finder.find(key, hash).ok() };
        groups[row] = found.unwrap_or_else(|| {
            keys[new] = keys[row];
            new += 1;
            index.len() + new - 1
        }) as u32;
    }
    new
}

/// Writes a record for each key, with one piece that holds `tag` and a row of `width` words.
/// `packed` is a buffer for one packed row.
#[inline(never)]
fn write_records<'k, K, const WIDTH: usize>(
    keys: &'k [K],
    padded: impl Fn(&'k K) -> PaddedKey<'k>,
    hashes: &[u64],
    (words, width, tag): (&[u64], usize, usize),
    packed: &mut [u8],
    out: &mut PartitionWriter<'_>,
) {
    #[inline(never)]
    fn write_long_record(
        key: &[u8],
        hash: u64,
        piece: (usize, &[u64]),
        to: &mut [u8],
        out: &mut PartitionWriter<'_>,
    ) {
        let len = pack(piece.1, to);
        out.write(<BytesCodec>::framed(key), hash, |out| out.put((Varint(piece.0), &to[..len])));
    }

    with_wide_instructions(
        #[inline(always)]
        || {
            let width = if WIDTH > 0 { WIDTH } else { width };
            for (row, (key, &hash)) in keys.iter().zip(hashes).enumerate() {
                let ((bytes, len), words) = (padded(key), &words[row * width..][..width]);
                let is_built = len <= MAX_IN_PLACE_KEY
                    && packed_size(width) < MAX_IN_PLACE_PIECE
                    && out.try_build::<{ 2 + MAX_IN_PLACE_KEY + MAX_IN_PLACE_PIECE }>(
                        hash,
                        #[inline(always)]
                        |record| {
                            // The record is: key length, key, piece header, tag, packed row.
                            record[0] = len as u8;
                            match (
                                bytes.first_chunk::<16>(),
                                bytes.first_chunk::<MAX_IN_PLACE_KEY>(),
                            ) {
                                (Some(key), _) if len <= 16 => record[1..17].copy_from_slice(key),
                                (_, Some(key)) => record[1..=MAX_IN_PLACE_KEY].copy_from_slice(key),
                                _ => record[1..=len].copy_from_slice(&bytes[..len]),
                            }
                            let piece = 1 + pack(words, &mut record[len + 3..]);
                            record[len + 1] = PieceHeader::of_piece(piece).encoded().0 as u8;
                            record[len + 2] = tag as u8;
                            len + 2 + piece
                        },
                    );
                if !is_built {
                    write_long_record(&bytes[..len], hash, (tag, words), packed, out);
                }
            }
        },
    );
}

/// Reads records from the front of `bytes` into `keys`, and unpacks their words into `rows`, which
/// have `width` words each. Returns how many records it read, and the bytes after them.
#[inline(never)]
fn read_records<'r, const WIDTH: usize>(
    plan: &Plan,
    mut bytes: &'r [u8],
    keys: &mut [PaddedKey<'r>],
    rows: &mut [u64],
    width: usize,
) -> (usize, &'r [u8]) {
    let (width, narrow) = (if WIDTH > 0 { WIDTH } else { width }, plan.layout.narrow_width());
    let own_tag = PieceTag::of_words(narrow < width).number() as u8;
    for (count, key) in keys.iter_mut().enumerate() {
        let Some((len, &[tag, ref packed @ ..], rest)) = split_short(bytes) else {
            return (count, bytes);
        };
        let row = &mut rows[count * width..][..width];
        if tag == own_tag {
            unpack(packed, row);
        } else if tag == PieceTag::NarrowWords.number() as u8 {
            unpack_narrow(packed, row, narrow);
        } else {
            return (count, bytes);
        }
        (*key, bytes) = ((&bytes[1..], len), rest);
    }
    (keys.len(), bytes)
}

/// Unpacks a row of `narrow` words into one of the full width.
#[inline(never)]
pub(super) fn unpack_narrow(packed: &[u8], row: &mut [u64], narrow: usize) {
    row.fill(0);
    unpack(packed, &mut row[..narrow]);
}
