//! What the engine asks of a transport.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Weak;
use std::time::{Duration, Instant};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::service::Client;
use selvedge_protocol::Name;
use selvedge_protocol::frame::Header;

use crate::in_place::{Each, FrameSink};

/// A small number for one lane, which may be given to another after [`Transport::close`].
pub type LaneId = u32;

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
    /// The [`Transport::copy`] with this token has ended.
    Copied(u32, Outcome),
}

/// Why a lane went down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The peer closed or died.
    Closed,
    /// The connection was reset, and the peer may well live.
    Reset,
    /// The peer lives, and has given up the lane.
    Forgotten,
    /// Nobody listens at that name.
    Unreachable,
    /// The peer's host fell silent.
    TimedOut,
    /// The peer has another key, user, version or set of transports.
    Refused,
    /// The peer broke the protocol.
    ProtocolViolation,
    /// A system call or a device failed with this `errno`.
    System(i32),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Closed => f.write_str("the peer closed its endpoint or died"),
            Self::Reset => f.write_str("the connection was reset"),
            Self::Forgotten => f.write_str("the connection broke, and the peer has given it up"),
            Self::Unreachable => f.write_str("nobody listens at that address"),
            Self::TimedOut => f.write_str("the peer's host is silent (SELVEDGE_PEER_TIMEOUT)"),
            Self::Refused => f.write_str("the peer refused us"),
            Self::ProtocolViolation => f.write_str("the peer broke the protocol"),
            Self::System(errno) => io::Error::from_raw_os_error(errno).fmt(f),
        }
    }
}

/// Which way a direct copy goes, as seen by the side that calls [`Transport::copy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the offered memory.
    Pull,
    /// Into the offered memory.
    Push,
}

/// How a direct copy ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every byte is in place.
    Done,
    /// It could not be done, or not all of it. The engine sends the bytes as frames instead.
    Declined,
}

/// What a peer needs in order to copy from or to one of our buffers. Only the transport reads it.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    len: u8,
    bytes: [u8; Self::MAX],
}

impl Offer {
    /// The longest offer, in bytes.
    pub const MAX: usize = 111;

    /// `None` if `content` is empty or too long.
    pub fn new(content: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX];
        bytes.get_mut(..content.len())?.copy_from_slice(content);
        (!content.is_empty()).then_some(Self { len: content.len() as u8, bytes })
    }

    /// The content.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// What the engine needs to know about a kind of lane.
#[derive(Clone, Copy, Debug)]
pub struct LaneLimits {
    /// The transport's name, in the handshake and in statistics.
    pub name: &'static str,
    /// A longer message goes by rendezvous: its bytes wait for a matching receive. At least 4096.
    pub eager_limit: usize,
    /// From this many bytes up, a buffer is worth a [`Transport::offer`].
    pub direct_from: usize,
    /// Bytes that the lane has taken are already at the peer's host.
    pub delivers_at_once: bool,
    /// Copies into host memory take effect, and end, in the order in which they were started.
    pub copies_in_order: bool,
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
}

/// A wrapping count of what one connection has taken, in the transport's own units.
pub type Mark = u32;

/// Frames and direct copies on lanes that are up. No call waits for a peer unless it says so.
///
/// A frame is a [`Header`], taken and given whole, then `len` bytes of payload, in any number of
/// steps. No pointer to a payload is kept after a call returns. A lane that is not up, or has failed,
/// takes and gives nothing.
pub trait Transport {
    /// Takes `header` and as much as fits of `payload`, which is all `header.len` bytes, and returns
    /// how many of those. `None` means that nothing was taken; the engine tries again after a poll.
    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize>;

    /// Takes as much as fits of `payload`, which is all that is left of the frame.
    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize;

    /// Pushes out whatever was gathered. Called at the end of each round of progress.
    fn flush(&mut self);

    /// The mark of all that a lane has taken so far.
    fn taken(&mut self, lane: LaneId) -> Mark;

    /// The mark of what no longer needs this process in order to arrive. If that is not all, the rest is
    /// hurried along, and [`Transport::arm`] covers its leaving. It may be asked until the lane is closed.
    fn departed(&mut self, lane: LaneId) -> Mark;

    /// Looks for input, finished copies and failures. The engine handles every event before it
    /// polls again.
    fn poll(&mut self, events: &mut Events);

    /// The next frame's header, once the last frame's payload has all been read.
    fn header(&mut self, lane: LaneId) -> Option<Header>;

    /// Fills as much of `target` as has arrived, and returns how many bytes. `target` is never longer
    /// than the rest of the payload. A short count means that there is no more for now.
    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize;

    /// The engine has read all that it was given after [`Event::Readable`].
    fn finish(&mut self, lane: LaneId, events: &mut Events);

    /// Lets the peer copy from (`Pull`) or to (`Push`) `buffer` until [`Transport::withdraw`]. `token` is
    /// small, and unique among this endpoint's open offers.
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        direction: Direction,
    ) -> Option<Offer>;

    /// Ends an offer that the peer has said it is done with.
    fn withdraw(&mut self, lane: LaneId, token: u32);

    /// Makes void every offer on a lane, and waits until the peer touches none. They are still to be
    /// withdrawn. False means that only the end of the connection can do that.
    fn revoke(&mut self, _lane: LaneId) -> bool {
        false
    }

    /// Starts to copy all of `local` from or to the start of what the peer offered, or returns false.
    /// `offer` is unchecked input. [`Event::Copied`] follows, from a later poll, unless the copy is
    /// cancelled or the lane is closed first.
    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool;

    /// Stops a copy, and waits until nothing touches its local buffer.
    fn cancel(&mut self, lane: LaneId, token: u32);

    /// Frees a lane with its offers and copies, and waits until nothing touches their buffers. A peer that
    /// can resume does not take it for our death.
    fn close(&mut self, lane: LaneId);

    /// Whether everything taken so far would still reach its peer if all lanes closed now.
    fn is_drained(&mut self) -> bool;

    /// Prepares for sleep: from now until the next poll, anything that calls for one makes the wait
    /// descriptor readable, room on a lane that refused bytes included. False means poll first.
    fn arm(&mut self) -> bool;
}

/// What a [`Lanes::poll_ready`] saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// A poll would find nothing.
    Quiet,
    /// A lane has a frame to [`Lanes::read_in_place`], and the rest can wait.
    Next {
        /// Which lane.
        lane: LaneId,
        /// The frame's kind.
        kind: u8,
        /// If not, the frame is only likely to come soon, and a read in place that follows at once
        /// waits up to a microsecond for it.
        has_come: bool,
    },
    /// It takes a poll to tell.
    Unsure,
}

impl Readiness {
    /// A frame of this kind has come on this lane.
    #[inline(always)]
    pub fn ready(lane: LaneId, kind: u8) -> Self {
        Self::Next { lane, kind, has_come: true }
    }
}

/// [`Transport`], the means to make them, and fast paths for frames that come and go in one piece.
pub trait Lanes: Transport {
    /// A check for input that makes no system call and queues no event.
    fn poll_ready(&mut self) -> Readiness;

    /// The kind of a lane's next frame, if it has begun to arrive. Within a frame it means nothing.
    fn upcoming(&mut self, lane: LaneId) -> Option<u8>;

    /// Runs `sink` on a lane's input. It is called between frames, with or without [`Event::Readable`].
    fn read_in_place_with<S: FrameSink>(&mut self, lane: LaneId, sink: S) -> S::Outcome;

    /// [`crate::FrameSource::read_in_place`], in the same way.
    #[inline(always)]
    fn read_in_place(
        &mut self,
        lane: LaneId,
        take: impl FnMut(&Header, Source<'_>) -> bool,
    ) -> u32 {
        self.read_in_place_with(lane, Each(take))
    }

    /// Whether input that is left unread after [`Event::Readable`] costs nothing and is reported again.
    fn keeps_input(&self, lane: LaneId) -> bool;

    /// Whether the next poll would report such input again, even if at some cost.
    fn can_leave_input(&self, lane: LaneId) -> bool {
        self.keeps_input(lane)
    }

    /// Spins for some microseconds until a full lane has room, which costs less than queueing if the peer
    /// is reading.
    fn await_room(&mut self, lane: LaneId) -> bool;

    /// As [`Transport::start`], on a lane that delivers at once, for a payload of at most 32 bytes. `fill` writes
    /// that at the start of room for that many. It takes all or nothing, and only if that is quick.
    fn start_short(&mut self, lane: LaneId, header: &Header, fill: impl FnOnce(Target<'_>))
    -> bool;

    /// The same for a longer payload.
    fn start_whole(&mut self, lane: LaneId, header: &Header, payload: Source<'_>) -> bool;

    /// The same as [`Lanes::start_short`] on any other lane, for the frame in its wire form. If it
    /// `is_awaited`, [`Transport::departed`] will soon be asked about it.
    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, is_awaited: bool) -> bool;

    /// Drops a lane's connection with its offers and copies, and starts to make another to the same
    /// endpoint. [`Event::Up`] or [`Event::Down`] follows. False means that the peer is gone, and that
    /// nothing was done.
    fn redial(&mut self, lane: LaneId, fault: Fault) -> bool;

    /// [`Transport::close`], for a lane that the peer expects to end.
    fn release(&mut self, lane: LaneId);

    /// Starts to make a lane. [`Event::Up`] or [`Event::Down`] follows.
    fn dial(&mut self, name: &Name) -> io::Result<LaneId>;

    /// Who is at the other end of a lane that is up.
    fn peer(&self, lane: LaneId) -> Option<PeerInfo>;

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

    /// Asks the service thread for one callback, by `due` at the latest.
    fn schedule_callback(&mut self, due: Instant);

    /// Has the service thread call back whenever [`Lanes::wait_descriptor`] turns readable, or not.
    fn set_watched(&self, watched: bool);

    /// Readable, after [`Transport::arm`], when there is something to poll for.
    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Starts to answer peers. `may_sleep` must be true if [`Transport::arm`] will be called.
    fn enable(&mut self, client: Weak<dyn Client>, may_sleep: bool) -> io::Result<()>;

    /// The service thread is calling back. Returns how soon the transport needs it again.
    fn on_callback(&mut self) -> Option<Duration>;
}
