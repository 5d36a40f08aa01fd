//! A global allocator that counts, to show that the operator takes next to nothing from it.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// What an operator may take outside its account: itself, its accounts, its file and the pool's
/// lists.
const ALLOWANCE: isize = 32 << 10;

thread_local! {
    /// The bytes that this thread has allocated less those it has freed, and the most that was.
    static LIVE_AND_PEAK: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (live, peak) = LIVE_AND_PEAK.get();
    LIVE_AND_PEAK.set((live + change, peak.max(live + change)));
}

// SAFETY: every call is passed on to `System`, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work`, which uses so many `operators`, and asserts that it took little from the heap.
pub fn off_the_heap<T>(operators: isize, work: impl FnOnce() -> T) -> T {
    LIVE_AND_PEAK.set((0, 0));
    let result = work();
    let (_, peak) = LIVE_AND_PEAK.get();
    // Without mappings the pool's blocks come from the global allocator too, and so does the record
    // of live chunks that `checks` keeps.
    if cfg!(all(memctx_mmap, not(feature = "checks"))) {
        assert!(peak <= operators * ALLOWANCE, "{peak} bytes were taken outside the account");
    }
    result
}

/// Runs a part of a test whose own allocations should not count.
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let before = LIVE_AND_PEAK.get();
    let result = work();
    LIVE_AND_PEAK.set(before);
    result
}
