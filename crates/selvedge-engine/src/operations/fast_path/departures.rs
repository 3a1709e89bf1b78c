//! Short sends between hosts that wait to leave, kept without a request each.
//!
//! They are here only from one fast path to the next. Anything else first makes requests of them, so no
//! other code knows of them. That includes the network's sweeps, so a peer that takes nothing is soon woken.

use selvedge_memory::Source;
use selvedge_protocol::frame::Header;
use selvedge_transport::Lanes;

use crate::operations::Operations;
use crate::operations::request::send_kind;
use crate::peer::{End, Peer, PeerId, Peers, has_reached};
use crate::{CompletionBatch, flags};

const MOST: usize = 256;

#[derive(Clone, Copy)]
struct Departure {
    peer: PeerId,
    sender: u32,
    end: End,
    context: usize,
    /// The flags of its completion.
    kind: u64,
}

/// Oldest first. It never grows.
pub(in crate::operations) struct Departures(Vec<Departure>);

impl Default for Departures {
    fn default() -> Self {
        Self(Vec::with_capacity(MOST))
    }
}

impl Operations {
    /// How many there are.
    #[inline(always)]
    pub fn departures(&self) -> usize {
        self.departures.0.len()
    }

    /// Whether a fast path may add a request, or a departure that may become one.
    #[inline(always)]
    pub(in crate::operations) fn has_room(&self) -> bool {
        self.requests.len() + self.departures() + self.briefs < self.requests.capacity()
    }

    /// Sends a short message whose completion goes by way of [`super::Sent`], to a peer on another host.
    #[inline(always)]
    pub(super) fn send_departing(
        &mut self,
        (peer, network, id): (&mut Peer, &mut impl Lanes, PeerId),
        sender: u32,
        (header, source): (&Header, Source<'_>),
        (context, asked): (usize, u64),
    ) -> bool {
        let has_room = self.departures() < MOST && self.has_room() && self.sent.has_room();
        if !(has_room && peer.leaves_at_once(asked, || true)) {
            return false;
        }
        let Some(end) = peer.start_awaited(
            (network, id),
            header,
            #[inline(always)]
            |room| _ = room.copy_from(source),
        ) else {
            return false;
        };
        peer.note_message_sent(source.len());
        let Departures(waiting) = &mut self.departures;
        // Always so, and it lets the compiler leave out the growing.
        if waiting.len() != waiting.capacity() {
            waiting.push(Departure { peer: id, sender, end, context, kind: send_kind(asked) });
        }
        true
    }

    /// Completes the oldest, and those to the same peer that follow it, as far as they have left. It says
    /// whether any had.
    #[inline(always)]
    pub fn report_departures(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Departures(waiting) = &mut self.departures;
        let Some(&Departure { peer, .. }) = waiting.first() else { return false };
        let departed = peers.network().departed(peer);
        for (count, it) in waiting.iter().enumerate() {
            if it.peer != peer || !has_reached(departed, it.end.1) {
                return self.departures.pass(count);
            }
            self.sent.report_one(batch, it.context, it.kind);
        }
        waiting.clear();
        true
    }

    #[cold]
    pub(super) fn file_departures(&mut self, peers: &mut Peers<impl Lanes>) {
        for index in 0..self.departures() {
            let Departure { peer, sender, end, context, kind } = self.departures.0[index];
            let asked = kind & flags::TAGGED | flags::COMPLETION;
            self.await_departure(peers, (peer, sender), (context, asked), Some(end));
        }
        self.departures.0.clear();
    }
}

impl Departures {
    /// Drops the first `count`, and says whether that is any.
    #[inline(never)]
    fn pass(&mut self, count: usize) -> bool {
        self.0.drain(..count).len() > 0
    }
}
