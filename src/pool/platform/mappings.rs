//! The pool's [`Os`] on Linux: `mmap`, `munmap`, `mremap` and `madvise`.

use std::{io, ops::Range, ptr};

use libc::{c_int, c_void};

use crate::pool::{
    size::{PAGE, UNIT, has_headroom},
    source::{Os, PageSource},
};

/// The largest page size that the pool maps memory for. With larger pages it uses loose blocks.
/// This is the largest that Linux has on Arm, and [`Os::page_size`] promises no more.
const MAX_PAGE_SIZE: usize = 64 << 10;

struct Linux;

pub(in crate::pool) fn source() -> Option<PageSource> {
    (PAGE..=MAX_PAGE_SIZE).contains(&Linux.page_size()).then(|| PageSource::new(Box::new(Linux)))
}

fn pointer(addr: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(addr)
}

/// The address that `mmap` or `mremap` returned, or `None` if the call failed.
fn mapped(result: *mut c_void) -> Option<usize> {
    (result != libc::MAP_FAILED).then(|| result.expose_provenance())
}

/// # Safety
///
/// The advice changes no contents that anybody needs.
unsafe fn madvise(pages: &Range<usize>, advice: c_int) -> bool {
    // SAFETY: the caller guarantees that the advice changes no contents that anybody needs.
    unsafe { libc::madvise(pointer(pages.start), pages.len(), advice) == 0 }
}

// SAFETY: each method makes the matching system call on private anonymous memory. `mapped` exposes
// the provenance, and `map` and `remap` leave the headroom (invariant 2 of `pool`).
unsafe impl Os for Linux {
    fn page_size(&self) -> usize {
        // SAFETY: this only reads a setting.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    fn map(&self, len: usize) -> Option<usize> {
        // The kernel promises no alignment beyond a page, so this maps more and unmaps both ends.
        let padded = len.checked_add(UNIT - self.page_size())?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing, and only parts of that mapping are
        // unmapped.
        unsafe {
            let start = mapped(libc::mmap(ptr::null_mut(), padded, access, flags, -1, 0))?;
            if !has_headroom(start + padded) {
                self.unmap(start..start + padded);
                return None;
            }
            let aligned = start.next_multiple_of(UNIT);
            let ends = [start..aligned, aligned + len..start + padded];
            ends.into_iter().filter(|end| !end.is_empty()).for_each(|end| self.unmap(end));
            Some(aligned)
        }
    }

    unsafe fn unmap(&self, pages: Range<usize>) {
        // `munmap` fails if splitting a mapping would pass the kernel's limit on the number of
        // mappings. Dropping the pages then returns the memory, though not its addresses.
        //
        // SAFETY: the caller owns the pages, and does not use them again.
        unsafe {
            if libc::munmap(pointer(pages.start), pages.len()) != 0 {
                self.drop_pages(pages);
            }
        }
    }

    unsafe fn drop_pages(&self, pages: Range<usize>) -> bool {
        // `MADV_DONTNEED` refuses locked pages, and `MADV_DONTNEED_LOCKED` needs Linux 5.18.
        //
        // SAFETY: the caller owns the pages, and does not need their contents.
        let is_dropped = unsafe {
            madvise(&pages, libc::MADV_DONTNEED) || madvise(&pages, libc::MADV_DONTNEED_LOCKED)
        };
        if is_dropped {
            tell_valgrind_initialised(pages.start, pages.len());
        }
        is_dropped
    }

    unsafe fn remap(&self, pages: Range<usize>, new_len: usize) -> Option<usize> {
        // SAFETY: the caller owns the pages, and gives up their old addresses on success. A fixed
        // target is a new mapping that nothing else knows of.
        let remap = |flags: c_int, target: usize| unsafe {
            mapped(libc::mremap(pointer(pages.start), pages.len(), new_len, flags, pointer(target)))
                .inspect(|addr| {
                    tell_valgrind_initialised(addr + pages.len(), new_len - pages.len())
                })
        };
        // Try to grow in place. The error also tells whether a move could work: `ENOMEM` means only
        // that there is no room here. Any other error means that a move would fail too, as when one
        // page is locked and the others are not.
        if has_headroom(pages.start.saturating_add(new_len)) {
            if remap(0, 0).is_some() {
                return Some(pages.start);
            } else if io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM) {
                return None;
            }
        }
        // Huge pages move whole only between aligned addresses, so map an aligned target to move
        // to. Some kernels count the growth against the process's limits while the target is still
        // mapped. Mapping the target longer by that growth checks that there is room for both.
        let with_growth = new_len.saturating_add(new_len - pages.len());
        match self.map(with_growth) {
            Some(target) => {
                // SAFETY: this is the end of the mapping just made, which nothing else knows of.
                unsafe { self.unmap(target + new_len..target + with_growth) };
                // A failure may or may not have unmapped the target, and another thread may have
                // mapped something there since. So the target is then left alone.
                remap(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, target)
            }
            // There is no address space for the old mapping and a target at once, so let the kernel
            // choose the place. That keeps the headroom, since the kernel never chooses the top of
            // the address space, where the stack or the kernel itself lies.
            None => remap(libc::MREMAP_MAYMOVE, 0),
        }
    }

    fn advise(&self, pages: Range<usize>, is_huge: bool) {
        // SAFETY: this advice changes no contents. A kernel without huge pages refuses it.
        unsafe {
            madvise(&pages, if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE })
        };
    }

    fn split(&self, page: Range<usize>) {
        // To apply `MADV_COLD` to part of a huge page, the kernel splits the huge page at once. It
        // would otherwise put off the split until memory is short.
        //
        // SAFETY: this advice changes no contents.
        unsafe { madvise(&page, libc::MADV_COLD) };
    }
}

/// Tells valgrind that a range is initialised. valgrind does not know that purged pages are zeroes,
/// and can miss the pages that a remap adds, so it would report their use as an error.
#[allow(unused_variables)]
fn tell_valgrind_initialised(addr: usize, len: usize) {
    // SAFETY: the rotations add up to two full turns, so on a processor this changes only the
    // flags. valgrind takes it as a request: it reads the six words, and answers in `rdx`.
    #[cfg(all(target_arch = "x86_64", target_pointer_width = "64"))]
    unsafe {
        const MAKE_MEM_DEFINED: usize = 0x4D43_0002;
        let request = [MAKE_MEM_DEFINED, addr, len, 0, 0, 0];
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") 0usize => _, options(nostack, readonly),
        );
    }
}
