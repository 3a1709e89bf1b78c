//! Transports that plug in behind the TCP handshake, such as verbs.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_memory::Source;

use crate::{LaneId, LaneLimits, Readiness, Transport};

/// A way to carry frames between hosts, for one endpoint.
///
/// Two endpoints meet over TCP and prove their key. If both have a carrier of the same name, the
/// dialler calls [`Carrier::propose`], the acceptor [`Carrier::answer`] and the dialler
/// [`Carrier::confirm`]; neither sends a frame before that last call has returned. Should a step fail,
/// the lane uses TCP if both ends allow it, and is otherwise dialled again a few times.
///
/// The socket stays open, so that the network sees the peer close or die. A carrier queues
/// `Readable`, `Copied` and `Down`, but never `Up`. [`Transport::close`] may come at any step, also for a
/// lane that the carrier does not know. Lane addresses are at most 4096 bytes, and are unchecked input.
pub trait Carrier: Transport + Send {
    /// The carrier's name and sizes.
    fn limits(&self) -> LaneLimits;

    /// Comes before any lane. Unless `may_sleep`, [`Transport::arm`] will not be called.
    fn enable(&mut self, _may_sleep: bool) {}

    /// Makes our half of a lane, and returns its lane address. `local` is the socket's own address.
    fn propose(&mut self, lane: LaneId, local: SocketAddr) -> io::Result<Vec<u8>>;

    /// Makes our half of a lane, joins it to the dialler's, and returns its lane address.
    fn answer(
        &mut self,
        lane: LaneId,
        local: SocketAddr,
        lane_address: &[u8],
    ) -> io::Result<Vec<u8>>;

    /// Joins the half that [`Carrier::propose`] made to the acceptor's.
    fn confirm(&mut self, lane: LaneId, lane_address: &[u8]) -> io::Result<()>;

    /// The peer's socket has closed. Later polls deliver what had arrived, then `Down`.
    fn hang_up(&mut self, lane: LaneId);

    /// A fast path past [`Transport::poll`] and [`Transport::flush`], for when it has no event to report but
    /// input, and no output to push. Whatever it leaves unreported, a later poll must report.
    fn poll_ready(&mut self) -> Readiness {
        Readiness::Unsure
    }

    /// A fast path past [`Transport::header`], [`Transport::read`] and [`Transport::finish`]. It moves past `passed`
    /// bytes of the run that it last gave, and gives the next run of a lane's input, in place.
    fn arrived(&mut self, _lane: LaneId, _passed: usize) -> Source<'_> {
        Source::EMPTY
    }

    /// A fast path past [`Transport::start`] and [`Transport::flush`], for a frame in its wire form with at most 32
    /// bytes of payload. It sends all of it at once, or does nothing and returns false. See
    /// [`crate::Lanes::start_frame`] for `is_awaited`.
    fn send_short(&mut self, _lane: LaneId, _frame: Source<'_>, _is_awaited: bool) -> bool {
        false
    }

    /// Whether bytes that it has taken wait for a poll to send them. The service thread then polls.
    fn holds_output(&self) -> bool {
        false
    }

    /// Descriptors that become readable as [`Transport::arm`] promises. Asked for before each sleep that
    /// follows a new lane, so a carrier may open its device late. They stay open until it is dropped.
    fn wait_descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// One of those descriptors is readable: the carrier clears it. A poll follows.
    fn woken(&mut self);
}
