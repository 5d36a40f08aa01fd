//! Metered bytes that race each other, a declaration, a waiter and a host.
//!
//! The allocator is called directly, so there is no helper thread, and the end of a scope does what
//! was put off.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use memctx::{Account, Budget, Limit, Metered};

use crate::{race, task::Task};

static HEAP: Metered<System> = Metered::new(System);

/// The whole process has one backlog, so these models run one at a time.
fn explore(model: impl Fn() + Send + Sync + 'static) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    crate::explore(model);
}

struct Allocation(*mut u8, Layout);

fn allocate(account: &Account, size: usize) -> Allocation {
    let layout = Layout::array::<u8>(size).unwrap();
    // SAFETY: no model asks for 0 bytes.
    Allocation(account.metering(|| unsafe { HEAP.alloc(layout) }), layout)
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `allocate` got it with this layout.
        unsafe { HEAP.dealloc(self.0, self.1) };
        Account::new("safe point", Limit::NONE).metering(|| ());
    }
}

/// Has the account make its meter now, since loom does not see the `OnceLock` that guards that.
fn metering(account: Account) -> Account {
    account.metering(|| ());
    account
}

#[test]
fn two_allocations_do_not_pay_for_each_other() {
    explore(|| {
        let query = metering(Account::new("query", Limit::NONE));
        let _both = race(&query, |query| allocate(&query, 1000), |query| allocate(&query, 1));
        assert_eq!((query.used(), query.peak()), (1001, 1001));
    });
}

#[test]
fn an_allocation_races_a_free() {
    for (old, new) in [(100, 30), (30, 100)] {
        explore(move || {
            let query = metering(Account::new("query", Limit::NONE));
            let old = allocate(&query, old);
            let _new = race(&query, move |query| allocate(&query, new), |_| drop(old));
            assert_eq!(query.used(), new);
        });
    }
}

#[test]
fn an_allocation_races_a_declaration_and_its_end() {
    for declared in [30, 100] {
        explore(move || {
            let query = metering(Account::new("query", Limit::NONE));
            let declarations = query.declarations();
            let declare = |_| declarations.reserve(declared).unwrap();
            let (_rows, held) = race(&query, |query| allocate(&query, 50), declare);
            assert_eq!(query.used(), declared.max(50));
            drop(held);
        });
        explore(move || {
            let query = metering(Account::new("query", Limit::NONE));
            let held = query.declarations().reserve(declared).unwrap();
            let _rows = race(&query, |query| allocate(&query, 50), |_| drop(held));
            assert_eq!(query.used(), 50);
        });
    }
}

#[test]
fn a_free_races_a_new_waiter() {
    explore(|| {
        let query = metering(Account::new("query", Limit::hard(100)));
        let rows = allocate(&query, 100);
        let (task, ()) = race(&query, |query| Task::start(query.reserve_async(1)), |_| drop(rows));
        assert_eq!(task.finish().unwrap().size(), 1);
    });
}

#[derive(Default)]
struct Drawn(AtomicUsize);

impl Budget for Drawn {
    fn try_grow(&self, bytes: usize) -> bool {
        self.force_grow(bytes);
        true
    }

    fn force_grow(&self, bytes: usize) {
        self.0.fetch_add(bytes, SeqCst);
    }

    fn shrink(&self, bytes: usize) {
        // A panic would be contained, so a release of too much leaves a sum that cannot come right.
        let _ = self.0.fetch_update(SeqCst, SeqCst, |drawn| Some(drawn.saturating_sub(bytes)));
    }
}

#[test]
fn the_last_frees_race_and_the_host_gets_everything_back() {
    explore(|| {
        let host = Arc::new(Drawn::default());
        let query = Account::drawing_on("query", Limit::NONE, host.clone());
        let (one, other) = (allocate(&query, 10), allocate(&query, 20));
        drop(query);
        race(&(), |()| drop(one), |()| drop(other));
        assert_eq!((host.0.load(SeqCst), Arc::strong_count(&host)), (0, 1));
    });
}
