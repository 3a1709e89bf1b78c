//! The simulated network's lanes, and what happens to bytes on them.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Weak;
use std::time::Instant;

use fastrand::Rng;
use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Handshakes, Refusal};
use selvedge_protocol::rails::Rails;

use crate::stripe::Stripes;
use crate::{Direction, Event, Events, Fault, Header, LaneId, LaneLimits, Mark, Outcome, PeerInfo};

/// A host, and one of its lanes.
pub(super) type End = (usize, LaneId);

#[derive(Default)]
pub(super) struct Lane {
    /// The other end, while bytes get through. With neither it nor a fault, this end has yet to learn that.
    pub partner: Option<End>,
    /// The host that has yet to accept it.
    pub calling: Option<usize>,
    /// It carries a handshake, which may be to resume a lane, and may be trying a device.
    pub is_opening: bool,
    pub is_resuming: bool,
    pub has_device: bool,
    /// Its direct copies are the real ones of a lane with several rails, or it carries another's.
    pub is_trunk: bool,
    pub is_stripe: bool,
    pub rail: usize,
    /// Its own and its partner's.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    pub peer: Option<PeerInfo>,
    pub up: bool,
    /// It goes down once what has arrived has been read.
    pub fault: Option<Fault>,
    /// Its end has been reported, or it has been halted.
    pub reported: bool,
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
    pub fn opening(is_resuming: bool) -> Self {
        Self { is_opening: true, is_resuming, ..Self::default() }
    }

    pub fn read(&mut self, target: Target<'_>) -> usize {
        let (front, back) = self.input.as_slices();
        let count = target.take(self.arrived).gather(&[front.into(), back.into()]);
        self.input.drain(..count);
        self.arrived -= count;
        count
    }

    pub fn is_quiet(&self) -> bool {
        let is_empty = self.input.is_empty() && self.output.is_empty() && self.copies.is_empty();
        self.up && self.partner.is_some() && is_empty
    }
}

pub(super) struct Host {
    pub name: Name,
    pub alive: bool,
    pub panics: bool,
    pub client: Option<Weak<dyn Client>>,
    pub lanes: Vec<Option<Lane>>,
    /// Absent while they are being driven.
    pub handshakes: Option<Handshakes>,
    pub rails: Rails,
    pub stripes: Stripes,
    /// By lane, how many more times it will say that it has not let go.
    pub holding: BTreeMap<LaneId, u8>,
}

impl Host {
    pub fn handshakes(&mut self) -> &mut Handshakes {
        self.handshakes.as_mut().expect("not in use")
    }

    pub fn is_connecting(&self) -> bool {
        self.handshakes.iter().any(|it| !it.opening().is_empty() || it.next_deadline().is_some())
    }
}

pub(super) struct State {
    pub random: Rng,
    pub hosts: Vec<Host>,
    pub limits: LaneLimits,
    pub capacity: usize,
    /// Whether each works.
    pub rails: Vec<bool>,
    pub carried_in_stripes: usize,
    pub now: Instant,
    pub handshake_time: Instant,
    pub carried: usize,
    pub cut_at: Option<usize>,
    pub resumptions: usize,
    pub broken_handshakes: usize,
    pub refusals: Vec<Refusal>,
    /// The host that is inside a call which waits.
    pub waiting: Option<usize>,
}

impl State {
    pub fn lane(&mut self, (host, lane): End) -> Option<&mut Lane> {
        self.hosts[host].lanes.get_mut(lane as usize)?.as_mut()
    }

    fn connected(&mut self, end: End) -> Option<End> {
        self.lane(end)?.partner
    }

    /// Cuts one end off. What has not arrived never will, unless the other end closed in good order.
    pub fn sever(&mut self, end: End, fault: Option<Fault>) {
        let Some(lane) = self.lane(end) else { return };
        lane.fault = lane.fault.or(fault);
        if fault != Some(Fault::Closed) {
            lane.input.truncate(lane.arrived);
        }
        let partner = lane.partner.take().and_then(|other| self.lane(other));
        partner.into_iter().for_each(|partner| partner.partner = None);
    }

    pub fn hang_up(&mut self, end: End) {
        let ends = self.connected(end).into_iter().chain([end]);
        ends.for_each(|end| self.sever(end, Some(Fault::Closed)));
    }

    /// Often only one end is told.
    pub fn break_connection(&mut self, end: End) {
        let Some(other) = self.connected(end) else { return };
        let is_new = self.lane(end).is_some_and(|lane| lane.is_opening && !lane.is_resuming);
        let unaware = if is_new { 2 } else { self.random.usize(..4) };
        self.sever(end, (unaware != 0).then_some(Fault::Reset));
        self.sever(other, (unaware != 1).then_some(Fault::Reset));
    }

    /// Resets a connection, or returns false.
    pub fn reset(&mut self, end: End) -> bool {
        if self.connected(end).is_none() || self.limits.delivers_at_once {
            return false;
        }
        self.broken_handshakes +=
            usize::from(self.lane(end).is_some_and(|it| it.is_opening && !it.is_resuming));
        self.break_connection(end);
        true
    }

    /// Whether an end's rail has failed. The end notices now and then.
    pub fn is_cut_off(&mut self, end: End) -> bool {
        let Some((rail, is_opening)) = self.lane(end).map(|it| (it.rail, it.is_opening)) else {
            return false;
        };
        if !self.rails[rail] && self.random.usize(..40) == 0 {
            self.sever(end, Some(if is_opening { Fault::TimedOut } else { Fault::Silent }));
        }
        !self.rails[rail]
    }

    /// Memory is asked back, and now and then does not come at once.
    pub fn ask_back(&mut self, (host, lane): End) {
        if self.random.usize(..3) == 0 {
            self.hosts[host].holding.insert(lane, self.random.u8(1..4));
        }
    }

    pub fn halt(&mut self, end: End) {
        let Some(lane) = self.lane(end).filter(|lane| lane.up) else { return };
        (lane.up, lane.reported) = (false, true);
        lane.offers.values_mut().for_each(|offer| *offer = None);
        if !(std::mem::take(&mut lane.copies).is_empty() && lane.offers.is_empty()) {
            self.ask_back(end);
        }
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
        let works = self.random.usize(..8) > 0;
        let offered = other.and_then(|other| self.lane(other)?.offers.get(&offer)?.as_ref());
        let usable =
            |(remote, way): &&(Buffer, _)| *way == direction && remote.len() >= local.len();
        let Some((remote, _)) = offered.filter(usable).filter(|_| works) else {
            return Some(Event::Copied(token, Outcome::Declined));
        };
        let (from, to) =
            if direction == Direction::Pull { (remote, &local) } else { (&local, remote) };
        let mut bytes = vec![0; local.len()];
        from.read(0, (&mut bytes[..]).into());
        to.write(0, bytes[..].into());
        Some(Event::Copied(token, Outcome::Done))
    }

    /// Lets some of what is on its way to an end arrive, unless the connection breaks first.
    pub fn arrive(&mut self, end: End) -> Option<()> {
        if self.is_cut_off(end) {
            return Some(());
        }
        let keeps_alive = self.random.usize(..100) == 0;
        let lane = self.lane(end)?;
        // A keep-alive tells an end that was cut off unawares.
        if keeps_alive && (lane.partner, lane.calling, lane.fault) == (None, None, None) {
            self.sever(end, Some(Fault::Reset));
            return None;
        }
        let on_its_way = lane.input.len() - lane.arrived;
        let before_cut = self.cut_at.map_or(usize::MAX, |at| at - self.carried);
        let arriving = self.some(on_its_way).min(before_cut);
        self.carried += arriving;
        self.carried_in_stripes += arriving * usize::from(self.lane(end)?.is_stripe);
        self.lane(end)?.arrived += arriving;
        if arriving == before_cut && arriving < on_its_way {
            self.cut_at = (!self.reset(end)).then_some(self.carried + 1);
        }
        Some(())
    }

    /// Moves one lane on by a random amount.
    pub fn poll(&mut self, end: End, events: &mut Events) -> Option<()> {
        let lane = self.lane(end).filter(|lane| !lane.reported && !lane.is_opening)?;
        let last = lane.fault.filter(|_| lane.input.len() == lane.arrived);
        (self.random.usize(..3) > 0).then_some(())?;
        self.send_some(end);
        events.extend(self.finish_copy(end));
        self.arrive(end)?;
        let lane = self.lane(end)?;
        if lane.peer.is_some() && !std::mem::replace(&mut lane.up, true) {
            events.push_back(Event::Up(end.1));
        }
        if lane.arrived > 0 {
            events.push_back(Event::Readable(end.1));
        }
        let fault = last?;
        lane.reported = true;
        lane.copies.clear();
        events.push_back(Event::Down(end.1, fault));
        self.hosts[end.0].handshakes().note_fault(end.1, fault);
        Some(())
    }
}
