//! The aggregation, with no file system and no time in which neighbours could spill.

use std::{
    io::{self, IoSlice, Read},
    time::Duration,
};

use memctx::{
    Account, Limit,
    aggregate::{
        Aggregator, Builder, Error, Groups, List, SpillFile, Storage, Sum,
        columns::{Column, Function, GroupBy, Scalar, Type},
    },
};

struct InMemory(Vec<u8>);

impl Storage for InMemory {
    fn create(&self) -> io::Result<Box<dyn SpillFile>> {
        Ok(Box::new(Self(Vec::new())))
    }
}

impl SpillFile for InMemory {
    fn write_at(&mut self, offset: u64, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.truncate(offset as usize);
        buffers.iter().for_each(|buffer| self.0.extend_from_slice(buffer));
        Ok(self.0.len() - offset as usize)
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0[offset as usize..]).read(buffer)
    }
}

const GROUPS: u64 = 50_000;

fn sums(limit: usize) -> Builder<u64, Sum<i64>> {
    Aggregator::builder(Sum::new()).limit(limit)
}

/// Pushes two rows for each group.
fn push_rows(builder: Builder<u64, Sum<i64>>) -> Result<Groups<u64, Sum<i64>>, Error> {
    let mut sums = builder.build()?;
    sums.push_batch((0..2 * GROUPS).map(|row| (row % GROUPS, 21)))?;
    Ok(sums.finish())
}

fn assert_all_sums(groups: &mut Groups<u64, Sum<i64>>) {
    let mut keys = 0;
    while let Some((key, sum)) = groups.next_group().unwrap() {
        assert_eq!(sum, 42);
        keys += key;
    }
    assert_eq!((groups.stats().groups(), keys), (GROUPS, (0..GROUPS).sum()));
}

#[unsafe(no_mangle)]
extern "C" fn rows_are_aggregated_in_memory() {
    let mut groups = push_rows(sums(16 << 20)).unwrap();
    assert_all_sums(&mut groups);
    assert_eq!(groups.stats().spilled_bytes(), 0);
}

#[unsafe(no_mangle)]
extern "C" fn columns_are_aggregated_in_memory() {
    let query = GroupBy::new([Type::Bytes, Type::F64]).key(0).aggregate(Function::max(1));
    let mut aggregator = query.builder().limit(4 << 20).build().unwrap();
    aggregator.push(&[Column::strs(&["Oslo"; 3]), Column::new(&[3.5, 9.0, 7.0])]).unwrap();

    let mut groups = aggregator.finish();
    let batch = groups.next_batch(100).unwrap().unwrap();
    let row = Vec::from_iter(batch.columns().iter().map(|array| array.get(0)));
    assert_eq!((batch.len(), row), (1, vec![Scalar::Bytes(b"Oslo"), Scalar::Float(9.0)]));
}

#[unsafe(no_mangle)]
extern "C" fn spilling_to_a_file_is_an_error_that_releases_everything() {
    let server = Account::new("server", Limit::NONE);
    for builder in [sums(256 << 10), sums(256 << 10).spill_dir("/tmp")] {
        let Err(Error::Io(error)) = push_rows(builder.parent(&server)) else { panic!("no error") };
        assert_eq!(error.kind(), io::ErrorKind::Unsupported);
        assert!(error.to_string().contains("no file system"), "{error}");
        assert_eq!(server.used(), 0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn rows_spill_to_a_storage_of_the_callers_own() {
    let builder = sums(256 << 10).storage(InMemory(Vec::new()));
    #[cfg(feature = "optional")]
    let builder = builder.compress(true);
    let mut groups = push_rows(builder).unwrap();
    assert_all_sums(&mut groups);
    assert!(groups.stats().spilled_bytes() > 0 && groups.stats().peak() <= 256 << 10);
}

/// An operator under `server` that has only its floor to rely on.
fn lists(server: &Account) -> Aggregator<[u8], List<u64>> {
    let builder = Aggregator::builder(List::new()).parent(server).limit(8 << 20);
    builder.storage(InMemory(Vec::new())).build().unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn a_push_does_not_wait_for_a_neighbour() {
    let server = Account::new("server", Limit::hard(16 << 20));
    // A row of more than a quarter of the operator's limit cannot be spilled.
    let (mut lists, key) = (lists(&server), vec![1; 3 << 20]);
    let neighbour = server.reserve(server.available()).unwrap();
    assert!(matches!(lists.push(&key, 7), Err(Error::Shortage(_))));
    assert!(matches!(lists.wait_for_memory_timeout(Duration::MAX), Err(Error::Shortage(_))));

    drop(neighbour);
    lists.wait_for_memory_timeout(Duration::MAX).unwrap();
    lists.push(&key, 7).unwrap();
    assert_eq!(lists.stats().rows(), 1);
}

#[unsafe(no_mangle)]
extern "C" fn a_result_does_not_wait_for_a_neighbour() {
    let server = Account::new("server", Limit::hard(16 << 20));
    let mut lists = lists(&server);
    lists.push_batch((0..100_000).map(|item| (&b"key"[..], item))).unwrap();
    lists.spill().unwrap();
    let neighbour = server.reserve(server.available()).unwrap();

    let mut groups = lists.finish();
    let error = (0..1000).find_map(|_| groups.next_batch(1, |_, _| panic!("no room")).err());
    assert!(matches!(error, Some(Error::Shortage(_))), "{error:?}");
    assert!(matches!(groups.next_group(), Err(Error::Shortage(_))));

    drop(neighbour);
    assert_eq!(groups.next_group().unwrap().unwrap().1.count(), 100_000);
}
