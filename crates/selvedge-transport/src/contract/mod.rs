//! What the engine asks of the network, and the network of each transport.

mod access;
mod one_sided;
mod transport;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Weak;
use std::time::{Duration, Instant};

pub use access::{Access, Aftermath, Posting, Rights, Update, Words, Work};
pub use one_sided::{Direction, Offer, OneSided, Outcome};
use selvedge_memory::{Run, Source};
use selvedge_process::service::Client;
use selvedge_protocol::Name;
use selvedge_protocol::handshake::Remote;
pub use selvedge_protocol::handshake::Role;
pub use transport::{Socket, Transport};

use crate::{Fault, Header, LaneId, RailTraffic};

/// What [`Transport::poll`] found. A lane's events are handled in the order in which they were queued.
pub type Events = VecDeque<Event>;

/// One thing for the engine to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The engine reads until nothing more is given, then calls [`Transport::finish`].
    Readable(LaneId),
    /// Frames can now go either way. A lane that a peer dialled is first heard of here. It comes again
    /// after each [`Lanes::redial`].
    Up(LaneId),
    /// Nothing more will arrive or leave. The engine answers with [`Lanes::redial`] or
    /// [`Transport::close`].
    Down(LaneId, Fault),
    /// The [`OneSided::copy`] with this token has ended.
    Copied(u32, Outcome),
    /// So many of a connection's [`OneSided::access`]es have completed by now, as a wrapping count.
    Accessed(LaneId, u32),
}

/// What the engine needs to know about a kind of lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaneLimits {
    /// The transport's name, in statistics.
    pub name: &'static str,
    /// A longer message goes by rendezvous: its bytes wait for a matching receive. At least 4096.
    pub eager_limit: usize,
    /// Up to this size it need not, when the lane [has room](crate::Transport::has_room) for all of it.
    pub eager_if_room: usize,
    /// From this many bytes up, a buffer is worth a [`OneSided::offer`].
    pub direct_from: usize,
    /// Bytes that the lane has taken are already at the peer's host.
    pub delivers_at_once: bool,
    /// Copies into host memory take effect, and end, in the order in which they were started.
    pub copies_in_order: bool,
    /// An [access](OneSided::access) needs a grant of its region, and keeps no order with what follows it.
    pub needs_grants: bool,
    /// It leads to [stock libfabric](selvedge_protocol::stock). It takes `DONE` and `CTS` at any time.
    pub is_stock: bool,
}

/// The other end of a lane.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    /// Where it says that it listens.
    pub name: Name,
    /// Differs between two endpoints that had the same name.
    pub instance: u64,
    /// The kind of lane.
    pub limits: LaneLimits,
    /// Whether we dialled it.
    pub is_dialled: bool,
    /// Whether [`Lanes::redial`] can work.
    pub can_resume: bool,
    /// The peer has had the lane up before, whether or not we have.
    pub is_resumed: bool,
    /// Present if its name may be another's too, as behind NAT: where its connection comes from.
    pub seen_as: Option<SocketAddr>,
    /// It says that no call can reach it.
    pub is_firewalled: bool,
}

impl PeerInfo {
    pub(crate) fn new(remote: &Remote, limits: LaneLimits) -> Self {
        let Remote { name, instance, role, can_resume, is_resumed, seen_as, is_firewalled, .. } =
            remote.clone();
        Self {
            name,
            instance,
            limits,
            is_dialled: role == Role::Dialler,
            can_resume,
            is_resumed,
            seen_as,
            is_firewalled,
        }
    }
}

/// A wrapping count of what one connection has taken, in the transport's own units.
pub type Mark = u32;

/// What a [`Transport::poll_ready`] saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Wider than a register. Packed into one, it costs each poll a dozen shifts even when it is inlined.
#[repr(u32)]
pub enum Readiness {
    /// A poll would find nothing.
    Quiet,
    /// A lane has a frame to [`Transport::read_in_place`], and the rest can wait.
    Next {
        /// Which lane.
        lane: LaneId,
        /// The frame's kind, or [`Readiness::ACCESSED`].
        kind: u8,
        /// If not, the frame is only likely to come soon, and a read in place that follows at once
        /// waits a moment for it.
        has_come: bool,
    },
    /// It takes a poll to tell.
    Unsure,
    /// Only an adapter may have something, and [`Lanes::poll_adapter`] tells.
    Elsewhere,
}

impl Readiness {
    /// The kind of no frame. [`OneSided::accessed`] has news instead.
    pub const ACCESSED: u8 = 0;

    /// A frame of this kind has come on this lane.
    #[inline(always)]
    pub fn ready(lane: LaneId, kind: u8) -> Self {
        Self::Next { lane, kind, has_come: true }
    }
}

/// What a [`Transport::poll_arrivals`] saw.
pub struct Arrivals {
    /// As from [`Transport::poll_ready`].
    pub readiness: Readiness,
    /// The next run of the input of `lane`. The engine may empty it, having read it, and makes no call to say so.
    pub input: Run,
    /// See `input`.
    pub lane: LaneId,
    /// That run is all that has come, and starts with a message.
    pub is_sole_message: bool,
    /// A lane whose [`Transport::departed`] has just got this far.
    pub departed: Option<(LaneId, Mark)>,
}

impl Arrivals {
    /// Nothing.
    pub const NONE: Self = Self {
        readiness: Readiness::Quiet,
        input: Run::EMPTY,
        lane: 0,
        is_sole_message: false,
        departed: None,
    };

    /// The frame that is all of `input`, if one is.
    #[inline(always)]
    pub fn frame(&self) -> Option<(Header, Source<'_>)> {
        let run = self.input.source();
        let (header, payload) = (Header::decode(&run.first()?), run.skip(Header::LEN));
        (header.len as usize == payload.len()).then_some((header, payload))
    }
}

/// All of an endpoint's lanes as one [`Transport`], with the means to make them and to be called back.
pub trait Lanes: Transport + Sized {
    /// Drops a lane's connection with its offers and copies, and starts to make another to the same
    /// endpoint. [`Event::Up`] or [`Event::Down`] follows. False means that the peer is gone, and that
    /// nothing was done.
    fn redial(&mut self, lane: LaneId, fault: Fault) -> bool;

    /// Stops a lane's traffic and asks back all memory, as a step towards closing or redialling it.
    fn halt(&mut self, lane: LaneId);

    /// Halts every lane, and takes no more callers.
    fn halt_all(&mut self);

    /// [`Transport::close`], for a lane that the peer expects to end. After a plain close it tries to resume.
    fn release(&mut self, lane: LaneId);

    /// Starts to make a lane. [`Event::Up`] or [`Event::Down`] follows.
    fn dial(&mut self, name: &Name) -> io::Result<LaneId>;

    /// Who is at the other end of a lane that is up.
    fn peer(&self, lane: LaneId) -> Option<PeerInfo>;

    /// What each rail has carried, if there are several.
    fn rail_traffic(&mut self) -> Vec<RailTraffic> {
        Vec::new()
    }

    /// The answer that is likely to come soon, once [`Transport::poll_ready`] has found nothing.
    fn predict_ready(&mut self) -> Option<Readiness> {
        None
    }

    /// Follows [`Readiness::Elsewhere`].
    fn poll_adapter(&mut self) -> Option<&mut Arrivals> {
        None
    }

    /// Wakes the peer's service thread, for a peer that is not reading.
    fn wake_peer(&mut self, lane: LaneId);

    /// Makes the next poll look at everything, however lately it did.
    fn force_poll(&mut self);

    /// Asks the service thread for a callback soon.
    fn remind(&mut self);

    /// The time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Asks the service thread for one callback, `within` this long at the latest.
    fn schedule_callback(&mut self, within: Duration);

    /// See [`selvedge_process::service::Registration::postpone`].
    fn postpone_callback(&mut self, delay: impl FnOnce() -> Option<Duration>);

    /// Has the service thread call back whenever [`Lanes::wait_descriptor`] turns readable, or not. It
    /// is for a program that is away, and peers may be told so.
    fn set_watched(&mut self, watched: bool);

    /// Readable, after [`Transport::arm`], when there is something to poll for.
    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Starts to answer peers. Unless `may_sleep`, [`Transport::arm`] serves only the service thread.
    fn enable(&mut self, client: Weak<dyn Client>, may_sleep: bool) -> io::Result<()>;

    /// The service thread is calling back. Returns how soon the transport needs it again.
    fn on_callback(&mut self) -> Option<Duration>;
}
