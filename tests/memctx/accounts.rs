//! Reservations, floors, changing limits and a host's budget.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use memctx::{Account, AllocSet, Budget, Limit, Reason, Root};

use crate::support::{MIB, layout, limited};

#[test]
fn a_forced_charge_is_true_and_stops_strict_requests() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(10 * MIB));
    let mut forced = account.reservation();
    forced.force_grow(12 * MIB);
    assert_eq!((account.used(), account.available()), (12 * MIB + 512, 0));
    assert!(account.reserve(1).is_err() && cx.try_alloc([0u8; 1000]).is_err());
    assert_eq!(*cx.try_alloc(7u8).unwrap(), 7, "room in a held block stays usable");
    drop(forced);
    assert_eq!(account.used(), 512);
    cx.try_alloc([0u8; 1000]).unwrap();
}

#[test]
fn a_limit_can_be_lowered_below_what_is_used_and_raised_again() {
    let account = Account::new("query", Limit::hard(10 * MIB));
    let mut held = account.reserve(8 * MIB).unwrap();
    account.set_limit(Limit::hard(MIB));
    assert!(held.try_grow(1).is_err() && account.check().is_err());
    assert_eq!((held.size(), account.used(), account.refusals()), (8 * MIB, 8 * MIB, 1));
    account.set_limit(Limit::NONE);
    held.try_grow(100 * MIB).unwrap();
}

#[test]
fn no_total_wraps() {
    let account = Account::new("top", Limit::NONE).child("query", Limit::NONE);
    let mut held = account.reserve(usize::MAX - 5).unwrap();
    assert_eq!(account.reserve(6).unwrap_err().reason(), Reason::Overflow);
    assert!(std::panic::catch_unwind(|| account.reservation().force_grow(6)).is_err());
    held.shrink(usize::MAX - 6);
    assert_eq!(account.parent().unwrap().used(), 1);
}

#[test]
#[should_panic(expected = "cannot take 11 bytes from a reservation of 10")]
fn a_reservation_cannot_shrink_below_nothing() {
    Account::new("query", Limit::NONE).reserve(10).unwrap().shrink(11);
}

#[test]
fn a_floor_is_charged_up_front_and_is_safe_from_siblings() {
    let parent = Account::new("parent", Limit::hard(100));
    let floored = parent.guaranteed_child("agg", Limit::NONE, 60).unwrap();
    assert_eq!((parent.used(), floored.used()), (60, 0));
    assert!(parent.guaranteed_child("late", Limit::NONE, 41).is_err());

    let mut held = floored.reserve(100).unwrap();
    held.shrink(100);
    let mut sibling = parent.reserve(40).unwrap();
    sibling.force_grow(1000);
    held.try_grow(60).unwrap();
    let error = held.try_grow(1).unwrap_err();
    assert_eq!(error.refused_by(), Some("parent"));

    drop((held, floored, sibling));
    assert_eq!(parent.used(), 0);
}

#[test]
fn an_error_does_not_keep_a_floor_charged() {
    let parent = Account::new("parent", Limit::NONE);
    let error =
        parent.guaranteed_child("agg", Limit::hard(10), 10).unwrap().reserve(11).unwrap_err();
    assert_eq!((parent.used(), error.refused_by(), error.account()), (0, Some("agg"), None));
}

#[test]
fn an_account_draws_exactly_its_total_from_a_host() {
    struct Host(Arc<AtomicUsize>);
    impl Budget for Host {
        fn try_grow(&self, bytes: usize) -> bool {
            self.0.fetch_update(Relaxed, Relaxed, |n| Some(n + bytes).filter(|&n| n <= MIB)).is_ok()
        }
        fn force_grow(&self, bytes: usize) {
            self.0.fetch_add(bytes, Relaxed);
        }
        fn shrink(&self, bytes: usize) {
            self.0.fetch_sub(bytes, Relaxed);
        }
    }
    let drawn = Arc::new(AtomicUsize::new(0));
    let guest = Account::drawing_on("guest", Limit::NONE, Host(drawn.clone()));
    let operator = guest.guaranteed_child("operator", Limit::NONE, 5000).unwrap();
    let cx = Root::builder("work", AllocSet::new()).account(&operator).build().unwrap();
    assert_eq!(drawn.load(Relaxed), 5000);

    let error = std::iter::repeat_with(|| cx.try_alloc_layout(layout(100, 8)))
        .find_map(Result::err)
        .unwrap();
    assert_eq!((error.reason(), error.refused_by()), (Reason::Budget, Some("guest")));
    let mut forced = operator.reservation();
    forced.force_grow(MIB);
    assert!(drawn.load(Relaxed) == guest.used() && guest.used() > 2 * MIB - 1024);
    drop((forced, cx, operator));
    assert_eq!(drawn.load(Relaxed), 0);
}
