//! When memory, storage or a user's code fails, the result is exact or an error, and nothing is
//! left.

use std::panic::{AssertUnwindSafe, catch_unwind};

use memctx::{
    Account, Limit, Reason,
    aggregate::{Aggregator, Count, CountDistinct, Error, List, MIN_LIMIT},
};

use crate::{
    heap::off_the_heap,
    support::{MIB, TestStorage, expect_each_key, seeded},
};

const KEYS: u64 = 2000;

/// Aggregates enough to spill, calls `meanwhile`, and checks the result and that nothing is left.
fn run(parent: &Account, storage: &TestStorage, meanwhile: impl FnOnce()) -> Result<(), Error> {
    let result = off_the_heap(1, || {
        let aggregate = (List::<u64>::new(), CountDistinct::<u64>::new());
        let builder = seeded::<u64, _>(aggregate, MIN_LIMIT).parent(parent);
        let mut operator = builder.storage(storage.clone()).build()?;
        let pushed =
            operator.push_batch((0..3 * KEYS).map(|row| (row % KEYS, (row, row / KEYS / 2))));
        meanwhile();
        let mut groups = operator.finish();
        let result = pushed.and_then(|()| {
            expect_each_key(&mut groups, KEYS, |key, (list, distinct)| {
                assert!(list.eq([key, key + KEYS, key + 2 * KEYS]) && distinct == 2);
            })
        });
        assert_eq!(storage.files().open, 0, "files are closed at the end or at an error");
        assert_eq!(matches!(groups.next_group(), Err(Error::Failed)), result.is_err());
        result
    });
    assert_eq!((parent.used(), storage.files().open), (0, 0));
    result
}

fn parent() -> Account {
    Account::new("query", Limit::hard(MIB))
}

#[test]
fn failing_the_nth_call_to_storage_is_an_error() {
    for nth in 1.. {
        let storage = TestStorage::default();
        storage.files().failing_call = nth;
        match run(&parent(), &storage, || {}) {
            Err(Error::Io(error)) => assert_eq!(error.kind(), std::io::ErrorKind::StorageFull),
            Ok(()) if storage.files().calls < nth => {
                return assert!(nth > 20, "too little was spilled");
            }
            other => panic!("call {nth} failed, and the result was {other:?}"),
        }
    }
}

#[test]
fn failing_the_nth_allocation_gives_the_exact_result_or_an_error() {
    for nth in 1.. {
        let parent = parent();
        let fault = parent.fail_nth_request(nth);
        match run(&parent, &TestStorage::default(), || {}) {
            Ok(()) if !fault.has_fired() => return assert!(nth > 20, "too little was allocated"),
            Ok(()) => {}
            Err(Error::OutOfMemory(refusal)) if refusal.reason() == Reason::Injected => {}
            Err(error) => panic!("request {nth} failed, and the result was {error:?}"),
        }
    }
}

#[test]
fn short_and_interrupted_calls_are_continued() -> Result<(), Error> {
    let storage = TestStorage::default();
    storage.files().reluctant = true;
    run(&parent(), &storage, || {})
}

#[test]
fn an_altered_or_truncated_file_is_an_error() {
    let damages: [fn(&mut Vec<u8>, usize); 4] = [
        |file, at| file[at] ^= 1 << (at % 8),
        |file, at| file[at..].fill(0xff),
        |file, at| file[at..].rotate_left(1),
        |file, at| file.truncate(at),
    ];
    for (nth, damage) in damages.into_iter().cycle().take(200).enumerate() {
        let storage = TestStorage::default();
        let result = run(&parent(), &storage, || {
            let file = &mut storage.files().contents[0];
            let at = (file.len() - 2) * nth / 199;
            damage(file, at);
        });
        assert!(matches!(result, Err(Error::Corrupt)), "damage {nth} gave {result:?}");
    }
}

#[test]
fn the_file_never_passes_the_disk_quota() -> Result<(), Error> {
    let storage = TestStorage::default();
    let mut counts =
        seeded::<u64, _>(Count, MIN_LIMIT).storage(storage.clone()).disk_quota(1 << 20).build()?;
    let error = counts.push_batch((0..1_000_000).map(|key| (key, ()))).unwrap_err();
    assert!(matches!(error, Error::DiskQuota { quota: 0x10_0000, .. }), "{error}");
    assert!((MIB / 2..=MIB).contains(&storage.files().contents[0].len()));
    assert_eq!((storage.files().open, counts.account().used()), (0, 0));
    Ok(())
}

#[test]
fn a_missing_spill_directory_is_named() -> Result<(), Error> {
    let dir = tempfile::tempdir()?;
    let mut counts = seeded::<u64, _>(Count, MIB).spill_dir(dir.path().join("absent")).build()?;
    counts.push(1, ())?;
    let error = counts.spill().unwrap_err();
    assert!(matches!(error, Error::Io(_)) && error.to_string().contains("absent"), "{error}");
    Ok(())
}

/// Having no name is what makes a file vanish even when its process is killed.
#[cfg(target_os = "linux")]
#[test]
fn a_spill_file_is_private_and_has_no_name() -> Result<(), Error> {
    use std::{fs, os::unix::fs::MetadataExt};

    let dir = tempfile::tempdir()?;
    let open_files = || {
        let descriptors =
            fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
        let ours = descriptors
            .filter(|fd| fs::read_link(fd).is_ok_and(|file| file.starts_with(dir.path())));
        ours.map(|fd| fs::metadata(fd).unwrap())
            .map(|file| (file.mode() & 0o777, file.nlink()))
            .collect::<Vec<_>>()
    };
    let mut counts = seeded::<u64, _>(Count, MIN_LIMIT).spill_dir(dir.path()).build()?;
    counts.push_batch((0..100_000).map(|key| (key, ())))?;
    assert_eq!(open_files(), [(0o600, 0)]);
    drop(counts);
    assert_eq!(open_files(), []);
    Ok(())
}

#[test]
fn a_panic_in_a_call_ends_the_aggregation() -> Result<(), Error> {
    let (parent, storage) = (parent(), TestStorage::default());
    let mut counts =
        Aggregator::<u64, _>::builder(Count).parent(&parent).storage(storage.clone()).build()?;
    let rows = (0..).map(|key| if key < 500_000 { (key, ()) } else { panic!("the input failed") });
    assert!(catch_unwind(AssertUnwindSafe(|| counts.push_batch(rows))).is_err());
    assert_eq!(storage.files().open, 1);
    assert!(matches!(counts.finish().next_group(), Err(Error::Failed)));
    assert_eq!((parent.used(), storage.files().open), (0, 0));
    Ok(())
}

#[test]
fn a_wrapped_error_keeps_its_cause() {
    use std::{error::Error as _, fmt, io};

    #[derive(Debug)]
    struct Upload(io::Error);

    impl fmt::Display for Upload {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the upload failed")
        }
    }

    impl std::error::Error for Upload {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }

    let upload = || Upload(io::Error::other("no route"));
    for error in [Error::Custom(upload().into()), Error::Io(io::Error::other(upload()))] {
        assert!(error.to_string().ends_with("the upload failed"));
        assert_eq!(error.source().unwrap().to_string(), "no route");
    }
}
