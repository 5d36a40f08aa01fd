//! What each kind promises beyond the allocator contract.

use std::{alloc::Layout, collections::VecDeque};

use memctx::{
    AllocSet, Bump, Generation, Kind, Limit, Root, Slab,
    allocator_api2::{alloc::Allocator, boxed::Box, vec::Vec as CxVec},
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use crate::support::{KIB, MIB, for_each_kind, layout, limited, scaled};

for_each_kind!(a_large_chunk_goes_back_when_freed, usage_tells_free_bytes_from_held);

fn a_large_chunk_goes_back_when_freed(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::NONE);
    drop(CxVec::<u8, _>::with_capacity_in(MIB, &cx));
    assert_eq!((account.used(), account.peak()), (512, 512 + MIB + 4096));

    let medium: Vec<_> =
        (0..500).map(|_| CxVec::<u8, _>::with_capacity_in(30 * KIB, &cx)).collect();
    assert!(account.used() <= 500 * 32 * KIB + 513 * KIB);
    drop(medium);
    assert_eq!(account.used(), 512 + 32 * KIB, "one spare stays");
    cx.release_spare();
    assert_eq!(account.used(), 512);
}

fn usage_tells_free_bytes_from_held(kind: impl Kind) {
    let cx = Root::new("usage", kind);
    assert_eq!(cx.usage().blocks(), 1);
    let mut boxes: Vec<_> = (0..10_000).map(|_| Box::new_in([0u64; 8], &cx)).collect();
    let full = cx.usage();
    assert!(full.blocks() > 10 && full.held() == cx.held());
    assert!((640_000..850_000).contains(&(full.held() - full.free())));
    boxes.pop();
    assert!(cx.usage().free() >= full.free() + 64);
}

#[test]
fn a_small_child_fits_in_its_first_block() {
    let parent = Root::new("parent", Generation::new());
    let (set, bump) =
        (parent.child("set", AllocSet::new()).unwrap(), parent.child("bump", Bump::new()).unwrap());
    assert_eq!(set.alloc([1u8; 32]), bump.alloc([1u8; 32]));
    assert_eq!((set.held(), bump.held()), (512, 512));
}

#[test]
fn a_medium_chunk_allocated_and_freed_in_a_loop_touches_no_account() {
    let (account, cx) = limited(AllocSet::new(), Limit::NONE);
    drop(CxVec::<u8, _>::with_capacity_in(32 * KIB, &cx));
    let fault = account.fail_nth_request(1);
    (0..100).for_each(|_| drop(CxVec::<u8, _>::with_capacity_in(32 * KIB, &cx)));
    assert!(!fault.has_fired());
}

#[test]
fn scratch_space_settles_in_one_block_and_then_touches_no_account() {
    let (account, mut cx) = limited(Bump::new(), Limit::hard(64 * MIB));
    let mut row = |values| cx.scope(|cx| (0..values).for_each(|i| _ = cx.alloc([i; 8])));
    row(1000u64);
    assert_eq!(account.used(), 512);
    row(1000);
    let fault = account.fail_nth_request(1);
    (0..100).for_each(|_| row(1000));
    assert!(!fault.has_fired() && account.used() <= 257 * KIB);
    drop(fault);
    row(100_000);
    assert_eq!(account.used(), 512);
}

#[test]
fn no_block_is_kept_across_resets_near_a_limit() {
    let (account, mut cx) = limited(AllocSet::new(), Limit::hard(200 * KIB));
    for _ in 0..5 {
        cx.scope(|cx| (0..1000u64).for_each(|i| _ = cx.alloc([i; 8])));
        assert_eq!(account.used(), 512);
    }
}

#[test]
#[cfg_attr(memctx_asan, ignore = "every chunk has an address of its own, and growth moves it")]
fn bump_resizes_and_takes_back_its_newest_chunk_in_place() {
    let cx = Root::new("bump", Bump::new());
    let mut bytes: CxVec<u8, _> = CxVec::with_capacity_in(8, &cx);
    let start = bytes.as_ptr();
    bytes.reserve_exact(200);
    assert_eq!(bytes.as_ptr(), start);
    drop(bytes);
    assert_eq!(cx.alloc_layout(layout(1, 1)).as_ptr().cast_const(), start);
}

#[test]
fn short_strings_in_a_bump_take_little_more_than_their_bytes() {
    let count = scaled(1_000_000);
    let (strings, raw) = (Root::new("tokens", Bump::new()), Root::new("raw", Bump::new()));
    for token in (0..count).map(|index| &"abc"[index % 3..]) {
        strings.alloc_str(token);
        raw.alloc_layout(Layout::for_value(token));
    }
    assert!(strings.held().max(raw.held()) <= 2 * count * 11 / 10 + 16 * KIB);
}

#[test]
fn strings_and_aligned_values_in_a_bump_do_not_pad_each_other() {
    let cx = Root::new("mixed", Bump::new());
    let pairs: Vec<_> = (0..20_000u64).map(|i| (cx.alloc_str("a"), cx.alloc(i))).collect();
    assert!(pairs.into_iter().zip(0..).all(|((text, number), i)| text == "a" && *number == i));
    assert!(cx.held() - cx.usage().free() < 20_000 * 9 * 102 / 100);
}

#[test]
fn a_bump_stays_flat_when_chunks_of_mixed_alignments_are_freed_newest_first() {
    let cx = Root::new("stack", Bump::new());
    cx.alloc([0u8; 300]);
    let held = cx.held();
    for _ in 0..1000 {
        let bytes = |len| CxVec::<u8, _>::with_capacity_in(len, &cx);
        let _first = bytes(3);
        let _second = Box::new_in(0u64, &cx);
        let _third = bytes(13);
        let _fourth = bytes(5);
        let _fifth = Box::new_in(0u32, &cx);
    }
    assert_eq!(cx.held(), held);
}

#[test]
fn aligned_values_in_an_alloc_set_take_little_more_than_their_aligned_size() {
    for align in [32, 64, 128] {
        let (cx, wanted) = (Root::new("vectors", AllocSet::new()), layout(32, align));
        for _ in 0..2 {
            let chunks: Vec<_> = (0..10_000).map(|_| cx.alloc_layout(wanted)).collect();
            assert!(chunks.iter().all(|chunk| chunk.addr().get().is_multiple_of(align)));
            // SAFETY: each was just allocated with this layout.
            chunks.into_iter().for_each(|chunk| unsafe { (&cx).deallocate(chunk, wanted) });
        }
        assert!(cx.held() <= 10_000 * align * 13 / 10, "{} at {align}", cx.held());
    }
}

#[test]
fn aligned_chunks_are_cut_from_free_ones_at_a_full_limit() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(MIB));
    drop(std::iter::from_fn(|| Box::try_new_in([0u8; 4000], &cx).ok()).collect::<Vec<_>>());
    assert!(std::iter::from_fn(|| cx.try_alloc_layout(layout(64, 64)).ok()).count() > 12_000);
    assert!(account.peak() <= MIB);
}

#[test]
fn a_free_costs_a_small_alloc_set_none_of_its_room() {
    let (_, cx) = limited(AllocSet::new(), Limit::hard(512));
    drop(Box::new_in(0u64, &cx));
    assert_eq!(std::iter::from_fn(|| cx.try_alloc(0u64).ok()).count(), 256 / 8);
}

#[test]
fn a_small_alloc_set_splits_a_free_chunk_at_its_limit() {
    let (_, cx) = limited(AllocSet::new(), Limit::hard(512 + 4 * KIB));
    drop(Box::new_in([0u8; 3584], &cx));
    assert!(std::iter::from_fn(|| cx.try_alloc([0u8; 64]).ok()).count() >= 40);
}

#[test]
fn a_small_alloc_set_reuses_its_chunks_without_growing() {
    for (sizes, held) in [(16..=40, 512), (16..=88, 1536), (120..=152, 1536)] {
        let cx = Root::new("small", AllocSet::new());
        for _ in 0..100 {
            let sizes = sizes.clone().step_by(8);
            drop(Vec::from_iter(sizes.map(|size| CxVec::<u8, _>::with_capacity_in(size, &cx))));
        }
        assert_eq!(cx.held(), held);
    }
}

#[test]
fn alloc_set_splits_free_chunks_when_no_block_is_to_be_had() {
    let (_, cx) = limited(AllocSet::new(), Limit::hard(MIB));
    drop(std::iter::from_fn(|| Box::try_new_in([0u8; 4000], &cx).ok()).collect::<Vec<_>>());
    assert!(std::iter::from_fn(|| cx.try_alloc([0u8; 100]).ok()).count() > 7000);
}

#[test]
fn a_slab_drains_sparse_blocks_and_returns_empty_ones() {
    let (account, cx) =
        limited(Slab::new(Layout::new::<[u64; 8]>()).block_size(8 * KIB), Limit::NONE);
    let mut rng = SmallRng::seed_from_u64(1);
    let mut live: Vec<_> = (0..50_000).map(|_| Box::new_in([0u64; 8], &cx)).collect();
    live.shuffle(&mut rng);
    live.truncate(5000);
    let sparse = account.used();
    for _ in 0..100 {
        (0..500).for_each(|_| drop(live.swap_remove(rng.random_range(0..live.len()))));
        live.extend((0..500).map(|_| Box::new_in([0; 8], &cx)));
    }
    assert!(account.used() < sparse / 5, "{} of {sparse}", account.used());
    drop(live);
    assert!(account.used() <= 512 + 3 * 8 * KIB);
    cx.release_spare();
    assert_eq!(account.used(), 512);
}

#[test]
fn a_slab_takes_any_slot_layout() {
    let slots =
        [layout(0, 1), layout(1, 1), layout(24, 4096), layout(40 * KIB, 8), layout(3 * MIB, 8)];
    for slot in slots.into_iter().chain([layout(isize::MAX as usize - 7, 8)]) {
        let cx = Root::new("slab", Slab::new(slot));
        let wanted = layout(slot.size().min(3 * MIB), slot.align());
        assert!((0..20).all(|_| cx.alloc_layout(wanted).addr().get().is_multiple_of(slot.align())));
        assert!(cx.held() <= 20 * wanted.pad_to_align().size() * 2 + 100 * KIB, "{slot:?}");
    }
}

#[test]
fn a_generation_used_as_a_queue_stays_flat() {
    let (account, cx) = limited(Generation::new(), Limit::NONE);
    let mut queue = VecDeque::new();
    let mut run = |records| {
        for record in 0..records {
            queue.push_back(CxVec::<u8, _>::with_capacity_in(32 + record * 37 % 1000, &cx));
            if queue.len() > 2000 {
                queue.pop_front();
            }
        }
        account.peak()
    };
    let early = run(20_000);
    assert!(run(scaled(2_000_000)) <= early + 32 * KIB && early < 1300 * KIB);
}

#[test]
fn survivors_pin_generation_blocks_and_the_limit_counts_them() {
    let survivors = |limit| {
        let (account, cx) = limited(Generation::new().block_size(8 * KIB), limit);
        let chunks = (0..1_000_000).map_while(|_| Box::try_new_in([0u8; 100], &cx).ok());
        let survivors: Vec<_> = chunks.step_by(1000).collect();
        let entry = cx.report().entries()[0].clone();
        (survivors.len(), account.used(), entry.held - entry.free.unwrap())
    };
    let (count, held, live) = survivors(Limit::NONE);
    assert!(count == 1000 && (7800 * KIB..8300 * KIB).contains(&held) && live < 200_000);
    let (count, held, _) = survivors(Limit::hard(4 * MIB));
    assert!((505..=512).contains(&count) && held <= 4 * MIB);
}
