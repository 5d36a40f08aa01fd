//! `Metered` as a `GlobalAlloc`, over an allocator that can be watched.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr, slice,
};

use memctx::Metered;

use super::unlimited;
use crate::support::{MIB, layout};

/// Refuses more than a mebibyte, and remembers the last size that it was asked for.
struct Small<'a>(&'a Cell<usize>);

// SAFETY: it refuses, or passes the call on.
unsafe impl GlobalAlloc for Small<'_> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.set(layout.size());
        // SAFETY: the layout is the caller's, and so not empty.
        if layout.size() > MIB { ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn an_allocation_takes_one_more_word_at_any_alignment() {
    let (asked, query) = (Cell::new(0), unlimited("query"));
    let metered = Metered::new(Small(&asked));
    for align in (0..=16).map(|bits| 1 << bits) {
        for size in [1, 24, 1016, 1017, 4096] {
            // SAFETY: the layout is not empty.
            let memory = query.metering(|| unsafe { metered.alloc(layout(size, align)) });
            assert_eq!((asked.get(), query.used()), (size + size_of::<usize>(), size));
            assert!(memory.addr().is_multiple_of(align));
            // SAFETY: it was just allocated with this layout.
            unsafe { metered.dealloc(memory, layout(size, align)) };
        }
    }
    assert_eq!(query.used(), 0);
}

#[test]
fn a_refusal_by_the_inner_allocator_changes_nothing() {
    let (asked, query) = (Cell::new(0), unlimited("query"));
    let metered = Metered::new(Small(&asked));
    // The second is a valid size that leaves no room for a tag.
    for too_much in [MIB, isize::MAX as usize - 7] {
        // SAFETY: every layout is valid and not empty, and the memory is used within its size.
        query.metering(|| unsafe {
            assert!(metered.alloc(layout(too_much, 8)).is_null());
            assert!(metered.alloc_zeroed(layout(too_much, 8)).is_null());
            let memory = metered.alloc(layout(100, 8));
            memory.write_bytes(7, 100);
            assert!(metered.realloc(memory, layout(100, 8), too_much).is_null());
            query.check().unwrap();
            assert_eq!((query.used(), slice::from_raw_parts(memory, 100)), (100, &[7; 100][..]));
            metered.dealloc(memory, layout(100, 8));
        });
    }
    assert_eq!((query.used(), query.peak()), (0, 100));
}
