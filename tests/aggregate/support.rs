//! What the tests share: storage that can go wrong, an aggregate with a large state, and checks.

use std::{
    fs::File,
    io::{self, IoSlice},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use memctx::{
    OutOfMemory,
    aggregate::{
        Aggregate, Aggregator, Builder, Error, Fixed, Groups, Key, Sink, SpillFile, Storage,
    },
    allocator_api2::{alloc::Allocator, vec::Vec as VecIn},
};

use crate::heap::uncounted;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A number of rows, cut down where every allocation is slow.
pub const fn scaled(rows: u64) -> u64 {
    if cfg!(memctx_asan) { rows / 4 } else { rows }
}

/// A number of rows, keys or bytes: `full` in an optimised build, and `full / factor` in a debug
/// one.
pub const fn reduced(full: usize, factor: usize) -> usize {
    if cfg!(debug_assertions) { full / factor } else { full }
}

/// A key below `keys` that looks random, and is always the same for one row.
pub fn random_key(row: usize, keys: usize) -> u64 {
    // The row is mixed as in the SplitMix64 generator.
    let mut bits = (row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits >> 32) * keys as u64) >> 32
}

/// An operator with a fixed seed, so that a failure repeats.
pub fn seeded<K: Key + ?Sized, G: Aggregate>(aggregate: G, limit: usize) -> Builder<K, G> {
    Aggregator::builder(aggregate).limit(limit).seed(1)
}

/// Asserts that the groups are the keys `0..keys`, each once, and passes each to `check`.
pub fn expect_each_key<G: Aggregate>(
    groups: &mut Groups<u64, G>,
    keys: u64,
    mut check: impl FnMut(u64, G::Output<'_>),
) -> Result<(), Error> {
    let mut seen = uncounted(|| vec![false; keys as usize]);
    while groups.next_batch(1000, |key, output| {
        assert!(!std::mem::replace(&mut seen[key as usize], true), "key {key} came twice");
        check(key, output);
    })? {}
    assert_eq!(groups.stats().groups(), keys);
    uncounted(|| drop(seen));
    Ok(())
}

/// Counts rows in a state that starts with so many bytes, as a sketch does.
pub struct Sketch(pub usize);

impl Aggregate for Sketch {
    type Input<'r> = ();
    type State<A: Allocator + Copy> = (u64, VecIn<u8, A>);
    type Output<'s> = u64;

    fn init<A: Allocator + Copy>(&self, alloc: A) -> Result<Self::State<A>, OutOfMemory> {
        let mut registers = VecIn::new_in(alloc);
        registers.try_reserve_exact(self.0)?;
        Ok((0, registers))
    }

    fn update<A: Allocator + Copy>(&self, state: &mut Self::State<A>, (): ()) {
        state.0 += 1;
    }

    fn save<A: Allocator + Copy>(&self, state: &Self::State<A>, out: &mut impl Sink) {
        out.write_fixed(state.0);
    }

    fn merge<A: Allocator + Copy>(&self, state: &mut Self::State<A>, piece: &[u8]) {
        state.0 += u64::decode(piece);
    }

    fn output<A: Allocator + Copy>(&self, state: &Self::State<A>) -> Result<u64, Error> {
        Ok(state.0)
    }
}

/// Spill files in memory, which a test can look at, damage, and make fail.
#[derive(Clone, Default)]
pub struct TestStorage(Arc<Mutex<Files>>);

#[derive(Default)]
pub struct Files {
    pub contents: Vec<Vec<u8>>,
    pub open: usize,
    /// How many times a file was created, written or read.
    pub calls: u64,
    pub bytes_read: usize,
    /// Which call fails, from 1.
    pub failing_call: u64,
    /// Whether calls move a few bytes at most, and are often interrupted.
    pub reluctant: bool,
}

impl TestStorage {
    pub fn files(&self) -> MutexGuard<'_, Files> {
        self.0.lock().unwrap()
    }
}

impl Files {
    /// Counts a call, and returns the most bytes that it may move.
    fn call(&mut self) -> io::Result<usize> {
        self.calls += 1;
        match self.reluctant {
            _ if self.calls == self.failing_call => Err(io::ErrorKind::StorageFull.into()),
            true if self.calls % 3 == 1 => Err(io::ErrorKind::Interrupted.into()),
            true => Ok(1 + self.calls as usize % 500),
            false => Ok(usize::MAX),
        }
    }
}

impl Storage for TestStorage {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        let mut files = self.files();
        files.call()?;
        files.open += 1;
        files.contents.push(Vec::new());
        Ok(Box::new(TestFile(self.clone(), files.contents.len() - 1)))
    }
}

struct TestFile(TestStorage, usize);

impl SpillFile for TestFile {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut files = self.0.files();
        let (most, file) = (files.call()?, &mut files.contents[self.1]);
        let mut written = 0;
        for buffer in buffers {
            let (at, size) = (offset as usize + written, buffer.len().min(most - written));
            uncounted(|| file.resize(file.len().max(at + size), 0));
            file[at..at + size].copy_from_slice(&buffer[..size]);
            written += size;
        }
        Ok(written)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut files = self.0.files();
        let most = files.call()?;
        let rest = files.contents[self.1].get(offset as usize..).unwrap_or_default();
        let size = rest.len().min(buffer.len()).min(most);
        buffer[..size].copy_from_slice(&rest[..size]);
        files.bytes_read += size;
        Ok(size)
    }
}

impl Drop for TestFile {
    fn drop(&mut self) {
        self.0.files().open -= 1;
    }
}

/// Real temporary files, whose reads and writes are counted.
#[derive(Clone, Default)]
pub struct MeteredStorage(Arc<Mutex<Meter>>);

#[derive(Default)]
struct Meter {
    traffic: Traffic,
    /// A second handle to each file, through which its size is seen.
    files: Vec<File>,
}

/// A number of bytes read from files, and a number written to them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub read: usize,
    pub written: usize,
}

impl MeteredStorage {
    /// Returns the traffic since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.0.lock().unwrap().traffic)
    }

    /// The bytes that the file system has allocated to the files.
    #[cfg(target_os = "linux")]
    pub fn allocated(&self) -> u64 {
        use std::os::unix::fs::MetadataExt;
        let meter = self.0.lock().unwrap();
        meter.files.iter().map(|file| 512 * file.metadata().unwrap().blocks()).sum()
    }
}

impl Storage for MeteredStorage {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        let file = tempfile::tempfile()?;
        self.0.lock().unwrap().files.push(file.try_clone()?);
        Ok(Box::new(MeteredFile(self.clone(), file)))
    }
}

struct MeteredFile(MeteredStorage, File);

impl SpillFile for MeteredFile {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let written = self.1.write_at(offset, buffers)?;
        self.0.0.lock().unwrap().traffic.written += written;
        Ok(written)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.1.read_at(offset, buffer)?;
        self.0.0.lock().unwrap().traffic.read += read;
        Ok(read)
    }

    fn release(&mut self, bytes: Range<u64>) -> io::Result<u64> {
        self.1.release(bytes)
    }
}
