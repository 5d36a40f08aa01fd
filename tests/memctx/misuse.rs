//! Bugs planted in unsafe user code, each in a process of its own, to see that they are caught.
#![cfg(any(all(memctx_asan, not(feature = "checks")), all(feature = "checks", not(memctx_asan))))]
#![allow(clippy::undocumented_unsafe_blocks)] // None of them is safe.

use std::ptr::NonNull;

use memctx::{Kind, Root, allocator_api2::alloc::Allocator};

use crate::support::{for_each_kind, in_subprocess, layout};

/// Plants `bug` on a chunk of `size` bytes that has live neighbours.
fn caught<K: Kind>(
    kind: K,
    size: usize,
    message: &str,
    bug: impl FnOnce(&mut Root<K>, NonNull<u8>),
) {
    let output = in_subprocess(|| {
        let mut cx = Root::new("buggy", kind);
        let chunk = [(); 3].map(|()| cx.alloc_layout(layout(size, 8)))[1];
        unsafe { chunk.write_bytes(1, size) };
        eprintln!("planting the bug");
        bug(&mut cx, chunk);
    });
    let stderr = String::from_utf8_lossy(&output.stderr);
    let after = stderr.split_once("planting the bug").unwrap_or_default().1;
    assert!(!output.status.success() && after.contains(message), "{stderr}");
}

unsafe fn free(cx: &Root<impl Kind>, chunk: NonNull<u8>, size: usize) {
    unsafe { cx.deallocate(chunk, layout(size, 8)) }
}

#[cfg(memctx_asan)]
mod sanitizer {
    use super::*;

    const REPORT: &str = "ERROR: AddressSanitizer";

    for_each_kind!(
        overflow,
        odd_overflow,
        underflow,
        large_overflow,
        use_after_free,
        use_after_reset,
        double_free
    );

    #[test]
    fn the_tag_of_a_metered_allocation_hides_no_overflow() {
        caught(memctx::Bump::new(), 8, REPORT, |_, _| unsafe {
            std::hint::black_box(vec![0u8; 5001]).as_mut_ptr().add(5001).write_volatile(1);
        });
    }

    #[test]
    fn the_tag_of_a_metered_allocation_hides_no_underflow() {
        caught(memctx::Bump::new(), 8, REPORT, |_, _| unsafe {
            std::hint::black_box(vec![0u8; 13]).as_mut_ptr().sub(1).write_volatile(1);
        });
    }

    fn overflow(kind: impl Kind) {
        caught(kind, 64, REPORT, |_, chunk| unsafe { chunk.add(64).write_volatile(1) });
    }

    fn odd_overflow(kind: impl Kind) {
        caught(kind, 13, REPORT, |_, chunk| unsafe { chunk.add(13).write_volatile(1) });
    }

    fn underflow(kind: impl Kind) {
        caught(kind, 64, REPORT, |_, chunk| unsafe { chunk.sub(1).write_volatile(1) });
    }

    fn large_overflow(kind: impl Kind) {
        caught(kind, 40_000, REPORT, |_, chunk| unsafe { chunk.add(40_000).write_volatile(1) });
    }

    fn use_after_free(kind: impl Kind) {
        caught(kind, 64, REPORT, |cx, chunk| unsafe {
            free(cx, chunk, 64);
            chunk.write_volatile(1);
        });
    }

    fn use_after_reset(kind: impl Kind) {
        caught(kind, 64, REPORT, |cx, chunk| unsafe {
            cx.reset();
            chunk.write_volatile(1);
        });
    }

    fn double_free(kind: impl Kind) {
        caught(kind, 64, REPORT, |cx, chunk| unsafe {
            free(cx, chunk, 64);
            free(cx, chunk, 64);
        });
    }
}

#[cfg(feature = "checks")]
mod checks {
    use std::{
        cell::OnceCell,
        panic::{AssertUnwindSafe, catch_unwind},
    };

    use memctx::{Account, Limit};

    use super::*;
    use crate::support::{Host, MIB, alone};

    for_each_kind!(
        double_free,
        foreign_pointer,
        wrong_size,
        wrong_alignment_in_a_resize,
        freed_memory_is_wiped
    );

    fn double_free(kind: impl Kind) {
        caught(kind, 64, "in context \"buggy\": double free", |cx, chunk| unsafe {
            free(cx, chunk, 64);
            free(cx, chunk, 64);
        });
    }

    fn foreign_pointer(kind: impl Kind) {
        caught(kind, 64, "foreign pointer", |_, chunk| unsafe {
            free(&Root::new("other", kind), chunk, 64)
        });
    }

    fn wrong_size(kind: impl Kind) {
        caught(kind, 64, "has size 64, alignment 8, not size 32", |cx, chunk| unsafe {
            free(cx, chunk, 32)
        });
    }

    fn wrong_alignment_in_a_resize(kind: impl Kind) {
        caught(kind, 64, "wrong layout", |cx, chunk| unsafe {
            let _ = (&*cx).grow(chunk, layout(64, 1), layout(128, 1));
        });
    }

    fn freed_memory_is_wiped(kind: impl Kind) {
        let cx = Root::new("wiped", kind);
        let chunk = [(); 2].map(|()| cx.alloc_layout(layout(64, 8)))[0];
        unsafe {
            chunk.write_bytes(1, 64);
            free(&cx, chunk, 64);
            assert_eq!(chunk.add(16).cast::<[u8; 48]>().read(), [0xDD; 48]);
        }
    }

    /// The budget is called during the shrink, and may be given the addresses that the chunk has left.
    #[test]
    fn a_budget_that_allocates_while_a_large_chunk_is_remapped_is_no_misuse() {
        thread_local! {
            static CONTEXT: OnceCell<Root> = const { OnceCell::new() };
        }
        alone(|| {
            let host = Host::with_limit(usize::MAX);
            let account = Account::drawing_on("host", Limit::NONE, host.clone());
            let root = Root::builder("work", memctx::AllocSet::new()).account(&account).build();
            CONTEXT.with(|cx| {
                let cx = &**cx.get_or_init(|| root.unwrap());
                let (old, new) = (layout(64 * MIB, 8), layout(8 * MIB, 8));
                let chunk = cx.alloc_layout(old);
                host.on_next_call(|| {
                    CONTEXT.with(|cx| {
                        cx.get().unwrap().alloc_layout(layout(40 * MIB, 8));
                        cx.get().unwrap().verify();
                    });
                });
                let chunk = unsafe { cx.shrink(chunk, old, new) }.unwrap();
                assert!(account.used() >= 48 * MIB);
                cx.verify();
                unsafe { cx.deallocate(chunk.cast(), new) };
            });
        });
    }

    #[test]
    fn verify_finds_a_write_to_a_freed_chunk_anywhere_on_its_list() {
        damage_each_link(memctx::Slab::new(layout(64, 8)), 0);
        // An `AllocSet` keeps its free chunks differently once it has grown.
        damage_each_link(memctx::AllocSet::new(), 0);
        damage_each_link(memctx::AllocSet::new(), 200);
    }

    fn damage_each_link(kind: impl Kind, earlier_chunks: usize) {
        for (freed, damaged) in (1..=4).flat_map(|freed| (0..freed).map(move |at| (freed, at))) {
            let cx = Root::new("buggy", kind);
            (0..earlier_chunks).for_each(|_| _ = cx.alloc_layout(layout(64, 8)));
            let chunks = [(); 5].map(|()| cx.alloc_layout(layout(64, 8)));
            chunks[..freed].iter().for_each(|&chunk| unsafe { free(&cx, chunk, 64) });
            cx.verify();
            unsafe { chunks[damaged].cast::<usize>().write(0x1000) };
            let panic = catch_unwind(AssertUnwindSafe(|| cx.verify())).expect_err("it is found");
            let message = panic.downcast_ref::<String>().unwrap();
            assert!(message.contains("\"buggy\" is corrupt: free chunk 0x1000"), "{message}");
        }
    }
}
