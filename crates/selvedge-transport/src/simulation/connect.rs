//! The real handshake, on simulated channels.

use std::time::{Duration, Instant};

use selvedge_protocol::handshake::{
    Channel, Destination, Driver, HandshakeError, Host, Record, Remote, SHM, TCP,
};

use super::state::{End, Lane, State};
use crate::{Fault, LaneId, PeerInfo};

/// How far the handshakes' clock moves with each poll. The engine's clock is another, since its leaps
/// stand for no time in which the hosts could have answered each other.
const POLL: Duration = Duration::from_millis(5);

type Result<T = ()> = std::result::Result<T, HandshakeError>;

pub(super) struct Connector<'a> {
    state: &'a mut State,
    host: usize,
}

impl State {
    pub fn drive<R>(&mut self, host: usize, call: impl FnOnce(&mut Driver<Connector>) -> R) -> R {
        let (mut handshakes, now) =
            (self.hosts[host].handshakes.take().expect("not in use"), self.handshake_time);
        let result = call(&mut handshakes.drive(Connector { state: self, host }, now));
        self.hosts[host].handshakes = Some(handshakes);
        result
    }

    /// Moves on the handshakes of `polling`, and as their service threads would, of all live hosts.
    pub fn advance_handshakes(&mut self, polling: usize) {
        self.handshake_time += POLL;
        for host in 0..self.hosts.len() {
            if self.hosts[host].is_connecting() && (host == polling || self.hosts[host].alive) {
                for lane in self.hosts[host].handshakes().opening().to_vec() {
                    self.accept((host, lane));
                    self.arrive((host, lane));
                    self.drive(host, |driver| driver.advance(lane));
                }
                self.drive(host, |driver| driver.run_timers());
            }
        }
    }

    /// May have the listener take the call from `caller`.
    fn accept(&mut self, caller: End) -> Option<()> {
        (self.random.bool() && !self.is_cut_off(caller)).then_some(())?;
        let lane = self.lane(caller).filter(|lane| lane.fault.is_none())?;
        let (listener, is_resuming, rail) = (lane.calling.take()?, lane.is_resuming, lane.rail);
        let addresses = lane.addresses.map(|(theirs, ours)| (ours, theirs));
        if !self.hosts[listener].alive {
            self.sever(caller, Some(Fault::Reset));
            return None;
        }
        let install = |host: &mut Connector, lane| {
            host.place(lane, Lane { rail, addresses, ..Lane::opening(is_resuming) });
            host.state.join(caller, (listener, lane));
            Ok(())
        };
        self.drive(listener, |driver| driver.accept(install));
        Some(())
    }

    fn join(&mut self, one: End, other: End) {
        for (end, partner) in [(one, other), (other, one)] {
            self.lane(end).into_iter().for_each(|lane| lane.partner = Some(partner));
        }
    }
}

impl Connector<'_> {
    fn place(&mut self, lane: LaneId, state: Lane) {
        let lanes = &mut self.state.hosts[self.host].lanes;
        lanes.resize_with(lanes.len().max(lane as usize + 1), || None);
        lanes[lane as usize] = Some(state);
    }

    fn lane(&mut self, lane: LaneId) -> &mut Lane {
        self.state.lane((self.host, lane)).expect("it has a channel")
    }

    fn check(&mut self, lane: LaneId) -> Result {
        let broken = |fault: Fault| match fault {
            Fault::TimedOut => Err(HandshakeError::Absent(fault)),
            _ => Err(HandshakeError::Transient(Fault::Reset, fault.to_string())),
        };
        self.lane(lane).fault.map_or(Ok(()), broken)
    }

    /// A device fails one time in eight.
    fn use_device(&mut self) -> Result {
        let failure = HandshakeError::Transient(Fault::System(libc::EIO), "simulated".into());
        (self.state.random.usize(..8) > 0).then_some(()).ok_or(failure)
    }
}

impl Host for Connector<'_> {
    fn connect(&mut self, lane: LaneId, to: Destination<'_>) -> Result<bool> {
        let hosts = &self.state.hosts;
        let is_it = |host: &super::state::Host| match to.way {
            Some(way) => host.rails.find(way.to.ip()).is_some(),
            None => host.name == *to.name,
        };
        let calling = hosts.iter().position(|host| host.alive && is_it(host));
        let rail = to.way.and_then(|way| way.rail).unwrap_or(0);
        let addresses = to
            .way
            .map(|way| ((hosts[self.host].rails.usable[rail].address.addr(), 1).into(), way.to));
        self.place(lane, Lane { calling, rail, addresses, ..Lane::opening(!to.may_be_local) });
        match calling {
            _ if !self.state.hosts[self.host].alive => {
                Err(HandshakeError::Final(Fault::Unreachable, "this host is dead".into()))
            }
            Some(_) => Ok(false),
            None => Err(HandshakeError::Absent(Fault::Unreachable)),
        }
    }

    fn channel(&mut self, lane: LaneId) -> Result<Option<Channel>> {
        self.check(lane)?;
        let is_local = self.state.limits.delivers_at_once;
        let channel =
            Channel { is_local, addresses: self.lane(lane).addresses.filter(|_| !is_local) };
        Ok(self.lane(lane).calling.is_none().then_some(channel))
    }

    fn send(&mut self, lane: LaneId, record: &[u8]) -> Result {
        self.check(lane)?;
        let has_files = self.state.limits.delivers_at_once;
        match Record::decode(record) {
            Ok(Record::Refuse(refusal)) => self.state.refusals.push(refusal),
            Ok(Record::Terms(_)) if has_files && self.state.random.usize(..8) == 0 => {
                return Err(HandshakeError::Congested);
            }
            _ => {}
        }
        let partner = self.lane(lane).partner.and_then(|other| self.state.lane(other));
        partner.into_iter().for_each(|partner| partner.input.extend(record));
        Ok(())
    }

    fn receive(&mut self, lane: LaneId, room: &mut [u8]) -> Result<usize> {
        if self.lane(lane).input.is_empty() {
            self.check(lane)?;
        }
        Ok(self.lane(lane).read(room.into()))
    }

    fn hang_up(&mut self, lane: LaneId, resets: bool) {
        let end = (self.host, lane);
        if resets {
            self.state.break_connection(end)
        } else {
            self.state.hang_up(end)
        }
        self.state.hosts[self.host].stripes.close(lane);
        let place = self.state.hosts[self.host].lanes.get_mut(lane as usize);
        place.and_then(|place| place.take_if(|lane| lane.is_opening || lane.is_stripe));
    }

    fn renumber(&mut self, from: LaneId, to: LaneId) -> Result {
        let lane = self.state.hosts[self.host].lanes[from as usize].take().expect("a channel");
        let partner = lane.partner;
        self.place(to, lane);
        partner.into_iter().for_each(|partner| self.state.join(partner, (self.host, to)));
        Ok(())
    }

    fn nonce(&mut self) -> Result<[u8; 16]> {
        Ok(self.state.random.u128(..).to_le_bytes())
    }

    fn open(&mut self, lane: LaneId, transport: &str, _: Option<&[u8]>) -> Result<Vec<u8>> {
        self.lane(lane).has_device = ![SHM, TCP].contains(&transport);
        if self.lane(lane).has_device { self.use_device() } else { Ok(()) }.map(|()| Vec::new())
    }

    fn confirm(&mut self, lane: LaneId, _: &[u8]) -> Result<bool> {
        match self.lane(lane).has_device {
            true => self.use_device().map(|()| self.state.random.bool()),
            false => Ok(true),
        }
    }

    fn establish(&mut self, lane: LaneId, remote: &Remote) -> Result {
        let stripes = &mut self.state.hosts[self.host].stripes;
        stripes.attach(lane, remote, self.state.handshake_time);
        let peer = PeerInfo::new(remote, stripes.limits(lane, self.state.limits));
        self.state.resumptions += usize::from(remote.is_resumed);
        (self.lane(lane).is_trunk, self.lane(lane).is_stripe) =
            (remote.stripes_on.is_some(), remote.trunk.is_some());
        (self.lane(lane).peer, self.lane(lane).is_opening) = (Some(peer), false);
        Ok(())
    }

    fn report_down(&mut self, lane: LaneId, fault: Fault) {
        match self.state.lane((self.host, lane)) {
            Some(_) => self.state.sever((self.host, lane), Some(fault)),
            None => self.place(lane, Lane { fault: Some(fault), ..Lane::default() }),
        }
    }

    fn wake_at(&mut self, _: Instant) {}
}
