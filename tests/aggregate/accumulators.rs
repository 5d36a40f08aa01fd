//! How the operator for columns treats the accumulators of a custom function.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use memctx::aggregate::{
    Error,
    columns::{Accumulator, Array, Column, Custom, Function, GroupBy, Rows, Type},
};

static STARTED: AtomicUsize = AtomicUsize::new(0);

/// Claims `bytes` for each group, and computes nothing.
struct Ballast {
    bytes: usize,
    groups: usize,
}

impl Custom for Ballast {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::U8]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        STARTED.fetch_add(1, Relaxed);
        Ok(Box::new(Self { groups: 0, ..*self }))
    }
}

impl Accumulator for Ballast {
    fn grow(&mut self, groups: usize) -> Result<(), Error> {
        self.groups = groups;
        Ok(())
    }

    fn update(&mut self, _: &Rows<'_>) -> Result<(), Error> {
        Ok(())
    }

    fn merge(&mut self, _: &Rows<'_>) -> Result<(), Error> {
        Ok(())
    }

    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(vec![self.output(groups)?])
    }

    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
        Ok(vec![0u8; groups.len()].into())
    }

    fn size(&self) -> usize {
        self.groups * self.bytes
    }
}

#[test]
fn a_flushed_table_leaves_room_for_the_next_accumulators() {
    let keys: Vec<u64> = (0..100_000).collect();
    // Only some sizes make the keys of the first table just fit the allowance of the second.
    for bytes in 12..=24 {
        let function = Function::custom(Ballast { bytes, groups: 0 }, [0]);
        let query = GroupBy::new([Type::U64]).key(0).aggregate(function);
        let mut aggregator = query.builder().limit(4 << 20).build().unwrap();
        aggregator.push(&[Column::new(&keys)]).unwrap();
        let tables = STARTED.swap(0, Relaxed);
        assert!(tables < 50, "{tables} tables were filled with states of {bytes} bytes");
    }
}
