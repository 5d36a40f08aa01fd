//! The operator keeps to its own limit, and finishes, or says promptly what cannot fit.

use std::hash::{Hash, Hasher};

use memctx::{
    Account, Limit,
    aggregate::{
        Aggregator, Concat, Count, CountDistinct, Error, Fixed, List, MIN_LIMIT, Max, Sum,
    },
};

use crate::{
    heap::off_the_heap,
    support::{KIB, MIB, Sketch, TestStorage, expect_each_key, scaled, seeded},
};

#[test]
fn groups_that_grow_with_no_new_keys_stay_within_the_limit() -> Result<(), Error> {
    off_the_heap(1, || {
        let mut lists = seeded::<u64, _>(Concat::new(""), 8 * MIB).build()?;
        lists.push_batch((0..1000).map(|key| (key, &b"!"[..])))?;
        for (round, key) in (0..100).flat_map(|round| (0..1000).map(move |key| (round, key))) {
            lists.push(key, &[(key + round) as u8; KIB])?;
        }
        let mut groups = lists.finish();
        expect_each_key(&mut groups, 1000, |key, list| {
            assert_eq!((list[0], list.len()), (b'!', 1 + 100 * KIB));
            assert!(list[1..].chunks(KIB).zip(key..).all(|(part, byte)| part == [byte as u8; KIB]));
        })?;
        assert!(groups.stats().peak() <= 8 * MIB && groups.stats().spills() > 0);
        Ok(())
    })
}

#[test]
fn large_initial_states_are_charged_with_no_size_function() -> Result<(), Error> {
    off_the_heap(1, || {
        let mut sketches = seeded::<u64, _>(Sketch(16 * KIB), 16 * MIB).build()?;
        sketches.push_batch((0..30_000).map(|row| (row % 10_000, ())))?;
        let mut groups = sketches.finish();
        expect_each_key(&mut groups, 10_000, |_, count| assert_eq!(count, 3))?;
        assert!((4 * MIB..=16 * MIB).contains(&groups.stats().peak()));
        Ok(())
    })
}

#[test]
fn one_key_can_have_more_distinct_values_than_fit() -> Result<(), Error> {
    off_the_heap(1, || {
        let values = scaled(5_000_000);
        let mut counts = seeded::<u8, _>((CountDistinct::<u64>::new(), Count), 4 * MIB).build()?;
        counts.push_batch((0..values).chain(0..1000).map(|value| (7, (value, ()))))?;
        let mut groups = counts.finish();
        assert_eq!(groups.next_group()?, Some((7, (values, values + 1000))));
        assert_eq!(groups.next_group()?, None);
        assert!(groups.stats().peak() <= 4 * MIB);
        Ok(())
    })
}

#[test]
fn a_list_that_cannot_fit_is_a_prompt_error_with_its_size() -> Result<(), Error> {
    off_the_heap(1, || {
        let mut lists = seeded::<u8, _>(List::<u64>::new(), 4 * MIB).build()?;
        lists.push_batch((0..scaled(5_000_000)).map(|value| (7, value)))?;
        let mut groups = lists.finish();
        let error = groups.next_group().unwrap_err();
        let Error::GroupTooLarge { size, limit, .. } = error else { panic!("{error}") };
        assert!(size > limit && limit == 4 * MIB, "{error}");
        assert!(error.to_string().contains(&format!("{size} bytes")));
        assert_eq!(groups.stats().depth(), 1, "one group is not worth partitioning again");
        assert!(matches!(groups.next_group(), Err(Error::Failed)));
        Ok(())
    })
}

#[test]
fn a_list_of_a_third_of_the_limit_fits_among_many_others() -> Result<(), Error> {
    for limit in [MIB, 4 * MIB] {
        let (mut lists, rows) =
            (seeded::<u64, _>(List::<u64>::new(), limit).build()?, limit as u64 / 24);
        lists.push_batch((0..rows).flat_map(|row| [(0, row), (row + 1, row)]))?;
        expect_each_key(&mut lists.finish(), rows + 1, |key, list| {
            assert!(list.eq(if key == 0 { 0..rows } else { key - 1..key }));
        })?;
    }
    Ok(())
}

#[test]
fn a_row_that_cannot_fit_is_refused_when_it_is_pushed() -> Result<(), Error> {
    let large = vec![b'x'; 2 * MIB];
    // With many earlier rows, the large one skips the table.
    for earlier in [0, 100_000] {
        for (key, value) in [(&large[..], &b""[..]), (b"key", &large)] {
            let mut most = seeded::<[u8], _>(Max::<[u8]>::new(), MIB).build()?;
            (0..earlier).try_for_each(|row: u32| most.push(&row.to_le_bytes(), b""))?;
            let error = most.push(key, value).unwrap_err();
            assert!(
                matches!(error, Error::RowTooLarge { size, limit: MIB, .. } if size >= 2 * MIB),
                "{error}"
            );
            assert!(matches!(most.push(b"", b""), Err(Error::Failed)));
            assert_eq!(most.account().used(), 0);
        }
    }
    Ok(())
}

#[test]
fn keys_longer_than_a_page_survive_spills() -> Result<(), Error> {
    let key = |i: usize| vec![i as u8; 1000 * i];
    let mut counts = seeded::<[u8], _>(Count, MIB).build()?;
    (0..300).try_for_each(|row| counts.push(&key(row % 100), ()))?;
    let mut groups = counts.finish();
    while let Some((found, count)) = groups.next_group()? {
        assert!(count == 3 && found == key(found.len() / 1000));
    }
    assert_eq!(groups.stats().groups(), 100);
    Ok(())
}

#[test]
fn long_distinct_values_fit_the_smallest_limit() -> Result<(), Error> {
    let mut counts = seeded::<u64, _>(CountDistinct::<[u8]>::new(), MIN_LIMIT).build()?;
    (0..2000).try_for_each(|row| counts.push(row % 2, &vec![b'x'; row as usize / 4 * 20]))?;
    expect_each_key(&mut counts.finish(), 2, |_, count| assert_eq!(count, 500))
}

#[test]
fn passes_grow_logarithmically_at_the_smallest_limit() -> Result<(), Error> {
    for (keys, most_passes) in [(10_000, 1), (100_000, 2), (scaled(1_000_000), 3)] {
        off_the_heap(1, || {
            let mut counts = seeded::<u64, _>(Count, 256 * KIB).build()?;
            counts.push_batch((0..keys).map(|key| (key, ())))?;
            let mut groups = counts.finish();
            expect_each_key(&mut groups, keys, |_, count| assert_eq!(count, 1))?;
            let stats = groups.stats();
            assert!(stats.depth() <= most_passes && stats.peak() <= 256 * KIB, "{stats:?}");
            assert!(stats.spilled_bytes() <= 10 * keys * most_passes as u64, "{stats:?}");
            Ok::<(), Error>(())
        })?;
    }
    Ok(())
}

#[test]
fn a_limit_below_the_minimum_is_refused_and_the_minimum_named() {
    let error = Aggregator::<u64, _>::new(Count, MIN_LIMIT - 1).unwrap_err();
    assert!(matches!(error, Error::LimitTooSmall { minimum: MIN_LIMIT, .. }));
    assert!(error.to_string().contains("256 KiB"), "{error}");
}

#[test]
fn keys_with_equal_low_bits_survive_four_levels() -> Result<(), Error> {
    off_the_heap(1, || {
        // So large a state leaves room for two or three groups in a table.
        let mut sketches = seeded::<u64, _>(Sketch(30 * KIB), MIN_LIMIT).build()?;
        sketches.push_batch((0..20_000).map(|key| (key << 32, ())))?;
        let (mut groups, mut keys) = (sketches.finish(), 0);
        while let Some((key, count)) = groups.next_group()? {
            assert_eq!((key as u32, count), (0, 1));
            keys += key >> 32;
        }
        assert_eq!((groups.stats().groups(), keys), (20_000, (0..20_000).sum()));
        assert!((4..=8).contains(&groups.stats().depth()), "{:?}", groups.stats());
        Ok(())
    })
}

/// A key whose hash is always the same.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Colliding(u64);

impl Hash for Colliding {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Fixed for Colliding {
    const SIZE: usize = 8;

    fn encode(&self, out: &mut impl FnMut(&[u8])) {
        self.0.encode(out);
    }

    fn decode(bytes: &[u8]) -> Self {
        Self(u64::decode(bytes))
    }
}

#[test]
fn a_constant_hash_gives_the_exact_result_or_a_typed_error() {
    let count = |limit| {
        off_the_heap(1, || {
            let mut sums = seeded::<Colliding, _>(Sum::<i128>::new(), limit).build()?;
            sums.push_batch((0..10_000).map(|row| (Colliding(row % 5000), 1)))?;
            let mut groups = sums.finish();
            while groups.next_batch(100, |_, sum| assert_eq!(sum, 2))? {}
            Ok(groups.stats().groups())
        })
    };
    assert!(matches!(count(4 * MIB), Ok(5000)));
    assert!(matches!(count(MIN_LIMIT), Err(Error::Collisions)));
}

#[test]
fn memory_follows_the_groups_and_not_the_rows() -> Result<(), Error> {
    let mut counts = Aggregator::<u64, _>::builder(Count).seed(1).build()?;
    counts.push_batch((0..2_000_000).map(|row| (row % 50_000, ())))?;
    let used = counts.account().used();
    counts.push_batch((0..2_000_000).map(|row| (row % 50_000, ())))?;
    assert_eq!(counts.account().used(), used);
    expect_each_key(&mut counts.finish(), 50_000, |_, count| assert_eq!(count, 80))
}

#[test]
fn partitions_larger_than_the_cache_give_the_same_result() -> Result<(), Error> {
    // A limit that is small at first makes few partitions, and then lets each have a large table.
    let parent = Account::new("query", Limit::hard(MIN_LIMIT));
    let mut counts = Aggregator::<u64, _>::builder(Count).parent(&parent).seed(1).build()?;
    counts.push_batch((0..2_000_000).map(|row| (row % 1_000_000, ())))?;
    parent.set_limit(Limit::NONE);
    let mut groups = counts.finish();
    expect_each_key(&mut groups, 1_000_000, |_, count| assert_eq!(count, 2))?;
    assert_eq!(groups.stats().depth(), 1);
    Ok(())
}

#[test]
fn each_batch_does_bounded_work() -> Result<(), Error> {
    off_the_heap(1, || {
        let (storage, keys) = (TestStorage::default(), scaled(1_000_000));
        let mut counts = seeded::<u64, _>(Count, MIN_LIMIT).storage(storage.clone()).build()?;
        counts.push_batch((0..keys).map(|key| (key, ())))?;
        let (mut groups, mut more) = (counts.finish(), true);
        while more {
            let (before, read) = (groups.stats(), storage.files().bytes_read);
            more = groups.next_batch(500, |_, count| assert_eq!(count, 1))?;
            assert!(groups.stats().groups() - before.groups() <= 500);
            assert!(storage.files().bytes_read - read <= MIB + 2 * KIB);
            assert!(
                groups.stats().spilled_bytes() - before.spilled_bytes() <= (MIB + MIN_LIMIT) as u64
            );
        }
        assert_eq!(
            (groups.stats().groups(), groups.account().used(), storage.files().open),
            (keys, 0, 0)
        );
        Ok(())
    })
}

#[test]
fn memory_falls_as_groups_are_drained_and_a_drop_frees_the_rest() -> Result<(), Error> {
    off_the_heap(1, || {
        let mut counts = seeded::<u64, _>(Count, 256 * MIB).build()?;
        counts.push_batch((0..1_000_000).map(|key| (key, ())))?;
        let (account, mut groups) = (counts.account().clone(), counts.finish());
        let mut used = account.used();
        for quarter in 1..=3 {
            while groups.stats().groups() < quarter * 250_000 {
                assert!(groups.next_batch(1000, |_, _| {})?);
            }
            assert!(account.used() < used - MIB, "{} after {used}", account.used());
            used = account.used();
        }
        drop(groups);
        assert_eq!(account.used(), 0);
        Ok(())
    })
}
