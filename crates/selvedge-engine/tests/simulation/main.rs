//! The real engine over the simulated network, checked against a model.
//!
//! A seed decides everything. `SEEDS=17 cargo test -p selvedge-engine --test simulation` replays one,
//! and `SEEDS=0..100000` runs a range.

mod memory;
mod model;
mod node;

use model::{Faults, Run};

fn each_seed(usual: std::ops::Range<u64>, faults: Faults) {
    let seeds = std::env::var("SEEDS").map_or(usual, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    });
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| Run::new(seed, faults).play(1500));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

#[test]
fn with_delays_and_cancels_everything_arrives_in_order() {
    each_seed(0..40, Faults::None);
}

#[test]
fn with_disconnects_and_deaths_every_operation_ends_once() {
    each_seed(0..60, Faults::Crashes);
}

#[test]
fn a_seed_replays_exactly() {
    let history = || Run::new(5, Faults::Crashes).play(1500);
    assert_eq!(history(), history());
}
