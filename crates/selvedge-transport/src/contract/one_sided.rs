//! Copies straight from or to a peer's memory.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::Span;

use crate::{Access, Aftermath, LaneId, Posting, Rights};

/// Which way a direct copy goes, as seen by the side that calls [`OneSided::copy`].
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
    /// It waits for a GPU's kernel, which may be waiting for these very bytes, and cannot be stopped. The
    /// engine sends them as frames too. One of the others follows, once the copy has let go of its buffers.
    Stalled,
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

/// A transport's direct copies. The defaults decline, and the bytes then travel as frames.
///
/// No call waits. Memory that one asks back is the engine's again once [`OneSided::has_let_go`].
#[expect(unused_variables, reason = "the defaults do nothing")]
pub trait OneSided {
    /// Lets the peer copy from (`Pull`) or to (`Push`) `buffer` until [`OneSided::withdraw`]. `token` is
    /// small, and unique among this endpoint's open offers.
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        None
    }

    /// An offer of a message that does better as frames. The peer's copy is declined if this side is polling.
    fn offer_spare(&mut self, lane: LaneId, token: u32, buffer: &Buffer) -> Option<Offer> {
        None
    }

    /// Ends an offer that the peer has said it is done with.
    fn withdraw(&mut self, lane: LaneId, token: u32) {}

    /// Makes void every offer on a lane. They are still to be withdrawn. False means that only the end of
    /// the connection can do that.
    fn revoke(&mut self, lane: LaneId) -> bool {
        false
    }

    /// Starts to copy all of `local` from or to the start of what the peer offered, or returns false.
    /// `offer` is unchecked input. [`crate::Event::Copied`] follows, from a later poll, unless the copy is
    /// cancelled or the lane is closed first.
    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        false
    }

    /// Stops a copy.
    fn cancel(&mut self, lane: LaneId, token: u32) {}

    /// Whether nothing touches the memory that has been asked back on a lane, which may have closed since.
    /// The engine asks until that is so. Only a peer that lives and is stopped may put it off for good.
    fn has_let_go(&mut self, lane: LaneId) -> bool {
        true
    }

    /// Whether a lane's peer has keys that its adapter checks, and with a `key`, whether that is one.
    fn is_one_sided(&mut self, lane: LaneId, key: Option<u64>) -> bool {
        false
    }

    /// Starts an access behind all that the lane has taken, which must be whole frames. Accesses complete in
    /// order, with [`crate::Event::Accessed`], and their memory is the transport's until then. One that the peer
    /// refuses breaks the connection.
    fn access(&mut self, lane: LaneId, access: &Access<'_>) -> Posting {
        Posting::Declined
    }

    /// After [`crate::Readiness::ACCESSED`]: the count that an event would have brought, in its place.
    fn accessed(&mut self, lane: LaneId) -> Option<u32> {
        None
    }

    /// Asks back the memory of a lane's accesses so far. If they do not complete soon, the connection breaks.
    fn recall_accesses(&mut self, lane: LaneId) {}

    /// Says, once, how a lane's last connection ended. It is asked after that has closed and let go.
    fn aftermath(&mut self, lane: LaneId) -> Option<Aftermath> {
        None
    }

    /// On a lane that [needs grants](crate::LaneLimits::needs_grants): counts an access to the region `key` that goes
    /// as frames, and says whether to ask for one now.
    fn wants_grant(&mut self, lane: LaneId, key: u64) -> bool {
        false
    }

    /// Makes such a grant. Our region `key` stays open to the adapter until [`OneSided::conceal`].
    fn expose(&mut self, lane: LaneId, key: u64, buffer: &Buffer, rights: Rights) -> Option<Offer> {
        None
    }

    /// Takes in the peer's, which is unchecked input.
    fn take_grant(&mut self, lane: LaneId, region: Span, grant: &[u8]) {}

    /// Gives that up, and says whether no access to the region is in flight.
    fn drop_grant(&mut self, lane: LaneId, key: u64) -> bool {
        true
    }

    /// Our region `key` is closing.
    fn conceal(&mut self, key: u64) {}

    /// Lets the peer [read](OneSided::read_granted) `buffer` until the lane's offers are revoked.
    fn grant(&mut self, lane: LaneId, buffer: &Buffer) -> Option<Offer> {
        None
    }

    /// Fills `target` at once from `offset` in what the peer has granted, which is unchecked input. It does
    /// so only while that peer's program is away, and has no frame of ours unread. Otherwise it may have
    /// written anything there.
    fn read_granted(
        &mut self,
        lane: LaneId,
        grant: &[u8],
        offset: u64,
        target: Target<'_>,
    ) -> bool {
        false
    }
}
