//! A network inside one thread, whose every delay, refusal and failure comes from a seed.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use fastrand::Rng;
use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;

use crate::skim::{Runs, Skimmer, Stream};
use crate::{
    Direction, Event, Events, Fault, Glance, Header, LinkId, Links, Offer, Outcome, Peer, Traits,
    Transport,
};

/// A host, and one of its links.
type End = (usize, LinkId);

#[derive(Default)]
struct Link {
    other: Option<End>,
    peer: Option<Peer>,
    up: bool,
    /// It goes down once what has arrived has been read.
    fault: Option<Fault>,
    reported: bool,
    /// Bytes on their way to this end, of which the first `arrived` can be read.
    input: VecDeque<u8>,
    arrived: usize,
    offers: BTreeMap<u32, (Buffer, Direction)>,
    copies: Vec<(u32, Buffer, u32, Direction)>,
}

struct Host {
    name: Name,
    alive: bool,
    links: Vec<Option<Link>>,
}

struct State {
    random: Rng,
    hosts: Vec<Host>,
    traits: Traits,
    capacity: usize,
}

/// Every host and link.
#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

/// One host's transport.
pub struct Simulated {
    world: World,
    host: usize,
}

impl State {
    fn link(&mut self, (host, link): End) -> Option<&mut Link> {
        self.hosts[host].links.get_mut(link as usize)?.as_mut()
    }

    fn add_link(&mut self, host: usize) -> LinkId {
        let links = &mut self.hosts[host].links;
        let id = links.iter().position(Option::is_none).unwrap_or_else(|| {
            links.push(None);
            links.len() - 1
        });
        links[id] = Some(Link::default());
        id as LinkId
    }

    fn join(&mut self, end: End, other: End) {
        let (name, traits) = (self.hosts[other.0].name.clone(), self.traits);
        if let Some(link) = self.link(end) {
            (link.other, link.peer) =
                (Some(other), Some(Peer { name, instance: other.0 as u64, traits }));
        }
    }

    /// Parts the two ends. With `abruptly`, what has not arrived never will.
    fn part(&mut self, end: End, abruptly: bool) {
        let other = self.link(end).and_then(|link| link.other);
        for end in other.into_iter().chain([end]) {
            let Some(link) = self.link(end) else { continue };
            (link.other, link.fault) = (None, link.fault.or(Some(Fault::Closed)));
            if abruptly {
                link.input.truncate(link.arrived);
            }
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

    fn write(
        &mut self,
        end: End,
        header: Option<&Header>,
        payload: &[Source<'_>],
        whole: bool,
    ) -> Option<usize> {
        let other = self.link(end).filter(|link| link.up)?.other?;
        let room = self.capacity.checked_sub(self.link(other)?.input.len() + Header::LEN)?;
        let all = payload.iter().map(|source| source.len()).sum();
        let len = if whole { all } else { self.some(all).min(room) };
        let mut bytes = vec![0; len];
        Target::from(&mut bytes[..]).gather(payload);
        let input = &mut self.link(other)?.input;
        input.extend(header.iter().flat_map(|header| header.encode()));
        input.extend(&bytes);
        Some(len)
    }

    fn finish_copy(&mut self, end: End) -> Option<Event> {
        let link = self.link(end)?;
        let ((token, local, offer, direction), other) = (link.copies.pop()?, link.other);
        let offered = other.and_then(|other| self.link(other)?.offers.get(&offer).copied());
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
}

impl World {
    /// The seed also picks the links' capacity and traits.
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let traits = Traits {
            name: "simulated",
            eager_limit: 4096 << random.usize(..9),
            direct_from: [1000, 32 << 10, usize::MAX][random.usize(..3)],
            delivers_at_once: false,
        };
        let capacity = 2048 << random.usize(..10);
        Self(Arc::new(Mutex::new(State { random, hosts: Vec::new(), traits, capacity })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a host. Hosts are numbered in the order in which they start.
    pub fn host(&self, name: Name) -> Simulated {
        let mut state = self.state();
        state.hosts.push(Host { name, alive: true, links: Vec::new() });
        Simulated { world: self.clone(), host: state.hosts.len() - 1 }
    }

    /// Breaks all of a host's links.
    pub fn disconnect(&self, host: usize) {
        let mut state = self.state();
        (0..state.hosts[host].links.len() as LinkId)
            .for_each(|link| state.part((host, link), true));
    }

    /// Breaks all of a host's links, and lets it make no more.
    pub fn kill(&self, host: usize) {
        self.disconnect(host);
        self.state().hosts[host].alive = false;
    }

    /// Puts bytes on every link into `host`, as if its peers had sent them.
    pub fn forge(&self, host: usize, bytes: &[u8]) {
        self.state().hosts[host]
            .links
            .iter_mut()
            .flatten()
            .for_each(|link| link.input.extend(bytes));
    }

    /// Whether no byte, copy or failure is on its way.
    pub fn is_quiet(&self) -> bool {
        let is_quiet = |link: &Link| {
            link.up && link.input.is_empty() && link.copies.is_empty() && link.fault.is_none()
        };
        let state = self.state();
        state
            .hosts
            .iter()
            .filter(|host| host.alive)
            .flat_map(|host| &host.links)
            .flatten()
            .all(is_quiet)
    }
}

impl Links for Simulated {
    fn start(&mut self, link: LinkId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        assert_eq!(payload.iter().map(|source| source.len()).sum::<usize>(), header.len as usize);
        self.world.state().write((self.host, link), Some(header), payload, false)
    }

    fn resume(&mut self, link: LinkId, payload: &[Source<'_>]) -> usize {
        self.world.state().write((self.host, link), None, payload, false).unwrap_or(0)
    }

    fn flush(&mut self) {}

    fn poll(&mut self, events: &mut Events) {
        let mut state = self.world.state();
        for id in 0..state.hosts[self.host].links.len() as LinkId {
            let end = (self.host, id);
            let Some(link) = state.link(end).filter(|link| !link.reported) else { continue };
            let on_its_way = link.input.len() - link.arrived;
            if state.random.usize(..3) == 0 {
                continue;
            }
            let arriving = state.some(on_its_way);
            events.extend(state.finish_copy(end));
            let Some(link) = state.link(end) else { continue };
            if link.peer.is_some() && !std::mem::replace(&mut link.up, true) {
                events.push_back(Event::Up(id));
            }
            link.arrived += arriving;
            if link.arrived > 0 {
                events.push_back(Event::Readable(id));
            }
            if let Some(fault) = link.fault.filter(|_| on_its_way == 0) {
                link.reported = true;
                events.push_back(Event::Down(id, fault));
            }
        }
    }

    fn header(&mut self, link: LinkId) -> Option<Header> {
        self.world.state().link((self.host, link)).filter(|link| link.arrived >= Header::LEN)?;
        let mut bytes = [0; Header::LEN];
        self.read(link, (&mut bytes[..]).into());
        Some(Header::decode(&bytes))
    }

    fn read(&mut self, link: LinkId, target: Target<'_>) -> usize {
        let mut state = self.world.state();
        let Some(link) = state.link((self.host, link)) else { return 0 };
        let (front, back) = link.input.as_slices();
        let count = target.take(link.arrived).gather(&[front.into(), back.into()]);
        link.input.drain(..count);
        link.arrived -= count;
        count
    }

    fn finish(&mut self, _: LinkId, _: &mut Events) {}

    fn offer(
        &mut self,
        link: LinkId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let mut state = self.world.state();
        assert!(state.link((self.host, link))?.offers.insert(token, (*buffer, way)).is_none());
        Offer::new(&token.to_le_bytes())
    }

    fn withdraw(&mut self, link: LinkId, token: u32) {
        let mut state = self.world.state();
        assert!(
            state.link((self.host, link)).is_some_and(|link| link.offers.remove(&token).is_some())
        );
    }

    fn copy(
        &mut self,
        link: LinkId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let mut state = self.world.state();
        let (Some(link), Ok(offer)) = (state.link((self.host, link)), offer.try_into()) else {
            return false;
        };
        link.copies.push((token, *local, u32::from_le_bytes(offer), way));
        true
    }

    fn cancel(&mut self, link: LinkId, token: u32) {
        if let Some(link) = self.world.state().link((self.host, link)) {
            link.copies.retain(|copy| copy.0 != token);
        }
    }

    fn close(&mut self, link: LinkId) {
        let mut state = self.world.state();
        state.part((self.host, link), false);
        assert!(state.hosts[self.host].links[link as usize].take().is_some());
    }

    fn is_drained(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        false
    }
}

impl Runs for &mut Link {
    fn arrived(&mut self, passed: usize) -> Source<'_> {
        self.input.drain(..passed);
        self.arrived -= passed;
        self.input.make_contiguous()[..self.arrived].into()
    }
}

impl Transport for Simulated {
    fn glance(&mut self) -> Glance {
        let mut state = self.world.state();
        let link = state.random.u32(..8);
        drop(state);
        self.upcoming(link).map_or(Glance::Unsure, |kind| Glance::ready(link, kind))
    }

    fn upcoming(&mut self, link: LinkId) -> Option<u8> {
        let mut state = self.world.state();
        let link = state.link((self.host, link)).filter(|link| link.up && link.arrived > 0)?;
        link.input.front().copied()
    }

    fn skim_with<S: Skimmer>(&mut self, link: LinkId, skimmer: S) -> S::Outcome {
        let mut state = self.world.state();
        state.link((self.host, link)).map(|link| skimmer.run(Stream(link))).unwrap_or_default()
    }

    fn keeps_input(&self, _: LinkId) -> bool {
        false
    }

    fn await_room(&mut self, _: LinkId) -> bool {
        self.world.state().random.bool()
    }

    fn start_short(
        &mut self,
        link: LinkId,
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        let (mut state, mut room) = (self.world.state(), [0; 32]);
        fill(room.as_mut_slice().into());
        let payload = room[..header.len as usize].into();
        state.random.bool()
            && state.write((self.host, link), Some(header), &[payload], true).is_some()
    }

    fn start_whole(&mut self, link: LinkId, header: &Header, payload: Source<'_>) -> bool {
        let mut state = self.world.state();
        state.random.bool()
            && state.write((self.host, link), Some(header), &[payload], true).is_some()
    }

    fn dial(&mut self, name: &Name) -> io::Result<LinkId> {
        let mut state = self.world.state();
        let end = (self.host, state.add_link(self.host));
        let listener = state.hosts.iter().position(|host| host.alive && host.name == *name);
        if let Some(host) = listener.filter(|_| state.hosts[self.host].alive) {
            let other = (host, state.add_link(host));
            state.join(end, other);
            state.join(other, end);
        } else if let Some(link) = state.link(end) {
            link.fault = Some(Fault::Unreachable);
        }
        Ok(end.1)
    }

    fn peer(&self, link: LinkId) -> Option<Peer> {
        self.world.state().link((self.host, link))?.peer.clone()
    }

    fn knock(&mut self, _: LinkId) {}

    fn stir(&mut self) {}

    fn remind(&mut self) {}

    fn set_watched(&self, _: bool) {}

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn enable(&mut self, _: Weak<dyn Client>, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn visited(&mut self) -> Option<Duration> {
        None
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.world.kill(self.host);
        self.world.state().hosts[self.host].links.clear();
    }
}
