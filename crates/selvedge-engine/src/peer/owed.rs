//! What peers have yet to get of the things that the program, or they, count on.

use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::Lanes;

use super::frame::{is_operation, original_kind};
use super::state::Phase;
use super::{OnSent, OutboundFrame, Peer, PeerId, Peers};

impl Peer {
    fn has_replays(&self) -> bool {
        let is_owed = |frame: &OutboundFrame| matches!(frame.on_sent, OnSent::Relaunched(_));
        self.frames.iter().any(|frame| frame.is_replay() || is_owed(frame))
    }

    /// Whether it keeps an operation that the other end may lack.
    fn keeps_operations(&self) -> bool {
        self.has_replays()
            || self.journal.as_ref().is_some_and(|it| it.headers().any(|it| is_operation(&it)))
    }

    /// Whether what its lane holds may include an operation.
    fn is_counted_on(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| !journal.keeps || self.keeps_operations())
    }

    /// Whether some of its messages or writes have completed and may not have arrived.
    pub(super) fn has_unconfirmed_messages(&self) -> bool {
        let Some(journal) = self.journal.as_ref().filter(|_| !self.is_parting) else {
            return false;
        };
        let is_plain = |it: &Header| {
            let it = Header { kind: original_kind(it), ..*it };
            it.kind == kind::MESSAGE && !it.has(flag::ACKNOWLEDGE) || it.is_silent_write()
        };
        let replays = self.frames.iter().filter(|it| it.is_replay()).map(|it| it.header);
        journal.headers().chain(replays).filter(is_plain).count() > journal.leaving.len()
    }
}

impl<T: Lanes> Peers<T> {
    /// The peers that must be sent again an operation which a lane has lost, or may have.
    pub fn owed_replays(&self) -> impl Iterator<Item = PeerId> {
        self.suspended.iter().chain(&self.backlog).copied().filter(|&id| match self[id].phase {
            Phase::Open => self[id].has_replays(),
            _ => self[id].keeps_operations(),
        })
    }

    /// The peers that wait for the answer to something which has had its effect here.
    pub fn owed_answers(&self) -> impl Iterator<Item = PeerId> {
        let has_answer = |&id: &PeerId| self[id].frames.iter().any(OutboundFrame::is_answer);
        self.backlog.iter().copied().filter(has_answer)
    }

    /// The peers that could be woken.
    pub fn reachable(&self) -> impl Iterator<Item = PeerId> {
        self.ids().filter(|&id| self[id].has_lane())
    }

    /// Whether a lane may hold an operation that has not left this host.
    pub fn holds_operations(&mut self) -> bool {
        self.ids().any(|id| {
            self[id].has_lane()
                && self[id].is_counted_on()
                && self.network.departed(id) != self.network.taken(id)
        })
    }

    /// A number that changes when such an operation leaves.
    pub fn departures(&mut self) -> u32 {
        let counted_on = (0..).zip(&self.table).filter(|(_, peer)| peer.is_counted_on());
        counted_on.fold(0, |sum: u32, (id, _)| sum.wrapping_add(self.network.departed(id)))
    }
}
