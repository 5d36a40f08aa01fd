//! The allocator contract, for every kind.

use std::{alloc::Layout, ptr::NonNull, slice, thread};

use memctx::{
    Context, Kind, Limit, Reason, Root,
    allocator_api2::{alloc::Allocator, vec::Vec as CxVec},
};

use crate::support::{KIB, MIB, for_each_kind, layout, limited, scaled};

for_each_kind!(
    resizing_across_every_boundary_keeps_contents_and_alignment,
    zeroed_memory_is_zero_on_recycled_blocks,
    very_large_chunks_grow_and_shrink_with_their_contents,
    sizes_near_isize_max_are_errors,
    a_chunk_is_freed_with_any_size_up_to_the_one_returned,
    empty_chunks_are_aligned_and_free_of_charge,
    a_loop_of_allocating_growing_and_freeing_holds_no_more,
    typed_methods_place_their_values,
);

/// Each class's and each block's size, and what fits such a block, plus and minus one.
fn boundaries(most: usize) -> Vec<usize> {
    let eighths = (0..15).flat_map(|shift| (8..16).map(move |eighths| eighths << shift));
    let edges = eighths.flat_map(|size: usize| [size, size.saturating_sub(64)]);
    let mut sizes: Vec<usize> = edges.flat_map(|size| size.saturating_sub(1)..=size + 1).collect();
    sizes.retain(|&size| size <= most);
    sizes.sort();
    sizes.dedup();
    sizes
}

/// The tests pass only live chunks, and read only what they wrote or asked to have zeroed.
fn bytes<'a>(chunk: NonNull<u8>, len: usize) -> &'a mut [u8] {
    // SAFETY: as above.
    unsafe { slice::from_raw_parts_mut(chunk.as_ptr(), len) }
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    *bytes == *vec![value; bytes.len()]
}

/// Resizes a chunk full of 7s, checks it, and leaves it full of 7s.
fn resize(cx: &Context<impl Kind>, chunk: NonNull<u8>, old: Layout, new: Layout) -> NonNull<u8> {
    // SAFETY: the callers pass a live chunk with its layout.
    let chunk = unsafe {
        if new.size() >= old.size() {
            cx.grow_zeroed(chunk, old, new)
        } else {
            cx.shrink(chunk, old, new)
        }
    };
    let chunk = chunk.unwrap().cast::<u8>();
    assert!(chunk.addr().get().is_multiple_of(new.align()));
    let (kept, gained) = bytes(chunk, new.size()).split_at_mut(old.size().min(new.size()));
    assert!(is_all(kept, 7) && is_all(gained, 0), "{old:?} to {new:?}");
    gained.fill(7);
    chunk
}

fn resizing_across_every_boundary_keeps_contents_and_alignment(kind: impl Kind) {
    let sizes = boundaries(scaled(300 * KIB).max(40 * KIB));
    for (align, is_newest) in (0..=12).flat_map(|log| [(1 << log, true), (1 << log, false)]) {
        let cx = Root::new("resize", kind);
        let mut old = layout(0, align);
        let mut chunk = cx.alloc_layout(old);
        let mut later = Vec::new();
        for &size in sizes.iter().chain(sizes.iter().rev()) {
            chunk = resize(&cx, chunk, old, layout(size, align));
            old = layout(size, align);
            if !is_newest {
                later.push(cx.alloc(u64::MAX));
            }
        }
        assert!(later.iter().all(|value| **value == u64::MAX));
    }
}

fn zeroed_memory_is_zero_on_recycled_blocks(kind: impl Kind) {
    let mut cx = Root::new("zeroed", kind);
    for size in boundaries(300 * KIB).into_iter().chain([MIB, 5 * MIB]) {
        for round in 0..3 {
            let chunk = (&cx).allocate_zeroed(layout(size, 8)).unwrap().cast();
            assert!(is_all(bytes(chunk, size), 0), "{size}");
            bytes(chunk, size).fill(0xFF);
            match round {
                // SAFETY: it was just allocated with this layout.
                0 => unsafe { (&cx).deallocate(chunk, layout(size, 8)) },
                _ => cx.reset(),
            }
        }
    }
}

fn very_large_chunks_grow_and_shrink_with_their_contents(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    // The second time round, blocks of the larger sizes are in the pool's cache.
    for align in [8, 8, 4096, 1 << 21] {
        let mut old = layout(0, align);
        let mut chunk = cx.alloc_layout(old);
        for size in [5 * MIB, 5 * MIB + 100, 9 * MIB, 17 * MIB, 6 * MIB, 9 * MIB, MIB, 0] {
            chunk = resize(&cx, chunk, old, layout(size, align));
            old = layout(size, align);
            assert!((size..=(size + align) * 9 / 8 + 8 * KIB).contains(&account.used()));
        }
    }
}

fn sizes_near_isize_max_are_errors(kind: impl Kind) {
    for limit in [Limit::NONE, Limit::hard(MIB)] {
        let (account, cx) = limited(kind, limit);
        let chunk = cx.alloc_layout(layout(100_000, 8));
        bytes(chunk, 100_000).fill(7);
        let before = (account.used(), account.peak());
        for (align, short) in [(1, 0), (1, 63), (8, 7), (4096, 4095), (8, 10_000), (8, 3 * MIB)] {
            let huge = layout(isize::MAX as usize - short, align);
            assert!(cx.try_alloc_layout(huge).is_err());
            assert!(cx.overdraft().allocate_zeroed(huge).is_err());
            // SAFETY: the chunk is live with this layout.
            assert!(unsafe { (&cx).grow(chunk, layout(100_000, 8), huge) }.is_err());
        }
        let error = cx.try_alloc_slice_fill_with(usize::MAX / 2, |_| 0u64).unwrap_err();
        assert_eq!(error.reason(), Reason::Overflow);
        assert_eq!((account.used(), account.peak()), before);
        assert!(is_all(bytes(chunk, 100_000), 7));
    }
}

fn a_chunk_is_freed_with_any_size_up_to_the_one_returned(kind: impl Kind) {
    for size in boundaries(300 * KIB) {
        let (account, cx) = limited(kind, Limit::NONE);
        let held = [0, 0, 1, 2].map(|halves| {
            let chunk = (&cx).allocate(layout(size, 16)).unwrap();
            let given = size + (chunk.len() - size) * halves / 2;
            // SAFETY: the size is between the one asked for and the one returned.
            unsafe { (&cx).deallocate(chunk.cast(), layout(given, 16)) };
            assert_eq!(account.used(), cx.held());
            cx.held()
        });
        assert_eq!(held, [held[0]; 4], "{size}");
    }
}

fn empty_chunks_are_aligned_and_free_of_charge(kind: impl Kind) {
    let work = || {
        let (account, cx) = limited(kind, Limit::hard(512));
        for align in [1, 4096].repeat(100) {
            let chunk = (&cx).allocate(layout(0, align)).unwrap().cast::<u8>();
            assert!(chunk.addr().get().is_multiple_of(align));
            // SAFETY: it was just allocated with this layout.
            unsafe { (&cx).deallocate(chunk, layout(0, align)) };
        }
        assert_eq!((account.peak(), account.refusals()), (512, 0));
    };
    thread::scope(|scope| {
        scope.spawn(work);
        scope.spawn(work);
    });
}

fn a_loop_of_allocating_growing_and_freeing_holds_no_more(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    let run = |rounds| {
        for round in 0..rounds {
            let mut bytes: CxVec<u8, _> = CxVec::with_capacity_in(1 + round % 40, &cx);
            bytes.reserve_exact(50 + round % 300);
            bytes.shrink_to(1 + round % 7 * 10);
        }
        account.peak()
    };
    assert_eq!(run(10_000), run(scaled(1_000_000)));
}

fn typed_methods_place_their_values(kind: impl Kind) {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(align(512))]
    struct Wide(u8);

    let cx = Root::new("typed", kind);
    let values = (cx.alloc(1u8), cx.alloc_with(|| Wide(2)), cx.alloc_str("three"), cx.alloc(()));
    let slices = (cx.alloc_slice_copy(&[4u16; 3]), cx.alloc_slice_fill_with(3, |i| *cx.alloc(i)));
    assert!(std::ptr::from_ref(values.1).is_aligned());
    assert_eq!((*values.0, *values.1, &*values.2), (1, Wide(2), "three"));
    assert_eq!((&*slices.0, &*slices.1), (&[4; 3][..], &[0, 1, 2][..]));
    assert_eq!(cx.alloc_str(""), "");
}
