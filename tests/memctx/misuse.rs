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

    /// Turns each bug into a test for each kind, with a small chunk and with one that has a block
    /// of its own.
    macro_rules! planted {
        ($($bug:ident),* $(,)?) => {$(
            mod $bug {
                use super::*;

                for_each_kind!(small, large);

                fn small(kind: impl Kind) {
                    caught(kind, 61, REPORT, |cx, chunk| unsafe { $bug(cx, chunk, 61) });
                }

                fn large(kind: impl Kind) {
                    caught(kind, 30_000, REPORT, |cx, chunk| unsafe { $bug(cx, chunk, 30_000) });
                }
            }
        )*};
    }

    planted!(
        overflow,
        underflow,
        read_after_free_and_reuse,
        free_after_free_and_reuse,
        read_after_growth,
        read_after_shrinking,
        read_from_the_previous_input,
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

    #[test]
    fn a_packed_string_has_red_zones() {
        caught(memctx::Bump::new(), 8, REPORT, |cx, _| unsafe {
            let words = ["ab", "cd", "ef"].map(|word| cx.alloc_str(word).as_mut_ptr());
            words[1].add(2).read_volatile();
        });
    }

    #[test]
    fn a_chunk_that_is_freed_in_another_context_is_reported() {
        caught(memctx::Bump::new(), 8, "foreign pointer", |_, chunk| unsafe {
            free(&Root::new("other", memctx::Bump::new()), chunk, 8);
        });
    }

    #[test]
    fn a_chunk_that_is_freed_with_another_size_is_reported() {
        caught(memctx::AllocSet::new(), 64, "wrong layout", |cx, chunk| unsafe {
            free(cx, chunk, 32);
        });
    }

    #[test]
    fn a_pointer_into_a_failed_branch_is_reported() {
        struct Unit;
        impl memctx::Family for Unit {
            type Of<'a, A: Allocator + Copy + 'a> = ();
        }
        caught(memctx::Bump::new(), 8, REPORT, |cx, _| {
            let attempt = |succeeds| {
                cx.try_branch::<Unit, _>(|cx| {
                    let chunk = NonNull::from(cx.alloc(0u64));
                    if succeeds { Ok(()) } else { Err(chunk) }
                })
            };
            let stale = [true, false, true].map(attempt)[1].unwrap_err();
            unsafe { stale.read_volatile() };
        });
    }

    /// Takes every chunk that a free or a reset could have made available.
    fn reuse(cx: &Root<impl Kind>, size: usize) {
        (0..100).for_each(|_| _ = cx.alloc_layout(layout(size, 8)));
    }

    unsafe fn overflow(_: &mut Root<impl Kind>, chunk: NonNull<u8>, size: usize) {
        unsafe { chunk.add(size).write_volatile(1) };
    }

    unsafe fn underflow(_: &mut Root<impl Kind>, chunk: NonNull<u8>, _: usize) {
        unsafe { chunk.sub(1).write_volatile(1) };
    }

    unsafe fn read_after_free_and_reuse(cx: &mut Root<impl Kind>, _: NonNull<u8>, size: usize) {
        let newest = cx.alloc_layout(layout(size, 8));
        unsafe { free(cx, newest, size) };
        reuse(cx, size);
        unsafe { newest.read_volatile() };
    }

    unsafe fn free_after_free_and_reuse(cx: &mut Root<impl Kind>, _: NonNull<u8>, size: usize) {
        let newest = cx.alloc_layout(layout(size, 8));
        unsafe { free(cx, newest, size) };
        reuse(cx, size);
        unsafe { free(cx, newest, size) };
    }

    /// Every kind would grow the newest chunk by one byte where it lies.
    unsafe fn read_after_growth(cx: &mut Root<impl Kind>, _: NonNull<u8>, size: usize) {
        let newest = cx.alloc_layout(layout(size, 8));
        unsafe { (&*cx).grow(newest, layout(size, 8), layout(size + 1, 8)) }.unwrap();
        unsafe { newest.read_volatile() };
    }

    unsafe fn read_after_shrinking(cx: &mut Root<impl Kind>, chunk: NonNull<u8>, size: usize) {
        unsafe { (&*cx).shrink(chunk, layout(size, 8), layout(size - 1, 8)) }.unwrap();
        unsafe { chunk.read_volatile() };
    }

    /// After a few inputs, a context keeps its block across resets.
    unsafe fn read_from_the_previous_input(cx: &mut Root<impl Kind>, _: NonNull<u8>, size: usize) {
        let input = |_| {
            cx.reset();
            let first = cx.alloc_layout(layout(size, 8));
            reuse(cx, size);
            first
        };
        unsafe { [(); 5].map(input)[3].read_volatile() };
    }

    #[test]
    fn a_private_pool_that_reuses_a_block_hides_no_stale_pointer() {
        caught(memctx::Bump::new(), 8, REPORT, |_, _| {
            let pool = memctx::Pool::new();
            let new = || Root::builder("query", memctx::Bump::new()).pool(&pool).build().unwrap();
            let stale = new().alloc_layout(layout(8, 8));
            let next = new();
            reuse(&next, 8);
            unsafe { stale.read_volatile() };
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

    /// The budget is called during the shrink, and may be given the addresses that the chunk has
    /// left.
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
