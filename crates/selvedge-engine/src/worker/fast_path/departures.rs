//! Short sends between hosts that wait to leave, kept without a request each.
//!
//! They are here only from one fast path to the next. Anything else first makes requests of them, so no
//! other code knows of them.

use std::collections::VecDeque;

use selvedge_memory::Source;
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::{LaneId, Lanes, Mark, Readiness};

use crate::CompletionBatch;
use crate::worker::Worker;
use crate::worker::journal::has_reached;
use crate::worker::request::send_kind;

/// After this many polls in which none has left, they become requests, whose peers get woken.
const PATIENCE: u32 = 256;

#[derive(Clone, Copy)]
struct Departure {
    link: LaneId,
    sender: u32,
    /// The count of frames that it ends, and the transport's mark behind it.
    end: u32,
    mark: Mark,
    context: usize,
    asked: u64,
}

/// Oldest first.
pub(in crate::worker) struct Departures {
    waiting: VecDeque<Departure>,
    polls: u32,
}

impl Departures {
    const MOST: usize = 256;

    pub fn new() -> Self {
        Self { waiting: VecDeque::with_capacity(Self::MOST), polls: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.waiting.len()
    }
}

impl<T: Lanes> Worker<T> {
    /// Sends a short message whose completion goes by way of [`super::Sent`], on a link between hosts.
    #[inline(never)]
    pub(super) fn send_departing(
        &mut self,
        (id, sender): (LaneId, u32),
        header: &Header,
        source: Source<'_>,
        (context, asked): (usize, u64),
    ) -> bool {
        let (link, waiting) = (&mut self.links[id as usize], &mut self.departures.waiting);
        let has_room = waiting.len() < Departures::MOST
            && self.requests.len() + waiting.len() < self.requests.capacity()
            && self.sent.has_room();
        if !(has_room && source.len() <= FREE_BYTES && link.leaves_at_once(asked, || true)) {
            return false;
        }
        let Some(journal) = &mut link.journal else { return false };
        if !journal.start_short::<true>((&mut self.transport, id), header, |room| {
            _ = room.copy_from(source)
        }) {
            return false;
        }
        let (end, mark) = (journal.sent, self.transport.taken(id));
        waiting.push_back(Departure { link: id, sender, end, mark, context, asked });
        link.note_message(source.len());
        link.sending += 1;
        true
    }

    /// A round of progress for a worker that has departures, and is otherwise not behind.
    #[inline(never)]
    pub(in crate::worker) fn follow_departures(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let (moved, is_done) = match self.transport.poll_ready() {
            Readiness::Quiet => (false, true),
            Readiness::Next { lane: link, kind: kind::MESSAGE, has_come: true } => {
                let moved = self.read_in_place_for_reader(link, batch);
                (moved, moved)
            }
            _ => (false, false),
        };
        if !is_done {
            self.transport.flush();
        }
        let has_left = self.report_departures(batch);
        self.departures.polls = if has_left { 0 } else { self.departures.polls + 1 };
        if is_done && self.departures.polls < PATIENCE {
            return moved | has_left;
        }
        self.file_departures();
        self.advance(batch) | moved | has_left
    }

    #[inline(always)]
    fn report_departures(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let (before, mut known) = (self.departures.len(), None);
        while let Some(&Departure { link, mark, context, asked, .. }) =
            self.departures.waiting.front()
        {
            let departed = match known {
                Some((same, departed)) if same == link => departed,
                _ => self.transport.departed(link),
            };
            if !has_reached(departed, mark) {
                break;
            }
            known = Some((link, departed));
            self.departures.waiting.pop_front();
            self.links[link as usize].sending -= 1;
            self.sent.report_one(batch, context, send_kind(asked));
        }
        self.departures.len() < before
    }

    /// Hands on all that the fast paths have kept. Call before anything else can complete or fail.
    #[inline(always)]
    pub fn leave_fast_paths(&mut self) {
        self.sent.flush();
        if self.departures.len() > 0 {
            self.file_departures();
        }
    }

    #[cold]
    fn file_departures(&mut self) {
        self.departures.polls = 0;
        while let Some(Departure { link, sender, end, mark, context, asked }) =
            self.departures.waiting.pop_front()
        {
            let token = self.insert_sent_message(link, sender, (context, asked));
            self.await_mark(link, token, end, mark);
        }
    }
}
