//! The pool's source of memory: mappings from the operating system.
//!
//! [`Os`] is the raw system calls, which the tests replace with a fake. [`PageSource`] adapts them
//! to any range of granules, whatever the size of the system's pages. No system call here is made
//! with a lock held.

use std::{
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
};

use super::{
    area::{HugePageAdvice, Purge, PurgeMethod},
    size::{PAGE, UNIT, has_headroom},
};
use crate::raw;

/// The system calls that the pool makes. Every address and length is a multiple of the page size.
///
/// # Safety
///
/// Each method does what it says. Memory that is mapped is readable and writable, overlaps nothing
/// else, has its provenance exposed, and leaves the pool's `HEADROOM` above it.
pub(super) unsafe trait Os: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// A power of two from 4 to 64 KiB.
    fn page_size(&self) -> usize;

    /// Maps `len` bytes of zeroes at a multiple of [`UNIT`].
    fn map(&self, len: usize) -> Option<usize>;

    /// Returns the pages and their addresses to the system.
    ///
    /// # Safety
    ///
    /// The pages are the caller's, and are not used again.
    unsafe fn unmap(&self, pages: Range<usize>);

    /// Returns the pages' memory to the system. The pages stay mapped, and if this returns `true`
    /// they read as zeroes.
    ///
    /// # Safety
    ///
    /// The pages are the caller's, and nobody needs their contents.
    unsafe fn drop_pages(&self, pages: Range<usize>) -> bool;

    /// Extends a mapping with zeroes, and returns its address. The mapping may move, even to an
    /// address that is not a multiple of [`UNIT`]. On failure it is intact.
    ///
    /// # Safety
    ///
    /// The pages are the caller's, and on success their old addresses are not used again.
    unsafe fn remap(&self, pages: Range<usize>, new_len: usize) -> Option<usize>;

    /// Advises for or against huge pages. This changes the contents of no memory.
    fn advise(&self, pages: Range<usize>, is_huge: bool);

    /// Splits the huge page around `page`, if there is one. This changes the contents of no memory.
    fn split(&self, page: Range<usize>);
}

/// An [`Os`], with the rounding from the pool's granules to the system's pages.
pub(super) struct PageSource {
    os: Box<dyn Os>,
    page_size: usize,
}

impl PageSource {
    #[cfg_attr(not(memctx_mmap), allow(dead_code))]
    pub(super) fn new(os: Box<dyn Os>) -> Self {
        Self { page_size: os.page_size(), os }
    }

    pub(super) fn page_size(&self) -> usize {
        self.page_size
    }

    /// Whether huge pages are the size of a unit. With pages larger than 4 KiB, a huge page is 32
    /// or 512 MiB, which is too much for one touch to make resident.
    pub(super) fn has_huge_pages(&self) -> bool {
        self.page_size == PAGE
    }

    fn round_up(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.page_size)
    }

    /// Maps `len` bytes of zeroes at a multiple of [`UNIT`], and advises for or against huge pages.
    pub(super) fn map(&self, len: usize, is_huge: bool) -> Option<usize> {
        let addr = self.os.map(self.round_up(len))?;
        debug_assert!(addr.is_multiple_of(UNIT) && has_headroom(addr + len));
        // Advice against matters too, since a system can make every mapping huge by default.
        self.advise(HugePageAdvice { range: addr..addr + len, is_huge });
        Some(addr)
    }

    /// Unmaps the pages that start in `range`.
    ///
    /// # Safety
    ///
    /// Those pages are the caller's, and are not used again.
    pub(super) unsafe fn unmap(&self, range: Range<usize>) {
        let pages = self.round_up(range.start)..self.round_up(range.end);
        if !pages.is_empty() {
            // SAFETY: the caller owns the pages that start in `range`, and does not use them again.
            unsafe { self.os.unmap(pages) };
        }
    }

    /// Extends a whole mapping, and returns its new address and the offset from which it is zeroes.
    ///
    /// # Safety
    ///
    /// As for [`Os::remap`].
    pub(super) unsafe fn remap(
        &self,
        range: Range<usize>,
        new_len: usize,
    ) -> Option<(usize, usize)> {
        let (old_pages, new_pages) = (self.round_up(range.len()), self.round_up(new_len));
        let addr = match old_pages < new_pages {
            // SAFETY: the caller owns the whole mapping, which includes the rest of its last page,
            // and gives up the old addresses on success.
            true => unsafe { self.os.remap(range.start..range.start + old_pages, new_pages) }?,
            false => range.start,
        };
        Some((addr, old_pages.min(new_len)))
    }

    #[cold]
    pub(super) fn advise(&self, HugePageAdvice { range, is_huge }: HugePageAdvice) {
        self.os.advise(range.start..self.round_up(range.end), is_huge);
    }

    /// Makes the granules that `purge` withholds clean.
    ///
    /// # Safety
    ///
    /// The granules are still withheld: `purge` has not been passed to `Area::finish_purge`.
    pub(super) unsafe fn purge(&self, purge: &Purge) {
        if purge.method == PurgeMethod::Split {
            // Without the advice, the kernel would in time fill the holes to make the huge page
            // again.
            self.advise(HugePageAdvice { range: purge.unit.clone(), is_huge: false });
            // Dropping part of a huge page frees nothing until the page is split.
            if let Some(pages) =
                purge.ranges(self.page_size).find_map(|range| self.pages_in(&range))
            {
                self.os.split(pages.start..pages.start + self.page_size);
            }
        }
        for range in purge.ranges(self.page_size) {
            // SAFETY: the caller guarantees that the granules are still withheld, so no other
            // thread can take them. They were free, so nobody needs their contents.
            unsafe {
                if purge.method == PurgeMethod::Zero { zero(range) } else { self.clean(range) }
            };
        }
    }

    /// Drops the pages that lie wholly in `range`, and zeroes the rest of it.
    ///
    /// # Safety
    ///
    /// The range is the caller's, and nobody needs its contents.
    pub(super) unsafe fn clean(&self, range: Range<usize>) {
        // SAFETY: the caller owns `range` and does not need its contents. The dropped pages and
        // both zeroed ends lie within it.
        unsafe {
            let dropped = self.pages_in(&range).filter(|pages| self.os.drop_pages(pages.clone()));
            let dropped = dropped.unwrap_or(range.end..range.end);
            zero(range.start..dropped.start);
            zero(dropped.end..range.end);
        }
    }

    /// The system's pages that lie wholly in `range`, if there are any.
    fn pages_in(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let pages = self.round_up(range.start)..range.end - range.end % self.page_size;
        Some(pages).filter(|pages| !pages.is_empty())
    }
}

/// # Safety
///
/// As for [`PageSource::clean`].
unsafe fn zero(range: Range<usize>) {
    // SAFETY: the caller owns `range` and does not need its contents.
    unsafe { raw::pointer::<u8>(range.start).write_bytes(0, range.len()) };
}
