//! Carves blocks smaller than a huge page out of large mappings, for every pool in the process.
//!
//! One heap for all sizes means one partly filled huge page at a time, not one for each size.
//! Only misses and evictions come here, and the kernel's work for those dwarfs the one lock.
//!
//! # Invariants
//!
//! 1. A page that its region calls free belongs to no block, and reads as zeroes.
//! 2. `mappings` is sorted by falling address, which is usually oldest first, and none is empty.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use allocator_api2::boxed::Box;

use super::{
    BlockSize, PAGE, Taken,
    os::{self, HUGE_PAGE},
    region::{REGION, Region},
};

static HEAP: Mutex<Heap> = Mutex::new(Heap { mappings: Vec::new(), taken: 0 });

struct Heap {
    mappings: Vec<Mapping>,
    /// Bytes in pages that are taken.
    taken: usize,
}

struct Mapping {
    base: usize,
    /// A bit for each stretch of the size of a huge page that is advised to be one.
    huge: u32,
    region: Box<Region>,
}

pub(super) fn take(size: BlockSize) -> Option<Taken> {
    let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
    let len = size.bytes();
    if len >= PAGE {
        let (index, offset) = heap.take_pages(len, size.align())?;
        return Some(Taken { addr: heap.mappings[index].base + offset, zero_from: 0 });
    }
    let split = |(index, m): (usize, &Mapping)| Some((index, m.region.find_split_page(len)?));
    let found = heap.mappings.iter().enumerate().find_map(split);
    let (index, page) = found.or_else(|| heap.take_pages(PAGE, PAGE))?;
    let mapping = &mut heap.mappings[index];
    Some(Taken { addr: mapping.base + mapping.region.take_piece(page, len), zero_from: len })
}

/// # Safety
///
/// The caller owns the block, which [`take`] gave with this size, and gives it up.
pub(super) unsafe fn give(addr: usize, size: BlockSize) {
    let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
    let index = heap.mappings.partition_point(|mapping| mapping.base > addr);
    let mapping = &mut heap.mappings[index];
    let offset = addr - mapping.base;
    if size.bytes() < PAGE && !mapping.region.free_piece(offset, size.bytes()) {
        return;
    }
    let (offset, len) = (offset / PAGE * PAGE, size.bytes().max(PAGE));
    mapping.region.free_pages(offset, len);
    if mapping.region.is_empty() {
        // SAFETY: invariant 1: no block lies in it.
        unsafe { os::unmap(heap.mappings.remove(index).base, REGION) };
    } else {
        // SAFETY: the pages were of this block alone, or of pieces that are all free.
        unsafe { mapping.purge(offset, len) };
    }
    heap.taken -= len;
}

impl Heap {
    /// The index of a mapping, and an offset in it.
    fn take_pages(&mut self, len: usize, align: usize) -> Option<(usize, usize)> {
        let fit = |(i, m): (usize, &mut Mapping)| Some((i, m.region.find_pages(len, align)?));
        let found = self.mappings.iter_mut().enumerate().find_map(fit);
        let (index, offset) = found.or_else(|| Some((self.add_mapping()?, 0)))?;
        let mapping = &mut self.mappings[index];
        // A process that has filled one huge page's worth will probably fill the next.
        if self.taken + len > HUGE_PAGE {
            for (bit, stretch) in stretches(offset, len) {
                if mapping.huge & bit == 0 && mapping.region.is_free(stretch.clone()) {
                    os::use_huge_pages(mapping.base + stretch.start, HUGE_PAGE, true);
                    mapping.huge |= bit;
                }
            }
        }
        mapping.region.take_pages(offset, len);
        self.taken += len;
        Some((index, offset))
    }

    fn add_mapping(&mut self) -> Option<usize> {
        let region = Box::try_new(Region::EMPTY).ok()?;
        self.mappings.try_reserve(1).ok()?;
        let base = os::map(REGION)?;
        let is_huge = self.taken > HUGE_PAGE;
        os::use_huge_pages(base, REGION, is_huge);
        let huge = if is_huge { u32::MAX } else { 0 };
        let index = self.mappings.partition_point(|mapping| mapping.base > base);
        self.mappings.insert(index, Mapping { base, huge, region });
        Some(index)
    }
}

impl Mapping {
    /// # Safety
    ///
    /// The region calls these pages free, and nobody needs their contents.
    unsafe fn purge(&mut self, offset: usize, len: usize) {
        let mut pages = offset..offset + len;
        for (bit, stretch) in stretches(offset, len) {
            if self.huge & bit != 0 {
                // Or the kernel would fill the hole again, to make the huge page whole.
                os::use_huge_pages(self.base + stretch.start, HUGE_PAGE, false);
                self.huge &= !bit;
            }
            if self.region.is_free(stretch.clone()) {
                // This also gives back what a huge page brought in and no block used.
                pages = pages.start.min(stretch.start)..pages.end.max(stretch.end);
            }
        }
        // SAFETY: the caller's promise, and invariant 1 for the pages added.
        unsafe { os::purge(self.base + pages.start, pages.len()) };
    }
}

/// The bit and the offsets of each huge page that a run touches.
fn stretches(offset: usize, len: usize) -> impl Iterator<Item = (u32, Range<usize>)> {
    (offset / HUGE_PAGE..(offset + len).div_ceil(HUGE_PAGE))
        .map(|index| (1 << index, index * HUGE_PAGE..(index + 1) * HUGE_PAGE))
}
