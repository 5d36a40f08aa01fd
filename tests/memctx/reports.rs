//! Reports in each of their forms.

use memctx::{Account, AllocSet, Bump, Limit, Root};

use crate::{
    support::{KIB, MIB, scaled},
    task::Task,
};

#[test]
fn accounts_print_as_a_tree_largest_first() {
    let server = Account::new("server", Limit::hard(8 * MIB).with_soft(6 * MIB));
    let (small, large) =
        (server.child("query 1", Limit::NONE), server.child("query 2", Limit::hard(4 * MIB)));
    let sort = large.guaranteed_child("sort", Limit::NONE, MIB).unwrap();
    let _held = [small.reserve(100), large.reserve(MIB), sort.reserve(1536 * KIB)];
    let error = sort.reserve(2 * MIB).unwrap_err();
    assert_eq!(
        server.report().to_string(),
        "server: 2.5 MiB, own 0 B, peak 2.5 MiB, soft limit 6 MiB, hard limit 8 MiB\n\
         \x20 query 2: 2.5 MiB, own 1 MiB, peak 2.5 MiB, hard limit 4 MiB, refusals 1\n\
         \x20   sort: 1.5 MiB, peak 1.5 MiB, floor 1 MiB\n\
         \x20 query 1: 100 B, peak 100 B\n"
    );
    let holders: Vec<String> = error.largest_holders(5).iter().map(ToString::to_string).collect();
    assert_eq!(holders, ["query 2/sort: 1.5 MiB", "query 2: 1 MiB"]);
}

#[test]
fn like_named_siblings_and_their_children_share_lines() {
    let (root, count) = (Root::new("agg", AllocSet::new()), scaled(100_000));
    for id in 0..count {
        let group = root.child(format!("group {id}"), Bump::new()).unwrap().keep();
        group.child("values", AllocSet::new()).unwrap().keep();
    }
    let report = root.report();
    let text = report.to_string();
    let labels: Vec<&str> = text.lines().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(
        labels,
        [
            "agg (AllocSet)",
            &format!("  group # x {count} (Bump)"),
            &format!("    values x {count} (AllocSet)")
        ]
    );
    assert_eq!((report.entries().len(), &*report.entries()[1].name), (2 * count + 1, "group 0"));
}

#[test]
fn a_tracked_context_reports_its_budget() {
    let root = Root::new("plan", AllocSet::new());
    let agg = root.tracked_child("agg", Bump::new(), Limit::hard(KIB)).unwrap();
    assert!(agg.try_alloc([0u8; 2000]).is_err());
    assert_eq!(
        root.report().to_string(),
        "plan (AllocSet): 1 KiB, own 512 B, free 256 B, blocks 1\n\
         \x20 agg (Bump): 512 B, free 256 B, peak 512 B, hard limit 1 KiB, blocks 1, refusals 1\n"
    );
}

#[test]
fn names_cannot_pass_for_structure() {
    let name = "a;b 9\n\u{1b}[0m\"é";
    let top = Account::new("top", Limit::NONE);
    let _held = top.child(name, Limit::NONE).reserve(5).unwrap();
    let report = top.report();
    assert_eq!(report.folded(), "top;a\\u{3b}b 9\\n\\u{1b}[0m\"é 5\n");
    assert_eq!(report.to_string().lines().count(), 2);
    assert_eq!(top.largest_holders(1)[0].to_string().lines().count(), 1);
    #[cfg(feature = "serde")]
    {
        let json = serde_json::to_value(&report).unwrap();
        assert_eq!(
            (&json["entries"][1]["name"], &json["entries"][1]["held"]),
            (&name.into(), &5.into())
        );
    }
}

#[test]
fn an_unspent_floor_is_named_among_the_holders() {
    let parent = Account::new("parent", Limit::hard(100));
    let _idle = parent.guaranteed_child("idle", Limit::NONE, 99).unwrap();
    assert_eq!(
        parent.reserve(2).unwrap_err().largest_holders(5)[0].to_string(),
        "parent/idle: 99 B"
    );
    assert_eq!(parent.report().folded(), "parent;idle 99\n");
}

#[test]
fn waiters_are_shown_under_the_account_that_they_would_charge() {
    let server = Account::new("server", Limit::hard(100));
    let (query, _held) = (server.child("query", Limit::NONE), server.reserve(100).unwrap());
    let _admission = Task::waiting(server.admit("next", Limit::NONE, 70));
    let _requests: Vec<_> = (1..=10).map(|n| Task::waiting(query.reserve_async(n))).collect();

    let report = server.report();
    let [admissions, requests] = [0, 1].map(|index| &report.entries()[index].waiters);
    let [next] = &admissions[..] else { panic!("{admissions:?}") };
    assert_eq!((&*next.name, next.bytes, &*next.waits_at), ("next", 70, "server"));
    assert!(next.is_admission && !requests[0].is_admission);
    assert!(requests.iter().map(|waiter| waiter.bytes).eq(1..=10));
    assert_eq!(&query.report().entries()[0].waiters.len(), &10);

    let text = report.to_string();
    let lines: Vec<_> = text.lines().collect();
    let waited = next.waited;
    assert_eq!(lines[1], format!("  (next has waited {waited:.1?} at server for a floor of 70 B)"));
    let waited = requests[0].waited;
    assert_eq!(lines[3], format!("    (query has waited {waited:.1?} at server for 1 B)"));
    assert_eq!(lines[11..], ["    (2 more wait for 19 B)"]);
    #[cfg(feature = "serde")]
    {
        let json = serde_json::to_value(&report).unwrap();
        let next = &json["entries"][0]["waiters"][0];
        assert_eq!((&next["bytes"], &next["waits_at"]), (&70.into(), &"server".into()));
        assert!(next["waited"]["nanos"].is_u64());
    }
}
