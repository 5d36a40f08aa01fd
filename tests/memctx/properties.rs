//! Random operations, from a fixed seed, against the models.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};

use crate::{model, support::scaled};

fn check(cases: usize, run: fn(&[u8])) {
    let config = ProptestConfig {
        cases: scaled(cases) as u32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&vec(any::<u8>(), 0..3000), |bytes| {
        run(&bytes);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn chunks_of_every_kind_keep_their_contents_and_their_totals() {
    check(1000, model::chunks::run);
}

#[test]
fn placed_values_survive_refusals_and_the_failure_of_other_branches() {
    check(400, model::placing::run);
}

#[test]
fn trees_hold_and_clean_up_what_the_model_says() {
    check(300, model::trees::run);
}

#[test]
fn accounts_refuse_exactly_when_the_model_does() {
    check(300, model::accounts::run);
}

#[test]
fn metered_memory_stays_with_its_account_across_scopes_and_threads() {
    check(300, model::metering::run);
}

#[test]
fn strings_and_writers_match_those_of_std_and_are_unchanged_by_a_refusal() {
    check(300, model::strings::run);
}
