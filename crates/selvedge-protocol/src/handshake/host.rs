//! What the handshake asks of the world.

use std::net::SocketAddr;
use std::time::Instant;

use super::Remote;
use crate::rails::Way;
use crate::{Fault, LaneId, Name};

/// Why a handshake stopped.
#[derive(Debug)]
pub enum HandshakeError {
    /// Nobody listens there at the moment.
    Absent(Fault),
    /// The listener's queue is full, which shows that the peer lives.
    Busy,
    /// The kernel has too many descriptors in flight to take a record now.
    Congested,
    /// The peer is dialling us too, and its lane is to be kept.
    Duplicate,
    /// The peer has yet to let go of an earlier connection.
    Early,
    /// There is no descriptor to be had: the `errno`, and the reason for the log.
    Exhausted(i32, String),
    /// It may work another time.
    Transient(Fault, String),
    /// It will not.
    Final(Fault, String),
}

impl HandshakeError {
    /// What to report if there is no further attempt, and the reason for the log.
    pub fn into_fault(self) -> (Fault, String) {
        let fault = match self {
            // A listener that closes resets the calls that it had not accepted.
            Self::Absent(Fault::Reset) => Fault::Closed,
            Self::Absent(fault) => fault,
            Self::Busy | Self::Congested => Fault::TimedOut,
            Self::Duplicate | Self::Early => {
                return (Fault::Refused, "it refused a second lane".into());
            }
            Self::Transient(Fault::Reset, _) => {
                let reason = "it hung up in the handshake; if it is stock libfabric, this endpoint must \
                              have no key and be able to use tcp";
                return (Fault::Closed, reason.into());
            }
            Self::Exhausted(errno, reason) => return (Fault::System(errno), reason),
            Self::Transient(fault, reason) | Self::Final(fault, reason) => return (fault, reason),
        };
        (fault, fault.to_string())
    }
}

pub(super) type Result<T = ()> = std::result::Result<T, HandshakeError>;

/// The byte stream that a handshake runs on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Channel {
    /// It leads to a process of our own user on this host, and can carry descriptors.
    pub is_local: bool,
    /// Our address and the peer's, on an IP network.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
}

/// Where to open a channel to.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    /// The peer.
    pub name: &'a Name,
    /// Absent if no rail leads there.
    pub way: Option<Way>,
    /// Whether the channel may be a local one.
    pub may_be_local: bool,
    /// There are other ways, so a few seconds of silence end the channel until its lane is up.
    pub is_hasty: bool,
}

/// An endpoint's channels and transports. No call waits.
pub trait Host {
    /// Starts to open a channel, and says whether it is open already.
    fn connect(&mut self, lane: LaneId, to: Destination<'_>) -> Result<bool>;

    /// A lane's channel, once it is open.
    fn channel(&mut self, lane: LaneId) -> Result<Option<Channel>>;

    /// Sends all of a record or none.
    fn send(&mut self, lane: LaneId, record: &[u8]) -> Result;

    /// Fills as much of `room` as has arrived, and returns how many bytes that is.
    fn receive(&mut self, lane: LaneId, room: &mut [u8]) -> Result<usize>;

    /// Drops a lane's channel and its transport's part, if it has them. With `resets`, the peer sees a
    /// reset and not an orderly end.
    fn hang_up(&mut self, lane: LaneId, resets: bool);

    /// Moves a channel to a lane that has none.
    fn renumber(&mut self, from: LaneId, to: LaneId) -> Result;

    /// Random bytes.
    fn nonce(&mut self) -> Result<[u8; 16]>;

    /// Has a transport make its half of a lane, and gives that half's lane address. The acceptor also
    /// joins it to `theirs`. Any earlier half of the lane is dropped.
    fn open(&mut self, lane: LaneId, transport: &str, theirs: Option<&[u8]>) -> Result<Vec<u8>>;

    /// Joins the dialler's half to the acceptor's. It is called until it returns true.
    fn confirm(&mut self, lane: LaneId, theirs: &[u8]) -> Result<bool>;

    /// The lane is up, on a transport that may not be the one last opened. A stripe's end is told only by
    /// [`Host::hang_up`].
    fn establish(&mut self, lane: LaneId, remote: &Remote) -> Result;

    /// A lane that was dialled, adopted or up has failed. It keeps its number until it is closed.
    fn report_down(&mut self, lane: LaneId, fault: Fault);

    /// [`super::Driver::run_timers`] has work at this time.
    fn wake_at(&mut self, due: Instant);
}
