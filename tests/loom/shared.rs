//! The end of a `Shared`: its last drop, and its becoming unique.

use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use memctx::{Account, AllocSet, Limit, Pool, Root, Shared, allocator_api2::boxed::Box};

use crate::{explore, outcomes, race};

/// Its atomics are relaxed, so only `Shared` can make the cleanup see the users' work.
#[derive(Clone)]
struct Scene {
    account: Account,
    pool: Pool,
    finished: Arc<[AtomicUsize; 2]>,
    cleanups: Arc<AtomicUsize>,
}

impl Scene {
    fn new() -> (Self, [Shared; 2]) {
        let (account, pool) = (Account::new("query", Limit::NONE), Pool::new());
        let root = Root::builder("shared", AllocSet::new()).account(&account).pool(&pool);
        let root = root.build().unwrap();
        let scene = Self { account, pool, finished: Arc::default(), cleanups: Arc::default() };
        let (finished, cleanups) = (scene.finished.clone(), scene.cleanups.clone());
        // A panic here would be contained, so it counts only if it sees both users finished.
        let cleanup = move || {
            let users: usize = finished.iter().map(|user| user.load(Relaxed)).sum();
            cleanups.fetch_add(if users == 2 { 1 } else { 100 }, Relaxed);
        };
        root.on_reset(cleanup).unwrap();
        let shared = root.into_shared();
        (scene, [shared.clone(), shared])
    }

    fn work(&self, user: usize, shared: &Shared) {
        let chunk = Box::new_in([user; 4], shared.overdraft());
        assert_eq!(*chunk, [user; 4]);
        drop(chunk);
        self.finished[user].store(1, Relaxed);
    }

    fn assert_deleted_once(&self) {
        assert_eq!(self.cleanups.load(Relaxed), 1);
        assert_eq!((self.account.used(), self.pool.stats().in_use()), (0, 0));
    }
}

#[test]
fn the_last_drop_deletes_the_tree_after_all_use_of_it() {
    explore(|| {
        let (scene, [a, b]) = Scene::new();
        race(&scene, move |scene| scene.work(0, &a), move |scene| scene.work(1, &b));
        scene.assert_deleted_once();
    });
}

#[test]
fn a_reset_succeeds_only_after_the_other_user_has_gone() {
    outcomes([false, true], || {
        let (scene, [a, mut b]) = Scene::new();
        let reset = move |scene: Scene| {
            scene.work(1, &b);
            b.try_reset()
        };
        let ((), was_reset) = race(&scene, move |scene| scene.work(0, &a), reset);
        scene.assert_deleted_once();
        was_reset
    });
}

#[test]
fn at_most_one_of_two_users_gets_the_root() {
    outcomes([(false, false), (false, true), (true, false)], || {
        let (scene, [a, b]) = Scene::new();
        let claim = |user, shared: Shared| {
            move |scene: Scene| {
                scene.work(user, &shared);
                shared.try_into_root().is_ok()
            }
        };
        let got = race(&scene, claim(0, a), claim(1, b));
        scene.assert_deleted_once();
        got
    });
}
