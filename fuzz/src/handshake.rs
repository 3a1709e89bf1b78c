//! An endpoint's handshakes, against peers that send anything and a host that fails at any step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use selvedge_protocol::greeting::{ACCEPT, Greeting, REJECT, REQUEST, Speaker};
use selvedge_protocol::handshake::*;
use selvedge_protocol::{Fault, LaneId, Name};

type Result<T = ()> = std::result::Result<T, HandshakeError>;

const KEY: &[u8] = b"key";

#[derive(Default)]
struct Wire {
    is_local: bool,
    is_dialled: bool,
    input: VecDeque<u8>,
    /// Each `Hello` that has crossed it, the dialler's first.
    hellos: Transcript,
    has_proof: bool,
}

#[derive(Default)]
struct World<'a> {
    script: &'a [u8],
    wires: BTreeMap<LaneId, Wire>,
    /// The lanes that the engine would know of, and those of them that are neither up nor down yet.
    known: BTreeSet<LaneId>,
    awaited: BTreeSet<LaneId>,
    /// What the last lane to come up would be resumed by.
    token: u64,
}

impl World<'_> {
    fn byte(&mut self) -> u8 {
        self.script.split_off_first().copied().unwrap_or(0)
    }

    fn outcome(&mut self) -> Result {
        Err(match self.byte() {
            255 => HandshakeError::Absent(Fault::Unreachable),
            254 => HandshakeError::Congested,
            253 => HandshakeError::Transient(Fault::Reset, String::new()),
            252 => HandshakeError::Exhausted(24, String::new()),
            _ => return Ok(()),
        })
    }

    fn wire(&mut self, lane: LaneId) -> &mut Wire {
        self.wires.get_mut(&lane).expect("only a lane that has a channel uses one")
    }

    /// Has a peer say something: mostly a well-formed record, so that the later steps are reached.
    fn speak(&mut self, lane: LaneId) {
        let ([what, how], token) = ([self.byte(), self.byte()], self.token);
        let noise = self.script.split_off(..usize::from(how) * usize::from(what % 5 == 4));
        let Some(wire) = self.wires.get_mut(&lane) else { return };
        let transports = [SHM, "device", TCP].map(String::from);
        let role = if wire.is_dialled { Role::Acceptor } else { Role::Dialler };
        let record = match what % 5 {
            0 => Record::Hello(Hello {
                instance: (how % 4).into(),
                nonce: [how; 16],
                name: name(how / 4),
                transports: transports[..usize::from(3 - how / 64)].into(),
                rails: Vec::new(),
                from: None,
                is_firewalled: false,
            }),
            1 => Record::Terms(Terms {
                proof: wire.hellos.prove(if how < 240 { KEY } else { b"" }, role),
                insist: how & 4 != 0,
                resumption: (how & 8 != 0)
                    .then_some(Resumption { token, connections: (how / 64).into() }),
                branching: (how & 24 == 16).then_some(Branching { token, is_probe: how & 32 != 0 }),
                transport: transports[usize::from(how % 3)].clone(),
                lane_address: Vec::new(),
            }),
            2 => Record::Go(how % 2 == 0),
            3 => Record::Refuse(
                [Refusal::Duplicate, Refusal::Early, Refusal::Key][usize::from(how % 3)],
            ),
            _ if what > 127 => {
                let kind = [REQUEST, ACCEPT, REJECT][usize::from(what % 3)];
                let speaker = if what > 191 { Speaker::Stock } else { Speaker::Addressed };
                let data = noise.unwrap_or_default();
                return wire.input.extend(Greeting { kind, speaker, data }.encode());
            }
            _ => return wire.input.extend(noise.unwrap_or_default()),
        };
        if let Record::Hello(_) = record {
            wire.hellos.add(&record.encode());
        }
        wire.has_proof |= what % 5 == 1 && how < 240;
        wire.input.extend(record.encode());
    }
}

fn name(index: u8) -> Name {
    Name::Local((index % 4).to_string().into())
}

impl Host for &mut World<'_> {
    fn connect(&mut self, lane: LaneId, to: Destination<'_>) -> Result<bool> {
        self.outcome()?;
        let is_local = to.may_be_local && self.byte() % 2 == 1;
        let wire = Wire { is_local, is_dialled: true, ..Wire::default() };
        assert!(self.wires.insert(lane, wire).is_none(), "a channel was leaked");
        Ok(is_local)
    }

    fn channel(&mut self, lane: LaneId) -> Result<Option<Channel>> {
        self.outcome()?;
        let (is_local, address) = (self.wire(lane).is_local, ([192, 0, 2, 1], 1).into());
        Ok(Some(Channel { is_local, addresses: (!is_local).then_some((address, address)) }))
    }

    fn send(&mut self, lane: LaneId, record: &[u8]) -> Result {
        if let Ok(Record::Hello(_)) = Record::decode(record) {
            self.wire(lane).hellos.add(record);
        }
        self.outcome()
    }

    fn receive(&mut self, lane: LaneId, room: &mut [u8]) -> Result<usize> {
        assert!(room.len() < 16 << 10, "a peer sized an allocation");
        let most = room.len().min(usize::from(!self.byte()));
        let bytes = std::iter::from_fn(|| self.wire(lane).input.pop_front());
        Ok(room[..most].iter_mut().zip(bytes).map(|(place, byte)| *place = byte).count())
    }

    fn hang_up(&mut self, lane: LaneId, _: bool) {
        self.wires.remove(&lane);
    }

    fn renumber(&mut self, from: LaneId, to: LaneId) -> Result {
        let wire = self.wires.remove(&from).expect("a channel");
        assert!(self.wires.insert(to, wire).is_none(), "a channel was leaked");
        self.outcome()
    }

    fn nonce(&mut self) -> Result<[u8; 16]> {
        Ok([self.byte(); 16])
    }

    fn open(&mut self, _: LaneId, _: &str, _: Option<&[u8]>) -> Result<Vec<u8>> {
        self.outcome().map(|()| Vec::new())
    }

    fn confirm(&mut self, _: LaneId, _: &[u8]) -> Result<bool> {
        self.outcome().map(|()| self.byte().is_multiple_of(2))
    }

    fn establish(&mut self, lane: LaneId, remote: &Remote) -> Result {
        self.outcome()?;
        let wire = self.wire(lane);
        assert!(wire.has_proof, "a peer without the key got a lane");
        assert_eq!(wire.is_local, remote.transport == SHM);
        if remote.trunk.is_some() {
            return Ok(());
        }
        // A caller names its lane itself.
        self.token =
            if remote.role == Role::Dialler { wire.hellos.token() ^ 1 } else { self.token };
        assert!(self.known.insert(lane) || self.awaited.remove(&lane), "a lane came up twice");
        Ok(())
    }

    fn report_down(&mut self, lane: LaneId, _: Fault) {
        self.awaited.remove(&lane);
    }

    fn wake_at(&mut self, _: Instant) {}
}

/// Each step is two bytes, and what it sets off takes its outcomes from those that follow.
pub fn handshake(script: &[u8]) {
    let mut all = Handshakes::new(Identity {
        name: name(1),
        instance: 1,
        key: KEY.into(),
        transports: vec!["device", TCP],
        twins: None,
        peer_timeout: Duration::from_secs(60),
        listens: true,
        rails: Default::default(),
        is_firewalled: false,
    });
    let (mut world, mut now) = (World { script, ..World::default() }, Instant::now());
    while !world.script.is_empty() {
        let (step, value) = (world.byte() % 8, world.byte());
        let lane = LaneId::from(value % 8);
        match step {
            0 => {
                let claimed = all.drive(&mut world, now).claim_call(&name(value));
                let lane = claimed.or_else(|| all.drive(&mut world, now).dial(&name(value)).ok());
                assert!(lane.is_none_or(|lane| world.known.insert(lane)), "a number is used twice");
                world.awaited.extend(lane);
            }
            1 => all.drive(&mut world, now).accept(|world, lane| {
                let wire = Wire { is_local: value % 2 == 1, ..Wire::default() };
                assert!(!world.known.contains(&lane) && world.wires.insert(lane, wire).is_none());
                Ok(())
            }),
            2..5 => {
                world.speak(lane);
                all.drive(&mut world, now).advance(lane);
            }
            5 => {
                now += Duration::from_millis(u64::from(value).pow(2));
                all.drive(&mut world, now).run_timers();
            }
            6 if all.drive(&mut world, now).redial(lane, Fault::Reset) => {
                world.awaited.insert(lane);
            }
            _ if world.known.remove(&lane) => {
                world.awaited.remove(&lane);
                all.drive(&mut world, now).close(lane);
            }
            _ => {}
        }
    }
    all.drive(&mut world, now).close_all();
    assert!(world.wires.is_empty() && all.opening().is_empty(), "a lane outlived its endpoint");
}
