//! The real engine over the simulated network, checked against a model.
//!
//! A seed decides everything. `SEEDS=17 cargo test -p selvedge-engine --test simulation` replays one,
//! and `SEEDS=0..100000` runs a range.

mod handshakes;
mod memory;
mod model;
mod node;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use model::{Faults, Run};
use node::Node;
use selvedge_engine::{Error, Send, flags};
use selvedge_transport::simulation::World;

const NONE: Faults = Faults { resets: false, outages: false, deaths: false, abandons: false };
const RESETS: Faults = Faults { resets: true, ..NONE };
const DEATHS: Faults = Faults { deaths: true, ..NONE };
const ALL: Faults = Faults { resets: true, outages: true, deaths: true, abandons: true };

fn each_seed(usual: std::ops::Range<u64>, mut test: impl FnMut(u64)) {
    let seeds = std::env::var("SEEDS").map_or(usual, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    });
    seeds.for_each(|seed| naming(&format!("seed {seed}"), || test(seed)));
}

fn naming(case: &str, test: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(test)).is_ok(), "{case} failed");
}

/// A run that is short enough to repeat for each of its bytes or steps.
fn brief(seed: u64, faults: Faults) -> Run {
    let mut run = Run::new(seed, faults);
    run.longest = 120;
    run
}

#[test]
fn with_delays_and_cancels_everything_arrives_in_order() {
    let mut fast_paths = 0;
    each_seed(0..40, |seed| {
        let mut run = Run::new(seed, NONE);
        run.play(1500);
        fast_paths += run.fast_paths;
    });
    assert!(fast_paths > 0);
}

#[test]
fn with_resets_everything_takes_effect_once_and_in_order() {
    each_seed(0..60, |seed| {
        let mut run = Run::new(seed, RESETS);
        run.play(1500);
        assert!(run.world.resumptions() > 0 || seed.is_multiple_of(4));
    });
}

#[test]
fn with_failing_rails_everything_takes_effect_once_and_in_order() {
    let mut striped = 0;
    each_seed(0..60, |seed| {
        // These have two rails and three.
        let mut run = Run::new(seed / 2 * 4 + 2 + seed % 2, Faults { outages: true, ..RESETS });
        run.play(1500);
        striped += run.world.carried_in_stripes();
    });
    assert!(striped > 0);
}

#[test]
fn a_cut_at_any_byte_loses_nothing() {
    each_seed(1..2, |seed| {
        let mut whole = brief(seed, NONE);
        whole.play(100);
        for byte in 0..whole.world.carried() {
            naming(&format!("byte {byte}"), || {
                let mut run = brief(seed, NONE);
                run.world.cut_at(byte);
                run.play(100);
                let breaks = run.world.resumptions() + run.world.broken_handshakes();
                assert!(breaks > 0 || seed.is_multiple_of(4));
            });
        }
    });
}

#[test]
fn a_kill_or_close_at_any_step_loses_nothing_that_had_completed() {
    each_seed(0..2, |seed| {
        for (step, way) in (0..150).flat_map(|step| (0..3).map(move |way| (step, way))) {
            naming(&format!("step {step}, way {way}"), || {
                let mut run = brief(seed, NONE);
                (0..step).for_each(|_| run.act());
                run.faults = Faults { deaths: way < 2, abandons: way == 2, ..NONE };
                match way {
                    2 => run.replace_sender(0),
                    _ => run.restart(0, way == 0),
                }
                run.play(0);
            });
        }
    });
}

#[test]
fn with_deaths_what_had_completed_arrives() {
    each_seed(0..40, |seed| _ = Run::new(seed, DEATHS).play(1500));
}

#[test]
fn abandoned_operations_leave_the_others_alone() {
    each_seed(0..40, |seed| {
        Run::new(seed, Faults { abandons: true, resets: seed % 3 > 0, ..NONE }).play(1500);
    });
}

#[test]
fn with_every_fault_every_operation_ends_once() {
    each_seed(0..60, |seed| _ = Run::new(seed, ALL).play(1500));
}

#[test]
fn a_seed_replays_exactly() {
    let history = || Run::new(5, ALL).play(1500);
    assert_eq!(history(), history());
}

#[test]
fn a_panic_fails_what_is_in_flight_and_later_calls() {
    let world = World::new(1);
    let (node, _peer) = (Node::start(&world, 0, false), Node::start(&world, 1, false));
    let mut send = Send { to: 1, context: 1, flags: flags::COMPLETION, ..Send::default() };
    node.sender.send(&mut send).unwrap();
    world.sabotage(0);
    assert!(catch_unwind(AssertUnwindSafe(|| world.run_service(0, Duration::ZERO))).is_err());
    let results: Vec<_> = node
        .poll()
        .into_iter()
        .map(|(it, failure)| (it.context, failure.map(|it| it.error)))
        .collect();
    assert_eq!(results, [(1, Some(Error::Panicked))]);
    assert_eq!(node.sender.send(&mut send), Err(Error::State));
}

#[test]
fn removing_an_address_closes_its_link_at_both_ends() {
    each_seed(0..8, |seed| {
        let world = World::new(seed);
        let nodes = [0, 1].map(|index| Node::start(&world, index, false));
        let pass = |time| (0..200).for_each(|round| world.run_service(round % 2, time));
        nodes[0].sender.send(&mut Send { to: 1, ..Send::default() }).unwrap();
        pass(Duration::ZERO);
        assert_eq!([world.lanes(0), world.lanes(1)], [1, 1]);
        nodes[0].addresses.remove(1).unwrap();
        pass(Duration::from_millis(100));
        assert_eq!([world.lanes(0), world.lanes(1)], [0, 0]);
    });
}
