//! The engine's spill files, kept in DataFusion's `DiskManager` and counted against its limit.
//!
//! The engine uses a file as a stack, and writes again over what it has read. The manager's files
//! can only be appended to. So the stack is a list of those files, and a write below the top starts
//! a new one. A file is deleted when the top has fallen to its start.

use std::fs::File;
use std::io::{self, BufWriter, IoSlice, Write};
use std::sync::Arc;

use datafusion::execution::{self, DiskManager, SpillWriter};
use memctx::aggregate::{SpillFile, Storage};

/// The manager's writer makes a system call for each buffer, so small pages are gathered first.
const WRITE_BYTES: usize = 64 << 10;

pub(super) struct Disk(pub(super) Arc<DiskManager>);

impl Storage for Disk {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        Ok(Box::new(Stack { manager: Arc::clone(&self.0), parts: Vec::new(), top: 0 }))
    }
}

struct Stack {
    manager: Arc<DiskManager>,
    /// Each part ends where the next starts, whatever more its file has.
    parts: Vec<Part>,
    top: u64,
}

struct Part {
    start: u64,
    reader: File,
    writer: Box<dyn SpillWriter>,
    /// Dropping this deletes the file, and gives its bytes back to the manager.
    _file: Arc<dyn execution::SpillFile>,
}

impl Part {
    fn new(manager: &Arc<DiskManager>, start: u64) -> io::Result<Self> {
        let file = manager.create_tmp_file("MemctxAggregate").map_err(io::Error::other)?;
        let writer = file.open_writer().map_err(io::Error::other)?;
        let path = file.path().ok_or_else(|| {
            io::Error::other(
                "the disk manager's files are not local, so they cannot be read in parts",
            )
        })?;
        Ok(Self { start, reader: File::open(path)?, writer, _file: file })
    }
}

impl SpillFile for Stack {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        if offset != self.top || self.parts.is_empty() {
            self.parts.retain(|part| part.start < offset);
            self.parts.push(Part::new(&self.manager, offset)?);
        }
        let bytes = buffers.iter().map(|buffer| buffer.len()).sum();
        let part = self.parts.last_mut().expect("there is a part");
        let mut writer = BufWriter::with_capacity(WRITE_BYTES.min(bytes), &mut part.writer);
        buffers.iter().try_for_each(|buffer| writer.write_all(buffer))?;
        writer.flush()?;
        self.top = offset + bytes as u64;
        Ok(bytes)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let after = self.parts.partition_point(|part| part.start <= offset);
        let end = self.parts.get(after).map_or(self.top, |next| next.start);
        let Some(part) = self.parts[..after].last_mut() else { return Ok(0) };
        let len = end.saturating_sub(offset).min(buffer.len() as u64) as usize;
        part.reader.read_at(offset - part.start, &mut buffer[..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_below_the_top_replaces_what_was_there_and_frees_its_file() {
        let manager = Arc::new(DiskManager::builder().build().unwrap());
        let mut stack = Disk(Arc::clone(&manager)).create().unwrap();
        for (offset, text) in [(0, "abcd"), (4, "ef"), (3, "12345678"), (3, "XY"), (5, "Z")] {
            assert_eq!(
                stack.write_at(offset, &[IoSlice::new(text.as_bytes())]).unwrap(),
                text.len()
            );
        }
        let mut read = |offset| {
            let mut buffer = [0; 16];
            let len = stack.read_at(offset, &mut buffer).unwrap();
            String::from_utf8(buffer[..len].to_vec()).unwrap()
        };
        assert_eq!([read(1), read(3), read(6)], ["bc", "XYZ", ""]);
        assert_eq!(manager.used_disk_space(), 9);
        drop(stack);
        assert_eq!(manager.used_disk_space(), 0);
    }
}
