//! The shape of the tree: which account is charged, and what a reset or a drop deletes.

use std::thread;

use memctx::{Account, AllocSet, Bump, Generation, Limit, Root, Slab};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

use crate::support::{KIB, MIB, layout, limited, scaled};

#[test]
fn each_context_charges_its_nearest_tracked_ancestor() {
    let root = Root::new("untracked", Generation::new());
    let outer = root.tracked_child("outer", Bump::new(), Limit::hard(MIB)).unwrap();
    let between = outer.child("between", Slab::new(layout(32, 8))).unwrap();
    let inner = between.tracked_child("inner", AllocSet::new(), Limit::NONE).unwrap();
    inner.alloc([0u8; 5000]);
    between.alloc(1u8);

    assert_eq!((root.account(), between.account()), (None, outer.account()));
    assert_eq!(inner.account().unwrap().parent(), outer.account());
    assert_eq!(inner.account().unwrap().used(), inner.held());
    assert_eq!(outer.account().unwrap().used(), outer.held() + between.held() + inner.held());
    assert_eq!(inner.try_alloc_layout(layout(MIB, 8)).unwrap_err().refused_by(), Some("outer"));
}

#[test]
fn many_children_are_counted_one_by_one_and_dropped_in_any_order() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let add = |index| {
        let child = root.child("group", AllocSet::new()).unwrap();
        assert_eq!(account.used(), 512 * (index + 2));
        child
    };
    let mut children: Vec<_> = (0..scaled(100_000)).map(add).collect();
    children.shuffle(&mut SmallRng::seed_from_u64(1));
    drop(children);
    assert_eq!((account.used(), root.report().entries().len()), (512, 1));
}

fn on_a_small_stack(work: impl FnOnce() + Send + 'static) {
    thread::Builder::new().stack_size(256 * KIB).spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_very_deep_chain_of_contexts_needs_no_stack() {
    on_a_small_stack(|| {
        let (account, mut root) = limited(Bump::new(), Limit::NONE);
        let depth = scaled(1_000_000);
        let extend = |root: &Root<Bump>| {
            (0..depth).fold(&**root, |cx, _| cx.child("link", Bump::new()).unwrap().keep());
        };
        extend(&root);
        let report = root.report();
        assert_eq!(report.entries()[0].total, account.used());
        assert!(
            report
                .to_string()
                .ends_with(&format!("... cut short: {} more not shown\n", depth - 32))
        );
        assert_eq!(report.folded().lines().count(), 129);
        root.reset();
        assert_eq!(account.used(), 512);
        extend(&root);
        drop(root);
        assert_eq!(account.used(), 0);
    });
}

#[test]
fn a_very_deep_chain_of_accounts_needs_no_stack() {
    on_a_small_stack(|| {
        let top = Account::new("top", Limit::hard(MIB));
        let deepest = (0..5000).fold(top.clone(), |above, _| above.child("link", Limit::NONE));
        let (reservation, flag) = (deepest.reserve(1000).unwrap(), deepest.spill_flag());
        assert_eq!(deepest.reserve(MIB).unwrap_err().refused_by(), Some("top"));
        assert!(flag.is_requested() && top.report().to_string().contains("cut short"));
        assert_eq!(top.largest_holders(1)[0].bytes(), 1000);
        drop((deepest, reservation, flag));
        assert_eq!((top.used(), top.report().entries().len()), (0, 1));

        let (account, mut root) = limited(Bump::new(), Limit::NONE);
        (0..scaled(5000)).fold(&*root, |cx, _| {
            cx.tracked_child("link", Bump::new(), Limit::NONE).unwrap().keep()
        });
        root.reset();
        assert_eq!((account.used(), account.report().entries().len()), (512, 1));
    });
}

#[test]
fn a_detached_context_outlives_its_maker_on_the_same_account() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    let tracked = root.tracked_child("agg", Bump::new(), Limit::hard(8 * KIB)).unwrap();
    let group = tracked.detached("group", AllocSet::new()).unwrap();
    drop(tracked);
    drop(root);
    assert_eq!(group.try_alloc([0u8; 9000]).unwrap_err().refused_by(), Some("agg"));
    assert_eq!(account.used(), 512);
    thread::spawn(move || drop(group)).join().unwrap();
    assert_eq!(account.used(), 0);
}

#[test]
fn a_refused_child_leaves_no_trace() {
    let (account, root) = limited(AllocSet::new(), Limit::hard(600));
    assert_eq!(root.child("row", Bump::new()).unwrap_err().requester(), "row");
    assert!(root.tracked_child("agg", Bump::new(), Limit::NONE).is_err());
    assert!(root.detached("group", Bump::new()).is_err());
    assert_eq!(
        (account.peak(), account.report().entries().len(), root.report().entries().len()),
        (512, 1, 1)
    );
}
