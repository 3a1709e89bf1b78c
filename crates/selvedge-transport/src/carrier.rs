//! Transports that plug in behind the TCP handshake, such as verbs.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_memory::Source;

use crate::{LinkId, LinkLimits, Links, Readiness};

/// A way to carry frames between hosts, for one endpoint.
///
/// Two endpoints meet over TCP and prove their key. If both have a carrier of the same name, the
/// dialler calls [`Carrier::propose`], the acceptor [`Carrier::answer`] and the dialler
/// [`Carrier::confirm`]; neither sends a frame before that last call has returned. Should a step fail,
/// the link uses TCP if both ends allow it, and is otherwise dialled again a few times.
///
/// The socket stays open, so that the network sees the peer close or die. A carrier queues
/// `Readable`, `Copied` and `Down`, but never `Up`. [`Links::close`] may come at any step, also for a
/// link that the carrier does not know. Link addresses are at most 4096 bytes, and are unchecked input.
pub trait Carrier: Links + Send {
    /// The carrier's name and sizes.
    fn limits(&self) -> LinkLimits;

    /// Comes before any link. Unless `may_sleep`, [`Links::arm`] will not be called.
    fn enable(&mut self, _may_sleep: bool) {}

    /// Makes our half of a link, and returns its link address. `local` is the socket's own address.
    fn propose(&mut self, link: LinkId, local: SocketAddr) -> io::Result<Vec<u8>>;

    /// Makes our half of a link, joins it to the dialler's, and returns its link address.
    fn answer(
        &mut self,
        link: LinkId,
        local: SocketAddr,
        link_address: &[u8],
    ) -> io::Result<Vec<u8>>;

    /// Joins the half that [`Carrier::propose`] made to the acceptor's.
    fn confirm(&mut self, link: LinkId, link_address: &[u8]) -> io::Result<()>;

    /// The peer's socket has closed. Later polls deliver what had arrived, then `Down`.
    fn hang_up(&mut self, link: LinkId);

    /// A fast path past [`Links::poll`] and [`Links::flush`], for when it has no event to report but
    /// input, and no output to push. Whatever it leaves unreported, a later poll must report.
    fn poll_ready(&mut self) -> Readiness {
        Readiness::Unsure
    }

    /// A fast path past [`Links::header`], [`Links::read`] and [`Links::finish`]. It moves past `passed`
    /// bytes of the run that it last gave, and gives the next run of a link's input, in place.
    fn arrived(&mut self, _link: LinkId, _passed: usize) -> Source<'_> {
        Source::EMPTY
    }

    /// A fast path past [`Links::start`] and [`Links::flush`], for a frame in its wire form with at most 32
    /// bytes of payload. It sends all of it at once, or does nothing and returns false. See
    /// [`crate::Transport::start_frame`] for `is_awaited`.
    fn send_short(&mut self, _link: LinkId, _frame: Source<'_>, _is_awaited: bool) -> bool {
        false
    }

    /// Whether bytes that it has taken wait for a poll to send them. The service thread then polls.
    fn holds_output(&self) -> bool {
        false
    }

    /// Descriptors that become readable as [`Links::arm`] promises. Asked for before each sleep that
    /// follows a new link, so a carrier may open its device late. They stay open until it is dropped.
    fn wait_descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// One of those descriptors is readable: the carrier clears it. A poll follows.
    fn woken(&mut self);
}
