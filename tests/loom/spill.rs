//! Raising, lowering and withdrawing spill flags.

use memctx::{Account, Limit};

use crate::{explore, outcomes, race};

#[test]
fn two_charges_that_pass_a_soft_limit_only_together_raise_the_flag() {
    for peak in [0, 200] {
        explore(move || {
            let sort = Account::new("sort", Limit::soft(100));
            drop(sort.reserve(peak).unwrap());
            let flag = sort.spill_flag();
            let _held = race(&sort, |sort| sort.reserve(60), |sort| sort.reserve(60));
            assert!(flag.is_requested());
        });
    }
}

#[test]
fn racing_refusals_ask_only_the_largest_holder() {
    explore(|| {
        let query = Account::new("query", Limit::hard(100));
        let holders = [60, 30].map(|bytes| {
            let holder = query.child("holder", Limit::NONE);
            (holder.spill_flag(), holder.reserve(bytes).unwrap())
        });
        let refused = |query: Account| assert!(query.reserve(20).is_err());
        race(&query, refused, refused);
        assert_eq!(holders.each_ref().map(|(flag, _)| flag.is_requested()), [true, false]);
        assert_eq!(query.refusals(), 2);
    });
}

#[test]
fn a_holder_that_spills_when_asked_lets_the_asker_in() {
    outcomes([false, true], || {
        let query = Account::new("query", Limit::hard(100));
        let sort = query.child("sort", Limit::NONE);
        let (flag, mut runs) = (sort.spill_flag(), Some(sort.reserve(80).unwrap()));
        let mut poll = || {
            let asked = flag.is_requested();
            if asked {
                runs = None;
                flag.clear();
            }
            asked
        };
        let ask = |query: Account| assert!(query.reserve(50).is_err());
        let ((), spilled_at_once) = race(&query, ask, |_| poll());
        assert!(spilled_at_once || poll(), "the request was lost");
        assert!(query.reserve(50).is_ok() && !flag.is_requested());
        spilled_at_once
    });
}

#[test]
fn a_holder_leaves_while_it_is_being_asked() {
    explore(|| {
        let query = Account::new("query", Limit::hard(100));
        let [leaving, staying] = [50, 40].map(|bytes| {
            let holder = query.child("holder", Limit::NONE);
            (holder.spill_flag(), holder.reserve(bytes).unwrap())
        });
        race(&query, |query| assert!(query.reserve(70).is_err()), |_| drop(leaving));
        assert_eq!((query.used(), query.report().entries().len()), (40, 2));
        // The request does not fit even once the first has gone.
        assert!(staying.0.is_requested());
    });
}

#[test]
fn a_lowered_soft_limit_races_a_charge() {
    for peak in [0, 200] {
        explore(move || {
            let query = Account::new("query", Limit::NONE);
            let sort = query.child("sort", Limit::NONE);
            drop(sort.reserve(peak).unwrap());
            let flag = sort.spill_flag();
            let _held = race(&sort, |sort| sort.reserve(60), |_| query.set_limit(Limit::soft(50)));
            assert!(flag.is_requested());
        });
    }
}
