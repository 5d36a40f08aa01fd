//! Where spilled data goes.

use std::{
    fs::File,
    io::{self, IoSlice, Seek, SeekFrom, Write},
    path::PathBuf,
};

/// Makes the files that an operator spills to.
///
/// The default makes files with no name in the system's temporary directory, which only their owner
/// can read, and which vanish when they are closed or the process dies.
pub trait Storage: Send + Sync + 'static {
    /// Makes an empty file, whose space is given back when it is dropped.
    ///
    /// An operator calls this when it first spills, and once more if it counts distinct values.
    ///
    /// # Errors
    ///
    /// Any, which the operator returns as [`Error::Io`](super::Error::Io).
    fn create(&self) -> io::Result<Box<dyn SpillFile>>;
}

/// A file that one operator writes and reads back.
///
/// The operator checks what it reads, and retries calls that are short or interrupted.
pub trait SpillFile: Send {
    /// Writes some of `buffers`, in order, from `offset`, and returns how many bytes that was.
    ///
    /// `offset` is never past the end of the file, but may be before it.
    ///
    /// # Errors
    ///
    /// Any, which the operator returns as [`Error::Io`](super::Error::Io).
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Reads from `offset` into `buffer`, and returns how many bytes that was: 0 at the end.
    ///
    /// # Errors
    ///
    /// Any, which the operator returns as [`Error::Io`](super::Error::Io).
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
}

impl SpillFile for File {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.seek(SeekFrom::Start(offset))?;
        self.write_vectored(buffers)
    }

    #[cfg(unix)]
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        std::os::unix::fs::FileExt::read_at(self, buffer, offset)
    }

    #[cfg(not(unix))]
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.seek(SeekFrom::Start(offset))?;
        io::Read::read(self, buffer)
    }
}

/// Files with no name in a directory, by default the system's temporary one.
pub(super) struct TempFiles(pub(super) Option<PathBuf>);

impl Storage for TempFiles {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        let dir = self.0.clone().unwrap_or_else(tempfile::env::temp_dir);
        let file = tempfile::tempfile_in(&dir)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", dir.display())))?;
        // A file opened with `O_TMPFILE` has the mode that the umask leaves. Others cannot reach it
        // in any case, so a file system that has no modes is not an error.
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
        Ok(Box::new(file))
    }
}
