//! Contexts at their limits.

use std::iter;

use hashbrown::HashMap;
use memctx::{
    Account, AllocSet, Bump, Kind, Limit, OutOfMemory, Reason, Root, VecExt,
    allocator_api2::{boxed::Box, vec::Vec as CxVec},
};

use crate::support::{KIB, MIB, for_each_kind, heap_allocations, layout, limited};

for_each_kind!(
    collections_are_refused_with_their_contents_intact,
    an_overdraft_is_granted_and_then_reported,
    a_shrink_at_a_full_limit_succeeds,
    spare_blocks_are_given_up_before_a_refusal,
    every_request_can_be_made_to_fail,
);

fn collections_are_refused_with_their_contents_intact(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::hard(MIB));
    let mut list = CxVec::new_in(&cx);
    let error = (0..MIB as u64).try_for_each(|i| list.try_push(i)).unwrap_err();
    assert_eq!(
        (error.reason(), error.requester(), error.refused_by()),
        (Reason::Limit, "work", Some("budget"))
    );
    assert!(list.len() > 30_000 && list.iter().copied().eq(0..list.len() as u64));
    drop(list);

    let mut map = HashMap::new_in(&cx);
    let refused =
        (0..MIB as u64).try_for_each(|i| map.try_reserve(1).map(|()| _ = map.insert(i, !i)));
    assert!(refused.is_err() && map.len() > 10_000);
    assert!((0..map.len() as u64).all(|i| map[&i] == !i));
    #[cfg(feature = "hashbrown-017")]
    assert_eq!(OutOfMemory::from(refused.unwrap_err()).limit(), Some(MIB));
    assert!(account.peak() <= MIB && account.check().is_ok());
}

fn an_overdraft_is_granted_and_then_reported(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::hard(MIB));
    let (mut list, mut map) = (CxVec::new_in(cx.overdraft()), HashMap::new_in(cx.overdraft()));
    (0..MIB as u64).for_each(|i| list.push(i));
    (0..300_000u64).for_each(|i| _ = map.insert(i, i));
    assert!(account.used() > 16 * MIB && account.used() == cx.held());
    let error = account.child("below", Limit::NONE).check().unwrap_err();
    assert_eq!((error.refused_by(), error.used()), (Some("budget"), Some(account.used())));
    assert!(cx.try_alloc_layout(layout(100 * KIB, 8)).is_err());
    drop((list, map));
    account.check().unwrap();
}

fn a_shrink_at_a_full_limit_succeeds(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::hard(MIB));
    let mut text = CxVec::with_capacity_in(100_000, &cx);
    text.resize(4000, 7u8);
    while cx.try_alloc([0u8; 64]).is_ok() {}
    account.set_limit(Limit::hard(account.used()));
    text.shrink_to_fit();
    assert!(text.capacity() == 4000 && text.iter().all(|&byte| byte == 7));
    account.check().unwrap();
}

#[test]
fn chunks_freed_at_a_full_limit_are_reused() {
    for limit in [512, 2 * KIB, 5 * KIB, 9 * KIB, MIB] {
        let (account, cx) = limited(AllocSet::new(), Limit::hard(limit));
        let fill = || iter::from_fn(|| Box::try_new_in(0u64, &cx).ok()).collect::<Vec<_>>();
        let (first, used) = (fill().len(), account.used());
        assert!(first > 0);
        assert_eq!((fill().len(), account.used()), (first, used));
    }
}

fn spare_blocks_are_given_up_before_a_refusal(kind: impl Kind) {
    let (account, cx) = limited(kind, Limit::hard(100 * KIB));
    drop(CxVec::<u8, _>::with_capacity_in(60 * KIB, &cx));
    assert!(account.used() > 60 * KIB);
    cx.try_alloc_layout(layout(90 * KIB, 8)).unwrap();
    assert_eq!(account.refusals(), 0);
}

fn every_request_can_be_made_to_fail(kind: impl Kind) {
    let work = |account: &Account| {
        let cx = Root::builder("work", kind).account(account).build()?;
        let child = cx.tracked_child("child", kind, Limit::NONE)?;
        let _outside = account.reserve(10)?;
        let mut list = CxVec::new_in(&child);
        (0..100_000u64).try_for_each(|i| list.try_push(i))?;
        (0..60).try_for_each(|_| cx.try_alloc_layout(layout(20 * KIB, 8)).map(drop))?;
        (0..5000).try_for_each(|i| cx.try_alloc([i; 8]).map(drop))
    };
    let top = Account::new("top", Limit::NONE);
    let account = top.guaranteed_child("floored", Limit::NONE, 64 * MIB).unwrap();
    let failures = (1..).take_while(|&n| {
        let fault = top.fail_nth_request(n);
        let reason = work(&account).err().map(|error: OutOfMemory| error.reason());
        assert_eq!((reason, account.used()), (fault.has_fired().then_some(Reason::Injected), 0));
        fault.has_fired()
    });
    assert!(failures.count() > 20);
}

#[test]
fn growing_kinds_fill_their_limit() {
    fn filled(kind: impl Kind, limit: usize, size: usize) -> bool {
        let (account, cx) = limited(kind, Limit::hard(limit));
        while cx.try_alloc_layout(layout(size, 8)).is_ok() {}
        (limit * 95 / 100..=limit).contains(&account.peak())
    }
    for limit in [MIB, MIB + 12_345, 3 * MIB, 10_000_000] {
        for size in [24, 1000, 16 * KIB, 30 * KIB] {
            assert!(filled(AllocSet::new(), limit, size) && filled(Bump::new(), limit, size));
        }
    }
}

#[test]
fn one_chunk_can_take_all_but_a_page_or_two_of_a_limit() {
    let (_, cx) = limited(AllocSet::new(), Limit::hard(MIB));
    cx.try_alloc_layout(layout(MIB - 2 * 4096, 8)).unwrap();
}

#[test]
fn the_error_says_who_asked_for_how_much_and_which_limit_refused() {
    let server = Account::new("server", Limit::hard(MIB));
    let query = server.child(format!("query {}", 42), Limit::hard(8 * MIB));
    let cx = Root::builder("sort", Bump::new()).account(&query).build().unwrap();
    assert_eq!(
        cx.try_alloc_layout(layout(2 * MIB, 8)).unwrap_err().to_string(),
        "out of memory: \"sort\" asked for 2097152 bytes (2 MiB), which takes 2101248 in blocks, \
         but account \"server\" uses 512 of its hard limit of 1048576 bytes (1 MiB)"
    );
    assert_eq!(cx.last_refusal().unwrap().account(), Some(server));
}

#[test]
#[should_panic(expected = "\"work\" asked for 4096 bytes")]
fn alloc_panics_where_try_alloc_fails() {
    limited(Bump::new(), Limit::hard(KIB)).1.alloc([0u8; 4096]);
}

#[test]
fn a_capacity_overflow_is_not_mistaken_for_an_earlier_refusal() {
    let (_, cx) = limited(Bump::new(), Limit::hard(KIB));
    let mut list = CxVec::<u64, _>::new_in(&cx);
    assert!(list.try_reserve(1000).is_err());
    assert_eq!(
        OutOfMemory::from(list.try_reserve(usize::MAX).unwrap_err()).reason(),
        Reason::Overflow
    );
}

#[test]
fn a_refusal_allocates_nothing() {
    let account = Account::new(String::from("query"), Limit::hard(KIB));
    let _flag = account.spill_flag();
    let cx = Root::builder(String::from("agg"), AllocSet::new()).account(&account).build().unwrap();
    let refuse = || {
        assert!(cx.try_alloc([0u8; 2000]).is_err() && account.reserve(MIB).is_err());
        assert!(CxVec::new_in(&cx).try_push([0u8; 2000]).is_err());
    };
    refuse();
    assert_eq!(heap_allocations(refuse), 0);
}

#[test]
fn shrinking_small_chunks_at_a_full_limit_takes_no_block() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(MIB));
    let allocate = || {
        let mut bytes = CxVec::<u8, _>::new_in(&cx);
        bytes.try_reserve_exact(4096).ok().map(|()| bytes)
    };
    let mut all: Vec<_> = iter::from_fn(allocate).collect();
    for size in [3600, 3300, 3000, 2600, 100, 8] {
        all.iter_mut().for_each(|bytes| bytes.shrink_to(size));
    }
    assert!(account.peak() <= MIB);
}

#[test]
fn an_error_converted_too_late_does_not_claim_a_reason() {
    let (_, cx) = limited(AllocSet::new(), Limit::hard(MIB));
    let errors =
        [2 * MIB, 3 * MIB].map(|size| CxVec::<u8, _>::new_in(&cx).try_reserve(size).unwrap_err());
    assert_eq!(errors.map(OutOfMemory::from)[0].reason(), Reason::Unknown);
}
