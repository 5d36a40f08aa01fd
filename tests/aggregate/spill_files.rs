//! Spill files are checked when they are read, and take no more of the disk than they need.

use memctx::aggregate::{
    DiskQuota, Error, MIN_LIMIT, Max,
    columns::{Column, Function, GroupBy, Type},
};

use crate::{
    batches::{count_by_key, expect_keys, push_rows, sorted_lines, unique_keys, unsigned},
    support::{MIB, TestStorage, seeded},
};

/// The seeds of foldhash's `FixedState`. That hash multiplies words together after an exclusive or
/// with a seed, so a word equal to the seed hides its neighbour, and it is unfit for a checksum.
const FOLDHASH_SEEDS: [u64; 6] = [
    0xc0ac_29b7_c97c_50dd,
    0x3f84_d5b5_b547_0917,
    0x9216_d5d9_8979_fb1b,
    0xd131_0ba6_98df_b5ac,
    0x2ffd_72db_d01a_dfb7,
    0xb8e1_afed_6a26_7e96,
];

/// Asserts that `run` fails whichever byte of its file has a bit flipped. It must spill the value
/// that it is given, call the function that does the damage, and then read the file.
fn assert_flips_are_noticed(run: impl Fn(&[u8], TestStorage, &dyn Fn()) -> Result<(), Error>) {
    // Each seed comes many times at each alignment, since the file's layout is not known here.
    let stretches = FOLDHASH_SEEDS.map(|seed| [seed.to_le_bytes().repeat(8), vec![0]].concat());
    let value = stretches.map(|stretch| stretch.repeat(8)).concat();
    let storage = TestStorage::default();
    run(&value, storage.clone(), &|| {}).unwrap();
    let len = storage.files().contents[0].len();
    assert!(len > value.len());
    for at in (0..len).step_by(7) {
        let storage = TestStorage::default();
        let result =
            run(&value, storage.clone(), &|| storage.files().contents[0][at] ^= 1 << (at % 8));
        assert!(matches!(result, Err(Error::Corrupt)), "a flip in byte {at} gave {result:?}");
    }
}

#[test]
fn a_flipped_bit_is_noticed_in_rows_that_hold_a_hash_seed() {
    assert_flips_are_noticed(|value, storage, damage| {
        let mut most = seeded::<[u8], _>(Max::<[u8]>::new(), MIN_LIMIT).storage(storage).build()?;
        most.push(b"key", value)?;
        most.spill()?;
        damage();
        let mut groups = most.finish();
        while groups.next_group()?.is_some() {}
        Ok(())
    });
}

#[test]
fn a_flipped_bit_is_noticed_in_columns_that_hold_a_hash_seed() {
    let query = GroupBy::new([Type::Bytes]).aggregate(Function::max(0));
    assert_flips_are_noticed(|value, storage, damage| {
        let mut most = query.builder().limit(MIN_LIMIT).seed(1).storage(storage).build()?;
        most.push(&[Column::bytes(&[0, value.len() as i32], value)])?;
        most.spill()?;
        damage();
        sorted_lines(most.finish()).map(drop)
    });
}

#[cfg(target_os = "linux")]
#[test]
fn space_is_given_back_as_partitions_are_read() -> Result<(), Error> {
    use std::io::IoSlice;

    use memctx::aggregate::{Count, SpillFile};

    use crate::support::{MeteredStorage, reduced};

    /// Asserts that the files shrink while `pull` gives groups, and returns how many it has given.
    fn assert_shrinks(
        (storage, quota): (&MeteredStorage, &DiskQuota),
        mut pull: impl FnMut() -> Result<u64, Error>,
    ) -> Result<(), Error> {
        let full = storage.allocated();
        assert!(full >= 4 * KEYS as u64, "too little was spilled");
        for (eighths_pulled, eighths_left) in [(5, 6), (7, 4)] {
            while pull()? < eighths_pulled * KEYS as u64 / 8 {}
            let left = storage.allocated().max(quota.used());
            assert!(left <= full * eighths_left / 8, "{left} of {full} bytes are left");
        }
        Ok(())
    }

    const KEYS: usize = reduced(2_000_000, 4);
    const LIMIT: usize = reduced(2 * MIB, 4);
    let mut probe = tempfile::tempfile()?;
    probe.write_at(0, &[IoSlice::new(&[1; 8192])])?;
    if probe.release(0..8192)? == 0 {
        eprintln!("skipped: the temporary directory's file system cannot punch holes");
        return Ok(());
    }

    let (storage, quota) = (MeteredStorage::default(), DiskQuota::new(u64::MAX));
    let builder = seeded::<u64, _>(Count, LIMIT).storage(storage.clone());
    let mut counts = builder.shared_disk_quota(&quota).build()?;
    counts.push_batch((0..KEYS as u64).map(|key| (key, ())))?;
    let mut groups = counts.finish();
    assert_shrinks((&storage, &quota), || {
        assert!(groups.next_batch(1000, |_, _| {})?);
        Ok(groups.stats().groups())
    })?;

    let (storage, quota) = (MeteredStorage::default(), DiskQuota::new(u64::MAX));
    let builder = count_by_key().builder().limit(LIMIT).seed(1).storage(storage.clone());
    let mut counts = builder.shared_disk_quota(&quota).build()?;
    push_rows(&mut counts, 0..KEYS, unique_keys)?;
    let mut groups = counts.finish();
    assert_shrinks((&storage, &quota), || {
        assert!(groups.next_batch(1000)?.is_some());
        Ok(groups.stats().groups())
    })
}

#[test]
fn operators_that_share_a_disk_quota_keep_to_it_together() -> Result<(), Error> {
    const KEYS: usize = 50_000;
    let (storage, quota) = (TestStorage::default(), DiskQuota::new(MIB as u64));
    let spilled = || {
        let builder = count_by_key().builder().limit(MIB).seed(1).storage(storage.clone());
        let mut counts = builder.shared_disk_quota(&quota).build()?;
        push_rows(&mut counts, 0..KEYS, unique_keys)?;
        counts.spill().map(|()| counts)
    };
    let first = spilled()?;
    let used = quota.used();
    assert_eq!(used, first.stats().spilled_bytes());

    let error = spilled().unwrap_err();
    assert!(matches!(error, Error::DiskQuota { quota: 0x10_0000, .. }), "{error}");
    assert!(storage.files().contents.iter().map(Vec::len).sum::<usize>() <= MIB);
    assert_eq!(quota.used(), used, "the operator that failed has given its part back");

    expect_keys(&mut first.finish(), KEYS, |_, count| assert_eq!(unsigned(count[0]), 1))?;
    assert_eq!(quota.used(), 0);
    spilled().map(drop)
}

#[test]
fn files_that_change_hands_are_charged_to_the_quota_of_their_new_owner() -> Result<(), Error> {
    let quotas = [(); 2].map(|()| DiskQuota::new(u64::MAX));
    let build = |quota| count_by_key().builder().limit(MIB).shared_disk_quota(quota).build();
    let (mut all, mut other) = (build(&quotas[0])?, build(&quotas[1])?);
    push_rows(&mut other, 0..200_000, unique_keys)?;
    let used = quotas[1].used();
    all.combine(other)?;
    assert!(used > 0 && quotas[0].used() >= used && quotas[1].used() == 0, "{quotas:?}");
    drop(all);
    assert_eq!(quotas[0].used(), 0);
    Ok(())
}

#[cfg(feature = "lz4")]
#[test]
fn compression_writes_fewer_bytes_for_the_same_result() -> Result<(), Error> {
    use memctx::aggregate::columns::Scalar;

    use crate::batches::{numbers, padded, strings};

    const KEYS: usize = 20_000;
    let query = GroupBy::new([Type::U64, Type::Bytes]).key(0).aggregate(Function::max(1));
    let written = |compress| {
        let mut most = query.builder().limit(MIB).seed(1).compress(compress).build()?;
        push_rows(&mut most, 0..KEYS, |rows| {
            [numbers(rows, |row| row as u64), strings(rows, |row| padded::<100>(row as u64))]
        })?;
        let mut groups = most.finish();
        expect_keys(&mut groups, KEYS, |key, most| {
            assert_eq!(most, [Scalar::Bytes(&padded::<100>(key as u64))]);
        })?;
        Ok::<_, Error>(groups.stats().spilled_bytes())
    };
    let (plain, compressed) = (written(false)?, written(true)?);
    assert!(compressed > 0 && compressed < plain / 2, "{compressed} bytes against {plain}");
    Ok(())
}
