//! Spill files that have no name, so that the kernel frees them even if the executor is killed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio_util::io::ReaderStream;

/// Each read is handed to another thread, so small ones would be slow.
const READ_BYTES: usize = 128 << 10;

/// Makes files on the file system of this directory.
pub(crate) struct In(pub(crate) PathBuf);

impl TempFileFactory for In {
    fn create_temp_file(&self, _description: &str) -> Result<Arc<dyn SpillFile>> {
        let file = tempfile::tempfile_in(&self.0)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        Ok(Arc::new(Unnamed { file, path }))
    }
}

struct Unnamed {
    file: File,
    /// Opening this gives a reader with a position of its own.
    path: PathBuf,
}

impl SpillFile for Unnamed {
    fn path(&self) -> Option<&Path> {
        Some(&self.path)
    }

    fn size(&self) -> Option<u64> {
        Some(self.file.metadata().ok()?.len())
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let reader = tokio::fs::File::from_std(File::open(&self.path)?);
        Ok(ReaderStream::with_capacity(reader, READ_BYTES).err_into().boxed())
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(Writer(self.file.try_clone()?)))
    }
}

struct Writer(File);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
