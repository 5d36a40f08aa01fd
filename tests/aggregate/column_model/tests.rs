//! Runs the model on seeded cases.
//!
//! `MEMCTX_MODEL_ROUNDS=100` runs a hundred times as many. `MEMCTX_MODEL_SEED` picks the one to
//! run.

use std::{env, panic};

use memctx::aggregate::MIN_LIMIT;

use super::{Choices, Outcome, Scale, check, choices::mix};

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect("the variable holds a number"))
}

/// Runs `cases` cases, and asserts that most finish and that some have each of the `wanted`
/// outcomes.
fn check_cases(cases: u64, scale: Scale, wanted: &[fn(&Outcome) -> bool]) {
    let run = |seed| {
        let seed_of_scale = mix(seed) ^ scale.most_rows as u64;
        panic::catch_unwind(|| check(&mut Choices::new(&[], mix(seed_of_scale)), scale)).ok()
    };
    if let Some(seed) = setting("MEMCTX_MODEL_SEED") {
        return assert!(run(seed).is_some());
    }
    let (mut outcomes, mut failed) = (Vec::new(), Vec::new());
    for seed in 0..cases * setting("MEMCTX_MODEL_ROUNDS").unwrap_or(1) {
        match run(seed) {
            Some(outcome) => outcomes.push(outcome),
            None => {
                eprintln!("That was the case of MEMCTX_MODEL_SEED={seed}.\n");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "the cases of these seeds failed: {failed:?}");
    let finished: Vec<_> = outcomes.iter().filter(|outcome| outcome.finished).collect();
    assert!(finished.len() > outcomes.len() / 2);
    for (at, is_wanted) in wanted.iter().enumerate() {
        let count = finished.iter().filter(|outcome| is_wanted(outcome)).count();
        println!("{count} of {} cases had outcome {at}", outcomes.len());
        assert!(count > 0);
    }
}

const SHORT: Scale =
    Scale { most_rows: 200, most_bytes: 1 << 20, least_limit: 1 << 20, has_many_groups: false };

#[test]
fn short_inputs_give_what_a_map_does() {
    check_cases(600, SHORT, &[|outcome| outcome.was_split]);
}

#[test]
fn inputs_of_many_batches_give_what_a_map_does() {
    check_cases(40, Scale { most_rows: 5000, least_limit: MIN_LIMIT, ..SHORT }, &[]);
}

#[test]
fn inputs_that_fill_the_least_limit_give_what_a_map_does() {
    let scale = Scale { most_rows: 8000, least_limit: MIN_LIMIT, has_many_groups: true, ..SHORT };
    check_cases(16, scale, &[|outcome| outcome.spilled_unasked]);
}

#[test]
fn long_inputs_give_what_a_map_does() {
    let scale = Scale { most_rows: 40_000, most_bytes: 8 << 20, has_many_groups: true, ..SHORT };
    check_cases(8, scale, &[|outcome| outcome.spilled_unasked]);
}
