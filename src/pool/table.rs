//! The area table, which finds the area that an address lies in without a lock. It is a radix tree
//! with a leaf entry for each unit. A free uses it to find where the block came from. In this file
//! an *entry* is such a leaf, which points to the `AreaEntry` of the unit's area or is null.
//!
//! # Invariants
//!
//! 1. A slot above the last level is null, or points to a node that lives as long as the table.
//! 2. If a block that was carved from an area starts in some unit, that unit's entry is the area.
//!    An entry is cleared before its area is freed. It can outlast the unit's mapping if the unit
//!    is unmapped in parts.

use std::{
    ops::Range,
    ptr::{self, NonNull},
    sync::atomic::{
        AtomicPtr,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

use allocator_api2::boxed::Box;

use super::{size::UNIT, stock::AreaRef};
use crate::meter;

/// The bits of a unit's number that each level consumes. More would mean fewer loads for each
/// lookup, but larger nodes, of which even a small pool needs one for each level.
const BITS_PER_LEVEL: u32 = 8;
/// Four levels and the 21 bits of an offset in a unit cover 53 bits of address. Linux maps nothing
/// higher unless it is asked to.
const LEVELS: u32 = if usize::BITS > 32 { 4 } else { 2 };

/// On the last level, the slots point to area entries and not to nodes.
struct RadixNode([AtomicPtr<RadixNode>; 1 << BITS_PER_LEVEL]);

impl RadixNode {
    fn new() -> Self {
        Self([const { AtomicPtr::new(ptr::null_mut()) }; _])
    }

    #[inline]
    fn slot(&self, unit: usize, level: u32) -> &AtomicPtr<RadixNode> {
        &self.0[(unit >> (level * BITS_PER_LEVEL)) % (1 << BITS_PER_LEVEL)]
    }

    /// Frees the nodes below this one, which is `level` levels above the leaves.
    fn free_children(&mut self, level: u32) {
        for child in self.0.iter_mut().map(|slot| *slot.get_mut()).filter(|child| !child.is_null())
        {
            // SAFETY: above the last level a slot points to a node (invariant 1), which
            // `AreaTable::reserve` made as a box. The table is being dropped, so nothing else uses
            // it.
            let mut child = unsafe { Box::from_raw(child) };
            if level > 1 {
                child.free_children(level - 1);
            }
        }
    }
}

pub(super) struct AreaTable(RadixNode);

impl AreaTable {
    pub(super) fn new() -> Self {
        Self(RadixNode::new())
    }

    /// The entry for `addr`. `missing` is asked for each node on the way that does not exist.
    #[inline]
    fn entry(
        &self,
        addr: usize,
        missing: impl Fn(&AtomicPtr<RadixNode>) -> Option<NonNull<RadixNode>>,
    ) -> Option<&AtomicPtr<RadixNode>> {
        let unit =
            Some(addr / UNIT).filter(|&unit| unit as u64 >> (LEVELS * BITS_PER_LEVEL) == 0)?;
        let mut node = &self.0;
        for level in (1..LEVELS).rev() {
            let slot = node.slot(unit, level);
            // SAFETY: this slot is above the last level, so its node lives as long as the table
            // (invariant 1).
            node = unsafe { NonNull::new(slot.load(Acquire)).or_else(|| missing(slot))?.as_ref() };
        }
        Some(node.slot(unit, 0))
    }

    /// Allocates the nodes for the entries of `range`. `false` if there is no memory for them.
    pub(super) fn reserve(&self, range: Range<usize>) -> bool {
        let add = |slot: &AtomicPtr<RadixNode>| {
            let new = Box::into_raw(meter::pause(|| Box::try_new(RadixNode::new())).ok()?);
            let raced = slot.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).err();
            // SAFETY: another thread filled the slot first, so nothing else knows of the box `new`.
            NonNull::new(raced.inspect(|_| drop(unsafe { Box::from_raw(new) })).unwrap_or(new))
        };
        whole_units(range).all(|addr| self.entry(addr, add).is_some())
    }

    #[inline]
    pub(super) fn get(&self, addr: usize) -> Option<AreaRef> {
        NonNull::new(self.entry(addr, |_| None)?.load(Acquire).cast()).map(AreaRef)
    }

    /// Sets the entries of the whole units in `range`. To set an area, the caller must first
    /// [`reserve`](Self::reserve) the range.
    pub(super) fn set(&self, range: Range<usize>, area: Option<AreaRef>) {
        let area = area.map_or(ptr::null_mut(), |area| area.0.as_ptr().cast());
        self.entries(range).for_each(|entry| entry.store(area, Release));
    }

    /// Clears the entries in `range` that are still `area`. A newer area may have the others.
    pub(super) fn clear(&self, range: Range<usize>, area: AreaRef) {
        for entry in self.entries(range) {
            _ = entry.compare_exchange(area.0.as_ptr().cast(), ptr::null_mut(), Release, Relaxed);
        }
    }

    fn entries(&self, range: Range<usize>) -> impl Iterator<Item = &AtomicPtr<RadixNode>> {
        whole_units(range).filter_map(|addr| self.entry(addr, |_| None))
    }
}

impl Drop for AreaTable {
    fn drop(&mut self) {
        self.0.free_children(LEVELS - 1);
    }
}

fn whole_units(range: Range<usize>) -> impl Iterator<Item = usize> {
    (range.start.div_ceil(UNIT)..range.end / UNIT).map(|unit| unit * UNIT)
}
