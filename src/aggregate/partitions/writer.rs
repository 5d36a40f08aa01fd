//! Writing records to partitions, and spilling when the pages run out.

use super::{
    EngineStore, Partitions, Records, SHORT_RECORD,
    record::{ParsedRecord, PieceHeader},
};
use crate::aggregate::{
    Error, Sink,
    codec::Encode,
    function::Put,
    keys::{KeyCodec, KeyHasher},
    pages::Pages,
    policy::{self, MIN_PAGE},
};

/// A record of up to this many bytes is routed with one fixed-size copy. A larger size would cover
/// more records, but copy more padding for each.
const PADDED_COPY: usize = 32;

/// Appends records to a set of partitions. A failed write is reported by [`finish`](Self::finish).
pub struct PartitionWriter<'a> {
    partitions: &'a mut Partitions,
    store: &'a mut EngineStore,
    /// How far the top byte of a hash is shifted to give a partition.
    shift: u32,
    /// The bytes that the partitions had when the writer was made.
    start: u64,
    /// The first error. It is kept here because a [`Put`] cannot return one to the aggregate that
    /// is saving.
    error: Option<Error>,
}

impl<'a> PartitionWriter<'a> {
    #[inline]
    pub fn new(partitions: &'a mut Partitions, store: &'a mut EngineStore) -> Self {
        let (shift, start) = (8 - partitions.fanout.ilog2(), partitions.bytes);
        Self { shift, start, partitions, store, error: None }
    }

    /// Returns how many bytes were written, if every write succeeded.
    pub fn finish(self) -> Result<u64, Error> {
        self.error.map_or(Ok(self.partitions.bytes - self.start), Err)
    }

    #[inline(always)]
    fn partition(&self, hash: u64) -> usize {
        (hash >> 56) as usize >> self.shift
    }

    /// Writes the pieces that `save` gives under the framed `key`. If it gives none, writes the key
    /// alone.
    #[inline(always)]
    pub fn write<K: Encode>(
        &mut self,
        key: K,
        hash: u64,
        save: impl FnOnce(&mut RecordWriter<'_, 'a, K>),
    ) {
        let partition = self.partition(hash);
        let mut record = RecordWriter { out: self, partition, key, open: None, written: false };
        save(&mut record);
        if !record.written {
            record.start(PieceHeader::KEY_ONLY, &[][..]);
        }
    }

    /// Writes a record of at most `N` bytes, which `build` puts at the front of an array and whose
    /// length it returns. Stores of a fixed size are far quicker than copies of a variable one.
    ///
    /// Returns false, with nothing written, if the partition's last page has fewer than `N` bytes
    /// free.
    #[inline(always)]
    pub fn try_build<const N: usize>(
        &mut self,
        hash: u64,
        build: impl FnOnce(&mut [u8; N]) -> usize,
    ) -> bool {
        const { assert!(N <= SHORT_RECORD) };
        let partition = self.partition(hash);
        let Some((page, filled)) = self.partitions.pages.as_mut().and_then(|p| p.tail(partition))
        else {
            return false;
        };
        let Some(room) = page.get_mut(*filled..).and_then(<[u8]>::first_chunk_mut) else {
            return false;
        };
        let size = build(room);
        *filled += size;
        self.partitions.bytes += size as u64;
        true
    }

    /// Copies up to `most` records to their partitions, and returns how many.
    #[inline]
    pub fn route<C: KeyCodec>(
        &mut self,
        records: &mut Records<'_>,
        hasher: &KeyHasher,
        most: usize,
    ) -> usize {
        let (mut left, mut count) = (*records, 0);
        while count < most
            && let Some(record) = left.first::<C>()
        {
            let ((bytes, merged), hash) = (left.rest(), hasher.hash::<C>(C::probe(record.key)));
            let size = bytes.len() - record.after.len();
            if merged > 0 {
                self.write_rest(hash, record);
            } else if size > PADDED_COPY
                || !bytes.first_chunk::<PADDED_COPY>().is_some_and(|padded| {
                    self.try_build(hash, |room| {
                        *room = *padded;
                        size
                    })
                })
            {
                self.write_whole(self.partition(hash), &bytes[..size]);
            }
            left.skip_record(&record);
            count += 1;
        }
        *records = left;
        count
    }

    /// Writes the pieces of `record` that are still to be merged.
    #[cold]
    fn write_rest<C: KeyCodec>(&mut self, hash: u64, mut record: ParsedRecord<'_, C>) {
        self.write(C::framed(record.key), hash, |out| {
            while let Some(piece) = record.piece {
                out.write(piece);
                record.advance();
            }
        });
    }

    /// Writes a record, and returns where it starts if it is short and all in the last page.
    #[inline(always)]
    fn write_whole(&mut self, partition: usize, record: impl Encode) -> Option<usize> {
        let size = record.size();
        if size <= SHORT_RECORD
            && let Some((page, start)) = self.extend(partition, size)
        {
            record.copy_to(&mut page[start..]);
            return Some(start);
        }
        self.write_across(partition, record);
        None
    }

    /// Extends a partition by `size` bytes if its last page has room for them. Returns that page up
    /// to the end of the new bytes, and where they start.
    #[inline(always)]
    fn extend(&mut self, partition: usize, size: usize) -> Option<(&mut [u8], usize)> {
        let (page, filled) = self.partitions.pages.as_mut()?.tail(partition)?;
        let (start, page) = (*filled, page.get_mut(..*filled + size)?);
        *filled += size;
        self.partitions.bytes += size as u64;
        Some((page, start))
    }

    /// Writes a record that may cross pages.
    #[inline(never)]
    fn write_across(&mut self, partition: usize, record: impl Encode) {
        let size = record.size();
        if size > SHORT_RECORD {
            // A record longer than this share of the limit could not be read back and merged.
            let limit = self.store.budget.own_limit();
            if size > limit / policy::LIMIT_PER_RECORD {
                // An engine that has only a share of the operator's limit reports that share, since
                // it cannot promise a quarter of the whole.
                let limit = limit.min(self.store.budget.share.limit);
                self.error.get_or_insert(Error::RowTooLarge { size, limit });
            }
            self.partitions.longest_record = self.partitions.longest_record.max(size);
        }
        self.partitions.bytes += size as u64;
        record.encode(&mut |bytes| self.append(partition, bytes));
    }

    /// Appends `bytes` to a partition, adding pages as necessary.
    fn append(&mut self, partition: usize, mut bytes: &[u8]) {
        while self.error.is_none() {
            if let Some(pages) = &mut self.partitions.pages {
                bytes = pages.write(partition, bytes);
            }
            if bytes.is_empty() {
                return;
            }
            self.error = self.add_page(partition).err();
        }
    }

    /// Adds a page to a partition. After each refusal it tries the first of these that applies:
    /// raising the pages' limit, evicting older sets, spilling this set, and falling back to the
    /// smallest pages.
    fn add_page(&mut self, partition: usize) -> Result<(), Error> {
        let Self { partitions, store, .. } = self;
        let (fanout, memory) = (partitions.fanout, store.budget.pages.clone());
        let size_for = |bytes| policy::page_size(bytes, fanout);
        let mut size = size_for(memory.account.used().saturating_add(memory.account.available()));
        loop {
            let added = match &mut partitions.pages {
                Some(pages) => pages.add(partition),
                none => Pages::new(&memory, fanout, size)
                    .and_then(|pages| none.insert(pages).add(partition)),
            };
            let Err(refusal) = added else { return Ok(()) };
            if store.budget.widen_pages() {
                continue;
            }
            // What the pages hold at a refusal is the most that they can have, whichever account
            // refused. The next page size is chosen from it.
            let held = memory.account.used();
            store.budget.ask_neighbours();
            if partitions.resident() < policy::STEP_BYTES && store.evict()? {
                continue;
            }
            if partitions.write_run(&mut store.disk)? {
                size = size_for(held);
                partitions.pages.take_if(|pages| pages.bytes() == 0 && pages.size() != size);
            } else if partitions.pages.take().map_or(size, |pages| pages.size()) == MIN_PAGE {
                return Err(refusal.into());
            } else {
                size = MIN_PAGE;
            }
        }
    }
}

/// Writes the pieces of one row or state. A piece joins the latest record if that stays short and
/// within one page, and otherwise starts a new record.
pub struct RecordWriter<'w, 'a, K> {
    out: &'w mut PartitionWriter<'a>,
    partition: usize,
    key: K,
    /// Three offsets in the partition's last page: where the latest record starts, where its latest
    /// header is, and where it ends. `None` unless the whole record is in that page.
    open: Option<(usize, usize, usize)>,
    written: bool,
}

impl<K: Encode> RecordWriter<'_, '_, K> {
    #[inline(always)]
    fn start(&mut self, header: PieceHeader, piece: impl Encode) {
        let record = (self.key, (header.encoded(), piece));
        self.written = true;
        self.open = (self.out.write_whole(self.partition, record))
            .map(|start| (start, start + self.key.size(), start + record.size()));
    }
}

impl<K: Encode> Put for RecordWriter<'_, '_, K> {
    #[inline(always)]
    fn put(&mut self, piece: impl Encode) {
        let header = PieceHeader::of_piece(piece.size());
        let addition = (header.encoded(), piece);
        if let Some((start, last_header, end)) = self.open
            && end + addition.size() - start <= SHORT_RECORD
            && let Some((page, _)) = self.out.extend(self.partition, addition.size())
        {
            page[last_header] |= PieceHeader::MORE;
            addition.copy_to(&mut page[end..]);
            self.open = Some((start, end, page.len()));
        } else {
            self.start(header, piece);
        }
    }
}
