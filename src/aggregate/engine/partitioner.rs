//! Writing records to a level's partitions: in memory while there is room, else to the file.

use super::{
    disk::Disk,
    level::Level,
    pages::{MIN_PAGE, Pages, page_size},
    record::Header,
    sketch::Sketch,
};
use crate::{
    Account,
    aggregate::{Error, codec::Encode, function::Put},
};

/// The longest record that is written in one step, and that more pieces are added to.
const SHORT_RECORD: usize = 1024;

pub(super) struct Partitioner {
    level: Level,
    pages: Option<Pages>,
    account: Account,
    /// The operator's limit. A quarter of it is the longest record that can be read back and merged.
    limit: usize,
    sketch: Sketch,
    /// How many rows and states were written.
    pub(super) items: u64,
    /// Why a write failed. A [`Put`] has no way to tell the aggregate that is saving.
    error: Option<Error>,
}

impl Partitioner {
    pub(super) fn new(level: Level, account: Account, limit: usize) -> Self {
        Self { level, pages: None, account, limit, sketch: Sketch::new(), items: 0, error: None }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.level.bytes
    }

    pub(super) fn groups(&self) -> usize {
        self.sketch.estimate()
    }

    /// Writes the pieces that `save` gives under `key`. [`check`](Self::check) tells if that failed.
    #[inline(always)]
    pub(super) fn write<K: Encode>(
        &mut self,
        disk: &mut Disk,
        key: K,
        hash: u64,
        save: impl FnOnce(&mut RecordWriter<'_, K>),
    ) {
        self.sketch.add(hash);
        self.items += 1;
        let partition = (hash >> 56) as usize & (self.level.fanout - 1);
        let mut writer =
            RecordWriter { out: self, disk, partition, key, open: None, written: false };
        save(&mut writer);
        if !writer.written {
            writer.start_record(Header::KEY_ONLY, &[][..]);
        }
    }

    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Writes a record that may cross pages, and spills if there are no more.
    #[inline(never)]
    fn write_across(&mut self, disk: &mut Disk, partition: usize, record: impl Encode) {
        let size = record.size();
        if size > self.limit / 4 {
            self.error.get_or_insert(Error::RowTooLarge { size, limit: self.limit });
        }
        self.level.longest_record = self.level.longest_record.max(size);
        record.encode(&mut |bytes| {
            if self.error.is_none() {
                self.error = self.append(disk, partition, bytes).err();
            }
        });
    }

    fn append(&mut self, disk: &mut Disk, partition: usize, mut bytes: &[u8]) -> Result<(), Error> {
        loop {
            if let Some(pages) = &mut self.pages {
                bytes = pages.write(partition, bytes);
            }
            if bytes.is_empty() {
                return Ok(());
            }
            self.add_page(disk, partition)?;
        }
    }

    fn add_page(&mut self, disk: &mut Disk, partition: usize) -> Result<(), Error> {
        let fanout = self.level.fanout;
        let mut size = match &self.pages {
            Some(pages) => pages.size(),
            None => page_size(self.account.used().saturating_add(self.account.available()), fanout),
        };
        loop {
            let pages = match &mut self.pages {
                Some(pages) => pages,
                none => none.insert(Pages::new(&self.account, fanout, size)?),
            };
            let Err(refusal) = pages.add(partition) else { break };
            if pages.is_empty() {
                if size == MIN_PAGE {
                    return Err(refusal.into());
                }
                size = MIN_PAGE;
            } else {
                self.level.write_run(pages, disk)?;
                // What is held at a refusal is what can be had, whoever refused.
                size = page_size(self.account.used(), fanout);
            }
            self.pages.take_if(|pages| pages.size() != size);
        }

        Ok(())
    }

    /// Moves everything to the file, and releases all memory.
    pub(super) fn release(&mut self, disk: &mut Disk) -> Result<(), Error> {
        self.pages.take().map_or(Ok(()), |mut pages| self.level.write_run(&mut pages, disk))
    }

    /// Ends writing. The level is then either all in the file, or all in the pages returned.
    pub(super) fn finish(mut self, disk: &mut Disk) -> Result<(Level, Option<Pages>), Error> {
        if self.level.has_runs() {
            self.release(disk)?;
        }
        self.level.groups = self.groups();
        self.level.longest_record = self.level.longest_record.max(SHORT_RECORD);
        Ok((self.level, self.pages))
    }
}

/// Turns the pieces of one row or state into as few records as it easily can.
pub(super) struct RecordWriter<'a, K> {
    out: &'a mut Partitioner,
    disk: &'a mut Disk,
    partition: usize,
    key: K,
    /// Where the latest record starts in the partition's last page, where its latest header is, and
    /// where it ends; `None` unless all of it is in that page.
    open: Option<(usize, usize, usize)>,
    written: bool,
}

impl<K: Encode> RecordWriter<'_, K> {
    #[inline(always)]
    fn start_record(&mut self, header: Header, piece: impl Encode) {
        let record = (self.key, (header.encoded(), piece));
        let size = record.size();
        self.written = true;
        self.out.level.bytes += size as u64;
        if size <= SHORT_RECORD
            && let Some(pages) = &mut self.out.pages
            && let Some((page, start)) = pages.extend(self.partition, size)
        {
            record.copy_to(&mut page[start..]);
            self.open = Some((start, start + self.key.size(), start + size));
        } else {
            self.open = None;
            self.out.write_across(self.disk, self.partition, record);
        }
    }
}

impl<K: Encode> Put for RecordWriter<'_, K> {
    #[inline(always)]
    fn put(&mut self, piece: impl Encode) {
        let header = Header::of_piece(piece.size());
        let addition = (header.encoded(), piece);
        if let Some((start, last_header, end)) = self.open
            && end + addition.size() - start <= SHORT_RECORD
            && let Some(pages) = &mut self.out.pages
            && let Some((page, _)) = pages.extend(self.partition, addition.size())
        {
            self.out.level.bytes += addition.size() as u64;
            page[last_header] |= Header::MORE;
            addition.copy_to(&mut page[end..]);
            self.open = Some((start, end, page.len()));
        } else {
            self.start_record(header, piece);
        }
    }
}
