//! An engine's tables, behind a trait that hides their type.
//!
//! The row API has a type of table for each key and aggregate. The engine sees them all as `dyn
//! AnyTables`, so it is compiled once, in this crate, and not again for each type in a user's
//! crate.

use std::ops::Range;

use super::{Capabilities, Full, GroupTable, TableSizing};
use crate::{
    OutOfMemory,
    aggregate::{
        Error,
        keys::KeyHasher,
        memory::Memory,
        partitions::{PartitionWriter, Records},
    },
};

/// Which of an engine's two tables is meant.
#[derive(Clone, Copy)]
pub enum Role {
    /// The one that takes the input, and gives the groups.
    Main,
    /// The one through which records in pages are merged.
    Merging,
}

/// What an engine computes, and the tables that it has at the moment.
pub struct Tables<T: GroupTable> {
    tables: [Option<T>; 2],
    pub spec: T::Spec,
}

impl<T: GroupTable> Tables<T> {
    pub fn new(spec: T::Spec) -> Self {
        Self { tables: [None, None], spec }
    }

    /// The spec and the table with this role, which must be open.
    #[inline(always)]
    pub fn typed(&mut self, role: Role) -> (&T::Spec, &mut T) {
        (&self.spec, self.tables[role as usize].as_mut().expect("the table is open"))
    }

    #[inline(always)]
    pub fn is_open(&self, role: Role) -> bool {
        self.tables[role as usize].is_some()
    }
}

/// The methods of [`GroupTable`] for either of an engine's tables, with the spec supplied.
pub trait AnyTables {
    fn capabilities(&self) -> Capabilities;
    fn get(&self, role: Role) -> Option<&dyn TableSizing>;
    fn get_mut(&mut self, role: Role) -> Option<&mut dyn TableSizing>;
    /// Makes a new, empty table for `role`.
    fn open(&mut self, role: Role, memory: &Memory, hasher: &KeyHasher) -> Result<(), OutOfMemory>;
    /// Drops the table, if there is one, and so releases its memory.
    fn discard(&mut self, role: Role);
    /// Removes every group, and discards the table unless it is worth using again.
    fn clear(&mut self, role: Role);
    fn merge(&mut self, role: Role, records: &mut Records<'_>) -> Result<(), Full>;
    fn route(
        &mut self,
        records: &mut Records<'_>,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> usize;
    fn save(
        &mut self,
        role: Role,
        groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) -> Result<(), Error>;
}

impl dyn AnyTables + '_ {
    /// How many rows and records a table has taken since it was empty.
    pub fn rows(&mut self, role: Role) -> u64 {
        self.get_mut(role).map_or(0, |table| table.tally().rows)
    }
}

impl<T: GroupTable> AnyTables for Tables<T> {
    fn capabilities(&self) -> Capabilities {
        T::capabilities(&self.spec)
    }

    fn get(&self, role: Role) -> Option<&dyn TableSizing> {
        Some(self.tables[role as usize].as_ref()?)
    }

    fn get_mut(&mut self, role: Role) -> Option<&mut dyn TableSizing> {
        Some(self.tables[role as usize].as_mut()?)
    }

    fn open(&mut self, role: Role, memory: &Memory, hasher: &KeyHasher) -> Result<(), OutOfMemory> {
        self.tables[role as usize] = Some(T::new(&self.spec, memory, hasher.clone())?);
        Ok(())
    }

    #[inline(never)]
    fn discard(&mut self, role: Role) {
        self.tables[role as usize] = None;
    }

    fn clear(&mut self, role: Role) {
        if self.tables[role as usize].as_mut().is_some_and(|table| !table.recycle(&self.spec)) {
            self.discard(role);
        }
    }

    fn merge(&mut self, role: Role, records: &mut Records<'_>) -> Result<(), Full> {
        let (spec, table) = self.typed(role);
        table.merge(spec, records)
    }

    fn route(
        &mut self,
        records: &mut Records<'_>,
        out: &mut PartitionWriter<'_>,
        most: usize,
    ) -> usize {
        self.typed(Role::Main).1.route(records, out, most)
    }

    fn save(
        &mut self,
        role: Role,
        groups: Range<usize>,
        out: &mut PartitionWriter<'_>,
    ) -> Result<(), Error> {
        let (spec, table) = self.typed(role);
        table.save(spec, groups, out)
    }
}
