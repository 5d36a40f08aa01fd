//! Destructors and cleanups, also when user code misbehaves.

use std::{
    cell::RefCell,
    mem,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use memctx::{
    Account, AllocSet, Budget, Bump, Child, Context, Kind, Limit, Pool, Reason, Root,
    allocator_api2::boxed::Box as CxBox,
};

use crate::support::{KIB, Log, for_each_kind, heap_leaks, limited};

for_each_kind!(
    cleanups_run_newest_first_and_children_before_parents,
    lost_children_and_owned_values_are_freed_exactly_once,
    a_budget_may_use_the_context_that_is_asking_it,
);

fn cleanups_run_newest_first_and_children_before_parents(kind: impl Kind) {
    let (log, mut root) = (Log::default(), Root::new("root", kind));
    root.on_reset(log.entry("root 1")).unwrap();
    let child = root.child("child", kind).unwrap().keep();
    child.child("grandchild", kind).unwrap().keep().on_reset(log.entry("grandchild")).unwrap();
    child.on_reset(log.entry("child")).unwrap();
    root.on_reset(log.entry("root 2")).unwrap();
    root.reset();
    assert_eq!(log.take(), ["grandchild", "child", "root 2", "root 1"]);
    drop(root);
    assert!(log.take().is_empty());
}

fn lost_children_and_owned_values_are_freed_exactly_once(kind: impl Kind) {
    for panics in [false, true] {
        let ((account, mut root), token) = (limited(kind, Limit::NONE), Arc::new(()));
        let work = |cx: &Context<_>| {
            let forgotten = cx.child("forgotten", kind).unwrap();
            forgotten.alloc_owned((token.clone(), String::from("text"))).1.push_str(" and more");
            mem::forget(forgotten);
            cx.alloc(cx.child("stored", kind).unwrap()).alloc_owned(token.clone());
            assert_eq!(Arc::strong_count(&token), 3);
            assert!(!panics, "planned");
        };
        assert_eq!(panic::catch_unwind(AssertUnwindSafe(|| root.scope(work))).is_err(), panics);
        assert_eq!((Arc::strong_count(&token), account.used()), (1, 512));
    }
}

fn with_two_panics(log: &Log) -> (Account, Root) {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    root.on_reset(log.entry("last")).unwrap();
    root.on_reset(|| panic!("second")).unwrap();
    root.child("child", Bump::new()).unwrap().keep().on_reset(|| panic!("first")).unwrap();
    root.alloc([0u8; 20_000]);
    (account, root)
}

#[test]
fn after_a_panic_the_rest_is_torn_down_and_the_first_panic_resumes() {
    let log = Log::default();
    let (account, mut root) = with_two_panics(&log);
    let payload = panic::catch_unwind(AssertUnwindSafe(|| root.reset())).unwrap_err();
    assert_eq!(
        (payload.downcast_ref(), log.take(), account.used()),
        (Some(&"first"), vec!["last"], 512)
    );
}

#[test]
fn a_cleanup_that_panics_during_a_panic_does_not_abort() {
    let log = Log::default();
    let (account, root) = with_two_panics(&log);
    let unwind = move || {
        let _root = root;
        panic!("outer")
    };
    let payload = panic::catch_unwind(unwind).unwrap_err();
    assert_eq!(
        (payload.downcast_ref(), log.take(), account.used()),
        (Some(&"outer"), vec!["last"], 0)
    );
}

#[test]
fn dropping_a_shared_never_unwinds() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            // This second payload is leaked on purpose, so it is one that needs no memory.
            panic::panic_any(());
        }
    }
    let log = Log::default();
    let (account, root) = with_two_panics(&log);
    root.child("newest", Bump::new()).unwrap().keep().on_reset(|| panic::panic_any(Bomb)).unwrap();
    drop(root.into_shared());
    assert_eq!((log.take(), account.used()), (vec!["last"], 0));
}

#[test]
fn a_cleanup_that_cannot_be_recorded_runs_at_once() {
    let (log, (_, root)) = (Log::default(), limited(Bump::new(), Limit::hard(512)));
    while root.try_alloc(0u8).is_ok() {}
    assert!(root.on_reset(log.entry("refused")).is_err());
    assert_eq!(log.take(), ["refused"]);
}

#[test]
fn a_refused_cleanup_that_panics_leaks_nothing() {
    let refuse = || {
        let account = Account::new("budget", Limit::hard(512));
        let pool = Pool::over_global_allocator();
        let root = Root::builder("work", Bump::new()).account(&account).pool(&pool);
        let root = root.build().unwrap();
        while root.try_alloc(0u8).is_ok() {}
        let register = || root.on_reset(|| panic::resume_unwind(Box::new(())));
        assert!(panic::catch_unwind(AssertUnwindSafe(register)).is_err());
    };
    refuse();
    assert_eq!(heap_leaks(refuse), 0);
}

thread_local! {
    /// What user code does when it is next called from inside this crate.
    static MISCHIEF: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
}

fn make_mischief() {
    if let Some(mut mischief) = MISCHIEF.take() {
        mischief();
        MISCHIEF.set(Some(mischief));
    }
}

/// Lends a root as if it had been leaked, and then drops it for the leak checkers' sake.
fn as_if_leaked<K: Kind>(root: Root<K>, work: impl FnOnce(&'static Context<K>)) {
    // SAFETY: the tests keep the reference only in `MISCHIEF`, which is emptied first.
    work(unsafe { &*std::ptr::from_ref(&*root) });
    drop(MISCHIEF.take());
}

#[test]
fn a_cleanup_may_add_and_drop_children_of_a_leaked_ancestor() {
    let (account, root) = limited(AllocSet::new(), Limit::NONE);
    as_if_leaked(root, |ancestor| {
        let sibling = move || ancestor.child("sibling", Bump::new()).unwrap();
        let mut siblings: Vec<Child<'_, Bump>> = vec![sibling()];
        let doomed = ancestor.child("doomed", Bump::new()).unwrap();
        siblings.push(sibling());
        doomed.on_reset(make_mischief).unwrap();
        doomed.child("below", Bump::new()).unwrap().keep().on_reset(make_mischief).unwrap();
        MISCHIEF.set(Some(Box::new(move || {
            siblings.clear();
            siblings.push(sibling());
        })));
        drop(doomed);
        assert_eq!((ancestor.report().entries().len(), account.used()), (2, 1024));
    });
    assert_eq!(account.used(), 0);
}

struct Meddler;

impl Budget for Meddler {
    fn try_grow(&self, _: usize) -> bool {
        make_mischief();
        true
    }

    fn force_grow(&self, _: usize) {
        make_mischief();
    }

    fn shrink(&self, _: usize) {
        make_mischief();
    }
}

fn a_budget_may_use_the_context_that_is_asking_it(kind: impl Kind) {
    let account = Account::drawing_on("guest", Limit::NONE, Meddler);
    as_if_leaked(Root::builder("work", kind).account(&account).build().unwrap(), |cx| {
        let mut theirs = Vec::new();
        MISCHIEF.set(Some(Box::new(move || {
            assert!(theirs.iter().all(|value: &CxBox<_, _>| **value == [u64::MAX; 8]));
            theirs.drain(..theirs.len() * 2 / 3);
            theirs.extend((0..700).map(|_| CxBox::new_in([u64::MAX; 8], cx)));
            drop(CxBox::new_in([0u8; 20 * KIB], cx));
            cx.release_spare();
        })));
        for _ in 0..3 {
            let ours: Vec<_> = (0..5000u64).map(|i| CxBox::new_in([i; 8], cx)).collect();
            let medium: Vec<_> = (0..80u8).map(|i| CxBox::new_in([i; 30 * KIB], cx)).collect();
            assert!(ours.iter().zip(0..).all(|(value, i)| **value == [i; 8]));
            assert!(medium.iter().zip(0..).all(|(value, i)| **value == [i; 30 * KIB]));
        }
        // A failed assertion in there would have been contained, and the closure lost.
        assert!(MISCHIEF.with_borrow(Option::is_some));
        assert_eq!(account.used(), cx.held());
    });
    assert_eq!(account.used(), 0);
}

#[test]
fn a_budget_that_panics_refuses_and_does_not_unwind() {
    struct Broken;
    impl Budget for Broken {
        fn try_grow(&self, bytes: usize) -> bool {
            assert!(bytes <= 512);
            true
        }
        fn force_grow(&self, _: usize) {
            panic!("force");
        }
        fn shrink(&self, _: usize) {
            panic!("shrink");
        }
    }
    impl Drop for Broken {
        fn drop(&mut self) {
            panic!("drop");
        }
    }
    let account = Account::drawing_on("guest", Limit::NONE, Broken);
    let cx = Root::builder("work", Bump::new()).account(&account).build().unwrap();
    assert_eq!(cx.try_alloc([0u8; 4000]).unwrap_err().reason(), Reason::Budget);
    assert_eq!(*CxBox::new_in([1u8; 4000], cx.overdraft()), [1; 4000]);
    drop(account);
    drop(cx.into_shared());
}
