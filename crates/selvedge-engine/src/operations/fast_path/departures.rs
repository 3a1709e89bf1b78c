//! Short sends between hosts that wait to leave, kept without a request each.
//!
//! They are here only from one fast path to the next. Anything else first makes requests of them, so no
//! other code knows of them. That includes the network's sweeps, so a peer that takes nothing is soon woken.

use selvedge_memory::Source;
use selvedge_protocol::frame::Header;
use selvedge_transport::{Lanes, Mark};

use crate::operations::Operations;
use crate::operations::request::send_kind;
use crate::peer::{End, Peer, PeerId, Peers, has_reached};
use crate::{Completion, CompletionBatch, flags};

const MOST: usize = 256;

#[derive(Clone, Copy, Default)]
struct Departure {
    peer: PeerId,
    sender: u32,
    end: End,
    context: usize,
    /// The flags of its completion.
    kind: u64,
}

impl Departure {
    #[inline(always)]
    fn is_among(&self, (peer, departed): (PeerId, Mark)) -> bool {
        self.peer == peer && has_reached(departed, self.end.1)
    }
}

/// The first `len`, oldest first.
pub(in crate::operations) struct Departures {
    list: Box<[Departure; MOST]>,
    len: usize,
}

impl Default for Departures {
    fn default() -> Self {
        Self { list: Box::new([Departure::default(); MOST]), len: 0 }
    }
}

impl Operations {
    /// How many there are.
    #[inline(always)]
    pub fn departures(&self) -> usize {
        self.departures.len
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
        let has_room = self.has_room() && self.sent.has_room();
        let Departures { list, len } = &mut self.departures;
        let Some(place) = list.get_mut(*len) else { return false };
        if !(has_room && peer.leaves_at_once(asked, || true)) {
            return false;
        }
        // Now, so that fewer values have to outlast the transport's call.
        (place.peer, place.sender, place.context, place.kind) =
            (id, sender, context, send_kind(asked));
        let Some(end) = peer.start_awaited(
            (network, id),
            header,
            #[inline(always)]
            |room| _ = room.copy_from(source),
        ) else {
            return false;
        };
        (place.end, *len) = (end, *len + 1);
        peer.note_message_sent(source.len());
        true
    }

    /// Completes the oldest, and those to the same peer that follow it, as far as they have left. It says
    /// whether any had.
    #[inline(never)]
    pub fn report_departures(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let waiting = &mut self.departures.list[..self.departures.len];
        let Some(&Departure { peer, .. }) = waiting.first() else { return false };
        let departed = (peer, peers.network().departed(peer));
        let count = waiting.iter().take_while(|it| it.is_among(departed)).count();
        waiting[..count].iter().for_each(|it| self.sent.report_one(batch, it.context, it.kind));
        if count > 0 {
            waiting.copy_within(count.., 0);
            self.departures.len -= count;
        }
        count > 0
    }

    /// The same, given what has `departed`, for a sole one whose completion can go straight to the reader.
    #[inline(always)]
    pub fn report_departed(&mut self, departed: (PeerId, Mark), batch: &mut CompletionBatch<'_>) {
        let Departures { list, len: len @ 1 } = &mut self.departures else { return };
        if list[0].is_among(departed) && self.sent.goes_to(batch) {
            batch.put(Completion::new(list[0].context, list[0].kind));
            *len = 0;
        }
    }

    #[cold]
    pub(super) fn file_departures(&mut self, peers: &mut Peers<impl Lanes>) {
        for index in 0..self.departures() {
            let Departure { peer, sender, end, context, kind } = self.departures.list[index];
            let asked = kind & flags::TAGGED | flags::COMPLETION;
            self.await_departure(peers, (peer, sender), (context, asked), Some(end));
        }
        self.departures.len = 0;
    }
}
