//! Saving a table's groups as records, and merging records back into a table.
//!
//! Each piece of a record starts with a [`PieceTag`]. The first piece holds the group's row of
//! words, if the query has any. Records with no other piece take the quicker paths in
//! [`word_records`](super::word_records).

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    piece_tag::PieceTag, resolve::KeyIndex, states::GroupStates, word_records::unpack_narrow,
};
use crate::aggregate::{
    Error,
    codec::{BytesCodec, Codec, Varint},
    columns::{
        Array,
        data::encoding::EncodedRow,
        plan::Plan,
        words::{pack, unpack},
    },
    function::Put,
    keys::Packed,
    partitions::{PartitionWriter, Records},
    policy::BATCH,
    table::{Full, Tally},
};

/// How many saved rows are gathered before they are merged, one aggregate at a time. More rows
/// spread the setup of each loop further, and take more stack.
const MAX_GATHERED: usize = 256;
/// Roughly the most bytes that accumulators are asked to save at once, unless one group has more.
/// More would take fewer calls, but the saved arrays are not charged to the account.
const SAVED_BYTES: usize = 32 << 10;

impl GroupStates {
    /// Writes each of `groups` to its partition as a record.
    pub(super) fn save<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &KeyIndex<W>,
        mut groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) -> Result<(), Error> {
        if plan.has_only_words() {
            self.save_words(plan, index, groups, out);
            return Ok(());
        }
        self.accumulators.grow(plan, index.len())?;
        while !groups.is_empty() {
            let most = (SAVED_BYTES / self.accumulators.group_size().max(1)).clamp(1, BATCH);
            let some = groups.start..groups.end.min(groups.start + most);
            let arrays = self.accumulators.save(plan, some.clone())?;
            let saved: Vec<Vec<_>> =
                arrays.iter().map(|arrays| arrays.iter().map(Array::as_column).collect()).collect();
            for (row, group) in some.clone().enumerate() {
                out.write(
                    BytesCodec::<W>::framed(index.get(group).0),
                    index.hash_of(group),
                    |out| {
                        if self.width > 0 {
                            let len = pack(
                                &self.words[group * self.width..][..self.width],
                                &mut self.packed,
                            );
                            out.put((Varint(self.tag(plan).number()), &self.packed[..len]));
                        }
                        for (at, store) in self.stores.iter().enumerate() {
                            store.save(group, &mut |piece| {
                                out.put((Varint(PieceTag::Store(at).number()), piece))
                            });
                        }
                        for (at, (columns, custom)) in saved.iter().zip(&plan.customs).enumerate() {
                            let values = EncodedRow {
                                columns,
                                types: &custom.saved_types,
                                row,
                                canonical: false,
                            };
                            out.put((Varint(PieceTag::Custom(at).number()), values));
                        }
                    },
                );
            }
            groups.start = some.end;
        }
        Ok(())
    }

    /// Merges `records` into the table until none is left or the table is full. What has been
    /// merged is removed from `records`, even if that is only some pieces of a record.
    pub(super) fn merge<const W: usize>(
        &mut self,
        plan: &Plan,
        index: &mut KeyIndex<W>,
        records: &mut Records<'_>,
        tally: &mut Tally,
    ) -> Result<(), Full> {
        let mut gathered = Gathered {
            groups: [0; MAX_GATHERED],
            rows: 0,
            saved: SmallVec::new(),
            bytes: 0,
            grown: 0,
        };
        let (mut left, mut merged) = (*records, 0);
        let result = self.gather(plan, index, (&mut left, &mut merged), &mut gathered);
        *records = left;
        tally.rows += merged;
        self.merge_gathered(plan, index.len(), &mut gathered)?;
        result
    }

    /// Finds each record's group and goes through its pieces, counting whole records in `merged`.
    /// Rows of words and custom states collect in `gathered`, whose remainder the caller must
    /// merge.
    #[inline(always)]
    fn gather<'r, const W: usize>(
        &mut self,
        plan: &Plan,
        index: &mut KeyIndex<W>,
        (records, merged): (&mut Records<'r>, &mut u64),
        gathered: &mut Gathered<'r>,
    ) -> Result<(), Full> {
        let hasher = index.hasher.clone();
        let max_rows = MAX_GATHERED.min(self.unpacked.len() / plan.layout.full_width().max(1));
        while let Some(mut record) = records.first::<BytesCodec<W>>() {
            // A key or a piece is padded with the bytes that follow it in the buffer, so that it
            // can be read with loads of a fixed size.
            let bytes = records.rest().0;
            let padded = |part: &[u8]| &bytes[part.as_ptr().addr() - bytes.as_ptr().addr()..];
            let key = Packed::prefix(padded(record.key), record.key.len());
            let group = index.group(key, hasher.hash::<BytesCodec<W>>(key), || Ok(()))?;
            while let Some(piece) = record.piece {
                let (tag, piece) = Varint::split(piece).expect("a piece starts with a tag");
                let tag = PieceTag::of(tag);
                if let PieceTag::NarrowWords | PieceTag::FullWords = tag {
                    if matches!(tag, PieceTag::FullWords) && self.is_narrow(plan) {
                        self.merge_gathered(plan, index.len(), gathered)?;
                        self.widen(plan)?;
                    }
                    let row = &mut self.unpacked[gathered.rows * self.width..][..self.width];
                    match tag {
                        PieceTag::FullWords => unpack(padded(piece), row),
                        _ => unpack_narrow(padded(piece), row, plan.layout.narrow_width()),
                    }
                    gathered.groups[gathered.rows % MAX_GATHERED] = group as u32;
                    gathered.rows += 1;
                    if gathered.rows == max_rows {
                        self.merge_gathered(plan, index.len(), gathered)?;
                    }
                } else {
                    self.merge_piece(plan, (group, index.len()), tag, piece, gathered)?;
                }
                records.note_piece_merged();
                record.advance();
            }
            records.skip_record(&record);
            *merged += 1;
        }
        Ok(())
    }

    /// Handles a piece that is not a row of words. `groups` is how many groups the table has.
    #[inline(never)]
    fn merge_piece<'r>(
        &mut self,
        plan: &Plan,
        (group, groups): (usize, usize),
        tag: PieceTag,
        piece: &'r [u8],
        gathered: &mut Gathered<'r>,
    ) -> Result<(), Full> {
        if groups > gathered.grown {
            self.grow(groups);
            gathered.grown = groups;
        }
        match tag {
            PieceTag::Store(at) => self.stores[at].merge(group, piece).map_err(Full::Outgrown)?,
            PieceTag::Distinct(at) => self.words[group * self.width + plan.distincts[at].at] += 1,
            PieceTag::Custom(at) => {
                if gathered.saved.len() >= self.accumulators.max_rows().min(MAX_GATHERED) {
                    self.merge_gathered(plan, groups, gathered)?;
                }
                let (rows, bytes) = (gathered.saved.len() + 1, gathered.bytes + piece.len());
                self.accumulators.reserve(rows, bytes).map_err(Full::Outgrown)?;
                gathered.saved.push((at, group as u32, piece));
                gathered.bytes = bytes;
            }
            PieceTag::NarrowWords | PieceTag::FullWords => {
                unreachable!("rows of words are unpacked as they are met")
            }
        }
        Ok(())
    }

    /// Merges and empties `gathered`. `groups` is how many groups the table has.
    #[inline(never)]
    fn merge_gathered(
        &mut self,
        plan: &Plan,
        groups: usize,
        gathered: &mut Gathered<'_>,
    ) -> Result<(), Error> {
        self.grow(groups);
        let rows = std::mem::take(&mut gathered.rows);
        plan.layout.merge(&mut self.words, self.width, &gathered.groups[..rows], &self.unpacked)?;
        if !gathered.saved.is_empty() {
            self.accumulators.grow(plan, groups)?;
            gathered.bytes = 0;
            self.accumulators.restore(plan, &std::mem::take(&mut gathered.saved))?;
        }
        Ok(())
    }
}

/// Pieces that were taken from records and not yet merged.
struct Gathered<'r> {
    /// The group of each unpacked row of words.
    groups: [u32; MAX_GATHERED],
    rows: usize,
    /// Custom states, each as its function's index, its group and its encoded values.
    saved: SmallVec<[(usize, u32, &'r [u8]); MAX_GATHERED]>,
    /// The total size of the encoded values in `saved`.
    bytes: usize,
    /// How many groups are known to have states.
    grown: usize,
}
