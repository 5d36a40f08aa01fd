//! A custom function that allocates for itself, and checks that it is called as its trait promises.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use memctx::aggregate::{
    Error,
    columns::{Accumulator, Array, Custom, Rows, Scalar, Type, Values},
};

/// The median of `u64`s, or the upper of the two middle values. Clones share their measurements.
#[derive(Clone, Default)]
pub struct Median(Arc<Heap>);

/// The bytes that all of a function's accumulators hold.
#[derive(Default)]
struct Heap {
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl Median {
    pub fn held(&self) -> usize {
        self.0.held.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.0.peak.load(Relaxed)
    }
}

impl Custom for Median {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::List(Box::new(Type::U64))]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        Ok(Box::new(Medians { groups: Vec::new(), size: 0, heap: self.0.clone(), taken: None }))
    }
}

struct Medians {
    groups: Vec<Vec<u64>>,
    size: usize,
    heap: Arc<Heap>,
    /// The method that has taken groups out, and how many it has taken.
    taken: Option<(&'static str, usize)>,
}

impl Medians {
    fn add_size(&mut self, bytes: usize) {
        assert_eq!(self.taken, None, "input came after groups were taken out");
        if bytes > 0 {
            self.size += bytes;
            self.heap.peak.fetch_max(self.heap.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        }
    }

    fn add(&mut self, group: usize, value: Scalar<'_>) {
        let Scalar::UInt(value) = value else { return };
        let before = self.groups[group].capacity();
        self.groups[group].push(value as u64);
        self.add_size((self.groups[group].capacity() - before) * size_of::<u64>());
    }

    fn take(&mut self, method: &'static str, groups: Range<usize>) -> &mut [Vec<u64>] {
        let expected = self.taken.replace((method, groups.end)).unwrap_or((method, 0));
        assert_eq!((method, groups.start), expected, "groups were taken out of order");
        &mut self.groups[groups]
    }

    fn lists(&mut self, method: &'static str, groups: Range<usize>) -> Vec<Array> {
        let (mut offsets, mut items) = (vec![0], Vec::new());
        for values in self.take(method, groups) {
            items.extend_from_slice(values);
            offsets.push(items.len() as i64);
        }
        vec![Array::new(Values::List { offsets, items: Box::new(items.into()) }, None)]
    }
}

impl Accumulator for Medians {
    fn grow(&mut self, groups: usize) -> Result<(), Error> {
        let before = self.groups.capacity();
        self.groups.resize(groups, Vec::new());
        self.add_size((self.groups.capacity() - before) * size_of::<Vec<u64>>());
        Ok(())
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error> {
        rows.iter().for_each(|(row, group)| self.add(group, rows.columns()[0].get(row)));
        Ok(())
    }

    fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error> {
        for (row, group) in states.iter() {
            let Scalar::List(items) = states.columns()[0].get(row) else { unreachable!() };
            (0..items.len()).for_each(|item| self.add(group, items.get(item)));
        }
        Ok(())
    }

    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(self.lists("states", groups))
    }

    fn save(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(self.lists("save", groups))
    }

    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
        let median = |values: &mut Vec<u64>| {
            values.sort_unstable();
            values.get(values.len() / 2).copied()
        };
        Ok(self.take("output", groups).iter_mut().map(median).collect())
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Medians {
    fn drop(&mut self) {
        self.heap.held.fetch_sub(self.size, Relaxed);
    }
}
