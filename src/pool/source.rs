//! Mappings from the operating system, in the pool's terms: any range of granules, whatever the
//! size of the system's pages. Nothing here is called with a lock held.

use std::{
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
};

use super::{
    area::{HugePageAdvice, Purge, PurgeMethod},
    size::{PAGE, UNIT, has_headroom},
};
use crate::raw;

/// The calls that the pool makes. Every address and length is a multiple of the page size.
///
/// # Safety
///
/// Each method does what it says. Memory that is mapped is readable and writable, overlaps nothing
/// else, has its provenance exposed, and leaves the pool's `HEADROOM` above it.
pub(super) unsafe trait Os: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// A power of two from 4 to 64 KiB.
    fn page_size(&self) -> usize;

    /// Maps zeroes at a multiple of [`UNIT`].
    fn map(&self, len: usize) -> Option<usize>;

    /// # Safety
    ///
    /// The pages are the caller's, and are not used again.
    unsafe fn unmap(&self, pages: Range<usize>);

    /// Gives the pages' memory back. They stay mapped, and if this returns `true` they are zeroes.
    ///
    /// # Safety
    ///
    /// The pages are the caller's, and nobody needs their contents.
    unsafe fn drop_pages(&self, pages: Range<usize>) -> bool;

    /// Extends a mapping with zeroes, perhaps moving it, and perhaps to no multiple of [`UNIT`]. On
    /// failure it is intact.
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

    /// With larger pages, a huge page is 32 or 512 MiB. One touch must not bring in that much.
    pub(super) fn has_huge_pages(&self) -> bool {
        self.page_size == PAGE
    }

    fn round_up(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.page_size)
    }

    /// Maps `len` zeroes at a multiple of [`UNIT`].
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
            // SAFETY: the caller's promise.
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
            // SAFETY: the caller's promise.
            true => unsafe { self.os.remap(range.start..range.start + old_pages, new_pages) }?,
            false => range.start,
        };
        Some((addr, old_pages.min(new_len)))
    }

    #[cold]
    pub(super) fn advise(&self, HugePageAdvice { range, is_huge }: HugePageAdvice) {
        self.os.advise(range.start..self.round_up(range.end), is_huge);
    }

    /// Makes the granules that `purge` holds clean.
    ///
    /// # Safety
    ///
    /// They are still held.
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
            // SAFETY: the caller's promise.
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
        // SAFETY: the caller's promise.
        unsafe {
            let dropped = self.pages_in(&range).filter(|pages| self.os.drop_pages(pages.clone()));
            let dropped = dropped.unwrap_or(range.end..range.end);
            zero(range.start..dropped.start);
            zero(dropped.end..range.end);
        }
    }

    fn pages_in(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let pages = self.round_up(range.start)..range.end - range.end % self.page_size;
        Some(pages).filter(|pages| !pages.is_empty())
    }
}

/// # Safety
///
/// As for [`PageSource::clean`].
unsafe fn zero(range: Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe { raw::pointer::<u8>(range.start).write_bytes(0, range.len()) };
}
