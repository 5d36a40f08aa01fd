//! Passing a limit, and stopping at one.

use std::{
    io::{self, BufRead, ErrorKind, Read},
    time::Duration,
};

use memctx::{Account, Limit, OutOfMemory, Reason};
use serde_json::Value;

use super::bytes;
use crate::{
    support::{KIB, MIB},
    task::Task,
};

#[test]
fn passing_a_limit_overdraws_and_does_not_abort() {
    let server = Account::new("server", Limit::hard(MIB));
    let (query, cache) = (server.child("query", Limit::NONE), server.child("cache", Limit::NONE));
    let (flag, _entries) = (cache.spill_flag(), cache.reserve(KIB).unwrap());
    let rows = query.metering(|| bytes(4 * MIB));

    assert_eq!((server.used(), server.refusals()), (4 * MIB + KIB, 0));
    assert!(flag.is_requested());
    let error = query.check().unwrap_err();
    assert_eq!((error.reason(), error.refused_by()), (Reason::Limit, Some("server")));
    assert!(query.reserve(1).is_err());
    drop(rows);
    query.check().unwrap();
}

#[test]
fn a_check_counts_the_last_byte_of_its_own_thread() {
    let query = Account::new("query", Limit::hard(100));
    let flag = query.spill_flag();
    query.metering(|| {
        let _rows = bytes(100);
        assert!(query.check().is_ok() && !flag.is_requested());
        let one_more = bytes(1);
        assert!(query.check().is_err() && flag.is_requested());
        drop(one_more);
        query.check().unwrap();
    });
}

#[test]
fn a_holder_that_frees_less_than_a_batch_is_not_taken_to_refuse() {
    let server = Account::new("server", Limit::NONE);
    let (sort, join) = (server.child("sort", Limit::NONE), server.child("join", Limit::NONE));
    let (sort_flag, join_flag) = (sort.spill_flag(), join.spill_flag());
    let (mut runs, _table) = (sort.metering(|| [bytes(KIB), bytes(MIB)]), join.reserve(KIB));
    server.request_spill(1);
    sort.metering(|| {
        runs[0] = Vec::new();
        sort_flag.clear();
    });
    server.request_spill(1);
    assert!(sort_flag.is_requested() && !join_flag.is_requested());
}

#[test]
fn a_request_gets_the_room_that_its_own_thread_has_just_freed() {
    let query = Account::new("query", Limit::hard(20 * KIB));
    let rows = query.metering(|| bytes(20 * KIB));
    query.metering(|| {
        drop(rows);
        assert!(query.reserve(20 * KIB).is_ok());
    });

    let rows = query.metering(|| bytes(20 * KIB));
    let earlier = Task::waiting(query.reserve_async(KIB));
    query.metering(|| {
        drop(rows);
        assert!(query.reserve_timeout(KIB, Duration::ZERO).is_ok());
    });
    assert!(earlier.finish().is_ok());
}

#[test]
fn an_unused_lease_does_not_fail_a_check() {
    let server = Account::new("server", Limit::hard(8 * MIB));
    let (leased, query) = (server.child("leased", Limit::NONE), server.child("query", Limit::NONE));
    leased.set_lease(MIB);
    let _held = leased.reserve(1).unwrap();
    let mut rows = query.metering(|| bytes(1));
    rows.reserve_exact(8 * MIB - 2);
    leased.check().unwrap();
    assert_eq!(server.used(), 8 * MIB);
}

/// Parses a document that does not fit in a mebibyte, and returns the peak.
fn peak_of_failed_parse(document: &str) -> usize {
    let query = Account::new("query", Limit::hard(MIB));
    let parse = || serde_json::from_reader::<_, Value>(query.checked_reader(document.as_bytes()));
    let error = io::Error::from(query.metering(parse).unwrap_err());

    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(error.downcast::<OutOfMemory>().unwrap().refused_by(), Some("query"));
    assert_eq!(query.used(), 0);
    query.peak()
}

#[test]
fn a_parser_stops_at_the_limit_with_an_error() {
    let record = r#"{"id": 1234567, "name": "steel bolts", "tags": ["a", "b"], "score": 0.5},"#;
    let document = format!("[{}null]", record.repeat(16_000_000 / record.len() + 1));
    let peak = peak_of_failed_parse(&document);
    assert!((MIB..MIB + MIB / 5).contains(&peak), "the peak is {peak}");
}

#[test]
fn one_long_array_or_string_passes_the_limit_by_a_single_doubling() {
    for document in [format!("[{}0]", "1,".repeat(2 * MIB)), format!("{:?}", "x".repeat(4 * MIB))] {
        let peak = peak_of_failed_parse(&document);
        assert!((MIB..2 * MIB + KIB).contains(&peak), "the peak is {peak}");
    }
}

#[test]
fn a_document_that_fits_is_parsed_and_charged() {
    let query = Account::new("query", Limit::hard(MIB));
    let document = format!("[{:?}]", "x".repeat(100_000));
    let parse = || serde_json::from_reader::<_, Value>(query.checked_reader(document.as_bytes()));
    let value = query.metering(parse).unwrap();
    assert_eq!(value[0].as_str().map(str::len), Some(100_000));
    assert!((100_000..101_000).contains(&query.used()));
}

#[test]
fn a_failed_read_takes_nothing() {
    let query = Account::new("query", Limit::hard(100));
    let (mut reader, mut line) =
        (query.checked_reader(&b"one\ntwo\n"[..]), String::with_capacity(8));
    query.metering(|| {
        let rows = bytes(101);
        assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(reader.read_line(&mut line).unwrap_err().kind(), ErrorKind::OutOfMemory);
        drop(rows);
        reader.read_line(&mut line).unwrap();
    });
    assert_eq!((&*line, reader.into_inner()), ("one\n", &b"two\n"[..]));
}
