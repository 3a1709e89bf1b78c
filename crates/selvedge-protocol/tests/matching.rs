//! The indexed queues against two plain lists.

use std::num::NonZeroU64;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use selvedge_protocol::matching::{Label, Pattern, Posted, Unexpected};

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Post(Pattern),
    Peek(Pattern),
    Cancel(usize),
    Lose(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let source = || (1..5_u64).prop_map(|n| NonZeroU64::new(n).unwrap());
    let tag = || (0..64_u64, any::<bool>()).prop_map(|(low, high)| low | u64::from(high) << 63);
    let ignore = prop_oneof![20 => Just(0), 6 => 0..8_u64, 2 => Just(1 << 63), 1 => Just(u64::MAX)];
    let pattern = (proptest::option::of(source()), tag(), ignore)
        .prop_map(|(source, tag, ignore)| Pattern { source, tag, ignore })
        .boxed();
    prop_oneof![
        10 => (source(), tag()).prop_map(|(source, tag)| Step::Arrive(Label { source, tag })),
        10 => pattern.clone().prop_map(Step::Post),
        3 => pattern.prop_map(Step::Peek),
        1 => (0..40_usize).prop_map(Step::Cancel),
        1 => (0..40_usize).prop_map(Step::Lose),
    ]
}

fn matches(pattern: &Pattern, label: &Label) -> bool {
    pattern.tag | pattern.ignore == label.tag | pattern.ignore
        && (pattern.source.is_none() || pattern.source == Some(label.source))
}

proptest! {
    #![proptest_config(Config {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn every_match_is_the_one_a_plain_list_makes(steps in proptest::collection::vec(step(), 0..800)) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::<(Pattern, usize)>::new(), Vec::<(Label, usize)>::new());
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(label) => {
                    let expected = receives.iter().position(|(pattern, _)| matches(pattern, &label));
                    let found = match id % 2 {
                        0 => posted.find(label).and_then(|slot| posted.remove(slot)),
                        _ => posted.take(label, true, |&id| Some(id)),
                    };
                    prop_assert_eq!(found, expected.map(|at| receives.remove(at).1));
                    if found.is_none() {
                        unexpected.push(label, id);
                        messages.push((label, id));
                    }
                }
                Step::Post(pattern) => {
                    let expected = messages.iter().position(|(label, _)| matches(&pattern, label));
                    let found = unexpected.find(&pattern).and_then(|slot| unexpected.remove(slot));
                    prop_assert_eq!(found, expected.map(|at| messages.remove(at)));
                    if found.is_none() {
                        prop_assert!(posted.make_room() && posted.push(pattern, id));
                        receives.push((pattern, id));
                    }
                }
                Step::Peek(pattern) => {
                    let expected = messages.iter().find(|(label, _)| matches(&pattern, label));
                    let slot = unexpected.find(&pattern);
                    prop_assert_eq!(slot.and_then(|slot| unexpected.get(slot)), expected);
                }
                Step::Cancel(at) if at < receives.len() => {
                    let (slot, _) = posted.iter().nth(at).unwrap();
                    prop_assert_eq!(posted.remove(slot), Some(receives.remove(at).1));
                }
                Step::Lose(at) if at < messages.len() => {
                    let (slot, _) = unexpected.iter().nth(at).unwrap();
                    prop_assert_eq!(unexpected.remove(slot), Some(messages.remove(at)));
                }
                Step::Cancel(_) | Step::Lose(_) => {}
            }
        }
        prop_assert!(posted.iter().map(|(_, id)| id).eq(receives.iter().map(|(_, id)| id)));
        prop_assert!(unexpected.iter().map(|(_, id)| id).eq(messages.iter().map(|(_, id)| id)));
    }
}
