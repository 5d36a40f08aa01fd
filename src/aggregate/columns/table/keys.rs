//! A batch of keys to group numbers.
//!
//! A key is the [encoding](super::super::data::encoding) of its values, one after the other. There
//! are three ways to find its group, and each batch takes the quickest that its data allows: through
//! an array for small integers and dictionary codes, packed in a register if every key is short, or
//! else written out in a buffer. All three end in the same index, so they can follow each other freely.

use allocator_api2::vec::Vec;

use super::direct::{Direct, UNKNOWN};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        Fixed,
        codec::{Bytes, Encode, Varint},
        columns::{
            Column, Type,
            data::{Mask, Number, encoding::EncodedRow, with_number},
        },
        policy::{BATCH, UNCACHED_GROUPS},
        table::{Full, Index, KeyHasher, Packed},
    },
};

/// How many keys are written out at a time, and the bytes that they may take unless one is longer.
const WRITTEN_KEYS: usize = 128;
const WRITTEN_BYTES: usize = 12 << 10;
/// The room after each written key, so that short strings are copied in one load and one store.
const PADDING: usize = 16;
/// For how many batches keys are not packed after one had a long key.
const BATCHES_AFTER_LONG_KEY: u8 = 32;

/// What is known of the rows before they are looked up.
#[derive(Clone, Copy)]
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
    pub(super) index: Index<Bytes<W>, (), Shared>,
    direct: Direct,
    written: Vec<u8, Shared>,
    batches_until_packing: u8,
}

impl<const W: usize> Keys<W> {
    pub(super) fn new(context: &Shared, hasher: KeyHasher) -> Self {
        Self {
            index: Index::new(context.clone(), hasher),
            direct: Direct::new(context),
            written: Vec::new_in(context.clone()),
            batches_until_packing: 0,
        }
    }

    pub(super) fn overhead(&self) -> usize {
        self.index.overhead() + self.direct.bytes() + self.written.len()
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
    pub(super) fn one(&mut self, key: impl Encode) -> Result<u32, Full> {
        let size = key.size();
        self.make_room_to_write(size)?;
        key.copy_to(&mut self.written[..size]);
        let key = Packed::new(&self.written[..size]);
        Ok(self.index.group(key, self.index.hasher.hash::<Bytes<W>>(key), || Ok(()))? as u32)
    }

    /// The buffer does not stay larger than usual, or it would crowd out groups.
    fn make_room_to_write(&mut self, size: usize) -> Result<(), OutOfMemory> {
        let len = self.written.len();
        if len < size || (len > WRITTEN_BYTES && len > 2 * size) {
            self.written = Vec::new_in(self.written.allocator().clone());
            let size = if size < WRITTEN_BYTES { (2 * size).min(WRITTEN_BYTES) } else { size };
            self.written.try_reserve_exact(size)?;
            self.written.resize(size, 0);
        }
        Ok(())
    }

    fn by_hash(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        hints: Hints,
        groups: &mut [u32],
    ) -> Taken {
        if W == 2 && self.batches_until_packing == 0 {
            let mut keys = [0; BATCH];
            let keys = &mut keys[..groups.len()];
            if pack(columns, types, keys) {
                let words = |key: u128| std::array::from_fn(|at| (key >> (64 * (at % 2))) as u64);
                return resolve(&mut self.index, hints, groups, keys, |&key| {
                    Packed::from_words(words(key))
                });
            }
            self.batches_until_packing = BATCHES_AFTER_LONG_KEY;
        }
        self.batches_until_packing = self.batches_until_packing.saturating_sub(1);

        let mut done = 0;
        while done < groups.len() {
            let mut spans = [(0, 0); WRITTEN_KEYS];
            let spans = &mut spans[..WRITTEN_KEYS.min(groups.len() - done)];
            let count =
                self.write(columns, types, done, spans).map_err(|full| (done, full.into()))?;
            let (groups, written) = (&mut groups[done..done + count], &self.written[..]);
            let key =
                |&(start, end): &(usize, usize)| Packed::prefix(&written[start..], end - start);
            resolve(&mut self.index, hints, groups, &spans[..count], key)
                .map_err(|(taken, full)| (done + taken, full))?;
            done += count;
        }
        Ok(())
    }

    /// Writes out the keys of some rows from `first` on, a column at a time. Returns how many, and
    /// leaves in `spans` where each starts and ends.
    fn write(
        &mut self,
        columns: &[Column<'_>],
        types: &[Type],
        first: usize,
        spans: &mut [(usize, usize)],
    ) -> Result<usize, OutOfMemory> {
        let mut fixed = PADDING;
        for (column, data_type) in columns.iter().zip(types) {
            match data_type.width() {
                Some(width) => fixed += 1 + width,
                None => column
                    .slice(first..first + spans.len())
                    .for_each_string(spans.iter_mut(), |span, _, len| {
                        span.1 += Varint(len + 1).size() + len
                    }),
            }
        }
        let (mut count, mut total) = (0, 0);
        while let Some(span) = spans.get_mut(count)
            && (count == 0 || total + fixed + span.1 <= WRITTEN_BYTES)
        {
            (*span, total, count) = ((total, total), total + fixed + span.1, count + 1);
        }
        self.make_room_to_write(total)?;

        let out = &mut self.written[..];
        for (column, data_type) in columns.iter().zip(types) {
            let (column, mut nulls) = (column.slice(first..first + count), Mask::NONE);
            column.mask_nulls(&mut nulls);
            let ends = spans[..count].iter_mut().map(|span| &mut span.1).enumerate();
            with_number!(data_type, T => {
                for ((row, end), &value) in ends.zip(column.numbers::<T>(&mut None)) {
                    let kept = nulls.keeps(row);
                    let bits = if kept { T::canonical(value).bits() } else { 0 };
                    let target = &mut out[*end..*end + 1 + T::SIZE];
                    target[0] = kept.into();
                    target[1..].copy_from_slice(&bits.to_le_bytes()[..T::SIZE]);
                    *end += 1 + T::SIZE;
                }
            }, _ => column.for_each_string(ends, |(row, end), bytes, len| {
                let (length, len) = if nulls.keeps(row) { (len + 1, len) } else { (0, 0) };
                if let Some(padded) = bytes.first_chunk::<PADDING>().filter(|_| len <= PADDING) {
                    let target = &mut out[*end..*end + 1 + PADDING];
                    target[0] = length as u8;
                    target[1..].copy_from_slice(padded);
                    *end += 1 + len;
                } else {
                    let value = (Varint(length), &bytes[..len]);
                    value.copy_to(&mut out[*end..][..value.size()]);
                    *end += value.size();
                }
            }));
        }
        Ok(count)
    }
}

/// Packs each key into 128 bits as [`Packed`] has it, unless one is too long.
fn pack(columns: &[Column<'_>], types: &[Type], keys: &mut [u128]) -> bool {
    let mut values = columns.iter().zip(types);
    values.next().is_none_or(|(column, data_type)| pack_column::<true>(column, data_type, keys))
        && values.all(|(column, data_type)| pack_column::<false>(column, data_type, keys))
}

/// Appends a column's value to each key. The `FIRST` has nothing before it, and needs no shift.
fn pack_column<const FIRST: bool>(
    column: &Column<'_>,
    data_type: &Type,
    keys: &mut [u128],
) -> bool {
    const SHORT: usize = Packed::<2>::SHORT;
    let mut longest = 0;
    let mut append = |key: &mut u128, value: u128, size: usize| {
        let (before, len) = if FIRST { (0, 0) } else { (*key, (*key >> (8 * SHORT)) as usize) };
        longest = longest.max(len + size);
        let length = (size as u128) << (8 * SHORT);
        *key = before.wrapping_add(length) | value.wrapping_shl(8 * len as u32);
    };

    // NULLs are few, so they are packed as values, and then put right.
    let (mut nulls, mut before) = (Mask::NONE, None);
    column.mask_nulls(&mut nulls);
    if nulls.any() && !FIRST {
        before.insert([0; BATCH])[..keys.len()].copy_from_slice(keys);
    }
    with_number!(data_type, T => {
        for (key, &value) in keys.iter_mut().zip(column.numbers::<T>(&mut None)) {
            append(key, T::canonical(value).bits() << 8 | 1, 1 + T::SIZE);
        }
    }, _ => column.for_each_string(keys.iter_mut(), |key, bytes, len| {
        let [low, high] = Packed::<2>::prefix(bytes, len.min(SHORT)).words();
        append(key, (u128::from(high) << 64 | u128::from(low)) << 8 | (len as u128 + 1), 1 + len);
    }));
    let null_size = 1 + data_type.width().unwrap_or(0);
    nulls.for_each_left_out(|row| {
        keys[row] = before.as_ref().map_or(0, |before| before[row]);
        append(&mut keys[row], 0, null_size);
    });
    longest <= SHORT
}

/// Finds or adds the group of each of `keys`, which `probe` turns into the form that is looked up.
#[inline(always)]
fn resolve<'k, const W: usize, K>(
    index: &mut Index<Bytes<W>, (), Shared>,
    hints: Hints,
    groups: &mut [u32],
    keys: &[K],
    probe: impl Fn(&K) -> Packed<'k, W>,
) -> Taken {
    /// How many rows ahead an entry is prefetched. Its slot is prefetched twice as far ahead.
    const AHEAD: usize = 16;
    let hasher = index.hasher.clone();
    let hash = |key| hasher.hash::<Bytes<W>>(key);
    let rows = groups.iter_mut().zip(keys).enumerate();
    if hints.append {
        for (row, (group, key)) in rows {
            *group = index.append(probe(key), ()).map_err(|full| (row, full))? as u32;
        }
    } else if hints.has_runs {
        let mut last = usize::MAX;
        for (row, (group, key)) in rows {
            let key = probe(key);
            if !index.has_key(last, key) {
                last = index.group(key, hash(key), || Ok(())).map_err(|full| (row, full))?;
            }
            *group = last as u32;
        }
    } else if index.len() < UNCACHED_GROUPS {
        for (row, (group, key)) in rows {
            let key = probe(key);
            *group = index.group(key, hash(key), || Ok(())).map_err(|full| (row, full))? as u32;
        }
    } else {
        let mut hashes = [0; BATCH + 2 * AHEAD];
        hashes.iter_mut().zip(keys).for_each(|(slot, key)| *slot = hash(probe(key)));
        hashes[..2 * AHEAD].iter().for_each(|&hash| index.prefetch_slot(hash));
        for ((row, (group, key)), ahead) in rows.zip(hashes.array_windows::<{ 2 * AHEAD + 1 }>()) {
            index.prefetch_slot(ahead[2 * AHEAD]);
            index.prefetch_entry(ahead[AHEAD]);
            *group =
                index.group(probe(key), ahead[0], || Ok(())).map_err(|full| (row, full))? as u32;
        }
    }
    Ok(())
}
