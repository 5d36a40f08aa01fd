//! Every handle as the allocator of every supported collection.

use memctx::{
    AllocSet, Bump, Limit, Root,
    allocator_api2::{alloc::Allocator, boxed::Box, vec::Vec as CxVec},
};

use crate::support::limited;

fn exercise(allocator: impl Allocator + Clone) {
    let mut list = CxVec::new_in(allocator.clone());
    list.extend(0..10_000u32);
    list.truncate(10);
    list.shrink_to_fit();
    let mut map = hashbrown::HashMap::new_in(allocator.clone());
    map.extend((0..1000u32).map(|i| (i, Box::new_in(i, allocator.clone()))));
    let mut set = hashbrown::HashSet::new_in(allocator);
    set.extend(list.iter().map(|i| *map[i] % 4));
    assert_eq!((list.len(), map.len(), set.len()), (10, 1000, 4));
}

#[test]
fn every_handle_is_an_allocator() {
    let root = Root::new("root", AllocSet::new());
    exercise(&root);
    exercise(root.overdraft());
    exercise(&root.child("child", Bump::new()).unwrap());
    exercise(root.child("kept", Bump::new()).unwrap().keep());
    let shared = root.into_shared();
    exercise(shared.overdraft());
    exercise(shared);
}

#[test]
fn a_shared_is_unique_only_when_every_view_is_gone() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let mut shared = root.into_shared();
    let mut list = CxVec::new_in(shared.overdraft());
    list.extend(0..1000u64);
    assert!(!shared.try_reset());
    let mut shared = shared.try_into_root().unwrap_err();
    assert_eq!((list[999], shared.held(), shared.account()), (999, account.used(), Some(&account)));

    drop(list);
    assert_eq!(hashbrown::HashMap::<u8, u8, _, _>::new_in(shared.clone()).into_iter().count(), 0);
    assert!(shared.try_reset());
    assert_eq!(shared.try_into_root().unwrap().held(), 512);
}

#[cfg(feature = "allocator-api2-04")]
#[test]
fn allocator_api2_04_collections_are_charged_and_refused() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(1 << 20));
    let mut list = allocator_api2_04::vec::Vec::new_in(&cx);
    list.extend(0..10_000u64);
    let error = memctx::OutOfMemory::from(list.try_reserve(1 << 20).unwrap_err());
    assert!(account.used() > 80_000 && error.refused_by() == Some("budget"));
}

#[cfg(feature = "core-allocator")]
#[test]
fn std_collections_are_charged_and_refused() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(1 << 20));
    let mut list = Vec::new_in(&cx);
    list.extend((0..1000u64).map(|i| std::boxed::Box::new_in(i, cx.overdraft())));
    let error = memctx::OutOfMemory::from(list.try_reserve(1 << 20).unwrap_err());
    assert!(account.used() > 24_000 && *list[999] == 999 && error.refused_by() == Some("budget"));
    let error = memctx::OutOfMemory::from(list.try_reserve(usize::MAX).unwrap_err());
    assert_eq!(error.reason(), memctx::Reason::Overflow);
}
