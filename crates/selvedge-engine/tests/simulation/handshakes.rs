//! The real handshake over the simulated network, with no engine above it.

use selvedge_transport::simulation::{Refusal, Simulated, World};
use selvedge_transport::{Event, Events, Fault, LaneId, Lanes, Transport};

use crate::node::name;
use crate::{each_seed, naming};

/// A host that resumes every lane that it can, and closes the others.
struct Host {
    lanes: Simulated,
    up: Vec<LaneId>,
    faults: Vec<Fault>,
}

fn hosts(world: &World, keys: [&str; 2]) -> [Host; 2] {
    [0, 1].map(|index| {
        let lanes = world.host_with_key(name(index), keys[index].as_bytes());
        Host { lanes, up: Vec::new(), faults: Vec::new() }
    })
}

fn poll(hosts: &mut [Host]) {
    let mut events = Events::new();
    for Host { lanes, up, faults } in hosts {
        lanes.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Up(lane) => up.push(lane),
                Event::Down(lane, fault) => {
                    up.retain(|&other| other != lane);
                    if !lanes.redial(lane, fault) {
                        lanes.close(lane);
                        faults.push(fault);
                    }
                }
                other => panic!("{other:?}, though no frame was sent"),
            }
        }
    }
}

fn settle(world: &World, hosts: &mut [Host]) {
    let is_settled = (0..10_000).any(|_| {
        poll(hosts);
        world.is_quiet()
    });
    assert!(is_settled, "the handshakes never ended");
}

/// Both dial at once, and each ends with one lane, under the number that its dial was given.
fn dial_each_other(world: &World) -> ([Host; 2], [LaneId; 2]) {
    let mut hosts = hosts(world, ["key"; 2]);
    let lanes = [0, 1].map(|index| hosts[index].lanes.dial(&name(1 - index)).unwrap());
    settle(world, &mut hosts);
    assert_joined(&hosts, lanes);
    (hosts, lanes)
}

fn assert_joined(hosts: &[Host; 2], lanes: [LaneId; 2]) {
    let peers = [0, 1].map(|index| {
        assert_eq!(
            (&hosts[index].up[..], &hosts[index].faults[..]),
            (&[lanes[index]][..], &[][..])
        );
        hosts[index].lanes.peer(lanes[index]).unwrap()
    });
    assert_eq!([&peers[0].name, &peers[1].name], [&name(1), &name(0)]);
    assert_ne!(peers[0].is_dialled, peers[1].is_dialled);
}

#[test]
fn simultaneous_dials_make_one_lane() {
    let mut refusals = Vec::new();
    each_seed(0..400, |seed| {
        let world = World::new(seed);
        let _hosts = dial_each_other(&world);
        refusals.extend(world.refusals());
    });
    assert!(refusals.contains(&Refusal::Duplicate));
}

#[test]
fn dialling_and_resuming_survive_a_cut_at_any_byte() {
    let run = |seed, cut: Option<usize>| {
        let world = World::new(seed);
        cut.inspect(|&byte| world.cut_at(byte));
        let (mut hosts, lanes) = dial_each_other(&world);
        world.reset(0);
        settle(&world, &mut hosts);
        assert_joined(&hosts, lanes);
        assert!(world.resumptions() > 0);
        (world.carried(), world.broken_handshakes(), world.refusals())
    };
    let (mut broken, mut refusals) = (0, Vec::new());
    each_seed(0..12, |seed| {
        // Lanes like shared memory never reset.
        let seed = 4 * seed + 1;
        for byte in 0..run(seed, None).0 {
            naming(&format!("byte {byte}"), || {
                let (_, count, sent) = run(seed, Some(byte));
                broken += count;
                refusals.extend(sent);
            });
        }
    });
    assert!(broken > 0 && refusals.contains(&Refusal::Early));
}

#[test]
fn a_lane_leaves_a_rail_that_has_failed_and_returns_to_it() {
    each_seed(0..40, |seed| {
        let world = World::new(4 * seed + 2);
        let (mut hosts, lanes) = dial_each_other(&world);
        let has_left = (0..50).any(|_| {
            world.restore_rails();
            world.switch_a_rail();
            (0..500).for_each(|_| poll(&mut hosts));
            world.rails_in_use(0) == [1]
        });
        assert!(has_left);
        world.restore_rails();
        settle(&world, &mut hosts);
        assert_joined(&hosts, lanes);
        assert_eq!([world.rails_in_use(0), world.rails_in_use(1)], [[0]; 2]);
    });
}

#[test]
fn another_key_is_refused() {
    each_seed(0..20, |seed| {
        let world = World::new(seed);
        let mut hosts = hosts(&world, ["ours", "theirs"]);
        hosts[0].lanes.dial(&name(1)).unwrap();
        settle(&world, &mut hosts);
        assert_eq!(
            (&hosts[0].faults[..], world.refusals()),
            (&[Fault::Refused][..], vec![Refusal::Key])
        );
        assert!(hosts[1].faults.is_empty() && hosts.iter().all(|host| host.up.is_empty()));
    });
}

#[test]
fn a_lane_is_not_resumed_with_a_peer_that_has_closed_it_or_been_replaced() {
    each_seed(0..40, |seed| {
        let world = World::new(4 * seed + 1);
        let ([ours, mut theirs], lanes) = dial_each_other(&world);
        world.reset(0);
        let expected = if seed % 2 == 0 {
            theirs.lanes.close(lanes[1]);
            Fault::Forgotten
        } else {
            world.kill(1);
            theirs.lanes = world.host_with_key(name(1), b"key");
            Fault::Closed
        };
        let mut hosts = [ours, theirs];
        settle(&world, &mut hosts);
        assert_eq!((&hosts[0].up[..], &hosts[0].faults[..]), (&[][..], &[expected][..]));
    });
}
