//! Lanes over TCP. System calls are nearly the whole cost, so the aim is to make few of them.
//!
//! The frames of a burst are gathered into one write where that has been seen to pay. Input is read a buffer at a
//! time, except that a long payload goes straight into place.

mod acker;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod gather;
mod lane;
mod polling;
pub(crate) mod socket;
mod stage;
mod stock;

use std::sync::Arc;
use std::time::{Duration, Instant};

use lane::Lane;
use rustix::event::epoll::EventFlags;
use selvedge_memory::{Source, Target};
use selvedge_protocol::frame::kind;
use selvedge_protocol::handshake::TCP;
use selvedge_protocol::stock::Translator;
use stage::Common;
pub(crate) use stock::Stock;

use crate::in_place::{FrameSink, Stream};
use crate::poller::Poller;
use crate::{
    Event, Events, Header, LaneId, LaneLimits, LaneTable, Mark, OneSided, Role, Socket, Transport,
};

/// How soon to try again with output that a socket has refused.
const RETRY: Duration = Duration::from_millis(5);

/// An endpoint's TCP lanes.
pub(crate) struct Tcp {
    lanes: LaneTable<Lane>,
    /// For those that lead to stock libfabric.
    translators: LaneTable<Translator>,
    /// How many lanes there are.
    pub count: u32,
    common: Common,
    /// Lanes that are read without asking epoll first, each with when it last had input.
    hot: Vec<(LaneId, u64)>,
    /// The ends of this endpoint's lane to itself, and whether one has been written since they were read.
    own: Vec<LaneId>,
    wrote_to_itself: bool,
    /// Lanes with gathered output.
    unflushed: Vec<LaneId>,
    /// Lanes with bytes whose leaving the engine waits for.
    departing: Vec<LaneId>,
    /// Lanes whose output may be unacknowledged, and when to look at them next.
    timed: Vec<LaneId>,
    due: Option<Instant>,
    /// When epoll was last asked, and when it last had news that no hot lane accounts for.
    pub asked: u64,
    news: u64,
    /// When it was last armed. For a while after that, hot lanes stay in the epoll set.
    armed: Option<u64>,
    /// Goes up with input from other lanes while no more can be hot, and down with that from hot ones.
    crowding: u8,
    /// So much comes from others that epoll is asked at every poll, and hot lanes are left to it too.
    is_crowded: bool,
    peer_timeout: Duration,
    poller: Arc<Poller>,
}

impl Tcp {
    pub fn new(poller: Arc<Poller>, peer_timeout: Duration, shares_fate: bool) -> Self {
        Self {
            lanes: LaneTable::default(),
            translators: LaneTable::default(),
            count: 0,
            common: Common::new(shares_fate),
            hot: Vec::with_capacity(8),
            own: Vec::new(),
            wrote_to_itself: false,
            unflushed: Vec::with_capacity(8),
            departing: Vec::with_capacity(8),
            timed: Vec::with_capacity(8),
            due: None,
            asked: 0,
            news: 0,
            armed: None,
            crowding: 0,
            is_crowded: false,
            peer_timeout,
            poller,
        }
    }

    #[inline(always)]
    fn write<R>(
        &mut self,
        id: LaneId,
        write: impl FnOnce(&mut Lane, &mut Common) -> R,
    ) -> Option<R> {
        let lane = self.lanes.get_mut(id)?;
        let result = write(lane, &mut self.common);
        let is_unlisted = !lane.listed.timed || lane.has_output() && !lane.listed.unflushed;
        if lane.blocked || lane.is_corked || is_unlisted || lane.is_own {
            self.after_write(id);
        }
        Some(result)
    }
}

impl OneSided for Tcp {
    fn revoke(&mut self, _: LaneId) -> bool {
        true
    }
}

impl Transport for Tcp {
    fn attach(&mut self, id: LaneId, socket: &Socket, _: Role, is_own: bool) {
        let mut lane = Lane::new(socket.descriptor.clone(), is_own);
        lane.has_spare = socket.has_spare;
        self.lanes.insert(id, lane);
        self.own.extend(is_own.then_some(id));
        self.count += 1;
    }

    fn limits(&self, _: LaneId) -> LaneLimits {
        LaneLimits {
            name: TCP,
            eager_limit: 1 << 20,
            eager_if_room: 0,
            direct_from: usize::MAX,
            delivers_at_once: false,
            copies_in_order: false,
            needs_grants: false,
            is_stock: false,
        }
    }

    #[inline]
    fn start(&mut self, id: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        if self.common.shares_fate && kind::is_message(header.kind) {
            self.note_awaited(id);
        }
        self.write(id, |lane, common| lane.start(common, header, payload))?
    }

    #[inline]
    fn note_awaited(&mut self, id: LaneId) {
        self.lanes.get_mut(id).into_iter().for_each(|lane| lane.is_next_awaited = true);
    }

    fn resume(&mut self, id: LaneId, payload: &[Source<'_>]) -> usize {
        self.write(id, |lane, common| lane.resume(common, payload)).unwrap_or(0)
    }

    #[inline]
    fn flush(&mut self) {
        self.common.epoch = self.common.epoch.wrapping_add(1);
        if !self.unflushed.is_empty() {
            while let Some(id) = self.unflushed.pop() {
                self.write(id, |lane, common| {
                    lane.listed.unflushed = false;
                    lane.end_burst(common);
                });
            }
            self.poller.note_flush();
        }
    }

    #[inline]
    fn taken(&mut self, id: LaneId) -> Mark {
        self.lanes.get(id).map_or(0, Lane::taken)
    }

    #[inline(never)]
    fn departed(&mut self, id: LaneId) -> Mark {
        let Some(lane) = self.lanes.get_mut(id) else { return 0 };
        let departed = lane.departed(&self.common);
        if departed != lane.taken() && !std::mem::replace(&mut lane.listed.departing, true) {
            self.departing.push(id);
        }
        departed
    }

    #[inline]
    fn poll(&mut self, events: &mut Events) {
        self.read_hot_lanes(events);
    }

    #[inline]
    fn header(&mut self, id: LaneId) -> Option<Header> {
        self.lanes.get_mut(id)?.header(&mut self.common)
    }

    #[inline]
    fn read(&mut self, id: LaneId, target: Target<'_>) -> usize {
        self.lanes.get_mut(id).map_or(0, |lane| lane.read(&mut self.common, target))
    }

    #[inline]
    fn finish(&mut self, id: LaneId, events: &mut Events) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.finish(&mut self.common);
        if let Some(fault) = lane.fault {
            events.push_back(Event::Down(id, fault));
        }
    }

    fn close(&mut self, id: LaneId) {
        let Some(mut lane) = self.lanes.remove(id) else { return };
        lane.close(&mut self.common);
        self.translators.remove(id);
        self.count -= 1;
        self.hot.retain(|&(other, _)| other != id);
        for list in [&mut self.own, &mut self.unflushed, &mut self.departing, &mut self.timed] {
            list.retain(|&other| other != id);
        }
    }

    fn is_drained(&mut self) -> bool {
        self.timed.iter().all(|&id| self.lanes.get(id).is_none_or(Lane::is_drained))
    }

    fn arm(&mut self) -> bool {
        self.watch_departures();
        self.watch_hot_lanes();
        !self.hot.iter().any(|&(id, _)| self.lanes.get(id).is_some_and(Lane::has_input))
    }

    fn on_socket(&mut self, id: LaneId, flags: EventFlags, events: &mut Events) -> bool {
        self.on_epoll(id, flags, events);
        true
    }

    fn sweep(&mut self, is_forced: bool, events: &mut Events) {
        if is_forced {
            self.read_own_lanes(events);
            self.run_timer(events);
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        let is_stuck =
            self.timed.iter().any(|&id| self.lanes.get(id).is_some_and(Lane::has_output));
        is_stuck.then(|| Instant::now() + RETRY).into_iter().chain(self.due).min()
    }

    #[inline(always)]
    fn arrived(&mut self, id: LaneId, passed: usize) -> Source<'_> {
        self.lanes.get_mut(id).map_or(Source::EMPTY, |lane| lane.arrived(passed))
    }

    #[inline(always)]
    fn read_in_place_with<S: FrameSink>(&mut self, id: LaneId, sink: S) -> S::Outcome {
        let Some(lane) = self.lanes.get_mut(id) else { return S::Outcome::default() };
        sink.run(Stream(lane))
    }

    fn preview(&mut self, id: LaneId) -> Option<Header> {
        let lane = self.lanes.get_mut(id)?;
        (lane.fault.is_none() && !lane.is_own && lane.listed.hot).then_some(())?;
        Some(Header::decode(&lane.arrived(0).first()?))
    }

    #[inline]
    fn start_whole(&mut self, id: LaneId, header: &Header, payload: Source<'_>) -> bool {
        payload.len() < lane::IN_PLACE && self.start(id, header, &[payload]).is_some()
    }

    #[inline]
    fn start_frame(&mut self, id: LaneId, frame: Source<'_>, is_awaited: bool) -> Option<Mark> {
        let is_message = || frame.first().is_some_and(|[kind]| kind::is_message(kind));
        let is_awaited = is_awaited || self.common.shares_fate && is_message();
        self.write(id, |lane, common| {
            lane.is_next_awaited = is_awaited;
            lane.start_frame(common, frame).then(|| lane.taken())
        })?
    }
}
