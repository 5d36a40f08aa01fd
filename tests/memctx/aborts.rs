//! The calls into other crates that abort unexpectedly at a limit, each followed by what the manual
//! recommends in its place.

use std::io;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};
use memctx::{
    Account, AllocSet, Limit, OutOfMemory, Root,
    collections::{Vec, Writer},
};

use crate::support::{KIB, in_subprocess, limited};

fn assert_aborts(body: impl FnOnce()) {
    let output = in_subprocess(body);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains("memory allocation of"), "{errors}");
    #[cfg(unix)]
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&output.status), Some(libc::SIGABRT));
}

type Map<'a> = HashMap<u64, u64, DefaultHashBuilder, &'a Root>;

/// A map with no spare capacity, whose account is left with no room either.
fn full_map<'a>(account: &Account, cx: &'a Root) -> Map<'a> {
    let mut map = Map::with_capacity_in(20_000, cx);
    map.extend((0..map.capacity() as u64).map(|key| (key, 0)));
    account.set_limit(Limit::hard(account.used()));
    map
}

#[test]
fn inserting_a_key_that_a_full_map_already_has_aborts() {
    assert_aborts(|| {
        let (account, cx) = limited(AllocSet::new(), Limit::NONE);
        full_map(&account, &cx).insert(7, 1);
    });
}

#[test]
fn a_key_in_a_full_map_is_updated_through_get_mut_or_its_entry() {
    let (account, cx) = limited(AllocSet::new(), Limit::NONE);
    let mut map = full_map(&account, &cx);
    *map.get_mut(&7).unwrap() = 1;
    *map.entry(7).or_default() += 1;
    assert_eq!(map[&7], 2);
    assert!(map.try_reserve(1).is_err());
}

#[test]
fn shrinking_a_map_at_the_limit_aborts() {
    assert_aborts(|| {
        let (account, cx) = limited(AllocSet::new(), Limit::NONE);
        let mut map = full_map(&account, &cx);
        map.retain(|&key, _| key < 5000);
        map.shrink_to_fit();
    });
}

#[test]
fn a_map_is_shrunk_by_moving_it_into_a_reserved_one() {
    fn shrink(map: &mut Map<'_>) -> Result<(), hashbrown::TryReserveError> {
        let mut smaller = Map::new_in(*map.allocator());
        smaller.try_reserve(map.len())?;
        smaller.extend(map.drain());
        *map = smaller;
        Ok(())
    }

    let (account, cx) = limited(AllocSet::new(), Limit::NONE);
    let mut map = full_map(&account, &cx);
    map.retain(|&key, _| key < 5000);
    assert!(shrink(&mut map).is_err());

    let before = account.used();
    account.set_limit(Limit::hard(2 * before));
    shrink(&mut map).unwrap();
    cx.release_spare();
    assert!(map.len() == 5000 && account.used() < before / 2);
}

#[test]
fn serialising_into_a_vector_aborts_at_the_limit() {
    assert_aborts(|| {
        let (_account, cx) = limited(AllocSet::new(), Limit::hard(64 * KIB));
        let _ = serde_json::to_writer(Vec::new_in(&cx), &vec!["pear"; 20_000]);
    });
}

#[test]
fn serialising_into_a_writer_returns_an_error_at_the_limit() {
    let (_account, cx) = limited(AllocSet::new(), Limit::hard(64 * KIB));
    let (mut writer, rows) = (Writer::new_in(&cx), vec!["pear"; 20_000]);
    let error = serde_json::to_writer(&mut writer, &rows).unwrap_err();
    assert_eq!(error.io_error_kind(), Some(io::ErrorKind::OutOfMemory));
    let refusal: OutOfMemory = io::Error::from(error).downcast().unwrap();
    assert_eq!(refusal.refused_by(), Some("budget"));
    let written = writer.as_bytes();
    assert!(written.len() > KIB && serde_json::to_vec(&rows).unwrap().starts_with(written));
}

#[test]
fn consuming_a_table_that_never_allocated_does_not_leak_a_shared_tree() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let shared = root.into_shared();
    assert_eq!(HashMap::<u8, u8, _, _>::new_in(shared.clone()).into_iter().count(), 0);
    assert_eq!(HashSet::<u8, _, _>::new_in(shared.clone()).into_iter().count(), 0);
    assert_eq!(HashTable::<u8, _>::new_in(shared).into_iter().count(), 0);
    assert_eq!(account.used(), 0);
}
