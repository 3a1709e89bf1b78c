//! How lanes come up: dialling, agreeing on a transport, settling simultaneous dials, and resuming.
//!
//! ```text
//! dialler                     acceptor
//!   Hello  ------------------->
//!          <-------------------  Hello
//!   Terms  ------------------->          proves the key; proposes a transport
//!          <-------------------  Terms   proves the key; answers the proposal
//!   Go     ------------------->          only for a transport other than shm and TCP
//!          <-------------------  Go
//! ```
//!
//! So the acceptor always has a lane up first. A dial that [may meet stock libfabric](stock) opens differently.
//!
//! Either side may send `Refuse` instead. [`Handshakes`] is one endpoint's state. A [`Driver`] moves it
//! on at a given time, and leaves sockets and transports to a [`Host`], which may be simulated.

mod branch;
mod dial;
mod dial_queue;
mod host;
mod paths;
mod record;
mod resume;
mod search;
mod steps;
mod stock;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use branch::Branch;
use dial_queue::DialQueue;
pub use host::{Channel, Destination, HandshakeError, Host};
use paths::Backoff;
pub use record::{
    Branching, Hello, Malformed, Record, Refusal, Resumption, Role, Terms, Transcript, VERSION,
};
use resume::Session;
use steps::Handshake;

use crate::rails::Rails;
use crate::{Fault, LaneId, Name};

/// The one transport of a local channel.
pub const SHM: &str = "shm";
/// The transport that needs nothing but the channel, and so serves when another fails.
pub const TCP: &str = "tcp";
/// The same with the frames of [stock libfabric](crate::stock).
pub const STOCK: &str = "stock tcp";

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
    /// Two of those that are equal ports of one kind. A lane on either may have a stripe on the other.
    pub twins: Option<[&'static str; 2]>,
    /// How long a peer's host may be silent before it counts as gone.
    pub peer_timeout: Duration,
    /// Lanes resume only if it does.
    pub listens: bool,
    /// What it listens on and dials from.
    pub rails: Rails,
    /// See [`Hello::is_firewalled`].
    pub is_firewalled: bool,
}

impl Identity {
    /// A transport's place among ours. Lower is better.
    fn rank(&self, transport: &str) -> usize {
        self.transports.iter().position(|&it| it == transport).unwrap_or(usize::MAX)
    }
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
    /// The peer has had the lane up before, whether or not we have.
    pub is_resumed: bool,
    /// Present if its name may be another's too, as behind NAT: where its connection comes from.
    pub seen_as: Option<SocketAddr>,
    /// See [`Hello::is_firewalled`].
    pub is_firewalled: bool,
    /// There is another way to it, so this one is given up after a short silence.
    pub has_spare: bool,
    /// Present if [`Driver::add_stripes`] can work: the transport of the stripes. Both ends agree on it,
    /// unless that is TCP.
    pub stripes_on: Option<&'static str>,
    /// Both ends know this connection by it.
    pub connection: u32,
    /// Present for a stripe: the lane that it serves.
    pub trunk: Option<LaneId>,
}

#[derive(Default)]
enum State {
    Free,
    Opening(Box<Handshake>),
    Up(Box<Remote>),
    /// Not closed yet. A lane is also in this state while its handshake is being worked on.
    #[default]
    Down,
}

#[derive(Default)]
struct Lane {
    state: State,
    /// Present if it can resume. It outlives the lane's connections.
    session: Option<Box<Session>>,
    /// Present if it is another lane's branch.
    branch: Option<Box<Branch>>,
    branches: Vec<LaneId>,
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
    /// Lanes that are up away from their first way or transport, and that this end is to bring back.
    displaced: Vec<(LaneId, Backoff)>,
    /// Those whose failure has been logged.
    failed_rails: Vec<Option<usize>>,
    failed_transports: Vec<&'static str>,
}

impl Handshakes {
    /// With no lane.
    pub fn new(identity: Identity) -> Self {
        let (lanes, free, opening, dial_queue, displaced, failed_rails, failed_transports) =
            Default::default();
        Self {
            identity,
            lanes,
            free,
            opening,
            dial_queue,
            displaced,
            failed_rails,
            failed_transports,
        }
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
        deadlines.chain(self.dial_queue.deadline()).chain(self.next_probe()).min()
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
        let free = Lane { state: State::Free, ..Lane::default() };
        if let Some(branch) = std::mem::replace(&mut self.lanes[lane as usize], free).branch {
            self.lanes[branch.trunk as usize].branches.retain(|&other| other != lane);
        }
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

    fn session(&self, lane: LaneId) -> Option<&Session> {
        self.lanes.get(lane as usize)?.session.as_deref()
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
        if let Some(branch) = self.all.branch(lane) {
            self.all.note_stripe(branch, Some(fault));
            return self.close(lane);
        }
        self.all.note_fault(lane, fault);
        let Some(Remote { name, transport, can_resume, .. }) = self.all.remote(lane) else {
            return;
        };
        let fault = if fault == Fault::Reset && !can_resume { Fault::Closed } else { fault };
        let is_routine = matches!(fault, Fault::Closed | Fault::Reset | Fault::Silent);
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
        self.close_branches(lane);
        self.all.displaced.retain(|&(other, _)| other != lane);
        let Lane { state, session, branch, .. } = &mut self.all.lanes[lane as usize];
        // The peer would take an orderly end for our death. What a branch has yet to send is of no use.
        self.host.hang_up(lane, session.is_some() || branch.is_some());
        if let State::Opening(_) = std::mem::take(state) {
            self.all.unlist(lane);
            self.all.dial_queue.leave(lane);
        }
    }
}
