//! Memory that is both declared and allocated.

use std::time::Duration;

use memctx::{Account, Limit};

use super::{bytes, unlimited};
use crate::support::KIB;

#[test]
fn an_account_is_charged_the_greater_and_its_other_charges_add_to_that() {
    let server = unlimited("server");
    let query = server.child("query", Limit::NONE);
    let _other = query.reserve(1).unwrap();
    let mut declared = query.declarations().reserve(300).unwrap();
    let rows = query.metering(|| bytes(200));
    assert_eq!((query.used(), server.used()), (301, 301));
    declared.shrink(150);
    assert_eq!((query.used(), server.used()), (201, 201));
    drop(rows);
    assert_eq!((query.used(), server.used()), (151, 151));
    assert_eq!(server.peak(), 301);
}

#[test]
fn a_declaration_is_refused_only_for_what_it_adds() {
    let query = Account::new("query", Limit::hard(1000));
    let _rows = query.metering(|| bytes(900));
    let mut declared = query.declarations().reserve(1000).unwrap();
    assert_eq!(declared.try_grow(1).unwrap_err().refused_by(), Some("query"));

    let _more = query.metering(|| bytes(600));
    declared.try_grow(500).unwrap();
    assert!(declared.try_grow(1).is_err() && declared.account().check().is_err());
}

#[test]
fn reports_show_both_figures() {
    let query = unlimited("query");
    let _rows = query.metering(|| bytes(5 * KIB));
    assert_eq!(query.report().to_string(), "query: 5 KiB, allocated 5 KiB, peak 5 KiB\n");

    let mut sort = query.declarations().child("sort", Limit::NONE).reserve(3 * KIB).unwrap();
    let expected = "\
query: 5 KiB, own 2 KiB, allocated 5 KiB, declared 3 KiB, peak 5 KiB
  declarations: 3 KiB, own 0 B, peak 3 KiB
    sort: 3 KiB, peak 3 KiB
";
    assert_eq!(query.report().to_string(), expected);
    assert_eq!(query.report().folded(), "query 2048\nquery;declarations;sort 3072\n");

    sort.try_grow(4 * KIB).unwrap();
    let report = query.report();
    let top = &report.entries()[0];
    assert_eq!([top.total, top.held, top.allocated, top.declared], [7 * KIB, 0, 5 * KIB, 7 * KIB]);
}

#[test]
fn the_operator_that_has_declared_the_most_is_asked_to_spill() {
    let query = Account::new("query", Limit::hard(10 * KIB));
    let operator = |name, size| {
        let account = query.declarations().child(name, Limit::NONE);
        (account.spill_flag(), account.reserve(size).unwrap())
    };
    let (sort, join) = (operator("sort", 6 * KIB), operator("join", 2 * KIB));
    let _rows = query.metering(|| bytes(11 * KIB));
    assert!(sort.0.is_requested() && !join.0.is_requested());
}

#[test]
fn there_is_one_such_child_however_often_it_is_asked_for() {
    let query = unlimited("query");
    query.declarations().set_limit(Limit::hard(10));
    let declarations = query.declarations();
    assert_eq!((&declarations, declarations.parent()), (&query.declarations(), Some(&query)));
    assert_eq!(declarations.reserve(11).unwrap_err().account(), Some(declarations));
}

#[test]
fn a_floor_on_the_child_lasts_as_long_as_its_parent() {
    let server = unlimited("server");
    let query = server.child("query", Limit::NONE);
    query.declarations().set_floor(KIB).unwrap();
    let _rows = query.metering(|| bytes(100));
    assert_eq!(server.used(), KIB);
    drop(query);
    assert_eq!(server.used(), 100);
}

#[test]
fn a_stopped_meter_charges_nothing_again_and_declarations_still_count() {
    let server = unlimited("server");
    let query = server.child("query", Limit::NONE);
    let declared = query.declarations().reserve(KIB).unwrap();
    let (mut kept, freed) = query.metering(|| (bytes(10 * KIB), bytes(20 * KIB)));

    query.stop_metering();
    assert_eq!(server.used(), KIB);
    drop(freed);
    kept.reserve_exact(500 * KIB);
    let _later = query.metering(|| bytes(100 * KIB));
    query.stop_metering();
    assert_eq!(server.used(), KIB);

    drop((declared, query));
    assert_eq!((server.used(), server.report().entries().len()), (0, 1));
}

#[test]
fn stopping_a_meter_admits_a_waiter_while_other_threads_allocate() {
    for _ in 0..200 {
        let server = Account::new("server", Limit::hard(100 * KIB));
        let query = server.child("query", Limit::NONE);
        let _left = query.metering(|| bytes(80 * KIB));
        std::thread::scope(|threads| {
            let waiter = threads
                .spawn(|| server.reserve_timeout(90 * KIB, Duration::from_secs(60)).map(drop));
            let busy = threads.spawn(|| query.metering(|| [(); 8].map(|()| bytes(40 * KIB))));
            query.stop_metering();
            let _kept = busy.join().unwrap();
            waiter.join().unwrap().unwrap();
            assert_eq!(server.used(), 0);
        });
    }
}
