//! Short sends between hosts that wait to leave, kept without a request each.
//!
//! They are here only from one fast path to the next. Anything else first makes requests of them, so no
//! other code knows of them.

use std::collections::VecDeque;

use selvedge_memory::Source;
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::Header;
use selvedge_transport::Lanes;

use crate::CompletionBatch;
use crate::operations::Operations;
use crate::operations::request::send_kind;
use crate::peer::{End, PeerId, Peers, Sort, has_reached};

const MOST: usize = 256;
/// After this many polls in which none has left, they become requests, whose peers get woken.
const PATIENCE: u32 = 256;

#[derive(Clone, Copy)]
struct Departure {
    peer: PeerId,
    sender: u32,
    end: End,
    context: usize,
    asked: u64,
}

/// Oldest first.
pub(in crate::operations) struct Departures {
    waiting: VecDeque<Departure>,
    polls: u32,
}

impl Default for Departures {
    fn default() -> Self {
        Self { waiting: VecDeque::with_capacity(MOST), polls: 0 }
    }
}

impl Operations {
    /// How many there are.
    #[inline(always)]
    pub fn departures(&self) -> usize {
        self.departures.waiting.len()
    }

    /// Whether a fast path may add a request, or a departure that may become one.
    #[inline(always)]
    pub(in crate::operations) fn has_room(&self) -> bool {
        self.requests.len() + self.departures() + self.briefs < self.requests.capacity()
    }

    /// Sends a short message whose completion goes by way of [`super::Sent`], to a peer on another host.
    #[inline(never)]
    pub(super) fn send_departing(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, sender): (PeerId, u32),
        (header, source): (&Header, Source<'_>),
        (context, asked): (usize, u64),
    ) -> bool {
        let Some((peer, network)) = peers.split(id) else { return false };
        let has_room = self.departures() < MOST && self.has_room() && self.sent.has_room();
        if !(has_room && source.len() <= FREE_BYTES && peer.leaves_at_once(asked, || true)) {
            return false;
        }
        let end = peer.start_awaited((network, id), header, |room| _ = room.copy_from(source));
        let Some(end) = end else { return false };
        self.departures.waiting.push_back(Departure { peer: id, sender, end, context, asked });
        peer.note_message_sent(source.len(), true);
        true
    }

    /// Completes those that have left, and says whether any had. `None` means that none has for too long.
    #[inline(always)]
    pub fn report_departures(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        batch: &mut CompletionBatch<'_>,
    ) -> Option<bool> {
        let (before, mut known) = (self.departures(), None);
        while let Some(&Departure { peer, end: (_, mark), context, asked, .. }) =
            self.departures.waiting.front()
        {
            let departed = match known {
                Some((same, departed)) if same == peer => departed,
                _ => peers.network().departed(peer),
            };
            if !has_reached(departed, mark) {
                break;
            }
            known = Some((peer, departed));
            self.departures.waiting.pop_front();
            peers[peer].note_ended(Sort::Message, false);
            self.sent.report_one(batch, context, send_kind(asked));
        }
        let has_left = self.departures() < before;
        self.departures.polls = if has_left { 0 } else { self.departures.polls + 1 };
        (self.departures.polls < PATIENCE).then_some(has_left)
    }

    #[cold]
    pub(super) fn file_departures(&mut self, peers: &mut Peers<impl Lanes>) {
        self.departures.polls = 0;
        while let Some(Departure { peer, sender, end, context, asked }) =
            self.departures.waiting.pop_front()
        {
            self.await_departure(peers, (peer, sender), (context, asked), Some(end));
        }
    }
}
