//! The simulated network's lanes, and what happens to bytes on them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Weak;
use std::time::Instant;

use fastrand::Rng;
use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;

use crate::{Direction, Event, Events, Fault, Header, LaneId, LaneLimits, Mark, Outcome, PeerInfo};

/// A host, and one of its lanes.
pub(super) type End = (usize, LaneId);

#[derive(Default)]
pub(super) struct Lane {
    /// The other end, and the number that both have for as long as they last.
    partner: Option<(End, u64)>,
    pub peer: Option<PeerInfo>,
    /// Whether bytes get through. If not, and there is no fault, this end has yet to learn that.
    is_connected: bool,
    is_redialling: bool,
    pub up: bool,
    /// It goes down once what has arrived has been read.
    pub fault: Option<Fault>,
    reported: bool,
    /// Bytes that have been taken and have not left.
    pub output: VecDeque<u8>,
    pub taken: Mark,
    /// Bytes on their way to this end, of which the first `arrived` can be read.
    pub input: VecDeque<u8>,
    pub arrived: usize,
    /// `None` for an offer that has been revoked.
    pub offers: BTreeMap<u32, Option<(Buffer, Direction)>>,
    pub copies: VecDeque<(u32, Buffer, u32, Direction)>,
}

impl Lane {
    pub fn is_quiet(&self) -> bool {
        let is_empty = self.input.is_empty() && self.output.is_empty() && self.copies.is_empty();
        self.up && self.is_connected && is_empty
    }
}

pub(super) struct Host {
    pub name: Name,
    pub alive: bool,
    pub panics: bool,
    pub client: Option<Weak<dyn Client>>,
    pub lanes: Vec<Option<Lane>>,
}

pub(super) struct State {
    pub random: Rng,
    pub hosts: Vec<Host>,
    pub limits: LaneLimits,
    pub capacity: usize,
    pub now: Instant,
    pub sessions: u64,
    pub carried: usize,
    pub cut_at: Option<usize>,
    pub resumptions: usize,
    /// The host that is inside a call which waits.
    pub waiting: Option<usize>,
}

impl State {
    pub fn lane(&mut self, (host, lane): End) -> Option<&mut Lane> {
        self.hosts[host].lanes.get_mut(lane as usize)?.as_mut()
    }

    /// The other end, unless it has been closed.
    fn partner(&mut self, end: End) -> Option<End> {
        let (other, session) = self.lane(end)?.partner?;
        (self.lane(other)?.partner == Some((end, session))).then_some(other)
    }

    fn connected(&mut self, end: End) -> Option<End> {
        self.lane(end).filter(|lane| lane.is_connected)?;
        self.partner(end)
    }

    fn add_lane(&mut self, host: usize) -> End {
        let lanes = &mut self.hosts[host].lanes;
        let id = lanes.iter().position(Option::is_none).unwrap_or_else(|| {
            lanes.push(None);
            lanes.len() - 1
        });
        lanes[id] = Some(Lane::default());
        (host, id as LaneId)
    }

    pub fn dial(&mut self, host: usize, name: &Name) -> LaneId {
        let end = self.add_lane(host);
        let listener = self.hosts.iter().position(|host| host.alive && host.name == *name);
        let Some(listener) = listener.filter(|_| self.hosts[host].alive) else {
            self.lane(end).into_iter().for_each(|lane| lane.fault = Some(Fault::Unreachable));
            return end.1;
        };
        let (other, session, limits) = (self.add_lane(listener), self.sessions, self.limits);
        self.sessions += 1;
        for (this, that, is_dialled) in [(end, other, true), (other, end, false)] {
            let (name, can_resume) = (self.hosts[that.0].name.clone(), !limits.delivers_at_once);
            let peer = PeerInfo { name, instance: that.0 as u64, limits, is_dialled, can_resume };
            if let Some(lane) = self.lane(this) {
                (lane.partner, lane.peer, lane.is_connected) =
                    (Some((that, session)), Some(peer), true);
            }
        }
        end.1
    }

    /// Cuts one end off. What has not arrived never will, unless the other end closed in good order.
    fn sever(&mut self, end: End, fault: Option<Fault>) {
        let Some(lane) = self.lane(end) else { return };
        (lane.is_connected, lane.fault) = (false, lane.fault.or(fault));
        if fault != Some(Fault::Closed) {
            lane.input.truncate(lane.arrived);
        }
    }

    pub fn hang_up(&mut self, end: End) {
        let ends = self.connected(end).into_iter().chain([end]);
        ends.for_each(|end| self.sever(end, Some(Fault::Closed)));
    }

    pub fn reset(&mut self, end: End) {
        let Some(other) = self.connected(end).filter(|_| !self.limits.delivers_at_once) else {
            return;
        };
        let unaware = self.random.usize(..4);
        self.sever(end, (unaware != 0).then_some(Fault::Reset));
        self.sever(other, (unaware != 1).then_some(Fault::Reset));
    }

    pub fn redial(&mut self, end: End) -> bool {
        if self.lane(end).is_none_or(|lane| lane.fault.is_some_and(|fault| fault != Fault::Reset)) {
            return false;
        }
        self.reset(end);
        let Some(lane) = self.lane(end) else { return false };
        let (partner, peer) = (lane.partner, lane.peer.take());
        *lane = Lane { partner, peer, is_redialling: true, ..Lane::default() };
        true
    }

    /// Takes one step towards a new connection.
    fn call_again(&mut self, end: End) -> Option<()> {
        let ((host, _), _) = self.lane(end).filter(|lane| lane.is_redialling)?.partner?;
        let is_alive = self.hosts[host].alive;
        let Some(other) = self.partner(end).filter(|_| is_alive) else {
            let lane = self.lane(end)?;
            (lane.is_redialling, lane.peer) = (false, None);
            lane.fault = Some(if is_alive { Fault::Forgotten } else { Fault::Closed });
            return None;
        };
        if !self.lane(other)?.is_redialling {
            self.sever(other, Some(Fault::Reset));
            return None;
        }
        self.resumptions += 1;
        for end in [end, other] {
            let lane = self.lane(end)?;
            (lane.is_redialling, lane.is_connected) = (false, true);
        }
        Some(())
    }

    /// A length up to `most`, small as often as large.
    fn some(&mut self, most: usize) -> usize {
        if self.random.bool() {
            most
        } else {
            self.random.usize(..=most) >> self.random.usize(..12)
        }
    }

    pub fn write(
        &mut self,
        end: End,
        header: Option<&Header>,
        payload: &[Source<'_>],
        whole: bool,
    ) -> Option<usize> {
        let unsent = self.lane(end).filter(|lane| lane.up && lane.fault.is_none())?.output.len();
        let room = self.capacity.checked_sub(
            unsent + self.unread(end) * usize::from(self.limits.delivers_at_once) + Header::LEN,
        )?;
        let all = payload.iter().map(|source| source.len()).sum();
        let len = if whole { all } else { self.some(all).min(room) };
        let mut bytes = vec![0; len];
        Target::from(&mut bytes[..]).gather(payload);
        let lane = self.lane(end)?;
        lane.output.extend(header.iter().flat_map(|header| header.encode()));
        lane.output.extend(&bytes);
        lane.taken = lane.taken.wrapping_add((lane.output.len() - unsent) as Mark);
        if self.limits.delivers_at_once {
            self.depart(end, usize::MAX);
        }
        Some(len)
    }

    fn unread(&mut self, end: End) -> usize {
        self.connected(end).and_then(|other| self.lane(other)).map_or(0, |lane| lane.input.len())
    }

    /// Lets some of a lane's output leave, as far as the peer has room.
    pub fn send_some(&mut self, end: End) {
        let room = self.capacity.saturating_sub(self.unread(end));
        let count = self.some(room);
        self.depart(end, count);
    }

    fn depart(&mut self, end: End, most: usize) -> Option<()> {
        let output = &mut self.lane(end).filter(|lane| lane.fault.is_none())?.output;
        let mut bytes = output.split_off(most.min(output.len()));
        std::mem::swap(&mut bytes, output);
        let other = self.connected(end)?;
        self.lane(other)?.input.append(&mut bytes);
        Some(())
    }

    fn finish_copy(&mut self, end: End) -> Option<Event> {
        let (other, in_order) = (self.connected(end), self.limits.copies_in_order);
        let copies = &mut self.lane(end)?.copies;
        let (token, local, offer, direction) =
            if in_order { copies.pop_front() } else { copies.pop_back() }?;
        let offered = other.and_then(|other| *self.lane(other)?.offers.get(&offer)?);
        let usable = |&(remote, way): &(Buffer, _)| way == direction && remote.len() >= local.len();
        let Some((remote, _)) = offered.filter(usable).filter(|_| self.random.usize(..8) > 0)
        else {
            return Some(Event::Copied(token, Outcome::Declined));
        };
        let (from, to) =
            if direction == Direction::Pull { (remote, local) } else { (local, remote) };
        let mut bytes = vec![0; local.len()];
        from.read(0, (&mut bytes[..]).into());
        to.write(0, bytes[..].into());
        Some(Event::Copied(token, Outcome::Done))
    }

    /// Moves one lane on by a random amount.
    pub fn poll(&mut self, end: End, events: &mut Events) -> Option<()> {
        let lane = self.lane(end).filter(|lane| !lane.reported)?;
        let on_its_way = lane.input.len() - lane.arrived;
        (self.random.usize(..3) > 0).then_some(())?;
        self.call_again(end);
        // A keep-alive tells an end that was cut off unawares.
        if self.random.usize(..100) == 0
            && self
                .lane(end)
                .is_some_and(|lane| lane.up && !lane.is_connected && lane.fault.is_none())
        {
            self.sever(end, Some(Fault::Reset));
            return None;
        }
        self.send_some(end);
        let before_cut = self.cut_at.map_or(usize::MAX, |at| at - self.carried);
        let arriving = self.some(on_its_way).min(before_cut);
        self.carried += arriving;
        events.extend(self.finish_copy(end));
        let lane = self.lane(end).filter(|lane| !lane.is_redialling)?;
        if lane.peer.is_some() && !std::mem::replace(&mut lane.up, true) {
            events.push_back(Event::Up(end.1));
        }
        lane.arrived += arriving;
        if lane.arrived > 0 {
            events.push_back(Event::Readable(end.1));
        }
        if let Some(fault) = lane.fault.filter(|_| on_its_way == 0) {
            lane.reported = true;
            lane.copies.clear();
            events.push_back(Event::Down(end.1, fault));
        }
        if arriving == before_cut && arriving < on_its_way {
            self.cut_at = None;
            self.reset(end);
        }
        Some(())
    }
}
