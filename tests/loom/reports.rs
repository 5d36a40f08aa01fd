//! Accounts that come and go during a report.

use memctx::{Account, Limit};

use crate::{outcomes, race};

fn names(account: Account) -> String {
    let report = account.report();
    let entries = report.entries();
    for (depth, entry) in entries.iter().enumerate() {
        assert!(entry.depth == depth && entry.held <= entry.total && entry.total <= 70, "{report}");
    }
    entries.iter().map(|entry| &*entry.name).collect::<Vec<_>>().join("/")
}

/// The reporter may be left with the last reference, and so release the floor itself.
#[test]
fn a_chain_is_dropped_during_a_report() {
    outcomes(["server", "server/query", "server/query/sort"].map(String::from), || {
        let server = Account::new("server", Limit::NONE);
        let query = server.guaranteed_child("query", Limit::NONE, 50).unwrap();
        let held = query.child("sort", Limit::NONE).reserve(70).unwrap();
        let (seen, ()) = race(&server, names, |_| {
            drop(held);
            // Reference counts are not loom's, so it needs to be told that it may switch here.
            loom::thread::yield_now();
            drop(query);
        });
        assert_eq!(server.used(), 0);
        assert_eq!(names(server), "server");
        seen
    });
}

#[test]
fn an_account_is_created_during_a_report() {
    outcomes(["server", "server/query"].map(String::from), || {
        let server = Account::new("server", Limit::NONE);
        let create = |server: Account| server.guaranteed_child("query", Limit::NONE, 50).unwrap();
        let (seen, _query) = race(&server, names, create);
        assert_eq!(server.used(), 50);
        assert_eq!(names(server), "server/query");
        seen
    });
}
