//! The store for lists, concatenations and partial distinct counts.
//!
//! Each group's state is one byte string, of encoded values or of separators and strings. Merging
//! just appends bytes, so a saved state can be cut into pieces anywhere.

use std::ops::Range;

use super::{ropes::Ropes, store::StateStore};
use crate::{
    OutOfMemory, Shared,
    aggregate::{
        codec::{BytesCodec, Encode, Varint},
        columns::{
            Array, Column, Type, Values,
            data::{
                BitmapBuilder,
                encoding::{self, Encoded},
            },
            plan::StoreKind,
        },
        keys::{KeyHasher, Packed},
        policy::{MAX_GROUPS, MIN_GROUPS},
        table::Index,
    },
};

/// The longest encoded pair of a group and a value that is checked for repeats. A larger bound
/// removes more repeats, but each pair is copied to the stack and kept a second time in the index.
const LONGEST_SEEN: usize = 256;

pub(super) struct Lists {
    kind: StoreKind,
    ropes: Ropes,
    /// The pairs of a group and a value that have been added. Only [`StoreKind::Different`] uses
    /// this.
    seen: Index<BytesCodec, (), Shared>,
}

impl Lists {
    pub(super) fn new(kind: StoreKind, context: &Shared, hasher: &KeyHasher) -> Self {
        Self { kind, ropes: Ropes::new(context), seen: Index::new(context.clone(), hasher.clone()) }
    }
}

/// Whether `group` is known to have `value` already. If not, remembers the pair if memory allows.
///
/// A repeat that is missed does no harm, since the later stage removes them all.
fn is_repeat(seen: &mut Index<BytesCodec, (), Shared>, group: usize, value: impl Encode) -> bool {
    let (pair, mut bytes) = ((Varint(group), value), [0; LONGEST_SEEN]);
    let Some(bytes) = bytes.get_mut(..pair.size()) else { return false };
    pair.copy_to(bytes);
    if seen.len() == seen.capacity() && seen.len() < MAX_GROUPS {
        _ = seen.reserve((2 * seen.len()).max(MIN_GROUPS), 0);
    }
    let (key, known) = (Packed::new(bytes), seen.len());
    seen.group(key, seen.hasher.hash::<BytesCodec>(key), || Ok(())).is_ok_and(|found| found < known)
}

impl StateStore for Lists {
    fn reserve_groups(&mut self, capacity: usize) -> Result<(), OutOfMemory> {
        self.ropes.reserve_groups(capacity)
    }

    fn grow(&mut self, groups: usize) {
        self.ropes.grow(groups);
    }

    fn overhead(&self) -> usize {
        self.ropes.overhead()
    }

    fn reserve(
        &mut self,
        group: usize,
        column: &Column<'_>,
        row: usize,
    ) -> Result<(), OutOfMemory> {
        let mut size = 0;
        match &self.kind {
            StoreKind::Joined(separator) => size = separator.len() + column.string(row).len(),
            StoreKind::All(data_type) | StoreKind::Different(data_type) => {
                column.for_each_value(row, |column, row| {
                    size += Encoded { column, data_type, row, canonical: false }.size();
                });
            }
            StoreKind::One(_) => unreachable!("that is another store"),
        }
        self.ropes.reserve(group, size)
    }

    fn update(&mut self, group: usize, column: &Column<'_>, row: usize) {
        let mut append = |bytes: &[u8]| self.ropes.append(group, bytes);
        match &self.kind {
            StoreKind::Joined(separator) => (&**separator, column.string(row)).encode(&mut append),
            StoreKind::All(data_type) => column.for_each_value(row, |column, row| {
                Encoded { column, data_type, row, canonical: false }.encode(&mut append);
            }),
            StoreKind::Different(data_type) => column.for_each_value(row, |column, row| {
                let value = Encoded { column, data_type, row, canonical: true };
                if !column.is_null(row) && !is_repeat(&mut self.seen, group, value) {
                    value.encode(&mut append);
                }
            }),
            StoreKind::One(_) => unreachable!("that is another store"),
        }
    }

    fn save(&self, group: usize, write: &mut dyn FnMut(&[u8])) {
        self.ropes.for_each_part(group, write);
    }

    fn merge(&mut self, group: usize, piece: &[u8]) -> Result<(), OutOfMemory> {
        self.ropes.reserve(group, piece.len()).map(|()| self.ropes.append(group, piece))
    }

    fn size(&self, group: usize) -> usize {
        self.ropes.len(group).unwrap_or(0)
    }

    fn output(&self, groups: Range<usize>) -> Array {
        let mut data = Vec::with_capacity(groups.clone().map(|group| self.size(group)).sum());
        let (mut offsets, mut validity) = (vec![0], BitmapBuilder::all_set(groups.len()));
        for (row, group) in groups.enumerate() {
            if self.ropes.len(group).is_none() {
                validity.clear(row);
            }
            // Every string is stored after a separator, so the first separator is dropped here.
            let mut skipped =
                if let StoreKind::Joined(separator) = &self.kind { separator.len() } else { 0 };
            self.ropes.for_each_part(group, |part| {
                data.extend_from_slice(part.get(skipped..).unwrap_or_default());
                skipped = skipped.saturating_sub(part.len());
            });
            offsets.push(data.len() as i64);
        }
        let values = match &self.kind {
            StoreKind::All(data_type) | StoreKind::Different(data_type) => {
                lists(data_type, offsets, &data)
            }
            _ => Values::Bytes { offsets, data },
        };
        Array::new(values, validity.into_validity())
    }

    fn clear(&mut self) {
        self.ropes.clear();
        self.seen.clear();
    }
}

/// Decodes lists whose encoded items lie end to end in `data`. `offsets` gives their bounds in
/// bytes, and is converted to bounds in items.
fn lists(data_type: &Type, mut offsets: Vec<i64>, data: &[u8]) -> Values {
    let (mut rest, mut items) = (data, 0);
    for offset in &mut offsets {
        while data.len() - rest.len() < *offset as usize {
            encoding::skip(data_type, &mut rest);
            items += 1;
        }
        *offset = items as i64;
    }
    Values::List { offsets, items: Box::new(encoding::decode_all(data_type, items, data)) }
}
