//! The simulated network as one host's engine sees it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Weak;
use std::time::{Duration, Instant};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;

use super::World;
use super::state::Lane;
use crate::in_place::{FrameSink, Runs, Stream};
use crate::stripe::Stripes;
use crate::{
    Direction, Events, Fault, Header, LaneId, LaneLimits, Lanes, Mark, Offer, OneSided, PeerInfo,
    Readiness, Transport,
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

    /// Runs `call` on this host's stripes, if `lane` is a trunk.
    fn on_trunk<R>(&self, lane: LaneId, call: impl FnOnce(&mut Stripes) -> R) -> Option<R> {
        let mut state = self.world.state();
        state.lane((self.host, lane))?.is_trunk.then(|| call(&mut state.hosts[self.host].stripes))
    }

    fn poll_stripes(&mut self, events: &mut Events) {
        let mut state = self.world.state();
        let (mut stripes, now) =
            (std::mem::take(&mut state.hosts[self.host].stripes), state.handshake_time);
        drop(state);
        let requests = stripes.poll(self, events, now);
        let mut state = self.world.state();
        state.hosts[self.host].stripes = stripes;
        for (stripe, fault) in requests.ended {
            state.drive(self.host, |driver| driver.take_down(stripe, fault));
        }
        for trunk in requests.bare {
            if !state.drive(self.host, |driver| driver.add_stripes(trunk)) {
                state.hosts[self.host].stripes.decline(trunk);
            }
        }
    }

    /// Takes a frame whole, or on a whim declines it.
    fn write_whole(&self, lane: LaneId, header: Option<&Header>, payload: Source<'_>) -> bool {
        let mut state = self.world.state();
        state.random.usize(..4) > 0
            && state.write((self.host, lane), header, &[payload], true).is_some()
    }
}

impl OneSided for Simulated {
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        if let Some(offer) = self.on_trunk(lane, |it| it.offer(lane, token, buffer, way)) {
            return offer;
        }
        let mut state = self.world.state();
        assert!(
            state
                .lane((self.host, lane))?
                .offers
                .insert(token, Some((keep(buffer), way)))
                .is_none()
        );
        Offer::new(&token.to_le_bytes())
    }

    fn withdraw(&mut self, lane: LaneId, token: u32) {
        if self.on_trunk(lane, |it| it.withdraw(lane, token)).is_some() {
            return;
        }
        let mut state = self.world.state();
        assert!(
            state.lane((self.host, lane)).is_some_and(|lane| lane.offers.remove(&token).is_some())
        );
    }

    fn revoke(&mut self, lane: LaneId) -> bool {
        if self.on_trunk(lane, |it| it.revoke(lane)).is_some() {
            return true;
        }
        let mut state = self.world.state();
        state.ask_back((self.host, lane));
        let can = state.limits.delivers_at_once;
        let lane = state.lane((self.host, lane)).filter(|_| can);
        lane.map(|lane| lane.offers.values_mut().for_each(|offer| *offer = None)).is_some()
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let mut state = self.world.state();
        if state.lane((self.host, lane)).is_some_and(|lane| lane.is_trunk) {
            return state.drive(self.host, |driver| driver.add_stripes(lane))
                && state.hosts[self.host].stripes.copy(lane, token, local, offer, way);
        }
        let (Some(lane), Ok(offer)) = (state.lane((self.host, lane)), offer.try_into()) else {
            return false;
        };
        lane.copies.push_back((token, keep(local), u32::from_le_bytes(offer), way));
        true
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        self.on_trunk(lane, |it| it.cancel(lane, token));
        let mut state = self.world.state();
        let copies = state.lane((self.host, lane)).map(|lane| &mut lane.copies);
        if copies.and_then(|it| it.remove(it.iter().position(|copy| copy.0 == token)?)).is_some() {
            state.ask_back((self.host, lane));
        }
    }

    fn has_let_go(&mut self, lane: LaneId) -> bool {
        let mut state = self.world.state();
        let left = state.hosts[self.host].holding.entry(lane).or_default();
        std::mem::replace(left, left.saturating_sub(1)) == 0
    }
}

impl Transport for Simulated {
    fn limits(&self, _: LaneId) -> LaneLimits {
        self.world.state().limits
    }

    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        assert_eq!(payload.iter().map(|source| source.len()).sum::<usize>(), header.len as usize);
        self.world.state().write((self.host, lane), Some(header), payload, false)
    }

    /// It may be wrong, as shared memory is when it cannot get the pages.
    fn has_room(&mut self, _: LaneId, _: usize) -> bool {
        self.world.state().random.bool()
    }

    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize {
        self.world.state().write((self.host, lane), None, payload, false).unwrap_or(0)
    }

    fn flush(&mut self) {
        let mut state = self.world.state();
        (0..state.hosts[self.host].lanes.len() as LaneId)
            .for_each(|lane| state.send_some((self.host, lane)));
    }

    fn taken(&mut self, lane: LaneId) -> Mark {
        self.world.state().lane((self.host, lane)).map_or(0, |lane| lane.taken)
    }

    fn departed(&mut self, lane: LaneId) -> Mark {
        let departed = |lane: &mut Lane| lane.taken.wrapping_sub(lane.output.len() as Mark);
        self.world.state().lane((self.host, lane)).map_or(0, departed)
    }

    fn poll(&mut self, events: &mut Events) {
        let mut state = self.world.state();
        assert!(!std::mem::take(&mut state.hosts[self.host].panics), "the transport was sabotaged");
        state.advance_handshakes(self.host);
        for lane in 0..state.hosts[self.host].lanes.len() as LaneId {
            state.poll((self.host, lane), events);
        }
        drop(state);
        self.poll_stripes(events);
    }

    fn header(&mut self, lane: LaneId) -> Option<Header> {
        self.world
            .state()
            .lane((self.host, lane))
            .filter(|it| it.up && it.arrived >= Header::LEN)?;
        let mut bytes = [0; Header::LEN];
        self.read(lane, (&mut bytes[..]).into());
        Some(Header::decode(&bytes))
    }

    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        self.world.state().lane((self.host, lane)).map_or(0, |lane| lane.read(target))
    }

    fn close(&mut self, lane: LaneId) {
        let mut state = self.world.state();
        state.drive(self.host, |driver| driver.close(lane));
        state.hosts[self.host].lanes.get_mut(lane as usize).map(Option::take);
    }

    fn is_drained(&mut self) -> bool {
        let state = self.world.state();
        let mut lanes = state.hosts[self.host].lanes.iter().flatten();
        lanes.all(|lane| lane.output.is_empty() || lane.fault.is_some() || lane.is_stripe)
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn poll_ready(&mut self) -> Readiness {
        let mut state = self.world.state();
        let lane = state.random.u32(..8);
        drop(state);
        self.upcoming(lane).map_or(Readiness::Unsure, |kind| Readiness::ready(lane, kind))
    }

    fn upcoming(&mut self, lane: LaneId) -> Option<u8> {
        let mut state = self.world.state();
        let lane =
            state.lane((self.host, lane)).filter(|it| it.up && it.arrived > 0 && !it.is_stripe)?;
        lane.input.front().copied()
    }

    fn read_in_place_with<S: FrameSink>(&mut self, lane: LaneId, sink: S) -> S::Outcome {
        let mut state = self.world.state();
        state
            .lane((self.host, lane))
            .filter(|lane| lane.up)
            .map(|lane| sink.run(Stream(lane)))
            .unwrap_or_default()
    }

    fn await_room(&mut self, _: LaneId) -> bool {
        self.world.state().random.bool()
    }

    fn start_short(
        &mut self,
        lane: LaneId,
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        assert!(self.world.state().limits.delivers_at_once);
        let mut room = [0; 32];
        fill(room.as_mut_slice().into());
        self.write_whole(lane, Some(header), room[..header.len as usize].into())
    }

    fn start_whole(&mut self, lane: LaneId, header: &Header, payload: Source<'_>) -> bool {
        let can = self.world.state().limits.delivers_at_once;
        can && self.write_whole(lane, Some(header), payload)
    }

    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, _: bool) -> Option<Mark> {
        self.write_whole(lane, None, frame).then(|| self.taken(lane))
    }
}

impl Runs for &mut Lane {
    fn arrived(&mut self, passed: usize) -> Source<'_> {
        self.input.drain(..passed);
        self.arrived -= passed;
        self.input.make_contiguous()[..self.arrived].into()
    }
}

impl Lanes for Simulated {
    fn redial(&mut self, lane: LaneId, fault: Fault) -> bool {
        self.world.state().drive(self.host, |driver| driver.redial(lane, fault))
    }

    fn halt(&mut self, lane: LaneId) {
        let mut state = self.world.state();
        state.halt((self.host, lane));
        state.hosts[self.host].stripes.close(lane);
    }

    fn halt_all(&mut self) {
        let count = self.world.state().hosts[self.host].lanes.len();
        (0..count as LaneId).for_each(|lane| self.halt(lane));
    }

    fn release(&mut self, lane: LaneId) {
        self.world.state().hosts[self.host].handshakes().end_session(lane);
        self.close(lane);
    }

    fn dial(&mut self, name: &Name) -> io::Result<LaneId> {
        let mut state = self.world.state();
        let dialled =
            state.drive(self.host, |it| it.claim_call(name).map_or_else(|| it.dial(name), Ok));
        dialled.map_err(io::Error::from_raw_os_error)
    }

    fn peer(&self, lane: LaneId) -> Option<PeerInfo> {
        self.world.state().lane((self.host, lane))?.peer.clone()
    }

    fn wake_peer(&mut self, _: LaneId) {}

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

    fn schedule_callback(&mut self, _: Duration) {}

    fn postpone_callback(&mut self, _: impl FnOnce() -> Option<Duration>) {}

    fn set_watched(&mut self, _: bool) {}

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
        self.world.state().hosts[self.host].lanes.clear();
    }
}

fn keep(buffer: &Buffer) -> Buffer {
    // SAFETY: the engine keeps the memory until it has ended the offer or the copy, which drops this.
    unsafe { buffer.duplicate() }
}
