//! How lanes come up: dialling, agreeing on a transport, settling simultaneous dials, and resuming.
//!
//! ```text
//! dialler                     acceptor
//!   Hello  ------------------->
//!          <-------------------  Hello
//!   Terms  ------------------->          proves the key; proposes a transport
//!          <-------------------  Terms   proves the key; answers the proposal
//!   Go     ------------------->          only for a transport other than shm and TCP
//! ```
//!
//! Either side may send `Refuse` instead. [`Handshakes`] is one endpoint's state. A [`Driver`] moves it
//! on at a given time, and leaves sockets and transports to a [`Host`], which may be simulated.

mod dial;
mod dial_queue;
mod host;
mod record;
mod resume;
mod steps;

use std::time::{Duration, Instant};

use dial_queue::DialQueue;
pub use host::{Channel, HandshakeError, Host};
pub use record::{Hello, Malformed, Record, Refusal, Resumption, Role, Terms, Transcript, VERSION};
use resume::Session;
use steps::Handshake;

use crate::{Fault, LaneId, Name};

/// The one transport of a local channel.
pub const SHM: &str = "shm";
/// The transport that needs nothing but the channel, and so serves when another fails.
pub const TCP: &str = "tcp";

/// Who an endpoint is.
pub struct Identity {
    /// Where it listens.
    pub name: Name,
    /// See [`Hello::instance`].
    pub instance: u64,
    /// What a peer must prove that it has. It may be empty.
    pub key: Vec<u8>,
    /// What it can use on a channel that is not local, best first.
    pub transports: Vec<&'static str>,
    /// How long a peer's host may be silent before it counts as gone.
    pub peer_timeout: Duration,
    /// Lanes resume only if it does.
    pub listens: bool,
}

/// The other end of a lane that is up.
#[derive(Clone, Debug)]
pub struct Remote {
    /// Where it says that it listens.
    pub name: Name,
    /// See [`Hello::instance`].
    pub instance: u64,
    /// What was agreed.
    pub transport: &'static str,
    /// Our part in the handshake.
    pub role: Role,
    /// Whether [`Driver::redial`] can work.
    pub can_resume: bool,
}

#[derive(Default)]
enum State {
    Free,
    Opening(Box<Handshake>),
    Up(Remote),
    /// Not closed yet. A lane is also in this state while its handshake is being worked on.
    #[default]
    Down,
}

#[derive(Default)]
struct Lane {
    state: State,
    /// Present if it can resume. It outlives the lane's connections.
    session: Option<Box<Session>>,
}

/// One endpoint's lanes, as far as their opening and their numbers go.
pub struct Handshakes {
    /// It is not to change once there is a lane.
    pub identity: Identity,
    lanes: Vec<Lane>,
    free: Vec<LaneId>,
    /// Lanes whose handshake is under way.
    opening: Vec<LaneId>,
    dial_queue: DialQueue,
}

impl Handshakes {
    /// With no lane.
    pub fn new(identity: Identity) -> Self {
        let (lanes, free, opening, dial_queue) = Default::default();
        Self { identity, lanes, free, opening, dial_queue }
    }

    /// The means to move them on.
    pub fn drive<H: Host>(&mut self, host: H, now: Instant) -> Driver<'_, H> {
        Driver { all: self, host, now }
    }

    /// The lanes whose handshake is under way.
    #[inline]
    pub fn opening(&self) -> &[LaneId] {
        &self.opening
    }

    /// Who is at the other end of a lane, if it is up.
    pub fn remote(&self, lane: LaneId) -> Option<&Remote> {
        match &self.lanes.get(lane as usize)?.state {
            State::Up(remote) => Some(remote),
            _ => None,
        }
    }

    /// When [`Driver::run_timers`] next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines = self.under_way().filter_map(|handshake| handshake.deadline);
        deadlines.chain(self.dial_queue.deadline()).min()
    }

    /// Makes a lane's coming end an orderly one, which the peer does not try to resume.
    pub fn end_session(&mut self, lane: LaneId) {
        self.lanes[lane as usize].session = None;
    }

    fn allocate(&mut self) -> LaneId {
        let lane = self.free.pop().unwrap_or_else(|| {
            self.lanes.push(Lane::default());
            self.lanes.len() as LaneId - 1
        });
        self.lanes[lane as usize].state = State::Down;
        lane
    }

    fn deallocate(&mut self, lane: LaneId) {
        self.lanes[lane as usize] = Lane { state: State::Free, session: None };
        self.unlist(lane);
        self.free.push(lane);
    }

    fn unlist(&mut self, lane: LaneId) {
        self.opening.retain(|&other| other != lane);
    }

    fn get(&self, lane: LaneId) -> Option<&Handshake> {
        match &self.lanes.get(lane as usize)?.state {
            State::Opening(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn take(&mut self, lane: LaneId) -> Option<Box<Handshake>> {
        self.get(lane)?;
        match std::mem::take(&mut self.lanes[lane as usize].state) {
            State::Opening(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn put_back(&mut self, handshake: Box<Handshake>) {
        let lane = handshake.lane as usize;
        self.lanes[lane].state = State::Opening(handshake);
    }

    fn under_way(&self) -> impl Iterator<Item = &Handshake> {
        self.opening.iter().filter_map(|&lane| self.get(lane))
    }

    fn has_lane_to(&self, instance: u64) -> bool {
        let is_to_it =
            |lane: &Lane| matches!(&lane.state, State::Up(it) if it.instance == instance);
        self.lanes.iter().any(is_to_it)
    }
}

/// [`Handshakes`] at one moment, with the host that acts for them.
pub struct Driver<'a, H> {
    all: &'a mut Handshakes,
    host: H,
    now: Instant,
}

impl<H: Host> Driver<'_, H> {
    /// Ends the connection of a lane that is up, and reports that.
    pub fn take_down(&mut self, lane: LaneId, fault: Fault) {
        self.all.note_fault(lane, fault);
        let Some(Remote { name, transport, can_resume, .. }) = self.all.remote(lane) else {
            return;
        };
        let fault = if fault == Fault::Reset && !can_resume { Fault::Closed } else { fault };
        let is_routine = matches!(fault, Fault::Closed | Fault::Reset);
        let level = if is_routine { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "the {transport} lane to {name} is down: {fault}");
        self.host.report_down(lane, fault);
        self.disconnect(lane);
    }

    /// Frees a lane in any state. A peer that can resume it does not take that for our death.
    pub fn close(&mut self, lane: LaneId) {
        if self.all.lanes.get(lane as usize).is_some_and(|it| !matches!(it.state, State::Free)) {
            self.disconnect(lane);
            self.all.deallocate(lane);
        }
    }

    /// Frees every lane, so that each peer sees the endpoint close.
    pub fn close_all(&mut self) {
        for lane in 0..self.all.lanes.len() as LaneId {
            self.all.end_session(lane);
            self.close(lane);
        }
    }

    /// Lets go of all that a lane holds but its number and its session.
    fn disconnect(&mut self, lane: LaneId) {
        let Lane { state, session } = &mut self.all.lanes[lane as usize];
        // The peer would take an orderly end for our death.
        self.host.hang_up(lane, session.is_some());
        if let State::Opening(_) = std::mem::take(state) {
            self.all.unlist(lane);
            self.all.dial_queue.leave(lane);
        }
    }
}
