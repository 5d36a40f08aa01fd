//! Linux's calls for memory and time.

use std::{ptr, time::Duration};

use libc::c_void;

use super::PAGE;

pub(super) const HUGE_PAGE: usize = 2 << 20;

fn at(addr: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(addr)
}

fn mapped(result: *mut c_void) -> Option<usize> {
    (result != libc::MAP_FAILED).then(|| result.expose_provenance())
}

pub(super) fn page_size() -> usize {
    // SAFETY: this only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The coarse clock takes a fifth of the time of the precise one.
pub(super) fn coarse_time() -> Duration {
    // SAFETY: zeroes are a valid `timespec`, which the call only writes to.
    unsafe {
        let mut now: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }
}

/// Maps `len` zeroed bytes, a whole number of pages, aligned to a huge page.
pub(super) fn map(len: usize) -> Option<usize> {
    let padded = len.checked_add(HUGE_PAGE - PAGE)?;
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping overlaps nothing.
    let start = mapped(unsafe { libc::mmap(ptr::null_mut(), padded, access, flags, -1, 0) })?;
    let aligned = start.next_multiple_of(HUGE_PAGE);
    // SAFETY: both ends are of the new mapping and outside the part that is returned.
    unsafe {
        unmap(start, aligned - start);
        unmap(aligned + len, start + padded - (aligned + len));
    }
    Some(aligned)
}

/// # Safety
///
/// The pages are the caller's, and are not used again.
pub(super) unsafe fn unmap(addr: usize, len: usize) {
    // SAFETY: the caller's promise. Unmapping fails if splitting a mapping would pass the kernel's
    // count of them; the memory then goes back, though its addresses do not.
    unsafe {
        if len > 0 && libc::munmap(at(addr), len) != 0 {
            libc::madvise(at(addr), len, libc::MADV_DONTNEED);
        }
    }
}

/// Resizes a mapping, perhaps moving it. On failure it is intact.
///
/// # Safety
///
/// The mapping is the caller's, and on success its old address is not used again.
pub(super) unsafe fn remap(addr: usize, old_len: usize, new_len: usize) -> Option<usize> {
    // SAFETY: the caller's promise.
    mapped(unsafe { libc::mremap(at(addr), old_len, new_len, libc::MREMAP_MAYMOVE) })
}

/// Gives pages back to the kernel. They stay mapped, and read as zeroes.
///
/// # Safety
///
/// The pages are mapped, and nobody needs their contents.
pub(super) unsafe fn purge(addr: usize, len: usize) {
    // SAFETY: the caller's promise. The kernel keeps locked pages, so those are zeroed by hand.
    unsafe {
        if libc::madvise(at(addr), len, libc::MADV_DONTNEED) != 0 {
            at(addr).cast::<u8>().write_bytes(0, len);
        }
    }
    tell_valgrind_initialised(addr, len);
}

/// valgrind does not know that purged pages are zeroes, and would report reads of a zeroed chunk.
#[allow(unused_variables)]
fn tell_valgrind_initialised(addr: usize, len: usize) {
    // SAFETY: the rotations add up to two full turns, so on a processor this changes only the flags.
    // valgrind takes it as a request: it reads the six words, and answers in `rdx`.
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

/// Advises for or against transparent huge pages. The kernel is free to ignore it.
pub(super) fn use_huge_pages(addr: usize, len: usize, wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: this advice changes the contents of no memory.
    unsafe { libc::madvise(at(addr), len, advice) };
}
