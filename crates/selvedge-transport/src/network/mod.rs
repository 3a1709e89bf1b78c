//! The transport that real endpoints use: every kind of lane behind one set of numbers.
//!
//! To reach a peer it tries the Unix socket named after the peer's address, then TCP. One
//! [`handshake`] runs on either, and turns it into a lane of the best kind that both ends have.

mod frames;
mod handshake;
mod listener;
mod poll_ready;
mod polling;
mod sockets;
mod timers;
mod unix;
mod wire;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Weak;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_memory::{Source, Target};
use selvedge_process::Descriptor;
use selvedge_process::cold_path;
use selvedge_process::service::{Client, Registration};
use selvedge_protocol::Name;

use crate::in_place::{FrameSink, Runs, Stream};
use crate::shm::{self, Shm};
use crate::tcp::{self, Tcp};
use crate::{
    Carrier, Event, Events, Fault, Header, LaneId, Lanes, Mark, PeerInfo, Readiness, Transport,
};
use handshake::{DialQueue, Handshake, Session};
use listener::Listeners;
use polling::PollSchedule;

/// How an endpoint meets its peers.
pub struct Settings {
    /// Where to listen. Port 0 takes any free port.
    pub name: Name,
    /// False for an endpoint whose one lane comes from [`Network::adopt`].
    pub listen: bool,
    /// The ports to choose from when the name has none.
    pub ports: Option<std::ops::RangeInclusive<u16>>,
    /// Whether peers on this host are reached through shared memory.
    pub shm: bool,
    /// Whether frames may go by TCP. Carriers meet over TCP even if not.
    pub tcp: bool,
    /// What to prefer to TCP, best first.
    pub carriers: Vec<Box<dyn Carrier>>,
    /// What a peer must prove that it has. It may be empty.
    pub key: Vec<u8>,
    /// How long a peer's host may be silent before it counts as gone.
    pub peer_timeout: Duration,
}

/// Shared memory, TCP and carriers, for one endpoint.
pub struct Network {
    slots: Vec<Slot>,
    shm: Option<Shm>,
    /// Shared-memory lanes whose rings are polled.
    hot_rings: Vec<LaneId>,
    schedule: PollSchedule,
    tcp: Tcp,
    /// TCP lanes that are read without asking epoll first, each with when it last had input.
    hot_sockets: Vec<(LaneId, u64)>,
    /// The ends of this endpoint's TCP lane to itself.
    own_sockets: Vec<LaneId>,
    /// TCP lanes with gathered output.
    unflushed: Vec<LaneId>,
    /// TCP lanes with bytes whose leaving the engine waits for.
    departing: Vec<LaneId>,
    /// TCP lanes whose output may be unacknowledged, and when to look at them next.
    lane_timer: (Vec<LaneId>, Option<Instant>),
    carriers: Vec<Box<dyn Carrier>>,
    /// Lanes in the handshake.
    handshakes: Vec<LaneId>,
    dial_queue: DialQueue,
    /// By lane, once it is up.
    peers: Vec<Option<PeerInfo>>,
    /// By lane, for those that can resume. It outlives their connections.
    sessions: Vec<Option<Box<Session>>>,
    free: Vec<LaneId>,
    scratch: Vec<LaneId>,
    /// Events found outside a poll.
    early: Vec<Event>,
    listeners: Listeners,
    /// The last [`Lanes::wake_peer`], kept open so that it has time to connect.
    wake_socket: Option<Descriptor>,
    epoll: Descriptor,
    /// Present once the endpoint is enabled.
    registration: Option<Registration>,
    /// A callback has been asked for, for a reason that a flush does not remove.
    reminded: bool,
    /// The service thread knows to come by then.
    expected: Option<Instant>,
    may_sleep: bool,
    instance: u64,
    settings: Settings,
}

#[repr(u8)]
enum Slot {
    Shm(Box<shm::Lane>),
    Tcp(Box<tcp::Lane>),
    Carried {
        carrier: usize,
        socket: Option<Descriptor>,
    },
    Handshake(Box<Handshake>),
    /// A TCP lane that is not closed yet, with the mark of what had left.
    Down(Mark),
    /// Free, or down and not closed yet.
    Empty,
}

/// What epoll reports besides lanes.
const LISTENER: u64 = 1 << 32;
const CARRIER: u64 = 2 << 32;

impl Network {
    /// Takes the name and starts to listen. No peer is answered before [`Lanes::enable`].
    pub fn open(mut settings: Settings) -> io::Result<Self> {
        let listeners = Listeners::bind(&mut settings)?;
        Ok(Self {
            slots: Vec::new(),
            shm: settings.shm.then(Shm::new).transpose()?,
            hot_rings: Vec::with_capacity(8),
            schedule: PollSchedule::default(),
            tcp: Tcp::default(),
            hot_sockets: Vec::with_capacity(8),
            own_sockets: Vec::new(),
            unflushed: Vec::with_capacity(8),
            departing: Vec::with_capacity(8),
            lane_timer: (Vec::with_capacity(8), None),
            carriers: std::mem::take(&mut settings.carriers),
            handshakes: Vec::new(),
            dial_queue: DialQueue::default(),
            peers: Vec::new(),
            sessions: Vec::new(),
            free: Vec::new(),
            scratch: Vec::with_capacity(8),
            early: Vec::new(),
            listeners,
            wake_socket: None,
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            registration: None,
            reminded: false,
            expected: None,
            may_sleep: false,
            instance: u64::from_ne_bytes(selvedge_process::random()?),
            settings,
        })
    }

    /// Where peers reach this endpoint, with the port that it got.
    pub fn name(&self) -> &Name {
        &self.settings.name
    }

    /// Listens at another name. It is for use before [`Lanes::enable`].
    pub fn rename(&mut self, name: Name) -> io::Result<()> {
        if name != self.settings.name {
            let before = std::mem::replace(&mut self.settings.name, name);
            self.listeners =
                Listeners::bind(&mut self.settings).inspect_err(|_| self.settings.name = before)?;
        }
        Ok(())
    }

    fn new_slot(&mut self) -> LaneId {
        self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::Empty);
            self.peers.push(None);
            self.sessions.push(None);
            self.slots.len() as LaneId - 1
        })
    }

    fn watch(&self, lane: LaneId, socket: impl AsFd, flags: EventFlags) -> io::Result<()> {
        let token = EventData::new_u64(lane.into());
        epoll::modify(&self.epoll, &socket, token, flags)
            .or_else(|_| epoll::add(&self.epoll, &socket, token, flags))?;
        Ok(())
    }

    /// Closing is not enough: a child that has not run its fork handler yet keeps the socket alive.
    fn unwatch(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, &socket);
        if let Some(registration) = &self.registration {
            registration.unwatch(socket);
        }
    }

    /// Lets go of everything that a lane holds but its number.
    fn vacate(&mut self, lane: LaneId) {
        let Some(slot) = self.slots.get_mut(lane as usize) else { return };
        if self.sessions[lane as usize].is_some() {
            match slot {
                Slot::Tcp(stream) => tcp::socket::reset_on_close(&stream.socket),
                Slot::Carried { socket: Some(socket), .. } => tcp::socket::reset_on_close(socket),
                _ => {}
            }
        }
        match std::mem::replace(slot, Slot::Empty) {
            Slot::Shm(mut ring) => {
                if let Some(shm) = &mut self.shm {
                    ring.close(shm, lane);
                }
                self.hot_rings.retain(|&hot| hot != lane);
                self.unwatch(&ring.socket);
            }
            Slot::Tcp(mut stream) => {
                stream.close(&mut self.tcp);
                self.hot_sockets.retain(|&(hot, _)| hot != lane);
                self.own_sockets.retain(|&other| other != lane);
                self.unflushed.retain(|&other| other != lane);
                self.departing.retain(|&other| other != lane);
                self.lane_timer.0.retain(|&other| other != lane);
                self.unwatch(&stream.socket);
                self.schedule.sockets -= 1;
            }
            Slot::Carried { carrier, socket } => {
                self.carriers[carrier].close(lane);
                socket.iter().for_each(|socket| self.unwatch(socket));
                self.schedule.carried -= 1;
            }
            Slot::Handshake(mut handshake) => {
                self.hang_up(lane, &mut handshake);
                self.handshakes.retain(|&other| other != lane);
                self.dial_queue.leave(lane);
            }
            Slot::Down(_) | Slot::Empty => {}
        }
        self.peers[lane as usize] = None;
    }

    /// The engine may have nothing to do with the lane's buffers once it hears, so they go first.
    fn take_down(&mut self, lane: LaneId, mut fault: Fault, events: &mut Events) {
        match &mut self.sessions[lane as usize] {
            Some(session) => session.note(fault),
            None if fault == Fault::Reset => fault = Fault::Closed,
            None => {}
        }
        if let Some(peer) = &self.peers[lane as usize] {
            let is_routine = matches!(fault, Fault::Closed | Fault::Reset);
            let level = if is_routine { log::Level::Debug } else { log::Level::Warn };
            log::log!(level, "the {} lane to {} is down: {fault}", peer.limits.name, peer.name);
        }
        let departed = self.departed(lane);
        self.vacate(lane);
        self.slots[lane as usize] = Slot::Down(departed);
        events.push_back(Event::Down(lane, fault));
    }

    /// [`Network::take_down`], outside a poll or in the middle of one.
    fn take_down_later(&mut self, lane: LaneId, fault: Fault) {
        let mut events = Events::new();
        self.take_down(lane, fault, &mut events);
        self.early.extend(events);
        self.schedule.force_poll();
        self.note_timer(Instant::now());
    }
}

impl Lanes for Network {
    #[inline(always)]
    fn poll_ready(&mut self) -> Readiness {
        self.poll_ready_lanes()
    }

    #[inline(always)]
    fn upcoming(&mut self, lane: LaneId) -> Option<u8> {
        let run = match self.slots.get_mut(lane as usize)? {
            Slot::Shm(ring) => return ring.upcoming(),
            Slot::Tcp(stream) => stream.arrived(0),
            Slot::Carried { carrier, .. } => self.carriers[*carrier].arrived(lane, 0),
            _ => return None,
        };
        run.first().map(|[kind]| kind)
    }

    #[inline(always)]
    fn read_in_place_with<S: FrameSink>(&mut self, lane: LaneId, sink: S) -> S::Outcome {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) => sink.run(&mut **ring),
            Some(Slot::Tcp(stream)) => {
                cold_path();
                sink.run(Stream(&mut **stream))
            }
            Some(Slot::Carried { carrier, .. }) => {
                cold_path();
                sink.run(Stream((&mut *self.carriers[*carrier], lane)))
            }
            _ => S::Outcome::default(),
        }
    }

    #[inline]
    fn keeps_input(&self, lane: LaneId) -> bool {
        matches!(self.slots.get(lane as usize), Some(Slot::Shm(_)))
    }

    fn can_leave_input(&self, lane: LaneId) -> bool {
        match self.slots.get(lane as usize) {
            Some(Slot::Tcp(stream)) => {
                stream.fault.is_none()
                    && !self.own_sockets.contains(&lane)
                    && self.hot_sockets.iter().any(|&(hot, _)| hot == lane)
            }
            _ => self.keeps_input(lane),
        }
    }

    fn await_room(&mut self, lane: LaneId) -> bool {
        let Some(Slot::Shm(ring)) = self.slots.get_mut(lane as usize) else { return false };
        ring.await_room()
    }

    #[inline(always)]
    fn start_short(
        &mut self,
        lane: LaneId,
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        let Some(Slot::Shm(ring)) = self.slots.get_mut(lane as usize) else { return false };
        ring.start_short(header, fill)
    }

    #[inline(always)]
    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, is_awaited: bool) -> bool {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Carried { carrier, .. }) => self
                .carriers
                .get_mut(*carrier)
                .is_some_and(|carrier| carrier.send_short(lane, frame, is_awaited)),
            _ => self
                .write_to_stream(lane, |stream, tcp| stream.start_frame(tcp, frame))
                .unwrap_or(false),
        }
    }

    fn redial(&mut self, lane: LaneId, fault: Fault) -> bool {
        self.begin_resuming(lane, fault)
    }

    fn release(&mut self, lane: LaneId) {
        self.sessions[lane as usize] = None;
        self.close(lane);
    }

    #[inline(always)]
    fn start_whole(&mut self, lane: LaneId, header: &Header, payload: Source<'_>) -> bool {
        match (self.slots.get_mut(lane as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.start_piece(shm, header, payload),
            _ => false,
        }
    }

    fn dial(&mut self, name: &Name) -> io::Result<LaneId> {
        self.begin_dial(name)
    }

    fn peer(&self, lane: LaneId) -> Option<PeerInfo> {
        self.peers.get(lane as usize)?.clone()
    }

    /// Connecting to its listener is enough. The peer then finds that the caller has gone.
    fn wake_peer(&mut self, lane: LaneId) {
        self.wake_socket =
            match (&self.slots[lane as usize], &self.peer(lane).map(|peer| peer.name)) {
                (Slot::Shm(_), Some(name)) => self.listeners.place.connect(name).ok(),
                (_, &Some(Name::Ip(address))) => unix::socket(listener::family(address))
                    .inspect(|socket| _ = rustix::net::connect(socket, &address))
                    .ok(),
                _ => None,
            };
    }

    fn enable(&mut self, client: Weak<dyn Client>, may_sleep: bool) -> io::Result<()> {
        let registration = Registration::new(client)?;
        self.may_sleep = may_sleep;
        self.carriers.iter_mut().for_each(|carrier| carrier.enable(may_sleep));
        if let Some(shm) = &mut self.shm {
            shm.may_sleep = may_sleep;
        }
        for (index, socket) in self.listeners.sockets.iter().enumerate() {
            let token = EventData::new_u64(LISTENER | index as u64);
            epoll::add(&self.epoll, socket, token, EventFlags::IN)?;
            registration.watch(socket)?;
        }
        self.registration = Some(registration);
        Ok(())
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn set_watched(&self, watched: bool) {
        match &self.registration {
            Some(registration) if watched => drop(registration.watch(&self.epoll)),
            Some(registration) => registration.unwatch(&self.epoll),
            None => {}
        }
    }

    fn force_poll(&mut self) {
        self.schedule.force_poll();
    }

    fn remind(&mut self) {
        self.reminded = true;
        if let Some(registration) = &self.registration {
            registration.request();
        }
    }

    fn schedule_callback(&mut self, due: Instant) {
        self.note_timer(due);
    }

    fn on_callback(&mut self) -> Option<Duration> {
        self.reminded = false;
        self.expected = self.next_timer();
        Some(self.expected?.saturating_duration_since(Instant::now()))
    }
}

impl Runs for (&mut (dyn Carrier + 'static), LaneId) {
    #[inline(always)]
    fn arrived(&mut self, passed: usize) -> Source<'_> {
        self.0.arrived(self.1, passed)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // First, so that a peer which takes the end for a reset is refused at once.
        std::mem::take(&mut self.listeners.sockets).iter().for_each(|socket| self.unwatch(socket));
        self.sessions.fill_with(|| None);
        (0..self.slots.len() as LaneId).for_each(|lane| self.vacate(lane));
    }
}
