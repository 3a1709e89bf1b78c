//! The simulated network as one host's engine sees it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Weak;
use std::time::{Duration, Instant};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;

use super::World;
use super::state::Link;
use crate::in_place::{FrameSink, Runs, Stream};
use crate::{
    Direction, Events, Fault, Header, LinkId, Links, Mark, Offer, Peer, Readiness, Transport,
};

/// How far the clock moves each time that a waiting call looks.
const LOOK: Duration = Duration::from_millis(100);

/// One host's transport.
pub struct Simulated {
    world: World,
    host: usize,
}

impl Simulated {
    pub(super) fn new(world: World, host: usize) -> Self {
        Self { world, host }
    }

    /// Takes a frame whole, or on a whim declines it.
    fn write_whole(&self, link: LinkId, header: Option<&Header>, payload: Source<'_>) -> bool {
        let mut state = self.world.state();
        state.random.usize(..4) > 0
            && state.write((self.host, link), header, &[payload], true).is_some()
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

    fn flush(&mut self) {
        let mut state = self.world.state();
        (0..state.hosts[self.host].links.len() as LinkId)
            .for_each(|link| state.send_some((self.host, link)));
    }

    fn taken(&mut self, link: LinkId) -> Mark {
        self.world.state().link((self.host, link)).map_or(0, |link| link.taken)
    }

    fn departed(&mut self, link: LinkId) -> Mark {
        let departed = |link: &mut Link| link.taken.wrapping_sub(link.output.len() as Mark);
        self.world.state().link((self.host, link)).map_or(0, departed)
    }

    fn poll(&mut self, events: &mut Events) {
        let mut state = self.world.state();
        assert!(!std::mem::take(&mut state.hosts[self.host].panics), "the transport was sabotaged");
        for link in 0..state.hosts[self.host].links.len() as LinkId {
            state.poll((self.host, link), events);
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
        assert!(
            state.link((self.host, link))?.offers.insert(token, Some((*buffer, way))).is_none()
        );
        Offer::new(&token.to_le_bytes())
    }

    fn withdraw(&mut self, link: LinkId, token: u32) {
        let mut state = self.world.state();
        assert!(
            state.link((self.host, link)).is_some_and(|link| link.offers.remove(&token).is_some())
        );
    }

    fn revoke(&mut self, link: LinkId) -> bool {
        let mut state = self.world.state();
        let can = state.limits.delivers_at_once;
        let link = state.link((self.host, link)).filter(|_| can);
        link.map(|link| link.offers.values_mut().for_each(|offer| *offer = None)).is_some()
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
        link.copies.push_back((token, *local, u32::from_le_bytes(offer), way));
        true
    }

    fn cancel(&mut self, link: LinkId, token: u32) {
        if let Some(link) = self.world.state().link((self.host, link)) {
            link.copies.retain(|copy| copy.0 != token);
        }
    }

    fn close(&mut self, link: LinkId) {
        self.world.state().reset((self.host, link));
        self.release(link);
    }

    fn is_drained(&mut self) -> bool {
        let state = self.world.state();
        let mut links = state.hosts[self.host].links.iter().flatten();
        links.all(|link| link.output.is_empty() || link.fault.is_some())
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
    fn poll_ready(&mut self) -> Readiness {
        let mut state = self.world.state();
        let link = state.random.u32(..8);
        drop(state);
        self.upcoming(link).map_or(Readiness::Unsure, |kind| Readiness::ready(link, kind))
    }

    fn upcoming(&mut self, link: LinkId) -> Option<u8> {
        let mut state = self.world.state();
        let link = state.link((self.host, link)).filter(|link| link.up && link.arrived > 0)?;
        link.input.front().copied()
    }

    fn read_in_place_with<S: FrameSink>(&mut self, link: LinkId, sink: S) -> S::Outcome {
        let mut state = self.world.state();
        state.link((self.host, link)).map(|link| sink.run(Stream(link))).unwrap_or_default()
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
        assert!(self.world.state().limits.delivers_at_once);
        let mut room = [0; 32];
        fill(room.as_mut_slice().into());
        self.write_whole(link, Some(header), room[..header.len as usize].into())
    }

    fn start_whole(&mut self, link: LinkId, header: &Header, payload: Source<'_>) -> bool {
        let can = self.world.state().limits.delivers_at_once;
        can && self.write_whole(link, Some(header), payload)
    }

    fn start_frame(&mut self, link: LinkId, frame: Source<'_>, _: bool) -> bool {
        self.write_whole(link, None, frame)
    }

    fn redial(&mut self, link: LinkId, fault: Fault) -> bool {
        fault != Fault::ProtocolViolation && self.world.state().redial((self.host, link))
    }

    fn release(&mut self, link: LinkId) {
        let mut state = self.world.state();
        state.hang_up((self.host, link));
        assert!(state.hosts[self.host].links[link as usize].take().is_some());
    }

    fn dial(&mut self, name: &Name) -> io::Result<LinkId> {
        Ok(self.world.state().dial(self.host, name))
    }

    fn peer(&self, link: LinkId) -> Option<Peer> {
        self.world.state().link((self.host, link))?.peer.clone()
    }

    fn wake_peer(&mut self, _: LinkId) {}

    fn force_poll(&mut self) {
        let state = self.world.state();
        let hosts = if state.waiting == Some(self.host) { state.hosts.len() } else { 0 };
        let others: Vec<_> =
            (0..hosts).filter(|&host| host != self.host && state.hosts[host].alive).collect();
        drop(state);
        others.into_iter().for_each(|host| self.world.run_service(host, LOOK));
    }

    fn remind(&mut self) {}

    fn now(&self) -> Instant {
        self.world.state().now
    }

    fn schedule_callback(&mut self, _: Instant) {}

    fn set_watched(&self, _: bool) {}

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn enable(&mut self, client: Weak<dyn Client>, _: bool) -> io::Result<()> {
        self.world.state().hosts[self.host].client = Some(client);
        Ok(())
    }

    fn on_callback(&mut self) -> Option<Duration> {
        None
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.world.kill(self.host);
        self.world.state().hosts[self.host].links.clear();
    }
}
