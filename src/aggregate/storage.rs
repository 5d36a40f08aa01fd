//! Where spilled data goes.

use std::{
    fs::File,
    io::{self, IoSlice, Seek, SeekFrom, Write},
    ops::Range,
    path::PathBuf,
};

/// Makes the files that an operator spills to.
///
/// The default makes files with no name in the system's temporary directory, which only their owner
/// can read, and which vanish when they are closed or the process dies. On Linux, if `TMPDIR` is
/// not set and `/tmp` is in memory, it prefers `/var/tmp`.
///
/// `wasm32-unknown-unknown` has no file system. There the default fails with
/// [`io::ErrorKind::Unsupported`], and an operator can spill only to a storage of your own.
pub trait Storage: Send + Sync + 'static {
    /// Makes an empty file, whose space is given back when it is dropped.
    ///
    /// An operator calls this when it first spills, and once more if it counts distinct values.
    /// Each part of a split result may call it too.
    ///
    /// # Errors
    ///
    /// Any, which the operator returns as [`Error::Io`](super::Error::Io). An interrupted call is
    /// made again.
    fn create(&self) -> io::Result<Box<dyn SpillFile>>;
}

/// A file that one operator writes and reads back.
///
/// The operator checks what it reads, and retries calls that are short or interrupted.
pub trait SpillFile: Send {
    /// Writes some of `buffers`, in order, from `offset`, and returns how many bytes that was.
    ///
    /// `offset` is never past the end of the file. If it is before the end, the old contents from
    /// `offset` on are never read again.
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

    /// Frees the space of `bytes`, which will not be used again, and returns how many bytes were
    /// freed. The default frees nothing.
    ///
    /// # Errors
    ///
    /// Any, which the operator returns as [`Error::Io`](super::Error::Io).
    fn release(&mut self, bytes: Range<u64>) -> io::Result<u64> {
        let _ = bytes;
        Ok(0)
    }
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

    /// Punches a hole. Only whole file system blocks can be freed, and not on every file system.
    #[cfg(target_os = "linux")]
    fn release(&mut self, bytes: Range<u64>) -> io::Result<u64> {
        use rustix::fs::{FallocateFlags, fallocate};
        /// The usual size of a file system block.
        const BLOCK: u64 = 4096;

        let start = bytes.start.next_multiple_of(BLOCK);
        let len = (bytes.end / BLOCK * BLOCK).saturating_sub(start);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(if len > 0 && fallocate(&*self, flags, start, len).is_ok() { len } else { 0 })
    }
}

/// Files with no name in a directory, by default the system's temporary one.
pub(super) struct TempFiles(pub(super) Option<PathBuf>);

impl Storage for TempFiles {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        // On this target, the standard library panics when it is asked for the temporary directory.
        if cfg!(all(target_family = "wasm", target_os = "unknown")) {
            let problem = "this target has no file system: raise the aggregation's memory limit, \
                           or give its builder a `Storage`";
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        let dir = self.0.clone().unwrap_or_else(default_dir);
        let file = tempfile::tempfile_in(&dir)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", dir.display())))?;
        // A file opened with `O_TMPFILE` gets its mode from the umask, so restrict it. Other users
        // cannot reach a file with no name anyway, so a file system without modes is not an error.
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
        Ok(Box::new(file))
    }
}

#[cfg(not(target_os = "linux"))]
fn default_dir() -> PathBuf {
    tempfile::env::temp_dir()
}

#[cfg(target_os = "linux")]
fn default_dir() -> PathBuf {
    let dir = tempfile::env::temp_dir();
    let was_chosen = std::env::var_os("TMPDIR").is_some() || dir != std::env::temp_dir();
    if was_chosen { dir } else { on_disk(dir, "/var/tmp".into()) }
}

/// Returns `other` if `dir` is in memory and `other` is a writable directory on disk, and else
/// `dir`. Files in memory would use the memory that spilling is meant to save.
#[cfg(target_os = "linux")]
fn on_disk(dir: PathBuf, other: PathBuf) -> PathBuf {
    use rustix::fs::{Access, access, statfs};
    /// The types of tmpfs and ramfs, from `statfs(2)`.
    const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

    let is_in_memory = |dir| statfs(dir).map(|fs| IN_MEMORY.contains(&(fs.f_type as u32)));
    let moves = is_in_memory(&dir) == Ok(true)
        && is_in_memory(&other) == Ok(false)
        && access(&other, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    if moves { other } else { dir }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// Whether the kernel's own list of mounts has `dir` as a tmpfs.
    fn is_tmpfs(dir: &str) -> bool {
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap();
        mounts.lines().any(|line| line.split(' ').skip(1).take(2).eq([dir, "tmpfs"]))
    }

    #[test]
    fn a_directory_on_disk_is_preferred_to_one_in_memory() {
        let (memory, disk) = ("/dev/shm", env!("CARGO_MANIFEST_DIR"));
        let choose = |dir: &str, other: &str| on_disk(dir.into(), other.into());
        assert_eq!(choose(disk, memory), PathBuf::from(disk));
        assert_eq!(choose(memory, "/no/such/directory"), PathBuf::from(memory));
        if is_tmpfs(memory) && !is_tmpfs("/var/tmp") && tempfile::tempfile_in("/var/tmp").is_ok() {
            assert_eq!(choose(memory, "/var/tmp"), PathBuf::from("/var/tmp"));
        }
    }
}
